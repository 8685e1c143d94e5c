use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;

const QUESTION: &str = "Write one line about the deep blue sea.";

/// For each check: an answer that meets it, and one that doesn't.
const EXAMPLES: &[(&str, &str, &str)] = &[
    ("min_words(3)", "It's very salty.", "It's salty - !"),
    ("max_words(2)", "It's salty - !", "It's very salty."),
    ("min_sentences(2)", "Is it 3.5 km? Yes.", "It is 3.5 km deep."),
    ("max_sentences(1)", "It is 3.5 km deep.", "Is it 3.5 km? Yes."),
    ("min_paragraphs(2)", "One.\r\n \r\nTwo.", "One.\nTwo."),
    ("max_paragraphs(1)", "One.\nTwo.\n\n", "One.\n\n\nTwo."),
    ("max_lines(2)", "One\n\nTwo", "One\nTwo\nThree"),
    ("max_characters(3)", "海很深", "Deep"),
    (r#"includes("sea salt")"#, "Sea  salt, please.", "Sea salts."),
    (r#"includes_times("sea", 2)"#, "Sea to sea.", "Sea to seas."),
    (r#"excludes("sea")"#, "A season.", "The SEA!"),
    (r#"starts_with("So")"#, " so, it is.", "Soup is."),
    (r#"ends_with("!")"#, "Deep!\n", "Deep! Yes."),
    ("lowercase", "la mer, 2", "la mÉr"),
    ("uppercase", "SEA 2", "SEa"),
    ("no_commas", "Deep; blue.", "Deep, blue."),
    ("has_digit", "7 seas", "Seven seas"),
    ("no_digits", "Seven seas", "7 seas"),
    ("min_bullets(2)", "- salt\n 2. water", "-5 degrees\n* salt"),
    ("no_bullets", "*Deep* sea", "1) Deep"),
    ("quoted", "\"Deep.\"", "\""),
    ("json", "```json\n{\"deep\": true}\n```", "{deep: true}"),
    ("unfinished", "It is deep and", "It is \"deep.\""),
    ("repeats_word(2)", "Sea, sea and SEA.", "Sea and sea."),
    ("repeats_phrase(2)", "Deep sea, deep sea.", "Deep sea, deep water."),
    ("echoes_prompt(3)", "The Deep Blue.", "A deep blue ocean."),
];

const PIECES: &[&str] = &["sea", "Sea salt", "So", "SEA", " ", " ", ",", ".", "!", "\n", "\n\n", "- ", "7", "\""];

fn check(call: &str) -> Check {
    call.parse().unwrap()
}

#[test]
fn every_check_tells_its_examples_apart() {
    let covered: Vec<&str> = EXAMPLES.iter().map(|(call, ..)| check(call).entry.name).collect();
    assert_eq!(covered, catalogue::GENERAL.iter().map(|entry| entry.name).collect::<Vec<_>>());
    for (call, meets, misses) in EXAMPLES {
        assert!(check(call).is_met(meets, QUESTION), "{call} on {meets:?}");
        assert!(!check(call).is_met(misses, QUESTION), "{call} on {misses:?}");
        assert!(check(call).entry.is_fault || !check(call).is_met(" \n", QUESTION), "{call} on a blank");
    }
}

#[test]
fn a_keyword_keeps_its_marks_and_is_found_however_it_is_typeset() {
    let cases = [
        ("C++", "I like C++17.", "I like C"),
        ("C#", "In **C#**, yes", "I like C. #1"),
        ("C", "I like C.", "I like C++ and C#"),
        (".NET", "Use .NET.", "Fine. Net gain"),
        ("$5", "It is $5.", "It is 5 or $50"),
        ("5%", "Up 5%!", "Up 5, or 2.5%"),
        ("don't", "I don’t.", "I do, Don."),
        ("don’t", "DON'T", "dont"),
        ("can", "I can.", "I can’t."),
        ("aspirin", "Aspirin's fine", "Aspirins"),
        ("aspirin", "_Aspirin_", "no_aspirin"),
        ("aspirin", "Take:aspi\u{ad}rin", "aspiring"),
        ("D", "(D)", "I'd say"),
        ("café", "CAFE\u{301}", "cafe"),
        ("well-known", "It is well known.", "well, unknown"),
        ("海", "大海很深", "很深"),
    ];
    for (keyword, has, lacks) in cases {
        let verdicts = |name| [has, lacks].map(|answer| check(&format!("{name}(\"{keyword}\")")).is_met(answer, ""));
        assert_eq!([verdicts("includes"), verdicts("excludes")], [[true, false], [false, true]], "{keyword}");
    }
    assert!(
        check(r#"starts_with("It's")"#).is_met("It’s so.", "") && !check(r#"starts_with("caf")"#).is_met("Café", "")
    );
    assert!(check("max_sentences(1)").is_met("Dr. Smith is here.", ""));
}

#[test]
fn a_bad_call_says_how_to_write_it() {
    let error = |call: &str| call.parse::<Check>().err().unwrap().to_string();
    assert!(error("max_word(3)").contains("did you mean `max_words`?"));
    for call in ["max_words", "max_words(0)", "max_words(-1)", "max_words(2.5)", "max_words(1, 2)", "max_words(3"] {
        assert!(error(call).contains("`max_words(N)`"), "{call}");
    }
    assert!(error("includes(sea)").contains("double quotes"));
}

#[test]
fn a_call_has_one_spelling_and_a_sentence() {
    let criterion = check(r#" includes_times ( "N TEXT" ,2 )"#).criterion(1.0);
    assert_eq!(criterion.check.unwrap(), r#"includes_times("N TEXT", 2)"#);
    assert_eq!(criterion.text, r#"The answer uses "N TEXT" at least 2 times."#);
    assert_eq!(check("echoes_prompt(1)").criterion(-1.0).text, "The answer copies 1 word in a row from the prompt.");
}

#[test]
fn clashes_are_found_in_both_directions() {
    use Clash::*;
    let cases = [
        ("max_words(8)", 1.0, "max_words(12)", 1.0, Some(Repeats)),
        ("min_words(13)", 1.0, "max_words(12)", 1.0, Some(Contradicts)),
        ("min_words(12)", 1.0, "max_words(12)", 1.0, None),
        ("has_digit", -1.0, "no_digits", 1.0, Some(Repeats)),
        ("lowercase", 1.0, "lowercase", -1.0, Some(Contradicts)),
        ("lowercase", 1.0, "uppercase", 1.0, Some(Contradicts)),
        (r#"includes("Sea")"#, 1.0, r#"excludes("sea")"#, 1.0, Some(Contradicts)),
        (r#"starts_with("The sea")"#, 1.0, r#"excludes("sea")"#, 1.0, Some(Contradicts)),
        (r#"starts_with("Well,")"#, 1.0, "no_commas", 1.0, Some(Contradicts)),
        (r#"starts_with("The")"#, 1.0, "lowercase", 1.0, None),
        (r#"starts_with("The")"#, 1.0, r#"starts_with("A")"#, 1.0, Some(Contradicts)),
        (r#"ends_with("sea")"#, 1.0, "unfinished", -1.0, Some(Contradicts)),
        (r#"ends_with("!")"#, 1.0, "unfinished", -1.0, None),
        (r#"includes_times("sea", 3)"#, 1.0, "repeats_word(2)", -1.0, Some(Contradicts)),
        ("min_bullets(3)", 1.0, "max_lines(2)", 1.0, Some(Contradicts)),
    ];
    for (a, a_weight, b, b_weight, expected) in cases {
        assert_eq!(check(a).clash(a_weight, &check(b), b_weight), expected, "{a} and {b}");
        assert_eq!(check(b).clash(b_weight, &check(a), a_weight), expected, "{b} and {a}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_answer_satisfies_two_criteria_said_to_contradict(
        pieces in vec(select(PIECES), 0..10),
    ) {
        let answer = pieces.concat();
        prop_assume!(answer.contains(char::is_alphabetic));
        let criteria: Vec<_> =
            EXAMPLES.iter().flat_map(|(call, ..)| [(check(call), 1.0), (check(call), -1.0)]).collect();
        let satisfied: Vec<_> =
            criteria.iter().filter(|(check, weight)| check.is_met(&answer, QUESTION) == (*weight > 0.0)).collect();
        for (a, a_weight) in &satisfied {
            for (b, b_weight) in &satisfied {
                let clash = a.clash(*a_weight, b, *b_weight);
                prop_assert_ne!(clash, Some(Clash::Contradicts), "{} and {}", a.entry.name, b.entry.name);
            }
        }
    }

    #[test]
    fn any_text_can_be_checked_or_offered_as_a_call(text in "\\PC{0,40}") {
        for (call, ..) in EXAMPLES {
            let check = check(call);
            prop_assert_eq!(check.is_met(&text, QUESTION), check.is_met(&format!("\n {text} "), QUESTION));
        }
        let call = format!("includes({})", Json::from(text.as_str()));
        prop_assert_eq!(call.parse::<Check>().is_ok(), !text.trim().is_empty());
    }
}
