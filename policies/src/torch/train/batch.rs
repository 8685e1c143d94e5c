//! Packs samples into prefix trees that each fit one pass.

use rubrium_actors::Tokens;
use tch::Tensor;

use crate::torch::{
    model::{Transformer, TreeAttention},
    tree::PrefixTree,
};

#[derive(Default)]
pub struct MicroBatch<'a> {
    pub tree: PrefixTree,
    pub samples: Vec<Placed<'a>>,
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
    /// Takes groups of numbered samples. A group is cut only if it can't fit in a pass of its own.
    pub fn pack(groups: impl IntoIterator<Item = Vec<(usize, &'a Tokens)>>, pass_tokens: usize) -> Vec<Self> {
        let mut batches = vec![Self::default()];
        for mut group in groups {
            group.retain(|(_, tokens)| !tokens.output.is_empty());
            let mut alone = PrefixTree::default();
            group.iter().for_each(|(_, tokens)| _ = alone.insert(&inputs(tokens)));
            for (n, (number, tokens)) in group.into_iter().enumerate() {
                let inputs = inputs(tokens);
                let tree = &batches[batches.len() - 1].tree;
                if tree.len() + if n == 0 { alone.len() } else { tree.missing(&inputs) } > pass_tokens {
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

    /// The hidden state of each node, from its embedding.
    pub fn forward(&self, model: &Transformer, embedded: &Tensor) -> Tensor {
        let attention = TreeAttention::new(model, &self.tree, 0);
        model
            .forward(embedded, &self.tree.positions, |_, queries, keys, values| attention.attend(queries, keys, values))
    }
}
