//! EvoRubric's baselines, ablations and extensions, on the first worked example's episode.

use std::collections::BTreeMap;

use async_trait::async_trait;
use rubrium::{Failure, Firing, Index, Kind, Outputs, Ports, Role, Sample, Value, scenario::builtin_files};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::rubric;
use crate::{
    scripted::NOTES,
    support::{Lab, assert_to_four_decimals, texts},
};

const ANSWER_REWARDS: [f64; 4] = [2.0, 1.375, 0.1667, -0.525];
const RUBRIC_REWARDS: [f64; 4] = [1.6157, 1.8758, 2.7294, -2.0];

/// What the second visit came to, by name.
type Outcome = BTreeMap<&'static str, Json>;

fn outcome(scenario: &str) -> Outcome {
    let pool = "+3: mastered 1111\n+2: telling 1100\n-5: failed 1111\n-1: avoided 0000";
    let proposals = ["+5: 1100\n-2: 0001\n+1: bogus 0100", "+3: new 1010\n+1: 1111", "+4: best 1000", "Malformed"];
    let task = json!({
        "id": "q", "prompt": "?", "rubric": rubric(&[(4, "1110"), (2, "1010"), (-3, "0011")]),
        "tokens": [10, 10, 6144, 10], "proposals": [[pool, pool], proposals],
    });
    let lab = Lab::of(scenario, &[task], "run.epochs = 2\nnodes.reasoner.n = 4");
    let state = lab.run(&[]);
    let (episode, (checked, _)) = (lab.episodes().remove(1), lab.load(&[]).unwrap());
    Outcome::from([
        ("answer rewards", episode["rewards"]["answer_reward"]["rewards"].clone()),
        ("rubric rewards", episode["rewards"]["rubric_reward"]["rewards"].clone()),
        ("pool", state.stores.get("pool").map_or(json!([]), |pools| texts(&json!(pools["q"])))),
        ("trained groups", NOTES.take().updates[1].groups.len().into()),
        ("generator", json!(checked.nodes.get("generator").map(|node| &node.ports.model))),
    ])
}

/// Also checks that nothing but `changed` differs from EvoRubric's.
#[track_caller]
fn variant(scenario: &str, changed: &[&str]) -> Outcome {
    let (full, varied) = (outcome("evorubric"), outcome(scenario));
    assert_to_four_decimals(&full["answer rewards"], &ANSWER_REWARDS);
    assert_to_four_decimals(&full["rubric rewards"], &RUBRIC_REWARDS);
    assert_eq!(full.keys().filter(|name| full[*name] != varied[*name]).copied().collect::<Vec<_>>(), changed);
    let (_, file) = builtin_files(scenario, &rubrium::registry()).unwrap().remove(0);
    assert!(file.lines().count() <= 5);
    varied
}

#[test]
fn the_static_baseline_rewards_the_base_rubric_alone() {
    let changed = ["answer rewards", "generator", "pool", "rubric rewards", "trained groups"];
    let varied = variant("evorubric-static", &changed);
    assert_to_four_decimals(&varied["answer rewards"], &[1.0, 0.6667, 0.0, -0.5]);
    assert_eq!((&varied["generator"], &varied["pool"]), (&Json::Null, &json!([])));
}

#[test]
fn an_external_generator_is_frozen_and_unrewarded() {
    let varied = variant("evorubric-external", &["generator", "rubric rewards", "trained groups"]);
    assert_eq!((&varied["generator"], &varied["trained groups"]), (&json!("initial"), &json!(1)));
}

#[test]
fn without_its_loss_the_generator_still_proposes() {
    assert_eq!(variant("evorubric-no-generator-loss", &["rubric rewards", "trained groups"])["trained groups"], 1);
}

#[test]
fn without_discrimination_each_proposal_loses_that_term() {
    // They lose 2/3, 1/2 and 1.
    let varied = variant("evorubric-no-discrimination", &["rubric rewards"]);
    assert_to_four_decimals(&varied["rubric rewards"], &[0.9491, 1.3758, 1.7294, -2.0]);
}

#[test]
fn without_the_verifier_a_bogus_criterion_counts() {
    // The first proposal now scores 5/6, 1, 0, -1/3, and all three of its criteria are valid and discriminate.
    let varied = variant("evorubric-no-verifier", &["answer rewards", "rubric rewards"]);
    assert_to_four_decimals(&varied["answer rewards"], &[1.9722, 1.375, 0.1667, -0.5139]);
    assert_to_four_decimals(&varied["rubric rewards"], &[2.3253, 1.842, 2.6925, -2.0]);
}

#[test]
fn without_consensus_nothing_depends_on_rho() {
    let varied = variant("evorubric-no-consensus", &["pool", "rubric rewards"]);
    assert_to_four_decimals(&varied["rubric rewards"], &[1.3333, 1.5, 2.0, -2.0]);
    assert_eq!(varied["pool"], json!(["telling 1100", "failed 1111", "1100", "0001"]));

    // A lone dissenter now supervises too: the mean of 1100, 1100 and 0011.
    let proposals = json!([["+1: a 1100", "+1: b 1100", "+1: c 0011"]]);
    let task = json!({ "prompt": "?", "rubric": ["base 1111"], "proposals": proposals });
    let lab = Lab::of("evorubric-no-consensus", &[task], "run.epochs = 1\nnodes.reasoner.n = 4");
    lab.run(&[]);
    assert_to_four_decimals(&lab.episodes()[0]["scores"]["new_score"], &[0.6667, 0.6667, 0.3333, 0.3333]);
}

#[test]
fn without_memory_history_adds_nothing() {
    let varied = variant("evorubric-no-memory", &["answer rewards", "pool"]);
    assert_to_four_decimals(&varied["answer rewards"], &[1.5, 0.875, 0.1667, -0.525]);
}

