//! Each task's pool of criteria: the only memory that lasts between visits.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::Criterion;

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool(pub Vec<Criterion>);

/// Pools by store, then by task id.
pub(crate) type Stores = IndexMap<String, IndexMap<String, Pool>>;

/// What a node asks for.
#[derive(Clone, Debug, Default)]
pub struct PoolEdit {
    pub retire: Vec<Criterion>,
    pub add: Vec<Criterion>,
}

/// What came of it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct PoolChange {
    pub retired: Vec<Criterion>,
    pub added: Vec<Criterion>,
    pub evicted: Vec<Criterion>,
}

impl Pool {
    /// Retires, then adds what is not there yet, then evicts the oldest past `capacity`.
    pub fn apply(&mut self, edit: &PoolEdit, capacity: usize) -> PoolChange {
        let retired = self.0.extract_if(.., |held| edit.retire.iter().any(|old| old.duplicates(held))).collect();
        let mut added = Vec::new();
        for new in &edit.add {
            if !self.0.iter().any(|held| held.duplicates(new)) {
                self.0.push(new.clone());
                added.push(new.clone());
            }
        }
        let evicted = self.0.drain(..self.0.len().saturating_sub(capacity)).collect();
        PoolChange { retired, added, evicted }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_pool_stays_bounded_and_distinct_and_accounts_for_every_change(
            edits in vec((vec(0..12u8, 0..4), vec(0..12u8, 0..8)), 1..10),
            capacity in 1..8usize,
        ) {
            let criteria = |ids: &[u8]| ids.iter().map(|id| Criterion::new(id.to_string(), 1.0)).collect();
            let mut pool = Pool::default();
            for (retire, add) in edits {
                let mut expected = pool.0.clone();
                let change = pool.apply(&PoolEdit { retire: criteria(&retire), add: criteria(&add) }, capacity);
                expected.retain(|held| !change.retired.contains(held));
                expected.extend(change.added);
                prop_assert_eq!([change.evicted, pool.0.clone()].concat(), expected);
                prop_assert!(pool.0.len() <= capacity);
                prop_assert!(pool.0.iter().enumerate().all(|(n, held)| !pool.0[..n].contains(held)));
            }
        }
    }
}
