//! The 25 kinds of instruction, under the benchmark's own ids and argument names.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

use super::{Arguments, Count, Count::*, Parameters, Sort::*, language};
use crate::checks::{
    catalogue::{Entry, Form, Test, at_least, merit},
    measure::Measure,
};

type Build = fn(&Arguments) -> Result<Test>;

const fn kind(name: &'static str, about: &'static str, parameters: Parameters, build: Build) -> Entry {
    merit(name, about, Form::Named(parameters, build))
}

fn within(count: Count, range: RangeInclusive<usize>) -> Result<Test> {
    Ok((Measure::Instruction(count), range))
}

fn holds(count: Count) -> Result<Test> {
    within(count, at_least(1))
}

fn related(count: Count, given: &Arguments, relation: &str, number: &str) -> Result<Test> {
    let (bound, is_least) = (given.number(number), given.text(relation) == "at least");
    ensure!(is_least || bound > 0, "no count is less than 0");
    within(count, if is_least { at_least(bound) } else { 0..=bound - 1 })
}

pub(in crate::checks) static INSTRUCTIONS: &[Entry] = &[
    kind("keywords:existence", "contains each of {keywords}", &[("keywords", Texts)], |given| {
        holds(ContainsAll(given.lowercase_texts("keywords")))
    }),
    kind(
        "keywords:frequency",
        "contains {keyword} {relation} {frequency} times",
        &[("keyword", Text), ("relation", Relation), ("frequency", Number)],
        |given| related(Occurrences(given.text("keyword").to_lowercase()), given, "relation", "frequency"),
    ),
    kind("keywords:forbidden_words", "uses none of {forbidden_words}", &[("forbidden_words", Texts)], |given| {
        within(UsesAny(given.lowercase_texts("forbidden_words")), 0..=0)
    }),
    kind(
        "keywords:letter_frequency",
        "has the character {letter} {let_relation} {let_frequency} times",
        &[("letter", Text), ("let_relation", Relation), ("let_frequency", Number)],
        |given| {
            ensure!(given.text("letter").chars().count() == 1, "`letter` must be one character");
            related(Occurrences(given.text("letter").to_lowercase()), given, "let_relation", "let_frequency")
        },
    ),
    kind("language:response_language", "is in the language {language}", &[("language", Text)], |given| {
        holds(Language(language::known(given.text("language"))?))
    }),
    kind(
        "length_constraints:number_sentences",
        "has {relation} {num_sentences} sentences",
        &[("relation", Relation), ("num_sentences", Number)],
        |given| related(Sentences, given, "relation", "num_sentences"),
    ),
    kind(
        "length_constraints:number_paragraphs",
        "has exactly {num_paragraphs} paragraphs, divided by ***",
        &[("num_paragraphs", Number)],
        |given| holds(Paragraphs(given.number("num_paragraphs"))),
    ),
    kind(
        "length_constraints:number_words",
        "has {relation} {num_words} words",
        &[("relation", Relation), ("num_words", Number)],
        |given| related(Words, given, "relation", "num_words"),
    ),
    kind(
        "length_constraints:nth_paragraph_first_word",
        "has exactly {num_paragraphs} paragraphs, and number {nth_paragraph} starts with {first_word}",
        &[("num_paragraphs", Number), ("nth_paragraph", Number), ("first_word", Text)],
        |given| {
            let (of, nth) = (given.number("num_paragraphs"), given.number("nth_paragraph"));
            ensure!((1..=of).contains(&nth), "`nth_paragraph` must be from 1 to `num_paragraphs`");
            holds(FirstWord { nth, of, word: given.text("first_word").to_lowercase() })
        },
    ),
    kind(
        "detectable_content:number_placeholders",
        "has at least {num_placeholders} placeholders in square brackets",
        &[("num_placeholders", Number)],
        |given| within(Placeholders, at_least(given.number("num_placeholders"))),
    ),
    kind(
        "detectable_content:postscript",
        "has a postscript marked {postscript_marker}",
        &[("postscript_marker", Text)],
        |given| holds(Postscript(given.text("postscript_marker").into())),
    ),
    kind(
        "detectable_format:number_bullet_lists",
        "has exactly {num_bullets} bullet points",
        &[("num_bullets", Number)],
        |given| holds(Bullets(given.number("num_bullets"))),
    ),
    kind(
        "detectable_format:constrained_response",
        r#"says "My answer is yes.", "My answer is no." or "My answer is maybe.""#,
        &[],
        |_| holds(SetAnswer),
    ),
    kind(
        "detectable_format:number_highlighted_sections",
        "has at least {num_highlights} passages between asterisks",
        &[("num_highlights", Number)],
        |given| within(Highlights, at_least(given.number("num_highlights"))),
    ),
    kind(
        "detectable_format:multiple_sections",
        "has at least {num_sections} sections, each marked {section_spliter} and a number",
        &[("section_spliter", Text), ("num_sections", Number)],
        |given| within(Sections(given.text("section_spliter").into()), at_least(given.number("num_sections"))),
    ),
    kind("detectable_format:json_format", "is JSON, which may be fenced", &[], |_| holds(Json)),
    kind("detectable_format:title", "has a title in double angle brackets", &[], |_| holds(Title)),
    kind("combination:two_responses", "gives two different responses, divided by ******", &[], |_| holds(TwoResponses)),
    kind(
        "combination:repeat_prompt",
        "starts by repeating {prompt_to_repeat}",
        &[("prompt_to_repeat", Text)],
        |given| holds(Start(given.text("prompt_to_repeat").to_lowercase())),
    ),
    kind("startend:end_checker", "ends with {end_phrase}", &[("end_phrase", Text)], |given| {
        holds(End(given.text("end_phrase").to_lowercase()))
    }),
    kind("startend:quotation", "is wrapped in straight double quotes", &[], |_| holds(Quoted)),
    kind(
        "change_case:capital_word_frequency",
        "has {capital_relation} {capital_frequency} words in capitals",
        &[("capital_relation", Relation), ("capital_frequency", Number)],
        |given| related(CapitalWords, given, "capital_relation", "capital_frequency"),
    ),
    kind("change_case:english_capital", "is in English, all in capitals", &[], |_| holds(EnglishCapitals)),
    kind("change_case:english_lowercase", "is in English, with no capitals", &[], |_| holds(EnglishLowercase)),
    kind("punctuation:no_comma", "has no commas", &[], |_| Ok((Measure::Marks(",".into()), 0..=0))),
];
