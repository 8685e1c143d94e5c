//! What checks count in an answer.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
};

use rubrium_actors::Turn;
use unicode_segmentation::UnicodeSegmentation;

use super::{
    instruction::Count,
    keyword::{self, fold},
};
use crate::checks::sentence;

/// A count. One that is a yes or a no counts 1 or 0.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Measure {
    Words,
    Sentences,
    Paragraphs,
    Lines,
    Characters,
    Bullets,
    Capitals,
    SmallLetters,
    Digits,
    /// Occurrences of a word or phrase, in any case.
    Mentions(String),
    /// Occurrences of exactly this text.
    Marks(String),
    StartsWith(String),
    EndsWith(String),
    Finished,
    Quoted,
    Json,
    /// Occurrences of the commonest phrase of this many words.
    Repeats(usize),
    /// Phrases of this many words that the question has too.
    Echoes(usize),
    Instruction(Count),
    /// Of a conversation: the calls that this tool answered, all calls, those that failed, and the first speaker's turns.
    CallsTo(String),
    Calls,
    FailedCalls,
    Turns,
}

fn words(folded: &str) -> Vec<&str> {
    folded.unicode_words().collect()
}

/// A number for each run of `length` words, the same for equal runs. Doubling keeps long runs from costing their square.
fn phrases(words: &[&str], length: usize) -> Vec<usize> {
    fn number<T: Hash + Eq>(items: impl Iterator<Item = T>) -> Vec<usize> {
        let mut first = HashMap::new();
        items.enumerate().map(|(place, item)| *first.entry(item).or_insert(place)).collect()
    }
    let (mut runs, mut reached) = (number(words.iter()), 1);
    while reached < length {
        let step = reached.min(length - reached);
        (runs, reached) = (number(runs.iter().zip(runs.iter().skip(step))), reached + step);
    }
    runs
}

/// How many of the answer's runs of `length` words the other text has too.
fn shared_phrases(answer: &[&str], other: &[&str], length: usize) -> usize {
    let count = other.len();
    let runs = phrases(&[other, answer].concat(), length);
    let known: HashSet<_> = runs.iter().take((count + 1).saturating_sub(length)).collect();
    runs.iter().skip(count).filter(|run| known.contains(run)).count()
}

fn is_bullet(line: &str) -> bool {
    let marker = line.trim_start().split_once(' ').map_or("", |(marker, _)| marker);
    matches!(marker, "-" | "*" | "•") || marker.strip_suffix(['.', ')']).is_some_and(|n| n.parse::<u32>().is_ok())
}

/// Compares whole words, so that "so" doesn't start "soup".
fn has_at_edge(answer: &str, phrase: &str, is_there: fn(&[&str], &[&str]) -> bool) -> usize {
    is_there(&keyword::tokens(&fold(answer)), &keyword::tokens(phrase.trim())).into()
}

impl Measure {
    /// Absent for a measure of the text.
    pub fn count_in_turns(&self, turns: &[Turn]) -> Option<usize> {
        let calls = turns.iter().flat_map(|turn| &turn.calls);
        Some(match self {
            Self::CallsTo(name) => calls.filter(|call| call.name == *name && !call.failed).count(),
            Self::Calls => calls.count(),
            Self::FailedCalls => calls.filter(|call| call.failed).count(),
            Self::Turns => turns.iter().filter(|turn| turn.speaker == "assistant").count().max(1),
            _ => return None,
        })
    }

    pub fn count(&self, answer: &str, question: &str) -> usize {
        let (untrimmed, answer) = (answer, answer.trim());
        let characters = |is: fn(char) -> bool| answer.chars().filter(|&c| is(c)).count();
        let is_blank = |line: &&str| line.trim().is_empty();
        match self {
            Self::CallsTo(_) | Self::Calls | Self::FailedCalls | Self::Turns => self.count_in_turns(&[]).unwrap_or(0),
            Self::Words => answer.unicode_words().count(),
            Self::Sentences => sentence::split(answer).filter(|piece| piece.contains(char::is_alphanumeric)).count(),
            Self::Paragraphs => {
                answer.lines().collect::<Vec<_>>().split(is_blank).filter(|run| !run.is_empty()).count()
            }
            Self::Lines => answer.lines().filter(|line| !is_blank(line)).count(),
            Self::Characters => answer.graphemes(true).count(),
            Self::Bullets => answer.lines().filter(|line| is_bullet(line)).count(),
            Self::Capitals => characters(char::is_uppercase),
            Self::SmallLetters => characters(char::is_lowercase),
            Self::Digits => characters(char::is_numeric),
            Self::Mentions(phrase) if !keyword::is_word(phrase) => fold(answer).matches(phrase).count(),
            Self::Mentions(phrase) => {
                let answer = fold(answer);
                let [wanted, found] = keyword::compared(phrase, &answer);
                shared_phrases(&found, &wanted, wanted.len())
            }
            Self::Marks(mark) => answer.matches(mark).count(),
            Self::StartsWith(start) => has_at_edge(answer, start, |all, start| all.starts_with(start)),
            Self::EndsWith(end) => has_at_edge(answer, end, |all, end| all.ends_with(end)),
            Self::Finished => {
                let closers = ['"', '\'', '”', '’', ')', '*'];
                answer.trim_end_matches(closers).ends_with(['.', '!', '?', '。', '！', '？']).into()
            }
            Self::Quoted => answer.strip_prefix(['"', '“']).is_some_and(|rest| rest.ends_with(['"', '”'])).into(),
            Self::Json => {
                let fenced = answer.strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
                let text = fenced.map_or(answer, |inside| inside.trim_start_matches("json"));
                serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok().into()
            }
            Self::Repeats(length) => {
                let mut counts: HashMap<usize, usize> = HashMap::new();
                phrases(&words(&fold(answer)), *length)
                    .into_iter()
                    .for_each(|phrase| *counts.entry(phrase).or_default() += 1);
                counts.into_values().max().unwrap_or(0)
            }
            Self::Echoes(length) => shared_phrases(&words(&fold(answer)), &words(&fold(question)), *length),
            Self::Instruction(count) => count.of(untrimmed),
        }
    }

    /// Text that an answer must hold for this count to be above 0.
    pub fn required_text(&self) -> Option<&str> {
        match self {
            Self::Mentions(text) | Self::Marks(text) | Self::StartsWith(text) | Self::EndsWith(text) => Some(text),
            _ => None,
        }
    }

    /// Whether adding text to an answer can only raise this count, in whatever case that text is written.
    pub fn only_grows(&self) -> bool {
        matches!(self, Self::Words | Self::Characters | Self::Digits | Self::Mentions(_) | Self::Marks(_))
    }
}
