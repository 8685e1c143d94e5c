//! What the processes of a run tell each other. A single process goes the same way, with nobody to tell.

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value as Json, json};

use super::outcome::Outcome;
use crate::{
    checkpoint::{Checkpoints, State, differences},
    runtime::Peers,
    types::Budget,
};

/// Why a rank gave up its episodes.
#[derive(Serialize, Deserialize)]
pub(super) enum Halt {
    Failed(String),
    Asked,
    OverBudget,
}

pub(super) struct Ranks<'a> {
    peers: Option<&'a dyn Peers>,
    pub budget: Budget,
    max_cost: Option<f64>,
    /// By the run before these processes.
    spent_earlier: f64,
    /// By the other ranks, when last heard of.
    spent_by_others: f64,
}

impl<'a> Ranks<'a> {
    pub fn new(peers: Option<&'a dyn Peers>, max_cost: Option<f64>) -> Self {
        Self { peers, budget: Budget::default(), max_cost, spent_earlier: 0.0, spent_by_others: 0.0 }
    }

    fn size(&self) -> usize {
        self.peers.map_or(1, Peers::size)
    }

    /// Data parallel: slots go to the ranks in turn. The first rank also writes the run's folder.
    pub fn owns(&self, slot: usize) -> bool {
        slot % self.size() == self.peers.map_or(0, Peers::rank)
    }

    /// Each rank's value, in their order.
    pub fn all_gather_object<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let Some(peers) = self.peers else { return Ok(vec![own]) };
        let sent = peers.all_gather_object(&serde_json::to_vec(&own)?)?;
        let mut all = sent.iter().map(|sent| serde_json::from_slice(sent)).collect::<Result<Vec<T>, _>>()?;
        // It may hold more than was sent.
        all[peers.rank()] = own;
        Ok(all)
    }

    /// Each rank's value, in their order. If any has failed, all end with the cause.
    pub fn all_gather_results<T: Serialize + DeserializeOwned>(&self, own: Result<T>) -> Result<Vec<T>> {
        let told = self.all_gather_object(own.as_ref().err().map(|error| format!("{error:#}")));
        let own = own?;
        match told?.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?))) {
            Some((rank, error)) => bail!("rank {rank}: {error}"),
            None => self.all_gather_object(own),
        }
    }

    /// The first rank does `work`, while the others wait to hear how it went.
    pub fn lead<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        let done = self.owns(0).then(work).transpose();
        let told = self.all_gather_object(done.as_ref().err().map(|error| format!("{error:#}")));
        let done = done?;
        told?.swap_remove(0).map_or(Ok(done), |error| Err(anyhow!(error)))
    }

    /// Checks the last checkpoint's hashes. Its files are dealt round.
    pub fn verify(&self, checkpoints: &Checkpoints) -> Result<()> {
        let seen = self.all_gather_object(checkpoints.steps())?;
        if let Some(rank) = seen.iter().position(|steps| *steps != seen[0]) {
            bail!("rank {rank} sees other checkpoints than rank 0, but all must see the same --out");
        }
        let verify = |step| self.all_gather_results(checkpoints.verify_share(step, |file| self.owns(file))).map(drop);
        checkpoints.verify_latest(&seen[0], verify)
    }

    /// Refuses ranks that were not all given one scenario, one set of tasks and one folder.
    pub fn agree(&self, state: &State) -> Result<()> {
        let view = json!({ "scenario": state.scenario, "tasks": state.data, "checkpoint": state.step });
        let views: Vec<Json> = self.all_gather_object(view)?;
        if let Some(rank) = views.iter().position(|view| *view != views[0]) {
            let keys = differences(&views[0], &views[rank], &[], &Default::default());
            bail!("rank {rank} differs from rank 0 in {}", keys.join(", "));
        }
        Ok(())
    }

    /// Every rank's outcomes in slot order, or the first rank's halt.
    pub fn pool(&mut self, own: Result<Vec<Outcome>, Halt>) -> Result<Result<Vec<Outcome>, Halt>> {
        let spent = self.budget.spent();
        let (shares, costs): (Vec<_>, Vec<f64>) = self.all_gather_object((own, spent))?.into_iter().unzip();
        self.spent_by_others = costs.iter().sum::<f64>() - spent;
        self.share_budget();
        Ok(shares.into_iter().collect::<Result<Vec<_>, _>>().map(|shares| {
            let mut outcomes: Vec<Outcome> = shares.into_iter().flatten().collect();
            outcomes.sort_by_key(|outcome| outcome.record.slot);
            outcomes
        }))
    }

    pub fn begin_spending(&mut self, spent_earlier: f64) {
        self.spent_earlier = spent_earlier;
        self.share_budget();
    }

    pub fn spent(&self) -> f64 {
        self.spent_earlier + self.spent_by_others + self.budget.spent()
    }

    /// Until they next meet, each rank may spend its share of what is left.
    fn share_budget(&self) {
        if let Some(most) = self.max_cost {
            self.budget.allow((most - self.spent()) / self.size() as f64);
        }
    }
}
