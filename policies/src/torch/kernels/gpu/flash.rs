//! Attention in parts by variable-length flash attention, for prefilling, grading and training. Each part is one of
//! its sequences, and a query's results from its parts are merged by their log-sums.

use std::{cell::OnceCell, ops::Range};

use tch::{Device, Kind, Tensor};

use super::{
    fused::{self, Places},
    varlen::Sequences,
};
use crate::torch::kernels::{Attention, Part, indices, spans};

/// Bounds the copies of keys that exist at once, unless one part has more.
const KEYS_PER_CALL: usize = 1 << 16;

/// The rows that a call takes from a tensor.
struct Gathered {
    rows: Vec<usize>,
    /// Consecutive rows are read where they lie.
    by: Result<Range<usize>, Tensor>,
    places: OnceCell<Places>,
}

impl Gathered {
    fn new(rows: Vec<usize>, device: Device) -> Self {
        let by = match &spans(rows.iter().copied())[..] {
            [span] => Ok(span.clone()),
            _ => Err(indices(rows.iter().copied(), device)),
        };
        Self { rows, by, places: OnceCell::new() }
    }

    fn take(&self, all: &Tensor, dimension: i64) -> Tensor {
        match &self.by {
            Ok(span) => all.narrow(dimension, span.start as i64, span.len() as i64),
            Err(rows) => all.index_select(dimension, rows),
        }
    }

    fn is_all_of(&self, all: &Tensor) -> bool {
        self.by.as_ref().is_ok_and(|span| *span == (0..all.size()[0] as usize))
    }

    fn places_in(&self, all: &Tensor) -> &Places {
        self.places.get_or_init(|| {
            let lists = Places::describe(self.rows.iter().copied(), all.size()[0] as usize);
            let [starts, places] = lists.map(|list| indices(list, all.device()));
            // SAFETY: they are as described, and never change.
            unsafe { Places::new(starts, places) }
        })
    }
}

struct Call {
    /// Of the queries, and of the keys and values.
    rows: [Gathered; 2],
    sequences: Sequences,
}

impl Call {
    fn new(parts: &[&Part], device: Device) -> Self {
        let queries = parts.iter().flat_map(|part| part.queries.iter().copied()).collect();
        let keys = parts.iter().flat_map(|part| part.key_rows()).collect();
        let counts: [Vec<usize>; 2] = [|part: &&Part| part.queries.len(), |part: &&Part| part.key_count()]
            .map(|of| parts.iter().map(of).collect());
        let sequences = Sequences {
            most: counts.each_ref().map(|counts| counts.iter().copied().max().unwrap_or(0) as i64),
            starts: counts.map(|counts| indices([vec![0], counts].concat(), device).cumsum(0, Kind::Int)),
            key_counts: None,
            is_causal: parts[0].is_causal,
        };
        Self { rows: [queries, keys].map(|rows| Gathered::new(rows, device)), sequences }
    }

    fn gather(&self, qkv: [&Tensor; 3]) -> [Tensor; 3] {
        std::array::from_fn(|n| self.rows[n.min(1)].take(qkv[n], 0))
    }
}

pub struct Flash {
    calls: Vec<Call>,
}

impl Flash {
    pub fn new(parts: &[Part], device: Device) -> Self {
        // Every row is in one causal part. So in this order the first call seldom has anything to gather or to merge.
        let mut parts: Vec<&Part> = parts.iter().collect();
        parts.sort_by_key(|part| (!part.is_causal, part.queries[0]));
        let mut keys = 0;
        let calls = parts.chunk_by_mut(|before, part| {
            keys += before.key_count();
            let joins = before.is_causal == part.is_causal && keys + part.key_count() <= KEYS_PER_CALL;
            keys *= usize::from(joins);
            joins
        });
        Self { calls: calls.map(|parts| Call::new(parts, device)).collect() }
    }
}

impl Attention for Flash {
    fn forward(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        let merged = self.calls.iter().fold(None, |earlier, call| {
            let (found, queries) = (call.sequences.attend(call.gather(qkv).each_ref()), &call.rows[0]);
            let is_whole = earlier.is_none() && queries.is_all_of(qkv[0]);
            Some(if is_whole { found } else { fused::merge(found, queries.places_in(qkv[0]), 1, earlier) })
        });
        let [output, log_sums] = merged.expect("a pass has a token");
        [output, log_sums.tr()]
    }

    fn back(&self, qkv: [&Tensor; 3], [output, log_sums]: [&Tensor; 2], upstream: &Tensor) -> [Tensor; 3] {
        let mut sums = [None, None, None];
        for call in &self.calls {
            let [output, upstream] = [output, upstream].map(|all| call.rows[0].take(all, 0));
            let attended = [&output, &call.rows[0].take(&log_sums.tr(), 1).contiguous()];
            let gradients = call.sequences.back(call.gather(qkv).each_ref(), attended, &upstream);
            for (n, (sum, gradient)) in sums.iter_mut().zip(gradients).enumerate() {
                let (rows, gradient) = (&call.rows[n.min(1)], gradient.contiguous());
                if sum.is_none() && rows.is_all_of(qkv[n]) {
                    *sum = Some(gradient);
                } else {
                    fused::add_gathered(
                        sum.get_or_insert_with(|| qkv[n].zeros_like()),
                        &gradient,
                        rows.places_in(qkv[n]),
                    );
                }
            }
        }
        sums.map(|sum| sum.expect("a pass has a token"))
    }
}
