//! Each rank keeps one run of every parameter's values: its shard. Several tensors travel in one flat buffer, which has
//! the first rank's shards of them all, then the second's, and so on.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{Ranks, exchange::Exchange};

/// The most that one exchange takes, unless one tensor has more.
const BUCKET_BYTES: usize = 1 << 29;

/// Some of the values of the tensor with this number.
pub type Run = (usize, Range<usize>);

/// A reduce-scatter that has been started.
#[must_use]
pub struct ReduceScatter {
    exchange: Exchange,
    senders: i64,
    /// Of this rank's shards.
    lengths: Vec<i64>,
}

impl ReduceScatter {
    /// This rank's shard of each sum, in single precision.
    pub fn wait(self) -> Result<Vec<Tensor>> {
        let received = self.exchange.wait()?.view([self.senders, self.lengths.iter().sum()]);
        Ok(received.sum_dim_intlist(0, false, Kind::Float).split_with_sizes(&self.lengths, 0))
    }
}

impl Ranks {
    /// Which of a whole tensor's values are in this rank's shard.
    pub fn range(&self, whole: &Tensor) -> Range<usize> {
        self.range_of(whole, self.rank)
    }

    /// A view of this rank's shard.
    pub fn shard(&self, whole: &Tensor) -> Tensor {
        self.shard_of(whole, self.rank)
    }

    /// Starts to sum tensors with the shapes of `wholes` over the ranks that `have` some. They travel in the type of
    /// `wholes`.
    pub fn reduce_scatter(&self, wholes: &[&Tensor], own: Option<Vec<Tensor>>, have: &[bool]) -> Result<ReduceScatter> {
        let (kind, device) = (wholes[0].kind(), wholes[0].device());
        let (input, sent) = match own {
            Some(own) => (self.flatten(own).to_kind(kind), self.totals(wholes)),
            None => (Tensor::empty([0], (kind, device)), vec![0; self.size]),
        };
        let lengths: Vec<i64> = self.lengths(wholes, self.rank).collect();
        let received: Vec<i64> = have.iter().map(|&has| i64::from(has) * lengths.iter().sum::<i64>()).collect();
        let senders = have.iter().filter(|&&has| has).count() as i64;
        Ok(ReduceScatter { exchange: self.all_to_all(&input, &sent, &received)?, senders, lengths })
    }

