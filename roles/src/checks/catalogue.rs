//! Every check, as a count and the range that it must fall in.

use std::{ops::RangeInclusive, sync::LazyLock};

use anyhow::Result;

use super::{
    instruction::{Arguments, INSTRUCTIONS, Parameters},
    keyword::fold,
    measure::Measure::{self, *},
};

pub(super) type Test = (Measure, RangeInclusive<usize>);

/// A check's parameters, and how they make its test.
#[derive(Clone, Copy)]
pub(super) enum Form {
    Plain(fn() -> Test),
    Number(fn(usize) -> Test),
    Text(fn(String) -> Test),
    TextAndNumber(fn(String, usize) -> Test),
    /// Called as `name(parameter=value, ...)`.
    Named(Parameters, fn(&Arguments) -> Result<Test>),
}

#[derive(Clone)]
pub struct Entry {
    pub name: &'static str,
    /// Finishes "The answer ...". `N`, `TEXT` and `{parameter}` stand for the arguments.
    pub about: &'static str,
    /// Whether it describes a fault, and so takes a negative weight.
    pub is_fault: bool,
    pub(super) form: Form,
}

pub(super) const fn merit(name: &'static str, about: &'static str, form: Form) -> Entry {
    Entry { name, about, is_fault: false, form }
}

const fn fault(name: &'static str, about: &'static str, form: Form) -> Entry {
    Entry { name, about, is_fault: true, form }
}

pub(super) const fn at_least(count: usize) -> RangeInclusive<usize> {
    count..=usize::MAX
}

pub static CATALOGUE: LazyLock<Vec<Entry>> = LazyLock::new(|| [GENERAL, CONVERSATION, INSTRUCTIONS].concat());

pub(super) static GENERAL: &[Entry] = &[
    merit("min_words", "has at least N words", Form::Number(|n| (Words, at_least(n)))),
    merit("max_words", "has at most N words", Form::Number(|n| (Words, 0..=n))),
    merit("min_sentences", "has at least N sentences", Form::Number(|n| (Sentences, at_least(n)))),
    merit("max_sentences", "has at most N sentences", Form::Number(|n| (Sentences, 0..=n))),
    merit("min_paragraphs", "has at least N paragraphs", Form::Number(|n| (Paragraphs, at_least(n)))),
    merit("max_paragraphs", "has at most N paragraphs", Form::Number(|n| (Paragraphs, 0..=n))),
    merit("max_lines", "has at most N lines", Form::Number(|n| (Lines, 0..=n))),
    merit("max_characters", "has at most N characters", Form::Number(|n| (Characters, 0..=n))),
    merit("includes", "uses TEXT", Form::Text(|text| (Mentions(fold(&text)), at_least(1)))),
    merit(
        "includes_times",
        "uses TEXT at least N times",
        Form::TextAndNumber(|text, n| (Mentions(fold(&text)), at_least(n))),
    ),
    merit("excludes", "does not use TEXT", Form::Text(|text| (Mentions(fold(&text)), 0..=0))),
    merit("starts_with", "starts with TEXT", Form::Text(|text| (StartsWith(fold(&text)), at_least(1)))),
    merit("ends_with", "ends with TEXT", Form::Text(|text| (EndsWith(fold(&text)), at_least(1)))),
    merit("lowercase", "has no capital letters", Form::Plain(|| (Capitals, 0..=0))),
    merit("uppercase", "has no small letters", Form::Plain(|| (SmallLetters, 0..=0))),
    merit("no_commas", "has no commas", Form::Plain(|| (Marks(",".into()), 0..=0))),
    merit("has_digit", "has a digit", Form::Plain(|| (Digits, at_least(1)))),
    merit("no_digits", "has no digits", Form::Plain(|| (Digits, 0..=0))),
    merit("min_bullets", "has at least N list items", Form::Number(|n| (Bullets, at_least(n)))),
    merit("no_bullets", "has no list items", Form::Plain(|| (Bullets, 0..=0))),
    merit("quoted", "is wrapped in double quotes", Form::Plain(|| (Quoted, at_least(1)))),
    merit("json", "is valid JSON", Form::Plain(|| (Json, at_least(1)))),
    fault(
        "unfinished",
        "does not end in a full stop, question mark or exclamation mark",
        Form::Plain(|| (Finished, 0..=0)),
    ),
    fault("repeats_word", "uses one word more than N times", Form::Number(|n| (Repeats(1), at_least(n + 1)))),
    fault("repeats_phrase", "repeats a phrase of N words", Form::Number(|n| (Repeats(n), at_least(2)))),
    fault("echoes_prompt", "copies N words in a row from the prompt", Form::Number(|n| (Echoes(n), at_least(1)))),
];

static CONVERSATION: &[Entry] = &[
    merit("calls", "has a result from the tool TEXT", Form::Text(|name| (CallsTo(name), at_least(1)))),
    merit("min_calls", "makes at least N calls to tools", Form::Number(|n| (Calls, at_least(n)))),
    merit("max_calls", "makes at most N calls to tools", Form::Number(|n| (Calls, 0..=n))),
    merit("max_turns", "takes at most N turns", Form::Number(|n| (Turns, 0..=n))),
    fault("failed_call", "makes a call that is malformed or fails", Form::Plain(|| (FailedCalls, at_least(1)))),
];

impl Entry {
    /// How a call is written, given what stands for a number and for a text.
    pub fn call(&self, number: &str, text: &str) -> String {
        match self.form {
            Form::Plain(_) | Form::Named([], _) => self.name.into(),
            Form::Number(_) => format!("{}({number})", self.name),
            Form::Text(_) => format!("{}({text})", self.name),
            Form::TextAndNumber(_) => format!("{}({text}, {number})", self.name),
            Form::Named(parameters, _) => {
                let list = parameters.iter().map(|(name, sort)| format!("{name}={}", sort.placeholder(number, text)));
                format!("{}({})", self.name, list.collect::<Vec<_>>().join(", "))
            }
        }
    }

    pub fn signature(&self) -> String {
        self.call("N", "TEXT")
    }
}
