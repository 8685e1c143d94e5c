//! Attention in parts by variable-length flash attention: each part is one of its sequences, and a query's results
//! from its parts are merged by their log-sums.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::varlen::Sequences;
use crate::torch::kernels::{Attention, Part, indices, places};

/// Bounds the copies of keys that exist at once, unless one part has more.
const KEYS_PER_CALL: usize = 1 << 16;
/// Longer spans are cut, since a GPU works on spans side by side but along each in turn.
const SPAN: usize = 512;

/// For each row, the places of its parts' results: `[rows, most parts]`, filled out with -1.
fn merge_table(queries: impl Iterator<Item = usize>, rows: usize, width: usize) -> impl Iterator<Item = i64> {
    let row = move |places: Vec<usize>| (0..width).map(move |n| places.get(n).map_or(-1, |&place| place as i64));
    places(queries, rows).into_iter().flat_map(row)
}

struct Merge {
    places: Tensor,
    /// Added to the log-sums, so that the filling has no weight.
    bias: Tensor,
}

impl Merge {
    fn new(table: &Tensor) -> Self {
        // Finite, so that a row of filling alone stays a number.
        Self { places: table.clamp_min(0).view(-1), bias: table.lt(0).unsqueeze(2).to_kind(Kind::Float) * -1e30 }
    }

    /// Takes `[results, heads, head_width]` and `[results, heads]`. The log-sums come back as `[rows, parts, heads]`.
    fn apply(&self, outputs: &Tensor, log_sums: &Tensor) -> [Tensor; 2] {
        let by_row = |all: &Tensor| all.index_select(0, &self.places).unflatten(0, &self.bias.size()[..2]);
        let log_sums = by_row(log_sums) + &self.bias;
        let weights = log_sums.softmax(1, None).unsqueeze(3).to_kind(outputs.kind());
        [(by_row(outputs) * weights).sum_dim_intlist(1, false, None), log_sums]
    }
}

struct Call {
    /// The rows that are gathered for it: those of the queries, and those of the keys.
    rows: [Tensor; 2],
    sequences: Sequences,
}

impl Call {
    fn new(parts: &[&Part], device: Device) -> Self {
        let upload = |all: Vec<usize>| indices(all, device);
        let queries = parts.iter().flat_map(|part| part.queries.iter().copied()).collect();
        let keys = parts.iter().flat_map(|part| part.key_rows()).collect();
        let counts: [Vec<usize>; 2] = [|part: &&Part| part.queries.len(), |part: &&Part| part.key_count()]
            .map(|of| parts.iter().map(of).collect());
        let sequences = Sequences {
            most: counts.each_ref().map(|counts| counts.iter().copied().max().unwrap_or(0) as i64),
            starts: counts.map(|counts| upload([vec![0], counts].concat()).cumsum(0, Kind::Int)),
            key_counts: None,
            is_causal: parts[0].is_causal,
        };
        Self { rows: [queries, keys].map(upload), sequences }
    }

    fn gather(&self, qkv: [&Tensor; 3]) -> [Tensor; 3] {
        std::array::from_fn(|n| qkv[n].index_select(0, &self.rows[n.min(1)]))
    }
}

/// For prefilling, grading and training.
pub struct Flash {
    calls: Vec<Call>,
    merge: Merge,
}

impl Flash {
    pub fn new(parts: &[Part], rows: usize, device: Device) -> Self {
        let mut parts: Vec<&Part> = parts.iter().collect();
        parts.sort_by_key(|part| part.is_causal);
        let mut keys = 0;
        let calls = parts.chunk_by_mut(|before, part| {
            keys += before.key_count();
            let joins = before.is_causal == part.is_causal && keys + part.key_count() <= KEYS_PER_CALL;
            keys *= usize::from(joins);
            joins
        });
        let calls = calls.map(|parts| Call::new(parts, device)).collect();
        let queries = parts.iter().flat_map(|part| part.queries.iter().copied());
        let width = places(queries.clone(), rows).iter().map(Vec::len).max().unwrap_or(0);
        let table = Tensor::from_slice(&merge_table(queries, rows, width).collect::<Vec<_>>());
        Self { calls, merge: Merge::new(&table.view([rows as i64, -1]).to(device)) }
    }
}

impl Attention for Flash {
    fn forward(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        let results = self.calls.iter().map(|call| call.sequences.attend(call.gather(qkv).each_ref()).into());
        let (outputs, log_sums): (Vec<Tensor>, Vec<Tensor>) = results.unzip();
        let [output, log_sums] = self.merge.apply(&Tensor::cat(&outputs, 0), &Tensor::cat(&log_sums, 1).tr());
        [output, log_sums.logsumexp(1, false)]
    }

