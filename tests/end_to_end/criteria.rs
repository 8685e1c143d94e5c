//! `rubrium criteria`, and training on what it writes.

use std::fs;

use rubrium::data::read_rows;
use serde_json::{Value as Json, json};

use crate::{
    support::{Lab, assert_mentions, column, tasks, texts, with},
    sweep::simulation,
};

/// Runs with scripted models, which the binary lacks, and then names simulated ones in the folder.
fn discover(tasks: &[Json], settings: &[&str]) -> Lab {
    let lab = Lab::new(tasks);
    lab.run(settings);
    let scenario = fs::read_to_string(lab.path("run/scenario.toml")).unwrap();
    lab.write("run/scenario.toml", &scenario.replace("\"scripted\"", "\"simulated\""));
    lab
}

fn exported(lab: &Lab, options: &str) -> Vec<Json> {
    lab.rubrium(&format!("criteria run {options}")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Each task's question and own rubric, as a run on the file has them.
fn trained_on(lab: &Lab, file: &str) -> Vec<(Json, Json, Json)> {
    let out = format!("on-{file}");
    lab.rubrium(&format!("run grpo+simulated --data {file} --set run.batch=100 --set run.epochs=1 --out {out}"));
    let mut episodes = lab.lines(&format!("{out}/episodes.jsonl"));
    episodes.sort_by_key(|episode| episode["task"].to_string());
    let seen =
        |one: Json| (one["task"].clone(), one["question"].clone(), one["rubrics"]["rubric"][0]["criteria"].clone());
    episodes.into_iter().map(seen).collect()
}

#[test]
fn each_task_gets_its_own_criteria_and_then_those_chosen_with_their_histories() {
    let proposals = json!([
        ["+2: first 1100\n+1: bogus 0100", "+2: first 1100"],
        ["-3: second 0011", "-3: second 0011", "+1: ignored 1111"],
    ]);
    let task = json!({ "id": "a", "prompt": "Why?", "topic": "owls", "rubric": ["base 1000"], "proposals": proposals });
    let lab = discover(&[task], &["run.epochs=2", "stores.pool.capacity=1"]);
    let rubric = |which: &str| exported(&lab, which)[0]["rubric"].clone();
    assert_eq!(texts(&rubric("")), json!(["base 1000", "second 0011"]));
    assert_eq!(texts(&rubric("--which proposed")), json!(["base 1000", "first 1100", "second 0011", "ignored 1111"]));
    let pooled = rubric("--which pooled");
    assert_eq!(column(pooled.as_array().unwrap(), "weight"), json!([1.0, 2.0, -3.0]));
    let history = pooled[1]["history"].as_array().unwrap();
    assert_eq!(column(history, "event"), json!(["proposed", "verified", "pooled", "evicted"]));
    assert_eq!((column(history, "step"), &exported(&lab, "")[0]["topic"]), (json!([1, 1, 1, 2]), &json!("owls")));

    lab.rubrium("criteria run --which pooled --out found.csv");
    let (_, row) = read_rows(lab.path("found.csv").to_str().unwrap()).unwrap().remove(0);
    assert_eq!(row["rubric"], "1. +1: base 1000\n2. +2: first 1100\n3. -3: second 0011");
    let history = "2. step 1: proposed, verified, pooled; step 2: evicted\n3. step 2: proposed, verified, pooled";
    assert_eq!(row["rubric_history"], history);
}

#[test]
fn a_shared_pool_goes_to_every_task_that_shares_it() {
    let lab = discover(&tasks(3), &["stores.pool.scope=run", "run.batch=1", "run.steps=2"]);
    let found = Vec::from_iter(exported(&lab, "").iter().map(|row| texts(&row["rubric"])));
    assert_eq!(found, vec![json!(["base 1000", "from step 1 1100", "from step 2 1100"]); 3]);
}

#[test]
fn no_cell_is_a_formula_and_every_text_survives_a_round_trip() {
    let hostile = ["=1+1", "@SUM(A1)", "-2: \"quoted\", and; \\ é 長", "+A1\t=B1", "2. ends [Hard Rule]", "**bold**"];
    let task = |(n, text): (usize, &str)| {
        let proposals = vec![format!("+2: {text} 1100"); 2];
        let own = if n == 0 {
            json!([{ "check": "max_words(9)", "weight": -0.5, "tags": ["x"] }])
        } else {
            json!([{ "text": text, "weight": -1 }])
        };
        json!({ "id": n, "prompt": text, "rubric": own, "answer": -3, "proposals": [proposals] })
    };
    let mut tasks = Vec::from_iter(hostile.into_iter().enumerate().map(task));
    tasks[1]["prompt"] = json!([{ "role": "system", "content": "Be brief." }, { "role": "user", "content": "a\r\nb" }]);
    let lab = discover(&tasks, &[]);
    for file in ["found.jsonl", "found.csv"] {
        assert_mentions(&lab.rubrium(&format!("criteria run --out {file}")), &["6 tasks, with 6 distinct"]);
    }
    for record in csv::Reader::from_path(lab.path("found.csv")).unwrap().records() {
        for line in record.unwrap().iter().flat_map(str::lines) {
            assert!(line == "-3" || !line.trim_start().starts_with(['=', '+', '-', '@']), "{line}");
        }
    }
    let mut episodes = lab.episodes();
    episodes.sort_by_key(|episode| episode["task"].to_string());
    let expected = episodes.iter().map(|one| {
        let rubric = [&one["rubrics"]["base"][0]["criteria"][0], &one["pool_changes"]["memory"]["added"][0]];
        (one["task"].clone(), one["question"].clone(), json!(rubric))
    });
    let expected = Vec::from_iter(expected);
    assert_eq!(expected[0].2[1]["text"], "=1+1 1100");
    assert_eq!(trained_on(&lab, "found.jsonl"), expected);
    assert_eq!(trained_on(&lab, "found.csv"), expected);
}

#[test]
fn what_is_exported_is_what_the_checkpoint_holds_and_a_mapped_file_gets_the_usual_fields() {
    let lab = simulation();
    let row = |n| json!({ "ask": format!("Task {n}"), "marking": { "items": ["clear", "safe", "brief"] } });
    lab.write_tasks("tasks.jsonl", &Vec::from_iter((0..12).map(row)));
    let mapping = "--set run.fields.prompt=ask --set run.fields.rubric=marking.items";
    lab.rubrium(&format!("run small.toml {mapping} --set run.steps=20 --out run"));
    let state = rubrium::checkpoint::Checkpoints::of_run(&lab.path("run")).latest().unwrap().unwrap();
    let rows = exported(&lab, "");
    assert_eq!(rows.len(), 9);
    for row in &rows {
        let mut found =
            Vec::from_iter(row["rubric"].as_array().unwrap()[3..].iter().map(|one| one["text"].as_str().unwrap()));
        let mut held =
            Vec::from_iter(state.stores["pool"][row["id"].as_str().unwrap()].0.iter().map(|one| one.text.as_str()));
        found.sort();
        held.sort();
        assert_eq!(found, held);
    }
    lab.rubrium("criteria run --out found.jsonl");
    assert_eq!(trained_on(&lab, "found.jsonl").len(), 9);
    assert_mentions(
        &lab.rubrium_fails(&format!("validate small.toml {mapping} --data found.jsonl")),
        &["marking.items"],
    );
}

#[test]
fn what_cannot_be_exported_is_refused_with_the_cause() {
    let lab = discover(&[with(tasks(1).remove(0), "note", json!("=A1"))], &[]);
    let fails =
        |arguments: &str, words: &[&str]| assert_mentions(&lab.rubrium_fails(&format!("criteria {arguments}")), words);
    fails("run --out found.csv", &["`note` of the task \"0\"", "formula", ".jsonl"]);
    assert!(!lab.path("found.csv").exists());
    fails("run --out tasks.jsonl", &["already exists"]);
    fails("absent", &["not a run's folder"]);
    fs::rename(lab.path("tasks.jsonl"), lab.path("moved.jsonl")).unwrap();
    fails("run", &["--data"]);
    assert_eq!(exported(&lab, "--data moved.jsonl").len(), 1);
    lab.write_tasks("tasks.jsonl", &[with(tasks(1).remove(0), "prompt", json!("Another"))]);
    fails("run", &["task `0` is missing or has changed"]);
    lab.rubrium("run grpo+simulated --data moved.jsonl --out static");
    fails("static", &["no discovered criteria"]);
}
