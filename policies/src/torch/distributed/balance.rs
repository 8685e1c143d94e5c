//! Load balancing by the greedy longest-processing-time rule.

use std::cmp::Reverse;

/// The bin for each item. The largest go first, each to the bin that has least so far.
pub fn balance(sizes: &[usize], bins: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..sizes.len());
    order.sort_by_key(|&item| Reverse(sizes[item]));
    let (mut loads, mut chosen) = (vec![0; bins], vec![0; sizes.len()]);
    for item in order {
        chosen[item] = (0..bins).min_by_key(|&bin| loads[bin]).expect("there is a bin");
        loads[chosen[item]] += sizes[item];
    }
    chosen
}
