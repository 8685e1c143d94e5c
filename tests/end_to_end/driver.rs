//! Steps, failures, evaluation and checkpoints, with a scripted model.

use std::{collections::BTreeSet, fs};

use serde_json::json;

use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, column, task, tasks, texts, with},
};

#[test]
fn a_window_smaller_than_the_batch_bounds_the_work_and_changes_nothing() {
    let lab = Lab::new(&tasks(6));
    let answers_only = "nodes={reward={type='reward', formula='samples.index', inputs={samples='reasoner'}}, \
                        learner.inputs.only='reward'}";
    let most_in_flight = |out: &str, window: &str| {
        lab.run_in(out, &["remove=['nodes.memory', 'nodes.learner.inputs']", answers_only, window]).unwrap();
        NOTES.take().most_in_flight
    };
    assert_eq!((most_in_flight("narrow", "run.window=2"), most_in_flight("wide", "run.window=64")), (2, 6));
    assert_eq!(lab.lines("narrow/episodes.jsonl"), lab.lines("wide/episodes.jsonl"));
}

#[test]
fn a_step_is_cut_into_minibatches_in_slot_order_and_counts_as_one_version() {
    let lab = Lab::new(&tasks(5));
    lab.run(&["run.epochs=2", "nodes.learner.minibatch=2"]);
    let slots = |update: &rubrium::Update| update.groups.iter().map(|group| group[0].0.prompt[0]).collect::<Vec<_>>();
    let updates: Vec<_> = NOTES.take().updates.iter().map(slots).collect();
    assert_eq!(updates[..3], [vec![0, 0, 1, 1], vec![2, 2, 3, 3], vec![4, 4]]);
    let versions = column(lab.episodes().iter().map(|episode| &episode["answers"][0]), "policy_version");
    assert_eq!(versions, json!([0, 0, 0, 0, 0, 1, 1, 1, 1, 1]));
}

#[test]
fn a_skip_drops_the_whole_episode_with_its_memory_change() {
    let unreadable = with(task("unreadable"), "rubric", json!(["base 10?0"]));
    let lab = Lab::new(&[tasks(8), vec![unreadable, with(task("long"), "fail", json!("skip"))]].concat());
    let state = lab.run(&[]);
    let metrics = &lab.metrics()[0];
    let counts =
        ["episodes", "dropped", "dropped/unreadable_verdict", "dropped/prompt_too_long"].map(|key| &metrics[key]);
    assert_eq!(json!(counts), json!([8, 2, 1, 1]));
    assert_eq!((state.stores["pool"].len(), NOTES.take().updates[0].groups.len()), (8, 16));
    let dropped = lab.episodes().into_iter().find(|episode| episode["task"] == "unreadable").unwrap();
    assert_eq!(dropped["dropped"]["node"], "grade_base");

    let error = lab.run_in("strict", &["run.max_dropped=0.1"]).unwrap_err().to_string();
    assert_mentions(&error, &["2 of the last", "run.max_dropped"]);
    assert!(NOTES.take().updates.is_empty());
}

#[test]
fn a_panic_ends_the_run_and_names_the_node() {
    let lab = Lab::new(&[task(0), with(task("bad"), "fail", json!("panic"))]);
    let error = format!("{:#}", lab.run_in("run", &[]).unwrap_err());
    assert_mentions(&error, &["node `reasoner` failed on task `bad`", "model `policy`", "the scripted panic"]);
}

