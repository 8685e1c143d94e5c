//! The host actor: joins a node's inputs, fires its role, and passes on values and skips.

use std::{cell::RefCell, collections::HashMap, panic::AssertUnwindSafe, rc::Rc, sync::Arc};

use actix::{Actor, Addr, Context, Handler, Message};
use anyhow::anyhow;
use futures::FutureExt;
use indexmap::IndexMap;
use tokio::{sync::mpsc::UnboundedSender, time::Instant};
use tracing::{Instrument, Span};

use crate::{
    model::Model,
    role::{Effect, Firing, Outputs},
    runtime::settle,
    scenario::{Eval, Node},
    telemetry::{
        spans,
        timing::{Period, Timing},
    },
    types::{Episode, Failure, Metrics, Value},
};

/// Gives a node one of its inputs. A node with no inputs gets one delivery with no parcel, to start it.
pub(crate) struct Delivery {
    pub episode: Arc<Episode>,
    pub parcel: Option<Parcel>,
}

pub(crate) struct Parcel {
    input: usize,
    /// Absent if the node before it skipped.
    value: Option<Value>,
    /// The firing that sent it.
    sender: Span,
}

impl Message for Delivery {
    type Result = ();
}

/// What a node tells the driver about an episode.
pub(crate) struct Report {
    /// Its step and its slot.
    pub episode: (u64, usize),
    pub node: Arc<str>,
    /// Absent if the node did not fire, because a node before it failed.
    pub outcome: Option<Result<Outputs, Failure>>,
    pub effects: Vec<Effect>,
    pub metrics: Metrics,
    /// Absent if the node did not fire.
    pub timing: Option<Timing>,
}

pub(crate) struct Consumer {
    pub output: usize,
    pub input: usize,
    pub node: Rc<Node>,
    pub host: Addr<Host>,
}

/// All that a firing needs from its host.
pub(crate) struct Wiring {
    pub name: Arc<str>,
    pub node: Rc<Node>,
    pub is_trained: bool,
    pub has_steps: bool,
    pub models: IndexMap<String, Model>,
    pub eval: Option<Arc<Eval>>,
    pub consumers: Vec<Consumer>,
    pub reports: UnboundedSender<Report>,
}

pub(crate) struct Host {
    wiring: Rc<Wiring>,
    /// The parcels that have come, by step and slot.
    waiting: HashMap<(u64, usize), Vec<Parcel>>,
}

impl Host {
    pub fn new(wiring: Wiring) -> Self {
        Self { wiring: Rc::new(wiring), waiting: HashMap::new() }
    }
}

impl Actor for Host {
    type Context = Context<Self>;
}

impl Handler<Delivery> for Host {
    type Result = ();

    fn handle(&mut self, Delivery { episode, parcel }: Delivery, _: &mut Self::Context) {
        settle::beat();
        let key = (episode.step, episode.slot);
        let mut parcels = self.waiting.remove(&key).unwrap_or_default();
        parcels.extend(parcel);
        if parcels.len() < self.wiring.node.inputs.len() {
            self.waiting.insert(key, parcels);
            return;
        }
        parcels.sort_by_key(|parcel| parcel.input);
        // Spawned, so that this node can work on many episodes at once.
        actix::spawn(settle::tracked(self.wiring.clone().handle(episode, parcels)));
    }
}

impl Wiring {
    async fn handle(self: Rc<Self>, episode: Arc<Episode>, parcels: Vec<Parcel>) {
        let (key, node) = ((episode.step, episode.slot), self.name.clone());
        let mut report = Report {
            episode: key,
            node,
            outcome: None,
            effects: Vec::new(),
            metrics: Metrics::default(),
            timing: None,
        };
        let mut span = Span::none();
        if parcels.iter().all(|parcel| parcel.value.is_some()) {
            span = spans::firing(&episode, &self.name, self.node.role_name);
            self.work(&episode, parcels, &span, &mut report).await;
        }
        let outputs = report.outcome.as_ref().and_then(|outcome| outcome.as_ref().ok());
        for consumer in self.consumers.iter().filter(|consumer| consumer.node.fires(episode.held_out)) {
            let value = outputs.map(|outputs| outputs[consumer.output].clone());
            let parcel = Parcel { input: consumer.input, value, sender: span.clone() };
            consumer.host.do_send(Delivery { episode: episode.clone(), parcel: Some(parcel) });
        }
        // Nobody listens once the run has failed.
        _ = self.reports.send(report);
    }

    /// Fires the role, and reports what came of it and what it took.
    async fn work(&self, episode: &Arc<Episode>, parcels: Vec<Parcel>, span: &Span, report: &mut Report) {
        parcels.iter().for_each(|parcel| _ = span.follows_from(&parcel.sender));
        let (start, calls) = (Instant::now(), Rc::new(RefCell::default()));
        let models = self.models.iter().map(|(name, model)| (name.clone(), model.noting_calls_in(&calls)));
        let firing = Firing {
            episode: episode.clone(),
            inputs: self.node.inputs.keys().cloned().zip(parcels.into_iter().flat_map(|parcel| parcel.value)).collect(),
            is_trained: self.is_trained,
            has_steps: self.has_steps,
            node: self.name.clone(),
            models: Rc::new(models.collect()),
            meter: Default::default(),
            eval: self.eval.as_ref().map(|eval| (eval.n.get(), eval.sampling)),
            calls: Default::default(),
            effects: Default::default(),
            metrics: Default::default(),
        };
        let outcome = self.fire(&firing).instrument(span.clone()).await;
        let timing = Timing { period: Period::since(start), calls: calls.take() };
        let (whole, queued) = (timing.period.length(), timing.queued());
        if !span.is_disabled() {
            spans::record_times(span, whole, queued);
            match &outcome {
                Ok(outputs) => spans::record_scores(span, outputs),
                Err(failure) => spans::record_failure(span, failure),
            }
        }

        let mut metrics = firing.metrics.into_inner();
        for value in outcome.iter().flatten() {
            match value {
                Value::Samples(samples) if samples.iter().any(|sample| sample.true_quality.is_some()) => {
                    metrics.mean("true_quality", samples.iter().filter_map(|sample| sample.true_quality));
                }
                _ => {}
            }
        }
        metrics.total("seconds", whole.as_secs_f64());
        if !self.models.is_empty() {
            metrics.total("queue_seconds", queued.as_secs_f64());
            let mut usage = *firing.meter.lock();
            timing.calls.iter().for_each(|call| usage += call.usage());
            usage.tally(&mut metrics);
        }
        (report.outcome, report.timing) = (Some(outcome), Some(timing));
        (report.effects, report.metrics) = (firing.effects.into_inner(), metrics);
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let outputs =
            AssertUnwindSafe(self.node.role.fire(firing)).catch_unwind().await.map_err(Failure::from_panic)??;
        let sent: Vec<_> = outputs.iter().map(Value::kind).collect();
        let declared: Vec<_> = self.node.ports.outputs.iter().map(|(_, kind, _)| *kind).collect();
        if sent != declared {
            return Err(anyhow!("sent {sent:?}, but its ports declare {declared:?}").into());
        }
        Ok(outputs)
    }
}
