//! Sliding-window attention, as segments that every kernel already takes. No tensors here.
//!
//! The far edge of a window is a triangle, as its near edge is. With its queries and its keys both reversed, that is
//! a causal segment.

use crate::torch::kernels::{Segment, spans};

/// Lets each query see only the last `window` positions. `positions` are the queries'. In a decoding pass, segments stay
/// whole runs of neighbouring rows, and none becomes causal.
pub fn within_window(segments: &[Segment], positions: &[usize], window: Option<usize>) -> Vec<Segment> {
    let Some(window) = window else { return segments.into() };
    let mut cut = Vec::new();
    for segment in segments {
        // How many of the segment's keys are too old for a query.
        let too_old = |query: usize| (positions[query] + 1).saturating_sub(window + segment.first_position);
        if segment.queries.iter().all(|&query| too_old(query) == 0) {
            cut.push(segment.clone());
            continue;
        }
        let keys = Vec::from_iter(segment.key_rows());
        if !segment.is_causal {
            far_edge(&segment.queries, &keys, too_old, &mut cut);
            continue;
        }
        let mut before = keys.len() - segment.queries.len();
        for queries in segment.queries.chunks(window) {
            cut.push(piece(queries, &keys[before..before + queries.len()], true));
            far_edge(queries, &keys[..before], too_old, &mut cut);
            before += queries.len();
        }
    }
    cut
}

/// For queries that come after all of `keys`.
fn far_edge(queries: &[usize], keys: &[usize], too_old: impl Fn(usize) -> usize, cut: &mut Vec<Segment>) {
    let (sees_all, mut rest): (Vec<usize>, Vec<usize>) =
        queries.iter().filter(|&&query| too_old(query) < keys.len()).partition(|&&query| too_old(query) == 0);
    cut.extend((!sees_all.is_empty()).then(|| piece(&sees_all, keys, false)));
    while let Some(&first) = rest.first() {
        let run_of = |stride: usize| {
            rest.iter().zip(0..).take_while(|&(&query, n)| too_old(query) == too_old(first) + n * stride).count()
        };
        let (alike, sliding, seen) = (run_of(0), run_of(1), &keys[too_old(first)..]);
        let run = Vec::from_iter(rest.drain(..alike.max(sliding)));
        cut.push(if sliding > 1 { piece(run.iter().rev(), seen.iter().rev(), true) } else { piece(&run, seen, false) });
    }
}

fn piece<'a>(
    queries: impl IntoIterator<Item = &'a usize>,
    keys: impl IntoIterator<Item = &'a usize>,
    is_causal: bool,
) -> Segment {
    Segment {
        queries: queries.into_iter().copied().collect(),
        keys: spans(keys.into_iter().copied()),
        is_causal,
        first_position: 0,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::torch::model::PrefixTree;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn each_query_sees_each_key_in_its_window_once_and_no_other(
            sequences in vec(vec(prop_oneof![40 => Just(0u32), 1 => Just(1)], 1..150), 1..8), cached in 0..60usize, window in 1..90usize,
        ) {
            let mut tree = PrefixTree::default();
            let paths = Vec::from_iter(sequences.iter().map(|sequence| tree.insert(sequence)));
            let first = cached.min(tree.len() - 1);
            let mut seen = vec![Vec::new(); tree.len()];
            for segment in within_window(&tree.segments(first, |node| node), &tree.positions[first..], Some(window)) {
                for (n, query) in segment.queries.iter().enumerate() {
                    let hidden = if segment.is_causal { segment.queries.len() - 1 - n } else { 0 };
                    prop_assert!(segment.key_count() > hidden);
                    seen[first + query].extend(segment.key_rows().take(segment.key_count() - hidden));
                }
            }
            seen.iter_mut().for_each(|keys| keys.sort());
            for path in &paths {
                for (position, node) in path.iter().enumerate().filter(|(_, node)| **node >= first) {
                    prop_assert_eq!(&seen[*node], &path[(position + 1).saturating_sub(window)..=position]);
                }
            }
        }
    }
}
