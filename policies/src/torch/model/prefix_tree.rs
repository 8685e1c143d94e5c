//! A prefix tree (trie) of tokens: sequences merged so that each shared token is computed once. No tensors here.

use std::collections::HashMap;

use indexmap::IndexMap;
use xxhash_rust::xxh3::xxh3_128;

use crate::torch::kernels::{Segment, spans};

/// Branches that fork within this many tokens of each other attend together to what comes before the first fork.
const NEAR: usize = 32;

/// Stands for a sequence of tokens. That of none is 0.
pub type PrefixHash = u128;

pub fn extend_hash(hash: PrefixHash, token: u32) -> PrefixHash {
    let mut bytes = [0; 20];
    bytes[..16].copy_from_slice(&hash.to_le_bytes());
    bytes[16..].copy_from_slice(&token.to_le_bytes());
    xxh3_128(&bytes)
}

/// Nodes are numbered as they are added, so a parent comes before its children.
#[derive(Default)]
pub struct PrefixTree {
    pub tokens: Vec<usize>,
    pub positions: Vec<usize>,
    /// Of the tokens up to and with each node.
    pub hashes: Vec<PrefixHash>,
    parents: Vec<Option<usize>>,
    children: HashMap<(Option<usize>, u32), usize>,
}

impl PrefixTree {
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// How many nodes inserting `tokens` would add.
    pub fn missing(&self, tokens: &[u32]) -> usize {
        let walk = tokens.iter().scan(None, |node, &token| {
            *node = Some(*self.children.get(&(*node, token))?);
            Some(())
        });
        tokens.len() - walk.count()
    }

    /// Returns the node of each token.
    pub fn insert(&mut self, tokens: &[u32]) -> Vec<usize> {
        let mut path: Vec<usize> = Vec::with_capacity(tokens.len());
        for &token in tokens {
            let parent = path.last().copied();
            let known = self.children.get(&(parent, token)).copied();
            path.push(known.unwrap_or_else(|| self.push(parent, token)));
        }
        path
    }

    /// Adds a node even if the tree has its like.
    pub fn push(&mut self, parent: Option<usize>, token: u32) -> usize {
        let node = self.len();
        self.tokens.push(token as usize);
        self.hashes.push(extend_hash(parent.map_or(0, |parent| self.hashes[parent]), token));
        self.positions.push(parent.map_or(0, |parent| self.positions[parent] + 1));
        self.parents.push(parent);
        self.children.entry((parent, token)).or_insert(node);
        node
    }

    /// The attention of the nodes from `first` on, which are its queries 0, 1 and so on. `row` finds a node's key.
    /// Each unbranched run of nodes is a causal segment, and a long prefix is one more for all the runs after it.
    pub fn segments(&self, first: usize, row: impl Fn(usize) -> usize) -> Vec<Segment> {
        let nodes: Vec<usize> = (first..self.len()).collect();
        let mut runs: Vec<&[usize]> = nodes.chunk_by(|&before, &node| self.parents[node] == Some(before)).collect();
        runs.sort_by_key(|run| self.positions[run[0]]);
        let keys =
            |ancestors: Vec<usize>, own: &[usize]| spans(ancestors.iter().rev().chain(own).map(|&node| row(node)));
        let (mut segments, mut shared) = (Vec::new(), IndexMap::<usize, Vec<usize>>::new());
        for run in runs {
            let queries: Vec<usize> = run.iter().map(|node| node - first).collect();
            let mut near: Vec<usize> = self.ancestors(run[0]).take(NEAR + 1).collect();
            if let Some(fork) =
                near.iter().position(|node| shared.contains_key(node)).or((near.len() > NEAR).then_some(0))
            {
                shared.entry(near[fork]).or_default().extend(&queries);
                near.truncate(fork);
            }
            segments.push(Segment { queries, keys: keys(near, run), is_causal: true });
        }
        let prefix = |(last, queries)| Segment {
            queries,
            keys: keys(self.ancestors(last).collect(), &[last]),
            is_causal: false,
        };
        segments.extend(shared.into_iter().map(prefix));
        segments
    }

    fn ancestors(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.parents[node], |&node| self.parents[node])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn each_prefix_has_one_node_which_sees_just_that_prefix(
            sequences in vec(vec(prop_oneof![40 => Just(0u32), 1 => Just(1)], 1..200), 1..12), cached in 0..12usize,
        ) {
            let mut tree = PrefixTree::default();
            let (mut paths, mut first) = (Vec::new(), 0);
            for (n, sequence) in sequences.iter().enumerate() {
                let expected = tree.len() + tree.missing(sequence);
                paths.push(tree.insert(sequence));
                prop_assert_eq!(tree.len(), expected);
                first = if n < cached.min(sequences.len() - 1) { tree.len() } else { first };
            }
            let prefixes: HashSet<&[u32]> =
                sequences.iter().flat_map(|all| (1..=all.len()).map(|n| &all[..n])).collect();
            prop_assert_eq!(tree.len(), prefixes.len());

            let mut seen: HashMap<usize, Vec<usize>> = HashMap::new();
            for segment in tree.segments(first, |node| node) {
                for (n, query) in segment.queries.iter().enumerate() {
                    let hidden = if segment.is_causal { segment.queries.len() - 1 - n } else { 0 };
                    seen.entry(first + query).or_default().extend(segment.key_rows().take(segment.key_count() - hidden));
                }
            }
            seen.values_mut().for_each(|keys| keys.sort());
            prop_assert_eq!(tree.hashes.iter().collect::<HashSet<_>>().len(), tree.len());
            prop_assert_eq!(seen.len(), tree.len() - first);
            for path in &paths {
                for (position, node) in path.iter().enumerate().filter(|(_, node)| **node >= first) {
                    prop_assert_eq!(&seen[node], &path[..=position]);
                    prop_assert_eq!(tree.positions[*node], position);
                }
            }
        }
    }
}
