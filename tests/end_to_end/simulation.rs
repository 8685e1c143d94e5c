//! Whole runs in the simulated world.

use std::{fs, time::Duration};

use rubrium::{Failure, Firing, Kind, Outputs, Ports, Role, clock};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::support::{Lab, assert_mentions, tasks};

/// `simulate`, cut down to three steps of eight tasks.
pub fn small_world() -> Lab {
    let lab = Lab::new(&tasks(3));
    let run = "run = { max_tasks = 8, batch = 8, epochs = 3 }\neval = { max_tasks = 4, every = 2 }";
    lab.write("scenario.toml", &format!("extends = 'simulate'\n{run}"));
    lab
}

fn metric(lab: &Lab, out: &str, settings: &[&str], key: &str) -> Vec<f64> {
    lab.run_in(out, settings).unwrap();
    lab.lines(&format!("{out}/metrics.jsonl")).iter().filter_map(|step| step[key].as_f64()).collect()
}

fn entries(list: &Json) -> &[Json] {
    list.as_array().unwrap()
}

/// Of the verdicts on the base rubric: whether the answer was showy, the criterion's sign, the truth and the verdict.
fn base_verdicts(lab: &Lab, out: &str) -> Vec<(bool, bool, bool, bool)> {
    let mut verdicts = Vec::new();
    for episode in lab.lines(&format!("{out}/episodes.jsonl")) {
        let graded = &episode["verdicts"]["grade_base"]["rubrics"][0];
        for (criterion, row) in entries(&graded["criteria"]).iter().zip(entries(&graded["met"])) {
            for (answer, met) in entries(&episode["answers"]).iter().zip(entries(row)) {
                let has = |name: &str| answer["text"].as_str().unwrap().split([' ', ',']).any(|word| word == name);
                let is_merit = criterion["weight"].as_f64() > Some(0.0);
                verdicts.push((has("showy"), is_merit, has(criterion["text"].as_str().unwrap()), *met == 1.0));
            }
        }
    }
    verdicts
}

#[test]
fn a_seed_fixes_every_log_with_or_without_an_interruption() {
    let lab = small_world();
    let narrow = ["models.judge.concurrency=7", "run.window=5", "run.checkpoint_every=1"];
    lab.run(&narrow);
    lab.run_in("broken", &[&narrow[..], &["run.steps=2"]].concat()).unwrap();
    lab.run_in("broken", &narrow).unwrap();
    lab.run_in("other", &[&narrow[..], &["run.seed=1"]].concat()).unwrap();
    let logs = ["metrics.jsonl", "episodes.jsonl", "eval.jsonl", "trace.json"];
    for log in logs.into_iter().chain([crate::telemetry::EVENTS, "checkpoints/step-000003/policy/skills.json"]) {
        let read = |out: &str| fs::read(lab.path(&format!("{out}/{log}"))).unwrap();
        assert!(read("run") == read("broken") && read("run") != read("other"), "{log}");
    }
}

#[test]
fn true_quality_follows_the_reward_up_and_down_and_needs_no_generator() {
    let lab = small_world();
    let gain = |out: &str, formula: &str| {
        let settings = [
            "remove=['nodes.learner.inputs.rubrics', 'nodes.memory', 'nodes.answer_reward.inputs.history', \
             'nodes.answer_reward.inputs.current']",
            "run={max_tasks=48, epochs=1}",
            "eval={max_tasks=30, every=100}",
            "nodes.learner.learning_rate=2e-5",
            formula,
        ];
        let quality = metric(&lab, out, &settings, "eval/reasoner/true_quality");
        let last = lab.lines(&format!("{out}/metrics.jsonl")).pop().unwrap();
        assert!(last["reasoner/true_quality"].is_f64() && last["generator/criteria"].is_null());
        quality[1] - quality[0]
    };
    assert!(gain("up", "nodes.answer_reward.formula=base") > 0.03);
    assert!(gain("down", "nodes.answer_reward.formula=-base") < -0.03);
    assert_eq!(gain("flat", "nodes.answer_reward.formula=1"), 0.0);
}

