//! How alike two texts are, for telling near-duplicates.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A text's words and pairs of words, whatever their case and punctuation: sorted hashes.
#[derive(Clone, Debug)]
pub struct Shingles(Vec<u64>);

impl Shingles {
    pub fn of(text: &str) -> Self {
        // Chinese and Japanese have no spaces, so there each character counts as a word.
        let is_alone = |c: char| c.is_alphanumeric() && c >= '\u{2e80}';
        let lower = text.to_lowercase();
        let words = lower.split(|c: char| !c.is_alphanumeric()).flat_map(|run| run.split_inclusive(is_alone));
        let mut all: Vec<u64> = words.map(|word| xxh3_64(word.as_bytes())).collect();
        all.extend(Vec::from_iter(all.array_windows().map(|[a, b]| xxh3_64_with_seed(&a.to_le_bytes(), *b))));
        all.extend(all.is_empty().then(|| xxh3_64(text.as_bytes())));
        all.sort_unstable();
        all.dedup();
        Self(all)
    }

    /// Jaccard's index, from 0 to 1.
    pub fn similarity(&self, other: &Self) -> f64 {
        let shared = self.0.iter().filter(|one| other.0.binary_search(one).is_ok()).count();
        shared as f64 / (self.0.len() + other.0.len() - shared) as f64
    }
}

#[test]
fn similarity_goes_by_words_and_their_order() {
    let similarity = |a, b| Shingles::of(a).similarity(&Shingles::of(b));
    assert_eq!(similarity("It names the dose.", "it names  the DOSE"), 1.0);
    // Four words and two pairs, of five words and five pairs.
    assert_eq!(similarity("It names the dose.", "It names the right dose."), 0.6);
    assert_eq!(similarity("dog bites man", "man bites dog"), 3.0 / 7.0);
    assert_eq!(similarity("回答简洁", "回答很简洁"), 0.6);
    assert_eq!((similarity("?", "?"), similarity("?", "!")), (1.0, 0.0));
}
