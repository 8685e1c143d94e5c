//! The host actor: joins a node's inputs, fires its role, and passes on values and skips.

use std::{collections::HashMap, panic::AssertUnwindSafe, rc::Rc, sync::Arc};

use actix::{Actor, Addr, Context, Handler, Message};
use anyhow::anyhow;
use futures::FutureExt;
use indexmap::IndexMap;
use tokio::sync::mpsc::UnboundedSender;
use tracing::{Instrument, field, info_span};

use crate::{
    Effect, Episode, Failure, Firing, Metrics, Outputs, Value,
    model::Model,
    scenario::{Eval, Node},
    settle,
};

/// Gives a node one of its inputs. A node with no inputs gets one delivery with no parcel, to start it.
pub(crate) struct Delivery {
    pub episode: Arc<Episode>,
    /// The input's position, and its value unless the node before it skipped.
    pub parcel: Option<(usize, Option<Value>)>,
}

impl Message for Delivery {
    type Result = ();
}

/// What a node tells the driver about an episode.
pub(crate) struct Report {
    pub slot: usize,
    pub node: Arc<str>,
    /// Absent if the node did not fire, because a node before it failed.
    pub outcome: Option<Result<Outputs, Failure>>,
    pub effects: Vec<Effect>,
    pub metrics: Metrics,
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
    pub models: Rc<IndexMap<String, Model>>,
    pub eval: Option<Arc<Eval>>,
    pub consumers: Vec<Consumer>,
    pub reports: UnboundedSender<Report>,
}

pub(crate) struct Host {
    wiring: Rc<Wiring>,
    /// The parcels that have come, by slot.
    waiting: HashMap<usize, Vec<(usize, Option<Value>)>>,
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
        let mut parcels = self.waiting.remove(&episode.slot).unwrap_or_default();
        parcels.extend(parcel);
        if parcels.len() < self.wiring.node.inputs.len() {
            self.waiting.insert(episode.slot, parcels);
            return;
        }
        parcels.sort_by_key(|(input, _)| *input);
        let values = parcels.into_iter().map(|(_, value)| value).collect();
        // Spawned, so that this node can work on many episodes at once.
        actix::spawn(settle::tracked(self.wiring.clone().handle(episode, values)));
    }
}

impl Wiring {
    async fn handle(self: Rc<Self>, episode: Arc<Episode>, values: Option<Vec<Value>>) {
        let firing = Firing {
            episode: episode.clone(),
            inputs: self.node.inputs.keys().cloned().zip(values.iter().flatten().cloned()).collect(),
            node: self.name.clone(),
            models: self.models.clone(),
            meter: Default::default(),
            eval: self.eval.clone(),
            calls: Default::default(),
            effects: Default::default(),
            metrics: Default::default(),
        };
        let outcome = match values {
            Some(_) => Some(self.fire(&firing).await),
            None => None,
        };
        let outputs = outcome.as_ref().and_then(|outcome| outcome.as_ref().ok());
        for consumer in self.consumers.iter().filter(|consumer| consumer.node.fires(episode.held_out)) {
            let value = outputs.map(|outputs| outputs[consumer.output].clone());
            consumer.host.do_send(Delivery { episode: episode.clone(), parcel: Some((consumer.input, value)) });
        }
        if !self.models.is_empty() {
            firing.meter.lock().tally(&mut firing.metrics());
        }
        let (effects, metrics) = (firing.effects.into_inner(), firing.metrics.into_inner());
        // Nobody listens once the run has failed.
        _ = self.reports.send(Report { slot: episode.slot, node: self.name.clone(), outcome, effects, metrics });
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let span = info_span!(
            parent: &firing.episode.span,
            "firing",
            otel.name = &*self.name,
            node = &*self.name,
            role = self.node.role_name,
            skip = field::Empty,
        );
        let fired = AssertUnwindSafe(self.node.role.fire(firing)).catch_unwind().instrument(span.clone()).await;
        let outputs = fired.map_err(Failure::from_panic)?.inspect_err(|failure| {
            if let Failure::Skip(skip) = failure {
                span.record("skip", skip.cause);
            }
        })?;
        let sent: Vec<_> = outputs.iter().map(Value::kind).collect();
        let declared: Vec<_> = self.node.ports.outputs.iter().map(|(_, kind, _)| *kind).collect();
        if sent != declared {
            return Err(anyhow!("sent {sent:?}, but its ports declare {declared:?}").into());
        }
        Ok(outputs)
    }
}
