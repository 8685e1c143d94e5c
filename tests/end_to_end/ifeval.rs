//! IFEval's rows, from the file to the grader's verdicts.

use std::{collections::BTreeMap, env, path::Path};

use rubrium::data::read_rows;
use serde_json::{Value as Json, json};

use crate::support::{Lab, assert_mentions, shared_data, with};

const SCENARIO: &str = r#"
eval = { data = "tasks.jsonl", score = "score" }
[nodes]
rubric.type = "task_rubric"
stored.type = "stored"
grader = { type = "grader", inputs = { answers = "stored", rubrics = "rubric" } }
score = { type = "score", inputs = { verdicts = "grader" } }
"#;

fn rows(path: &Path) -> Vec<Json> {
    read_rows(path.to_str().unwrap()).unwrap().into_iter().map(|(_, row)| row).collect()
}

/// By mode and kind, for rows that have `response`, `strict` and `loose`: how many verdicts there are, and the key of
/// each that the grader gives differently.
fn compare(rows: &[Json]) -> BTreeMap<(&'static str, &str), (usize, Vec<&Json>)> {
    let lab = Lab::new(rows);
    lab.write("scenario.toml", SCENARIO);
    let mut tallies = BTreeMap::<_, (usize, Vec<_>)>::new();
    for mode in ["strict", "loose"] {
        lab.run_in(mode, &[&format!("nodes.grader.loose={}", mode == "loose")]).unwrap();
        let episodes = lab.lines(&format!("{mode}/eval.jsonl"));
        assert_eq!(episodes.len(), rows.len());
        for (row, episode) in rows.iter().zip(episodes) {
            for (n, kind) in row["instruction_id_list"].as_array().unwrap().iter().enumerate() {
                let met = episode["verdicts"]["grader"]["rubrics"][0]["met"][n][0].as_f64().unwrap() == 1.0;
                let (total, differences) = tallies.entry((mode, kind.as_str().unwrap())).or_default();
                *total += 1;
                differences.extend((row[mode][n] != met).then_some(&row["key"]));
            }
        }
    }
    tallies
}

#[test]
#[ignore = "needs the benchmarks in RUBRIUM_TEST_DATA"]
fn on_public_data_the_checks_agree_with_the_reference_checker() {
    let folder = shared_data("ifeval");
    let [tasks, responses, verdicts] =
        ["tasks", "responses", "verdicts"].map(|name| rows(&folder.join(format!("{name}.jsonl"))));
    let join = |task: Json, rows: &[Json], on: &str, field: &str| {
        let value = rows.iter().find(|row| row[on] == task[on]).unwrap()[field].clone();
        with(task, field, value)
    };
    let answered = tasks.into_iter().map(|task| join(task, &responses, "prompt", "response"));
    let joined: Vec<_> =
        answered.map(|task| join(join(task, &verdicts, "key", "strict"), &verdicts, "key", "loose")).collect();

    let tallies = compare(&joined);
    assert_eq!(tallies.len(), 2 * 25);
    for (kind, (_, differences)) in &tallies {
        // The reference counts a random letter for these two, which ask for `#` and `!`.
        let is_random = |key: &&Json| kind.1 == "keywords:letter_frequency" && (**key == 1122 || **key == 1129);
        assert!(differences.iter().all(is_random), "{tallies:?}");
    }
}

#[test]
#[ignore = "needs the file that benches/ifeval_crossed.py writes, named by RUBRIUM_CROSSED"]
fn crossed_pairs_agree_with_the_reference_checker() {
    let rows = rows(Path::new(&env::var_os("RUBRIUM_CROSSED").unwrap()));
    let (mut all, mut different) = (0, 0);
    for ((mode, kind), (total, keys)) in compare(&rows) {
        println!("{mode} {kind}: {} of {total} differ {}", keys.len(), json!(keys[..keys.len().min(12)]));
        (all, different) = (all + total, different + keys.len());
    }
    assert!(different * 100 < all);
}

#[test]
fn an_unknown_instruction_loads_but_the_grader_refuses_it_by_name() {
    let arguments = json!([{ "min_words": 3.0, "max_words": null }]);
    let row = json!({ "key": "0", "prompt": "Go", "instruction_id_list": ["count:word_range"], "kwargs": arguments });
    let lab = Lab::new(&[row]);
    assert_mentions(&lab.errors(&[]), &["1 error", ":1: no check is named `count:word_range`"]);

    let ungraded = "nodes.answer_reward={ formula='1', inputs={ samples='reasoner' } }";
    let removed = "remove=['nodes.memory', 'nodes.learner.inputs.rubrics', 'nodes.answer_reward.inputs']";
    let (_, data) = lab.load(&[removed, ungraded]).unwrap();
    assert_eq!(data.train.get(0).unwrap().rubric[0].check.as_deref(), Some("count:word_range(min_words=3)"));
}
