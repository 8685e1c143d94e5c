//! Asks one of a scenario's models for answers, outside any run.

use std::{rc::Rc, sync::Arc};

use anyhow::Result;
use futures::future::join_all;

use super::models::load_alone;
use crate::{
    model::Policy,
    runtime::clock,
    scenario::Scenario,
    types::{Draw, Episode, Failure, Request, Sample, Sampling, Task},
};

pub struct Sampler {
    policy: Rc<dyn Policy>,
    sampling: Sampling,
    seed: u64,
    /// How many tasks it has been given, so that each has a seed of its own.
    asked: usize,
}

impl Sampler {
    /// Keeps the model loaded for as long as `work` takes.
    pub fn with<T>(scenario: &Scenario, model: &str, work: impl AsyncFnOnce(&mut Self) -> Result<T>) -> Result<T> {
        clock::block_on(false, async {
            let (policy, sampling) = (load_alone(scenario, model).await?, scenario.models[model].sampling);
            work(&mut Self { policy, sampling, seed: scenario.run.seed, asked: 0 }).await
        })
    }

    /// `n` answers to each task. They are all sampled together.
    pub async fn answer(&mut self, tasks: &[Arc<Task>], n: usize) -> Vec<Result<Vec<Sample>, Failure>> {
        let request = |(task, slot): (&Arc<Task>, usize)| {
            Request::for_answer(Episode::outside_run(task.clone(), slot, self.seed), "reasoner")
        };
        let requests = Vec::from_iter(tasks.iter().zip(self.asked..).map(request));
        self.asked += tasks.len();
        let draw = Draw { n, sampling: self.sampling, grammar: None };
        join_all(requests.iter().map(|request| self.policy.sample(request, &draw))).await
    }
}
