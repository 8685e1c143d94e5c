use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Effect, Failure, Firing, Group, Input, Kind, Kl, Loss, Outputs, Ports, Role, Sampling, Task, Tokens, broken,
};

use super::{
    groups::{Rewarded, reference_log_probs, rewarded},
    optimiser::trainer,
};
use crate::arithmetic::{is_constant, scored};

trainer! {
    /// Direct preference optimisation (DPO), on each group's best and worst, or on the task's own pair.
    pub struct Dpo {
        learning_rate = 1e-6,
        reference: String = "initial".into(),
        beta: f64 = 0.1,
        /// Takes the task's `chosen` and `rejected`, in place of inputs.
        preference: bool = false,
    }
}

#[async_trait(?Send)]
impl Role for Dpo {
    fn ports(&self) -> Ports {
        let (model, more_models) = (Some(self.model.clone()), vec![self.reference.clone()]);
        self.training(Ports { model, more_models, ..Ports::default() })
            .other_inputs(Input::from(Kind::Rewards).optional().gathering())
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let own = broken([
            (self.beta > 0.0, "`beta` must be above 0"),
            (self.reference != self.model, "`reference` must be another model than the one trained"),
            (
                self.preference == inputs.is_empty(),
                "it needs either rewards to make pairs from, or `preference = true`",
            ),
        ]);
        [self.optimiser_problems(), own].concat()
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        ensure!(!self.preference || task.preference.is_some(), "has no `chosen` and `rejected`, or `winner`");
        Ok(())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        if !self.has_turn(firing)? {
            return Ok(Vec::new());
        }
        let (mut batch, mut by_port) = (self.batch(&firing.episode, Loss::Dpo), IndexMap::<String, Vec<f64>>::new());
        if self.preference {
            batch.groups.push(given_pair(firing)?);
        }
        for (port, value) in &firing.inputs {
            for group @ (samples, _) in rewarded(value) {
                let (ends, mut signs) = (best_and_worst(group), vec![0.0; samples.len()]);
                firing.metrics().mean(format!("{port}/tied_share"), [ends.is_none()]);
                if let Some([best, worst]) = ends {
                    (signs[best], signs[worst]) = (1.0, -1.0);
                    let ids = |n: usize| samples[n].ids.as_deref().context("the samples have no token ids to train on");
                    batch.groups.push(pair([ids(best)?, ids(worst)?].map(Tokens::clone)));
                }
                by_port.entry(port.clone()).or_default().extend(signs);
            }
        }
        firing.metrics().total("groups", batch.groups.len() as f64);
        let reference = reference_log_probs(firing, [&self.model, &self.reference], &batch.groups).await?;
        batch.kl = Some(Kl { weight: self.beta, bias_correction: false, reference });
        firing.stage(Effect::Learn { batch, advantages: by_port });
        Ok(Vec::new())
    }
}

/// The first of equals. Absent if all are equal.
fn best_and_worst((_, rewards): Rewarded) -> Option<[usize; 2]> {
    let present = || (0..rewards.len()).filter(|&n| !rewards[n].is_nan());
    let first = |sign: f64| present().min_by(|&a, &b| (sign * rewards[a]).total_cmp(&(sign * rewards[b])));
    (!is_constant(&scored(rewards))).then_some([first(-1.0)?, first(1.0)?])
}

/// The loss is of the model's own probabilities, whatever temperature or grammar the outputs were drawn under.
fn pair([chosen, rejected]: [Tokens; 2]) -> Group {
    let half = |(ids, sign): (Tokens, f64)| {
        (Arc::new(Tokens { later: ids.later, ..Tokens::given(ids.prompt, ids.output) }), sign)
    };
    [(chosen, 1.0), (rejected, -1.0)].map(half).into()
}

fn given_pair(firing: &Firing) -> Result<Group> {
    let tokenizer = firing.tokenizer().context("this type of model has no tokenizer to encode the task's pair")?;
    let (task, thinking) = (&firing.episode.task, firing.sampling(Sampling::default())?.thinking);
    let encode = |answer: &String| {
        tokenizer.example(&task.messages, answer, thinking).map(|[prompt, output]| Tokens::given(prompt.into(), output))
    };
    let [chosen, rejected] = task.preference.as_ref().context("the task has no pair")?;
    Ok(pair([encode(chosen)?, encode(rejected)?]))
}
