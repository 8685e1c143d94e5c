//! What a run says of its own health, and when it fails for having done nothing.

use std::process::Output;

use serde_json::{Value as Json, json};

use crate::{
    reference::fixture,
    report::report,
    simulation::small_world,
    support::{Lab, assert_mentions, column, task, tasks, with},
    sweep::simulation,
};

const IDLE: &str = "never made a real update";

fn warnings(text: &str) -> Vec<&str> {
    text.lines().filter(|line| line.starts_with("warning:")).collect()
}

/// Some one warning has all these words.
#[track_caller]
fn assert_warns(text: &str, words: &[&str]) {
    let has_all = |line: &&str| words.iter().all(|word| line.contains(word));
    assert!(warnings(text).iter().any(has_all), "no warning has {words:?} in:\n{text}");
}

fn each(count: usize, key: &str, value: Json) -> Vec<Json> {
    tasks(count).into_iter().map(|task| with(task, key, value.clone())).collect()
}

fn grpo(tasks: &[Json]) -> Lab {
    Lab::of("grpo", tasks, "nodes.reasoner.n = 4")
}

fn failure(lab: &Lab, settings: &[&str]) -> String {
    format!("{:#}", lab.run_whole(settings).unwrap_err())
}

#[test]
fn a_healthy_run_prints_no_warning() {
    let lab = small_world();
    let Output { status, stdout, stderr } = lab.command("run scenario.toml --out run").output().unwrap();
    let printed = String::from_utf8([stdout, stderr].concat()).unwrap() + &lab.rubrium("validate scenario.toml");
    assert!(status.success() && !printed.contains("warning"), "{printed}");
    assert_eq!(report(&lab, "run")["runs"][0]["warnings"], json!([]));
}

#[test]
fn constant_rewards_are_told_as_the_run_goes_at_its_end_and_in_its_report() {
    let lab = simulation();
    let run = "run small.toml --set run.batch=9 --set run.steps=4 --out run --resume \
               --set nodes.answer_reward.formula=0*base --set nodes.rubric_reward.formula=0*rho";
    let printed = lab.rubrium_fails(run);
    let (during, end) = printed.split_once("error: ").unwrap();
    let words = ["100% of the groups of `learner.answers` had no advantage", "nodes.answer_reward.formula"];
    assert_warns(during.split_once("step 3/4").unwrap().0, &words);
    assert_eq!(during.matches(words[0]).count(), 1);
    assert_warns(end, &words);
    assert!(end.contains(IDLE) && lab.path("run/checkpoints/step-000004").is_dir());
    assert_eq!(report(&lab, "run")["runs"][0]["warnings"], json!(warnings(end)));
    // There is nothing left to do, and still nothing was learned.
    assert_mentions(&lab.rubrium_fails(run), &[IDLE]);
}

#[test]
fn a_resumed_run_is_judged_whole_and_a_late_collapse_is_told() {
    let lab = grpo(&tasks(16));
    let run = |steps: &str| lab.run_whole(&["nodes.reward.formula=score * (step < 3)", steps]).unwrap();
    assert_eq!(warnings(&run("run.steps=2")), [""; 0]);
    assert_warns(&run("run.steps=5"), &["100% of the groups", "since step 4"]);
}

#[test]
fn a_warning_that_no_longer_stands_is_withdrawn() {
    let lab = grpo(&tasks(16));
    let formula = "nodes.reward.formula=score * (step > 1)";
    assert_mentions(&failure(&lab, &[formula, "run.steps=1"]), &[IDLE]);
    assert!(lab.path("run/warnings.txt").exists());
    assert_eq!(warnings(&lab.run_whole(&[formula, "run.steps=2"]).unwrap()), [""; 0]);
    assert!(!lab.path("run/warnings.txt").exists());
}

#[test]
fn a_judge_that_always_agrees_or_never_does_is_named() {
    for (digits, verdict) in [("1111", "\"met\""), ("0000", "\"not met\"")] {
        let lab = grpo(&each(2, "rubric", json!([format!("base {digits}")])));
        let error = failure(&lab, &[]);
        assert_mentions(&error, &[IDLE]);
        assert_warns(&error, &["100% of the verdicts of the model `judge`", verdict, "models.judge"]);
    }
    // Other rewards may keep the run learning.
    let lab = grpo(&each(8, "rubric", json!(["base 1111"])));
    assert_warns(&lab.run_whole(&["nodes.reward.formula=score + samples.index"]).unwrap(), &["100% of the verdicts"]);
}

