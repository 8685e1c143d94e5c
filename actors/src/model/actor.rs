//! The model actor: the one owner of a policy, which every role and episode shares.

use std::{cell::RefCell, panic::AssertUnwindSafe, path::PathBuf, rc::Rc, sync::Arc};

use actix::{Actor, Addr, Context, Handler, Message, ResponseFuture};
use anyhow::{Result, anyhow};
use futures::FutureExt;
use tokio::{sync::RwLock, time::Instant};
use tracing::{Instrument, Span, info_span};

use crate::{
    model::{Digests, Policy, Tokenizer},
    runtime::settle,
    telemetry::{
        spans::{self, Identity},
        timing::{Call, Period},
    },
    types::{
        Draw, Failure, Form, Meter, Metrics, Purpose, Request, Sample, Sampling, Skip, Tokens, TrainingBatch, Update,
        Verdict,
    },
};

/// How many commits have changed the weights. Requests hold it, so that under `lag` none sees them change.
type Version = RwLock<u64>;

struct ModelActor {
    policy: Rc<dyn Policy>,
    version: Rc<Version>,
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

    async fn run(self, policy: &dyn Policy, version: &Version) -> Result<Self::Output, Failure>;
}

/// Mailboxes lose the trace context, so the span travels with the work.
struct Order<W>(W, Span);

impl<W: Work> Message for Order<W> {
    type Result = Result<W::Output, Failure>;
}

impl<W: Work> Handler<Order<W>> for ModelActor {
    type Result = ResponseFuture<Result<W::Output, Failure>>;

