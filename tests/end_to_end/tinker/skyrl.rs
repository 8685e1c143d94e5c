//! A real SkyRL server, on its JAX backend, which `make test-servers` installs.

use std::{process::Command, rc::Rc, sync::Arc};

use rubrium::{
    ChatMessage, Draw, Episode, Group, Kl, Load, Loss, Metrics, Optimiser, Policy, PolicySpec, Request, Sampling, Task,
    Tokens, Update,
};
use rubrium_policies::{tinker::TinkerSpec, torch::TorchSpec};
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use tokio::task::LocalSet;

use super::{Adapters, adapters, distance, figures, named_adapters};
use crate::{
    reference::{ask, fixture},
    server::Serving,
    support::{Lab, assert_mentions},
    survival::start_until,
};

fn serve(model: &str, lab: &Lab) -> (Serving, String) {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/serve_skyrl.sh"));
    let (server, address) = Serving::start(command.arg(model).arg(lab.path("server")));
    (server, format!("http://{address}"))
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    LocalSet::new().block_on(&tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(), work)
}

async fn load<S: PolicySpec + DeserializeOwned>(options: Json, trainable: bool) -> Rc<dyn Policy> {
    S::deserialize(options).unwrap().load(Load { trainable, ..Load::default() }).await.unwrap()
}

fn request(slot: usize, question: &str) -> Request {
    let task = Task { id: slot.to_string(), messages: vec![ChatMessage::new("user", question)], ..Task::default() };
    Request::for_answer(Episode { held_out: false, ..Episode::outside_run(task.into(), slot, 0) }, "test")
}

/// Pairs of unequal lengths. The last sample is of three calls, the third of which doesn't extend the second.
async fn rollout(policy: &dyn Policy) -> Vec<Group> {
    let sampling = Sampling { max_tokens: 12.try_into().ok(), top_k: Some(40), ..Sampling::default() };
    let mut all = Vec::new();
    for (slot, question) in ["The sea?", "And now, in a sentence, the task."].into_iter().enumerate() {
        let samples = policy.sample(&request(slot, question), &Draw { n: 3, sampling, grammar: None }).await.unwrap();
        all.extend(samples.into_iter().zip([12, 7, 3]).map(|(sample, length)| {
            let mut tokens = Arc::unwrap_or_clone(sample.ids.unwrap());
            tokens.output.truncate(length);
            tokens.log_probs.truncate(length);
            Arc::new(tokens)
        }));
    }
    let prompt = [&all[0].prompt[..], &all[0].output, &[9, 10]].concat().into();
    let calls = [all[0].clone(), Tokens::given(prompt, vec![11, 12]).into(), all[4].clone()];
    let mut turns = Arc::new(Tokens::of_calls(&calls));
    let scored = policy.log_probs(&request(0, ""), &[turns.clone()]).await.unwrap().remove(0);
    Arc::make_mut(&mut turns).log_probs = scored;
    all[5] = turns;
    let advantages = [[1.5, -0.5], [0.7, -1.2], [0.0, -0.9]];
    all.chunks(2).zip(advantages).map(|(pair, advantages)| pair.iter().cloned().zip(advantages).collect()).collect()
}

/// A model on the server, and the `torch` type on a copy of its adapters.
struct Twins {
    policies: [Rc<dyn Policy>; 2],
    start: Adapters,
}

impl Twins {
    async fn of(served: Rc<dyn Policy>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        served.save(folder.path()).await.unwrap();
        let weights = folder.path().join("model");
        let local = load::<TorchSpec>(json!({ "weights": weights, "dtype": "float32", "device": "cpu" }), true).await;
        Self { policies: [served, local], start: named_adapters(&weights) }
    }

    async fn log_probs(&self, groups: &[Group]) -> Vec<Vec<Vec<f32>>> {
        let samples = Vec::from_iter(groups.iter().flatten().map(|(ids, _)| ids.clone()));
        let score = async |side: usize| self.policies[side].log_probs(&request(0, ""), &samples).await.unwrap();
        vec![score(0).await, score(1).await]
    }

