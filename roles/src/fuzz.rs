//! Feeds each parser that we wrote with its own examples, spliced with its own tokens. `PROPTEST_CASES` sets how many.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use minijinja::context;
use proptest::{
    collection::vec,
    prelude::{ProptestConfig, Strategy, any},
    sample::{Index, select},
    test_runner::{RngSeed, TestRunner},
};
use rand::{Rng as _, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use rubrium_actors::{Form, Origin, Sample};
use serde_json::{Value as Json, json};

use crate::{
    checks::{CATALOGUE, Check},
    formula::Formula,
    judge::final_answer::is_correct,
    python::protocol,
    rubrics::{own_rubric::OwnRubric, proposal::Format},
};

struct Parser {
    name: &'static str,
    examples: Vec<String>,
    /// Divided by `¦`.
    tokens: &'static str,
    /// Parses, asserts what must hold of any result, and says whether the text was accepted.
    read: fn(&str) -> bool,
}

/// Some of these change their length with their case, or are digits or spaces only outside ASCII.
const ANY_TOKENS: &str = " ¦\n¦\r¦\0¦\"¦\\¦,¦.¦-¦0¦1¦a¦99999999999999999999¦1e999¦é¦İ¦ß¦\u{212a}¦٣¦²¦\u{a0}¦\u{301}¦😀";

static CALLS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let call = |number| CATALOGUE.iter().map(move |entry| entry.call(number, "\"at least\""));
    call("2").chain([r#"language:response_language(language="en")"#.into()]).collect()
});

fn parsers() -> [Parser; 8] {
    let parser = |name, examples: &[&str], tokens, read| Parser {
        name,
        examples: examples.iter().map(|example| example.to_string()).collect(),
        tokens,
        read,
    };
    let verdicts = [
        "**No**, it doesn't.\nVerdict: No",
        "<think>Yes</think>```json\n{\"reasoning\": \"a\", \"verdict\": \"Yes\"}\n```",
        "It says {\"met\": true, \"a\": [{}]}",
        r#"{"verdicts": {"1": "Yes", "2": false}}"#,
        "1: Yes\n2) No",
        "Score: 7 out of 10.",
    ];
    let lines = [
        "[7,{\"returned\":{\"value\":[1,{\"a\":null}],\"figures\":[[\"a\",1,2]]}}]\n",
        "[1,{\"asked\":{\"number\":2,\"question\":{}}}]\n[1,{\"raised\":\"a\"}]\n",
    ];
    [
        parser(
            "verdict",
            &verdicts,
            "{¦}¦[¦]¦:¦*¦Yes¦Verdict: Yes ¦\"met\": true, ¦{\"a\":¦\n1: No¦/10¦</think>¦\\ud800",
            verdict,
        ),
        parser(
            "proposal",
            &["+3 [a]: Warns.\n-1 [B]: max_words(5)", "```\nNone.\n```"],
            "+¦:¦[¦]¦(¦)¦\n+1 [a]: json¦```",
            proposal,
        ),
        parser("own rubric", &["<r>\n1. It rhymes. [Rule]\n- B [rule].</r>"], "<r>¦</r>¦[¦]¦[Rule]\n¦) ", own_rubric),
        parser(
            "final answer",
            &[r"So \boxed{\frac{1}{2}}.", "The answer is **$0.50**.", "#### 1,800"],
            "\\boxed{¦{¦}¦\\text{¦\\frac¦/¦,000¦answer is¦answer¦####¦*¦$¦(¦)",
            final_answer,
        ),
        Parser {
            examples: CALLS.clone(),
            ..parser("check call", &[], "(¦)¦[¦]¦=¦{¦}¦TEXT¦ N ¦\"a\",¦a ¦1000000¦\\u0000", check_call)
        },
        parser(
            "checked answer",
            &["<<A>> Dr. X DON'T go.\n\n* [b] *c* \"d\" P.S. at least 1"],
            "*¦***¦<<¦>>¦[¦]¦'¦!¦(¦a ¦A¦. ¦@¦{\"a\":¦```¦at least ¦\n\n",
            checked_answer,
        ),
        parser(
            "formula",
            &["clamp(x - 1, 0, 1) * 2 if 'a' in s.tags else -x ** 2 // 3 % 2", "max(x, s.tags[0:1:1] == [s.text[1]])"],
            "(¦)¦[¦]¦{¦}¦:¦**¦*¦+x¦%¦//¦~¦|a¦'¦.a¦not ¦ is ¦ if x¦ or x¦<x¦}}¦9223372036854775807¦170141183460469231731687303715884105727",
            formula,
        ),
        parser("child's line", &lines, "[¦]¦{¦}¦:¦{\"a\":¦\"a\":1,¦null¦NaN¦\\ud800¦\"skipped\"", child_line),
    ]
}

fn verdict(text: &str) -> bool {
    let out_of_ten = Form { levels: json!(10).try_into().unwrap(), ..Form::default() };
    let read = |form: Form| {
        // The worst that it can have been shown is the reply itself.
        let (plain, quoting) = (form.read(text, "").ok(), form.read(text, text).ok());
        assert!(quoting.is_none() || quoting == plain);
        plain.inspect(|verdict| {
            assert_eq!(verdict.values.len(), form.items.unwrap_or(1));
            assert_eq!(form.read(&form.write(verdict), "").unwrap().values, verdict.values);
        })
    };
    [Form::default(), Form { items: Some(2), ..Form::default() }, out_of_ten].map(read).iter().any(Option::is_some)
}

fn proposal(text: &str) -> bool {
    let tags = [vec!["a".into(), "b".into()]];
    let [rubric, as_checks] =
        [Vec::new(), vec![&CATALOGUE[0]]].map(|checks| Format { checks, weights: [-3, 3], tags: &tags }.parse(text));
    assert_eq!((rubric.origin, rubric.criteria.len()), (as_checks.origin, as_checks.criteria.len()));
    let salvaged = Format { checks: Vec::new(), weights: [-3, 3], tags: &tags }.salvage(text);
    for criterion in rubric.criteria.iter().chain(&salvaged.criteria) {
        assert!((1.0..=3.0).contains(&criterion.weight.abs()) && criterion.check.is_none());
        assert!(criterion.tags.len() == 1 && !criterion.text.is_empty() && !criterion.text.contains('\n'));
    }
    rubric.origin == Origin::Proposed
}

fn own_rubric(text: &str) -> bool {
    let role: OwnRubric = serde_json::from_value(json!({ "tag": "r", "labels": { "Rule": 2 } })).unwrap();
    let Some(rubric) = role.parse(&Sample { thinking: text.into(), text: "A".into(), ..Sample::default() }) else {
        return false;
    };
    assert!(rubric.criteria.iter().all(|criterion| criterion.weight == 2.0 && !criterion.text.is_empty()));
    true
}

fn final_answer(text: &str) -> bool {
    assert!(is_correct(text, text));
    let is_half = is_correct(text, "0.5");
    assert!(!(is_half && is_correct(text, "1800")));
    is_half
}

/// The language detector is a library's, and takes milliseconds.
fn is_slow(call: &str) -> bool {
    call.contains("language") || call.contains("english")
}

fn check_call(text: &str) -> bool {
    let Ok(check) = text.parse::<Check>() else { return false };
    let criterion = check.criterion(1.0);
    let again: Check = criterion.check.as_ref().unwrap().parse().unwrap();
    assert_eq!(again.criterion(1.0), criterion);
    assert!(is_slow(text) || again.is_met(text, text) == check.is_met(text, text));
    assert!(check.clash(1.0, &again, 1.0).is_some());
    _ = check.clash(1.0, &again, -1.0);
    true
}

fn checked_answer(text: &str) -> bool {
    static CHECKS: LazyLock<Vec<Check>> = LazyLock::new(|| {
        let ours = CALLS.iter().filter(|call| !is_slow(call));
        ours.filter_map(|call| call.parse().ok()).collect()
    });
    let long =
        ["repeats_phrase", "echoes_prompt"].map(|name| format!("{name}({})", text.len() / 8 + 1).parse().unwrap());
    let met: Vec<&Check> = CHECKS.iter().chain(&long).filter(|check| check.is_met(text, text)).collect();
    assert!(!text.trim().is_empty() || met.iter().all(|check| check.entry.is_fault));
    !met.is_empty()
}

fn formula(text: &str) -> bool {
    let Ok(formula) = Formula::try_from(Json::from(text)) else { return false };
    _ = formula.unknown_variables(&["x", "s"]);
    let value = formula.evaluate(context! { x => 2, s => context! { text => "éa", tags => vec!["a"] } });
    value.inspect(|value| assert!(value.is_finite())).is_ok()
}

fn child_line(text: &str) -> bool {
    let (mut rest, mut events) = (text.as_bytes(), 0);
    loop {
        match protocol::read(&mut rest, protocol::MOST_BYTES) {
            Ok(Some(_)) => events += 1,
            Ok(None) => break assert_eq!(events, text.matches('\n').count()),
            Err(_) => return false,
        }
    }
    events > 0
}

impl Parser {
    fn tokens(&self) -> Vec<&'static str> {
        self.tokens.split('¦').chain(ANY_TOKENS.split('¦')).collect()
    }

    /// An example, in which a few stretches are replaced by tokens.
    fn texts(&self) -> impl Strategy<Value = String> {
        let splices = vec((any::<Index>(), 0..4usize, vec(select(self.tokens()), 0..4)), 0..6);
        (select(self.examples.clone()), splices).prop_map(|(example, splices)| {
            let mut text: Vec<char> = example.chars().collect();
            for (place, length, tokens) in splices {
                let start = place.index(text.len() + 1);
                text.splice(start..text.len().min(start + length), tokens.concat().chars());
            }
            text.into_iter().collect()
        })
    }
}