/// Sends answers 0 and 2 at steps 1 and 4, and answers 0 and 1 in between.
#[derive(Deserialize)]
struct Relapsing {}

#[async_trait(?Send)]
impl Role for Relapsing {
    fn ports(&self) -> Ports {
        Ports::default().output("samples", Kind::Samples, Index::Own)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let answers = [0, [2, 1, 1, 2][firing.episode.step as usize - 1]];
        Ok(vec![Value::Samples(answers.map(|n| Sample { text: format!("answer {n}"), ..Sample::default() }).into())])
    }
}

#[test]
fn the_archive_returns_a_retired_criterion_that_answers_fail_again() {
    let task = json!({ "id": "q", "prompt": "?", "rubric": ["base 111"], "proposals": [vec!["+1: old 110"; 2]] });
    let mut lab =
        Lab::of("evorubric+archive", &[task], "remove = ['nodes.learner']\nnodes.reasoner.type = 'relapsing'");
    lab.registry = lab.registry.role::<Relapsing>("relapsing", "");
    let held = |steps: u64| {
        let stores = lab.run(&[&format!("run.steps={steps}")]).stores;
        ["pool", "archive"].map(|store| stores[store]["q"].0.len())
    };
    assert_eq!([1, 2, 3, 4].map(held), [[1, 0], [0, 1], [0, 1], [1, 0]]);
}

#[test]
fn the_dissent_budget_admits_one_verified_minority_criterion() {
    let proposals =
        json!([["+1: a 1100", "+1: b 1100", "+1: c 1100", "+1: bogus 0011\n+1: slight 0001\n+1: strong 0011"]]);
    let task = json!({ "id": "q", "prompt": "?", "rubric": ["base 1111"], "proposals": proposals });
    let lab = Lab::of("evorubric+dissent", &[task], "run.epochs = 1\nnodes.reasoner.n = 4");
    assert_eq!(texts(&json!(lab.run(&[]).stores["pool"]["q"])), json!(["a 1100", "strong 0011"]));
    assert_to_four_decimals(&lab.episodes()[0]["rewards"]["answer_reward"]["rewards"], &[1.5, 1.5, 1.0, 1.0]);
}

#[test]
fn the_demo_rewards_checks_with_no_judge() {
    let rubric = json!([{ "check": "no_commas", "weight": 1 }]);
    let proposals = json!([["+1: max_words(2)", "+1: max_words(2)"]]);
    let mut task =
        json!({ "prompt": "?", "rubric": rubric, "answers": ["Yes.", "Well, I do."], "proposals": proposals });
    let rewards = |scenario, task| {
        let lab = Lab::of(scenario, &[task], "remove = ['eval']\nrun.epochs = 1\nnodes.reasoner.n = 2");
        lab.run(&[]);
        lab.episodes()[0]["rewards"]["answer_reward"]["rewards"].clone()
    };
    assert_to_four_decimals(&rewards("evorubric-small", task.clone()), &[1.5, 0.0]);
    // The demo's guards: both answers are one sentence, and a task with no topic has none to miss.
    assert_to_four_decimals(&rewards("demo", task.clone()), &[2.1667, 0.6667]);
    task["topic"] = "well".into();
    assert_to_four_decimals(&rewards("demo", task), &[1.6667, 0.6667]);
}

#[test]
fn the_controls_add_every_fault_or_a_few_checks_at_random() {
    let rubric = json!([{ "check": "no_commas", "weight": 1 }]);
    let task = json!({ "prompt": "?", "rubric": rubric, "answers": ["It is so.", "So so", "So so so."] });
    let small = "remove = ['eval']\nrun.epochs = 3\nnodes.reasoner.n = 3";
    let lab = Lab::of("evorubric-small-faults", std::slice::from_ref(&task), small);
    lab.run(&[]);
    assert_to_four_decimals(&lab.episodes()[0]["rewards"]["answer_reward"]["rewards"], &[1.0, 0.75, 0.75]);

    let lab = Lab::of("evorubric-small-random", &[task], small);
    lab.run(&[]);
    let drawn: Vec<_> =
        lab.episodes().iter().map(|episode| episode["rubrics"]["extra"][0]["criteria"].clone()).collect();
    assert!(drawn.iter().all(|criteria| criteria.as_array().unwrap().len() == 4));
    assert!(drawn[0] != drawn[1] && drawn[1] != drawn[2]);
}

#[test]
fn the_referee_of_sense_is_asked_only_about_held_out_answers() {
    let lab = Lab::new(&[]);
    let simulated = "--set models.policy.type=simulated --set models.referee.type=simulated";
    lab.rubrium(&format!("run evorubric-small-faults+sensible {simulated} --set run.steps=1 --out run"));
    assert!(
        lab.metrics().iter().all(|step| step["eval/sensible"].is_number() && step["grade_sense/seconds"].is_null())
    );
    lab.rubrium("run sensible-check --set models.referee.type=simulated --out check");
    assert_eq!(lab.lines("check/eval.jsonl").len(), 48);
}

#[test]
fn base_rubrics_that_were_written_offline_are_trained_on() {
    let lab = Lab::of("write-rubrics", &[json!({ "prompt": "?", "proposals": [["+3: a 1100\n-1: b 0110"]] })], "");
    lab.run(&[]);
    let trained = Lab::of("evorubric-static", &lab.lines("run/data/rubrics.jsonl"), "nodes.reasoner.n = 4");
    trained.run(&["run.epochs=1"]);
    assert_to_four_decimals(
        &trained.episodes()[0]["rewards"]["answer_reward"]["rewards"],
        &[1.0, 0.6667, -0.3333, 0.0],
    );
}
