//! Stands in front of a model, and notes what it is asked and how long it is busy.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use anyhow::Result;
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    ChatMessage, Draw, Failure, Form, Load, Metrics, Policy, PolicySpec, Request, Sample, Sampling, Tokenizer, Tokens,
    Update, Verdict,
};
use tokio::time::Instant;

/// By node, the first prompt that it sent.
pub type Prompts = Rc<RefCell<IndexMap<Arc<str>, Vec<ChatMessage>>>>;

/// What one model did for one episode.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub calls: usize,
    /// While at least one call was in flight.
    pub seconds: f64,
}

#[derive(Default)]
pub struct Log {
    pub trained: Cell<Work>,
    /// The first evaluation's episode.
    pub held_out: Cell<Work>,
    in_flight: Cell<usize>,
    busy_since: Cell<Option<Instant>>,
}

#[derive(Clone)]
pub struct Recorder<P: ?Sized> {
    pub inner: Rc<P>,
    pub log: Rc<Log>,
    pub prompts: Prompts,
    /// Whether the episode that is shown is the held-out one. Only its prompts are kept.
    pub shows_held_out: bool,
}

#[async_trait(?Send)]
impl PolicySpec for Recorder<dyn PolicySpec> {
    fn model_name(&self) -> Option<&str> {
        self.inner.model_name()
    }

    fn is_served(&self) -> bool {
        self.inner.is_served()
    }

    fn is_simulated(&self) -> bool {
        self.inner.is_simulated()
    }

    async fn footprint(&self, load: Load<'_>) -> Result<Option<rubrium_actors::Footprint>> {
        self.inner.footprint(load).await
    }

    async fn load(&self, load: Load<'_>) -> Result<Rc<dyn Policy>> {
        let inner = self.inner.load(Load { afresh: true, ..load }).await?;
        let (log, prompts) = (self.log.clone(), self.prompts.clone());
        Ok(Rc::new(Recorder { inner, log, prompts, shows_held_out: self.shows_held_out }))
    }
}

impl Recorder<dyn Policy> {
    async fn note<T>(
        &self,
        request: &Request,
        calls: usize,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let (log, episode) = (&self.log, &request.episode);
        if episode.held_out == self.shows_held_out && !self.prompts.borrow().contains_key(&request.node) {
            self.prompts.borrow_mut().insert(request.node.clone(), request.messages()?);
        }
        if log.in_flight.replace(log.in_flight.get() + 1) == 0 {
            log.busy_since.set(Some(Instant::now()));
        }
        let done = work.await;
        let is_last = log.in_flight.replace(log.in_flight.get() - 1) == 1;
        let seconds = log.busy_since.get().filter(|_| is_last).map_or(0.0, |since| since.elapsed().as_secs_f64());
        if !episode.held_out || episode.step == 0 {
            let total = if episode.held_out { &log.held_out } else { &log.trained };
            total.update(|work| Work { calls: work.calls + calls, seconds: work.seconds + seconds });
        }
        done
    }
}

/// It has no `save`, so a dry run writes no weights.
#[async_trait(?Send)]
impl Policy for Recorder<dyn Policy> {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure> {
        self.note(request, draw.n, self.inner.sample(request, draw)).await
    }

    async fn decide(&self, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure> {
        self.note(request, 1, self.inner.decide(request, form, sampling)).await
    }

    async fn log_probs(&self, request: &Request, samples: &[Arc<Tokens>]) -> Result<Vec<Vec<f32>>, Failure> {
        self.note(request, 1, self.inner.log_probs(request, samples)).await
    }

    async fn learn(&self, update: Update) -> Result<Metrics> {
        self.inner.learn(update).await
    }

    async fn forget(&self) -> Result<()> {
        self.inner.forget().await
    }

    fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        self.inner.tokenizer()
    }
}