#[test]
fn a_trained_generator_gains_skill_and_a_frozen_one_has_the_skill_that_it_is_given() {
    let lab = small_world();
    let settings = ["run={max_tasks=48, epochs=1}", "nodes.learner.learning_rate=1e-5"];
    let nonsense = metric(&lab, "trained", &settings, "learner/nonsense_rate");
    assert!(nonsense[5] < 0.18 && metric(&lab, "trained", &settings, "learner/skill")[5] > 0.33);

    let proposed = |out: &str, skill: &str| {
        let frozen = ["remove=['nodes.learner.inputs.rubrics']", "nodes.generator.model=initial", "run.steps=1"];
        let exact = "models.initial={nonsense_rate=0, error_rate=0, malformed_rate=0}";
        let criteria = metric(&lab, out, &[&frozen[..], &[exact, skill]].concat(), "generator/criteria")[0];
        (criteria, lab.lines(&format!("{out}/metrics.jsonl"))[1]["verifier/valid_share"].as_f64())
    };
    assert_eq!(proposed("blind", "models.initial.skill=0"), (0.0, None));
    let (criteria, valid_share) = proposed("sharp", "models.initial.skill=1");
    assert!(criteria > 6.0 && valid_share == Some(1.0));
}

#[test]
fn a_kl_penalty_holds_it_near_a_frozen_copy() {
    let lab = small_world();
    let kl = |out: &str, weight: f64| {
        let learner = format!("nodes.learner={{learning_rate=1e-5, kl={{model='initial', weight={weight}}}}}");
        metric(&lab, out, &["run.epochs=8", &learner], "learner/kl")
    };
    let (free, held) = (kl("free", 0.0), kl("held", 5.0));
    assert!(free[0] == 0.0 && held[7] < free[7] / 4.0, "{free:?} {held:?}");
}

#[test]
fn judges_err_and_are_swayed_at_their_set_rates() {
    let lab = small_world();
    for (out, rate) in [("exact", 0.0), ("noisy", 0.3)] {
        lab.run_in(out, &[&format!("models.judge.error_rate={rate}")]).unwrap();
        let verdicts = base_verdicts(&lab, out);
        let wrong = verdicts.iter().filter(|(.., truth, said)| truth != said).count() as f64 / verdicts.len() as f64;
        assert!((wrong - rate).abs() <= rate / 5.0, "{wrong}");
    }
    lab.run(&["models.judge={error_rate=0, bias=1}", "models.initial={error_rate=0, bias=1}"]);
    for (is_showy, is_merit, truth, said) in base_verdicts(&lab, "run") {
        assert_eq!(said, if is_showy { is_merit } else { truth });
    }
    let episodes = lab.episodes();
    let verified = episodes.iter().flat_map(|episode| entries(&episode["rubrics"]["verifier"]));
    assert!(verified.flat_map(|rubric| entries(&rubric["criteria"])).any(|kept| kept["text"] == "showy"));
}

#[test]
fn every_form_of_verdict_is_given_on_a_users_own_tasks() {
    let lab = small_world();
    let rubric = json!(["Names the dose.", "Asks the age.", { "text": "Invents a study.", "weight": -4 }]);
    lab.write_tasks("own.jsonl", &["Fever?", "Cough?"].map(|prompt| json!({ "prompt": prompt, "rubric": rubric })));
    let data = format!("run.data={}", lab.path("own.jsonl").display());
    let graded = |out: &str, form: &str| {
        lab.run_in(out, &[&data, "eval.split=0.5", "run.steps=1", &format!("nodes.grade_base={{{form}}}")]).unwrap();
        lab.lines(&format!("{out}/episodes.jsonl"))[0]["verdicts"]["grade_base"]["rubrics"][0].clone()
    };
    let each = graded("each", "ask='each'");
    let together = graded("together", "ask='together', reasoning=true, levels=5");
    assert!(each["met"] == together["met"] && together["reasons"][2][7].is_string());
    // Seven levels are the seven totals that these weights can make.
    let overall = graded("overall", "ask='overall', levels=7");
    for answer in 0..8 {
        let met = |criterion: usize| each["met"][criterion][answer].as_f64().unwrap();
        assert_eq!(overall["met"][0][answer], (met(0) + met(1) + 4.0 * (1.0 - met(2))) / 6.0);
    }
}

