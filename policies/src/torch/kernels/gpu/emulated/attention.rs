//! Variable-length attention, computed plainly, under the contracts of PyTorch's `flash_api.cpp` and `attention.cu`.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tch::{Kind, Tensor};

use crate::torch::{binding::dispatcher::Arguments, kernels::gpu::varlen::LSE_ALIGNMENT};

/// Each sequence is a block of a CUDA grid.
const MAX_SEQUENCES: usize = 65_535;

pub fn flash_forward(arguments: &Arguments) -> Result<Vec<Tensor>> {
    let call = AttentionCall::flash(arguments, arguments.optional("seqused_k"))?;
    let is_regrouped = arguments.number("max_q") == Some(1.0) && call.qkv[0].size()[1] > call.qkv[1].size()[1];
    ensure!(!is_regrouped, "with `max_q` of 1, it would take each sequence to have one query, and regroup the heads");
    Ok(call.forward().into())
}

pub fn flash_backward(arguments: &Arguments) -> Result<Vec<Tensor>> {
    let (call, [output, lse, grad_output]) =
        (AttentionCall::flash(arguments, None)?, arguments.tensors(["out", "logsumexp", "grad_out"])?);
    ensure!(lse.is_contiguous(), "`logsumexp` is read as if it were contiguous");
    Ok(call.backward([&output, &lse], &grad_output)?.into())
}

pub fn efficient_forward(arguments: &Arguments) -> Result<Vec<Tensor>> {
    let (call, shape) = AttentionCall::efficient(arguments, arguments.optional("seqlen_k"))?;
    let ([output, lse], padded) = (call.forward(), Tensor::full(shape, f64::NAN, tch::kind::FLOAT_CPU));
    for (n, [queries, _]) in call.sequences.iter().enumerate() {
        padded.get(n as i64).narrow(1, 0, queries.end - queries.start).copy_(&rows(&lse.tr(), queries).tr());
    }
    Ok(vec![output.unsqueeze(0), padded])
}

pub fn efficient_backward(arguments: &Arguments) -> Result<Vec<Tensor>> {
    let ((call, shape), [output, padded, grad_output]) =
        (AttentionCall::efficient(arguments, None)?, arguments.tensors(["out", "logsumexp", "grad_out_"])?);
    ensure!(padded.size() == shape && padded.is_contiguous(), "`logsumexp` must be a contiguous {shape:?}");
    let own =
        |(n, [queries, _]): (usize, &[Range<i64>; 2])| padded.get(n as i64).narrow(1, 0, queries.end - queries.start);
    let lse = Tensor::cat(&call.sequences.iter().enumerate().map(own).collect::<Vec<_>>(), 1);
    Ok(call.backward([&output.get(0), &lse], &grad_output.get(0))?.map(|gradient| gradient.unsqueeze(0)).into())
}

struct AttentionCall {
    /// Each `[rows, heads, head_dim]`.
    qkv: [Tensor; 3],
    /// Each one's queries and keys.
    sequences: Vec<[Range<i64>; 2]>,
    is_causal: bool,
}

impl AttentionCall {
    fn flash(arguments: &Arguments, seqused_k: Option<Tensor>) -> Result<Self> {
        let qkv = arguments.tensors(["query", "key", "value"])?;
        let (_, heads, head_dim) = qkv[0].size3()?;
        ensure!([Kind::BFloat16, Kind::Half].contains(&qkv[0].kind()), "it takes only 16-bit values");
        ensure!(head_dim % 8 == 0 && head_dim <= 256, "`head_dim` must be a multiple of 8, up to 256");
        ensure!(heads % qkv[1].size3()?.1 == 0, "the heads of keys must divide those of queries");
        let names = [["cum_seq_q", "cum_seq_k"], ["max_q", "max_k"]];
        Self::new(arguments, qkv, names, seqused_k, arguments.number("is_causal") == Some(1.0))
    }

    /// Also gives the shape of its LSE.
    fn efficient(arguments: &Arguments, seqused_k: Option<Tensor>) -> Result<(Self, [i64; 3])> {
        let qkv = arguments.tensors(["query", "key", "value"])?;
        let (heads, mask) = (qkv[0].size4()?.2, arguments.number("custom_mask_type"));
        ensure!(qkv.iter().all(|all| all.size()[0] == 1), "packed sequences must be a batch of one");
        ensure!(qkv[1].size4()?.2 == heads, "keys must have as many heads as queries");
        ensure!(mask != Some(1.0), "this mask would align a sequence's first query with its first key");
        let names = [["cu_seqlens_q", "cu_seqlens_k"], ["max_seqlen_q", "max_seqlen_k"]];
        let call = Self::new(arguments, qkv.map(|all| all.get(0)), names, seqused_k, mask == Some(2.0))?;
        let length = (arguments.number("max_seqlen_q").unwrap_or(0.0) as u64).next_multiple_of(LSE_ALIGNMENT as u64);
        let shape = [call.sequences.len() as i64, heads, length as i64];
        Ok((call, shape))
    }

