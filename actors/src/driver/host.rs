//! The host actor: joins a node's inputs, fires its role, and passes on values and skips.

use std::{cell::RefCell, collections::HashMap, panic::AssertUnwindSafe, rc::Rc, sync::Arc};

use actix::{Actor, Addr, Context, Handler, Message};
use anyhow::anyhow;
use futures::{FutureExt, future::join_all};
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
    types::{Each, Episode, FOR_EACH, Failure, Kind, Metrics, Skip, Value},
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
    /// A nested node's, for each task that it fired on.
    pub nested: Vec<(Arc<Episode>, Report)>,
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
        let senders = Vec::from_iter(parcels.iter().map(|parcel| parcel.sender.clone()));
        let inputs: Option<Vec<Value>> = parcels.into_iter().map(|parcel| parcel.value).collect();
        let (report, span) = match inputs {
            None => (self.blank_report(&episode), Span::none()),
            Some(inputs) if self.node.within.is_some() => {
                (self.work_on_each(&episode, inputs, &senders).await, Span::none())
            }
            Some(inputs) => self.work(&episode, inputs, &senders).await,
        };
        let outputs = report.outcome.as_ref().and_then(|outcome| outcome.as_ref().ok());
        for consumer in self.consumers.iter().filter(|consumer| consumer.node.fires(episode.held_out)) {
            let value = outputs.map(|outputs| outputs[consumer.output].clone());
            let parcel = Parcel { input: consumer.input, value, sender: span.clone() };
            consumer.host.do_send(Delivery { episode: episode.clone(), parcel: Some(parcel) });
        }
        // Nobody listens once the run has failed.
        _ = self.reports.send(report);
    }

    fn blank_report(&self, episode: &Episode) -> Report {
        let (episode, node, (effects, metrics, nested)) =
            ((episode.step, episode.slot), self.name.clone(), Default::default());
        Report { episode, node, outcome: None, effects, metrics, timing: None, nested }
    }

    /// Fires a nested node for each task that all its inputs have come for. What came from outside goes to them all.
    async fn work_on_each(&self, parent: &Episode, inputs: Vec<Value>, senders: &[Span]) -> Report {
        let for_each = self.node.inputs.get_index_of(FOR_EACH).map(|port| &inputs[port]);
        let tasks = for_each.or(inputs.iter().find(|value| value.kind() == Kind::Results)).expect("it is nested");
        let work = async |n: usize| {
            let episode = match tasks {
                Value::Tasks(all) => all[n].episode.clone(),
                Value::Each(each) => each.0[n].as_ref().map(|(episode, _)| episode.clone()),
                _ => None,
            }?;
            let own = |value: &Value| match value {
                Value::Each(each) => each.0[n].as_ref().map(|(_, value)| value.clone()),
                outer => Some(outer.clone()),
            };
            let (report, _) = self.work(&episode, inputs.iter().map(own).collect::<Option<_>>()?, senders).await;
            // A span ends when it was last left.
            drop(episode.span.enter());
            Some((episode, report))
        };
        let mut fired = join_all((0..tasks.entries()).map(work)).await;

        let (mut report, mut failures) = (self.blank_report(parent), Vec::new());
        for (episode, own) in fired.iter_mut().flatten() {
            report.metrics.absorb("", &own.metrics);
            report.metrics.mean("dropped_share", [matches!(own.outcome, Some(Err(_)))]);
            // Or a model could void its own episode by writing a task that can't be run.
            match own.outcome.take() {
                Some(Err(Failure::Fatal(error))) => {
                    failures.insert(0, error.context(format!("within task `{}`", episode.task.id)).into())
                }
                Some(Err(Failure::Skip(skip))) if !skip.may_be_the_prompts_doing() => {
                    failures.push(skip.clone().into());
                    own.outcome = Some(Err(skip.into()));
                }
                outcome => own.outcome = outcome,
            }
        }
        let each = |output: usize| {
            let sent = |(episode, own): &(Arc<Episode>, Report)| {
                Some((episode.clone(), own.outcome.as_ref()?.as_ref().ok()?[output].clone()))
            };
            Value::Each(Each(fired.iter().map(|fired| sent(fired.as_ref()?)).collect()))
        };
        report.outcome = Some(
            failures.into_iter().next().map_or_else(|| Ok((0..self.node.ports.outputs.len()).map(each).collect()), Err),
        );
        Report { nested: fired.into_iter().flatten().collect(), ..report }
    }

    /// Fires the role, and reports what came of it and what it took.
    async fn work(&self, episode: &Arc<Episode>, inputs: Vec<Value>, senders: &[Span]) -> (Report, Span) {
        let span = spans::firing(episode, &self.name, self.node.role_name);
        senders.iter().for_each(|sender| _ = span.follows_from(sender));
        let inputs: IndexMap<_, _> =
            self.node.inputs.keys().cloned().zip(inputs).filter(|(port, _)| port != FOR_EACH).collect();
        let shown = inputs.iter().filter_map(|(port, value)| match value {
            Value::Json(json) => Some((port.clone(), json.clone())),
            _ => self.node.ports.shown.contains(port).then(|| (port.clone(), value.shown().into())),
        });
        let (start, calls) = (Instant::now(), Rc::new(RefCell::default()));
        let models = self.models.iter().map(|(name, model)| (name.clone(), model.noting_calls_in(&calls)));
        let firing = Firing {
            episode: episode.clone(),
            shown: shown.collect(),
            inputs,
            is_trained: self.is_trained,
            has_steps: self.has_steps,
            node: self.name.clone(),
            models: Rc::new(models.collect()),
            meter: Default::default(),
            eval: self
                .eval
                .as_ref()
                .map(|eval| (self.node.ports.paired.is_empty().then_some(eval.n.get()), eval.sampling)),
            calls: Default::default(),
            effects: Default::default(),
            metrics: Default::default(),
        };
        let outcome = self.fire(&firing).instrument(span.clone()).await;
        let timing = Timing { period: Period::since(start), calls: calls.take() };
        let (whole, queued) = (timing.period.length(), timing.queued());
        if !span.is_disabled() {
            spans::record_times(&span, whole, queued);
            match &outcome {
                Ok(outputs) => spans::record_scores(&span, outputs),
                Err(failure) => spans::record_failure(&span, failure),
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
        let (outcome, timing, effects) = (Some(outcome), Some(timing), firing.effects.into_inner());
        (Report { outcome, timing, effects, metrics, ..self.blank_report(episode) }, span)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        if self.node.within.is_some() {
            let objection = |error| Failure::skip(Skip::UNFIT_TASK, format!("the task {error:#}"));
            self.node.role.check_task(&firing.episode.task).map_err(objection)?;
        }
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