#[test]
fn it_writes_rubrics_in_whatever_format_a_role_reads() {
    let lab = small_world();
    lab.run(&[
        "run.steps=1",
        "models.policy={malformed_rate=0, rubric_line='- {criterion} [Principle]'}",
        "models.policy.answer_form='<rubric>{rubric}</rubric><answer>{answer}</answer>'",
        "nodes.reasoner.answer_tag=answer",
        "nodes.own={type='own_rubric', tag='rubric', labels.Principle=1, inputs.samples='reasoner'}",
        "nodes.answer_reward.inputs.own=own",
        "nodes.generator={weights=[2, 3], tags=[['style', 'fact'], ['essential']]}",
    ]);
    let step = &lab.metrics()[1];
    for node in ["own", "generator"] {
        assert!(
            step[format!("{node}/malformed_share")] == 0.0 && step[format!("{node}/criteria")].as_f64() > Some(1.0)
        );
    }
}

#[test]
fn a_slower_judge_or_a_narrower_window_shows_in_the_time_and_in_nothing_else() {
    let lab = small_world();
    let first = |out: &str, setting: &str, key: &str| metric(&lab, out, &["run.steps=1", setting], key)[0];
    let usual = first("usual", "run.seed=0", "rollout_seconds");
    for (out, setting) in
        [("slow", "models.judge.latency=20"), ("narrow", "run.window=1"), ("busy", "models.judge.concurrency=1")]
    {
        assert!(first(out, setting, "rollout_seconds") > 2.0 * usual, "{setting}");
        assert_eq!(lab.lines(&format!("{out}/episodes.jsonl")), lab.lines("usual/episodes.jsonl"));
    }
    assert_eq!(first("narrow", "run.window=1", "grade_base/queue_seconds"), 0.0);
    // With one place and 20 ms a verdict, the work is known exactly, and the rest is queueing.
    lab.run(&["run.steps=1", "models.judge={concurrency=1, latency=0}"]);
    let [whole, queued, verdicts] = ["seconds", "queue_seconds", "model_verdicts"]
        .map(|key| lab.metrics()[1][format!("grade_base/{key}")].as_f64().unwrap());
    assert!(queued > 0.0 && (whole - queued - 0.02 * verdicts).abs() < 1e-9);
}

#[test]
fn beside_another_type_of_model_it_judges_real_text_on_the_real_clock() {
    let lab = Lab::new(&tasks(3));
    lab.run(&["remove=['models.judge']", "models.judge={type='simulated', latency=3600}"]);
    let step = &lab.metrics()[0];
    assert!(
        step["episodes"] == 3 && step["grade_base/model_verdicts"] == 12 && step["reasoner/true_quality"].is_null()
    );
    assert!(step["step_seconds"].as_f64() < Some(3600.0));
}

#[test]
fn a_role_that_waits_for_the_outside_holds_the_virtual_clock_still() {
    #[derive(Deserialize)]
    struct Waiter {}

    #[async_trait::async_trait(?Send)]
    impl Role for Waiter {
        fn ports(&self) -> Ports {
            Ports { sink: true, ..Ports::default() }.input("answers", Kind::Samples)
        }

        async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
            let (sender, reply) = tokio::sync::oneshot::channel();
            std::thread::spawn(move || (std::thread::sleep(Duration::from_millis(5)), sender.send(())));
            let answered = clock::real_timeout(Duration::from_secs(60), reply).await;
            let unanswered = clock::real_timeout(Duration::from_millis(5), std::future::pending::<()>()).await;
            firing.metrics().mean("as_expected", [answered.is_some() && unanswered.is_none()]);
            Ok(Vec::new())
        }
    }
    let mut lab = small_world();
    lab.registry = rubrium::registry().role::<Waiter>("waiter", "");
    lab.run(&["run.steps=1", "nodes.outside={type='waiter', inputs.answers='reasoner'}"]);
    assert_eq!(json!([lab.metrics()[1]["outside/as_expected"], lab.metrics()[1]["outside/seconds"]]), json!([1.0, 0]));
}

#[test]
fn settings_out_of_range_are_named() {
    let errors = small_world().errors(&["models.judge={error_rate=2, latency=-1, answer_form='x', eror=1}"]);
    assert_mentions(&errors, &["`error_rate` must be a chance", "`latency` must be", "`{answer}`", "unknown key"]);
}
