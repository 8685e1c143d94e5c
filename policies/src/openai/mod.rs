//! The openai policy: a frozen model behind an OpenAI-compatible server.

mod body;
mod cache;
mod client;
mod pace;
mod reply;
mod spec;
mod thinking;

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use futures::future::try_join_all;
use rubrium_actors::{
    Declared, Demand, Draw, Failure, Form, Load, OptionKind, Policy, PolicySpec, Request, Sample, Sampling, Skip,
    Usage, Verdict, broken,
};
use serde_json::{Value as Json, json};
use tokio::sync::OnceCell;
use xxhash_rust::xxh3::xxh3_128;

pub use self::spec::OpenAiSpec;
use self::{
    body::Body,
    cache::Cache,
    client::Client,
    reply::{Finish, Reply, excerpt},
};
use crate::NO_GRAMMAR;

#[async_trait(?Send)]
impl PolicySpec for OpenAiSpec {
    fn declared() -> Declared {
        use OptionKind::*;
        &[
            ("key_env", Secret),
            ("cache.path", Path),
            ("timeout", Operational),
            ("retries", Operational),
            ("url", Resumable),
            ("concurrency", Resumable),
            ("requests_per_minute", Resumable),
            ("tokens_per_minute", Resumable),
            ("price", Resumable),
            ("cache", Resumable),
        ]
    }

    fn problems(&self) -> Vec<String> {
        self.check()
    }

    fn model_name(&self) -> Option<&str> {
        self.model.as_deref()
    }

    fn lacks_price(&self) -> bool {
        self.price.is_none()
    }

    fn is_served(&self) -> bool {
        true
    }

    fn objections(&self, demand: Demand) -> Vec<String> {
        broken([(!demand.has_grammar, NO_GRAMMAR)])
    }

    async fn load(&self, load: Load<'_>) -> Result<Rc<dyn Policy>> {
        let client = Client::new(self)?;
        let offered = client.models().await?;
        let model = match &self.model {
            Some(model) => model.clone(),
            None => only_model(&offered).with_context(|| format!("set `model`: {}", client.url))?,
        };
        let answered_as = client.try_out(&model).await?;
        // A server may give any name to any weights, so the cache goes by all that it says about them.
        let entry = offered.iter().find(|entry| entry["id"] == model || offered.len() == 1);
        let weights = entry.map(|entry| ["id", "root", "meta"].map(|key| &entry[key]));
        let identity = json!([client.url.as_str(), model, answered_as, weights]).to_string();
        let cache = self.cache.folder()?.map(|folder| Cache::open(&folder, &identity, load.afresh)).transpose()?;
        Ok(Rc::new(Served { client, model, cache: cache.map(RefCell::new), asked: RefCell::default() }))
    }
}

fn only_model(offered: &[Json]) -> Result<String> {
    let names: Vec<&str> = offered.iter().filter_map(|entry| entry["id"].as_str()).collect();
    ensure!(!names.is_empty(), "it lists no models");
    ensure!(names.len() == 1, "it offers {} models, such as {}", names.len(), names[..names.len().min(5)].join(", "));
    Ok(names[0].into())
}

type Asked = Rc<OnceCell<Result<Verdict, Skip>>>;

struct Served {
    client: Client,
    model: String,
    cache: Option<RefCell<Cache>>,
    /// This step's questions, so that those that are alike wait for one call.
    asked: RefCell<HashMap<u128, Asked>>,
}

impl Served {
    async fn ask(&self, key: u128, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure> {
        let body = |unreadable| Body::verdict(&self.model, request, form, sampling, unreadable);
        let read = |body: &Body, reply: Reply| {
            let tokens = reply.output_tokens;
            ensure!(reply.finish != Finish::Cut, "it was cut off after {tokens} tokens; see `sampling.max_tokens`");
            let verdict = form.read(&reply.content, &body.text()).with_context(|| excerpt(&reply.content))?;
            Ok(form.weigh(verdict, &reply.content, &reply.tokens))
        };
        let verdict = self.client.complete(request, body, read).await?;
        if let Some(cache) = &self.cache {
            cache.borrow_mut().insert(key, &verdict)?;
        }
        Ok(verdict)
    }
}

#[async_trait(?Send)]
impl Policy for Served {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure> {
        if draw.grammar.is_some() {
            return Err(anyhow!("it {NO_GRAMMAR}").into());
        }
        let read = |_: &Body, reply: Reply| {
            let truncated = reply.finish == Finish::Cut;
            if truncated && reply.content.is_empty() {
                self.client.habits.warn_of_no_answer(&self.model, reply.output_tokens);
            }
            let (text, calls, malformed_call) = match reply.read_calls() {
                Ok(calls) => (reply.content, calls, None),
                Err(error) => (reply.content + &json!(reply.calls).to_string(), Vec::new(), Some(format!("{error:#}"))),
            };
            Ok(Sample {
                text,
                calls,
                malformed_call,
                thinking: reply.reasoning,
                length: reply.output_tokens,
                prompt_tokens: reply.prompt_tokens,
                truncated,
                ..Sample::default()
            })
        };
        // One request for each, since several servers ignore or refuse `n`.
        let one = |n: usize| {
            let seed = request.seed().wrapping_add(n as u64);
            let body =
                move |_| Ok(Body::sample(&self.model, request.messages()?, request.tools(), &draw.sampling, seed));
            self.client.complete(request, body, read)
        };
        try_join_all((0..draw.n).map(one)).await
    }

    async fn decide(&self, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure> {
        let question = Body::verdict(&self.model, request, form, sampling, 0)?.fields;
        let key = xxh3_128(json!([question, form.levels.names(), self.client.extra]).to_string().as_bytes());
        drop(question);

        let asked = self.asked.borrow_mut().entry(key).or_default().clone();
        let mut is_reused = true;
        let first = async || {
            if let Some(verdict) = self.cache.as_ref().and_then(|cache| cache.borrow().get(key)) {
                return Ok(Ok(verdict));
            }
            is_reused = false;
            match self.ask(key, request, form, sampling).await {
                Ok(verdict) => Ok(Ok(verdict)),
                Err(Failure::Skip(skip)) => Ok(Err(skip)),
                Err(fatal) => Err(fatal),
            }
        };
        let verdict = asked.get_or_try_init(first).await?.clone()?;
        request.spend(Usage { reused: is_reused.into(), ..Usage::default() });
        Ok(verdict)
    }

    async fn forget(&self) -> Result<()> {
        self.asked.borrow_mut().clear();
        Ok(())
    }
}
