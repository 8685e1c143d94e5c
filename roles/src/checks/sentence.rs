//! Divides text into sentences.

use std::{iter, mem, sync::LazyLock};

use regex::Regex;
use sentencex::languages::{English, Language};
use unicode_segmentation::UnicodeSegmentation;

/// A full stop and then many spaces or brackets. The library looks ahead from each of them, which takes quadratic time.
static LONG_GAP: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\p{SB=ATerm}[\p{SB=Close}\p{SB=Sp}\p{SB=Extend}\p{SB=Format}]{32}").expect("valid"));
static LIST_NUMBER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^[ \t#*]*[0-9]{1,3}\.\** +$").expect("valid"));

/// By Unicode's rules, but neither an abbreviation nor a list item's number ends a sentence. The pieces add up to the text.
pub fn split(text: &str) -> impl Iterator<Item = &str> {
    let (mut pieces, mut rest) = (by_unicode(text).peekable(), text);
    iter::from_fn(move || {
        let mut last = pieces.next()?;
        let is_line_start = text[..text.len() - rest.len()].chars().next_back().is_none_or(|c| c == '\n');
        let (mut length, mut is_number) = (last.len(), is_line_start && LIST_NUMBER.is_match(last));
        while let Some(next) = pieces.next_if(|next| is_number || is_abbreviated(last, next)) {
            (length, last, is_number) = (length + next.len(), next, false);
        }
        let sentence;
        (sentence, rest) = rest.split_at(length);
        Some(sentence)
    })
}

/// A long gap always ends a piece.
fn by_unicode(text: &str) -> impl Iterator<Item = &str> {
    let mut start = 0;
    let ends = LONG_GAP.find_iter(text).map(|gap| gap.end()).chain([text.len()]);
    let parts = ends.map(move |end| &text[mem::replace(&mut start, end)..end]);
    parts.filter(|part| !part.is_empty()).flat_map(str::split_sentence_bounds)
}

/// Only the library's lists are used. Its splitter finds no end within quotation marks or after "me.", which a
/// model that is rewarded for few sentences would learn.
fn is_abbreviated(piece: &str, next: &str) -> bool {
    let Some(before) = piece.strip_suffix(". ") else { return false };
    let word = before.rsplit(|c: char| !c.is_alphanumeric() && c != '.').next().unwrap_or_default();
    let (lower, next) = (word.to_lowercase(), next.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default());
    let is_known = English {}.get_abbreviations().contains(&lower);
    match &*lower {
        "e.g" | "i.e" | "vs" | "cf" => true,
        _ if next.starts_with(char::is_numeric) => is_known,
        "no" | "ok" => false,
        _ => is_known && word.starts_with(char::is_uppercase) && !English {}.get_sentence_starters().contains(next),
    }
}

#[test]
fn abbreviations_and_list_numbers_end_no_sentence() {
    let one = [
        "Dr. Smith is here.",
        "Ask Mr. J. R. Hill of St. Louis.",
        "Cats vs. Dogs, e.g. Rex.",
        "See Fig. 3.",
        "1. Salt",
    ];
    let two = [
        "Give it to me. Sam won't.",
        "No. Paris is.",
        "In the U.S. It is big.",
        "\"Go. Stay.\"",
        "It is 5. Go.",
        "Dr.\nNo",
    ];
    for (count, texts) in [(1, &one[..]), (2, &two)] {
        for text in texts {
            assert_eq!((split(text).count(), &*split(text).collect::<String>()), (count, *text));
        }
    }
}

#[test]
fn a_long_gap_ends_a_sentence_and_loses_no_text() {
    assert_eq!(split("So etc. and on. Next").collect::<Vec<_>>(), ["So etc. and on. ", "Next"]);
    let gap = " ".repeat(32);
    assert_eq!(
        split(&format!("So etc.{gap} and on")).collect::<Vec<_>>(),
        [format!("So etc.{gap}").as_str(), " and on"]
    );
    assert_eq!(split("").count(), 0);
}
