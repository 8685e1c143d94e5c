//! Attention over many sequences of different lengths, packed end to end, in one call.

use std::ops::Range;

use tch::{Kind, Tensor};

use crate::torch::binding::operators;

pub struct Sequences {
    /// Where each one's queries start, and where its keys do, with an end after the last. They have 32 bits.
    pub starts: [Tensor; 2],
    /// Absent if each one's keys end where the next one's start.
    pub key_counts: Option<Tensor>,
    /// At least the most queries, and the most keys, that one has.
    pub most: [i64; 2],
    pub is_causal: bool,
}

/// Flash attention takes only 16-bit values on a GPU. Anything else is computed plainly, a sequence at a time.
pub fn has_flash(tensor: &Tensor) -> bool {
    tensor.device().is_cuda() && tensor.kind() == Kind::BFloat16
}

impl Sequences {
    /// The output, and the log-sums as `[heads, queries]`.
    pub fn attend(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        if has_flash(qkv[0]) {
            // With a longest sequence of one query, flash attention would lay out its log-sums differently.
            let most = self.most.map(|most| most.max(2));
            return operators::flash(qkv, &self.starts, self.key_counts.as_ref(), most, self.is_causal);
        }
        // Flash attention leaves the rows of no sequence unwritten, so nothing may depend on them.
        let (output, heads) = (qkv[0].full_like(f64::NAN), qkv[0].size()[1]);
        let log_sums = qkv[0].select(2, 0).tr().to_kind(Kind::Float).full_like(f64::NAN);
        for [queries, keys] in self.ranges() {
            let scores = self.scores(&by_head(qkv[0], &queries, heads), &by_head(qkv[1], &keys, heads));
            let attended = scores.softmax(2, None).matmul(&by_head(qkv[2], &keys, heads));
            rows(&output, &queries).copy_(&attended.transpose(0, 1));
            rows(&log_sums.tr(), &queries).copy_(&scores.logsumexp(2, false).tr());
        }
        [output, log_sums]
    }

    /// The output and the log-sums may be those of attention over more keys, of which these then get their share.
    pub fn back(&self, qkv: [&Tensor; 3], [output, log_sums]: [&Tensor; 2], upstream: &Tensor) -> [Tensor; 3] {
        if has_flash(qkv[0]) {
            let ([queries, keys, values], [most_queries, most_keys]) = (qkv, self.most);
            // Only dropout reads the generator's state.
            let state = Tensor::empty([2], (Kind::Int64, queries.device()));
            let [query_starts, key_starts] = &self.starts;
            #[rustfmt::skip]
            return Tensor::internal_flash_attention_backward(
                upstream, queries, keys, values, output, log_sums, query_starts, key_starts, most_queries, most_keys,
                0.0, self.is_causal, &state, &state, None, None, None,
            ).into();
        }
        let gradients = qkv.map(Tensor::zeros_like);
        let (_, heads, head_width) = output.size3().expect("has heads");
        for [queries, keys] in self.ranges() {
            let [q, output, upstream] = [qkv[0], output, upstream].map(|all| by_head(all, &queries, heads));
            let [k, v] = [qkv[1], qkv[2]].map(|all| by_head(all, &keys, heads));
            let weights = (self.scores(&q, &k) - rows(&log_sums.tr(), &queries).tr().unsqueeze(2)).exp();
            let by_weights = upstream.matmul(&v.transpose(1, 2)) - (&upstream * output).sum_dim_intlist(2, true, None);
            let by_scores = &weights * by_weights / (head_width as f64).sqrt();
            rows(&gradients[0], &queries).copy_(&by_scores.matmul(&k).transpose(0, 1));
            let by_keys = [by_scores.transpose(1, 2).matmul(&q), weights.transpose(1, 2).matmul(&upstream)];
            for (all, found) in gradients[1..].iter().zip(by_keys) {
                let shared = found.unflatten(0, [all.size()[1], -1]).sum_dim_intlist(1, false, None);
                rows(all, &keys).copy_(&shared.transpose(0, 1));
            }
        }
        gradients
    }

    fn scores(&self, queries: &Tensor, keys: &Tensor) -> Tensor {
        let mut scores = queries.matmul(&keys.transpose(1, 2)) / (queries.size()[2] as f64).sqrt();
        if self.is_causal {
            let (queries, keys) = (queries.size()[1], keys.size()[1]);
            let later = Tensor::ones([queries, keys], (Kind::Bool, scores.device())).triu(keys - queries + 1);
            _ = scores.masked_fill_(&later, f64::NEG_INFINITY);
        }
        scores
    }

    /// The queries and the keys of each sequence that has any.
    fn ranges(&self) -> Vec<[Range<i64>; 2]> {
        let read = |tensor: &Tensor| Vec::<i64>::try_from(tensor).expect("a vector");
        let ([queries, keys], counts) = (self.starts.each_ref().map(read), self.key_counts.as_ref().map(read));
        let end = |n: usize| counts.as_ref().map_or(keys[n + 1], |counts| keys[n] + counts[n]);
        let all = (0..queries.len() - 1).map(|n| [queries[n]..queries[n + 1], keys[n]..end(n)]);
        let within = |ranges: &[Range<i64>; 2]| (0..2).all(|n| ranges[n].end - ranges[n].start <= self.most[n]);
        all.filter(|[queries, _]| !queries.is_empty()).inspect(|ranges| assert!(within(ranges))).collect()
    }
}

fn rows(all: &Tensor, range: &Range<i64>) -> Tensor {
    all.slice(0, range.start, range.end, 1)
}

/// `[heads, rows, head_width]` in single precision, with shared heads repeated.
fn by_head(all: &Tensor, range: &Range<i64>, heads: i64) -> Tensor {
    rows(all, range).to_kind(Kind::Float).transpose(0, 1).repeat_interleave_self_int(heads / all.size()[1], 0, None)
}