    /// Returns each side's metrics, and its change in the adapters.
    async fn learn(&self, update: Update, references: Vec<Vec<Vec<f32>>>) -> Vec<(Metrics, Adapters)> {
        let mut both = Vec::new();
        for (policy, reference) in self.policies.iter().zip(references) {
            let kl = update.kl.clone().map(|kl| Kl { reference, ..kl });
            let (metrics, folder) = (policy.learn(Update { kl, ..update.clone() }).await, tempfile::tempdir().unwrap());
            policy.save(folder.path()).await.unwrap();
            let mut change = named_adapters(&folder.path().join("model"));
            for (name, values) in &mut change {
                values.iter_mut().zip(&self.start[name]).for_each(|(after, before)| *after -= before);
            }
            both.push((metrics.unwrap(), change));
        }
        both
    }
}

/// The server has one A for q, k and v, and one for gate and up. The gradient of each is the sum of theirs.
fn tied(own: &Adapters) -> Adapters {
    let sum = |(name, values): (&String, &Vec<f32>)| {
        let module = name.rsplit('.').nth(2).filter(|_| name.contains("lora_A")).unwrap_or_default();
        let groups = [&["q_proj", "k_proj", "v_proj"][..], &["gate_proj", "up_proj"]];
        let Some(group) = groups.into_iter().find(|group| group.contains(&module)) else {
            return (name.clone(), values.clone());
        };
        let at = |n: usize| group.iter().map(|other| own[&name.replace(module, other)][n]).sum();
        (name.clone(), (0..values.len()).map(at).collect())
    };
    own.iter().map(sum).collect()
}

#[track_caller]
fn assert_alike(case: &str, both: &[(Metrics, Adapters)]) {
    let [served, local] = [0, 1].map(|side| Vec::from_iter(both[side].1.values().flatten().copied()));
    let error = distance(&served, &local) / distance(&local, &vec![0.0; local.len()]);
    let figure = |name| [0, 1].map(|side| both[side].0.get(name).unwrap_or_default());
    let ([own, expected], clipped) = (figure("loss"), figure("clip_share"));
    println!("{case}: the changes differ by {error:.1e}; {clipped:.2?} clipped");
    assert!(error < 1e-3 && (own - expected).abs() < 1e-4 * expected.abs().max(1.0) && clipped[0] == clipped[1]);
}

#[test]
#[ignore = "needs SkyRL"]
fn real_servers_change_the_adapters_as_the_torch_type_does() {
    let (lab, model) = (Lab::new(&[]), fixture("qwen3"));
    let (_server, url) = serve(&model, &lab);
    let new = || load::<TinkerSpec>(json!({ "url": url, "weights": model, "lora": { "rank": 4 } }), true);
    // So large an epsilon lets the gradient's scale show.
    let (betas, clip) = ([0.8, 0.95], [0.9, 1.1]);
    let adam = Optimiser { learning_rate: 0.01, betas, epsilon: 0.1, weight_decay: 0.0, max_grad_norm: 0.0, clip };
    let sgd = Optimiser { learning_rate: 1e4, betas: [0.0; 2], epsilon: 1e6, ..adam };
    let rl = [Loss::Dapo, Loss::Grpo, Loss::DrGrpo { length: 12 }, Loss::Gspo];
    let cases = rl.into_iter().flat_map(|loss| [(loss, None), (loss, Some(true))]);
    let others = [(Loss::Dapo, Some(false)), (Loss::CrossEntropy, None), (Loss::Dpo, Some(true))];
    block_on(async {
        let trained = new().await;
        let decaying = Update::new(rollout(&*trained).await, Optimiser { weight_decay: 0.5, ..adam });
        let both = Twins::of(trained.clone()).await.learn(decaying.clone(), vec![Vec::new(); 2]).await;
        assert_alike("With weight decay", &both);
        let neighbour = new().await;
        assert_mentions(&trained.learn(decaying).await.unwrap_err().to_string(), &["`weight_decay` to all"]);
        drop(neighbour);
        for (loss, correction) in cases.chain(others) {
            // New adapters are on-policy, and their A has no gradient. Each pair has the other as its reference.
            let (new, old) = (Twins::of(new().await).await, Twins::of(trained.clone()).await);
            let groups = rollout(&*new.policies[0]).await;
            rollout(&*new.policies[1]).await;
            let [of_new, of_old] = [new.log_probs(&groups).await, old.log_probs(&groups).await];
            let kl = correction.map(|bias_correction| Kl { weight: 0.3, bias_correction, reference: Vec::new() });
            let update = Update { loss, kl, ..Update::new(groups, adam) };
            let stale = Update { optimiser: sgd, is_stale: true, ..update.clone() };
            let (on_policy, mut off_policy) = (new.learn(update, of_old).await, old.learn(stale, of_new).await);
            off_policy[1].1 = tied(&off_policy[1].1);
            assert_alike(&format!("{loss:?}, KL {correction:?}, new"), &on_policy);
            assert_alike(&format!("{loss:?}, KL {correction:?}, trained"), &off_policy);
        }
    });
}

