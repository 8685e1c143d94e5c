//! Decoding's attention. It reads keys where they lie in the KV cache, and all else from the device, so that a CUDA
//! graph can replay it.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::{
    fused::{self, Places},
    varlen::Sequences,
};
use crate::torch::kernels::{Heads, Part};

/// Longer spans are cut, since a GPU works on spans side by side but along each in turn.
const SPAN: usize = 512;

/// The sizes of a decoding pass's attention. A pass with smaller ones can be filled out to them.
#[derive(Clone, Copy)]
pub struct PagedShape {
    pub rows: usize,
    spans: usize,
    /// The pairs of a query and a span.
    results: usize,
    rows_of_a_span: usize,
}

fn short_spans(parts: &[Part]) -> impl Iterator<Item = (&[usize], Range<usize>)> + Clone {
    let cut = |span: &Range<usize>| {
        let end = span.end;
        span.clone().step_by(SPAN).map(move |start| start..end.min(start + SPAN))
    };
    parts.iter().flat_map(move |part| part.keys.iter().flat_map(cut).map(|span| (&*part.queries, span)))
}

impl PagedShape {
    /// Rounded up, so that it lasts for many tokens.
    pub fn of(parts: &[Part], rows: usize) -> Self {
        let [rows, spans, results, rows_of_a_span] = [
            rows,
            short_spans(parts).count(),
            short_spans(parts).map(|(queries, _)| queries.len()).sum(),
            parts.iter().map(|part| part.queries.len()).max().unwrap_or(0),
        ]
        .map(usize::next_power_of_two);
        Self { rows, spans, results, rows_of_a_span }
    }

    /// Whether it is large enough for `other`, and not wastefully so.
    pub fn suits(self, other: Self) -> bool {
        let [own, other] = [self, other].map(|of| [of.rows, of.spans, of.results, of.rows_of_a_span]);
        own.into_iter().zip(other).all(|(own, other)| (other..=2 * other).contains(&own))
    }

    fn lengths(self) -> [usize; 6] {
        [self.rows, self.spans + 1, self.spans + 1, self.spans, self.rows + 1, self.results]
    }

    /// All that [`Paged::new`] needs to know of `parts`, which are not causal, and of the slots that their rows' keys
    /// go to. Its length depends only on the shape.
    pub fn describe(self, parts: &[Part], slots: Vec<usize>) -> impl Iterator<Item = i64> {
        let queries = short_spans(parts).flat_map(|(queries, _)| queries.iter().copied());
        let [starts, places] = Places::describe(queries, self.rows);
        let lists = [
            slots,
            [0].into_iter().chain(short_spans(parts).map(|(queries, _)| queries.len())).collect(),
            short_spans(parts).map(|(_, span)| span.start).collect(),
            short_spans(parts).map(|(_, span)| span.len()).collect(),
            starts,
            places,
        ];
        lists.into_iter().zip(self.lengths()).flat_map(|(mut list, length)| {
            assert!(list.len() <= length, "the shape is too small");
            list.resize(length, 0);
            list.into_iter().map(|value| value as i64)
        })
    }
}

pub struct Paged {
    slots: Tensor,
    sequences: Sequences,
    places: Places,
    sharing: i64,
}

impl Paged {
    /// `sharing` is how many query heads share a head of keys. They become rows of one head, so that those keys are
    /// read once.
    ///
    /// # Safety
    /// `description` must hold what `shape` described, and every cache that this is given must have those slots.
    pub unsafe fn new(shape: PagedShape, description: &Tensor, sharing: i64) -> Self {
        let [slots, query_counts, key_starts, key_counts, starts, places] = description
            .split_with_sizes(shape.lengths().map(|length| length as i64), 0)
            .try_into()
            .expect("six lengths");
        let sequences = Sequences {
            starts: [(query_counts * sharing).cumsum(0, Kind::Int), key_starts.to_kind(Kind::Int)],
            key_counts: Some(key_counts.to_kind(Kind::Int)),
            most: [shape.rows_of_a_span as i64 * sharing, SPAN as i64],
            is_causal: false,
        };
        // SAFETY: the caller vouches for them.
        Self { slots, sequences, places: unsafe { Places::new(starts, places) }, sharing }
    }

    /// Adds the keys and values of `heads` to a layer's cache, and attends to it.
    pub fn forward(&self, heads: &Heads, cache: &[Tensor; 2]) -> [Tensor; 2] {
        // SAFETY: whoever made this vouched for the slots.
        let queries = unsafe { fused::rotate_into(heads, cache, &self.slots, &self.places) };
        let found = self.sequences.attend([&queries, &cache[0], &cache[1]]);
        let [output, log_sums] = fused::merge(found, &self.places, self.sharing, None);
        [output, log_sums.tr()]
    }
}
