//! The options that every role which trains a model has.

use std::f64::consts::PI;

use rubrium_actors::Episode;
use serde::Deserialize;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    Constant,
    Linear,
    Cosine,
}

impl Schedule {
    /// The share of the full learning rate that an episode's step has.
    pub fn share(self, warmup_steps: u64, episode: &Episode) -> f64 {
        let warmed = (episode.step as f64 / warmup_steps.max(1) as f64).min(1.0);
        let decayed = match self {
            Self::Constant => 1.0,
            Self::Linear => 1.0 - episode.progress,
            Self::Cosine => (1.0 + (PI * episode.progress).cos()) / 2.0,
        };
        warmed * decayed
    }
}

/// Declares a role with these options beside its own. With serde's `flatten`, a bad key would lose its name and its
/// suggestion.
macro_rules! trainer {
    (
        $(#[$about:meta])*
        pub struct $role:ident {
            learning_rate = $rate:expr,
            $($(#[$doc:meta])* $key:ident: $type:ty = $default:expr,)*
        }
    ) => {
        $(#[$about])*
        #[derive(serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $role {
            model: String,
            learning_rate: f64,
            schedule: super::optimiser::Schedule,
            warmup_steps: u64,
            betas: [f64; 2],
            adam_epsilon: f64,
            weight_decay: f64,
            max_grad_norm: f64,
            /// Episodes per optimiser step.
            minibatch: Option<std::num::NonZeroUsize>,
            /// It trains only on the steps and tasks for which this holds.
            when: Option<crate::formula::Formula>,
            $($(#[$doc])* $key: $type,)*
        }

        impl Default for $role {
            fn default() -> Self {
                Self {
                    model: "policy".into(),
                    learning_rate: $rate,
                    schedule: super::optimiser::Schedule::Constant,
                    warmup_steps: 0,
                    betas: [0.9, 0.999],
                    adam_epsilon: 1e-8,
                    weight_decay: 0.0,
                    max_grad_norm: 1.0,
                    minibatch: None,
                    when: None,
                    $($key: $default,)*
                }
            }
        }

        impl $role {
            fn training(&self, ports: rubrium_actors::Ports) -> rubrium_actors::Ports {
                let clips_gradient = self.max_grad_norm > 0.0;
                rubrium_actors::Ports { trains: Some(self.model.clone()), clips_gradient, sink: true, ..ports }
            }

            fn optimiser_problems(&self) -> Vec<String> {
                let known = crate::formula::variables::CONTEXT.map(|(name, _)| name);
                let unknown = self.when.iter().flat_map(|when| when.unknown_variables(&known));
                unknown.chain(rubrium_actors::broken([
                    (self.learning_rate >= 0.0, "`learning_rate` can't be negative"),
                    (self.weight_decay >= 0.0, "`weight_decay` can't be negative"),
                    (self.max_grad_norm >= 0.0, "`max_grad_norm` can't be negative"),
                    (self.adam_epsilon > 0.0, "`adam_epsilon` must be above 0"),
                    (self.betas.iter().all(|beta| (0.0..1.0).contains(beta)), "`betas` must be at least 0 and below 1"),
                ])).collect()
            }

            fn has_turn(&self, firing: &rubrium_actors::Firing) -> anyhow::Result<bool> {
                let Some(when) = &self.when else { return Ok(true) };
                let variables = minijinja::Value::from_pairs(crate::formula::variables::context(&firing.episode));
                let has_turn = anyhow::Context::context(when.evaluate(variables), "`when` failed")? != 0.0;
                firing.metrics().mean("turn", [has_turn]);
                Ok(has_turn)
            }

            /// With no groups yet, and no clipping of the ratio.
            fn batch(&self, episode: &rubrium_actors::Episode, loss: rubrium_actors::Loss) -> rubrium_actors::TrainingBatch {
                let optimiser = rubrium_actors::Optimiser {
                    learning_rate: self.learning_rate * self.schedule.share(self.warmup_steps, episode),
                    betas: self.betas,
                    epsilon: self.adam_epsilon,
                    weight_decay: self.weight_decay,
                    max_grad_norm: self.max_grad_norm,
                    clip: [0.0, f64::INFINITY],
                };
                let minibatch = self.minibatch.map(usize::from);
                rubrium_actors::TrainingBatch { groups: Vec::new(), optimiser, loss, kl: None, minibatch }
            }
        }
    };
}
pub(super) use trainer;