#[test]
#[ignore = "needs SkyRL"]
fn real_servers_resume_with_their_optimisers_state() {
    let (lab, model) = (Lab::new(&[]), fixture("qwen3"));
    let (_server, url) = serve(&model, &lab);
    let spec: TinkerSpec =
        serde_json::from_value(json!({ "url": url, "weights": model, "lora": { "rank": 4 } })).unwrap();
    let (betas, clip) = ([0.9, 0.999], [0.8, 1.2]);
    let adam = Optimiser { learning_rate: 1e-3, betas, epsilon: 1e-8, weight_decay: 0.0, max_grad_norm: 0.0, clip };
    block_on(async {
        let (checkpoint, trainable) = (lab.path("checkpoint"), Load { trainable: true, ..Load::default() });
        let unbroken = spec.load(trainable).await.unwrap();
        let update = Update::new(rollout(&*unbroken).await, adam);
        unbroken.learn(update.clone()).await.unwrap();
        unbroken.save(&checkpoint).await.unwrap();
        let resumed = spec.load(Load { checkpoint: Some(&checkpoint), ..trainable }).await.unwrap();
        for (name, policy) in [("unbroken", unbroken), ("resumed", resumed)] {
            policy.learn(update.clone()).await.unwrap();
            policy.save(&lab.path(name)).await.unwrap();
        }
    });
    let [before, unbroken, resumed] =
        ["checkpoint", "unbroken", "resumed"].map(|name| adapters(&lab.path(name).join("model")));
    assert!(distance(&resumed, &unbroken) < 1e-4 * distance(&before, &unbroken));
}

const TEACH: &str = r#"
run = { data = "worked.jsonl", batch = 16, steps = 150 }
nodes.learner = { type = "supervised", learning_rate = 5e-3 }
"#;

/// At this rate so small a model is at its best after about 14 steps, and then falls apart, as it does locally.
const EVORUBRIC: &str = r#"
extends = "evorubric"
remove = ["nodes.verifier.model"]
run = { data = "tasks.jsonl", batch = 4, steps = 14, checkpoint_every = 2 }
models.policy.sampling = { temperature = 1, top_p = 1, max_tokens = 20 }
nodes.generator = { prompt = "Propose.", checks = ["max_words", "no_commas", "has_digit"] }
nodes.learner = { learning_rate = 7e-4, max_grad_norm = 0 }
"#;

const DIALOGUE: &str = r#"
extends = "grpo"
remove = ["nodes.grader.model"]
run = { data = "tasks.jsonl", batch = 4, steps = 14, checkpoint_every = 2 }
models.policy.sampling = { max_tokens = 20 }
nodes.reasoner = { turns = 3, speakers.user = { model = "initial", prompt = "Ask.", sampling.max_tokens = 20 } }
nodes.learner = { learning_rate = 7e-4, max_grad_norm = 0, kl = { model = "initial", weight = 0.01 } }
"#;