#[test]
fn validate_refuses_groups_of_one_and_warns_of_what_it_foresees() {
    let lab = Lab::new(&[]);
    for node in ["reasoner", "generator"] {
        let error = lab.rubrium_fails(&format!("validate evorubric --set nodes.{node}.n=1"));
        assert_mentions(&error, &["groups of one", &format!("raise nodes.{node}.n")]);
    }
    assert!(
        warnings(&lab.rubrium("validate evorubric+evorubric-no-generator-loss --set nodes.generator.n=1")).is_empty()
    );
    let cases = [
        ("nodes.reward.formula=1", "nodes.reward.formula"),
        ("models.policy.sampling.temperature=0", "nodes.reasoner.sampling"),
        ("nodes.learner.learning_rate=0", "nodes.learner.learning_rate"),
    ];
    for (setting, named) in cases {
        assert_warns(&lab.rubrium(&format!("validate grpo --set {setting}")), &[named]);
    }
}

#[test]
fn malformed_proposals_are_told_with_their_cause() {
    let lab = Lab::new(&each(2, "proposals", json!([vec!["Sure!\n+2: split 1100"; 4]])));
    assert_warns(&lab.run_whole(&[]).unwrap(), &["100% of the rubrics", "malformed", "nodes.generator.constrain_to"]);
    assert_eq!(lab.episodes()[0]["rewards"]["rubric_reward"]["rewards"], json!([-2.0, -2.0, -2.0, -2.0]));

    let printed = Lab::new(&tasks(2)).run_whole(&["nodes.generator.sampling.max_tokens=3"]).unwrap();
    assert_warns(&printed, &["malformed", "cut off: raise nodes.generator.sampling.max_tokens"]);
}

