//! Scenarios that combine, or that follow one another.

use serde_json::json;

use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, column, tasks},
};

#[test]
fn two_variants_of_one_scenario_combine_in_either_way_of_writing_it() {
    let lab = Lab::new(&tasks(1));
    let joined = lab.rubrium("graph demo+evorubric-no-memory+evorubric-no-verifier");
    lab.write("both.toml", "extends = ['demo', 'evorubric-no-memory+evorubric-no-verifier']");
    assert_eq!(lab.rubrium("graph both.toml"), joined);
    assert!(!joined.contains("verifier") && !joined.contains("remember") && !joined.contains("judge"));
    lab.write("a+b.toml", "extends = 'both.toml'");
    assert_eq!(lab.rubrium("graph a+b.toml"), joined);
}

#[test]
fn a_models_new_type_clears_the_old_ones_keys_whatever_the_order_of_settings() {
    let set = "--set models.judge.url=http://localhost:1 --set models.judge.type=openai";
    assert_mentions(&Lab::new(&[]).rubrium(&format!("validate evorubric {set}")), &["is valid"]);
}

fn two_phases() -> Lab {
    let lab = Lab::new(&[json!({ "ask": "Why?" })]);
    lab.write(
        "steps/collect.toml",
        "nodes.reasoner = { type = 'reasoner', model = 'policy', n = 2 }\n\
         nodes.write = { type = 'write', to = 'rows.jsonl', inputs.samples = 'reasoner' }",
    );
    lab.write("steps/learn.toml", "run.data = 'phase:collect/data/rows.jsonl'\nnodes.learner.type = 'supervised'");
    lab.write(
        "scenario.toml",
        "phases = ['steps/collect.toml', 'steps/learn.toml']\n\
         run = { data = 'tasks.jsonl', fields.prompt = 'ask' }\nmodels.policy.type = 'scripted'",
    );
    lab
}

#[test]
fn a_list_of_phases_runs_in_order_and_resumes_without_repeating_any() {
    let lab = two_phases();
    lab.run_whole(&[]).unwrap();
    assert_eq!(column(&lab.lines("run/collect/data/rows.jsonl"), "completion"), json!(["answer 0", "answer 1"]));
    assert_eq!(NOTES.take().updates[0].groups.len(), 2);

    lab.run_whole(&["phases.learn.run.epochs=2"]).unwrap();
    let notes = NOTES.take();
    assert_eq!((notes.prompts.len(), notes.updates.len(), notes.loaded), (0, 1, 1));
    assert_eq!(lab.lines("run/collect/data/rows.jsonl").len(), 2);
}

#[test]
fn a_fault_in_any_phase_is_found_before_the_first_runs() {
    let lab = two_phases();
    let cases = [
        ("phases.learn.nodes.learner.rate=1", "phases.learn.nodes.learner.rate: unknown key"),
        ("phases.learn.run.data=phase:colect/data/rows.jsonl", "did you mean `collect`?"),
        ("nodes.reasoner.n=1", "phases.NAME.nodes"),
        ("phases.collect.nodes.write.to=../../escape", "plain name"),
    ];
    for (setting, expected) in cases {
        assert_mentions(&format!("{:#}", lab.run_whole(&[setting]).unwrap_err()), &[expected]);
    }
    assert!(NOTES.take().loaded == 0 && !lab.path("run").exists());
}
