//! Sweeps through the binary, in simulation.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use serde_json::{Value as Json, json};

use crate::{
    report::report,
    server::{Response, Server},
    support::{Lab, assert_mentions, column},
};

/// A lab whose `small.toml` is a simulation of three short steps.
pub fn simulation() -> Lab {
    let task = |n: usize| json!({ "prompt": format!("Task {n}"), "rubric": ["clear", "safe", "brief"] });
    let lab = Lab::new(&(0..12).map(task).collect::<Vec<_>>());
    let run = "run = { data = 'tasks.jsonl', steps = 3, batch = 2 }";
    lab.write("small.toml", &format!("extends = 'simulate'\n{run}\neval = {{ split = 0.25, every = 1 }}\n"));
    lab
}

/// The folders of the last command's runs.
fn runs(lab: &Lab) -> Vec<String> {
    let manifest: Json = serde_json::from_slice(&fs::read(lab.path("runs/sweep/sweep.json")).unwrap()).unwrap();
    manifest["runs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|run| format!("runs/sweep/{}", run["folder"].as_str().unwrap()))
        .collect()
}

/// The rows of `results.csv`, with numbers as numbers.
fn results(lab: &Lab) -> Vec<Json> {
    let mut csv = csv::Reader::from_path(lab.path("runs/sweep/results.csv")).unwrap();
    let names = csv.headers().unwrap().clone();
    let cell = |(name, cell): (&str, &str)| (name.to_owned(), cell.parse::<f64>().map_or(json!(cell), Json::from));
    csv.records().map(|row| Json::Object(names.iter().zip(&row.unwrap()).map(cell).collect())).collect()
}

fn progress(lab: &Lab, arguments: &str) -> String {
    let output = lab.command(arguments).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
fn assert_near(found: &Json, expected: f64) {
    assert!((found.as_f64().unwrap() - expected).abs() < 1e-6, "{found} is not {expected}");
}

#[test]
fn every_combination_is_run_as_it_would_be_alone() {
    let lab = simulation();
    let varied = "--vary run.batch=2,3 --vary models.judge.error_rate=0,0.3";
    let table = lab.rubrium(&format!("sweep small.toml {varied} --seeds 2 --set run.seed=5"));
    assert_mentions(
        &table,
        &["eval/score at step 3", "true_quality at step 3", "run.batch=3 models.judge.error_rate=0.3"],
    );
    let alone = |seed: u64| {
        let settings = format!("--set run.batch=3 --set models.judge.error_rate=0 --set run.seed={seed}");
        lab.rubrium(&format!("run small.toml {settings} --out {seed}"));
        lab.lines(&format!("{seed}/metrics.jsonl"))[3]["eval/score"].as_f64().unwrap()
    };
    let (rows, [a, b]) = (results(&lab), [5, 6].map(alone));
    assert_eq!(column(&rows[..4], "run.batch"), json!([2.0, 2.0, 3.0, 3.0]));
    assert_near(&rows[2]["mean"], (a + b) / 2.0);
    assert_near(&rows[2]["high"], (a + b) / 2.0 + 12.706_204_736 * (a - b).abs() / 2.0);

    let has_episodes = |run: &String| lab.path(run).join("episodes.jsonl").exists();
    assert_eq!(runs(&lab).iter().map(has_episodes).collect::<Vec<_>>(), [true, false].repeat(4));
    let page = report(&lab, "runs/sweep");
    assert_eq!(page["runs"][1]["group"], "run.batch=2 models.judge.error_rate=0");
    assert_near(&page["comparisons"][0]["rows"][2]["value"]["mean"], (a + b) / 2.0);
}

#[test]
fn runs_are_read_at_equal_steps_at_equal_tokens_or_at_their_ends() {
    let lab = simulation();
    let sweep = "sweep small.toml --vary run.steps=1,2 --seeds 2 --metric eval/score";
    lab.rubrium(sweep);
    // Each run's tokens for a step, and its scores from step 0.
    let logs = [
        (100, &[0.0, 1.0, 2.0][..]),
        (100, &[0.0, 2.0, 4.0]),
        (30, &[0.0, 3.0, 6.0, 9.0, 12.0]),
        (40, &[1.0, 5.0, 9.0, 13.0]),
    ];
    for (run, (tokens, scores)) in runs(&lab).iter().zip(logs) {
        let line = |(step, score): (usize, &f64)| {
            let half = step.min(1) * tokens / 2;
            let uncounted = "eval/a/output_tokens";
            json!({ "step": step, "eval/score": score, "a/prompt_tokens": half, "b/output_tokens": half, uncounted: 999 })
        };
        lab.write_tasks(&format!("{run}/metrics.jsonl"), &scores.iter().enumerate().map(line).collect::<Vec<_>>());
    }
    assert_mentions(&lab.rubrium(sweep), &["at step 2", "Some runs went further"]);
    assert_eq!(column(&results(&lab), "mean"), json!([3.0, 7.5]));
    // The seeds differ by 4 and by 5.
    assert_near(&results(&lab)[1]["difference_low"], 4.5 - 12.706_204_736 / 2.0);

    assert_mentions(&lab.rubrium(&format!("{sweep} --at tokens")), &["at 120 tokens"]);
    assert_near(&results(&lab)[0]["mean"], (1.2 + 2.4) / 2.0);
    assert_near(&results(&lab)[1]["mean"], 12.5);
    lab.rubrium(&format!("{sweep} --at end"));
    assert_eq!(column(&results(&lab), "step"), json!([2.0, 3.5]));
}

#[test]
fn a_killed_sweep_goes_on_to_the_same_table() {
    let lab = simulation();
    let sweep = "sweep small.toml --seeds 4 --jobs 1 --set run.checkpoint_every=1";
    let mut child = lab.command(sweep).stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().contains("seed 0: done")).unwrap().unwrap();
    Command::new("sh").args(["-c", &format!("kill -9 -{}", child.id())]).status().unwrap();
    child.wait().unwrap();

    let resumed = progress(&lab, sweep);
    assert!(!resumed.contains("seed 0"), "{resumed}");
    lab.rubrium(&format!("{sweep} --out whole"));
    assert_eq!(fs::read(lab.path("whole/results.csv")).unwrap(), fs::read(lab.path("runs/sweep/results.csv")).unwrap());
}

#[test]
fn only_what_has_changed_is_run_again() {
    let lab = simulation();
    let done = |more: &str| progress(&lab, &format!("sweep small.toml {more}"));
    assert_mentions(&done("--seeds 1 --vary run.batch=2"), &["0 already done"]);
    assert_mentions(&done("--seeds 2 --vary run.batch=1,2 --set run.max_dropped=0.5"), &["4 runs", "1 already done"]);
    assert_mentions(&done("--seeds 1 --vary run.batch=2 --set run.steps=2"), &["0 already done"]);
    let tasks = fs::read_to_string(lab.path("tasks.jsonl")).unwrap();
    lab.write("tasks.jsonl", &tasks.replace("brief", "tidy"));
    assert_mentions(&done("--seeds 1 --vary run.batch=2"), &["0 already done"]);
    assert_eq!(report(&lab, "runs/sweep")["runs"].as_array().unwrap().len(), 1);
    lab.write("tasks.jsonl", &tasks);
    assert_mentions(&lab.rubrium("sweep small.toml --vary run.batch=2 --dry-run"), &["2 of 3 seeds done"]);
}

#[test]
fn another_judges_address_is_another_run() {
    let lab = Lab::new(&[json!({ "prompt": "?", "rubric": ["a"], "response": "!" })]);
    for is_met in [true, false] {
        let judge = Server::start(move |_| Response::verdict(is_met));
        lab.rubrium(&format!(
            "sweep evaluate+stored --data tasks.jsonl --seeds 1 --set models.judge.url={}",
            judge.url
        ));
        assert_near(&results(&lab)[0]["mean"], f64::from(is_met));
    }
}

#[test]
fn new_weights_in_the_same_folder_are_another_variant() {
    let lab = simulation();
    lab.write("local.toml", "extends = 'small.toml'\nmodels.judge = { type = 'torch', weights = './judge' }");
    let folders = ["old", "old", "newer"].map(|weights| {
        if fs::read_to_string(lab.path("judge/model.safetensors")).ok().as_deref() != Some(weights) {
            lab.write("judge/model.safetensors", weights);
        }
        lab.command("sweep local.toml --seeds 1").output().unwrap();
        runs(&lab)
    });
    assert!(folders[0] == folders[1] && folders[1] != folders[2], "{folders:?}");
}

#[test]
fn a_failed_run_is_reported_and_loses_no_other() {
    let lab = simulation();
    lab.write("=cmd.toml", "extends = 'small.toml'\nmodels.judge = { type = 'torch', weights = './absent' }");
    let output = lab.command("sweep =cmd.toml small.toml --seeds 1 --metric eval/score").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(
        &String::from_utf8_lossy(&output.stderr),
        &["1 of 2 runs failed", "=cmd.toml, seed 0: can't load the model"],
    );
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["eval/score at step 3"]);
    assert_eq!(column(&results(&lab), "scenario"), json!(["'=cmd.toml", "small.toml"]));
    assert_eq!(column(&results(&lab), "seeds"), json!([0.0, 1.0]));
}

