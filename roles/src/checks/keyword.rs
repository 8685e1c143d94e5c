//! Finds a keyword or phrase in an answer, as a reader would.

use std::sync::LazyLock;

use icu_normalizer::ComposingNormalizerBorrowed;
use regex::Regex;
use unicode_segmentation::UnicodeSegmentation;

/// The parts of what Unicode takes for one word, such as "aspirin's", "note:this" or "_this_". "Don't" and "3.5" have one.
static PART: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"'(?:s|d|m|ll|re|ve)\b|(?:[0-9]+(?:\.[0-9]+)+|n't\b|[^:._']_+[^:._']|[^:._'])+|.").expect("valid")
});
/// What makes "C++" and "C#" words of their own.
static SUFFIX: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^(?:\+\+|#\B)").expect("valid"));

/// One spelling for text that reads the same: in any case, with any style of quotation mark, however it is encoded.
pub fn fold(text: &str) -> String {
    let plain = |c| match c {
        '‘' | '’' | 'ʼ' | '＇' => Some('\''),
        '“' | '”' => Some('"'),
        '‐' | '‑' => Some('-'),
        '\u{ad}' | '\u{200b}' | '\u{2060}' | '\u{feff}' => None,
        other => Some(other),
    };
    let plain: String = text.chars().filter_map(plain).collect();
    ComposingNormalizerBorrowed::new_nfc().normalize(&plain.to_lowercase()).into_owned()
}

pub fn is_word(token: &str) -> bool {
    token.contains(char::is_alphanumeric)
}

/// Folded text as words, marks and single spaces. A hyphen within a word is a space.
pub fn tokens(text: &str) -> Vec<&str> {
    let (mut tokens, mut end) = (Vec::new(), 0);
    for (start, piece) in text.split_word_bound_indices() {
        if start < end {
            continue;
        }
        end = start + piece.len();
        let joins_words =
            || text[..start].ends_with(char::is_alphabetic) && text[end..].starts_with(char::is_alphabetic);
        if piece.trim().is_empty() || (piece == "-" && joins_words()) {
            tokens.extend((tokens.last() != Some(&" ")).then_some(" "));
        } else if let Some(suffix) = SUFFIX.find(&text[end..]).filter(|_| piece.ends_with(char::is_alphabetic)) {
            end += suffix.len();
            tokens.push(&text[start..end]);
        } else {
            tokens.extend(PART.find_iter(piece).map(|part| part.as_str()));
        }
    }
    tokens
}

/// The tokens of a phrase and of an answer that are compared. Marks count only for a phrase that has some.
pub fn compared<'a>(phrase: &'a str, answer: &'a str) -> [Vec<&'a str>; 2] {
    let [wanted, found] = [phrase.trim(), answer].map(tokens);
    let has_marks = wanted.iter().any(|token| !is_word(token) && *token != " ");
    let counts = |token: &&str| if has_marks { *token != "*" || phrase.contains('*') } else { is_word(token) };
    [wanted, found].map(|tokens| tokens.into_iter().filter(counts).collect())
}
