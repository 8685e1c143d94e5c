//! Puts tasks in a store, and draws them from it.

use anyhow::Context;
use async_trait::async_trait;
use indexmap::IndexMap;
use rand::{SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use rubrium_actors::{Bank, Effect, Failure, Firing, Index, Input, Kind, NestedTask, Outputs, Ports, Role};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deposit {
    store: String,
}

#[async_trait(?Send)]
impl Role for Deposit {
    fn ports(&self) -> Ports {
        Ports { store: Some(self.store.clone()), sink: true, ..Ports::default() }
            .input("tasks", Input::from(Kind::Tasks).aligned())
            .input("keep", Input::any_of(&[Kind::Scores, Kind::Rewards]).optional().aligned())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let tasks = firing.tasks("tasks").context("no tasks")?.iter().enumerate();
        let kept = tasks.filter(|(n, _)| firing.numbers("keep").is_none_or(|keep| keep[*n] > 0.0));
        kept.filter_map(|(_, one)| one.task.clone()).for_each(|task| firing.stage(Effect::Bank(task)));
        Ok(Vec::new())
    }
}

/// Sends `n` of the store's tasks at random, or all if it has no more.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Withdraw {
    store: String,
    n: usize,
}

#[async_trait(?Send)]
impl Role for Withdraw {
    fn ports(&self) -> Ports {
        Ports { store: Some(self.store.clone()), ..Ports::default() }.output("tasks", Kind::Tasks, Index::Own)
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        NestedTask::fan_out_problems(self.n)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let held = Vec::from_iter(firing.episode.banks.get(&self.store).into_iter().flat_map(Bank::tasks));
        firing.metrics().mean("held", [held.len() as f64]);
        let drawn = held.sample(&mut ChaCha8Rng::seed_from_u64(firing.seed()), self.n);
        Ok(vec![firing.nest(drawn.map(|&task| Some(task.clone())).collect())])
    }
}
