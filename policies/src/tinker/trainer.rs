//! A model that the server trains. Its calls are numbered, and each that depends on another waits for that one's result.

use std::{
    cell::Cell,
    fs::File,
    iter::{from_fn, repeat_n},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use rubrium_actors::Optimiser;
use serde_json::{Value as Json, json};
use tokio::sync::Mutex;

use super::{
    client::{Refused, Reply},
    sampler::{Sampler, finite},
    session::{Counter, Session},
    wire::{Datum, ForwardBackwardOutput, ForwardBackwardRequest, Tensor, unpack},
};

/// What one request may hold, which keeps it within the hosted service's 1,024 datums and 5 MB.
const MOST_DATUMS: usize = 1024;
const MOST_TOKENS: usize = 200_000;

/// A sequence with, for each id but the first, its log-probability and the loss's derivative by that.
#[derive(Clone)]
pub struct Sloped {
    pub ids: Vec<u32>,
    pub log_probs: Vec<f32>,
    pub slopes: Vec<f32>,
}

/// How a server makes one loss of its tokens' losses.
#[derive(Clone, Copy, PartialEq)]
pub enum Reduction {
    Sum,
    /// The mean over sequences of the mean over all their tokens.
    SequenceMean,
}

pub struct Trainer {
    pub session: Rc<Session>,
    id: String,
    calls: Counter,
    /// The latest sampler, and whether it has the weights as they now are.
    sampler: Mutex<Option<Rc<Sampler>>>,
    is_synced: Cell<bool>,
}

impl Trainer {
    /// A `rank` of 0 trains all the weights.
    pub async fn create(session: &Rc<Session>, rank: u16) -> Result<Self> {
        let body = json!({
            "session_id": session.id, "model_seq_id": session.models.next(), "base_model": session.base_model,
            "lora_config": { "rank": rank, "seed": 0, "train_attn": true, "train_mlp": true, "train_unembed": false },
        });
        let id = session.client.call("create_model", &body).await?.text("model_id")?;
        session.hold(Some(&id));
        let (sampler, is_synced) = Default::default();
        Ok(Self { session: session.clone(), id, calls: Counter::starting_at(1), sampler, is_synced })
    }

    pub async fn unload(self) -> Result<()> {
        self.delete_sampler(self.sampler.lock().await.take()).await;
        self.session.client.call("unload_model", &json!({ "model_id": self.id })).await?;
        self.session.hold(None);
        Ok(())
    }

    async fn call(&self, path: &str, mut body: Json) -> Result<Reply> {
        (body["model_id"], body["seq_id"]) = (self.id.as_str().into(), self.calls.next().into());
        self.session.client.call(path, &body).await.with_context(|| format!("`{path}` failed"))
    }

    /// Only as its first call.
    pub async fn load(&self, state: &str, with_optimiser: bool) -> Result<()> {
        let loaded = self.call("load_weights", json!({ "path": state, "optimizer": with_optimiser })).await;
        loaded.map(drop).with_context(|| format!("the server must still have {state}, in its database and on its disk"))
    }

    /// The log-probability of each id but the first.
    pub async fn forward(&self, sequences: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let datum = |ids: &&[u32]| Datum::new(ids, [("weights", Tensor::floats(repeat_n(1.0, ids.len() - 1)))]);
        let outputs = self.pass(sequences, |ids| ids.len(), datum, true).await?;
        let records = outputs.iter().flat_map(|output| &output.loss_fn_outputs);
        let tensors = records.filter_map(|record| record.fields.get("logprobs"));
        let floats = tensors.filter(|tensor| tensor.dtype == Tensor::FLOAT32);
        let mut all = finite(floats.flat_map(|tensor| unpack(&tensor.data, f32::from_le_bytes)).collect())?.into_iter();
        let wanted: usize = sequences.iter().map(|ids| ids.len() - 1).sum();
        ensure!(all.len() == wanted, "the server gave {} log-probabilities for {wanted} tokens", all.len());
        Ok(sequences.iter().map(|ids| all.by_ref().take(ids.len() - 1).collect()).collect())
    }

    /// Finds the gradient of the sum of each slope times its log-probability. One step takes one call of this.
    /// Returns whether the server calls its loss a sum.
    pub async fn backward(&self, sequences: &[Sloped], reduction: Reduction) -> Result<bool> {
        // The server's loss is −advantage × ratio. Against the trainer's own log-probabilities, the ratio is 1.
        let datum = |Sloped { ids, log_probs, slopes }: &Sloped| {
            let divisor = if reduction == Reduction::Sum { 1 } else { sequences.len() * slopes.len() };
            let advantages = Tensor::floats(slopes.iter().map(|slope| -slope * divisor as f32));
            Datum::new(ids, [("logprobs", Tensor::floats(log_probs.iter().copied())), ("advantages", advantages)])
        };
        let outputs = self.pass(sequences, |sequence| sequence.ids.len(), datum, false).await?;
        Ok(outputs.iter().all(|output| output.metrics.contains_key("loss:sum")))
    }

    async fn pass<T>(
        &self,
        mut sequences: &[T],
        length: impl Fn(&T) -> usize,
        datum: impl Fn(&T) -> Datum,
        forward_only: bool,
    ) -> Result<Vec<ForwardBackwardOutput>> {
        let chunks = from_fn(|| {
            let mut tokens = 0;
            let fitting = sequences.iter().take(MOST_DATUMS).take_while(|sequence| {
                tokens += length(sequence);
                tokens <= MOST_TOKENS
            });
            sequences.split_off(..fitting.count().max(1))
        });
        let send = async |chunk: &[T]| {
            let _slot = self.session.slots.acquire().await?;
            let request = ForwardBackwardRequest {
                model_id: self.id.clone(),
                seq_id: self.calls.next(),
                data: chunk.iter().map(&datum).collect(),
                loss_fn: if forward_only { "cross_entropy" } else { "importance_sampling" }.into(),
                forward_only,
            };
            self.session.client.call_protobuf("forward_backward", request).await?.decode()
        };
        try_join_all(chunks.map(send)).await.context("`forward_backward` failed")
    }

    /// Returns the gradient's norm before clipping, if the server tells it.
    pub async fn step(&self, optimiser: &Optimiser) -> Result<Option<f64>> {
        let Optimiser { learning_rate, betas: [beta1, beta2], epsilon, weight_decay, max_grad_norm, .. } = optimiser;
        let adam = json!({
            "learning_rate": learning_rate, "beta1": beta1, "beta2": beta2, "eps": epsilon,
            "weight_decay": weight_decay, "grad_clip_norm": max_grad_norm,
        });
        self.is_synced.set(false);
        let reply = self.call("optim_step", json!({ "adam_params": adam })).await?;
        let norm = reply.field("metrics").get("skyrl.ai/grad_norm");
        norm.map(|norm| norm.as_f64().context("the gradient is not finite")).transpose()
    }

    /// For the weights as they now are. The first caller after an update has them sent over.
    pub async fn sampler(&self) -> Result<Rc<Sampler>> {
        let mut latest = self.sampler.lock().await;
        if let Some(sampler) = latest.as_ref().filter(|_| self.is_synced.get()) {
            return Ok(sampler.clone());
        }
        let numbered = || json!({ "sampling_session_seq_id": self.session.samplers.next() });
        let id = self.save_as("save_weights_for_sampler", numbered).await?.text("sampling_session_id")?;
        let sampler = Rc::new(Sampler::new(self.session.clone(), id));
        self.delete_sampler(latest.replace(sampler.clone())).await;
        self.is_synced.set(true);
        Ok(sampler)
    }

    /// SkyRL keeps a file for each. On its JAX backend, a late call to an old one would overwrite the trainer's weights.
    async fn delete_sampler(&self, sampler: Option<Rc<Sampler>>) {
        let Some(sampler) = sampler else { return };
        let described = self.session.client.get(&format!("samplers/{}", sampler.id)).await;
        if let Ok(path) = described.and_then(|reply| reply.text("model_path")) {
            self.delete(&path).await;
        }
    }

    /// Keeps the weights and the optimiser's state on the server, and returns their path.
    pub async fn save(&self) -> Result<String> {
        self.save_named("save_weights").await
    }

    /// The weights, as a tar archive.
    pub async fn download(&self) -> Result<File> {
        let path = self.save_named("save_weights_for_sampler").await?;
        let (model, name) = split(&path)?;
        let archive = self.session.client.download(&format!("training_runs/{model}/checkpoints/{name}/archive")).await;
        self.delete(&path).await;
        archive.context("can't download the weights")
    }

    async fn save_named(&self, path: &str) -> Result<String> {
        // Where the sampler shares its GPUs with the trainer, a save may drop its weights.
        self.is_synced.set(false);
        self.save_as(path, || json!({ "path": format!("rubrium-{}", self.session.samplers.next()) }))
            .await?
            .text("path")
    }

    /// A save that was sent again, since its answer was lost, finds its name taken. It then takes another.
    async fn save_as(&self, path: &str, name: impl Fn() -> Json) -> Result<Reply> {
        for _ in 0..self.session.client.retries {
            match self.call(path, name()).await {
                Err(error) if Refused::status_of(&error) == Some(409) => {}
                saved => return saved,
            }
        }
        self.call(path, name()).await
    }

    /// What stays only takes room, so a failure is no reason to stop.
    pub async fn delete(&self, path: &str) {
        let Ok((model, name)) = split(path) else { return };
        let kind = if name.contains('/') { "" } else { "sampler_weights/" };
        if let Err(error) = self.session.client.delete(&format!("training_runs/{model}/checkpoints/{kind}{name}")).await
        {
            tracing::debug!("can't delete {path}: {error:#}");
        }
    }
}

/// `tinker://MODEL/NAME`, where the name may begin with its kind.
pub fn split(path: &str) -> Result<(&str, &str)> {
    let parts = path.strip_prefix("tinker://").and_then(|rest| rest.split_once('/'));
    parts.with_context(|| format!("`{path}` is not the path of a checkpoint"))
}
