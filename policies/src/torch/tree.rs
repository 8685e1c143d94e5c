//! Sequences merged by their common prefixes, so that each shared token is computed once. No tensors here.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
};

/// Neighbouring branches share an attention call up to this many tokens: wasted scores cost less than more calls.
const BLOCK_TOKENS: usize = 128;

/// Nodes are numbered as they are added, so a parent comes before its children.
#[derive(Default)]
pub struct PrefixTree {
    pub tokens: Vec<i64>,
    pub positions: Vec<i64>,
    parents: Vec<Option<usize>>,
    children: HashMap<(Option<usize>, u32), usize>,
}

/// Consecutive nodes that attend together.
pub struct Block {
    pub rows: Range<usize>,
    /// Their ancestors outside the block, then the block's own nodes.
    pub keys: Vec<usize>,
    /// For each row, which keys it sees. Absent where the block is one plain causal sequence.
    pub visible: Option<Vec<bool>>,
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
        self.tokens.push(token.into());
        self.positions.push(parent.map_or(0, |parent| self.positions[parent] + 1));
        self.parents.push(parent);
        self.children.entry((parent, token)).or_insert(node);
        node
    }

    /// Covers the nodes from `first` on. An unbranched run of nodes is never cut.
    pub fn blocks(&self, first: usize) -> Vec<Block> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        let nodes: Vec<usize> = (first..self.len()).collect();
        for run in nodes.chunk_by(|&before, &node| self.parents[node] == Some(before)) {
            match ranges.last_mut() {
                Some(last) if last.len() + run.len() <= BLOCK_TOKENS => last.end += run.len(),
                _ => ranges.push(run[0]..run[0] + run.len()),
            }
        }
        ranges.into_iter().map(|rows| self.block(rows)).collect()
    }

    fn block(&self, rows: Range<usize>) -> Block {
        if rows
            .clone()
            .enumerate()
            .all(|(n, node)| self.positions[node] == n as i64 && (n == 0 || self.parents[node] == Some(node - 1)))
        {
            return Block { keys: rows.clone().collect(), rows, visible: None };
        }
        let mut keys: BTreeSet<usize> = rows.clone().collect();
        for node in rows.clone() {
            // Stops at the first ancestor that is already a key, as its own ancestors are or will be.
            self.ancestors(node).take_while(|&ancestor| keys.insert(ancestor)).for_each(drop);
        }
        let keys: Vec<usize> = keys.into_iter().collect();
        let width = keys.len();
        let column = |node| keys.partition_point(|&key| key < node);
        let mut visible = vec![false; rows.len() * width];
        for (row, node) in rows.clone().enumerate() {
            match self.parents[node].and_then(|parent| parent.checked_sub(rows.start)) {
                Some(parent_row) => visible.copy_within(parent_row * width..(parent_row + 1) * width, row * width),
                None => self.ancestors(node).for_each(|ancestor| visible[row * width + column(ancestor)] = true),
            }
            visible[row * width + column(node)] = true;
        }
        Block { rows, keys, visible: Some(visible) }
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
            sequences in vec(vec(0..2u32, 1..200), 1..12), cached in 0..12usize,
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
            for Block { rows, keys, visible } in tree.blocks(first) {
                for (row, node) in rows.enumerate() {
                    let sees =
                        |column: &usize| visible.as_ref().map_or(*column <= row, |all| all[row * keys.len() + column]);
                    seen.insert(node, (0..keys.len()).filter(sees).map(|column| keys[column]).collect());
                }
            }
            prop_assert_eq!(seen.len(), tree.len() - first);
            for path in &paths {
                for (position, node) in path.iter().enumerate().filter(|(_, node)| **node >= first) {
                    prop_assert_eq!(&seen[node], &path[..=position]);
                    prop_assert_eq!(tree.positions[*node], position as i64);
                }
            }
        }
    }
}
