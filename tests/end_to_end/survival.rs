//! Signals, kills, damage and other accidents.

use std::{
    cell::RefCell,
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread::sleep,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rubrium::{
    Failure, Firing, Index, Kind, Outputs, Ports, Role, Rubric,
    checkpoint::Checkpoints,
    driver::{self, Event},
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    server::{Response, Server},
    support::{Lab, assert_mentions, column, tasks, with},
};

const SIMULATION: &str =
    "run simulate --set run={max_tasks=12,batch=4,epochs=3} --set eval={max_tasks=2,every=4} --resume";

/// Everything that a run leaves but its older checkpoints.
fn remains(lab: &Lab, run: &str) -> Vec<Vec<u8>> {
    let logs = ["metrics.jsonl", "episodes.jsonl", "eval.jsonl", "checkpoints/step-000009/policy/skills.json"];
    logs.map(|name| fs::read(lab.path(run).join(name)).unwrap()).into()
}

/// Starts a command, and returns once it has printed `line`.
pub fn start_until(lab: &Lab, arguments: &str, line: &str) -> (Child, impl Iterator<Item = String> + use<>) {
    let mut child = lab.command(arguments).stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut progress = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
    assert!(progress.any(|printed| printed.contains(line)));
    (child, progress)
}

#[test]
fn kills_at_random_moments_lose_and_double_nothing() {
    survives_kills(SIMULATION);
}

#[test]
fn nested_episodes_and_shared_stores_survive_kills() {
    survives_kills("run multi-agent-evolve+simulated --set run={max_tasks=12,batch=4,epochs=3} --resume");
    survives_kills(&SIMULATION.replace("simulate", "simulate+shared-pool"));
}

#[test]
fn conversations_survive_kills() {
    survives_kills(&format!(
        "run {} --set run={{max_tasks=12,batch=4,epochs=3}} --resume",
        crate::agents::SIMULATED_SEARCH
    ));
}

fn survives_kills(run: &str) {
    let (lab, mut random) = (Lab::new(&[]), ChaCha8Rng::seed_from_u64(0));
    // So that many of the kills fall within a checkpoint.
    let run = format!("{run} --set run.checkpoint_every=1");
    let (mut whole, _progress) = start_until(&lab, &format!("{run} --out whole"), "loading");
    let started = Instant::now();
    assert!(whole.wait().unwrap().success());
    let length = started.elapsed();
    for out in ["a", "b"] {
        for _ in 0..5 {
            let (mut child, _progress) = start_until(&lab, &format!("{run} --out {out}"), "");
            sleep(length.mul_f64(random.random_range(0.0..0.3)));
            child.kill().unwrap();
            child.wait().unwrap();
        }
        lab.rubrium(&format!("{run} --out {out}"));
        assert!(remains(&lab, out) == remains(&lab, "whole"));
    }
}

#[test]
fn a_signal_leaves_a_checkpoint_and_a_second_process_is_refused_meanwhile() {
    let lab = Lab::new(&[]);
    let endless = format!("{SIMULATION} --out run --set run.steps=100000 --set eval.every=100000");
    for signal in ["-INT", "-TERM"] {
        let (mut child, progress) = start_until(&lab, &endless, "left");
        assert_mentions(&lab.rubrium_fails(&endless), &["another process is using"]);
        assert!(Command::new("sh").args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap().success());
        let said: String = progress.collect();
        assert_eq!(child.wait().unwrap().code(), Some(1));
        let saved = Checkpoints::of_run(&lab.path("run")).latest().unwrap().unwrap().step;
        assert_mentions(&said, &[&format!("Step {saved} is saved"), "--resume"]);
        assert_eq!(column(&lab.metrics(), "step"), json!(Vec::from_iter(0..=saved)));
    }
    let steps = format!("--set run.steps={} --set eval.every=100000", lab.metrics().len());
    ["run", "whole"].iter().for_each(|out| _ = lab.rubrium(&format!("{SIMULATION} {steps} --out {out}")));
    assert!(lab.episodes() == lab.lines("whole/episodes.jsonl"));
}

#[test]
fn a_full_disk_is_a_clear_error_and_the_run_resumes() {
    let (lab, run) = (Lab::new(&[]), format!("{SIMULATION} --set run.checkpoint_every=1"));
    lab.rubrium(&format!("{run} --out whole"));
    // No file may pass this many blocks of 512 bytes, which is a part of the log of episodes.
    let blocks = fs::metadata(lab.path("whole/episodes.jsonl")).unwrap().len() / 512 * 9 / 10;
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f $0; exec \"$@\"", &blocks.to_string(), env!("CARGO_BIN_EXE_rubrium")]);
    let output = limited.args(run.split(' ')).args(["--out", "run"]).current_dir(lab.path("")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["can't write run/", "File too large"]);
    lab.rubrium(&format!("{run} --out run"));
    assert!(remains(&lab, "run") == remains(&lab, "whole"));
}