#[test]
fn evaluation_fires_only_what_scores_it_and_leaves_no_trace() {
    let lab = Lab::new(&tasks(5));
    lab.write_tasks("held.jsonl", &[with(with(task("held"), "rubric", json!(["1101"])), "id", json!("0"))]);
    let plain = lab.run_in("plain", &["run.batch=1"]).unwrap();
    NOTES.take();
    let data = format!("eval.data={}", lab.path("held.jsonl").display());
    let state = lab.run(&["run.batch=1", &data, "eval.every=2", "eval.n=4"]);
    assert_eq!(column(&lab.metrics(), "step"), json!([0, 1, 2, 3, 4, 5]));
    assert_eq!(column(&lab.metrics(), "eval/score"), json!([0.75, null, 0.75, null, 0.75, 0.75]));
    assert_eq!((state.stores, lab.episodes()), (plain.stores, lab.lines("plain/episodes.jsonl")));
    let prompts = NOTES.take().prompts;
    let about_it = prompts.iter().filter(|(_, messages)| messages[0].content.contains("Question held"));
    assert_eq!(about_it.map(|(node, _)| node.as_str()).collect::<BTreeSet<_>>(), ["grade_base", "reasoner"].into());
    // The first of equals is the best, and is kept beside the last.
    assert_eq!(rubrium::checkpoint::Checkpoints::of_run(&lab.path("run")).steps(), [2, 5]);
}

#[test]
fn a_run_that_crashes_at_any_step_resumes_to_the_same_end() {
    let lab = Lab::new(&tasks(5));
    let settings = ["run.epochs=2", "run.batch=2", "run.checkpoint_every=2"];
    let unbroken = lab.run(&settings);
    for step in 1..=6 {
        let out = format!("crashed-{step}");
        NOTES.with_borrow_mut(|notes| notes.crash_at_step = Some(step));
        lab.run_in(&out, &settings).unwrap_err();
        NOTES.take();
        assert_eq!(lab.run_in(&out, &settings).unwrap().stores, unbroken.stores);
        assert_eq!(lab.lines(&format!("{out}/episodes.jsonl")), lab.episodes());
        assert_eq!(column(&lab.lines(&format!("{out}/metrics.jsonl")), "step"), json!([1, 2, 3, 4, 5, 6]));
    }
}

#[test]
fn resuming_names_what_has_changed_and_loses_nothing() {
    let lab = Lab::new(&tasks(4));
    lab.run(&["run.batch=2", "run.steps=2"]);
    let error = lab.run_in("run", &["run.batch=3", "nodes.peers.threshold=0.5"]).unwrap_err().to_string();
    assert_mentions(&error, &["nodes.peers.threshold, run.batch"]);
    lab.write_tasks("tasks.jsonl", &tasks(5));
    assert_mentions(
        &format!("{:#}", lab.run_in("run", &["run.batch=2"]).unwrap_err()),
        &["it had 4, and now there are 5"],
    );
    lab.write_tasks("tasks.jsonl", &tasks(4));
    assert_eq!(lab.run(&["run.batch=2", "run.steps=3"]).step, 3);
    assert_eq!(lab.episodes().len(), 6);

    let path = lab.path("run/checkpoints/step-000003/state.json");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace("\"format_version\":2", "\"format_version\":99"))
        .unwrap();
    assert_mentions(&format!("{:#}", lab.run_in("run", &["run.batch=2"]).unwrap_err()), &["format 99"]);
}

#[test]
fn a_declined_episode_is_replaced_and_still_changes_its_pool() {
    let constant = |id| with(task(id), "rubric", json!(["base 1111"]));
    let lab = Lab::new(&[tasks(4), (4..10).map(constant).collect()].concat());
    let settings = [
        "remove=['nodes.learner.inputs.rubrics']",
        "nodes.answer_reward.formula=base",
        "nodes.learner.decline_constant=true",
        "run.batch=2",
    ];
    let state = lab.run(&[&settings[..], &["run.max_refill=10"]].concat());
    let groups: Vec<usize> = NOTES.take().updates.iter().map(|update| update.groups.len()).collect();
    assert_eq!((groups, lab.episodes().len()), (vec![2, 2], 10));
    assert!(state.stores["pool"].values().map(|pool| texts(&json!(pool))).all(|texts| texts != json!([])));
    assert_eq!(state.stores["pool"].len(), 10);

    lab.run_in("capped", &[&settings[..], &["run.max_refill=1"]].concat()).unwrap();
    assert_eq!(lab.lines("capped/metrics.jsonl").iter().map(|step| step["episodes"].as_u64()).max(), Some(Some(3)));
}
