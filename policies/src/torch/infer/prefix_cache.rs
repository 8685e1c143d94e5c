//! Which prompts are in the cache, shared by prefix. When the cache is full, it starts again. No tensors here.

use std::{collections::BTreeSet, ops::Range, rc::Rc};

use super::{
    pages::{Page, Pages},
    runner::Pass,
};
use crate::torch::{
    kernels::spans,
    tree::{Digest, PrefixTree},
};

/// A prompt's place in the cache, which it keeps for as long as this lives.
pub struct Context {
    pub slots: Vec<Range<usize>>,
    _pages: Vec<Rc<Page>>,
}

/// A prompt that is in a pass.
pub struct Prefilled {
    /// Of its last token.
    pub row: usize,
    pub digest: Digest,
    path: Vec<usize>,
}

#[derive(Default)]
pub struct PrefixCache {
    tree: PrefixTree,
    /// The nodes fill them in order.
    pages: Vec<Rc<Page>>,
}

impl PrefixCache {
    pub fn len(&self) -> usize {
        self.tree.len()
    }

    /// Plans a pass over what is new in the first prompt, and in as many more as fit in `pass_tokens`. Each comes with
    /// how many pages must still be free after it. Absent if the cache has no room for the first.
    pub fn plan<Prompt: AsRef<[u32]>>(
        &mut self,
        prompts: impl IntoIterator<Item = (Prompt, usize)>,
        pass_tokens: usize,
        pages: &mut Pages,
    ) -> Option<(Pass, Vec<Prefilled>)> {
        let (mut first, mut taken, page_size) = (self.len(), Vec::new(), pages.size);
        for (prompt, spared) in prompts {
            // The last token is always computed, since hidden states aren't kept.
            let (&last, shared) = prompt.as_ref().split_last().expect("prompts are not empty");
            let needs = |cache: &Self| {
                let length = cache.len() + cache.tree.missing(shared) + 1;
                (length, length.div_ceil(page_size) - cache.pages.len())
            };
            if taken.is_empty() && needs(self).1 + spared > pages.free() {
                (*self, first) = (Self::default(), 0);
            }
            let (length, more) = needs(self);
            if more + spared > pages.free() || (!taken.is_empty() && length > first + pass_tokens) {
                break;
            }
            self.pages.extend((0..more).map(|_| Rc::new(pages.take())));
            let mut path = self.tree.insert(shared);
            let node = self.tree.push(path.last().copied(), last);
            path.push(node);
            taken.push(Prefilled { row: node - first, digest: self.tree.digests[node], path });
        }
        let pass = || Pass {
            tokens: self.tree.tokens[first..].into(),
            positions: self.tree.positions[first..].into(),
            digests: self.tree.digests[first..].into(),
            slots: (first..self.len()).map(|node| self.slot(node)).collect(),
            parts: self.tree.parts(first, |node| self.slot(node)),
        };
        (!taken.is_empty()).then(|| (pass(), taken))
    }

    pub fn context(&self, prompt: &Prefilled) -> Context {
        let pages: BTreeSet<usize> = prompt.path.iter().map(|node| node / self.pages[0].slots.len()).collect();
        let slots = spans(prompt.path.iter().map(|&node| self.slot(node)));
        Context { slots, _pages: pages.into_iter().map(|page| self.pages[page].clone()).collect() }
    }

    fn slot(&self, node: usize) -> usize {
        let size = self.pages[0].slots.len();
        self.pages[node / size].slots.start + node % size
    }
}
