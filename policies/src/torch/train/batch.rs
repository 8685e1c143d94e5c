//! Packs an update's samples into prefix trees that each fit one pass.

use rubrium_actors::{Group, Tokens};

use crate::torch::tree::PrefixTree;

#[derive(Default)]
pub struct MicroBatch<'a> {
    pub tree: PrefixTree,
    pub samples: Vec<Placed<'a>>,
}

pub struct Placed<'a> {
    pub tokens: &'a Tokens,
    pub advantage: f64,
    /// For each output token, the node that predicts it.
    pub nodes: Vec<usize>,
}

/// The last token predicts nothing, so it is not computed.
fn inputs(tokens: &Tokens) -> Vec<u32> {
    [&tokens.prompt, &tokens.output[..tokens.output.len() - 1]].concat()
}

impl<'a> MicroBatch<'a> {
    /// A group is cut only if it can't fit in a pass of its own. Samples with no advantage have no gradient.
    pub fn pack(groups: &'a [Group], pass_tokens: usize) -> Vec<Self> {
        let mut batches = vec![Self::default()];
        for group in groups {
            let samples = || group.iter().filter(|(tokens, advantage)| *advantage != 0.0 && !tokens.output.is_empty());
            let mut alone = PrefixTree::default();
            samples().for_each(|(tokens, _)| _ = alone.insert(&inputs(tokens)));
            for (n, (tokens, advantage)) in samples().enumerate() {
                let inputs = inputs(tokens);
                let tree = &batches[batches.len() - 1].tree;
                if tree.len() + if n == 0 { alone.len() } else { tree.missing(&inputs) } > pass_tokens {
                    batches.push(Self::default());
                }
                let batch = batches.last_mut().expect("starts with one");
                let nodes = batch.tree.insert(&inputs).split_off(tokens.prompt.len() - 1);
                batch.samples.push(Placed { tokens, advantage: *advantage, nodes });
            }
        }
        batches.retain(|batch| !batch.samples.is_empty());
        batches
    }
}
