use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Effect, Failure, Firing, Group, Input, Kind, Kl, Loss, Outputs, Ports, Role, Sample, Sampling, broken,
};
use serde::Deserialize;

use super::{
    groups::{Rewarded, reference_log_probs, rewarded},
    optimiser::trainer,
};
use crate::{
    arithmetic::{advantages, by_group, is_constant, mean, scored},
    formula::variables::or_zero,
};

trainer! {
    /// GRPO and its kin. Each input is normalised on its own, and all go into one update of the model.
    pub struct Learner {
        learning_rate = 1e-6,
        loss: LossName = LossName::Dapo,
        /// Dr. GRPO's constant length.
        loss_length: Option<NonZeroUsize> = None,
        clip: Option<[f64; 2]> = None,
        kl: Option<KlOptions> = None,
        advantage_epsilon: f64 = 1e-6,
        /// Leaves truncated samples out of the loss. Their rewards still count in the group's mean.
        drop_truncated: bool = false,
        /// Asks for another task in place of one whose rewards are all constant.
        decline_constant: bool = false,
        /// The least reward at which a constant group is counted as a success.
        success: f64 = 0.5,
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LossName {
    Dapo,
    Grpo,
    DrGrpo,
    Gspo,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KlOptions {
    model: String,
    weight: f64,
    bias_correction: Option<bool>,
}

#[async_trait(?Send)]
impl Role for Learner {
    fn ports(&self) -> Ports {
        // These two read the trained model's settings or its tokenizer.
        let model = (self.kl.is_some() || self.loss == LossName::DrGrpo).then(|| self.model.clone());
        let more_models = self.kl.iter().map(|kl| kl.model.clone()).collect();
        let (clips_narrowly, has_minibatches) = (self.loss == LossName::Gspo, self.minibatch.is_some());
        Ports {
            model,
            more_models,
            clips_narrowly,
            has_minibatches,
            scores_as_drawn: true,
            ..self.training(Ports::default())
        }
        .other_inputs(Input::from(Kind::Rewards).gathering())
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let [low, high] = self.clip();
        let own = broken([
            (self.advantage_epsilon >= 0.0, "`advantage_epsilon` can't be negative"),
            (low <= 1.0 && high >= 1.0, "`clip` must be the ratio's bounds round 1, such as [0.8, 1.28]"),
            (self.loss_length.is_none() || self.loss == LossName::DrGrpo, "only `dr_grpo` has a `loss_length`"),
            (self.kl.iter().all(|kl| kl.weight >= 0.0), "`kl.weight` can't be negative"),
            (self.kl.iter().all(|kl| kl.model != self.model), "`kl.model` must be another model than the one trained"),
        ]);
        [self.optimiser_problems(), own].concat()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        if !self.has_turn(firing)? {
            return Ok(Vec::new());
        }
        let all: Vec<_> = firing.inputs.iter().map(|(port, value)| (port, rewarded(value))).collect();
        let each = || all.iter().flat_map(|(port, groups)| groups.iter().map(move |group| (*port, *group)));
        each().for_each(|(port, group)| self.count(firing, port, group));
        firing.metrics().total("groups", each().count() as f64);
        if self.decline_constant && each().all(|(_, (_, rewards))| is_constant(&scored(rewards))) {
            firing.stage(Effect::Decline);
            return Ok(Vec::new());
        }
        let mut batch = self.batch(&firing.episode, self.loss(firing)?);
        batch.optimiser.clip = self.clip();
        let (mut by_port, mut tokens) = (IndexMap::<String, Vec<f64>>::new(), IndexMap::<&String, f64>::new());
        for (port, rewarded @ (samples, rewards)) in each() {
            // A sample with no reward is no part of its group, and gets 0.
            let advantages =
                Vec::from_iter(by_group(samples, rewards, |scored| self.normalised(scored)).into_iter().map(or_zero));
            firing.metrics().mean(format!("{port}/abs_advantage"), advantages.iter().map(|advantage| advantage.abs()));
            let group = self.group(rewarded, &advantages)?;
            *tokens.entry(port).or_default() += group.iter().map(|(ids, _)| ids.output.len() as f64).sum::<f64>();
            batch.groups.push(group);
            by_port.entry(port.clone()).or_default().extend(advantages);
        }
        for (port, own) in &tokens {
            firing.metrics().total(format!("{port}/tokens"), *own);
            firing.metrics().share(format!("{port}/token_share"), *own, tokens.values().sum());
        }
        if let Some(kl) = &self.kl {
            // With no weight, it is only measured.
            batch.kl = Some(self.kl(firing, kl, &batch.groups).await?).filter(|kl| kl.weight > 0.0);
        }
        firing.stage(Effect::Learn { batch, advantages: by_port });
        Ok(Vec::new())
    }
}

impl Learner {
    fn clip(&self) -> [f64; 2] {
        self.clip.unwrap_or(if self.loss == LossName::Gspo { [0.9997, 1.0004] } else { [0.8, 1.28] })
    }

    fn loss(&self, firing: &Firing) -> Result<Loss> {
        Ok(match self.loss {
            LossName::Dapo => Loss::Dapo,
            LossName::Grpo => Loss::Grpo,
            LossName::Gspo => Loss::Gspo,
            LossName::DrGrpo => {
                let sampling = firing.sampling(Sampling { max_tokens: self.loss_length, ..Sampling::default() })?;
                Loss::DrGrpo { length: sampling.output_limit() }
            }
        })
    }

    fn normalised(&self, rewards: &[f64]) -> Vec<f64> {
        if self.loss != LossName::DrGrpo || is_constant(rewards) {
            return advantages(rewards, self.advantage_epsilon);
        }
        let mean = mean(rewards);
        rewards.iter().map(|reward| reward - mean).collect()
    }

    fn count(&self, firing: &Firing, port: &str, (samples, given): Rewarded) {
        let rewards = scored(given);
        let (is_constant, succeeds) = (is_constant(&rewards), mean(&rewards) >= self.success);
        let mut metrics = firing.metrics();
        metrics.mean(format!("{port}/unscored_share"), given.iter().map(|reward| reward.is_nan()));
        if self.drop_truncated {
            metrics.mean(format!("{port}/cut_off_share"), samples.iter().map(|sample| sample.truncated));
        }
        metrics.mean(format!("{port}/constant_share"), [is_constant]);
        metrics.mean(format!("{port}/all_succeed_share"), [is_constant && succeeds]);
        metrics.mean(format!("{port}/all_fail_share"), [is_constant && !succeeds]);
    }

    fn group(&self, (samples, rewards): Rewarded, advantages: &[f64]) -> Result<Group> {
        let is_left_out = |n: usize| rewards[n].is_nan() || (self.drop_truncated && samples[n].truncated);
        let kept = (0..advantages.len()).filter(|&n| !is_left_out(n));
        let ids = |sample: &Sample| sample.ids.clone().context("the samples have no token ids to train on");
        kept.map(|n| Ok((ids(&samples[n])?, advantages[n]))).collect()
    }

    async fn kl(&self, firing: &Firing, options: &KlOptions, groups: &[Group]) -> Result<Kl, Failure> {
        let KlOptions { model, weight, bias_correction } = options;
        let reference = reference_log_probs(firing, [&self.model, model], groups).await?;
        let samples = groups.iter().flatten().map(|(ids, _)| ids);
        let pairs = samples.flat_map(|ids| &ids.log_probs).zip(reference.iter().flatten());
        firing.metrics().mean("kl", pairs.map(|(&sampled, &reference)| Kl::estimate(sampled, reference)));
        Ok(Kl { weight: *weight, bias_correction: bias_correction.unwrap_or(true), reference })
    }
}
