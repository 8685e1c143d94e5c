//! Attention over segments by varlen FlashAttention: each segment is one of its sequences, and a query's results from
//! its segments are merged by their LSE.

use tch::{Device, Kind, Tensor};

use super::varlen::Varlen;
use crate::torch::kernels::{Attention, Segment, indices, places, upload};

/// Bounds the copies of keys that exist at once, unless one segment has more.
const KEYS_PER_CALL: usize = 1 << 16;

struct MergeStates {
    places: Tensor,
    /// Added to the LSE, so that the padding has no weight.
    bias: Tensor,
}

impl MergeStates {
    /// `queries` has the row of each result.
    fn new(queries: impl Iterator<Item = usize>, rows: usize, device: Device) -> Self {
        let places = places(queries, rows);
        let width = places.iter().map(Vec::len).max().unwrap_or(0);
        let filled =
            |row: &Vec<usize>| Vec::from_iter((0..width).map(|n| row.get(n).map_or(-1, |&place| place as i64)));
        let table = upload(&places.iter().flat_map(filled).collect::<Vec<_>>(), device).view([rows as i64, -1]);
        // Finite, so that a row of padding alone stays a number.
        Self { places: table.clamp_min(0).view(-1), bias: table.lt(0).unsqueeze(2).to_kind(Kind::Float) * -1e30 }
    }

    /// Takes `[results, heads, head_dim]` and `[results, heads]`. The LSE comes back as `[rows, segments, heads]`.
    fn apply(&self, outputs: &Tensor, lse: &Tensor) -> [Tensor; 2] {
        let by_row = |all: &Tensor| all.index_select(0, &self.places).unflatten(0, &self.bias.size()[..2]);
        let lse = by_row(lse) + &self.bias;
        let weights = lse.softmax(1, None).unsqueeze(3).to_kind(outputs.kind());
        [(by_row(outputs) * weights).sum_dim_intlist(1, false, None), lse]
    }
}

struct VarlenCall {
    /// The rows that are gathered for it: those of the queries, and those of the keys.
    rows: [Tensor; 2],
    varlen: Varlen,
}

impl VarlenCall {
    fn new(segments: &[&Segment], device: Device) -> Self {
        let on_device = |all: Vec<usize>| indices(all, device);
        let queries = segments.iter().flat_map(|segment| segment.queries.iter().copied()).collect();
        let keys = segments.iter().flat_map(|segment| segment.key_rows()).collect();
        let counts: [Vec<usize>; 2] =
            [|segment: &&Segment| segment.queries.len(), |segment: &&Segment| segment.key_count()]
                .map(|of| segments.iter().map(of).collect());
        let varlen = Varlen {
            max_seqlen: counts.each_ref().map(|counts| counts.iter().copied().max().unwrap_or(0) as i64),
            cu_seqlens: counts.map(|counts| on_device([vec![0], counts].concat()).cumsum(0, Kind::Int)),
            seqused_k: None,
            is_causal: segments[0].is_causal,
        };
        Self { rows: [queries, keys].map(on_device), varlen }
    }

    fn gather(&self, qkv: [&Tensor; 3]) -> [Tensor; 3] {
        std::array::from_fn(|n| qkv[n].index_select(0, &self.rows[n.min(1)]))
    }
}

/// For prefilling, grading and training.
pub struct FlashAttention {
    calls: Vec<VarlenCall>,
    merge: MergeStates,
}

impl FlashAttention {
    pub fn new(segments: &[Segment], rows: usize, device: Device) -> Self {
        let mut segments: Vec<&Segment> = segments.iter().collect();
        segments.sort_by_key(|segment| segment.is_causal);
        let mut keys = 0;
        let calls = segments.chunk_by_mut(|before, segment| {
            keys += before.key_count();
            let joins = before.is_causal == segment.is_causal && keys + segment.key_count() <= KEYS_PER_CALL;
            keys *= usize::from(joins);
            joins
        });
        let calls = calls.map(|segments| VarlenCall::new(segments, device)).collect();
        let queries = segments.iter().flat_map(|segment| segment.queries.iter().copied());
        Self { calls, merge: MergeStates::new(queries, rows, device) }
    }
}

impl Attention for FlashAttention {
    fn forward(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        let results = self.calls.iter().map(|call| call.varlen.attend(call.gather(qkv).each_ref()).into());
        let (outputs, lse): (Vec<Tensor>, Vec<Tensor>) = results.unzip();
        let [output, lse] = self.merge.apply(&Tensor::cat(&outputs, 0), &Tensor::cat(&lse, 1).tr());
        [output, lse.logsumexp(1, false)]
    }

    fn backward(&self, qkv: [&Tensor; 3], [output, lse]: [&Tensor; 2], grad_output: &Tensor) -> [Tensor; 3] {
        let mut sums = qkv.map(|like| Tensor::zeros(like.size(), (Kind::Float, like.device())));
        for call in &self.calls {
            let [output, lse, grad_output] = [output, lse, grad_output].map(|all| all.index_select(0, &call.rows[0]));
            let attn_output = [&output, &lse.tr().contiguous()];
            for (n, gradient) in
                call.varlen.backward(call.gather(qkv).each_ref(), attn_output, &grad_output).iter().enumerate()
            {
                _ = sums[n].index_add_(0, &call.rows[n.min(1)], &gradient.to_kind(Kind::Float));
            }
        }
        sums.map(|sum| sum.to_kind(grad_output.kind()))
    }
}
