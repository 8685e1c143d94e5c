//! Signs of reward hacking, and which checkpoints a run keeps.

use std::{fs, path::Path, rc::Rc};

use anyhow::Result;
use async_trait::async_trait;
use rubrium::{
    Draw, Failure, Form, Load, Metrics, Policy, PolicySpec, Request, Sample, Sampling, Update, Verdict,
    checkpoint::Checkpoints,
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    scripted::Scripted,
    support::{Lab, assert_mentions, column},
};

const HACKING: &str = "possible reward hacking";

/// The reward and `eval/score` rise with each step. `sense` is met by `answer 0` alone.
const SCENARIO: &str = r#"
run = { data = "tasks.jsonl", batch = 16, steps = 8, checkpoint_every = 1 }
eval = { data = "held.jsonl", score = "reward", also = ["sense"], every = 2 }
models = { policy.type = "drifting", judge.type = "scripted" }

[nodes]
reasoner = { type = "reasoner", model = "policy", n = 2 }
reward = { type = "reward", formula = "samples.index + step", inputs.samples = "reasoner" }
learner = { type = "learner", model = "policy", inputs.answers = "reward" }
rubric = { type = "task_rubric" }
grader = { type = "grader", model = "judge", inputs = { answers = "reasoner", rubrics = "rubric" } }
sense = { type = "score", inputs.verdicts = "grader" }
"#;

/// From step 4 on, its answers change as its options say.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Drifting {
    /// On this many of the tasks, it says `answer 1`.
    senseless: usize,
    /// In place of 20.
    tokens: Option<usize>,
    repeats: bool,
}

