use std::{f64::consts::PI, num::NonZeroUsize};

use anyhow::{Context, Result};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Effect, Episode, Failure, Firing, Group, Kind, Lesson, Optimiser, Outputs, Ports, RewardGroup, Role, Sample, Value,
};
use serde::Deserialize;

use crate::arithmetic::{advantages, is_constant};

/// GRPO. Each input is normalised on its own, and all go into one update of the model.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Learner {
    model: String,
    learning_rate: f64,
    schedule: Schedule,
    warmup_steps: u64,
    betas: [f64; 2],
    adam_epsilon: f64,
    weight_decay: f64,
    max_grad_norm: f64,
    clip: [f64; 2],
    advantage_epsilon: f64,
    /// Episodes per optimiser step.
    minibatch: Option<NonZeroUsize>,
    /// Leaves truncated samples out of the loss. Their rewards still count in the group's mean.
    drop_truncated: bool,
    /// Asks for another task in place of one whose rewards are all constant.
    decline_constant: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Schedule {
    Constant,
    Linear,
    Cosine,
}

impl Default for Learner {
    fn default() -> Self {
        Self {
            model: "policy".into(),
            learning_rate: 1e-6,
            schedule: Schedule::Constant,
            warmup_steps: 0,
            betas: [0.9, 0.999],
            adam_epsilon: 1e-8,
            weight_decay: 0.0,
            max_grad_norm: 1.0,
            clip: [0.8, 1.28],
            advantage_epsilon: 1e-6,
            minibatch: None,
            drop_truncated: false,
            decline_constant: false,
        }
    }
}

#[async_trait(?Send)]
impl Role for Learner {
    fn ports(&self) -> Ports {
        Ports { trains: Some(self.model.clone()), sink: true, ..Ports::default() }.other_inputs(Kind::Rewards)
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let rules = [
            (self.learning_rate >= 0.0, "`learning_rate` can't be negative"),
            (self.weight_decay >= 0.0, "`weight_decay` can't be negative"),
            (self.max_grad_norm >= 0.0, "`max_grad_norm` can't be negative"),
            (self.advantage_epsilon >= 0.0, "`advantage_epsilon` can't be negative"),
            (self.adam_epsilon > 0.0, "`adam_epsilon` must be above 0"),
            (self.betas.iter().all(|beta| (0.0..1.0).contains(beta)), "`betas` must be at least 0 and below 1"),
            (
                self.clip[0] <= 1.0 && self.clip[1] >= 1.0,
                "`clip` must be the ratio's bounds round 1, such as [0.8, 1.28]",
            ),
        ];
        rules.into_iter().filter(|(holds, _)| !holds).map(|(_, rule)| rule.into()).collect()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let rewards = firing.inputs.iter().filter_map(|(port, value)| match value {
            Value::Rewards(group) => Some((port, group)),
            _ => None,
        });
        if self.decline_constant && rewards.clone().all(|(_, group)| is_constant(&group.rewards)) {
            firing.stage(Effect::Decline);
            return Ok(Vec::new());
        }
        let mut lesson = Lesson {
            groups: Vec::new(),
            optimiser: self.optimiser(&firing.episode),
            minibatch: self.minibatch.map(usize::from),
        };
        let mut by_port = IndexMap::new();
        for (port, rewards) in rewards {
            let advantages = advantages(&rewards.rewards, self.advantage_epsilon);
            let group = self.group(rewards, &advantages)?;
            let mut metrics = firing.metrics();
            metrics.mean(format!("{port}/constant_share"), [is_constant(&rewards.rewards)]);
            metrics.mean(format!("{port}/abs_advantage"), advantages.iter().map(|advantage| advantage.abs()));
            metrics.total(format!("{port}/tokens"), group.iter().map(|(ids, _)| ids.output.len() as f64).sum());
            lesson.groups.push(group);
            by_port.insert(port.clone(), advantages);
        }
        firing.stage(Effect::Learn { lesson, advantages: by_port });
        Ok(Vec::new())
    }
}

impl Learner {
    fn group(&self, rewards: &RewardGroup, advantages: &[f64]) -> Result<Group> {
        let kept =
            rewards.samples.iter().zip(advantages).filter(|(sample, _)| !(self.drop_truncated && sample.truncated));
        let ids = |sample: &Sample| sample.ids.clone().context("the samples have no token ids to train on");
        kept.map(|(sample, &advantage)| Ok((ids(sample)?, advantage))).collect()
    }

    fn optimiser(&self, episode: &Episode) -> Optimiser {
        let warmed = (episode.step as f64 / self.warmup_steps.max(1) as f64).min(1.0);
        let decayed = match self.schedule {
            Schedule::Constant => 1.0,
            Schedule::Linear => 1.0 - episode.progress,
            Schedule::Cosine => (1.0 + (PI * episode.progress).cos()) / 2.0,
        };
        Optimiser {
            learning_rate: self.learning_rate * warmed * decayed,
            betas: self.betas,
            epsilon: self.adam_epsilon,
            weight_decay: self.weight_decay,
            max_grad_norm: self.max_grad_norm,
            clip: self.clip,
        }
    }
}