#[test]
fn answers_that_are_cut_off_are_told_and_fail_the_run_if_none_is_trained_on() {
    let short = "nodes.reasoner.sampling.max_tokens=3";
    assert_warns(
        &grpo(&tasks(2)).run_whole(&[short]).unwrap(),
        &["100%", "cut off", "nodes.reasoner.sampling.max_tokens"],
    );
    let error = failure(&grpo(&tasks(2)), &[short, "nodes.learner.drop_truncated=true"]);
    assert_mentions(&error, &[IDLE]);
    assert_warns(&error, &["100%", "not trained on", "nodes.learner.drop_truncated"]);

    let thinking = with(with(task(0), "answers", json!(["answer 0", ""])), "tokens", json!([1, 3, 1, 1]));
    assert_warns(&grpo(&[thinking]).run_whole(&[short]).unwrap(), &["25%", "before any answer", "thinking = false"]);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn updates_that_are_skipped_or_change_nothing_are_no_updates() {
    let lab = Lab::new(&tasks(1));
    lab.write(
        "real.toml",
        &format!(
            "run = {{ data = 'tasks.jsonl', epochs = 2 }}\n\
             models.policy = {{ type = 'torch', weights = '{}', sampling.max_tokens = 4 }}\n[nodes]\n\
             reasoner = {{ type = 'reasoner', model = 'policy', n = 4 }}\n\
             reward = {{ type = 'reward', formula = 'samples.index', inputs.samples = 'reasoner' }}\n\
             learner = {{ type = 'learner', loss = 'dr_grpo', inputs.answers = 'reward' }}",
            fixture("qwen3")
        ),
    );
    let error = lab.rubrium_fails("run real.toml --set nodes.reward.formula=samples.index*1e100");
    assert_mentions(&error, &[IDLE]);
    assert_warns(&error, &["100% of the steps had an update of `learner` skipped", "not finite"]);
    let printed = lab.rubrium("run real.toml --set nodes.reward.formula=samples.index*1e100**(step-1)");
    assert_warns(&printed, &["50% of the steps", "skipped"]);
    let error = lab.rubrium_fails("run real.toml --set nodes.learner.learning_rate=0");
    assert_mentions(&error, &[IDLE, "had a learning rate of 0"]);
}

#[test]
fn declined_and_dropped_episodes_teach_nothing() {
    let lab = grpo(&each(2, "rubric", json!(["base 1111"])));
    assert_mentions(&failure(&lab, &["nodes.learner.decline_constant=true"]), &[IDLE, "no advantage"]);
    let error = failure(&grpo(&each(2, "fail", "skip".into())), &["run.max_dropped=1"]);
    assert_mentions(&error, &[IDLE]);
    assert_warns(&error, &["100% of the episodes were dropped", "prompt_too_long", "max_prompt_tokens"]);
}

#[test]
fn an_evaluation_needs_no_update_but_is_watched() {
    let lab = Lab::of("evaluate", &tasks(2), "");
    assert_eq!(warnings(&lab.run_whole(&[]).unwrap()), [""; 0]);
    let printed = Lab::of("evaluate", &tasks(2), "eval.sampling.max_tokens = 3").run_whole(&[]).unwrap();
    assert_warns(&printed, &["100%", "cut off in evaluation", "eval.sampling.max_tokens"]);
}

#[test]
fn a_phase_that_learns_nothing_stops_those_after_it() {
    let lab = grpo(&each(2, "rubric", json!(["base 11111111"])));
    let phases = "phases = { first.extends = 'grpo', second.extends = 'grpo' }";
    lab.write("scenario.toml", &format!("extends = 'scripted.toml'\n{phases}"));
    assert_mentions(&failure(&lab, &[]), &["phase `first`", IDLE]);
    assert!(!lab.path("run/second").exists());
}

#[test]
fn a_sweep_passes_on_its_runs_warnings_and_leaves_out_one_that_learned_nothing() {
    let lab = simulation();
    let sweep =
        "sweep small.toml --seeds 1 --set nodes.rubric_reward.formula=0 --vary nodes.answer_reward.formula=base,0";
    let Output { status, stderr, .. } = lab.command(sweep).output().unwrap();
    let printed = String::from_utf8(stderr).unwrap();
    assert!(!status.success());
    assert_mentions(&printed, &["1 of 2 runs failed", IDLE]);
    assert_warns(&printed, &["`learner.rubrics` had no advantage", "formula=base, seed 0"]);
}

fn writing(rubrics: &[&str]) -> Lab {
    let task = |(id, rubric)| with(task(id), "proposals", json!([[rubric]]));
    Lab::of("write-rubrics", &rubrics.iter().enumerate().map(task).collect::<Vec<_>>(), "")
}

#[test]
fn a_frozen_writers_rubrics_are_all_written() {
    let lab = writing(&["Here is the rubric:\n\n+5: Rhymes.", "- +5: Rhymes.", "**+5**: Rhymes.\n\nHope it helps!"]);
    assert_eq!(warnings(&lab.run_whole(&[]).unwrap()), [""; 0]);
    let rubric = json!([{ "text": "Rhymes.", "weight": 5.0, "tags": [] }]);
    assert_eq!(column(&lab.lines("run/data/rubrics.jsonl"), "rubric"), json!([rubric, rubric, rubric]));
}

#[test]
fn no_task_or_criterion_is_lost_from_a_file_in_silence() {
    let lab = writing(&[vec!["+5: Rhymes."; 19], vec!["I would rather not."]].concat());
    assert_warns(
        &lab.run_whole(&[]).unwrap(),
        &["5% of the tasks are missing from data/rubrics.jsonl", "nodes.writer"],
    );
    let printed = writing(&["+5: Rhymes.\n+50: Scans."]).run_whole(&[]).unwrap();
    assert_warns(&printed, &["50% of the criteria that `writer` wrote could not be read"]);

    let error = failure(&writing(&["No.", "none"]), &[]);
    assert_mentions(&error, &["wrote no rows"]);
    assert_warns(&error, &["100% of the tasks are missing"]);

    let lab = Lab::of("write-rubrics", &[tasks(39), vec![with(task("long"), "fail", "skip".into())]].concat(), "");
    assert_warns(&lab.run_whole(&[]).unwrap(), &["of the episodes were dropped, and so wrote no rows"]);
}

#[test]
fn a_proposed_criterion_that_cannot_be_judged_is_rejected_and_its_episode_kept() {
    let proposing = |word: &str| [with(task(0), "proposals", json!([[format!("+1: fine 1100\n+1: {word} 1100")]]))];
    let without_verifier = ["nodes.grade_new.inputs.rubrics=generator"];
    for word in ["endless", "flagged"] {
        for settings in [&[][..], &without_verifier] {
            let lab = Lab::new(&proposing(word));
            assert_warns(&lab.run_whole(settings).unwrap(), &["50% of the proposed criteria got no verdict"]);
            let episode = &lab.episodes()[0];
            assert_eq!(episode["verdicts"]["grade_new"]["rubrics"][0]["rejected"][0]["reason"], word);
            assert_eq!(episode["rewards"]["rubric_reward"]["terms"]["validity"][0], 0.5);
        }
        // It is still a proposal when it has been merged with the task's own criteria, and those are not.
        let lab = Lab::of("dr-tulu", &proposing(word), "nodes.reasoner.n = 4");
        lab.run(&[]);
        assert_eq!(lab.episodes()[0]["verdicts"]["grader"]["rubrics"][0]["rejected"][0]["reason"], word);
        lab.write_tasks("tasks.jsonl", &[with(task(0), "rubric", json!([format!("{word} 1100")]))]);
        assert_mentions(&lab.run_in("given", &[]).unwrap_err().to_string(), &["were dropped", word]);
    }
    // An outage is no fault of the criterion's.
    for settings in [&[][..], &without_verifier] {
        assert_mentions(&failure(&Lab::new(&proposing("outage")), settings), &["were dropped", "outage"]);
    }
}
