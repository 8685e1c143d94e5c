//! `rubrium chat` and `rubrium generate`, and what `validate` says of a model.

use std::{io::Write, process::Stdio};

use serde_json::{Value as Json, json};

use crate::{
    server::{Response, Server},
    support::{Lab, assert_mentions, column},
};

fn chat(lab: &Lab, arguments: &str, typed: &str) -> String {
    let mut child =
        lab.command(&format!("chat {arguments}")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(typed.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

fn rows(printed: &str) -> Vec<Json> {
    printed.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_chat_keeps_its_turns_and_shows_the_models_text_as_text() {
    let server = Server::start(|call| {
        Response::says(format!("{} turns\n\u{1b}[2J", call.body["messages"].as_array().unwrap().len()))
    });
    let printed = chat(&Lab::new(&[]), &format!("{} --system Brief.", server.url), "Hello\n\nAgain\r\n");
    assert_eq!(printed, "2 turns\n\\u{1b}[2J\n\n4 turns\n\\u{1b}[2J\n\n");
    let last = server.calls().pop().unwrap().body;
    assert_eq!(
        column(last["messages"].as_array().unwrap(), "content"),
        json!(["Brief.", "Hello", "2 turns\n\u{1b}[2J", "Again"])
    );
}

#[test]
fn generated_answers_keep_the_files_order_and_can_be_graded() {
    let task =
        |n: usize| json!({ "prompt": "word ".repeat(n + 1), "rubric": [{ "check": "max_words(10)", "weight": 1 }] });
    let lab = Lab::new(&Vec::from_iter((0..70).map(task)));
    let server = Server::start(|call| Response::says(call.prompt().to_string()));
    let printed = lab.rubrium(&format!("generate {} --data tasks.jsonl", server.url));
    let words = |row: &Json| row["response"].as_str().unwrap().split_whitespace().count();
    assert!(rows(&printed).iter().map(words).eq(1..=70));

    lab.write("responses.jsonl", &printed);
    let scores = column(&rows(&lab.rubrium("grade --data tasks.jsonl --responses responses.jsonl")), "score");
    assert_eq!(scores, Json::from_iter((0..70).map(|n| f64::from(n < 10))));
    assert_mentions(&lab.rubrium_fails("generate any --data tasks.jsonl --checkpoint best"), &["needs a run's folder"]);
}

#[test]
fn the_scenario_writes_answers_into_a_run() {
    let lab = Lab::of("write-answers", &crate::support::tasks(3), "");
    lab.run(&[]);
    assert_eq!(column(&lab.lines("run/data/answers.jsonl"), "completion"), json!(vec!["answer 0"; 3]));
}

#[cfg(feature = "torch")]
mod local {
    use super::*;
    use crate::reference::{ask, fixture};

    #[test]
    fn a_runs_checkpoint_answers_as_transformers_does() {
        let questions = ["Tell me about the sea.", "And the task?"];
        let lab = Lab::new(&questions.map(|prompt| json!({ "prompt": prompt })));
        let (step, base) = (concat!(env!("CARGO_MANIFEST_DIR"), "/benches/step.toml"), fixture("granitemoe"));
        lab.rubrium(&format!(
            "run {step} --data tasks.jsonl --out run --set run.steps=1 --set nodes.learner.learning_rate=0.02 \
             --set models.policy={{weights='{base}',sampling.max_tokens=8}}"
        ));
        let greedy = |model: &str| {
            Json::from_iter(questions.map(|question| {
                ask::<String>("greedy", json!({ "model": model, "question": question, "max_tokens": 12 }))
            }))
        };
        let (before, after) = (greedy(&base), greedy(lab.path("run/model").to_str().unwrap()));
        assert_ne!(before, after);
        for (model, expected) in [(base.as_str(), &before), ("run", &after)] {
            let options = format!("{model} --max-tokens 12 --set dtype=float32");
            assert_eq!(
                column(&rows(&lab.rubrium(&format!("generate {options} --data tasks.jsonl"))), "response"),
                *expected
            );
        }

        let output =
            lab.command("generate run --data tasks.jsonl --set sampling.max_prompt_tokens=1").output().unwrap();
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &["2 of the 2 tasks got no answer"]);
        assert!(!output.status.success() && rows(&String::from_utf8_lossy(&output.stdout))[1]["error"].is_string());
    }

    #[test]
    fn validate_names_an_unsupported_model_with_the_ways_round_it() {
        let lab = Lab::new(&[]);
        lab.write("hybrid/config.json", r#"{"model_type": "qwen3_5"}"#);
        lab.write("seeing/config.json", r#"{"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}"#);
        let refusal = |folder: &str| lab.rubrium_fails(&format!("validate grpo --set models.policy.weights={folder}"));
        assert_mentions(&refusal("hybrid"), &["`policy`", "\"qwen3_5\" is not supported", "olmo2", "served"]);
        assert_mentions(&refusal("seeing"), &["is a gemma3_text", "saved it alone"]);

        let output = lab.command("validate grpo --set models.policy.weights=./later").output().unwrap();
        assert!(output.status.success());
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &["unchecked", "later is not a folder"]);
    }
}
