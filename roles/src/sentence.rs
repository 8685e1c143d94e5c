//! Divides text into sentences.

use std::{mem, sync::LazyLock};

use regex::Regex;
use unicode_segmentation::UnicodeSegmentation;

/// A full stop and then many spaces or brackets. The library looks ahead from each of them, which takes quadratic time.
static LONG_GAP: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\p{SB=ATerm}[\p{SB=Close}\p{SB=Sp}\p{SB=Extend}\p{SB=Format}]{32}").expect("valid"));

/// By Unicode's rules, but a long gap always ends a sentence. The pieces add up to the text.
pub fn split(text: &str) -> impl Iterator<Item = &str> {
    let mut start = 0;
    let ends = LONG_GAP.find_iter(text).map(|gap| gap.end()).chain([text.len()]);
    let parts = ends.map(move |end| &text[mem::replace(&mut start, end)..end]);
    parts.filter(|part| !part.is_empty()).flat_map(str::split_sentence_bounds)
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
