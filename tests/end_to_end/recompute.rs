//! A run's folder alone is enough to work out every reward again, by a script that shares no code with the binary.

use std::{fs, path::Path, process::Command};

use serde_json::{Value as Json, json};

use crate::{
    simulation::small_world,
    support::{Lab, assert_mentions, task, with},
};

/// Whether all agreed, and what it printed.
pub fn recompute(lab: &Lab) -> (bool, String) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut python = Command::new(root.join(".venv/bin/python"));
    let output = python.arg(root.join("examples/recompute.py")).arg(lab.path("run")).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

pub fn assert_recomputed(lab: &Lab) {
    if cfg!(feature = "torch") {
        let (agrees, printed) = recompute(lab);
        assert!(agrees, "{printed}");
    }
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs Jinja2")]
fn every_reward_is_recomputed_and_any_altered_figure_is_caught() {
    let first =
        ["+2: split 1100\n-2: rude 0011\n+2: bogus 1010", "+3: near 1110\n+1: flat 1111", "Well?", "+1: odd 0101"];
    let second = ["+2: later 1100", "+5: later still 1000", "none", "none"];
    let eventful = with(with(task("a"), "proposals", json!([first, second])), "tokens", json!([3, 5000, 3, 3]));
    let lab = Lab::new(&[eventful, task("b"), with(task("c"), "fail", "skip".into())]);
    lab.run(&["run.epochs=2", "run.max_dropped=0.5"]);
    fs::remove_file(lab.path("tasks.jsonl")).unwrap();
    let (agrees, printed) = recompute(&lab);
    assert!(agrees, "{printed}");
    // Two visits to each of two tasks, with four answers and four proposals.
    assert_mentions(&printed, &["32 rewards", "32 advantages", ": 0 differences"]);

    let episodes = lab.episodes();
    let line = episodes.iter().position(|episode| episode["task"] == "a").unwrap();
    let figures = [
        ("/rewards/answer_reward/rewards/1", "rewards of `answer_reward`"),
        ("/rewards/rubric_reward/rewards/2", "rewards of `rubric_reward`"),
        ("/rewards/rubric_reward/terms/validity/0", "terms of `rubric_reward`"),
        ("/scores/peers.rho/0", "scores of `peers`"),
        ("/verdicts/grade_base/rubrics/0/met/0/1", "scores of `base_score`"),
        ("/verdicts/grade_new/rubrics/0/criteria/0/weight", "of `peers`"),
        ("/advantages/learner/answers/3", "advantages of `learner`"),
    ];
    for (pointer, expected) in figures {
        let mut altered = episodes.clone();
        let figure = altered[line].pointer_mut(pointer).unwrap();
        *figure = json!(figure.as_f64().unwrap() + 1e-4);
        lab.write_tasks("run/episodes.jsonl", &altered);
        let (agrees, printed) = recompute(&lab);
        assert!(!agrees, "{pointer}");
        assert_mentions(&printed, &[&format!("episodes.jsonl:{}: ", line + 1), expected]);
    }
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs Jinja2")]
fn a_simulated_run_and_its_evaluations_are_recomputed() {
    let lab = small_world();
    lab.run(&[]);
    let (agrees, printed) = recompute(&lab);
    assert!(agrees && printed.contains("288 rewards"), "{printed}");
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs Jinja2")]
fn soft_rewards_are_recomputed() {
    let lab = small_world();
    lab.run(&["defaults.grader.soft=true", "models.judge.error_rate=0.2"]);
    assert!(lab.episodes()[0]["verdicts"]["grade_base"]["rubrics"][0]["soft"].is_array());
    let (agrees, printed) = recompute(&lab);
    assert!(agrees && printed.contains("288 rewards"), "{printed}");
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs Jinja2")]
fn an_episode_keeps_what_its_formulas_read_of_the_task() {
    let row = with(with(task(0), "bonus", json!({ "for": [1, 2, 3, 4] })), "topic", "Xanswer 1".into());
    let cases = [
        ("base", Json::Null),
        ("task.bonus.for[samples.index] * progress", json!({ "bonus": row["bonus"] })),
        ("task.topic[1:] in samples.text", json!({ "topic": "Xanswer 1" })),
        ("'topic' in task and task['bonus']['for'][samples.index]", row.clone()),
    ];
    for (formula, fields) in cases {
        let lab = Lab::new(std::slice::from_ref(&row));
        lab.run(&["run.epochs=2", &format!("nodes.answer_reward.formula=\"{formula}\"")]);
        let last = lab.episodes().pop().unwrap();
        assert_eq!(
            (&last["fields"], &last["progress"]),
            (&fields, &json!(formula.contains("progress").then_some(0.5)))
        );
        assert!(recompute(&lab).0, "{formula}");
    }
}