    fn new(
        arguments: &Arguments,
        qkv: [Tensor; 3],
        [starts, max_seqlen]: [[&str; 2]; 2],
        seqused_k: Option<Tensor>,
        is_causal: bool,
    ) -> Result<Self> {
        ensure!(qkv[1].size() == qkv[2].size() && qkv[0].size()[2] == qkv[1].size()[2], "the shapes differ");
        for all in &qkv {
            let (strides, size) = (all.stride(), all.kind().elt_size_in_bytes());
            ensure!(all.kind() == qkv[0].kind(), "the types differ");
            ensure!(strides[2] == 1, "the last dimension must be contiguous");
            let offsets = [all.data_ptr().addr(), strides[0] as usize * size, strides[1] as usize * size];
            ensure!(offsets.iter().all(|bytes| bytes % 16 == 0), "each head must be aligned to 16 bytes");
        }
        let [queries, keys] = arguments.tensors(starts)?.map(|starts| numbers(&starts));
        let (queries, keys, counts) = (queries?, keys?, seqused_k.as_ref().map(numbers).transpose()?);
        let count = queries.len().saturating_sub(1);
        ensure!((1..=MAX_SEQUENCES).contains(&count), "it can't take {count} sequences");
        ensure!(keys.len() == count + 1 && counts.iter().all(|all| all.len() == count), "the lists' lengths differ");
        let end = |n: usize| counts.as_ref().map_or(keys[n + 1], |counts| keys[n] + counts[n]);
        let sequences: Vec<_> = (0..count).map(|n| [queries[n]..queries[n + 1], keys[n]..end(n)]).collect();
        for (n, name) in max_seqlen.into_iter().enumerate() {
            let max_seqlen = arguments.number(name).with_context(|| format!("`{name}` is missing"))? as i64;
            for Range { start, end } in sequences.iter().map(|ranges| ranges[n].clone()) {
                ensure!(0 <= start && start <= end && end <= qkv[n].size()[0], "{start}..{end} is out of bounds");
                ensure!(end - start <= max_seqlen, "a sequence is longer than `{name}`");
            }
        }
        Ok(Self { qkv, sequences, is_causal })
    }

    fn forward(&self) -> [Tensor; 2] {
        let ([all_queries, all_keys, all_values], heads) = (&self.qkv, self.qkv[0].size()[1]);
        let output = all_queries.full_like(f64::NAN);
        let lse = Tensor::full([heads, output.size()[0]], f64::NAN, tch::kind::FLOAT_CPU);
        for [queries, keys] in self.sequences.iter().filter(|[queries, _]| !queries.is_empty()) {
            let scores = self.scores(&by_head(all_queries, queries, heads), &by_head(all_keys, keys, heads));
            let attn_output = scores.softmax(2, None).matmul(&by_head(all_values, keys, heads));
            rows(&output, queries).copy_(&attn_output.transpose(0, 1));
            rows(&lse.tr(), queries).copy_(&scores.logsumexp(2, false).tr());
        }
        [output, lse]
    }

    fn backward(&self, [output, lse]: [&Tensor; 2], grad_output: &Tensor) -> Result<[Tensor; 3]> {
        let (qkv, (count, heads, head_dim)) = (&self.qkv, self.qkv[0].size3()?);
        let is_like_queries = |all: &Tensor| all.size() == qkv[0].size() && all.kind() == qkv[0].kind();
        ensure!(
            is_like_queries(output) && is_like_queries(grad_output),
            "the output and its gradient must be like the queries"
        );
        ensure!(lse.size() == [heads, count] && lse.kind() == Kind::Float, "`logsumexp` is not the forward pass's");
        let gradients = qkv.each_ref().map(|like| like.full_like(f64::NAN));
        for [queries, keys] in &self.sequences {
            let [q, output, grad_output] = [&qkv[0], output, grad_output].map(|all| by_head(all, queries, heads));
            let [k, v] = [&qkv[1], &qkv[2]].map(|all| by_head(all, keys, heads));
            let weights = (self.scores(&q, &k) - rows(&lse.tr(), queries).tr().unsqueeze(2)).exp();
            let grad_weights =
                grad_output.matmul(&v.transpose(1, 2)) - (&grad_output * output).sum_dim_intlist(2, true, None);
            let grad_scores = &weights * grad_weights / (head_dim as f64).sqrt();
            rows(&gradients[0], queries).copy_(&grad_scores.matmul(&k).transpose(0, 1));
            let grad_keys = [grad_scores.transpose(1, 2).matmul(&q), weights.transpose(1, 2).matmul(&grad_output)];
            for (all, found) in gradients[1..].iter().zip(grad_keys) {
                let shared = found.unflatten(0, [all.size()[1], -1]).sum_dim_intlist(1, false, None);
                rows(all, keys).copy_(&shared.transpose(0, 1));
            }
        }
        Ok(gradients)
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
}

fn numbers(list: &Tensor) -> Result<Vec<i64>> {
    ensure!(list.kind() == Kind::Int && list.is_contiguous(), "starts and counts must be contiguous, with 32 bits");
    Ok(list.try_into()?)
}

fn rows(all: &Tensor, range: &Range<i64>) -> Tensor {
    all.slice(0, range.start, range.end, 1)
}

/// `[heads, rows, head_dim]` in single precision, with shared heads repeated.
fn by_head(all: &Tensor, range: &Range<i64>, heads: i64) -> Tensor {
    rows(all, range).to_kind(Kind::Float).transpose(0, 1).repeat_interleave_self_int(heads / all.size()[1], 0, None)
}
