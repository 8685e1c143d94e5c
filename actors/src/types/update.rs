//! What a learner stages, and what a model is then asked to do.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::types::Tokens;

/// The settings of one optimiser step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Optimiser {
    pub learning_rate: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    /// 0 turns gradient clipping off.
    pub max_grad_norm: f64,
    /// PPO's clipping: the bounds on the probability ratio.
    #[serde(with = "as_bits")]
    pub clip: [f64; 2],
}

/// Training batches go between ranks as JSON, which has no infinity.
mod as_bits {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(bounds: &[f64; 2], serializer: S) -> Result<S::Ok, S::Error> {
        bounds.map(f64::to_bits).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<[f64; 2], D::Error> {
        Ok(<[u64; 2]>::deserialize(deserializer)?.map(f64::from_bits))
    }
}

/// Samples that were normalised together, each with its advantage.
pub type Group = Vec<(Arc<Tokens>, f64)>;

/// How tokens' losses are found and averaged. All but the last two clip the ratio to the sampler's probability.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Loss {
    /// The mean over all tokens.
    #[default]
    Dapo,
    /// The mean over samples of the mean over their tokens.
    Grpo,
    /// The sum over all tokens, as if every sample had this length.
    DrGrpo { length: usize },
    /// As `Grpo`, but a sample has one ratio: the geometric mean of its tokens'.
    Gspo,
    /// SFT: the mean over all tokens of their negative log-probability. The outputs were given, not sampled.
    CrossEntropy,
    /// The mean over pairs. Each group is a chosen output and then a rejected one, and the [`Kl`] has β as its weight.
    Dpo,
}

/// A penalty on each token for straying from another model.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kl {
    pub weight: f64,
    /// Multiplies the estimate by the token's ratio, which makes its gradient that of the reverse KL.
    pub bias_correction: bool,
    /// The other model's log-probabilities, for each sample of each group in turn.
    #[serde(skip)]
    pub reference: Vec<Vec<f32>>,
}

impl Kl {
    /// The k3 estimator, from one token.
    pub fn estimate(log_prob: f32, reference: f32) -> f64 {
        let difference = f64::from(reference) - f64::from(log_prob);
        difference.exp_m1() - difference
    }
}

/// One episode's part in a step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrainingBatch {
    /// Other ranks get the training batch without them, and so cut the same minibatches.
    #[serde(skip)]
    pub groups: Vec<Group>,
    pub optimiser: Optimiser,
    pub loss: Loss,
    pub kl: Option<Kl>,
    /// Episodes per optimiser step. All of the step's, if absent.
    pub minibatch: Option<usize>,
}

/// One optimiser step.
#[derive(Clone, Debug)]
pub struct Update {
    pub groups: Vec<Group>,
    pub optimiser: Optimiser,
    pub loss: Loss,
    pub kl: Option<Kl>,
    /// Whether an earlier step has changed the weights since its samples were drawn, as happens under `lag`.
    pub is_stale: bool,
}

impl Update {
    /// With the default loss, and no KL term.
    pub fn new(groups: Vec<Group>, optimiser: Optimiser) -> Self {
        Self { groups, optimiser, loss: Loss::default(), kl: None, is_stale: false }
    }

    /// Cuts a step's training batches, in slot order, into minibatches.
    pub(crate) fn minibatches(batches: &[TrainingBatch], is_stale: bool) -> impl Iterator<Item = Self> {
        let size = batches.first().and_then(|batch| batch.minibatch).unwrap_or(usize::MAX);
        batches.chunks(size).map(move |batches| Self {
            is_stale,
            groups: batches.iter().flat_map(|batch| batch.groups.iter().cloned()).collect(),
            optimiser: batches[0].optimiser,
            loss: batches[0].loss,
            kl: batches[0].kl.as_ref().map(|first| Kl {
                reference: batches.iter().flat_map(|batch| &batch.kl).flat_map(|kl| kl.reference.clone()).collect(),
                ..*first
            }),
        })
    }
}
