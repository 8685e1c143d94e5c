//! Sequence packing: packs samples into micro-batches, each a prefix tree that fits one pass.

use std::{cmp::Reverse, rc::Rc};

use rubrium_actors::{Row, Tokens};

use crate::torch::{
    distributed::balance,
    model::{CachedRow, Limits, PrefixTree},
};

#[derive(Default)]
pub struct MicroBatch<'a> {
    pub tree: PrefixTree,
    pub samples: Vec<Placed<'a>>,
    /// The places of its nodes in the activation cache, if that has them all.
    pub sampled: Option<Rc<[CachedRow]>>,
}

pub struct Placed<'a> {
    /// Counts through all the groups.
    pub number: usize,
    pub tokens: &'a Tokens,
    /// For each output token, the node that predicts it.
    pub nodes: Vec<usize>,
}

/// The last token predicts nothing, so it is not computed.
fn inputs(row: &Row) -> &[u32] {
    &row.ids[..row.ids.len() - 1]
}

impl<'a> MicroBatch<'a> {
    /// Takes groups of numbered samples. A group is cut only if it can't fit in the largest pass.
    pub fn pack(groups: impl IntoIterator<Item = Vec<(usize, &'a Tokens)>>, limits: Limits) -> Vec<Self> {
        let mut batches = vec![Self::default()];
        for mut group in groups {
            group.retain(|(_, tokens)| !tokens.output.is_empty());
            let mut alone = PrefixTree::default();
            group.iter().flat_map(|(_, tokens)| tokens.rows()).for_each(|row| _ = alone.insert(inputs(&row)));
            for (n, (number, tokens)) in group.into_iter().enumerate() {
                let tree = &batches[batches.len() - 1].tree;
                let (more, limit) = if n == 0 {
                    (alone.len(), limits.pass_tokens)
                } else {
                    (tokens.rows().iter().map(|row| tree.missing(inputs(row))).sum(), limits.group_tokens)
                };
                if tree.len() + more > limit {
                    batches.push(Self::default());
                }
                batches.last_mut().expect("starts with one").add(number, tokens);
            }
        }
        batches.retain(|batch| !batch.samples.is_empty());
        batches
    }

    /// For ranks that go in step: spreads what [`Self::pack`] has packed evenly over `count` micro-batches, with the
    /// longest first. It cuts no more groups, and makes no pass longer than the longest was.
    pub fn spread(packed: Vec<Self>, groups: Vec<Vec<(usize, &'a Tokens)>>, limits: Limits, count: usize) -> Vec<Self> {
        let pieces: Vec<Self> = groups.into_iter().flat_map(|group| Self::pack([group], limits)).collect();
        let sizes: Vec<usize> = pieces.iter().map(|piece| piece.tree.len()).collect();
        let mut even: Vec<Self> = (0..count).map(|_| Self::default()).collect();
        for (bin, piece) in balance(&sizes, count).into_iter().zip(pieces) {
            piece.samples.into_iter().for_each(|sample| even[bin].add(sample.number, sample.tokens));
        }
        even.retain(|batch| !batch.samples.is_empty());
        let longest = |batches: &[Self]| batches.iter().map(|batch| batch.tree.len()).max();
        let mut batches = if longest(&even) <= longest(&packed) { even } else { packed };
        batches.sort_by_key(|batch| Reverse(batch.tree.len()));
        batches
    }

    fn add(&mut self, number: usize, tokens: &'a Tokens) {
        let mut nodes = Vec::new();
        for row in tokens.rows() {
            let path = self.tree.insert(inputs(&row));
            nodes.extend(row.sampled.iter().map(|place| path[place - 1]));
        }
        self.samples.push(Placed { number, tokens, nodes });
    }
}
