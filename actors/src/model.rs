//! The model actor: the one owner of a policy, which every role and episode shares.

use std::{cell::Cell, panic::AssertUnwindSafe, path::PathBuf, rc::Rc, sync::Arc};

use actix::{Actor, Addr, Context, Handler, Message, ResponseFuture};
use anyhow::{Result, anyhow};
use futures::{FutureExt, future::join_all};
use tracing::{Instrument, Span, info_span};

use crate::{
    Draw, Failure, Form, Lesson, Metrics, Policy, Purpose, Request, Sample, Sampling, Skip, Tokenizer, Tokens, Update,
    Verdict, settle,
};

struct ModelActor {
    policy: Rc<dyn Policy>,
    version: Rc<Cell<u64>>,
}

impl Actor for ModelActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Self::Context) {
        // The driver's window is the only back-pressure; 0 is actix's word for unbounded.
        context.set_mailbox_capacity(0);
    }
}

/// Something that a model actor can be asked to do.
trait Work: Send + 'static {
    type Output: Send;

    async fn run(self, policy: &dyn Policy, version: &Cell<u64>) -> Result<Self::Output, Failure>;
}

/// Mailboxes lose the trace context, so the span travels with the work.
struct Call<W>(W, Span);

impl<W: Work> Message for Call<W> {
    type Result = Result<W::Output, Failure>;
}

impl<W: Work> Handler<Call<W>> for ModelActor {
    type Result = ResponseFuture<Result<W::Output, Failure>>;

    fn handle(&mut self, Call(work, span): Call<W>, _: &mut Self::Context) -> Self::Result {
        settle::beat();
        let (policy, version) = (self.policy.clone(), self.version.clone());
        let work = AssertUnwindSafe(async move { work.run(&*policy, &version).await }).catch_unwind();
        let work = work.map(|done| done.unwrap_or_else(|panic| Err(Failure::from_panic(panic))));
        Box::pin(settle::tracked(work).instrument(span))
    }
}

struct Sampled(Request, Draw);

impl Work for Sampled {
    type Output = Vec<Sample>;

    async fn run(self, policy: &dyn Policy, version: &Cell<u64>) -> Result<Vec<Sample>, Failure> {
        let Self(request, draw) = self;
        let policy_version = version.get();
        let is_answer = matches!(request.purpose, Purpose::Answer);
        let samples = policy.sample(&request, &draw).await?;
        if samples.len() != draw.n {
            return Err(anyhow!("gave {} samples where {} were asked for", samples.len(), draw.n).into());
        }
        Ok(samples.into_iter().map(|sample| Sample { policy_version, is_answer, ..sample }).collect())
    }
}

/// A firing's questions travel together, since there may be hundreds.
struct Decided(Vec<Request>, Form, Sampling);

impl Work for Decided {
    type Output = Vec<Result<Verdict, Skip>>;

    async fn run(self, policy: &dyn Policy, _: &Cell<u64>) -> Result<Self::Output, Failure> {
        let Self(requests, form, sampling) = &self;
        let wanted = form.items.unwrap_or(1);
        let decide = async |request| match policy.decide(request, form, sampling).await {
            Ok(verdict) if verdict.values.len() == wanted => Ok(Ok(verdict)),
            Ok(verdict) => Err(anyhow!("gave {} verdicts where {wanted} were asked for", verdict.values.len()).into()),
            Err(Failure::Skip(skip)) => Ok(Err(skip)),
            Err(fatal) => Err(fatal),
        };
        join_all(requests.iter().map(decide)).await.into_iter().collect()
    }
}

struct Scored(Request, Vec<Arc<Tokens>>);

impl Work for Scored {
    type Output = Vec<Vec<f32>>;

    async fn run(self, policy: &dyn Policy, _: &Cell<u64>) -> Result<Self::Output, Failure> {
        policy.log_probs(&self.0, &self.1).await
    }
}

struct Committed(Vec<Lesson>);

impl Work for Committed {
    type Output = Metrics;

    async fn run(self, policy: &dyn Policy, version: &Cell<u64>) -> Result<Metrics, Failure> {
        policy.forget().await?;
        let mut metrics = Metrics::default();
        for update in Update::minibatches(&self.0) {
            metrics.absorb("", &policy.learn(update).await?);
        }
        version.set(version.get() + u64::from(!self.0.is_empty()));
        Ok(metrics)
    }
}

struct Saved(PathBuf);

impl Work for Saved {
    type Output = u64;

    async fn run(self, policy: &dyn Policy, version: &Cell<u64>) -> Result<u64, Failure> {
        policy.save(&self.0).await?;
        Ok(version.get())
    }
}

/// The way to a model actor.
#[derive(Clone)]
pub(crate) struct Model {
    name: Rc<str>,
    actor: Addr<ModelActor>,
    /// Kept only for its tokenizer, which needs no batching.
    policy: Rc<dyn Policy>,
    pub sampling: Sampling,
}

impl Model {
    pub fn start(name: &str, policy: Rc<dyn Policy>, sampling: Sampling, version: u64) -> Self {
        let actor = ModelActor { policy: policy.clone(), version: Rc::new(Cell::new(version)) }.start();
        Self { name: name.into(), actor, policy, sampling }
    }

    pub fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        self.policy.tokenizer()
    }

    pub async fn sample(&self, request: Request, draw: Draw) -> Result<Vec<Sample>, Failure> {
        self.call(request.purpose.name(), Sampled(request, draw)).await
    }

    pub async fn decide(&self, requests: Vec<Request>, form: &Form) -> Result<Vec<Result<Verdict, Skip>>, Failure> {
        self.call(requests[0].purpose.name(), Decided(requests, form.clone(), self.sampling)).await
    }

    pub async fn log_probs(&self, request: Request, samples: Vec<Arc<Tokens>>) -> Result<Vec<Vec<f32>>, Failure> {
        self.call("log_probs", Scored(request, samples)).await
    }

    /// Ends a step or an evaluation: drops the caches, and learns the lessons if there are any.
    pub async fn commit(&self, lessons: Vec<Lesson>) -> Result<Metrics> {
        self.call("commit", Committed(lessons)).await.map_err(Failure::into_error)
    }

    /// Returns the policy version that was saved.
    pub async fn save(&self, folder: PathBuf) -> Result<u64> {
        self.call("save", Saved(folder)).await.map_err(Failure::into_error)
    }

    async fn call<W: Work>(&self, purpose: &str, work: W) -> Result<W::Output, Failure> {
        let span = info_span!("model", otel.name = format!("{purpose} {}", self.name), model = &*self.name, purpose);
        self.actor.send(Call(work, span)).await?.map_err(|failure| match failure {
            Failure::Fatal(error) => Failure::Fatal(error.context(format!("model `{}`", self.name))),
            skip => skip,
        })
    }
}
