//! The binary, training small random-weight models through libtorch.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Output, Stdio},
};

use serde_json::{Value as Json, json};

use crate::{
    reference::{ask, fixture},
    support::{Lab, assert_mentions, column, task},
};

const STEP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/step.toml");

fn small_demo() -> String {
    let weights = fixture("qwen3");
    // Nearly every character is a token here, and a random model's answers differ in little but their digits.
    let fit = "--set nodes.generator={n=16,checks=['has_digit'],\
               sampling={max_tokens=80,max_prompt_tokens=2000,temperature=3}}";
    format!(
        "run demo --set models.policy.weights={weights} --set models.initial.weights={weights} {fit} \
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

/// Trains on rewards that differ whatever the answers are, and fast enough that one step changes those.
fn fast_learner() -> Lab {
    let lab = Lab::new(&(0..8).map(|n| json!({ "prompt": format!("Say {n}.") })).collect::<Vec<_>>());
    let scenario = format!(
        "run = {{ data = 'tasks.jsonl', batch = 2, steps = 4 }}
        models.policy = {{ type = 'torch', weights = '{}', device = 'cpu', dtype = 'float32', sampling.max_tokens = 12 }}
        nodes.reasoner = {{ type = 'reasoner', model = 'policy', n = 4 }}
        nodes.reward = {{ type = 'reward', formula = 'samples.index', inputs.samples = 'reasoner' }}
        nodes.learner = {{ type = 'learner', learning_rate = 0.01, inputs.answers = 'reward' }}",
        fixture("qwen3")
    );
    lab.write("scenario.toml", &scenario);
    lab
}

#[test]
fn export_gives_the_best_checkpoint_where_it_is_not_the_last() {
    let lab = fast_learner();
    lab.write_tasks("held-out.jsonl", &[json!({ "id": "held-out", "prompt": "Why?" })]);
    // The held-out score peaks at step 2 of 4.
    let run = "run scenario.toml --set eval={data='held-out.jsonl',every=1,score='reward'} \
               --set nodes.reward.formula=samples.index-(step-2)*(step-2)";
    lab.rubrium(&format!("{run} --out run"));
    lab.rubrium(&format!("{run} --set run.steps=2 --out stopped"));
    assert!(weights(&lab, "stopped") != weights(&lab, "run"));
    for (checkpoint, step, same_as) in [("best", 2, "stopped"), ("2", 2, "stopped"), ("last", 4, "run")] {
        let printed = lab.rubrium(&format!("export run --checkpoint {checkpoint} --out {checkpoint}/model"));
        assert!(weights(&lab, checkpoint) == weights(&lab, same_as), "{checkpoint}");
        assert_mentions(&printed, &[&format!("step {step} ")]);
    }
}

#[test]
fn under_lag_older_weights_sample_and_the_importance_ratio_is_measured() {
    let lab = fast_learner();
    let run = |out: &str, settings: &str| lab.rubrium(&format!("run scenario.toml {settings} --out {out}"));
    let answers = |out: &str, step: u64, key: &str| {
        let episodes = lab.lines(&format!("{out}/episodes.jsonl"));
        let of_step = episodes.iter().filter(|episode| episode["step"] == step);
        column(of_step.flat_map(|episode| episode["answers"].as_array().unwrap()), key)
    };
    let is_positive = |out: &str, key: &str| -> Vec<bool> {
        lab.lines(&format!("{out}/metrics.jsonl")).iter().map(|step| step[key].as_f64() > Some(0.0)).collect()
    };
    run("untrained", "--set nodes.learner.learning_rate=1e-30");
    // On-policy, GSPO takes its ratio as 1 without measuring it. DAPO always measures each token's.
    for loss in ["gspo", "dapo"] {
        let [fresh, stale] = &[0, 1].map(|lag| format!("{loss}-{lag}"));
        run(fresh, &format!("--set nodes.learner.loss={loss}"));
        run(stale, &format!("--set nodes.learner.loss={loss} --set run.lag=1"));

        // Step 2 is sampled before step 1's update, and step 3 after it.
        assert_ne!(answers(fresh, 2, "text"), answers("untrained", 2, "text"), "{loss}");
        assert_eq!(answers(stale, 2, "text"), answers("untrained", 2, "text"), "{loss}");
        assert_ne!(answers(stale, 3, "text"), answers("untrained", 3, "text"), "{loss}");
        for (step, version) in [(1, 0), (2, 0), (3, 1), (4, 2)] {
            assert_eq!(answers(stale, step, "policy_version"), json!(vec![version; 8]), "{loss}");
        }

        // Only a ratio between different weights leaves the clip range.
        assert_eq!(is_positive(fresh, "learner/clip_share"), [false; 4], "{loss}");
        assert_eq!(is_positive(stale, "learner/clip_share"), [false, true, true, true], "{loss}");
        // Activations that were cached while sampling are the older weights'.
        assert_eq!(is_positive(stale, "learner/reused_tokens")[1..], [false; 3], "{loss}");
        let metrics = lab.lines(&format!("{stale}/metrics.jsonl"));
        assert_eq!(column(&metrics, "staleness"), json!([0, 1, 1, 1]), "{loss}");
        assert!(metrics[1..].iter().all(|step| step.get("learner/sampler_gap").is_none()), "{loss}");
    }
}

#[test]
fn evorubric_runs_with_a_model_behind_every_role() {
    let lab =
        Lab::new(&[0, 1].map(|n| json!({ "prompt": format!("Say {n}."), "rubric": ["Is it short?", "Is it true?"] })));
    let models = [("policy", "qwen3"), ("initial", "qwen2"), ("judge", "llama")];
    let models = models.map(|(model, name)| format!("--set models.{model}.weights={}", fixture(name))).join(" ");
    // A random judge gives every answer the same verdicts, so a term must set them apart for anything to be learned.
    let small = "--set run.epochs=2 --set nodes.reasoner.sampling.max_tokens=12 \
                 --set nodes.answer_reward.terms.length_penalty=samples.index/10 \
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
    assert!(metrics["learner/grad_norm"].as_f64() > Some(0.0));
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
fn the_gpu_benchmark_runs_through_on_a_cpu() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut script = Command::new(root.join(".venv/bin/python"));
    let output = script.arg(root.join("benches/gpu.py")).arg("--small").env("RUBRIUM", env!("CARGO_BIN_EXE_rubrium"));
    let Output { status, stdout, stderr } = output.output().unwrap();
    let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success(), "{printed}");
    assert_mentions(&printed, &["gradients: the gradient is off by", "a ratio of", "longest-8B-LoRA: a step takes"]);
}

/// Of a run of the reference step's scenario.
fn peak_megabytes(lab: &Lab, settings: &str) -> f64 {
    let command = lab.command(&format!("run {STEP} --data tasks.jsonl {settings}"));
    let arguments: Vec<_> =
        [command.get_program()].into_iter().chain(command.get_args()).map(|text| text.to_str()).collect();
    ask("peak_megabytes", json!({ "command": arguments, "folder": lab.path("") }))
}

#[test]
fn peak_memory_does_not_follow_tokens_times_vocabulary() {
    let lab = Lab::new(&[json!({ "prompt": "Go on." })]);
    let settings = format!("--set models.policy.weights={} --set run.steps=1", fixture("qwen3-wide"));
    // One copy of the extra logits would be 8 × 400 × 100,000 × 4 bytes: 1,280 MB.
    let [short, long] = [50, 450]
        .map(|tokens| peak_megabytes(&lab, &format!("{settings} --set models.policy.sampling.max_tokens={tokens}")));
    assert!(long - short < 320.0, "{short} MB, then {long} MB");
}

#[test]
fn peak_memory_does_not_follow_how_many_shapes_a_run_has_had() {
    let lab = Lab::new(&(1..=200).map(|length| json!({ "prompt": "x".repeat(length) })).collect::<Vec<_>>());
    let settings = format!(
        "--set models.policy.weights={} --set models.policy.dtype=bfloat16 --set models.policy.sampling.max_tokens=2 \
         --set run.batch=1",
        fixture("qwen3")
    );
    let [short, long] = [30, 150].map(|steps| peak_megabytes(&lab, &format!("{settings} --set run.steps={steps}")));
    assert!(long - short < 100.0, "{short} MB, then {long} MB");
}

#[test]
fn adapters_train_resume_and_merge_from_the_command_line() {
    let lab = Lab::new(&[]);
    let demo = format!("{} --set models.policy.lora.rank=4 --set nodes.learner.learning_rate=0.01", small_demo());
    let adapters = |run: &str| fs::read(lab.path(run).join("model/adapter_model.safetensors")).unwrap();
    lab.rubrium(&format!("{demo} --set run.steps=3 --out whole"));
    lab.rubrium(&format!("{demo} --set run.steps=2 --out cut"));
    assert!(adapters("cut") != adapters("whole"));
    lab.rubrium(&format!("{demo} --set run.steps=3 --out cut --resume"));
    assert!(adapters("cut") == adapters("whole"));

    lab.rubrium("export whole --merge --out merged");
    let logits = |model| {
        let path: String = ask("logits", json!({ "model": lab.path(model), "tokens": [5, 90, 17, 300] }));
        let bytes = fs::read(path).unwrap();
        bytes[bytes.len() - 400..].as_chunks().0.iter().map(|value| f32::from_le_bytes(*value)).collect::<Vec<_>>()
    };
    assert!(
        logits("merged").iter().zip(logits("whole/model")).all(|(merged, adapted)| (merged - adapted).abs() < 1e-4)
    );
    assert!(!lab.path("merged/adapter_config.json").exists());
}

/// A folder with the config of Qwen3-8B, and no weights.
fn lay_out_a_large_model(lab: &Lab) {
    let config = json!({
        "model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288,
        "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 40_960,
    });
    lab.write("large/config.json", &config.to_string());
}

#[test]
fn models_that_cannot_fit_are_refused_before_any_is_loaded() {
    let lab = Lab::new(&[task(1)]);
    lay_out_a_large_model(&lab);
    let large = "{weights='./large',device='cpu',dtype='bfloat16',kernels='libtorch',memory_gb=80}";
    let run = format!(
        "run evorubric --data tasks.jsonl --set models.policy={large} --set models.initial={large} \
         --set nodes.grade_base.model=initial --set nodes.grade_new.model=initial --set nodes.grade_history.model=initial"
    );
    let refusal = lab.rubrium_fails(&run);
    assert_mentions(
        &refusal,
        &["of the 80.0 GB that is free", "`policy`: 16.4 GB of weights, 131.0 GB for", "lora = "],
    );
    assert!(!refusal.contains("loading"), "{refusal}");
    // With adapters it fits at the paper's lengths, and fails only for want of files.
    let adapted = format!("{run} --set models.policy.lora.rank=16");
    assert_mentions(&lab.rubrium_fails(&adapted), &["the model has no tokenizer.json"]);
    assert_mentions(
        &lab.rubrium_fails(&format!("{adapted} --set models.policy.memory_gb=30")),
        &["`initial`: 0.0 GB of"],
    );
}

#[test]
fn in_bf16_gspo_clips_nothing_while_the_weights_stand_still() {
    let rubric = json!([{ "check": "has_digit", "weight": 1 }, { "check": "no_commas", "weight": 2 }]);
    let lab =
        Lab::new(&["Why?", "Count.", "Say more.", "And?"].map(|prompt| json!({ "prompt": prompt, "rubric": rubric })));
    let scenario = format!(
        "extends = 'grpo'\nremove = ['models.judge', 'nodes.grader.model']\n\
         run = {{ data = 'tasks.jsonl', batch = 4, steps = 2, epochs = 2 }}\n\
         models.policy = {{ weights = '{}', device = 'cpu', dtype = 'bfloat16', kernels = 'libtorch' }}\n\
         nodes.reasoner = {{ n = 8, sampling.max_tokens = 30 }}\n\
         nodes.learner = {{ loss = 'gspo', learning_rate = 1e-30 }}",
        fixture("qwen3")
    );
    lab.write("scenario.toml", &scenario);
    for (out, setting) in [("minibatches", "nodes.learner.minibatch=1"), ("stale", "run.lag=1")] {
        lab.rubrium(&format!("run scenario.toml --out {out} --set {setting}"));
        assert_eq!(
            column(&lab.lines(&format!("{out}/metrics.jsonl")), "learner/clip_share"),
            json!([0.0, 0.0]),
            "{out}"
        );
    }
}
