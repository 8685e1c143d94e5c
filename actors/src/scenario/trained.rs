//! Whose samples a model is trained on.

use super::{Scenario, Source};
use crate::role::Index;

impl Scenario {
    /// The node whose samples an output has an entry for.
    pub fn sampler<'a>(&'a self, source: &'a Source) -> Option<&'a str> {
        let node = &self.nodes[&source.node];
        match node.ports.outputs[source.output].2 {
            Index::Own | Index::Paired | Index::Replies => Some(&source.node),
            Index::Like(port) | Index::Crossed { rubrics: port, .. } => self.sampler(node.inputs.get(port)?),
            Index::Single | Index::SomeOf(_) | Index::AnswersOf(_) => None,
        }
    }

    /// Whether a learner trains on this node's samples.
    pub fn is_trained(&self, node: &str) -> bool {
        let learners = self.nodes.values().filter(|node| node.ports.trains.is_some());
        learners.flat_map(|learner| learner.inputs.values()).any(|source| self.sampler(source) == Some(node))
    }
}