    /// Leaves in each of `wholes` this rank's shard of its sum over the ranks, and zeros elsewhere.
    pub fn reduce_scatter_in_place<'a>(&self, wholes: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        for bucket in self.buckets(wholes) {
            let own = bucket.iter().map(|whole| whole.shallow_clone()).collect();
            let sums = self.reduce_scatter(&bucket, Some(own), &vec![true; self.size])?.wait()?;
            for (whole, sum) in bucket.into_iter().zip(sums) {
                self.shard(&whole.detach().zero_()).copy_(&sum);
            }
        }
        Ok(())
    }

    /// Overwrites the rest of each of `wholes` with the other ranks' shards of theirs.
    pub fn all_gather<'a>(&self, wholes: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        for bucket in self.buckets(wholes) {
            let (own, totals) = (Vec::from_iter(bucket.iter().map(|whole| self.shard(whole))), self.totals(&bucket));
            let copies = Tensor::cat(&Vec::from_iter(&own).repeat(self.size), 0);
            let all = self.all_to_all(&copies, &vec![totals[self.rank]; self.size], &totals)?.wait()?;
            let lengths: Vec<i64> = (0..self.size).flat_map(|rank| self.lengths(&bucket, rank)).collect();
            let shards = all.split_with_sizes(lengths, 0);
            for (n, whole) in bucket.iter().enumerate() {
                let shards = Vec::from_iter(shards.iter().skip(n).step_by(bucket.len()));
                _ = Tensor::cat_out(&whole.detach().view(-1), &shards, 0);
            }
        }
        Ok(())
    }

    /// Brings each rank the runs that it has `wanted`, of tensors with the shapes of `wholes`, from every rank's
    /// `shards` of them. Returns this rank's, in order and in pieces.
    pub fn gather_runs(&self, wholes: &[&Tensor], shards: &[Tensor], wanted: &[Vec<Run>]) -> Result<Vec<Tensor>> {
        // Where a run lies within a rank's shard, and how much of it does.
        let overlap = |(n, run): &Run, rank| {
            let shard = self.range_of(wholes[*n], rank);
            let [start, end] = [run.start, run.end].map(|at| (at.clamp(shard.start, shard.end) - shard.start) as i64);
            (start, end - start)
        };
        let total = |runs: &[Run], rank| runs.iter().map(|run| overlap(run, rank).1).sum::<i64>();
        let piece = |run: &Run| {
            let (start, length) = overlap(run, self.rank);
            shards[run.0].narrow(0, start, length)
        };
        let (input, own) = (Tensor::cat(&Vec::from_iter(wanted.iter().flatten().map(piece)), 0), &wanted[self.rank]);
        let sent: Vec<i64> = wanted.iter().map(|runs| total(runs, self.rank)).collect();
        let received: Vec<i64> = (0..self.size).map(|rank| total(own, rank)).collect();
        let output = self.all_to_all(&input, &sent, &received)?.wait()?;

        let lengths = (0..self.size).flat_map(|rank| own.iter().map(move |run| overlap(run, rank).1));
        let pieces = output.split_with_sizes(Vec::from_iter(lengths), 0);
        let in_order = (0..own.len()).flat_map(|run| pieces.iter().skip(run).step_by(own.len()));
        Ok(in_order.filter(|piece| piece.numel() > 0).map(Tensor::shallow_clone).collect())
    }

    /// Neighbours that travel together. A single process has nothing to send.
    fn buckets<'a>(&self, wholes: impl IntoIterator<Item = &'a Tensor>) -> Vec<Vec<&'a Tensor>> {
        let (mut buckets, mut filled) = (Vec::<Vec<_>>::new(), 0);
        for whole in wholes.into_iter().filter(|_| !self.is_alone()) {
            let bytes = whole.numel() * whole.kind().elt_size_in_bytes();
            filled += bytes;
            match buckets.last_mut() {
                Some(bucket) if filled <= BUCKET_BYTES => bucket.push(whole),
                _ => {
                    buckets.push(vec![whole]);
                    filled = bytes;
                }
            }
        }
        buckets
    }

    /// One tensor is a flat buffer already.
    fn flatten(&self, wholes: Vec<Tensor>) -> Tensor {
        let wholes: Vec<Tensor> = wholes.into_iter().map(|whole| whole.contiguous().view(-1)).collect();
        if let [whole] = &wholes[..] {
            return whole.shallow_clone();
        }
        let shards = (0..self.size).flat_map(|rank| wholes.iter().map(move |whole| self.shard_of(whole, rank)));
        Tensor::cat(&Vec::from_iter(shards), 0)
    }

    fn range_of(&self, whole: &Tensor, rank: usize) -> Range<usize> {
        whole.numel() * rank / self.size..whole.numel() * (rank + 1) / self.size
    }

    fn shard_of(&self, whole: &Tensor, rank: usize) -> Tensor {
        let range = self.range_of(whole, rank);
        whole.detach().view(-1).narrow(0, range.start as i64, range.len() as i64)
    }

    fn lengths(&self, wholes: &[&Tensor], rank: usize) -> impl Iterator<Item = i64> {
        wholes.iter().map(move |whole| self.range_of(whole, rank).len() as i64)
    }

    /// How many values each rank has in its shards.
    fn totals(&self, wholes: &[&Tensor]) -> Vec<i64> {
        (0..self.size).map(|rank| self.lengths(wholes, rank).sum()).collect()
    }
}
