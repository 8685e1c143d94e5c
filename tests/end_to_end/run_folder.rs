//! The run folder's schema, held against what runs write and have written.

use std::{fs, path::Path};

use rubrium::run_folder::{EpisodeRecord, FORMAT, RESULTS, Reader, Results};
use serde_json::{Value as Json, json};

use crate::{
    released::releases,
    support::{Lab, assert_mentions},
};

/// Returns how many episodes and events there were.
fn assert_nothing_is_lost(folder: &Path) -> [usize; 2] {
    let (run, mut episodes, mut events) = (Reader::open(folder).unwrap(), 0, Vec::new());
    for held_out in [false, true] {
        let same = |record, line: &str| {
            assert_eq!(json!(record), line.parse::<Json>().unwrap());
            episodes += 1;
        };
        run.for_each_episode(held_out, same).unwrap();
    }
    run.for_each_trace_event(|event| events.push(json!(event))).unwrap();
    let trace = fs::read_to_string(folder.join("trace.json")).unwrap();
    assert_eq!(json!(events), format!("{}]", trace.trim_end().trim_end_matches(']')).parse::<Json>().unwrap());
    [episodes, events.len()]
}

#[test]
fn the_schema_holds_all_that_a_released_run_wrote() {
    for lab in releases() {
        for run in ["simulated", "full", "lora", "phases/train"] {
            assert!(assert_nothing_is_lost(&lab.path(run)).iter().all(|&count| count > 0), "{run}");
        }
    }
}

#[test]
fn it_holds_all_that_a_run_writes_now() {
    let lab = Lab::new(&[]);
    lab.rubrium("run simulate --set run.steps=2 --out run");
    assert!(assert_nothing_is_lost(&lab.path("run")).iter().all(|&count| count > 0));
    let text = fs::read_to_string(lab.path("run").join(RESULTS)).unwrap();
    assert_eq!(json!(serde_json::from_str::<Results>(&text).unwrap()), text.parse::<Json>().unwrap());
}

#[test]
fn a_missing_number_is_null_in_the_log_and_nan_in_the_record() {
    let line = json!({
        "step": 1, "slot": 0, "task": "t", "question": "?", "proposals": [],
        "answers": [{ "text": "", "tokens": null, "prompt_tokens": 0, "truncated": false, "policy_version": 0, "node": "a" }],
        "scores": { "own": [null, 0.5] },
        "rewards": { "reward": { "rewards": [null, 1.0], "terms": { "own": [null, 0.5] } } },
        "advantages": { "learner": { "answers": [null, 0.0] } },
        "dropped": { "cause": "prompt_too_long", "detail": "why", "node": "a" },
    });
    let record: EpisodeRecord = serde_json::from_value(line.clone()).unwrap();
    assert!(record.scores["own"][0].is_nan());
    assert_eq!(json!(record), line);
}

#[test]
fn a_later_format_is_refused_and_left_as_it_is() {
    let lab = Lab::new(&[]);
    lab.rubrium("run simulate --set run.steps=1 --out run");
    assert_eq!(lab.lines(&format!("run/{FORMAT}")), [json!({ "format_version": 2 })]);
    lab.write("run/format.json", r#"{"format_version":3}"#);
    fs::remove_dir_all(lab.path("run/checkpoints")).unwrap();
    let before = lab.metrics();
    for command in ["report run", "run simulate --set run.steps=2 --out run --resume"] {
        assert_mentions(&lab.rubrium_fails(command), &["it has format 3, and this Rubrium reads 2"]);
    }
    assert_eq!(lab.metrics(), before);
}