    fn handle(&mut self, Order(work, span): Order<W>, _: &mut Self::Context) -> Self::Result {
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

    async fn run(self, policy: &dyn Policy, version: &Version) -> Result<Vec<Sample>, Failure> {
        let Self(request, draw) = self;
        let held = version.read().await;
        let policy_version = *held;
        let is_answer = matches!(request.purpose, Purpose::Answer);
        let span = Span::current();
        spans::record_draw(&span, &request, &draw);
        let samples = policy.sample(&request, &draw).await?;
        spans::record_samples(&span, &samples);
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

    async fn run(self, policy: &dyn Policy, version: &Version) -> Result<Self::Output, Failure> {
        let _held = version.read().await;
        let Self(requests, form, sampling) = &self;
        let wanted = form.items.unwrap_or(1);
        let check = |verdict: Result<Verdict, Failure>| match verdict {
            Ok(verdict)
                if ![0, wanted].contains(&verdict.p.len()) || !verdict.p.iter().all(|p| (0.0..=1.0).contains(p)) =>
            {
                Err(anyhow!("gave the probabilities {:?} for {wanted} verdicts", verdict.p).into())
            }
            Ok(verdict) if verdict.values.len() == wanted => Ok(Ok(verdict)),
            Ok(verdict) => Err(anyhow!("gave {} verdicts where {wanted} were asked for", verdict.values.len()).into()),
            Err(Failure::Skip(skip)) => Ok(Err(skip)),
            Err(fatal) => Err(fatal),
        };
        let verdicts = policy.decide_all(requests, form, sampling).await;
        let verdicts = verdicts.into_iter().map(check).collect::<Result<Vec<_>, _>>()?;
        spans::record_verdicts(&Span::current(), requests, form, &verdicts);
        Ok(verdicts)
    }
}

struct Scored(Request, Vec<Arc<Tokens>>);

impl Work for Scored {
    type Output = Vec<Vec<f32>>;

    async fn run(self, policy: &dyn Policy, version: &Version) -> Result<Self::Output, Failure> {
        let _held = version.read().await;
        policy.log_probs(&self.0, &self.1).await
    }
}

struct Committed(Vec<TrainingBatch>, bool);

impl Work for Committed {
    type Output = Metrics;

    async fn run(self, policy: &dyn Policy, version: &Version) -> Result<Metrics, Failure> {
        let mut version = version.write().await;
        policy.forget().await?;
        let mut metrics = Metrics::default();
        for update in Update::minibatches(&self.0, self.1) {
            metrics.absorb("", &policy.learn(update).await?);
        }
        *version += u64::from(!self.0.is_empty());
        Ok(metrics)
    }
}

struct Saved(PathBuf);

impl Work for Saved {
    type Output = (u64, Digests);

    async fn run(self, policy: &dyn Policy, version: &Version) -> Result<Self::Output, Failure> {
        let written = policy.save_hashed(&self.0).await?;
        Ok((*version.read().await, written))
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
    pub verdict_temperature: Option<f64>,
    identity: Rc<Identity>,
    /// The calls of the firing that this copy is for.
    calls: Rc<RefCell<Vec<Call>>>,
}

impl Model {
    pub fn start(name: &str, identity: Identity, policy: Rc<dyn Policy>, sampling: Sampling, version: u64) -> Self {
        let actor = ModelActor { policy: policy.clone(), version: Rc::new(RwLock::new(version)) }.start();
        let (name, identity) = (name.into(), identity.into());
        Self { name, actor, policy, sampling, verdict_temperature: None, identity, calls: Rc::default() }
    }

    pub fn noting_calls_in(&self, calls: &Rc<RefCell<Vec<Call>>>) -> Self {
        Self { calls: calls.clone(), ..self.clone() }
    }

    pub fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        self.policy.tokenizer()
    }

    pub async fn sample(&self, mut request: Request, draw: Draw) -> Result<Vec<Sample>, Failure> {
        let call = self.begin(request.purpose.name(), std::slice::from_mut(&mut request));
        self.call(call, Sampled(request, draw)).await
    }

    pub async fn decide(
        &self,
        mut requests: Vec<Request>,
        form: &Form,
        temperature: f64,
    ) -> Result<Vec<Result<Verdict, Skip>>, Failure> {
        let call = self.begin(requests[0].purpose.name(), &mut requests);
        self.call(call, Decided(requests, form.clone(), Sampling { temperature: Some(temperature), ..self.sampling }))
            .await
    }

    pub async fn log_probs(&self, mut request: Request, samples: Vec<Arc<Tokens>>) -> Result<Vec<Vec<f32>>, Failure> {
        let call = self.begin("log_probs", std::slice::from_mut(&mut request));
        self.call(call, Scored(request, samples)).await
    }

    /// Ends a step or an evaluation: drops the caches, and learns the training batches if there are any.
    pub async fn commit(&self, batches: Vec<TrainingBatch>, is_stale: bool) -> Result<Metrics> {
        let span = if batches.is_empty() { Span::none() } else { info_span!("update", rubrium.model = &*self.name) };
        self.order(Committed(batches, is_stale), span).await.map_err(Failure::into_error)
    }

    /// Drops what a served model keeps for the length of a step, and waits for no call. A local one's caches are bounded.
    pub async fn forget_if_served(&self) -> Result<()> {
        if self.identity.is_served { self.policy.forget().await } else { Ok(()) }
    }

    /// Returns the policy version that was saved, and the files that were hashed on the way.
    pub async fn save(&self, folder: PathBuf) -> Result<(u64, Digests)> {
        let span = info_span!("save", rubrium.model = &*self.name);
        self.order(Saved(folder), span).await.map_err(Failure::into_error)
    }

    /// Notes a call, and gives its requests a meter of their own. Returns its number and its span.
    fn begin(&self, purpose: &'static str, requests: &mut [Request]) -> (usize, Span) {
        let meter = Meter::default();
        requests.iter_mut().for_each(|request| request.meter = meter.clone());
        let mut calls = self.calls.borrow_mut();
        calls.push(Call { model: self.name.clone(), start: Instant::now(), end: None, meter });
        (calls.len() - 1, self.identity.span(&self.name, purpose, requests.len()))
    }

    async fn call<W: Work>(&self, (number, span): (usize, Span), work: W) -> Result<W::Output, Failure> {
        let done = self.order(work, span.clone()).await;
        let (call, end) = (&mut self.calls.borrow_mut()[number], Instant::now());
        call.end = Some(end);
        if !span.is_disabled() {
            let [whole, worked] = call.periods(end).map(Period::length);
            spans::record_times(&span, whole, whole - worked);
            spans::record_usage(&span, call.usage());
            done.as_ref().err().into_iter().for_each(|failure| spans::record_failure(&span, failure));
        }
        done
    }

    async fn order<W: Work>(&self, work: W, span: Span) -> Result<W::Output, Failure> {
        self.actor.send(Order(work, span)).await?.map_err(|failure| match failure {
            Failure::Fatal(error) => Failure::Fatal(error.context(format!("model `{}`", self.name))),
            skip => skip,
        })
    }
}
