//! Steps that overlap under `lag`, and steps that are shared among ranks.

use std::{
    collections::HashMap,
    sync::{Barrier, Mutex},
    thread,
};

use anyhow::Result;
use rubrium::{Peers, Stop, driver::Launch};
use serde_json::{Value as Json, json};

use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, column, task, tasks, with},
};

#[test]
fn under_lag_samples_are_one_commit_old_and_a_task_waits_for_its_last_commit() {
    let lab = Lab::new(&tasks(6));
    let settings = ["run={lag=1, batch=2, epochs=4, checkpoint_every=5}"];
    lab.run(&settings);
    let staleness = column(&lab.metrics(), "staleness");
    assert_eq!(staleness.as_array().unwrap()[..3], [0, 1, 1]);
    assert_eq!((&staleness[5], &staleness[10]), (&json!(0), &json!(0)), "a checkpoint drains the work in flight");
    let is_stale = NOTES.take().updates.into_iter().map(|update| u64::from(update.is_stale));
    assert_eq!(is_stale.collect::<Json>(), staleness);

    let mut visits: HashMap<String, usize> = HashMap::new();
    for episode in lab.episodes() {
        let (step, version) =
            (episode["step"].as_u64().unwrap(), episode["answers"][0]["policy_version"].as_u64().unwrap());
        assert!((step.saturating_sub(2)..step).contains(&version));
        // Each visit pools one criterion, which every later one must see.
        let earlier = visits.entry(episode["task"].to_string()).or_default();
        assert_eq!(episode["rubrics"]["history"][0]["criteria"].as_array().unwrap().len(), *earlier);
        *earlier += 1;
    }
    assert_eq!(visits.into_values().collect::<Vec<_>>(), [4; 6]);

    // Later steps are in flight when this one crashes.
    NOTES.with_borrow_mut(|notes| notes.crash_at_step = Some(9));
    lab.run_in("crashed", &settings).unwrap_err();
    NOTES.take();
    lab.run_in("crashed", &settings).unwrap();
    let visited = |episodes: &[Json]| ["step", "task", "pool_changes"].map(|key| column(episodes, key));
    assert_eq!(visited(&lab.lines("crashed/episodes.jsonl")), visited(&lab.episodes()));
}

#[test]
fn lag_hides_a_slow_judge_on_the_virtual_clock() {
    let lab = Lab::new(&[]);
    let seconds = |out: &str, latency: f64, lag: u32| {
        let world = format!(
            "--set models.judge={{latency={latency},concurrency=100000}} --set run={{lag={lag},batch=2,steps=16}}"
        );
        lab.rubrium(&format!("run simulate+evorubric-static --set remove=['eval'] {world} --out {out}"));
        lab.lines(&format!("{out}/metrics.jsonl"))
            .iter()
            .map(|step| step["step_seconds"].as_f64().unwrap())
            .sum::<f64>()
    };
    // The slowest of a step's calls takes about twice the latency.
    let latency = seconds("quick", 0.0, 0) / 16.0 / 2.0;
    let (waiting, overlapped) = (seconds("waiting", latency, 0), seconds("overlapped", latency, 1));
    assert!(waiting / overlapped > 1.6, "{waiting} s, and {overlapped} s under lag");
}

#[test]
fn a_step_that_needs_refilling_under_lag_says_so() {
    let lab = Lab::new(&[json!({ "prompt": "?", "rubric": ["same 1111"] }), task(1), task(2)]);
    let settings = ["run={lag=1, batch=2}", "nodes.learner.decline_constant=true"];
    assert_mentions(&lab.run_in("refused", &settings).unwrap_err().to_string(), &["run.max_refill = 0"]);
    assert_eq!(lab.run(&[settings[0], settings[1], "run.max_refill=0"]).step, 2);
}

/// Ranks that are threads.
struct Meeting {
    barrier: Barrier,
    sent: Mutex<Vec<Vec<u8>>>,
}

struct Rank<'a>(usize, &'a Meeting);

impl Peers for Rank<'_> {
    fn rank(&self) -> usize {
        self.0
    }

    fn size(&self) -> usize {
        self.1.sent.lock().unwrap().len()
    }

    fn all_gather_object(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Self(rank, meeting) = self;
        meeting.sent.lock().unwrap()[*rank] = own.into();
        meeting.barrier.wait();
        let all = meeting.sent.lock().unwrap().clone();
        meeting.barrier.wait();
        Ok(all)
    }
}

/// For each rank, how many groups it had in each update, or its error.
fn run_on_ranks(lab: &Lab, settings: &[&[&str]]) -> Vec<Result<Vec<usize>, String>> {
    let meeting = Meeting { barrier: Barrier::new(settings.len()), sent: Mutex::new(vec![Vec::new(); settings.len()]) };
    let run = |rank: usize| {
        let ((scenario, data), peers) = (lab.load(settings[rank]).unwrap(), Rank(rank, &meeting));
        let launch = Launch {
            folder: &lab.path("ranks"),
            resume: true,
            observer: &|_| {},
            peers: Some(&peers),
            stop: &Stop::default(),
        };
        launch.run(&scenario, &data).map_err(|error| format!("{error:#}"))?;
        Ok(NOTES.take().updates.iter().map(|update| update.groups.len()).collect())
    };
    thread::scope(|scope| {
        let ranks: Vec<_> = (0..settings.len()).map(|rank| scope.spawn(move || run(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn three_ranks_write_what_one_does_and_each_takes_part_in_every_update() {
    let mut all = tasks(7);
    all[1] = with(task(1), "fail", "skip".into());
    all[4] = json!({ "id": "constant", "prompt": "?", "rubric": ["same 1111"] });
    let lab = Lab::new(&all);
    lab.write_tasks("held-out.jsonl", &[task("x"), task("y")]);
    let held_out = format!("eval.data={}", lab.path("held-out.jsonl").display());
    let settings =
        ["run={batch=4, epochs=3, max_dropped=0.5}", "nodes.learner={minibatch=2, decline_constant=true}", &held_out];
    lab.run(&settings);
    let alone: Vec<usize> = NOTES.take().updates.iter().map(|update| update.groups.len()).collect();

    let shares: Vec<Vec<usize>> = run_on_ranks(&lab, &[&settings[..]; 3]).into_iter().map(Result::unwrap).collect();
    assert!(shares.iter().all(|share| share.len() == alone.len() && share.contains(&0)));
    assert_eq!((0..alone.len()).map(|n| shares.iter().map(|share| share[n]).sum()).collect::<Vec<usize>>(), alone);
    assert!(
        lab.lines("ranks/episodes.jsonl") == lab.episodes()
            && lab.lines("ranks/eval.jsonl") == lab.lines("run/eval.jsonl")
    );
    for key in ["episodes", "declined", "answer_reward/mean", "eval/score"] {
        assert_eq!(column(&lab.lines("ranks/metrics.jsonl"), key), column(&lab.metrics(), key));
    }
}

#[test]
fn what_goes_wrong_on_one_rank_ends_them_all_with_its_cause() {
    let lab = Lab::new(&[task(0), with(task(1), "fail", "panic".into())]);
    let cases: [(&[&[&str]], &str); 2] = [
        (&[&[], &["run.seed=1"]], "rank 1 differs from rank 0 in scenario.run.seed"),
        (&[&[], &[]], "the scripted panic"),
    ];
    for (settings, cause) in cases {
        run_on_ranks(&lab, settings).into_iter().for_each(|ended| assert_mentions(&ended.unwrap_err(), &[cause]));
    }
}
