//! The commands that load no model.

use std::{fs, process::Command};

use crate::{
    released::releases,
    support::{Lab, assert_mentions, task, tasks},
};

#[test]
fn every_built_in_scenario_is_listed_is_valid_and_can_be_copied_out() {
    let lab = Lab::new(&[]);
    let listing = lab.rubrium("list");
    assert_mentions(&listing, &["  demo ", "  evorubric ", "  meta_verifier ", "  torch ", "  max_words(N) "]);
    for (name, _) in lab.registry.scenarios() {
        let report = lab.rubrium(&format!("validate {name}"));
        assert_mentions(&report, &["is valid"]);
        lab.rubrium(&format!("init {name} --out {name}"));
        assert_eq!(lab.rubrium(&format!("validate {name}/{name}.toml")), report);
    }
}

#[test]
fn validate_reports_wiring_and_data_together() {
    let lab = Lab::new(&[serde_json::json!({ "prompt": 7 })]);
    let error = lab.rubrium_fails("validate evorubric --data tasks.jsonl --set nodes.history.store=pond");
    assert_mentions(&error, &["2 errors", "nodes.history.store", "tasks.jsonl:1: `prompt`"]);
}

#[test]
fn init_copies_what_a_scenario_inherits_and_edits_to_it_count() {
    let lab = Lab::new(&[]);
    assert_mentions(&lab.rubrium("init demo"), &["evorubric.toml", "prompts/judge.j2", "data/demo-train.jsonl"]);
    lab.write_tasks(
        "data/demo-train.jsonl",
        &[serde_json::json!({ "prompt": "Mine", "rubric": [{ "check": "min_words(2)", "weight": 1 }] })],
    );
    assert_mentions(&lab.rubrium("validate demo.toml"), &["1 to train on"]);
}

#[test]
fn an_error_never_prints_a_tasks_control_characters() {
    let lab = Lab::new(&[task("\u{1b}[2J"), task("\u{1b}[2J")]);
    let error = lab.rubrium_fails("validate evorubric --data tasks.jsonl");
    assert!(error.contains(r"`\u{1b}[2J` is already used") && !error.contains('\u{1b}'), "{error}");
}

#[test]
fn init_never_overwrites_an_edit() {
    let lab = Lab::new(&[]);
    lab.write("prompts/judge.j2", "mine");
    assert_mentions(&lab.rubrium_fails("init evorubric"), &["judge.j2 already exists"]);
    assert_eq!(fs::read_to_string(lab.path("prompts/judge.j2")).unwrap(), "mine");
    assert!(!lab.path("evorubric.toml").exists());
}

#[test]
fn graph_draws_every_node_and_edge() {
    let lab = Lab::new(&[]);
    let (scenario, _) = Lab::new(&tasks(1)).load(&[]).unwrap();
    let edges: usize = scenario.nodes.values().map(|node| node.inputs.len()).sum();
    for (format, arrow) in [("mermaid", " -->|"), ("dot", " -> ")] {
        let drawing = lab.rubrium(&format!("graph evorubric --format {format}"));
        assert_eq!(drawing.matches(arrow).count(), edges);
        assert_mentions(&drawing, &scenario.nodes.keys().map(String::as_str).collect::<Vec<_>>());
        assert_mentions(&drawing, &["meta_verifier (initial)", "best as add"]);
    }
}

#[test]
fn bash_completes_commands_and_their_options() {
    let lab = Lab::new(&[]);
    let script = lab.rubrium("completions bash");
    for (before, word, expected) in [("rubrium", "val", "validate\n"), ("run", "--res", "--resume\n")] {
        let words = format!("rubrium {} {word}", before.trim_start_matches("rubrium"));
        let ask =
            format!("COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _rubrium rubrium {word} {before}");
        lab.write("complete.sh", &format!("{script}\n{ask}; echo ${{COMPREPLY[@]}}"));
        let output = Command::new("bash").arg(lab.path("complete.sh")).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    }
}

#[test]
fn mistakes_are_named_before_any_model_loads() {
    let lab = Lab::new(&tasks(1));
    lab.write("taken/notes.txt", "mine");
    let cases = [
        ("run evorubrik", "did you mean `evorubric`?"),
        ("run missing.toml", "missing.toml"),
        ("run evorubric", "--data FILE"),
        ("run evorubric --data missing.jsonl", "missing.jsonl"),
        ("run evorubric --data tasks.jsonl --set run.seed", "KEY=VALUE"),
        ("run evorubric --data tasks.jsonl --set nodes.peers.inputs.verdicts=base", "nodes.peers.inputs.verdicts"),
        ("run evorubric --data tasks.jsonl --out taken --resume", "not a run's folder"),
        ("validate grpo --set nodes.grader.inputs.draft=reasoner", "takes only json, but `reasoner` sends samples"),
        ("export taken --out model", "no checkpoint"),
    ];
    for (arguments, expected) in cases {
        let error = lab.rubrium_fails(arguments);
        assert_mentions(&error, &[expected]);
        assert!(!error.contains("loading"), "{error}");
    }
}

#[test]
fn export_finds_the_last_trained_phase_and_leaves_nothing_on_a_full_disk() {
    for lab in releases() {
        assert_mentions(&lab.rubrium("export phases --out kept"), &["of phases/train is in kept"]);
        assert!(lab.path("kept").read_dir().unwrap().count() > 0);

        let export =
            format!("trap '' XFSZ; ulimit -f 4; {} export full --out new/model", env!("CARGO_BIN_EXE_rubrium"));
        let output = Command::new("bash").args(["-c", &export]).current_dir(lab.path("")).output().unwrap();
        assert_mentions(
            &String::from_utf8_lossy(&output.stderr),
            &["can't write new/model", "can't copy full/checkpoints"],
        );
        assert_eq!(lab.path("new").read_dir().unwrap().count(), 0);
    }
}
