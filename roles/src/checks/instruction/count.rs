//! What instructions count in an answer. Arguments are matched as plain text, never as patterns.

use serde::de::IgnoredAny;

use super::{language::is_in, tokens};

/// A count. One that is a yes or a no counts 1 or 0. Text that is matched in any case is held in lower case.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::checks) enum Count {
    ContainsAll(Vec<String>),
    Occurrences(String),
    UsesAny(Vec<String>),
    Language(&'static str),
    Sentences,
    Words,
    /// Whether there are exactly this many.
    Paragraphs(usize),
    FirstWord {
        nth: usize,
        of: usize,
        word: String,
    },
    Placeholders,
    Postscript(String),
    /// Whether there are exactly this many.
    Bullets(usize),
    SetAnswer,
    Highlights,
    Sections(String),
    Json,
    Title,
    TwoResponses,
    Start(String),
    End(String),
    Quoted,
    CapitalWords,
    EnglishCapitals,
    EnglishLowercase,
}

fn is_blank(text: &str) -> bool {
    text.trim().is_empty()
}

impl Count {
    pub fn of(&self, answer: &str) -> usize {
        match self {
            Self::ContainsAll(texts) => {
                let answer = answer.to_lowercase();
                texts.iter().all(|text| answer.contains(text)).into()
            }
            Self::Occurrences(text) => answer.to_lowercase().matches(text).count(),
            Self::UsesAny(words) => {
                let answer = answer.to_lowercase();
                words.iter().any(|word| tokens::has_word(&answer, word)).into()
            }
            Self::Language(code) => is_in(answer, code).into(),
            Self::Sentences => tokens::sentences(answer),
            Self::Words => tokens::words(answer),
            Self::Paragraphs(count) => divided(answer, "***").is_some_and(|parts| parts.len() == *count).into(),
            Self::FirstWord { nth, of, word } => {
                let paragraphs = answer.split("\n\n");
                // Blank paragraphs aren't counted, but they are numbered.
                let first = paragraphs.clone().nth(nth - 1).and_then(|paragraph| paragraph.split_whitespace().next());
                let first = first.unwrap_or_default().trim_start_matches('\'').trim_start_matches('"');
                let first = first.split(['.', ',', '?', '!', '\'', '"']).next().unwrap_or_default();
                (paragraphs.filter(|text| !is_blank(text)).count() == *of && first.to_lowercase() == *word).into()
            }
            Self::Placeholders => pattern!(r"\[.*?\]").find_iter(answer).count(),
            Self::Postscript(marker) => match (marker.as_str(), answer.to_lowercase()) {
                ("P.S.", answer) => pattern!(r"p\.\s?s\.").is_match(&answer).into(),
                ("P.P.S", answer) => pattern!(r"p\.\s?p\.\s?s").is_match(&answer).into(),
                (marker, answer) => answer.contains(&marker.to_lowercase()).into(),
            },
            Self::Bullets(count) => {
                let starred = pattern!(r"(?m)^\s*\*[^*].*$").find_iter(answer).count();
                (starred + answer.lines().filter(|line| line.trim_start().starts_with('-')).count() == *count).into()
            }
            Self::SetAnswer => pattern!(r"My answer is (yes|no|maybe)\.").is_match(answer).into(),
            Self::Highlights => {
                let found =
                    [pattern!(r"\*[^\n*]*\*"), pattern!(r"\*\*[^\n*]*\*\*")].map(|marks| marks.find_iter(answer));
                found.into_iter().flatten().filter(|found| !is_blank(found.as_str().trim_matches('*'))).count()
            }
            Self::Sections(marker) => {
                answer.split(marker).skip(1).filter(|rest| pattern!(r"^\s?\d").is_match(rest)).count()
            }
            Self::Json => {
                let fences = ["```json", "```Json", "```JSON", "```"].iter();
                let text = fences.fold(answer.trim(), |text, fence| text.strip_prefix(fence).unwrap_or(text));
                // Python reads these three as numbers.
                let text =
                    pattern!("NaN|-?Infinity").replace_all(text.strip_suffix("```").unwrap_or(text).trim(), " 0 ");
                serde_json::from_str::<IgnoredAny>(&text).is_ok().into()
            }
            Self::Title => {
                let mut titles = pattern!("<<.+>>").find_iter(answer);
                titles.any(|title| !is_blank(title.as_str().trim_start_matches('<').trim_end_matches('>'))).into()
            }
            Self::TwoResponses => matches!(divided(answer, "******").as_deref(), Some([a, b]) if a != b).into(),
            Self::Start(start) => answer.trim().to_lowercase().starts_with(start).into(),
            Self::End(end) => answer.trim().trim_matches('"').to_lowercase().ends_with(end).into(),
            Self::Quoted => answer.trim().strip_prefix('"').is_some_and(|rest| rest.ends_with('"')).into(),
            Self::CapitalWords => tokens::capital_words(answer),
            Self::EnglishCapitals => (tokens::is_in_capitals(answer) && is_in(answer, "en")).into(),
            Self::EnglishLowercase => {
                (answer.contains(char::is_lowercase) && !answer.contains(char::is_uppercase) && is_in(answer, "en"))
                    .into()
            }
        }
    }
}

/// The parts between dividers, unless one is blank. A divider may also start or end the answer.
fn divided<'a>(answer: &'a str, divider: &str) -> Option<Vec<&'a str>> {
    let mut parts: Vec<&str> = answer.split(divider).map(str::trim).collect();
    parts.pop_if(|last| last.is_empty());
    let parts = parts.strip_prefix(&[""]).unwrap_or(&parts);
    (!parts.contains(&"")).then(|| parts.to_vec())
}
