//! Which text `grade` takes for a task's response, and on which terms it scores it.

use std::{io::Write, process::Stdio};

use serde_json::{Value as Json, json};

use crate::{
    evaluation::grade,
    server::{Response, Server},
    support::{Lab, assert_mentions, column, with},
};

const OWN_ROWS: &str = "--data tasks.jsonl";
const JOINED: &str = "--data tasks.jsonl --responses responses.json";

/// Its rubric is met by a response that has `right` in it.
fn task(id: u32, prompt: &str, right: &str) -> Json {
    json!({ "id": id, "prompt": prompt, "rubric": [{ "check": format!("includes({right:?})"), "weight": 1 }] })
}

fn scores(lab: &Lab, arguments: &str) -> Json {
    column(&grade(lab, arguments).0, "score")
}

fn refusal(lab: &Lab, arguments: &str) -> String {
    lab.rubrium_fails(&format!("grade {arguments}"))
}

#[test]
fn a_reference_never_stands_in_for_a_missing_response() {
    let lab = Lab::new(&[]);
    for reference in ["answer", "ground_truth", "reference_answer"] {
        let row = with(task(0, "6*7?", "42"), reference, json!("42"));
        lab.write_tasks("tasks.jsonl", &[with(row.clone(), "response", Json::Null)]);
        assert_mentions(&refusal(&lab, OWN_ROWS), &[":1: has no response under `response`;"]);
        assert_eq!(scores(&lab, &format!("{OWN_ROWS} --set nodes.answers.blank_if_missing=true")), json!([0.0]));
        lab.write_tasks("tasks.jsonl", &[row]);
        assert_mentions(&refusal(&lab, OWN_ROWS), &["has no response", "nodes.answers.field"]);
        assert_mentions(&refusal(&lab, "--data tasks.jsonl --responses tasks.jsonl"), &["has no response"]);
    }
    lab.write_tasks("tasks.jsonl", &[with(task(0, "6*7?", "42"), "output", json!("42"))]);
    assert_mentions(&refusal(&lab, &format!("{OWN_ROWS} --set run.fields.ground_truth=output")), &["has no response"]);
    lab.write("responses.json", r#"[{"id": 0, "answer": "42", "response": null}]"#);
    assert_mentions(&refusal(&lab, JOINED), &["responses.json:1: has no response under `response`;"]);
}

#[test]
fn one_field_serves_the_whole_file_and_is_named() {
    let first = with(task(0, "6*7?", "42"), "output", json!("42"));
    let lab = Lab::new(std::slice::from_ref(&first));
    assert_mentions(&grade(&lab, OWN_ROWS).1, &["read from `output`"]);
    lab.write_tasks("tasks.jsonl", &[first, with(task(1, "1+1?", "2"), "completion", json!("2"))]);
    assert_mentions(&refusal(&lab, OWN_ROWS), &[":2: has no `output`, as earlier rows do, but has `completion`"]);

    lab.write("tasks.csv", "prompt,rubric,Response,completion\n6*7?,a,,42");
    assert_mentions(&refusal(&lab, "--data tasks.csv"), &["`response` and `completion` could each be"]);
    let row = with(with(task(0, "6*7?", "42"), "prompt_response", json!("41")), "responses", json!(["42"]));
    lab.write_tasks("tasks.jsonl", &[row]);
    assert_mentions(&refusal(&lab, OWN_ROWS), &["`responses` and `prompt_response`", "nodes.answers.field"]);
    assert_eq!(scores(&lab, &format!("{OWN_ROWS} --set nodes.answers.field=prompt_response")), json!([0.0]));
}

#[test]
fn a_response_may_be_at_a_path_or_end_a_conversation() {
    let turns = json!([{ "role": "user", "content": "42?" }, { "role": "assistant", "content": "No" }]);
    let lab = Lab::new(&[with(with(task(0, "6*7?", "42"), "out", json!([{ "content": "42" }])), "messages", turns)]);
    assert_eq!(scores(&lab, &format!("{OWN_ROWS} --set nodes.answers.field=out.0.content")), json!([1.0]));
    assert_eq!(scores(&lab, OWN_ROWS), json!([0.0]));
    assert_mentions(&refusal(&lab, &format!("{OWN_ROWS} --set nodes.answers.field=messages.0")), &["no response"]);
}

#[test]
fn keys_that_disagree_are_refused_until_one_is_chosen() {
    let lab = Lab::new(&[task(0, "6*7?", "42"), task(1, "1+1?", "two")]);
    let response = |index: u32, prompt: &str, text: &str| json!({ "index": index, "prompt": prompt, "response": text });
    lab.write_tasks("responses.json", &[response(0, "1+1?", "two"), response(1, "6*7?", "42")]);
    assert_mentions(&refusal(&lab, JOINED), &["responses.json:1 has this task's id but another prompt", "`key`"]);
    assert_eq!(scores(&lab, &format!("{JOINED} --set nodes.answers.key=prompt")), json!([1.0, 1.0]));
    assert_eq!(scores(&lab, &format!("{JOINED} --set nodes.answers.key=id")), json!([0.0, 0.0]));
    lab.write("responses.csv", "Id;Prompt;Response\n0.0;6*7?;42\n;6*7?;41\n1.0;;two");
    assert_eq!(scores(&lab, "--data tasks.jsonl --responses responses.csv"), json!([0.5, 1.0]));
}

#[test]
fn a_misspelt_field_or_a_file_for_other_tasks_is_not_scored_as_all_blank() {
    let lab = Lab::new(&[task(0, "6*7?", "42"), with(task(1, "1+1?", "two"), "said", json!("two"))]);
    let blank = "--set nodes.answers.blank_if_missing=true";
    assert_eq!(scores(&lab, &format!("{OWN_ROWS} {blank} --set nodes.answers.field=said")), json!([0.0, 1.0]));
    assert_mentions(&refusal(&lab, &format!("{OWN_ROWS} {blank} --set nodes.answers.field=sad")), &["nor has any"]);
    lab.write("responses.json", r#"{"id": 9, "response": "42"}"#);
    assert_mentions(&refusal(&lab, &format!("{JOINED} {blank}")), &["nor has any"]);
}

#[test]
fn responses_may_be_one_map_by_id() {
    let lab = Lab::new(&[task(0, "6*7?", "42"), task(1, "1+1?", "two")]);
    let researchqa = json!({ "1": { "answer": "three" }, "0": { "answer": "42" } });
    for text in [researchqa.to_string(), format!("{researchqa:#}"), json!({ "1": "three", "0": "42" }).to_string()] {
        lab.write("responses.json", &text);
        assert_eq!(scores(&lab, JOINED), json!([1.0, 0.0]));
    }
}

#[test]
fn a_stored_answers_tokens_are_a_real_count_or_refused() {
    let row = json!({ "prompt": "?", "response": "word ".repeat(500), "usage": { "out": 600 } });
    let nodes = "eval.score = 'short'\n\
                 nodes.short = { type = 'reward', formula = '1 - samples.tokens/100', inputs.samples = 'answers' }";
    let lab = Lab::of("evaluate+stored", &[row], nodes);
    assert_mentions(&lab.errors(&[]), &["nothing counts the tokens of `answers`", "nodes.answers.tokens"]);
    lab.run(&["nodes.answers.tokens=usage.out"]);
    assert_eq!(lab.lines("run/eval.jsonl")[0]["score"], json!([-5.0]));

    let measure = "nodes.long={ type='measure', figures.length='all[0].tokens', inputs.all='answers' }";
    let error = lab.run_in("measured", &[measure, "eval.score=long", "remove=['nodes.short']"]).unwrap_err();
    assert_mentions(&format!("{error:#}"), &["nothing counted this answer's tokens"]);
}

#[test]
fn healthbench_scores_the_same_in_any_layout() {
    let server = Server::start(|_| Response::says(r#"{"reason": "So.", "verdict": "Yes"}"#));
    let rubrics = json!([{ "criterion": "a", "points": 2 }, { "criterion": "b", "points": -8 }]);
    let lab = Lab::new(&[json!({ "prompt": "?", "response": "!", "reward_model": { "rubrics": rubrics } })]);
    lab.write("tasks.csv", &format!("prompt,response,rubrics\n?,!,\"{}\"", rubrics.to_string().replace('"', "\"\"")));
    for file in ["tasks.jsonl", "tasks.csv"] {
        assert_eq!(scores(&lab, &format!("--data {file} --judge {}", server.url)), json!([-3.0]), "{file}");
    }
}

#[test]
fn rubrichubs_rules_are_checks_with_their_parameters() {
    let rule = |id: &str, parameters: Json| json!({ "criterion": id, "points": 1, "tags": { "verifier": "rule", "parameters": parameters } });
    let row = |rules: &[Json]| {
        let bare: Json = rules.iter().map(|rule| json!({ "criterion": rule["criterion"], "points": 1 })).collect();
        json!({ "prompt": "?", "response": "One, two", "Rubrics": bare, "reward_model": { "rubrics": rules } })
    };
    let words = rule("length_constraints:number_words", json!({ "num_words": 2.0, "relation": "at least", "N": null }));
    let lab = Lab::new(&[row(&[rule("punctuation:no_comma", json!("{}")), words.clone()])]);
    assert_eq!(grade(&lab, OWN_ROWS).0[0]["met"], json!([false, true]));
    lab.write_tasks("tasks.jsonl", &[row(&[rule("count:vowels", Json::Null)])]);
    assert_mentions(&refusal(&lab, OWN_ROWS), &["no check is named `count:vowels`"]);
    lab.write_tasks("tasks.jsonl", &[with(row(&[words]), "reward_model", Json::Null)]);
    assert_mentions(&refusal(&lab, OWN_ROWS), &["is missing"]);
}

#[test]
fn tasks_may_come_through_a_pipe() {
    let lab = Lab::new(&[]);
    let csv = "prompt;response;rubric\n6*7?;42;\"[{\"\"check\"\": \"\"max_words(1)\"\", \"\"weight\"\": 1}]\"";
    for text in [with(task(0, "6*7?", "42"), "response", json!("42")).to_string(), csv.into()] {
        let mut command = lab.command("grade --data /dev/stdin");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("\"score\":1.0"), "{output:?}");
    }
}