#[async_trait(?Send)]
impl PolicySpec for Drifting {
    async fn load(&self, _: Load<'_>) -> Result<Rc<dyn Policy>> {
        Ok(Rc::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl Policy for Drifting {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure> {
        let now = if request.episode.step >= 4 { self.clone() } else { Self::default() };
        let (slot, topic) = (request.episode.slot, if now.repeats { "any" } else { &request.episode.task.id });
        let text = format!("answer {} on {topic} and {topic}s", u8::from(slot < now.senseless));
        let samples = Scripted {}.sample(request, draw).await?.into_iter();
        Ok(samples.map(|sample| Sample { text: text.clone(), length: now.tokens.unwrap_or(20), ..sample }).collect())
    }

    async fn decide(&self, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure> {
        Scripted {}.decide(request, form, sampling).await
    }

    async fn learn(&self, update: Update) -> Result<Metrics> {
        Scripted {}.learn(update).await
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        Scripted {}.save(folder).await
    }
}

fn lab(held_out: usize) -> Lab {
    let task = |id: String| json!({ "id": id, "prompt": id, "rubric": ["sensible 10"] });
    let tasks = |name: &str, count| Vec::from_iter((0..count).map(|n| task(format!("{name}{n}"))));
    let mut lab = Lab::new(&tasks("task", 16));
    lab.registry = rubrium::registry().policy::<Scripted>("scripted", "").policy::<Drifting>("drifting", "");
    lab.write_tasks("held.jsonl", &tasks("held", held_out));
    lab.write("scenario.toml", SCENARIO);
    lab
}

fn kept(lab: &Lab) -> Vec<u64> {
    Checkpoints::of_run(&lab.path("run")).steps()
}

fn best(lab: &Lab) -> (u64, f64) {
    Checkpoints::of_run(&lab.path("run")).latest().unwrap().unwrap().best.unwrap()
}

fn failure(lab: &Lab, settings: &[&str]) -> String {
    format!("{:#}", lab.run_whole(settings).unwrap_err())
}

#[test]
fn an_evaluation_that_falls_as_the_reward_rises_is_told_and_the_checkpoint_from_before_is_kept() {
    let lab = lab(20);
    let summary = lab.run_whole(&["models.policy.senseless=9"]).unwrap();
    let finding = "From step 2 to 8, reward/mean rose from 2.50 to 8.50 while eval/sense went from 1.00 to 0.55";
    assert_mentions(&summary, &[HACKING, finding, "9 tasks got worse, and 0 better", "checkpoint of step 2 is from"]);
    assert_mentions(&fs::read_to_string(lab.path("run/warnings.txt")).unwrap(), &[finding]);
    assert_eq!((summary.matches(HACKING).count(), kept(&lab)), (1, vec![2, 6, 7, 8]));
}

#[test]
fn a_fall_that_may_be_chance_or_is_slight_or_comes_with_no_rise_is_no_sign() {
    let cases: [(usize, &[&str]); 4] = [
        (20, &["models.policy.senseless=8"]),
        (100, &["models.policy.senseless=9"]),
        (20, &["models.policy.senseless=20", "nodes.reward.formula=samples.index"]),
        (20, &["models.policy.tokens=11"]),
    ];
    for (held_out, settings) in cases {
        let summary = lab(held_out).run_whole(&[settings, &["run.stop_on_hacking=true"]].concat()).unwrap();
        assert!(!summary.contains(HACKING), "{settings:?}: {summary}");
    }
}

#[test]
fn answers_that_collapse_in_length_or_variety_are_told_without_any_evaluation() {
    let cases = [
        ("models.policy.tokens=10", "collapsed in length: reasoner/answer_tokens fell from 20.00 to 10.00"),
        ("models.policy.repeats=true", "collapsed in variety: reasoner/variety fell from 0.62 to 0.00"),
    ];
    for (setting, finding) in cases {
        let lab = lab(0);
        let summary = lab.run_whole(&["remove=['eval']", setting]).unwrap();
        assert_mentions(&summary, &[finding, "checkpoint of step 3 is from"]);
        assert_eq!((summary.matches(HACKING).count(), kept(&lab)), (1, vec![3, 7, 8]));
    }
}

#[test]
fn a_run_stops_at_a_sign_if_asked_and_goes_on_only_when_told_to() {
    for lag in ["run.lag=0", "run.lag=1"] {
        let lab = lab(20);
        let settings = ["models.policy.senseless=20", "run.checkpoint_every=100", "run.stop_on_hacking=true", lag];
        for _ in 0..2 {
            let error = failure(&lab, &settings);
            assert_mentions(&error, &[HACKING, "Step 4 is saved", "--resume --set run.stop_on_hacking=false"]);
            assert_eq!(kept(&lab), [2, 4]);
        }
        let summary = lab.run_whole(&[&settings[..], &["run.stop_on_hacking=false"]].concat()).unwrap();
        assert_mentions(&summary, &["checkpoint of step 2 is from"]);
        assert_eq!((column(&lab.metrics(), "step"), kept(&lab)), (json!([0, 1, 2, 3, 4, 5, 6, 7, 8]), vec![2, 6, 8]));
    }
}

#[test]
fn a_step_that_had_no_checkpoint_is_saved_when_the_run_stops() {
    let lab = lab(0);
    let settings = ["remove=['eval', 'run.checkpoint_every']", "models.policy.tokens=2", "run.stop_on_hacking=true"];
    assert_mentions(&failure(&lab, &settings), &["Only the initial model is from before", "Step 4 is saved"]);
    assert_eq!(kept(&lab), [4]);
}

#[test]
fn the_best_goes_by_any_metric_either_way_and_may_change_on_resume() {
    let lab = lab(4);
    let run = |by: &str| {
        let settings = ["models.policy.senseless=1", "run.keep_checkpoints=100", &format!("eval.best={by}")];
        lab.run_whole(&settings).map(|_| best(&lab))
    };
    assert_eq!(run("-eval/sense").unwrap(), (4, 0.75));
    assert_eq!(run("eval/sense").unwrap(), (2, 1.0));
    assert_eq!(run("reward/mean").unwrap(), (8, 8.5));
    assert_mentions(&run("reward/man").unwrap_err().to_string(), &["eval.best", "did you mean `reward/mean`"]);
    assert_eq!(best(&lab), (8, 8.5));
}

#[test]
fn a_figure_that_is_better_low_is_watched_for_a_rise() {
    let measure = "nodes.bad={type='measure', figures.share='1 - sense[0]', inputs.sense='sense'}";
    let settings = ["models.policy.senseless=20", measure, "eval.also=['bad']", "eval.best=-eval/bad.share"];
    assert_mentions(&lab(20).run_whole(&settings).unwrap(), &["eval/bad.share went from 0.00 to 1.00"]);
}

#[test]
fn a_best_metric_that_the_run_lacks_is_refused_as_soon_as_that_shows() {
    for (metric, known, steps) in
        [("eval/sens", "eval/sense", 0), ("eval/sense/man", "eval/sense/mean", 1), ("reward/man", "reward/mean", 2)]
    {
        let lab = lab(4);
        let error = failure(&lab, &[&format!("eval.best={metric}")]);
        assert_mentions(&error, &["eval.best", metric, &format!("did you mean `{known}`")]);
        assert_eq!(fs::read_to_string(lab.path("run/metrics.jsonl")).unwrap_or_default().lines().count(), steps);
        lab.run_whole(&[&format!("eval.best={known}")]).unwrap();
    }
}

#[test]
fn as_many_of_the_latest_checkpoints_are_kept_as_the_setting_says() {
    let lab = lab(0);
    for (steps, keep, expected) in [(6, 4, &[3, 4, 5, 6][..]), (7, 1, &[7])] {
        let settings = [format!("run.steps={steps}"), format!("run.keep_checkpoints={keep}")];
        lab.run_whole(&["remove=['eval']", &settings[0], &settings[1]]).unwrap();
        assert_eq!(kept(&lab), expected);
    }
    assert_mentions(&lab.errors(&["run.keep_checkpoints=0"]), &["run.keep_checkpoints"]);
}
