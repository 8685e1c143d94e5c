//! The torch policy against transformers.

mod adapters;
mod conversations;
mod distributed;
mod judging;
mod loading;
mod losses;
mod operators;
mod prompts;
mod real_models;
#[path = "../../../../tests/reference/client.rs"]
mod reference;
mod sampling;
mod training;

use std::{path::Path, sync::Arc};

use futures::future::join_all;
use rubrium_actors::{
    ChatMessage, Draw, Episode, Group, Load, Loss, Metrics, Optimiser, Policy, Purpose, Request, Sample, Sampling,
    Task, Tokens, Update,
};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tch::{Device, Kind, Tensor};
use tokio::{runtime::Runtime, task::LocalSet};

use self::reference::{ask, fixture};
use super::{
    TorchSpec,
    distributed::ProcessGroup,
    engine::Engine,
    model::{PrefixTree, WeightFiles},
    policy::TorchPolicy,
    train::ForwardPass,
};
use crate::text::Opening;

const ARCHITECTURES: [&str; 18] = [
    "llama",
    "llama-old",
    "qwen2",
    "qwen2-old",
    "qwen3",
    "qwen2-sliding",
    "smollm3",
    "olmo2",
    "olmo3",
    "granite",
    "granitemoe",
    "mistral",
    "phi3",
    "phi4-mini",
    "gemma3",
    "gemma3-old",
    "qwen3-moe",
    "qwen3-moe-mixed",
];
/// A CPU's own, and those of a GPU, which run on one wherever there is one.
const KERNELS: [&str; 2] = ["auto", "libtorch"];
const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const GRAMMAR: &str = r#"start: "The answer is " /[a-z ]{3,12}/ ("." | "!")"#;
const OPTIMISER: Optimiser = Optimiser {
    learning_rate: 1e-3,
    betas: [0.9, 0.999],
    epsilon: 1e-8,
    weight_decay: 0.0,
    max_grad_norm: 1.0,
    clip: [0.8, 1.28],
};

/// A loaded policy that tests can call without `async`.
struct Subject {
    weights: String,
    policy: TorchPolicy,
    tasks: LocalSet,
    runtime: Runtime,
}

impl Subject {
    fn new(name: &str) -> Self {
        Self::load(&fixture(name), json!({}), None).unwrap()
    }

    fn each() -> impl Iterator<Item = (String, Self)> {
        let load = |name, kernels| Self::load(&fixture(name), json!({ "kernels": kernels }), None).unwrap();
        let both =
            move |name| KERNELS.into_iter().map(move |kernels| (format!("{name}, {kernels}"), load(name, kernels)));
        ARCHITECTURES.into_iter().flat_map(both)
    }

    fn load(weights: &str, options: Json, checkpoint: Option<&Path>) -> anyhow::Result<Self> {
        Self::among(ProcessGroup::current(), weights, options, checkpoint)
    }

    fn among(
        ranks: Arc<ProcessGroup>,
        weights: &str,
        options: Json,
        checkpoint: Option<&Path>,
    ) -> anyhow::Result<Self> {
        Self::loaded_as(Load { trainable: true, checkpoint, ..Load::default() }, ranks, weights, options)
    }

    fn loaded_as(load: Load, ranks: Arc<ProcessGroup>, weights: &str, options: Json) -> anyhow::Result<Self> {
        let device = if options["kernels"] == "libtorch" { "auto" } else { "cpu" };
        let mut spec = json!({ "weights": weights, "device": device, "dtype": "float32" });
        spec.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
        let (tasks, runtime) = (LocalSet::new(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        let spec = TorchSpec::deserialize(spec)?;
        let policy = tasks.block_on(&runtime, spec.load_among(load, ranks))?;
        Ok(Self { weights: weights.into(), policy, tasks, runtime })
    }

    fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        self.tasks.block_on(&self.runtime, work)
    }

    fn with<T: Send + 'static>(&self, work: impl FnOnce(&mut Engine) -> T + Send + 'static) -> T {
        self.wait(self.policy.worker.with(self.policy.engine, |engine| Ok(work(engine)))).unwrap()
    }

    /// Submits all the questions at once.
    fn sample(&self, asked: &[(&str, Draw)]) -> Vec<Vec<Sample>> {
        let sample = async |(slot, (question, draw)): (usize, &(&str, Draw))| {
            self.policy.sample(&request(slot, question), draw).await.unwrap()
        };
        self.wait(join_all(asked.iter().enumerate().map(sample)))
    }

