//! Attention over many sequences of different lengths, packed end to end, in one call. bf16 goes to flash attention.
//! Single precision, which is all that a GPU older than Ampere has, goes to the memory-efficient kernel.

use tch::{Kind, Tensor};

use crate::torch::binding::operators::{AttentionKernel, attention};

/// The memory-efficient kernel fills each sequence's LSE out to a multiple of this.
pub const LSE_ALIGNMENT: i64 = 32;

pub struct Varlen {
    /// Where each one's queries start, and where its keys do, with an end after the last. They have 32 bits.
    pub cu_seqlens: [Tensor; 2],
    /// Absent if each one's keys end where the next one's start.
    pub seqused_k: Option<Tensor>,
    /// At least the most queries, and the most keys, that one has.
    pub max_seqlen: [i64; 2],
    pub is_causal: bool,
}

impl Varlen {
    /// The output, and the LSE as `[heads, queries]`. Rows that are in no sequence are left unwritten.
    pub fn attend(&self, qkv: [&Tensor; 3]) -> [Tensor; 2] {
        let call = |kernel, qkv: [&Tensor; 3], max_seqlen| {
            attention(kernel, qkv, &self.cu_seqlens, self.seqused_k.as_ref(), max_seqlen, self.is_causal)
        };
        if qkv[0].kind() == Kind::BFloat16 {
            // With a longest sequence of one query, flash attention would lay out its LSE differently.
            return call(AttentionKernel::Flash, qkv, self.max_seqlen.map(|max_seqlen| max_seqlen.max(2)));
        }
        let [output, lse] = call(AttentionKernel::MemoryEfficient, repeat_kv(qkv).each_ref(), self.max_seqlen);
        [output.get(0), lse.transpose(0, 1).flatten(1, 2).index_select(1, &self.padded_places(qkv[0]))]
    }

    /// The output and the LSE may be those of attention over more keys, of which these then get their share.
    pub fn backward(&self, qkv: [&Tensor; 3], [output, lse]: [&Tensor; 2], grad_output: &Tensor) -> [Tensor; 3] {
        let ([query_starts, key_starts], [max_seqlen_q, max_seqlen_k]) = (&self.cu_seqlens, self.max_seqlen);
        // Only dropout reads the generator's state.
        let state = Tensor::empty([2], (Kind::Int64, grad_output.device()));
        if grad_output.kind() == Kind::BFloat16 {
            let [queries, keys, values] = qkv;
            #[rustfmt::skip]
            return Tensor::internal_flash_attention_backward(
                grad_output, queries, keys, values, output, lse, query_starts, key_starts, max_seqlen_q, max_seqlen_k,
                0.0, self.is_causal, &state, &state, None, None, None,
            ).into();
        }
        let shape = [lse.size()[0], query_starts.size()[0] - 1, self.padded_length()];
        let padded = Tensor::full(shape, f64::INFINITY, (Kind::Float, lse.device()));
        _ = padded.flatten(1, 2).index_copy_(1, &self.padded_places(qkv[0]), lse);
        let ([queries, keys, values], mask) = (repeat_kv(qkv), 2 * i64::from(self.is_causal));
        #[rustfmt::skip]
        let (grad_queries, grad_keys, grad_values, _) = Tensor::internal_efficient_attention_backward(
            &grad_output.unsqueeze(0), &queries, &keys, &values, None, &output.unsqueeze(0), Some(query_starts),
            Some(key_starts), max_seqlen_q, max_seqlen_k, &padded.transpose(0, 1).contiguous(), 0.0, &state, &state, mask,
            false, None, None, None, false,
        );
        let shared = |each: Tensor| each.get(0).unflatten(1, [qkv[1].size()[1], -1]).sum_dim_intlist(2, false, None);
        [grad_queries.get(0), shared(grad_keys), shared(grad_values)]
    }

    fn padded_length(&self) -> i64 {
        (self.max_seqlen[0] + LSE_ALIGNMENT - 1) / LSE_ALIGNMENT * LSE_ALIGNMENT
    }

    /// Where each query's LSE is, when each sequence has `padded_length` places.
    fn padded_places(&self, queries: &Tensor) -> Tensor {
        let (rows, cu_seqlens) =
            (Tensor::arange(queries.size()[0], (Kind::Int, queries.device())), &self.cu_seqlens[0]);
        let sequences = rows.bucketize(&cu_seqlens.slice(0, 1, -1, 1), false, true);
        let within = (rows - cu_seqlens.index_select(0, &sequences)).clamp_max(self.padded_length() - 1);
        sequences * self.padded_length() + within
    }
}

/// The memory-efficient kernel takes a batch of one, with a head of keys and values for each head of queries.
fn repeat_kv(qkv: [&Tensor; 3]) -> [Tensor; 3] {
    qkv.map(|all| {
        let queries_per_kv = qkv[0].size()[1] / all.size()[1];
        all.unsqueeze(2).expand([-1, -1, queries_per_kv, -1], false).flatten(1, 2).unsqueeze(0)
    })
}
