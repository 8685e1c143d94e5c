//! The `tinker` model type, against a made-up server. `skyrl` has a real one.

mod failures;
mod fake;
#[cfg(feature = "torch")]
mod skyrl;
mod unigram;
#[allow(dead_code, reason = "a server has no use for the client's constructors")]
#[path = "../../policies/src/tinker/wire.rs"]
mod wire;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::Path,
    sync::{Barrier, Mutex},
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value as Json, json};

use self::{
    fake::{Fake, Habits},
    unigram::{END, Unigram, id},
};
use crate::{
    evaluation::grade,
    support::{Lab, assert_mentions},
};

/// It has a byte-level tokenizer.
const WEIGHTS: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0/phases/train/checkpoints/step-000001/policy/model");

const SCENARIO: &str = r#"
extends = "grpo"
remove = ["nodes.grader.model"]
run = { data = "tasks.jsonl", batch = 4, steps = 4 }
models.policy.sampling = { max_tokens = 16, top_k = 33 }
nodes.learner = { learning_rate = 0.2, adam_epsilon = 1e-3 }
"#;

fn lab(tasks: usize) -> Lab {
    let rubric = [json!({ "text": "It has no digits.", "check": "no_digits", "weight": 1 })];
    let task =
        |n: usize| json!({ "id": n.to_string(), "prompt": "Say something. ".repeat(1 + n % 5), "rubric": rubric });
    let lab = Lab::new(&Vec::from_iter((0..tasks).map(task)));
    lab.write("scenario.toml", SCENARIO);
    lab
}

type Adapters = BTreeMap<String, Vec<f32>>;