/// A tiny model that gives a few answers, of which a third have a digit, and proposes a few checks.
fn teach(lab: &Lab) -> String {
    let answers = ["The sea", "It is 7", "Words, words", "No", "The 2 tasks", "A sentence, about it"];
    let proposals = ["+2: max_words(2)", "+1: no_commas", "+3: has_digit"];
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let row = |question: &str, completion| json!({ "prompt": [turn("user", question)], "completion": completion });
    let mut rows = Vec::from_iter(proposals.iter().chain(&proposals).map(|proposal| row("Propose.", proposal)));
    rows.push(row("Ask.", &"More?"));
    for (n, answer) in answers.iter().enumerate() {
        rows.extend(["One?", "Two?"].map(|question| row(question, answer)));
        let later = [turn("user", "One?"), turn("assistant", answers[(n + 1) % 6]), turn("user", "More?")];
        rows.push(json!({ "prompt": later, "completion": answer }));
    }
    lab.write_tasks("worked.jsonl", &rows);
    lab.write("teach.toml", &format!("models.policy = {{ type = 'torch', weights = '{}' }}{TEACH}", fixture("qwen3")));
    lab.rubrium("run teach.toml --out taught");
    lab.path("taught/model").to_str().unwrap().into()
}

#[test]
#[ignore = "needs SkyRL"]
fn real_servers_train_a_scheme_through_kills_and_export_what_peft_reads() {
    let digit = json!({ "text": "It has a digit.", "check": "has_digit", "weight": 4 });
    let task = |id: usize, rubric: &[Json]| json!({ "id": id, "prompt": (["One?", "Two?"][id % 2]), "rubric": rubric });
    let judged = [digit.clone(), json!({ "text": "It is kind.", "weight": 1 })];
    let home = Lab::new(&[]);
    let (model, mut rises) = (teach(&home), Vec::new());
    let (mut _server, mut url) = serve(&model, &home);
    for (scenario, rubric, reward) in [(EVORUBRIC, &judged[..], "base_score/mean"), (DIALOGUE, &[digit], "score/mean")]
    {
        let lab = Lab::new(&[0, 1, 2, 3].map(|id| task(id, rubric)));
        lab.write("scenario.toml", scenario);
        let run = |url: &str| {
            let table = |name| format!("--set models.{name}={{type='tinker',url='{url}',weights='{model}',retries=1}}");
            let models = ["policy", "initial", "judge"].map(table).join(" ");
            format!("run scenario.toml --out run --resume {models} --set models.policy.lora.rank=4")
        };
        let (mut client, _progress) = start_until(&lab, &run(&url), " 3/");
        client.kill().unwrap();
        client.wait().unwrap();
        let (mut client, progress) = start_until(&lab, &run(&url), " 7/");
        drop(_server);
        assert_mentions(&progress.collect::<String>(), &["can't reach", "Step 6 is saved"]);
        assert!(!client.wait().unwrap().success());
        (_server, url) = serve(&model, &home);
        lab.rubrium(&run(&url));

        let rewards = figures(&lab, reward);
        let [early, late] = [&rewards[..3], &rewards[rewards.len() - 3..]].map(|some| some.iter().sum::<f64>() / 3.0);
        println!("{reward} goes from {early:.2} to {late:.2}: {rewards:.2?}");
        rises.push(late - early);
        assert!(figures(&lab, "learner/sampler_gap_max").iter().all(|&gap| gap < 1e-3));
        if scenario == EVORUBRIC {
            assert!(figures(&lab, "memory/added").iter().sum::<f64>() > 0.0);
        }

        lab.rubrium("export run --out exported");
        let sample = Arc::new(Tokens::given([1, 40, 41, 2].into(), vec![50, 300, 17, 90, 2]));
        let [served, base] = [lab.path("exported"), model.clone().into()].map(|weights| {
            block_on(async {
                let policy = load::<TinkerSpec>(json!({ "url": url, "weights": weights }), false).await;
                policy.log_probs(&request(0, ""), std::slice::from_ref(&sample)).await.unwrap().remove(0)
            })
        });
        let samples = [json!({ "prompt": sample.prompt, "output": sample.output, "temperature": 1, "allowed": [] })];
        let by_peft: Vec<Vec<f32>> = ask("log_probs", json!({ "model": lab.path("exported"), "samples": samples }));
        let [error, learnt] = [&by_peft[0], &base].map(|other| distance(&served, other));
        println!(
            "peft's log-probabilities differ from the server's by {error:.1e}, and the base model's by {learnt:.1e}"
        );
        assert!(error < 1e-3 && learnt > 0.1);
    }
    assert!(rises.iter().all(|&rise| rise > 0.2), "{rises:?}");
}
