//! Each rank keeps one run of every parameter's values: its shard.

use std::ops::Range;

use anyhow::Result;
use tch::Tensor;

use super::Ranks;

impl Ranks {
    /// Which of a whole tensor's values are in this rank's shard.
    pub fn range(&self, whole: &Tensor) -> Range<usize> {
        self.start(whole, self.rank)..self.start(whole, self.rank + 1)
    }

    /// A view of this rank's shard.
    pub fn shard(&self, whole: &Tensor) -> Tensor {
        let range = self.range(whole);
        whole.detach().view(-1).narrow(0, range.start as i64, range.len() as i64)
    }

    /// Adds to `sum` this rank's shard of a gradient from each of the ranks that `have` one. Gradients travel in the
    /// parameter's type, which they were computed in, and are added in the type of `sum`.
    pub fn add_shards(&self, sum: &mut Tensor, parameter: &Tensor, own: Option<&Tensor>, have: &[bool]) -> Result<()> {
        let (input, sent) = match own {
            Some(own) => (own.contiguous().view(-1), self.lengths(parameter)),
            None => (Tensor::empty([0], (parameter.kind(), parameter.device())), vec![0; self.size]),
        };
        let received: Vec<i64> = have.iter().map(|&has| i64::from(has) * sum.numel() as i64).collect();
        let pieces = self.exchange(&input, &sent, &received)?.split_with_sizes(&received, 0);
        pieces.iter().zip(have).filter(|(_, has)| **has).for_each(|(piece, _)| *sum += piece);
        Ok(())
    }

    /// Moves what `whole` holds outside this rank's shard to the ranks that it belongs to, which add it to theirs.
    pub fn hand_over(&self, whole: &Tensor) -> Result<()> {
        let (values, lengths, mut sum) = (whole.view(-1), self.lengths(whole), self.shard(whole));
        let received = vec![lengths[self.rank]; self.size];
        let theirs = self.exchange(&values, &lengths, &received)?.split_with_sizes(&received, 0);
        for (rank, mut sent) in values.split_with_sizes(&lengths, 0).into_iter().enumerate() {
            if rank != self.rank {
                sum += &theirs[rank];
                _ = sent.zero_();
            }
        }
        Ok(())
    }

    /// Overwrites the rest of `whole` with the other ranks' shards of theirs.
    pub fn refresh(&self, whole: &Tensor) -> Result<()> {
        let all = self.join_up(&self.shard(whole), &self.lengths(whole))?;
        // For one rank these are the same memory, which libtorch doesn't copy.
        whole.detach().view(-1).copy_(&all);
        Ok(())
    }

    /// On rank 0, the shards of something with the shape of `parameter`, end to end. On the others, nothing.
    pub fn assemble(&self, shard: &Tensor, parameter: &Tensor) -> Result<Tensor> {
        let mut sent = vec![0; self.size];
        sent[0] = shard.numel() as i64;
        self.exchange(shard, &sent, &if self.rank == 0 { self.lengths(parameter) } else { vec![0; self.size] })
    }

    fn start(&self, whole: &Tensor, rank: usize) -> usize {
        whole.numel() * rank / self.size
    }

    fn lengths(&self, whole: &Tensor) -> Vec<i64> {
        (0..self.size).map(|rank| (self.start(whole, rank + 1) - self.start(whole, rank)) as i64).collect()
    }
}
