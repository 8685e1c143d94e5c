//! Attention over many sequences of different lengths, packed end to end, in one call. bf16 goes to flash attention.
//! Single precision, which is all that a GPU older than Ampere has, goes to the memory-efficient kernel.

use tch::{Kind, Tensor};

use crate::torch::binding::operators::{AttentionKernel, attention};

/// The memory-efficient kernel fills each sequence's log-sums out to a multiple of this.
pub const LOG_SUMS_BLOCK: i64 = 32;

pub struct Sequences {
    /// Where each one's queries start, and where its keys do, with an end after the last. They have 32 bits.
    pub starts: [Tensor; 2],
    /// Absent if each one's keys end where the next one's start.
    pub key_counts: Option<Tensor>,
    /// At least the most queries, and the most keys, that one has.
    pub most: [i64; 2],
    pub is_causal: bool,
}

impl Sequences {
    /// The output, and the log-sums as `[heads, queries]`. Rows that are in no sequence are left unwritten.
    pub fn attend(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        let call = |kernel, qkv: [&Tensor; 3], most| {
            attention(kernel, qkv, &self.starts, self.key_counts.as_ref(), most, self.is_causal)
        };
        if qkv[0].kind() == Kind::BFloat16 {
            // With a longest sequence of one query, flash attention would lay out its log-sums differently.
            return call(AttentionKernel::Flash, qkv, self.most.map(|most| most.max(2)));
        }
        let [output, log_sums] = call(AttentionKernel::MemoryEfficient, unshared(qkv).each_ref(), self.most);
        [output.get(0), log_sums.transpose(0, 1).flatten(1, 2).index_select(1, &self.padded_places(qkv[0]))]
    }

    /// The output and the log-sums may be those of attention over more keys, of which these then get their share.
    pub fn back(&self, qkv: [&Tensor; 3], [output, log_sums]: [&Tensor; 2], upstream: &Tensor) -> [Tensor; 3] {
        let ([query_starts, key_starts], [most_queries, most_keys]) = (&self.starts, self.most);
        // Only dropout reads the generator's state.
        let state = Tensor::empty([2], (Kind::Int64, upstream.device()));
        if upstream.kind() == Kind::BFloat16 {
            let [queries, keys, values] = qkv;
            #[rustfmt::skip]
            return Tensor::internal_flash_attention_backward(
                upstream, queries, keys, values, output, log_sums, query_starts, key_starts, most_queries, most_keys,
                0.0, self.is_causal, &state, &state, None, None, None,
            ).into();
        }
        let shape = [log_sums.size()[0], query_starts.size()[0] - 1, self.padded_length()];
        let padded = Tensor::full(shape, f64::INFINITY, (Kind::Float, log_sums.device()));
        _ = padded.flatten(1, 2).index_copy_(1, &self.padded_places(qkv[0]), log_sums);
        let ([queries, keys, values], mask) = (unshared(qkv), 2 * i64::from(self.is_causal));
        #[rustfmt::skip]
        let (by_queries, by_keys, by_values, _) = Tensor::internal_efficient_attention_backward(
            &upstream.unsqueeze(0), &queries, &keys, &values, None, &output.unsqueeze(0), Some(query_starts),
            Some(key_starts), most_queries, most_keys, &padded.transpose(0, 1).contiguous(), 0.0, &state, &state, mask,
            false, None, None, None, false,
        );
        let shared = |each: Tensor| each.get(0).unflatten(1, [qkv[1].size()[1], -1]).sum_dim_intlist(2, false, None);
        [by_queries.get(0), shared(by_keys), shared(by_values)]
    }

    fn padded_length(&self) -> i64 {
        (self.most[0] + LOG_SUMS_BLOCK - 1) / LOG_SUMS_BLOCK * LOG_SUMS_BLOCK
    }

    /// Where each query's log-sum is, when each sequence has `padded_length` places.
    fn padded_places(&self, queries: &Tensor) -> Tensor {
        let (rows, starts) = (Tensor::arange(queries.size()[0], (Kind::Int, queries.device())), &self.starts[0]);
        let sequences = rows.bucketize(&starts.slice(0, 1, -1, 1), false, true);
        let within = (rows - starts.index_select(0, &sequences)).clamp_max(self.padded_length() - 1);
        sequences * self.padded_length() + within
    }
}

/// The memory-efficient kernel takes a batch of one, with a head of keys and values for each head of queries.
fn unshared(qkv: [&Tensor; 3]) -> [Tensor; 3] {
    qkv.map(|all| {
        let sharing = qkv[0].size()[1] / all.size()[1];
        all.unsqueeze(2).expand([-1, -1, sharing, -1], false).flatten(1, 2).unsqueeze(0)
    })
}
