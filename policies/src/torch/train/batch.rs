//! Packs samples into prefix trees that each fit one pass.

use std::rc::Rc;

use rubrium_actors::Tokens;

use crate::torch::{memory::Limits, trail::Place, tree::PrefixTree};

#[derive(Default)]
pub struct MicroBatch<'a> {
    pub tree: PrefixTree,
    pub samples: Vec<Placed<'a>>,
    /// The places of its nodes in the trail, if that has them all.
    pub sampled: Option<Rc<[Place]>>,
}

pub struct Placed<'a> {
    /// Counts through all the groups.
    pub number: usize,
    pub tokens: &'a Tokens,
    /// For each output token, the node that predicts it.
    pub nodes: Vec<usize>,
}

/// The last token predicts nothing, so it is not computed.
fn inputs(tokens: &Tokens) -> Vec<u32> {
    [&tokens.prompt, &tokens.output[..tokens.output.len() - 1]].concat()
}

impl<'a> MicroBatch<'a> {
    /// Takes groups of numbered samples. A group is cut only if it can't fit in the largest pass.
    pub fn pack(groups: impl IntoIterator<Item = Vec<(usize, &'a Tokens)>>, limits: Limits) -> Vec<Self> {
        let mut batches = vec![Self::default()];
        for mut group in groups {
            group.retain(|(_, tokens)| !tokens.output.is_empty());
            let mut alone = PrefixTree::default();
            group.iter().for_each(|(_, tokens)| _ = alone.insert(&inputs(tokens)));
            for (n, (number, tokens)) in group.into_iter().enumerate() {
                let inputs = inputs(tokens);
                let tree = &batches[batches.len() - 1].tree;
                let (more, limit) = if n == 0 {
                    (alone.len(), limits.pass_tokens)
                } else {
                    (tree.missing(&inputs), limits.group_tokens)
                };
                if tree.len() + more > limit {
                    batches.push(Self::default());
                }
                let batch = batches.last_mut().expect("starts with one");
                let nodes = batch.tree.insert(&inputs).split_off(tokens.prompt.len() - 1);
                batch.samples.push(Placed { number, tokens, nodes });
            }
        }
        batches.retain(|batch| !batch.samples.is_empty());
        batches
    }
}
