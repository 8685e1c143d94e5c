//! Which prompts are in the KV cache, shared by prefix. When it is full, those that no sequence holds are evicted.
//! No tensors here.

use std::{
    collections::BTreeMap,
    ops::Range,
    rc::{Rc, Weak},
};

use super::{
    pages::{Page, Pages},
    runner::Pass,
};
use crate::torch::{
    kernels::spans,
    tree::{Digest, PrefixTree},
};

/// A prompt's place in the cache. For as long as this lives, it keeps that place, and other prompts can find it.
pub struct Context {
    pub slots: Vec<Range<usize>>,
    tokens: Vec<u32>,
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
    /// Each node's.
    slots: Vec<usize>,
    /// By their first slots.
    pages: BTreeMap<usize, Rc<Page>>,
    /// What is left of the newest page.
    unused: Range<usize>,
    contexts: Vec<Weak<Context>>,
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
        let (mut first, mut taken) = (0, Vec::new());
        for (prompt, spared) in prompts {
            // The last token is always computed, since hidden states aren't kept.
            let (&last, shared) = prompt.as_ref().split_last().expect("prompts are not empty");
            if taken.is_empty() {
                if !self.make_room(shared, spared, pages) {
                    return None;
                }
                first = self.len();
            } else if !self.fits(shared, spared, pages) || self.len() + self.tree.missing(shared) >= first + pass_tokens
            {
                break;
            }
            let mut path = self.tree.insert(shared);
            let node = self.tree.push(path.last().copied(), last);
            path.push(node);
            self.place_new_nodes(pages);
            taken.push(Prefilled { row: node - first, digest: self.tree.digests[node], path });
        }
        let pass = || Pass {
            tokens: self.tree.tokens[first..].into(),
            positions: self.tree.positions[first..].into(),
            digests: self.tree.digests[first..].into(),
            slots: self.slots[first..].into(),
            parts: self.tree.parts(first, |node| self.slots[node]),
        };
        (!taken.is_empty()).then(|| (pass(), taken))
    }

    /// It must be asked for before anything is evicted.
    pub fn context(&mut self, prompt: &Prefilled) -> Rc<Context> {
        self.hold(&prompt.path)
    }

    /// Frees the pages that no context holds, and indexes the contexts again. Returns whether there were any.
    pub fn evict(&mut self) -> bool {
        if self.evictable() == 0 {
            return false;
        }
        self.pages.retain(|_, page| Rc::strong_count(page) > 1);
        if !self.pages.values().any(|page| page.slots.contains(&self.unused.start)) {
            self.unused = 0..0;
        }
        self.contexts.retain(|context| context.strong_count() > 0);
        (self.tree, self.slots) = Default::default();
        for context in self.contexts.iter().filter_map(Weak::upgrade) {
            let known = self.len();
            let placed = self.tree.insert(&context.tokens).into_iter().zip(context.slots.iter().cloned().flatten());
            self.slots.extend(placed.filter(|(node, _)| *node >= known).map(|(_, slot)| slot));
        }
        true
    }

    fn evictable(&self) -> usize {
        self.pages.values().filter(|page| Rc::strong_count(page) == 1).count()
    }

    /// Whether there is room for a prompt of `shared` and one more token.
    fn fits(&self, shared: &[u32], spared: usize, pages: &Pages) -> bool {
        let unplaced = (self.tree.missing(shared) + 1).saturating_sub(self.unused.len());
        unplaced.div_ceil(pages.size) + spared <= pages.free()
    }

    /// Evicts if it must, and returns whether the prompt then fits.
    fn make_room(&mut self, shared: &[u32], spared: usize, pages: &Pages) -> bool {
        if spared > pages.free() + self.evictable() {
            return false;
        }
        if self.fits(shared, spared, pages) {
            return true;
        }
        let known = self.tree.insert(&shared[..shared.len() - self.tree.missing(shared)]);
        let own = self.hold(&known);
        self.evict();
        drop(own);
        self.contexts.pop();
        // Its prefix may be strewn over more pages than it would take if it were computed again.
        self.fits(shared, spared, pages) || (spared == 0 && self.evict() && self.fits(shared, spared, pages))
    }

    fn place_new_nodes(&mut self, pages: &mut Pages) {
        while self.slots.len() < self.len() {
            if self.unused.is_empty() {
                let page = pages.take();
                self.unused = page.slots.clone();
                self.pages.insert(page.slots.start, Rc::new(page));
            }
            let unplaced = self.len() - self.slots.len();
            self.slots.extend(self.unused.by_ref().take(unplaced));
        }
    }

    fn hold(&mut self, path: &[usize]) -> Rc<Context> {
        let slots = spans(path.iter().map(|&node| self.slots[node]));
        let pages = slots.iter().flat_map(|span| {
            let before_its_end = self.pages.range(..span.end).rev().map(|(_, page)| page);
            before_its_end.take_while(|page| page.slots.end > span.start).cloned()
        });
        let tokens = path.iter().map(|&node| self.tree.tokens[node] as u32).collect();
        let context = Rc::new(Context { _pages: pages.collect(), slots, tokens });
        self.contexts.push(Rc::downgrade(&context));
        context
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::torch::tree::extended;

    const TOKENS: usize = 60;

    #[derive(Clone, Debug)]
    enum Action {
        /// Prompts, whether they then run, and the pages to spare.
        Prefill(Vec<Vec<u32>>, bool, usize),
        /// An output takes a page, as decoding does.
        Decode,
        EndPrompt(usize),
        EndOutput(usize),
    }

    fn action() -> impl Strategy<Value = Action> {
        let prompt = vec(prop_oneof![12 => Just(0u32), 1 => Just(1)], 1..=TOKENS);
        prop_oneof![
            3 => (vec(prompt, 1..4), any::<bool>(), 0..3usize).prop_map(|(a, b, c)| Action::Prefill(a, b, c)),
            1 => Just(Action::Decode),
            2 => (0..4usize).prop_map(Action::EndPrompt),
            2 => (0..2usize).prop_map(Action::EndOutput),
        ]
    }

    fn digests(tokens: &[u32]) -> Vec<Digest> {
        let step = |digest: &mut Digest, &token| {
            *digest = extended(*digest, token);
            Some(*digest)
        };
        tokens.iter().scan(0, step).collect()
    }

    /// A scheduler whose cache holds, in each slot, the digest of the tokens that were computed into it.
    struct World {
        prefixes: PrefixCache,
        pages: Pages,
        written: HashMap<usize, Digest>,
        running: Vec<(Vec<u32>, Rc<Context>)>,
        outputs: Vec<Page>,
    }

    impl World {
        fn act(&mut self, action: Action) {
            match action {
                Action::Prefill(prompts, runs, spared) => self.prefill(prompts, runs, spared),
                Action::Decode if self.pages.free() > 0 || self.prefixes.evict() => {
                    let page = self.pages.take();
                    self.written.extend(page.slots.clone().map(|slot| (slot, 0)));
                    self.outputs.push(page);
                }
                Action::EndPrompt(n) if n < self.running.len() => drop(self.running.remove(n)),
                Action::EndOutput(n) if n < self.outputs.len() => drop(self.outputs.remove(n)),
                _ => {}
            }
            for (prompt, context) in &self.running {
                let held: Vec<_> = context.slots.iter().cloned().flatten().map(|slot| self.written[&slot]).collect();
                assert_eq!(held, digests(prompt), "a running prompt was overwritten");
            }
        }

        fn prefill(&mut self, prompts: Vec<Vec<u32>>, runs: bool, spared: usize) {
            let asked = prompts.iter().map(|prompt| (prompt, spared));
            let Some((pass, taken)) = self.prefixes.plan(asked, 40, &mut self.pages) else {
                return assert!(spared + self.running.len() + self.outputs.len() > 0, "an idle cache has no room");
            };
            assert!(self.pages.free() >= spared && (taken.len() == 1 || pass.tokens.len() <= 40));
            let held: Vec<_> = self.running.iter().flat_map(|(prompt, _)| digests(prompt)).collect();
            for row in (0..pass.tokens.len()).filter(|&row| taken.iter().all(|prompt| prompt.row != row)) {
                assert!(!held.contains(&pass.digests[row]), "a prefix that is held was computed again");
            }
            self.written.extend(pass.slots.iter().copied().zip(pass.digests.iter().copied()));
            for (prompt, prefilled) in prompts.into_iter().zip(&taken) {
                let mut expected = digests(&prompt);
                expected.sort();
                assert_eq!(self.seen_by(prefilled.row, &pass), expected);
                self.running.extend(runs.then(|| (prompt, self.prefixes.context(prefilled))));
            }
        }

        /// Sorted.
        fn seen_by(&self, row: usize, pass: &Pass) -> Vec<Digest> {
            let mut seen = Vec::new();
            for part in &pass.parts {
                let Some(n) = part.queries.iter().position(|&query| query == row) else { continue };
                let hidden = if part.is_causal { part.queries.len() - 1 - n } else { 0 };
                seen.extend(part.key_rows().take(part.key_count() - hidden).map(|slot| self.written[&slot]));
            }
            seen.sort();
            seen
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 256, ..ProptestConfig::default() })]

        #[test]
        fn held_prefixes_are_found_and_never_overwritten_and_no_page_is_lost(
            actions in vec(action(), 1..80), page_size in 1..12usize, more in 0..2 * TOKENS,
        ) {
            let (prefixes, written, running, outputs) = Default::default();
            let mut world = World { prefixes, pages: Pages::new(TOKENS + more, page_size), written, running, outputs };
            actions.into_iter().for_each(|action| world.act(action));
            (world.running, world.outputs) = Default::default();
            world.prefixes.evict();
            prop_assert!(world.pages.reset() && world.prefixes.len() == 0);
        }
    }
}