#[test]
fn tokens_add_up_over_phases() {
    let lab = simulation();
    lab.write("twice.toml", "[phases]\nwarm.extends = 'small.toml'\ntrain.extends = 'small.toml'");
    lab.rubrium("sweep small.toml twice.toml --seeds 2 --metric eval/score");
    let rows = results(&lab);
    assert_near(&rows[1]["tokens"], 2.0 * rows[0]["tokens"].as_f64().unwrap());
    let groups =
        ["small.toml", "small.toml", "twice.toml/warm", "twice.toml/train", "twice.toml/warm", "twice.toml/train"];
    assert_eq!(column(report(&lab, "runs/sweep")["runs"].as_array().unwrap(), "group"), json!(groups));
}

#[test]
fn every_fault_is_found_before_the_first_run() {
    let lab = simulation();
    let errors = [
        ("simulat --vary run.batch=2,0", &["run.batch=0", "did you mean `simulate`"][..]),
        ("--vary run.bach=1,2", &["did you mean `batch`"]),
        ("--vary run.seed=1,2", &["--seeds"]),
        ("--data absent.jsonl", &["absent.jsonl"]),
        ("--metric reasonr/true_quality", &["did you mean `reasoner`"]),
        ("--set remove=['eval']", &["no held-out tasks"]),
        ("./small.toml", &["twice"]),
        ("--seeds 10001", &["at most 10000"]),
        ("--out .", &["not a sweep's folder"]),
    ];
    for (arguments, expected) in errors {
        assert_mentions(&lab.rubrium_fails(&format!("sweep small.toml {arguments}")), expected);
        assert!(!lab.path("runs").exists());
    }
    assert_mentions(
        &lab.rubrium_fails("sweep small.toml --seeds 1 --metric eval/scor"),
        &["did you mean `eval/score`"],
    );
}
