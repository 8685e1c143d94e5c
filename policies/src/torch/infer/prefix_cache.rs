//! Prefix caching: which prompts are in the KV cache, shared by prefix. When it is full, those that no sequence holds
//! are evicted, and conversations' histories last, by age. No tensors here.

use std::{
    collections::BTreeMap,
    ops::Range,
    rc::{Rc, Weak},
};

use super::{
    forward_batch::ForwardBatch,
    pages::{Page, PageAllocator},
};
use crate::torch::{
    kernels::spans,
    model::{PrefixHash, PrefixTree},
};

/// A prompt's place in the KV cache. For as long as this lives, it keeps that place, and other prompts can find it.
pub struct PinnedPrefix {
    pub slots: Vec<Range<usize>>,
    tokens: Vec<u32>,
    _pages: Vec<Rc<Page>>,
}

/// A prompt that is in a pass.
pub struct Prefilled {
    /// Of its last token.
    pub row: usize,
    pub hash: PrefixHash,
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
    pins: Vec<Weak<PinnedPrefix>>,
    /// Of conversations between two turns, the oldest first. All are in the tree.
    histories: Vec<Vec<u32>>,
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
        pages: &mut PageAllocator,
    ) -> Option<(ForwardBatch, Vec<Prefilled>)> {
        let (mut first, mut taken) = (0, Vec::new());
        for (prompt, reserved) in prompts {
            // The last token is always computed, since hidden states aren't kept.
            let (&last, shared) = prompt.as_ref().split_last().expect("prompts are not empty");
            if taken.is_empty() {
                if !self.evict_to_fit(shared, reserved, pages) {
                    return None;
                }
                first = self.len();
            } else if !self.fits(shared, reserved, pages)
                || self.len() + self.tree.missing(shared) >= first + pass_tokens
            {
                break;
            }
            let mut path = self.tree.insert(shared);
            let node = self.tree.push(path.last().copied(), last);
            path.push(node);
            self.place_new_nodes(pages);
            taken.push(Prefilled { row: node - first, hash: self.tree.hashes[node], path });
        }
        let batch = || ForwardBatch {
            tokens: self.tree.tokens[first..].into(),
            positions: self.tree.positions[first..].into(),
            hashes: self.tree.hashes[first..].into(),
            slots: self.slots[first..].into(),
            segments: self.tree.segments(first, |node| self.slots[node]),
        };
        (!taken.is_empty()).then(|| (batch(), taken))
    }

    /// It must be asked for before anything is evicted.
    pub fn pin(&mut self, prompt: &Prefilled) -> Rc<PinnedPrefix> {
        self.pin_path(&prompt.path)
    }

    /// Takes over a finished sequence's `pages`, which hold those of `tokens` that follow `prefix`.
    pub fn adopt(&mut self, prefix: &Rc<PinnedPrefix>, tokens: Vec<u32>, pages: Vec<Page>) {
        // A sequence that outlived a reset has keys and values of other weights.
        if !self.pins.iter().any(|pinned| pinned.as_ptr() == Rc::as_ptr(prefix)) {
            return;
        }
        let known = tokens.len() - self.tree.missing(&tokens);
        let slots = pages.iter().flat_map(|page| page.slots.clone());
        self.slots.extend(slots.take(tokens.len() - prefix.tokens.len()).skip(known - prefix.tokens.len()));
        self.tree.insert(&tokens);
        if known < tokens.len() {
            self.pages.extend(pages.into_iter().map(|page| (page.slots.start, Rc::new(page))));
        }
        self.histories.retain(|older| !tokens.starts_with(older));
        self.histories.push(tokens);
    }

    /// Frees the pages that are neither pinned nor of a history and, if those are few, those of the older histories
    /// too. It then indexes the rest again. Returns whether it freed any.
    pub fn evict(&mut self) -> bool {
        // Indexing again takes a while, so it must be worth it.
        let wanted = self.evictable().div_ceil(8);
        if wanted == 0 {
            return false;
        }
        let paths = Vec::from_iter(self.histories.iter().map(|tokens| self.tree.insert(tokens)));
        let mut kept = Vec::from_iter(paths.iter().map(|path| self.pin_path(path)));
        while self.evictable() < wanted {
            let oldest = ..kept.len().div_ceil(4);
            kept.drain(oldest);
            self.histories.drain(oldest);
        }
        self.pages.retain(|_, page| Rc::strong_count(page) > 1);
        if !self.pages.values().any(|page| page.slots.contains(&self.unused.start)) {
            self.unused = 0..0;
        }
        self.pins.retain(|pinned| pinned.strong_count() > 0);
        (self.tree, self.slots) = Default::default();
        for pinned in self.pins.iter().filter_map(Weak::upgrade) {
            let known = self.len();
            let placed = self.tree.insert(&pinned.tokens).into_iter().zip(pinned.slots.iter().cloned().flatten());
            self.slots.extend(placed.filter(|(node, _)| *node >= known).map(|(_, slot)| slot));
        }
        true
    }

    fn evictable(&self) -> usize {
        self.pages.values().filter(|page| Rc::strong_count(page) == 1).count()
    }

    /// Whether there is room for a prompt of `shared` and one more token.
    fn fits(&self, shared: &[u32], reserved: usize, pages: &PageAllocator) -> bool {
        self.pages_for(shared, pages) + reserved <= pages.free()
    }

    fn pages_for(&self, shared: &[u32], pages: &PageAllocator) -> usize {
        (self.tree.missing(shared) + 1).saturating_sub(self.unused.len()).div_ceil(pages.size)
    }

    /// Evicts if it must, and returns whether the prompt then fits.
    fn evict_to_fit(&mut self, shared: &[u32], reserved: usize, pages: &PageAllocator) -> bool {
        if self.pages_for(shared, pages) + reserved > pages.free() + self.evictable() {
            return false;
        }
        if self.fits(shared, reserved, pages) {
            return true;
        }
        let known = self.tree.insert(&shared[..shared.len() - self.tree.missing(shared)]);
        let own = self.pin_path(&known);
        while !self.fits(shared, reserved, pages) && self.evict() {}
        drop(own);
        self.pins.retain(|pinned| pinned.strong_count() > 0);
        // Its prefix may be strewn over more pages than it would take if it were computed again.
        while reserved == 0 && !self.fits(shared, reserved, pages) && self.evict() {}
        self.fits(shared, reserved, pages)
    }

    fn place_new_nodes(&mut self, pages: &mut PageAllocator) {
        while self.slots.len() < self.len() {
            if self.unused.is_empty() {
                let page = pages.allocate();
                self.unused = page.slots.clone();
                self.pages.insert(page.slots.start, Rc::new(page));
            }
            let unplaced = self.len() - self.slots.len();
            self.slots.extend(self.unused.by_ref().take(unplaced));
        }
    }

    fn pin_path(&mut self, path: &[usize]) -> Rc<PinnedPrefix> {
        let slots = spans(path.iter().map(|&node| self.slots[node]));
        let pages = slots.iter().flat_map(|span| {
            let before_its_end = self.pages.range(..span.end).rev().map(|(_, page)| page);
            before_its_end.take_while(|page| page.slots.end > span.start).cloned()
        });
        let tokens = path.iter().map(|&node| self.tree.tokens[node] as u32).collect();
        let pinned = Rc::new(PinnedPrefix { _pages: pages.collect(), slots, tokens });
        self.pins.push(Rc::downgrade(&pinned));
        pinned
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::torch::model::extend_hash;

    const TOKENS: usize = 60;

    #[derive(Clone, Debug)]
    enum Action {
        /// Prompts, whether they then run, and the pages to spare.
        Prefill(Vec<Vec<u32>>, bool, usize),
        /// An output takes a page, as decoding does.
        Decode,
        EndPrompt(usize),
        EndOutput(usize),
        /// A running prompt has written these, and its conversation may go on.
        EndTurn(usize, Vec<u32>),
    }

    fn action() -> impl Strategy<Value = Action> {
        let prompt = vec(prop_oneof![12 => Just(0u32), 1 => Just(1)], 1..=TOKENS);
        prop_oneof![
            3 => (vec(prompt, 1..4), any::<bool>(), 0..3usize).prop_map(|(a, b, c)| Action::Prefill(a, b, c)),
            1 => Just(Action::Decode),
            2 => (0..4usize).prop_map(Action::EndPrompt),
            2 => (0..2usize).prop_map(Action::EndOutput),
            2 => (0..4usize, vec(0..2u32, 0..9)).prop_map(|(n, said)| Action::EndTurn(n, said)),
        ]
    }

    fn hashes(tokens: &[u32]) -> Vec<PrefixHash> {
        let step = |hash: &mut PrefixHash, &token| {
            *hash = extend_hash(*hash, token);
            Some(*hash)
        };
        tokens.iter().scan(0, step).collect()
    }

    /// A scheduler whose cache holds, in each slot, the hash of the tokens that were computed into it.
    struct World {
        prefixes: PrefixCache,
        pages: PageAllocator,
        written: HashMap<usize, PrefixHash>,
        running: Vec<(Vec<u32>, Rc<PinnedPrefix>)>,
        outputs: Vec<Page>,
    }

    impl World {
        fn act(&mut self, action: Action) {
            match action {
                Action::Prefill(prompts, runs, reserved) => self.prefill(prompts, runs, reserved),
                Action::Decode if self.pages.free() > 0 || self.prefixes.evict() => {
                    let page = self.pages.allocate();
                    self.written.extend(page.slots.clone().map(|slot| (slot, 0)));
                    self.outputs.push(page);
                }
                Action::EndPrompt(n) if n < self.running.len() => drop(self.running.remove(n)),
                Action::EndOutput(n) if n < self.outputs.len() => drop(self.outputs.remove(n)),
                Action::EndTurn(n, said) if n < self.running.len() && said.len() <= self.pages.free() => {
                    let (prompt, pinned) = self.running.remove(n);
                    let pages = Vec::from_iter(said.chunks(self.pages.size).map(|_| self.pages.allocate()));
                    let tokens = [&prompt[..], &said].concat();
                    let slots = pages.iter().flat_map(|page| page.slots.clone());
                    self.written.extend(slots.zip(hashes(&tokens).split_off(prompt.len())));
                    self.prefixes.adopt(&pinned, tokens, pages);
                }
                _ => {}
            }
            for history in self.prefixes.histories.clone() {
                assert_eq!(self.prefixes.tree.missing(&history), 0);
                let path = self.prefixes.tree.insert(&history);
                let held: Vec<_> = path.iter().map(|&node| self.written[&self.prefixes.slots[node]]).collect();
                assert_eq!(held, hashes(&history), "a history was overwritten");
            }
            for (prompt, pinned) in &self.running {
                let held: Vec<_> = pinned.slots.iter().cloned().flatten().map(|slot| self.written[&slot]).collect();
                assert_eq!(held, hashes(prompt), "a running prompt was overwritten");
            }
        }

        fn prefill(&mut self, prompts: Vec<Vec<u32>>, runs: bool, reserved: usize) {
            let asked = prompts.iter().map(|prompt| (prompt, reserved));
            let Some((batch, taken)) = self.prefixes.plan(asked, 40, &mut self.pages) else {
                return assert!(reserved + self.running.len() + self.outputs.len() > 0, "an idle cache has no room");
            };
            assert!(self.pages.free() >= reserved && (taken.len() == 1 || batch.tokens.len() <= 40));
            let held: Vec<_> = self.running.iter().flat_map(|(prompt, _)| hashes(prompt)).collect();
            for row in (0..batch.tokens.len()).filter(|&row| taken.iter().all(|prompt| prompt.row != row)) {
                assert!(!held.contains(&batch.hashes[row]), "a prefix that is held was computed again");
            }
            self.written.extend(batch.slots.iter().copied().zip(batch.hashes.iter().copied()));
            for (prompt, prefilled) in prompts.into_iter().zip(&taken) {
                let mut expected = hashes(&prompt);
                expected.sort();
                assert_eq!(self.seen_by(prefilled.row, &batch), expected);
                self.running.extend(runs.then(|| (prompt, self.prefixes.pin(prefilled))));
            }
        }

        /// Sorted.
        fn seen_by(&self, row: usize, batch: &ForwardBatch) -> Vec<PrefixHash> {
            let mut seen = Vec::new();
            for segment in &batch.segments {
                let Some(n) = segment.queries.iter().position(|&query| query == row) else { continue };
                let hidden = if segment.is_causal { segment.queries.len() - 1 - n } else { 0 };
                seen.extend(segment.key_rows().take(segment.key_count() - hidden).map(|slot| self.written[&slot]));
            }
            seen.sort();
            seen
        }
    }

    #[test]
    fn histories_outlast_other_prompts_and_the_oldest_go_first() {
        let (prefixes, written, running, outputs) = Default::default();
        let mut world = World { prefixes, pages: PageAllocator::new(TOKENS, 4), written, running, outputs };
        for speaker in 0..3 {
            world.act(Action::Prefill(vec![vec![speaker; 4]], true, 0));
            world.act(Action::EndTurn(0, vec![9; 4]));
        }
        world.act(Action::Prefill(vec![vec![3; 4]], false, 0));
        let mut left = || {
            assert!(world.prefixes.evict());
            Vec::from_iter((0..4).filter(|&speaker| world.prefixes.tree.missing(&[speaker; 4]) == 0))
        };
        assert_eq!([left(), left(), left()], [vec![0, 1, 2], vec![1, 2], vec![2]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 256, ..ProptestConfig::default() })]

        #[test]
        fn held_prefixes_are_found_and_never_overwritten_and_no_page_is_lost(
            actions in vec(action(), 1..80), page_size in 1..12usize, more in 0..2 * TOKENS,
        ) {
            let (prefixes, written, running, outputs) = Default::default();
            let mut world = World { prefixes, pages: PageAllocator::new(TOKENS + more, page_size), written, running, outputs };
            actions.into_iter().for_each(|action| world.act(action));
            (world.running, world.outputs) = Default::default();
            while world.prefixes.evict() {}
            prop_assert!(world.pages.reset() && world.prefixes.len() == 0);
        }
    }
}