#[test]
fn no_text_breaks_a_parser() {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() };
    let failures = parsers().into_iter().filter_map(|parser| {
        let accepted = std::cell::Cell::new(0);
        let outcome = TestRunner::new(config.clone()).run(&parser.texts(), |text| {
            accepted.set(accepted.get() + u32::from((parser.read)(&text)));
            Ok(())
        });
        println!("{}: accepted {} of {}", parser.name, accepted.get(), config.cases);
        assert!(outcome.is_err() || accepted.get() > config.cases / 20, "{} hardly gets past its start", parser.name);
        outcome.err().map(|error| format!("{}: {error}", parser.name))
    });
    assert_eq!(failures.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn phrases_are_counted_as_by_comparing_every_run_of_words() {
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() };
    let words = || vec(select(vec!["a", "b"]), 1..14);
    let outcome = TestRunner::new(config).run(&(words(), words(), 1..8usize), |(answer, question, length)| {
        let is_met = |call: String| call.parse::<Check>().unwrap().is_met(&answer.join(" "), &question.join(" "));
        let count = |words: &[&str], run: &[&str]| words.windows(run.len()).filter(|other| *other == run).count();
        let runs = || answer.windows(length);
        assert_eq!(is_met(format!("repeats_phrase({length})")), runs().any(|run| count(&answer, run) > 1));
        assert_eq!(is_met(format!("echoes_prompt({length})")), runs().any(|run| count(&question, run) > 0));
        let start = &question[..length.min(question.len())];
        assert_eq!(is_met(format!("includes_times({:?}, 2)", start.join(" "))), count(&answer, start) >= 2);
        Ok(())
    });
    outcome.unwrap();
}

