//! How long a model's sequences may be, going by what the nodes ask of it.

use super::{Node, Scenario};
use crate::types::{Kind, Sampling};

/// A prompt with no `max_prompt_tokens` is taken to be this long, beside the outputs that it shows.
const USUAL_PROMPT: usize = 1024;

impl Scenario {
    /// The most tokens to expect in a prompt and its output together.
    pub(crate) fn longest_sequence(&self, model: &str) -> usize {
        // A learner has its reference score the trained model's sequences.
        let scored = self.asking(model).filter_map(|node| node.ports.trains.as_deref());
        scored.chain([model]).map(|model| self.longest_prompted(model)).max().unwrap_or_default()
    }

    fn longest_prompted(&self, model: &str) -> usize {
        // A node that learns from other nodes' samples has no prompts of its own.
        let is_prompting = |node: &&Node| node.ports.trains.is_none() || self.inputs(node, Kind::Rewards).count() == 0;
        let lengths = self.asking(model).filter(is_prompting).flat_map(|node| {
            let shown = self.inputs(node, Kind::Samples).map(|source| self.longest_output(source));
            let usual = shown.fold(USUAL_PROMPT + history(node), usize::saturating_add);
            self.settings(node, model).map(move |sampling| {
                sampling.max_prompt_tokens.map_or(usual, usize::from).saturating_add(sampling.output_limit())
            })
        });
        lengths.max().unwrap_or_default()
    }

    fn longest_output(&self, node: &Node) -> usize {
        let settings = node.ports.model.iter().flat_map(|model| self.settings(node, model));
        settings.map(|sampling| sampling.output_limit()).max().unwrap_or_default() + history(node)
    }

    fn asking(&self, model: &str) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(AsRef::as_ref).filter(move |node: &&Node| node.ports.models().any(|name| name == model))
    }

    /// The nodes that send it values of this kind.
    fn inputs(&self, node: &Node, kind: Kind) -> impl Iterator<Item = &Node> {
        let sources = node.inputs.values().map(|source| (&*self.nodes[&source.node], source.output));
        sources.filter(move |(from, output)| from.ports.outputs[*output].1 == kind).map(|(from, _)| from)
    }

    /// Those that it asks with in steps, and on held-out tasks.
    pub(super) fn settings(&self, node: &Node, model: &str) -> impl Iterator<Item = Sampling> + use<> {
        let own = node.ports.sampling.or(self.models[model].sampling);
        let eval = self.eval.as_ref().filter(|_| node.ports.answers).map(|eval| eval.sampling);
        let held_out = eval.unwrap_or_default().or(own);
        [node.in_steps.then_some(own), node.in_eval.then_some(held_out)].into_iter().flatten()
    }
}

/// Each earlier turn of a conversation is taken to add as much as a prompt has.
fn history(node: &Node) -> usize {
    node.ports.earlier_turns * USUAL_PROMPT
}
