//! Lets each model object to how the nodes would draw samples.

use indexmap::IndexSet;

use super::Scenario;
use crate::{model::Demand, types::ValidationErrors};

impl Scenario {
    pub(super) fn check_demands(&self) -> Result<(), ValidationErrors> {
        let mut errors = ValidationErrors::default();
        for (name, node) in self.nodes.iter().filter(|(_, node)| node.ports.trains.is_none() && !node.ports.judges) {
            let Some(writer) = &node.ports.model else { continue };
            let learners = self.nodes.values().filter(|learner| {
                let is_fed = learner.inputs.values().any(|source| self.sampler(source) == Some(name));
                is_fed && learner.ports.scores_as_drawn && learner.ports.trains.as_ref() == Some(writer)
            });
            let scorers = learners.flat_map(|learner| learner.ports.trains.iter().chain(&learner.ports.more_models));
            let (has_grammar, own) = (node.ports.has_grammar, node.ports.sampling.or(self.models[writer].sampling));
            let drawn = self.settings(node, writer).map(|sampling| (writer, sampling, false));
            let mut found = IndexSet::new();
            for (model, sampling, is_scored) in drawn.chain(scorers.map(|scorer| (scorer, own, true))) {
                let objections = self.models[model].policy.objections(Demand { sampling, has_grammar, is_scored });
                found.extend(objections.iter().map(|objection| format!("the model `{model}` {objection}")));
            }
            found.iter().for_each(|objection| errors.add(format!("nodes.{name}"), objection));
        }
        if errors.is_empty() { Ok(()) } else { Err(errors) }
    }
}
