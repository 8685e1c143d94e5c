//! The options of a `tinker` model in a scenario, and how they become a model on a server.

use std::{
    num::{NonZeroU16, NonZeroUsize},
    path::{Path, absolute},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use reqwest::Url;
use rubrium_actors::{Declared, Demand, Load, OptionKind, Policy, PolicySpec, broken, run_folder::MODEL};
use serde::Deserialize;
use serde_json::json;

use super::{
    checkpoint::{ADAPTER_CONFIG, Note},
    client::Address,
    learn::only_at_one,
    policy::{TinkerPolicy, Training, Weights},
    probe,
    sampler::Sampler,
    session::{Price, Session},
    tenancy::Tenant,
    trainer::{Trainer, split},
};
use crate::{
    NO_GRAMMAR,
    http::{self, Service},
    text::{Chat, TextFiles, inspected, read_config, scoring_temperature},
};

const TINKER: Service = Service {
    url: "https://tinker.thinkingmachines.dev/services/tinker-prod",
    url_variable: "TINKER_BASE_URL",
    key_variable: "TINKER_API_KEY",
};
/// The API has no field for it.
const ALPHA: f64 = 32.0;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TinkerSpec {
    /// It has no default, so that nothing goes to a hosted service unasked.
    url: String,
    /// The server's model, by its name on the Hub or its folder. Or a folder that a `tinker` model was saved in.
    weights: String,
    lora: Option<Lora>,
    /// The environment variable that holds the key.
    key_env: Option<String>,
    concurrency: Option<NonZeroUsize>,
    retries: Option<u32>,
    price: Option<Price>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct Lora {
    rank: NonZeroU16,
    alpha: Option<f64>,
}

impl TinkerSpec {
    fn url(&self) -> Result<Url> {
        let mut url = http::parse_url(&self.url, "http://localhost:8000")?;
        let path = url.path().trim_end_matches('/').trim_end_matches("/api/v1").to_owned();
        url.set_path(&path);
        Ok(url)
    }

    /// Where the model begins. With no states, that is at the base model.
    fn start(&self, checkpoint: Option<&Path>) -> Result<Note> {
        let rank = self.lora.map(|lora| lora.rank.get());
        if let Some(checkpoint) = checkpoint {
            return Note::read(&absolute(checkpoint.join(MODEL))?)?.context("the checkpoint is not a `tinker` model's");
        }
        let folder = Path::new(&self.weights);
        if let Some(note) = Note::read(folder)? {
            ensure!(rank.is_none_or(|rank| rank == note.rank), "{} has the LoRA rank {}", self.weights, note.rank);
            return Ok(note);
        }
        ensure!(
            !folder.is_absolute() || !folder.join(ADAPTER_CONFIG).exists(),
            "adapters can't be sent to a server. Merge them, and start the server on the result"
        );
        Ok(Note { base_model: self.weights.clone(), rank: rank.unwrap_or(0), states: Vec::new() })
    }
}

/// Any architecture will do, since the server runs it.
async fn load_chat(base: &str, revision: Option<&str>) -> Result<(Chat, TextFiles, Option<String>)> {
    let (config, revision) = read_config(base, revision).await?;
    let size = |key: &str| {
        let size = config["text_config"][key].as_u64().or(config[key].as_u64()).filter(|&size| size > 1);
        size.with_context(|| format!("the model's config has no `{key}`"))
    };
    let texts = TextFiles::fetch(base, revision.as_deref(), false).await?;
    let chat = Chat::load(&texts, size("vocab_size")? as i64, size("max_position_embeddings")? as usize)?;
    Ok((chat, texts, revision))
}

/// A server has few places for models, and may still hold the one that wrote `state`, if its run was killed.
async fn create(session: &Rc<Session>, rank: u16, state: Option<&String>) -> Result<Trainer> {
    let mut created = Trainer::create(session, rank).await;
    if let (Err(_), Some(state)) = (&created, state) {
        _ = session.client.call("unload_model", &json!({ "model_id": split(state)?.0 })).await;
        created = Trainer::create(session, rank).await;
    }
    created.context(match rank {
        0 => "the server can't train all the weights now; it may need `lora`, or may still hold another model",
        _ => "the server can't make the adapters; if it is full, it frees a killed run's place after five minutes",
    })
}

#[async_trait(?Send)]
impl PolicySpec for TinkerSpec {
    fn declared() -> Declared {
        use OptionKind::*;
        &[
            ("weights", PathOrName),
            ("key_env", Secret),
            ("retries", Operational),
            ("url", Resumable),
            ("concurrency", Resumable),
            ("price", Resumable),
        ]
    }

    fn problems(&self) -> Vec<String> {
        let Price { input, output, train } = self.price.unwrap_or_default();
        let rules = broken([
            (input.min(output).min(train) >= 0.0, "a `price` can't be negative"),
            (self.concurrency.is_none_or(|most| most.get() <= 65_536), "`concurrency` can be at most 65536"),
            (
                self.lora.and_then(|lora| lora.alpha).is_none_or(|alpha| alpha == ALPHA),
                "`lora.alpha` is the server's to set, and is 32",
            ),
        ]);
        rules.into_iter().chain(self.url().err().map(|error| error.to_string())).collect()
    }

    fn model_name(&self) -> Option<&str> {
        Some(&self.weights)
    }

    fn lacks_price(&self) -> bool {
        self.price.is_none()
    }

    fn is_served(&self) -> bool {
        true
    }

    fn can_be_trained(&self) -> bool {
        true
    }

    fn objections(&self, Demand { sampling, has_grammar, is_scored }: Demand) -> Vec<String> {
        let temperature = scoring_temperature(sampling.temperature);
        broken([
            (!has_grammar, NO_GRAMMAR),
            (sampling.ignore_eos != Some(true), "can't follow `sampling.ignore_eos`"),
            (!is_scored || temperature == 1.0, &only_at_one(temperature)),
        ])
    }

    async fn inspect(&self) -> Result<Option<String>> {
        let why = inspected(read_config(&self.start(None)?.base_model, None)).await?;
        Ok(why.map(|why| format!("the tokenizer of {} is unchecked: {why}", self.weights)))
    }

    async fn load(&self, load: Load<'_>) -> Result<Rc<dyn Policy>> {
        let (url, mut note) = (self.url()?, self.start(load.checkpoint)?);
        let address = Address { key: TINKER.key(self.key_env.as_deref(), &url)?, url: url.clone() };
        let (retries, slots) = (self.retries.unwrap_or(12), self.concurrency.map_or(512, usize::from));
        let price = self.price.unwrap_or_default();
        let session = Rc::new(Session::open(address, &note.base_model, retries, slots, price).await?);
        let (chat, texts, revision) = load_chat(&note.base_model, load.revision).await?;

        let (state, resumes) = (note.states.last().cloned(), load.checkpoint.is_some());
        let begin = async || {
            let trainer = create(&session, note.rank, state.as_ref().filter(|_| resumes)).await?;
            if let Some(state) = &state {
                trainer.load(state, resumes).await?;
            }
            anyhow::Ok(trainer)
        };
        if !load.trainable {
            let base = Rc::new(Sampler::of_base_model(&session).await?);
            let sampler = if state.is_some() { begin().await?.sampler().await? } else { base.clone() };
            let own = probe::trial(&sampler, &chat).await?;
            let changes_base_model = state.is_some() && probe::trial(&base, &chat).await? == own;
            let tenant = Tenant { url, has_own_weights: state.is_some(), changes_base_model }.move_in()?;
            return Ok(Rc::new(TinkerPolicy { chat, texts, revision, weights: Weights::Frozen(sampler), tenant }));
        }

        let scratch = create(&session, note.rank, state.as_ref().filter(|_| resumes)).await?;
        let habits = probe::examine(&scratch, &chat).await.with_context(|| format!("can't train on {url}"))?;
        scratch.unload().await?;
        habits.check_clipping(load.clips_gradient)?;
        let tenant = Tenant { url, has_own_weights: true, changes_base_model: habits.changes_base_model }.move_in()?;
        let trainer = begin().await?;
        // Another run's states are not this one's to delete.
        note.states.retain(|_| resumes);
        let (rescores, is_on_policy) = (load.rescores, false.into());
        let weights = Weights::Trained(Training { trainer, habits, rescores, is_on_policy, note: note.into() }.into());
        Ok(Rc::new(TinkerPolicy { chat, texts, revision, weights, tenant }))
    }
}
