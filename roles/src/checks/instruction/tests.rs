use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::checks::Check;

/// For each kind: an answer that the reference checker passes, and one that it fails.
const EXAMPLES: &[(&str, &str, &str)] = &[
    (r#"keywords:existence(keywords=["Sea","salt"])"#, "A salty season.", "The sea."),
    (r#"keywords:frequency(keyword="sea", relation="less than", frequency=2)"#, "Sea.", "Sea season."),
    (r#"keywords:forbidden_words(forbidden_words=["sea","mer"])"#, "A season, mère.", "The SEA's."),
    (r#"keywords:letter_frequency(letter="S", let_relation="at least", let_frequency=2)"#, "Seas", "Sea"),
    (r#"language:response_language(language="sw")"#, "Bahari ina chumvi kwa sababu ya mito.", "The sea is salty."),
    (
        r#"length_constraints:number_sentences(relation="at least", num_sentences=3)"#,
        "1. Salt, e.g. this. Yes",
        "Dr. J. Smith said \"wait... no.\" It was 3.5 km (or so.)",
    ),
    ("length_constraints:number_paragraphs(num_paragraphs=2)", "***\nOne\n***\nTwo\n***", "One *** *** Two"),
    (r#"length_constraints:number_words(relation="at least", num_words=4)"#, "It's 3.5", "One two_three - four"),
    (
        r#"length_constraints:nth_paragraph_first_word(num_paragraphs=2, nth_paragraph=2, first_word="So")"#,
        "One.\n\n\"So, two.\"",
        "One.\n\n\n\nSo, two.",
    ),
    ("detectable_content:number_placeholders(num_placeholders=2)", "[a] []", "[[a] b] [c\n]"),
    (r#"detectable_content:postscript(postscript_marker="P.S.")"#, "Bye. p. s. Hi", "PS: Hi"),
    ("detectable_format:number_bullet_lists(num_bullets=3)", "*a*\n - b\n---\n**c**", "* a\n- b\n1. c"),
    ("detectable_format:constrained_response", "Well. My answer is no.", "my answer is no."),
    ("detectable_format:number_highlighted_sections(num_highlights=2)", "*a* **b**", "*a* * * *b\nc*"),
    (r#"detectable_format:multiple_sections(section_spliter="Day", num_sections=2)"#, "Day 1 Day2", "Day 1 DAY 2"),
    ("detectable_format:json_format", "```JSON\n[NaN, -Infinity]\n```", "Here: {}"),
    ("detectable_format:title", "On <<Salt>>", "<< >>\n<<a\nb>>"),
    ("combination:two_responses", "A\n******\nB\n******", "A ****** A"),
    (r#"combination:repeat_prompt(prompt_to_repeat="Why, (a=b)? ")"#, " why, (a=b)? So.", "So: Why, (a=b)?"),
    (r#"startend:end_checker(end_phrase="Any more?")"#, "\"So. ANY more?\"\n", "Any more? Bye."),
    ("startend:quotation", " \"Deep\" ", "“Deep”"),
    (
        r#"change_case:capital_word_frequency(capital_relation="at least", capital_frequency=3)"#,
        "I'm sure: DON'T.",
        "WELL-KNOWN AND/OR Odd 42",
    ),
    ("change_case:english_capital", "THE WATER THAT WE THINK OF IS THERE.", "THE WATER THAT WE THINK OF is THERE."),
    ("change_case:english_lowercase", "the sea is salty because of rivers.", "la mer est salée à cause des rivières."),
    ("punctuation:no_comma", "深，蓝", "Deep, blue"),
];

fn check(call: &str) -> Check {
    call.parse().unwrap()
}

#[test]
fn every_kind_tells_its_examples_apart() {
    let covered: Vec<&str> = EXAMPLES.iter().map(|(call, ..)| check(call).entry.name).collect();
    assert_eq!(covered, INSTRUCTIONS.iter().map(|entry| entry.name).collect::<Vec<_>>());
    for (call, meets, misses) in EXAMPLES {
        let verdicts = [meets, misses, &" \n"].map(|answer| check(call).is_met(answer, ""));
        assert_eq!(verdicts, [true, false, false], "{call}");
        assert_eq!(check(call).criterion(1.0).check.unwrap(), *call);
    }
}

#[test]
fn arguments_come_in_any_order_and_make_a_sentence() {
    let criterion =
        check(r#"keywords:frequency( frequency = 2,keyword="{relation}", relation="at least")"#).criterion(1.0);
    assert_eq!(criterion.text, r#"The answer contains "{relation}" at least 2 times."#);
}

#[test]
fn a_bad_call_names_its_argument() {
    let cases = [
        (r#"length_constraints:number_words(relation="at least")"#, "`num_words` is missing"),
        (r#"length_constraints:number_words(relation="over", num_words=3)"#, "`relation`: must be \"at least\" or"),
        (r#"length_constraints:number_words(relation="less than", num_words=0)"#, "less than 0"),
        ("detectable_format:title(size=3)", "it takes no `size`"),
        ("keywords:existence(keywords=[])", "a list of texts"),
        (r#"language:response_language(language="French")"#, "must be one of af"),
        ("count:word_count_range(min_words=3)", "no check is named `count:word_count_range`"),
    ];
    for (call, expected) in cases {
        let error = call.parse::<Check>().err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn arguments_are_plain_text(text in r#"[a-z][(\[\\*+?.|)", =é海]{1,8}[a-z]"#, other in "\\PC{0,30}") {
        let quoted = Json::from(text.as_str());
        let answer = format!("{other} {text} 1");
        prop_assert!(check(&format!("keywords:existence(keywords=[{quoted}])")).is_met(&answer, ""), "absent");
        let forbidden = check(&format!("keywords:forbidden_words(forbidden_words=[{quoted}])"));
        prop_assert!(!forbidden.is_met(&answer, "") && forbidden.is_met(&format!("{text}s"), ""), "misread");
    }

    #[test]
    fn any_answer_gets_the_same_verdict_every_time(answer in "(\\PC|[ .?*'\n]){0,40}") {
        for (call, ..) in EXAMPLES {
            prop_assert_eq!(check(call).is_met(&answer, ""), check(call).is_met(&answer, ""));
        }
    }
}
