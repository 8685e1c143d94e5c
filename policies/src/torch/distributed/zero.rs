//! ZeRO sharding, with its reduce-scatter and all-gather. A rank's shard is one range of every parameter's values.
//!
//! Every rank computes with all the weights, and keeps only its shard of the master weights and of AdamW's moments.
//! Full fine-tuning is stage 2: each layer's gradient is reduce-scattered as soon as it is made, and only the
//! embedding's and the LM head's are accumulated unsharded. LoRA is stage 1: no gradient is sharded until the step.
//!
//! Several tensors travel in one flat bucket, which has the first rank's shards of them all, then the second's, and
//! so on.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{ProcessGroup, all_to_all::AllToAll};

/// The most that one bucket takes, unless one tensor has more.
const BUCKET_BYTES: usize = 1 << 29;

/// Some of the values of the tensor with this number.
pub type ParameterSlice = (usize, Range<usize>);

/// A reduce-scatter that has been started.
#[must_use]
pub struct ReduceScatter {
    all_to_all: AllToAll,
    senders: i64,
    /// Of this rank's shards.
    lengths: Vec<i64>,
}

impl ReduceScatter {
    /// This rank's shard of each sum, in single precision.
    pub fn wait(self) -> Result<Vec<Tensor>> {
        let received = self.all_to_all.wait()?.view([self.senders, self.lengths.iter().sum()]);
        Ok(received.sum_dim_intlist(0, false, Kind::Float).split_with_sizes(&self.lengths, 0))
    }
}

impl ProcessGroup {
    /// Which of a full tensor's values are in this rank's shard.
    pub fn range(&self, full: &Tensor) -> Range<usize> {
        self.range_of(full, self.rank)
    }

    /// A view of this rank's shard.
    pub fn shard(&self, full: &Tensor) -> Tensor {
        self.shard_of(full, self.rank)
    }

    /// Starts to sum tensors with the shapes of `like` over the ranks that `have` some. They travel in its type.
    pub fn reduce_scatter(&self, like: &[&Tensor], own: Option<Vec<Tensor>>, have: &[bool]) -> Result<ReduceScatter> {
        let (kind, device) = (like[0].kind(), like[0].device());
        let (input, sent) = match own {
            Some(own) => (self.flatten(own).to_kind(kind), self.totals(like)),
            None => (Tensor::empty([0], (kind, device)), vec![0; self.world_size]),
        };
        let lengths: Vec<i64> = self.lengths(like, self.rank).collect();
        let received: Vec<i64> = have.iter().map(|&has| i64::from(has) * lengths.iter().sum::<i64>()).collect();
        let senders = have.iter().filter(|&&has| has).count() as i64;
        Ok(ReduceScatter { all_to_all: self.all_to_all(&input, &sent, &received)?, senders, lengths })
    }

