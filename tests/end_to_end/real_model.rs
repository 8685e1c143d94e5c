//! The binary, training small random-weight models through libtorch.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use serde_json::{Value as Json, json};

use crate::{
    reference::{ask, fixture},
    support::{Lab, assert_mentions, column},
};

const STEP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/step.toml");

fn small_demo() -> String {
    let weights = fixture("qwen3");
    // Nearly every character is a token here, and a random model's answers differ in little but their digits.
    let fit = "--set nodes.generator={n=16,checks=['has_digit'],\
               sampling={max_tokens=80,max_prompt_tokens=2000,temperature=3}}";
    format!(
        "run demo --set models.policy.weights={weights} {fit} \
         --set run.max_tasks=6 --set run.steps=6 --set eval.max_tasks=3"
    )
}

fn weights(lab: &Lab, run: &str) -> Vec<u8> {
    fs::read(lab.path(run).join("model/model.safetensors")).unwrap()
}

#[test]
fn a_seed_fixes_the_weights_even_through_a_kill() {
    let (lab, demo) = (Lab::new(&[]), small_demo());
    let summary = lab.rubrium(&demo);
    assert_mentions(&summary, &["Held-out score:", "before", "after", "Criteria discovered", "runs/demo/model"]);
    assert!(
        lab.lines("runs/demo/metrics.jsonl")[1..].iter().all(|step| step["learner/grad_norm"].as_f64() > Some(0.0))
    );

    lab.rubrium(&format!("{demo} --set run.seed=1"));
    assert!(weights(&lab, "runs/demo") != weights(&lab, "runs/demo-2"));
    assert_mentions(&lab.rubrium_fails(&format!("{demo} --out runs/demo")), &["already holds a run"]);

    // Neither checkpoints nor evaluations may change the arithmetic.
    let again = format!("{demo} --set run.checkpoint_every=2 --set eval.every=1 --out killed --resume");
    let mut child = lab.command(&again).stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut progress = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
    assert!(progress.any(|line| line.starts_with("step 3/6")));
    child.kill().unwrap();
    child.wait().unwrap();
    lab.rubrium(&again);
    assert!(weights(&lab, "killed") == weights(&lab, "runs/demo"));
    assert_eq!(lab.lines("killed/episodes.jsonl"), lab.lines("runs/demo/episodes.jsonl"));
}

#[test]
fn transformers_gives_the_exported_models_answers() {
    let lab = Lab::new(&[]);
    lab.rubrium(&format!(
        "{} --set models.policy.dtype=float32 --set nodes.learner.learning_rate=0.01 --out run",
        small_demo()
    ));
    lab.rubrium("export run --checkpoint best --out best");
    assert!(fs::read(lab.path("best/model.safetensors")).unwrap() == weights(&lab, "run"));
    let answers = |episodes: &[Json]| column(episodes.iter().map(|episode| &episode["answers"][0]), "text");
    let episodes = lab.lines("run/eval.jsonl");
    let (before, after) = episodes.split_at(3);
    let greedy = |episode: &Json| {
        let max_tokens = &episode["answers"][0]["tokens"];
        ask::<Json>(
            "greedy",
            json!({ "model": lab.path("run/model"), "question": episode["question"], "max_tokens": max_tokens }),
        )
    };
    assert_eq!(answers(after), after.iter().map(greedy).collect::<Json>());
    assert_ne!(answers(after), answers(before));
}

#[test]
fn evorubric_runs_with_a_model_behind_every_role() {
    let lab =
        Lab::new(&[0, 1].map(|n| json!({ "prompt": format!("Say {n}."), "rubric": ["Is it short?", "Is it true?"] })));
    let models = [("policy", "qwen3"), ("initial", "qwen2"), ("judge", "llama")];
    let models = models.map(|(model, name)| format!("--set models.{model}.weights={}", fixture(name))).join(" ");
    let small = "--set run.epochs=2 --set nodes.reasoner.sampling.max_tokens=12 \
                 --set nodes.generator={constrain_to=2,sampling={temperature=5,top_p=1}}";
    for out in ["first", "second"] {
        lab.rubrium(&format!("run evorubric --data tasks.jsonl {models} {small} --out {out}"));
    }
    let metrics = &lab.lines("first/metrics.jsonl")[0];
    assert_eq!(
        (&metrics["grade_base/model_verdicts"], &metrics["generator/malformed_share"]),
        (&json!(32), &json!(0.0))
    );
    assert!(metrics["verifier/model_verdicts"].as_u64() >= Some(1));
    assert!(weights(&lab, "first") == weights(&lab, "second"));
}

#[test]
fn the_benchmark_does_the_reference_work() {
    let lab = Lab::new(&[0, 1].map(|n| json!({ "prompt": [{ "role": "user", "content": format!("Say {n}.") }] })));
    lab.rubrium(&format!(
        "run {STEP} --data tasks.jsonl --set models.policy.weights={} --set run.steps=1 --out run",
        fixture("llama")
    ));
    assert_eq!(lab.episodes().len(), 2);
    for episode in lab.episodes() {
        assert_eq!(column(episode["answers"].as_array().unwrap(), "tokens"), json!(vec![128; 8]));
        assert!(
            episode["advantages"]["learner"]["answers"].as_array().unwrap().iter().all(|advantage| advantage != 0.0)
        );
    }
}

#[test]
fn peak_memory_does_not_follow_tokens_times_vocabulary() {
    let lab = Lab::new(&[json!({ "prompt": "Go on." })]);
    let weights = fixture("qwen3-wide");
    let peak_megabytes = |tokens: usize| {
        let settings = format!(
            "--set models.policy.weights={weights} --set models.policy.sampling.max_tokens={tokens} --set run.steps=1"
        );
        let command = lab.command(&format!("run {STEP} --data tasks.jsonl {settings}"));
        let arguments: Vec<_> =
            [command.get_program()].into_iter().chain(command.get_args()).map(|text| text.to_str()).collect();
        ask::<f64>("peak_megabytes", json!({ "command": arguments, "folder": lab.path("") }))
    };
    // One copy of the extra logits would be 8 × 400 × 100,000 × 4 bytes: 1,280 MB.
    let (short, long) = (peak_megabytes(50), peak_megabytes(450));
    assert!(long - short < 320.0, "{short} MB, then {long} MB");
}
