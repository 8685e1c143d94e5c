//! What a learner stages, and what a model is then asked to do.

use std::sync::Arc;

use crate::Tokens;

/// The settings of one optimiser step.
#[derive(Clone, Copy, Debug)]
pub struct Optimiser {
    pub learning_rate: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    /// 0 turns gradient clipping off.
    pub max_grad_norm: f64,
    /// The bounds that the probability ratio is clipped to.
    pub clip: [f64; 2],
}

/// Samples that were normalised together, each with its advantage.
pub type Group = Vec<(Arc<Tokens>, f64)>;

/// One episode's part in a step.
#[derive(Clone, Debug)]
pub struct Lesson {
    pub groups: Vec<Group>,
    pub optimiser: Optimiser,
    /// Episodes per optimiser step. All of the step's, if absent.
    pub minibatch: Option<usize>,
}

/// One optimiser step. Its loss is divided by all the output tokens in `groups`.
#[derive(Clone, Debug)]
pub struct Update {
    pub groups: Vec<Group>,
    pub optimiser: Optimiser,
}

impl Update {
    /// Cuts a step's lessons, in slot order, into minibatches.
    pub(crate) fn minibatches(lessons: &[Lesson]) -> impl Iterator<Item = Self> {
        let size = lessons.first().and_then(|lesson| lesson.minibatch).unwrap_or(usize::MAX);
        lessons.chunks(size).map(|lessons| Self {
            groups: lessons.iter().flat_map(|lesson| lesson.groups.iter().cloned()).collect(),
            optimiser: lessons[0].optimiser,
        })
    }
}