    fn back(&self, qkv: [&Tensor; 3], [output, log_sums]: [&Tensor; 2], upstream: &Tensor) -> [Tensor; 3] {
        let mut sums = qkv.map(|like| Tensor::zeros(like.size(), (Kind::Float, like.device())));
        for call in &self.calls {
            let [output, log_sums, upstream] =
                [output, log_sums, upstream].map(|all| all.index_select(0, &call.rows[0]));
            let attended = [&output, &log_sums.tr().contiguous()];
            for (n, gradient) in
                call.sequences.back(call.gather(qkv).each_ref(), attended, &upstream).iter().enumerate()
            {
                _ = sums[n].index_add_(0, &call.rows[n.min(1)], &gradient.to_kind(Kind::Float));
            }
        }
        sums.map(|sum| sum.to_kind(upstream.kind()))
    }
}

/// The sizes of a decoding pass's attention. A pass with smaller ones can be filled out to them.
#[derive(Clone, Copy)]
pub struct PagedShape {
    pub rows: usize,
    spans: usize,
    /// The pairs of a query and a span.
    results: usize,
    spans_of_a_row: usize,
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
        let queries = short_spans(parts).flat_map(|(queries, _)| queries.iter().copied());
        let [rows, spans, results, spans_of_a_row, rows_of_a_span] = [
            rows,
            short_spans(parts).count(),
            queries.clone().count(),
            places(queries, rows).iter().map(Vec::len).max().unwrap_or(0),
            parts.iter().map(|part| part.queries.len()).max().unwrap_or(0),
        ]
        .map(usize::next_power_of_two);
        Self { rows, spans, results, spans_of_a_row, rows_of_a_span }
    }

    /// Whether it is large enough for `other`, and not wastefully so.
    pub fn suits(self, other: Self) -> bool {
        let [own, other] =
            [self, other].map(|of| [of.rows, of.spans, of.results, of.spans_of_a_row, of.rows_of_a_span]);
        own.into_iter().zip(other).all(|(own, other)| (other..=2 * other).contains(&own))
    }

    /// All that [`Paged::new`] needs to know of `parts`, which are not causal. Its length depends only on the shape.
    pub fn describe(self, parts: &[Part]) -> impl Iterator<Item = i64> {
        let filled = |values: Vec<usize>, length| values.into_iter().chain(std::iter::repeat(0)).take(length);
        let queries = short_spans(parts).flat_map(|(queries, _)| queries.iter().copied());
        let query_counts = [0].into_iter().chain(short_spans(parts).map(|(queries, _)| queries.len()));
        filled(queries.clone().collect(), self.results)
            .chain(filled(query_counts.collect(), self.spans + 1))
            .chain(filled(short_spans(parts).map(|(_, span)| span.start).collect(), self.spans + 1))
            .chain(filled(short_spans(parts).map(|(_, span)| span.len()).collect(), self.spans))
            .map(|value| value as i64)
            .chain(merge_table(queries, self.rows, self.spans_of_a_row))
    }
}

/// For decoding. It reads the keys where they lie in the cache, and everything else from the device.
pub struct Paged {
    queries: Tensor,
    sequences: Sequences,
    merge: Merge,
}

impl Paged {
    /// `sharing` is how many query heads share a head of keys.
    pub fn new(shape: PagedShape, description: &Tensor, sharing: i64) -> Self {
        let lengths = [shape.results, shape.spans + 1, shape.spans + 1, shape.spans, shape.rows * shape.spans_of_a_row];
        let [queries, query_counts, key_starts, key_counts, table] =
            description.split_with_sizes(lengths.map(|length| length as i64), 0).try_into().expect("five lengths");
        let sequences = Sequences {
            starts: [(query_counts * sharing).cumsum(0, Kind::Int), key_starts.to_kind(Kind::Int)],
            key_counts: Some(key_counts.to_kind(Kind::Int)),
            most: [shape.rows_of_a_span as i64 * sharing, SPAN as i64],
            is_causal: false,
        };
        Self { queries, sequences, merge: Merge::new(&table.view([shape.rows as i64, -1])) }
    }

    /// No backward pass follows, so the log-sums are left unmerged.
    pub fn forward(&self, [queries, keys, values]: [&Tensor; 3]) -> [Tensor; 2] {
        // The heads that share keys become rows of one head, so that those keys are read once.
        let (results, kv_heads) = (self.queries.size()[0], keys.size()[1]);
        let folded = queries.unflatten(1, [kv_heads, -1]).transpose(1, 2).index_select(0, &self.queries).flatten(0, 1);
        let [outputs, log_sums] = self.sequences.attend([&folded, keys, values]);
        let [outputs, log_sums] = [outputs, log_sums.tr()].map(|all| all.unflatten(0, [results, -1]).flatten(1, 2));
        let [output, log_sums] = self.merge.apply(&outputs, &log_sums);
        [output.unflatten(1, [-1, kv_heads]).transpose(1, 2).flatten(1, 2), log_sums]
    }
}
