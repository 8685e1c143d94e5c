//! The other ranks of a data parallel run.

use anyhow::Result;

/// Every rank must make the same calls in the same order. A call fails if a rank has died, or misses the deadline.
pub trait Peers {
    /// From 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn size(&self) -> usize;

    /// What each rank gave, in their order. It blocks until all have called it.
    fn all_gather_object(&self, own: &[u8]) -> Result<Vec<Vec<u8>>>;
}