/// Repeats a token somewhere in an example. Eight times the text shouldn't take 24 times as long.
#[test]
#[ignore = "it measures time, so it is run by hand"]
fn no_text_takes_quadratic_time() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut slow = Vec::new();
    for parser in parsers() {
        let (began, mut tried, tokens) = (Instant::now(), 0, parser.tokens());
        while began.elapsed() < Duration::from_secs(5) {
            let (example, token) = (parser.examples.choose(&mut random).unwrap(), tokens.choose(&mut random).unwrap());
            let (before, after) = example.split_at(random.next_u32() as usize % (example.len() + 1));
            let time = |bytes: usize| {
                let (text, start) = ([before, &token.repeat(bytes / token.len()), after].concat(), Instant::now());
                (parser.read)(&text);
                start.elapsed()
            };
            let grows = |bytes, times: u32| time(8 * bytes) > Duration::from_micros(300).max(times * time(bytes));
            tried += 1;
            if grows(500, 12) && grows(4000, 24) && grows(4000, 24) {
                slow.push(format!("{}: {token:?} after {before:?} takes {:?} at 32 kB", parser.name, time(32_000)));
            }
        }
        println!("{}: repeated {tried} tokens", parser.name);
    }
    assert!(slow.is_empty(), "{}", slow.join("\n"));
}
