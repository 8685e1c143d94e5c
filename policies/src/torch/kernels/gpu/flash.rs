//! Attention in parts by variable-length flash attention: each part is one of its sequences, and a query's results
//! from its parts are merged by their log-sums.

use tch::{Device, Kind, Tensor};

use super::varlen::Sequences;
use crate::torch::kernels::{Attention, Part, indices, places, upload};

/// Bounds the copies of keys that exist at once, unless one part has more.
const KEYS_PER_CALL: usize = 1 << 16;

struct Merge {
    places: Tensor,
    /// Added to the log-sums, so that the filling has no weight.
    bias: Tensor,
}

impl Merge {
    /// `queries` has the row of each result.
    fn new(queries: impl Iterator<Item = usize>, rows: usize, device: Device) -> Self {
        let places = places(queries, rows);
        let width = places.iter().map(Vec::len).max().unwrap_or(0);
        let filled =
            |row: &Vec<usize>| Vec::from_iter((0..width).map(|n| row.get(n).map_or(-1, |&place| place as i64)));
        let table = upload(&places.iter().flat_map(filled).collect::<Vec<_>>(), device).view([rows as i64, -1]);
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
        let on_device = |all: Vec<usize>| indices(all, device);
        let queries = parts.iter().flat_map(|part| part.queries.iter().copied()).collect();
        let keys = parts.iter().flat_map(|part| part.key_rows()).collect();
        let counts: [Vec<usize>; 2] = [|part: &&Part| part.queries.len(), |part: &&Part| part.key_count()]
            .map(|of| parts.iter().map(of).collect());
        let sequences = Sequences {
            most: counts.each_ref().map(|counts| counts.iter().copied().max().unwrap_or(0) as i64),
            starts: counts.map(|counts| on_device([vec![0], counts].concat()).cumsum(0, Kind::Int)),
            key_counts: None,
            is_causal: parts[0].is_causal,
        };
        Self { rows: [queries, keys].map(on_device), sequences }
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
        Self { calls, merge: Merge::new(queries, rows, device) }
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
