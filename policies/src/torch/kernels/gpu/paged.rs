//! Decoding's paged attention. It reads keys where they lie in the KV cache, and all else from the device, so that
//! a CUDA graph can replay it.
//!
//! As in flash-decoding, each row's keys are cut into splits whose results are merged. Every row has the same number
//! of splits, padded if need be, so that results are a dense `[splits, rows]` and merging them gathers nothing.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::varlen::Varlen;
use crate::torch::kernels::Segment;

/// Longer spans are cut, since a GPU works on spans side by side but along each in turn.
const SPAN: usize = 512;
/// Flash attention takes at least this many rows in a block, so as many that only pad a split go together.
const PADDING_ROWS: usize = 16;

/// Neighbouring rows of one split, and the keys that they attend to. Those that pad it have none.
struct Span {
    rows: usize,
    keys: Option<Range<usize>>,
}

/// The sizes of a decoding pass's attention. A pass with smaller ones can be padded to them.
#[derive(Clone, Copy)]
pub struct PagedShape {
    pub rows: usize,
    splits: usize,
    spans: usize,
    rows_of_a_span: usize,
}

/// For each split, the rows and the keys of its spans, in the rows' order. A segment's rows must be neighbours.
fn splits(segments: &[Segment], rows: usize) -> Vec<Vec<[Range<usize>; 2]>> {
    let (mut splits, mut taken) = (Vec::new(), vec![0; rows]);
    for segment in segments {
        let rows = segment.queries[0]..segment.queries[0] + segment.queries.len();
        assert!(segment.queries.iter().copied().eq(rows.clone()) && !segment.is_causal);
        let mut split = taken[rows.clone()].iter().copied().max().unwrap_or(0);
        for (start, end) in
            segment.keys.iter().flat_map(|keys| keys.clone().step_by(SPAN).map(|start| (start, keys.end)))
        {
            splits.resize(splits.len().max(split + 1), Vec::new());
            splits[split].push([rows.clone(), start..end.min(start + SPAN)]);
            split += 1;
        }
        taken[rows].fill(split);
    }
    splits.iter_mut().for_each(|split| split.sort_by_key(|[rows, _]| rows.start));
    splits
}

impl PagedShape {
    /// Rounded up, so that it lasts for many tokens.
    pub fn of(segments: &[Segment], rows: usize) -> Self {
        let widest = segments.iter().map(|segment| segment.queries.len()).fold(PADDING_ROWS, usize::max);
        let [rows, splits, rows_of_a_span] = [rows, splits(segments, rows).len(), widest].map(usize::next_power_of_two);
        let shape = Self { rows, splits, spans: 0, rows_of_a_span };
        Self { spans: shape.spans(segments).len().next_power_of_two(), ..shape }
    }

    /// Whether it is large enough for the pass whose own shape is `needed`, and not wastefully so.
    pub fn suits(self, needed: Self, segments: &[Segment]) -> bool {
        let [own, needed] = [self, needed].map(|of| [of.rows, of.splits, of.spans, of.rows_of_a_span]);
        own.into_iter().zip(needed).all(|(own, needed)| (needed..=2 * needed).contains(&own))
            && self.spans(segments).len() <= self.spans
    }

    /// They cover every row of every split in turn.
    fn spans(self, segments: &[Segment]) -> Vec<Span> {
        let padding = |rows: Range<usize>| {
            let starts = rows.clone().step_by(PADDING_ROWS);
            starts.map(move |start| Span { rows: PADDING_ROWS.min(rows.end - start), keys: None })
        };
        let (mut splits, mut spans) = (splits(segments, self.rows), Vec::new());
        splits.resize(self.splits, Vec::new());
        for split in splits {
            let mut covered = 0;
            for [rows, keys] in split {
                spans.extend(padding(covered..rows.start).chain([Span { rows: rows.len(), keys: Some(keys) }]));
                covered = rows.end;
            }
            spans.extend(padding(covered..self.rows));
        }
        spans
    }

    fn lengths(self) -> [usize; 4] {
        [self.spans + 1, self.spans + 1, self.spans, self.splits * self.rows]
    }

    /// All that [`PagedAttention::new`] needs to know of `segments`. Its length depends only on the shape.
    pub fn describe(self, segments: &[Segment]) -> impl Iterator<Item = i64> {
        let spans = self.spans(segments);
        // What pads a split attends to one real key, so that its result is a number that a weight of 0 removes.
        let any = segments[0].keys[0].start;
        let keys = spans.iter().map(|span| span.keys.clone().unwrap_or(any..any + 1));
        let lists: [Vec<usize>; 4] = [
            [0].into_iter().chain(spans.iter().map(|span| span.rows)).collect(),
            keys.clone().map(|keys| keys.start).collect(),
            keys.map(|keys| keys.len()).collect(),
            spans.iter().flat_map(|span| vec![usize::from(span.keys.is_none()); span.rows]).collect(),
        ];
        lists.into_iter().zip(self.lengths()).flat_map(|(mut list, length)| {
            assert!(list.len() <= length, "the shape is too small");
            list.resize(length, 0);
            list.into_iter().map(|value| value as i64)
        })
    }
}

pub struct PagedAttention {
    varlen: Varlen,
    /// `[splits, rows, 1]`. Added to the LSE, so that the padding has no weight.
    bias: Tensor,
}

impl PagedAttention {
    /// `queries_per_kv` is how many query heads share a head of keys.
    pub fn new(shape: PagedShape, description: &Tensor, queries_per_kv: i64) -> Self {
        let lengths = shape.lengths().map(|length| length as i64);
        let [row_counts, key_starts, seqused_k, is_padding] =
            description.split_with_sizes(lengths, 0).try_into().expect("four lengths");
        let varlen = Varlen {
            cu_seqlens: [(row_counts * queries_per_kv).cumsum(0, Kind::Int), key_starts.to_kind(Kind::Int)],
            seqused_k: Some(seqused_k.to_kind(Kind::Int)),
            max_seqlen: [shape.rows_of_a_span as i64 * queries_per_kv, SPAN as i64],
            is_causal: false,
        };
        // Finite, so that a row of padding alone stays a number.
        Self { varlen, bias: is_padding.view([-1, shape.rows as i64, 1]).to_kind(Kind::Float) * -1e30 }
    }

    /// No backward pass follows, so the LSE are left unmerged.
    pub fn forward(&self, [queries, keys, values]: [&Tensor; 3]) -> [Tensor; 2] {
        // The heads that share keys become rows of one head, so that those keys are read once.
        let fold = |heads: &Tensor| heads.unflatten(1, [keys.size()[1], -1]).transpose(1, 2);
        let folded = fold(queries).expand([self.bias.size()[0], -1, -1, -1, -1], false).contiguous();
        let [outputs, lse] = self.varlen.attend([&folded.flatten(0, 2), keys, values]);
        let lse = lse.unflatten(1, &folded.size()[..3]) + &self.bias;
        let weights = lse.softmax(1, None).permute([1, 2, 3, 0]).unsqueeze(4);
        let output = Tensor::empty(queries.size(), (queries.kind(), queries.device()));
        _ = outputs.view_as(&folded).g_mul_(&weights).sum_intlist_out(&fold(&output), 0, false, None);
        [output, lse]
    }
}