#[test]
fn a_damaged_checkpoint_is_found_and_the_one_before_it_offered() {
    let (lab, run) = (Lab::new(&[]), format!("{SIMULATION} --set run.checkpoint_every=1 --out run"));
    lab.rubrium(&run);
    let whole = remains(&lab, "run");
    let last = lab.path("run/checkpoints/step-000009");
    type Damage = fn(String) -> String;
    let damages: [(&str, Damage); 3] = [
        ("policy/skills.json", |text| text.replacen('1', "2", 1)),
        ("state.json", |text| text.replacen("\"step\":9", "\"step\":8", 1)),
        ("state.json", |text| text[..text.len() / 2].into()),
    ];
    for (file, damage) in damages {
        fs::write(last.join(file), damage(fs::read_to_string(last.join(file)).unwrap())).unwrap();
        assert_mentions(&lab.rubrium_fails(&run), &["step-000009", file, "That of step 8 is whole"]);
        assert_mentions(&lab.rubrium_fails("export run --out model"), &[file]);
        fs::remove_dir_all(&last).unwrap();
        lab.rubrium(&run);
        assert!(remains(&lab, "run") == whole);
    }
}

#[test]
fn resuming_with_a_changed_task_says_where_it_is() {
    let lab = Lab::new(&tasks(4));
    lab.run(&[]);
    let mut changed = tasks(4);
    changed[2] = with(changed[2].clone(), "rubric", json!(["another 1000"]));
    lab.write_tasks("tasks.jsonl", &changed);
    assert_mentions(&format!("{:#}", lab.run_in("run", &[]).unwrap_err()), &["the tasks differ", "tasks.jsonl:3"]);
}

#[test]
fn a_judge_that_stays_down_ends_the_run_with_its_steps_saved() {
    static IS_DOWN: AtomicBool = AtomicBool::new(true);
    let server = Server::start(|call| match call.number >= 32 && IS_DOWN.load(SeqCst) {
        true => Response::error(503, "no capacity"),
        false => Response::verdict(call.scripted_verdict()),
    });
    let (lab, judge) = (Lab::new(&tasks(8)), server.behind("judge"));
    let error = format!("{:#}", lab.run_in("run", &[&judge, "run.batch=4"]).unwrap_err());
    assert_mentions(&error, &["503", "no capacity", "Step 1 is saved"]);
    IS_DOWN.store(false, SeqCst);
    lab.run(&[&judge, "run.batch=4"]);
    assert_eq!(column(&lab.metrics(), "episodes"), json!([4, 4]));
}

thread_local! {
    static STALLS: RefCell<Vec<String>> = RefCell::default();
}

/// Sends an empty rubric, once it has been reported as stalled.
#[derive(Deserialize)]
struct Stuck {}

#[async_trait(?Send)]
impl Role for Stuck {
    fn ports(&self) -> Ports {
        Ports::default().output("rubrics", Kind::Rubrics, Index::Single)
    }

    async fn fire(&self, _: &Firing) -> Result<Outputs, Failure> {
        while !STALLS.with_borrow(|stalls| stalls.iter().any(|stall| !stall.contains("`reasoner`"))) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(vec![Rubric::default().into()])
    }
}

#[test]
fn a_stall_says_which_node_waits_on_which_port() {
    let mut lab = Lab::new(&tasks(2));
    lab.registry = lab.registry.role::<Stuck>("stuck", "");
    let (scenario, data) = lab.load(&["nodes.history.type=stuck", "run.stall_after=0.05"]).unwrap();
    let observer = |event: Event| {
        if let Event::Stalled(waits) = event {
            STALLS.with_borrow_mut(|stalls| stalls.push(waits.into()));
        }
    };
    assert_eq!(driver::run(&scenario, &data, &lab.path("run"), false, &observer).unwrap().step, 1);
    let expected = ["`history` is at work, for 2 tasks", "`generator` waits on its port `history` (from `history`)"];
    assert_mentions(STALLS.take().last().unwrap(), &expected);
}
