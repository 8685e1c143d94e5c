//! Weights & Biases: the real package, in its offline mode.

use std::{
    fs,
    process::{Command, Output},
};

use serde_json::{Value as Json, json};

use crate::{
    support::{Lab, assert_mentions, column},
    sweep::simulation,
};

const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/.venv/bin/python");
const RUN: &str = "run small.toml --out run --resume --set run.wandb=team/rubrics";

/// Standard error, of a command that must succeed.
fn run(lab: &Lab, arguments: &str, variables: &[(&str, &str)]) -> String {
    let mut command = lab.command(arguments);
    command.env("RUBRIUM_PYTHON", PYTHON).env("WANDB_MODE", "offline").env("WANDB_ERROR_REPORTING", "false");
    for folder in ["HOME", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"] {
        command.env(folder, lab.path("home"));
    }
    let Output { status, stderr, .. } = command.envs(variables.iter().copied()).output().unwrap();
    let printed = String::from_utf8(stderr).unwrap();
    assert!(status.success(), "{printed}");
    printed
}

fn written(lab: &Lab) -> Vec<Json> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/read_wandb.py");
    let Output { stdout, stderr, .. } = Command::new(PYTHON).arg(script).arg(lab.path("run")).output().unwrap();
    serde_json::from_slice(&stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&stderr)))
}

fn steps(written: &[Json]) -> Json {
    column(written.iter().flat_map(|process| process["rows"].as_array().unwrap()), "_step")
}

fn cells(table: &Json, name: &str) -> Json {
    let place = table["columns"].as_array().unwrap().iter().position(|column| column == name).expect(name);
    table["data"].as_array().unwrap().iter().map(|row| row[place].clone()).collect()
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs .venv")]
fn every_metric_and_some_samples_are_logged_as_the_folder_has_them() {
    let lab = simulation();
    let printed = run(&lab, &format!("{RUN} --set eval.every=3"), &[]);
    assert!(!printed.contains("warning"), "{printed}");
    let [process] = &written(&lab)[..] else { panic!("there was one process") };
    let identity = json!([process["entity"], process["project"], process["config"]["run"]["batch"]]);
    assert_eq!(identity, json!(["team", "rubrics", 2]));
    let rows = process["rows"].as_array().unwrap();
    assert_eq!(column(rows, "_step"), json!([0, 1, 2, 3]));
    for (row, metrics) in rows.iter().zip(lab.metrics()) {
        metrics
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| assert_eq!(row[name].as_f64(), value.as_f64(), "{name}"));
    }
    let has = |name: &str| Vec::from_iter(rows.iter().map(|row| row[name].is_object()));
    assert_eq!([has("samples"), has("eval/samples")], [[false, true, false, true], [true, false, false, true]]);
    let logs = [
        ("samples", "episodes", "answer_reward", "/rewards/answer_reward/rewards"),
        ("eval/samples", "eval", "base_score", "/score"),
    ];
    for (name, log, output, pointer) in logs {
        let episodes = lab.lines(&format!("run/{log}.jsonl"));
        let last = episodes.iter().filter(|episode| episode["step"] == 3);
        let all = |at: &str| Vec::from_iter(last.clone().flat_map(|one| one.pointer(at).unwrap().as_array().unwrap()));
        assert_eq!(cells(&rows[3][name], "answer"), column(all("/answers"), "text"));
        assert_eq!(cells(&rows[3][name], &format!("{output}/value")), json!(all(pointer)));
    }
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs .venv")]
fn a_resumed_run_is_the_same_run_and_logs_no_step_twice() {
    let lab = simulation();
    run(&lab, &format!("{RUN} --set run.checkpoint_every=1"), &[]);
    // As if it had been killed before that checkpoint, so that step 3 is taken again.
    fs::remove_dir_all(lab.path("run/checkpoints/step-000003")).unwrap();
    assert_mentions(&run(&lab, &format!("{RUN} --set run.steps=5"), &[]), &["resuming after step 2"]);
    let written = written(&lab);
    assert_eq!(steps(&written), json!([0, 1, 2, 3, 4, 5]));
    assert!(written.iter().all(|process| process["id"] == written[0]["id"]));
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs .venv")]
fn a_run_outlasts_any_failure_to_log_and_can_be_logged_afterwards() {
    let cases = [
        (None, ["can't start", "RUBRIUM_PYTHON"]),
        (Some("raise ModuleNotFoundError(\"No module named 'wandb'\")"), ["pip install wandb", "--resume"]),
        (Some("Settings = Table = dict\ndef init(**_): raise OSError('no route')"), ["OSError: no route", "--resume"]),
        (Some("import os\nos.kill(os.getpid(), 9)"), ["SIGKILL", "--resume"]),
    ];
    for (n, (package, words)) in cases.into_iter().enumerate() {
        let lab = simulation();
        lab.write("broken/wandb.py", package.unwrap_or_default());
        let variable = if package.is_some() { ("PYTHONPATH", "broken") } else { ("RUBRIUM_PYTHON", "./absent") };
        assert_mentions(&run(&lab, RUN, &[variable]), &words);
        assert_eq!(column(&lab.metrics(), "step"), json!([0, 1, 2, 3]));
        if n == 2 {
            run(&lab, RUN, &[]);
            assert_eq!(steps(&written(&lab)), json!([0, 1, 2, 3]));
        }
    }
}

#[test]
fn what_is_no_project_is_refused() {
    for project in ["https://wandb.ai/team/rubrics", "team/", "a/b/c", "true"] {
        assert_mentions(
            &simulation().rubrium_fails(&format!("validate small.toml --set run.wandb={project}")),
            &["run.wandb"],
        );
    }
}