    /// Two groups of unequal lengths at different temperatures, one of them under a grammar.
    fn rollout(&self) -> Vec<Group> {
        let free = draw(5, json!({ "temperature": 0.7, "top_k": 40, "top_p": 0.9, "max_tokens": 40 }));
        let bound = Draw { grammar: Some(GRAMMAR.into()), ..draw(3, json!({ "temperature": 1.3 })) };
        let groups =
            self.sample(&[("Tell me about the sea.", free), ("And now, in a sentence, about the task.", bound)]);
        let shorten = |(n, sample): (usize, Sample)| {
            let mut ids = Tokens::clone(&sample.ids.unwrap());
            ids.output.truncate(40 - 7 * n);
            ids.log_probs.truncate(40 - 7 * n);
            (Arc::new(ids), [1.5, -0.5, 0.7, -1.2, 0.0][n])
        };
        groups.into_iter().map(|group| group.into_iter().enumerate().map(shorten).collect()).collect()
    }

    fn learn(&self, groups: &[Group], optimiser: Optimiser) -> Metrics {
        self.wait(self.policy.learn(Update::new(groups.into(), optimiser))).unwrap()
    }

    fn logits(&self, tokens: &[u32]) -> Tensor {
        let mut tree = PrefixTree::default();
        tree.insert(tokens);
        self.with(move |Engine { model, .. }| {
            model.lm_head.linear(&ForwardPass::forward(model, &tree, None).hidden()).to(Device::Cpu)
        })
    }

    fn computed_weights(&self) -> Tensor {
        self.with(|engine| flatten(&engine.model.tensors().map(Tensor::shallow_clone).collect::<Vec<_>>()))
    }

    fn master_weights(&self) -> Tensor {
        self.with(|engine| flatten(&engine.trainer.as_ref().unwrap().optimiser.master_weights))
    }

    /// Reads a file of the model's shapes, in the order of `master_weights`.
    fn read_like_masters(&self, path: &str) -> Tensor {
        let files = WeightFiles::open(&WeightFiles::paths(path.as_ref()).unwrap()).unwrap();
        self.with(move |engine| {
            let read =
                engine.model.parameters.iter().map(|(specs, _)| files.read(specs, Kind::Float, Device::Cpu).unwrap());
            flatten(&read.collect::<Vec<_>>())
        })
    }

    /// Samples as the reference takes them, with a grammar's masks spelt out.
    fn describe(&self, groups: &[Group]) -> Json {
        let groups = groups.to_vec();
        self.with(move |engine| {
            let describe = |(ids, advantage): &(Arc<Tokens>, f64)| {
                let mut allowed = Vec::new();
                if let Some(mut constraint) = engine.grammars.start(ids.grammar.as_ref()).unwrap() {
                    let previous =
                        [None].into_iter().chain(ids.output.iter().copied().map(Some)).take(ids.output.len());
                    allowed.extend(previous.map(|previous| constraint.allowed_after(previous).unwrap().to_list()));
                }
                json!({
                    "prompt": ids.prompt, "output": ids.output, "log_probs": ids.log_probs,
                    "temperature": ids.temperature, "advantage": advantage, "allowed": allowed,
                })
            };
            groups.iter().flatten().map(describe).collect()
        })
    }
}

fn request(slot: usize, question: &str) -> Request {
    let messages = vec![ChatMessage::new("user", question)];
    let task = Arc::new(Task { id: slot.to_string(), messages, ..Task::default() });
    Request::for_answer(Episode { step: 1, held_out: false, ..Episode::outside_run(task, slot, 0) }, "test")
}

fn draw(n: usize, sampling: Json) -> Draw {
    Draw { n, sampling: Sampling::deserialize(sampling).unwrap(), grammar: None }
}

fn ids(sample: &Sample) -> &Tokens {
    sample.ids.as_ref().unwrap()
}

fn flatten(tensors: &[Tensor]) -> Tensor {
    Tensor::cat(&tensors.iter().map(|tensor| tensor.view(-1)).collect::<Vec<_>>(), 0).to(Device::Cpu)
}

fn largest_difference(a: &Tensor, b: &Tensor) -> f64 {
    assert_eq!(a.size(), b.size());
    (a - b).abs().max().double_value(&[])
}

fn reference_logits(weights: &str, tokens: &[u32]) -> Tensor {
    let path: String = ask("logits", json!({ "model": weights, "tokens": tokens }));
    Tensor::read_safetensors(path).unwrap().remove(0).1
}