fn named_adapters(folder: &Path) -> Adapters {
    let bytes = fs::read(folder.join("adapter_model.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.into_iter().map(|(name, tensor)| (name, wire::unpack(tensor.data(), f32::from_le_bytes))).collect()
}

fn adapters(folder: &Path) -> Vec<f32> {
    named_adapters(folder).into_values().flatten().collect()
}

fn distance(some: &[f32], others: &[f32]) -> f32 {
    assert_eq!(some.len(), others.len());
    some.iter().zip(others).map(|(one, other)| (one - other).powi(2)).sum::<f32>().sqrt()
}

fn figures(lab: &Lab, name: &str) -> Vec<f64> {
    lab.metrics().iter().map(|line| line[name].as_f64().unwrap_or_else(|| panic!("no {name} in {line}"))).collect()
}

const JAX: fn(f64, f64) -> f64 = |sequences, tokens| sequences * tokens;

#[test]
fn servers_with_different_habits_give_the_same_weights() {
    let kl = "nodes.learner={kl={model='initial',weight=0.1},minibatch=2,max_grad_norm=0.05}";
    for learner in [kl, "nodes.learner={loss='gspo',minibatch=2}"] {
        let train = |habits| {
            let (lab, server) = (lab(8), Fake::start(habits));
            lab.run(&[&server.serves("policy"), &server.serves("initial"), learner]);
            assert!(figures(&lab, "learner/sampler_gap_max").iter().all(|&gap| gap < 1e-5));
            assert!(figures(&lab, "learner/clip_share").iter().any(|&share| share > 0.0));
            adapters(&lab.path("run/model"))
        };
        let plain = train(Habits::default());
        assert!(distance(&plain, &[0.0; 257]) > 1.0);
        let habits = [
            Habits { divisor: Some(JAX), ..Habits::default() },
            Habits { renormalises: true, ..Habits::default() },
            Habits { is_hosted: true, ..Habits::default() },
        ];
        habits.into_iter().for_each(|habits| assert!(distance(&train(habits), &plain) < 1e-4, "{learner}"));
    }
}

#[test]
fn the_reward_rises_with_and_without_lag_and_the_server_is_left_tidy() {
    for lag in [0, 1] {
        let (lab, server) = (lab(64), Fake::start(Habits::default()));
        let more = format!("run={{batch=16,steps=12,lag={lag},checkpoint_every=3}}");
        lab.rubrium(&format!("run scenario.toml --out run --set {} --set {more}", server.serves("policy")));
        let rewards = figures(&lab, "reward/mean");
        assert!(rewards[11] > rewards[0] + 0.2, "{rewards:?}");
        assert!(lag == 0 || figures(&lab, "staleness").contains(&1.0));

        let config: Json =
            serde_json::from_slice(&fs::read(lab.path("run/model/adapter_config.json")).unwrap()).unwrap();
        assert_eq!([&config["target_modules"][0], &config["base_model_name_or_path"]], ["lm_head", WEIGHTS]);
        assert!(lab.path("run/model/tokenizer.json").exists());
        let state = server.state();
        assert!(state.models.is_empty());
        // Three states to resume from, and the last sampler's weights.
        assert_eq!(state.checkpoints.len(), 4, "{:?}", state.checkpoints.keys());
    }
}

#[test]
fn a_server_that_would_train_wrongly_is_refused_by_name() {
    let usual = Habits::default();
    let cases = [
        (Habits { divisor: Some(|sequences, _| sequences), ..usual }, "normalises the loss in an unknown way"),
        (Habits { ignores: Some(("grad_clip_norm", 0.0)), ..usual }, "ignores `max_grad_norm`"),
        (Habits { ignores: Some(("eps", 1e-8)), ..usual }, "ignores `adam_epsilon`"),
        (Habits { ignores: Some(("beta", 0.9)), ..usual }, "ignores `betas`"),
        (Habits { ignores: Some(("learning_rate", 0.0)), ..usual }, "updates don't change the model"),
        (Habits { trainer_temperature: Some(0.7), ..usual }, "temperature (`trainer.algorithm.temperature`) must be 1"),
        (Habits { merges_adapters: true, ..usual }, "`merge_lora`"),
    ];
    for (habits, expected) in cases {
        let (lab, server) = (lab(4), Fake::start(habits));
        let (policy, initial) = (server.serves("policy"), server.serves("initial"));
        let error = lab.run_in("run", &[&policy, &initial, "nodes.learner.kl={model='initial',weight=0.1}"]);
        assert_mentions(&format!("{:#}", error.unwrap_err()), &[expected]);
        assert!(server.state().models.is_empty());
        if expected == "`merge_lora`" || expected.contains("max_grad_norm") {
            assert_eq!(lab.run(&[&policy, "nodes.learner.max_grad_norm=0"]).step, 4);
        }
    }
    let other = format!("models.policy.weights={}", env!("CARGO_MANIFEST_DIR"));
    let error = lab(4).run_in("run", &[&Fake::start(usual).serves("policy"), &other]).unwrap_err();
    assert_mentions(&format!("{error:#}"), &["but the server has", WEIGHTS]);
}

#[test]
fn validate_names_what_no_server_can_do() {
    let (lab, table) = (lab(4), "{type='tinker',url='http://localhost:1',weights='a/b'}");
    let (policy, initial) = (format!("models.policy={table}"), format!("models.initial={table}"));
    let errors = |more: &[&str]| lab.errors(&[&[&*policy], more].concat());
    let (hot, grammar) = ("nodes.reasoner.sampling.temperature=0.7", "nodes.reasoner.grammar='start: \"a\"'");
    assert_mentions(
        &errors(&[hot, grammar, "models.policy.sampling.ignore_eos=true"]),
        &["3 errors", "nodes.reasoner: the model `policy`", "drawn at 0.7", "can't follow a grammar", "ignore_eos"],
    );
    assert_mentions(&errors(&["models.policy.lora={rank=8,alpha=16}"]), &["`lora.alpha` is the server's to set"]);
    assert!(!errors(&["models.policy.url=http://me:hunter2@localhost"]).contains("hunter2"));
    assert_mentions(&lab.errors(&["models.policy={type='tinker',weights='a/b'}"]), &["url"]);
    let reference = lab.errors(&[&initial, hot, "nodes.learner.kl={model='initial',weight=0.1}"]);
    assert_mentions(&reference, &["the model `initial` has log-probabilities only at a temperature of 1"]);
    // Held-out samples and DPO's pairs may be drawn at any temperature.
    lab.load(&[&policy, "eval={split=0.5,sampling.temperature=0.7}"]).unwrap();
    let dpo = ["remove=['nodes.learner']", "nodes.pairs={type='dpo',inputs.answers='reward'}"];
    lab.load(&[&policy, &initial, hot, dpo[0], dpo[1]]).unwrap();
}

#[test]
fn a_judge_weighs_each_level_or_writes_its_verdict() {
    let lab = Lab::new(&[json!({ "prompt": "Hi", "response": "Hello", "rubric": ["It greets."] })]);
    let judged = |replies, grader: &str| {
        let judge = Fake::start(Habits { replies, ..Habits::default() }).serves("judge");
        grade(&lab, &format!("--data tasks.jsonl --set {judge} --set nodes.grader={{{grader}}}")).0.remove(0)
    };
    let all = Unigram::default().log_probs(1.0);
    let chance = |text: &str| text.chars().map(|character| all[id(character) as usize]).sum::<f64>().exp();
    let p = |line: Json| line["p"][0].as_f64().unwrap();
    let yes = chance("Yes") / (chance("Yes") + chance("No"));
    assert!((p(judged(None, "")) - yes).abs() < 1e-3, "{yes}");
    // `a` begins `ab`, so each is followed by the end token, which cancels.
    let levels = [chance("a"), chance("ab"), chance("c")].map(|chance| chance * all[END as usize].exp());
    let expected = (levels[1] / 2.0 + levels[2]) / levels.iter().sum::<f64>();
    assert!((p(judged(None, "levels=['a','ab','c']")) - expected).abs() < 1e-3, "{expected}");

    let line = judged(Some(["Hm.", r#"{"reasoning": "It says hello.", "verdict": "Yes"}"#]), "reasoning=true");
    assert_eq!(line["score"], 1.0);
}

#[test]
fn a_sample_is_cut_at_its_stop_string() {
    let (lab, server) = (lab(1), Fake::start(Habits { replies: Some(["one. two. three"; 2]), ..Habits::default() }));
    lab.run(&[&server.serves("policy"), "models.policy.sampling.stop=['o. t']", "run.steps=1"]);
    let sample = &lab.episodes()[0]["answers"][0];
    assert_eq!((&sample["text"], &sample["tokens"]), (&json!("one. tw"), &json!(11)));
}

#[test]
fn a_phase_begins_from_the_weights_of_the_one_before_with_a_fresh_optimiser() {
    let (lab, server) = (lab(4), Fake::start(Habits::default()));
    lab.write_tasks("worked.jsonl", &[json!({ "prompt": "Say something.", "completion": "zzz" })]);
    let warm_up =
        "run = { data = 'worked.jsonl', epochs = 3 }\nnodes.teach = { type = 'supervised', learning_rate = 0.5 }";
    let rl = "extends = 'rl.toml'\nmodels.policy.weights = 'phase:warm-up/model'\nnodes.learner.learning_rate = 1e-6";
    lab.write("rl.toml", SCENARIO);
    lab.write("scenario.toml", &format!("[phases.warm-up]\n{warm_up}\n[phases.rl]\n{rl}"));
    lab.run_whole(&[&server.serves("policy")]).unwrap();
    let taught = adapters(&lab.path("run/warm-up/model"));
    assert!(taught[id('z') as usize] > 1.0 && distance(&adapters(&lab.path("run/rl/model")), &taught) < 1e-3);
    let steps = Vec::from_iter(server.state().checkpoints.values().map(|saved| saved.steps));
    assert!(steps.contains(&3) && steps.iter().max() == Some(&4), "{steps:?}");
}

#[test]
fn sampling_and_training_count_toward_the_cost() {
    let (lab, server) = (lab(4), Fake::start(Habits::default()));
    let (policy, price) = (server.serves("policy"), "models.policy.price={input=1e3,output=2e3,train=3e3}");
    assert_mentions(&lab.errors(&[&policy, "run.max_cost=1"]), &["needs a `price`"]);
    let error = lab.run_in("run", &[&policy, price, "run.max_cost=4"]).unwrap_err().to_string();
    let first = |name| figures(&lab, name)[0];
    let tokens = ["reasoner/prompt_tokens", "reasoner/output_tokens", "learner/computed_tokens"].map(first);
    assert!((first("cost") - (tokens[0] + 2.0 * tokens[1] + 3.0 * tokens[2]) / 1e3).abs() < 1e-3);
    assert_mentions(&error, &[&format!("run.max_cost, having spent {:.4}. Step 1 is saved", first("cost"))]);
}

#[test]
fn five_hundred_and_twelve_calls_are_in_flight_at_once() {
    let all = Barrier::new(512);
    let server = Fake::behind(Habits::default(), move |request, answer| {
        // None is answered until all have come.
        if String::from_utf8_lossy(&request.body).contains(r#""max_tokens":16"#) {
            all.wait();
        }
        Some(answer())
    });
    let lab = lab(512);
    lab.run(&[&server.serves("policy"), "run={batch=512,window=512,steps=1}", "nodes.reasoner.n=2"]);
    assert_eq!(lab.episodes().len(), 512);
}

/// Prints what the client adds to steps in which each of the server's calls takes a second.
#[test]
#[ignore = "a benchmark"]
fn benchmark_of_the_tinker_client() {
    // Sending the weights to the sampler, sampling, the forward pass, the backward pass, and the optimiser.
    const CALLS: f64 = 5.0;
    for (batch, n, tokens) in [(64, 8, 256), (256, 2, 256), (64, 8, 2560), (512, 10, 256)] {
        let due = Mutex::new(HashMap::<Vec<u8>, Instant>::new());
        let server = Fake::behind(Habits { never_ends: true, ..Habits::default() }, move |request, answer| {
            // A result is ready a second after its call came. A poll's body is the answer to that call.
            let (ready, response) = (Instant::now() + Duration::from_secs(1), answer());
            let (mut due, is_first) =
                (due.lock().unwrap(), String::from_utf8_lossy(&request.body).contains(r#"k":33"#));
            let wait = due.get(&request.body).map(|due| due.saturating_duration_since(Instant::now()));
            if !request.path.ends_with("retrieve_future") && (is_first || !due.is_empty()) {
                due.insert(response.2.clone(), ready);
            }
            drop(due);
            sleep(wait.unwrap_or_default());
            Some(response)
        });
        let (lab, policy) = (lab(batch), server.serves("policy"));
        let settings = format!(
            "--set run={{batch={batch},window={batch},steps=4,checkpoint_every=4}} --set nodes.reasoner={{n={n},sampling.max_tokens={tokens}}} \
             --set nodes.reward.formula=samples.index --set nodes.learner.learning_rate=1e-6"
        );
        lab.rubrium(&format!("run scenario.toml --out run --set {policy} {settings}"));
        let seconds = figures(&lab, "step_seconds")[1..].iter().sum::<f64>() / 3.0;
        println!(
            "{batch} × {n} samples of {tokens} tokens: {seconds:.2} s a step, {:+.1}%",
            100.0 * (seconds / CALLS - 1.0)
        );
    }
}