    /// Leaves in each of `tensors` this rank's shard of its sum over the ranks, and zeros elsewhere.
    pub fn reduce_scatter_in_place<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        for bucket in self.buckets(tensors) {
            let own = bucket.iter().map(|full| full.shallow_clone()).collect();
            let sums = self.reduce_scatter(&bucket, Some(own), &vec![true; self.world_size])?.wait()?;
            for (full, sum) in bucket.into_iter().zip(sums) {
                self.shard(&full.detach().zero_()).copy_(&sum);
            }
        }
        Ok(())
    }

    /// Overwrites the rest of each of `tensors` with the other ranks' shards of theirs.
    pub fn all_gather<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        for bucket in self.buckets(tensors) {
            let (own, totals) = (Vec::from_iter(bucket.iter().map(|full| self.shard(full))), self.totals(&bucket));
            let copies = Tensor::cat(&Vec::from_iter(&own).repeat(self.world_size), 0);
            let all = self.all_to_all(&copies, &vec![totals[self.rank]; self.world_size], &totals)?.wait()?;
            let lengths: Vec<i64> = (0..self.world_size).flat_map(|rank| self.lengths(&bucket, rank)).collect();
            let shards = all.split_with_sizes(lengths, 0);
            for (n, full) in bucket.iter().enumerate() {
                let shards = Vec::from_iter(shards.iter().skip(n).step_by(bucket.len()));
                _ = Tensor::cat_out(&full.detach().view(-1), &shards, 0);
            }
        }
        Ok(())
    }

    /// Brings each rank the slices that it has `wanted`, of tensors with the shapes of `like`, from every rank's
    /// `shards` of them. Returns this rank's, in order and in pieces.
    pub fn gather_slices(
        &self,
        like: &[&Tensor],
        shards: &[Tensor],
        wanted: &[Vec<ParameterSlice>],
    ) -> Result<Vec<Tensor>> {
        // Where a slice lies within a rank's shard, and how much of it does.
        let overlap = |(n, slice): &ParameterSlice, rank| {
            let shard = self.range_of(like[*n], rank);
            let [start, end] =
                [slice.start, slice.end].map(|at| (at.clamp(shard.start, shard.end) - shard.start) as i64);
            (start, end - start)
        };
        let total = |slices: &[ParameterSlice], rank| slices.iter().map(|slice| overlap(slice, rank).1).sum::<i64>();
        let piece = |slice: &ParameterSlice| {
            let (start, length) = overlap(slice, self.rank);
            shards[slice.0].narrow(0, start, length)
        };
        let (input, own) = (Tensor::cat(&Vec::from_iter(wanted.iter().flatten().map(piece)), 0), &wanted[self.rank]);
        let sent: Vec<i64> = wanted.iter().map(|slices| total(slices, self.rank)).collect();
        let received: Vec<i64> = (0..self.world_size).map(|rank| total(own, rank)).collect();
        let output = self.all_to_all(&input, &sent, &received)?.wait()?;

        let lengths = (0..self.world_size).flat_map(|rank| own.iter().map(move |slice| overlap(slice, rank).1));
        let pieces = output.split_with_sizes(Vec::from_iter(lengths), 0);
        let in_order = (0..own.len()).flat_map(|slice| pieces.iter().skip(slice).step_by(own.len()));
        Ok(in_order.filter(|piece| piece.numel() > 0).map(Tensor::shallow_clone).collect())
    }

    /// Neighbours that travel together. A single process has nothing to send.
    fn buckets<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<Vec<&'a Tensor>> {
        let (mut buckets, mut filled) = (Vec::<Vec<_>>::new(), 0);
        for full in tensors.into_iter().filter(|_| !self.is_single_process()) {
            let bytes = full.numel() * full.kind().elt_size_in_bytes();
            filled += bytes;
            match buckets.last_mut() {
                Some(bucket) if filled <= BUCKET_BYTES => bucket.push(full),
                _ => {
                    buckets.push(vec![full]);
                    filled = bytes;
                }
            }
        }
        buckets
    }

    /// One tensor is a flat buffer already.
    fn flatten(&self, tensors: Vec<Tensor>) -> Tensor {
        let tensors: Vec<Tensor> = tensors.into_iter().map(|full| full.contiguous().view(-1)).collect();
        if let [full] = &tensors[..] {
            return full.shallow_clone();
        }
        let shards = (0..self.world_size).flat_map(|rank| tensors.iter().map(move |full| self.shard_of(full, rank)));
        Tensor::cat(&Vec::from_iter(shards), 0)
    }

    fn range_of(&self, full: &Tensor, rank: usize) -> Range<usize> {
        full.numel() * rank / self.world_size..full.numel() * (rank + 1) / self.world_size
    }

    fn shard_of(&self, full: &Tensor, rank: usize) -> Tensor {
        let range = self.range_of(full, rank);
        full.detach().view(-1).narrow(0, range.start as i64, range.len() as i64)
    }

    fn lengths(&self, tensors: &[&Tensor], rank: usize) -> impl Iterator<Item = i64> {
        tensors.iter().map(move |full| self.range_of(full, rank).len() as i64)
    }

    /// How many values each rank has in its shards.
    fn totals(&self, tensors: &[&Tensor]) -> Vec<i64> {
        (0..self.world_size).map(|rank| self.lengths(tensors, rank).sum()).collect()
    }
}
