//! The processes that train one model together. Every collective is an all-to-all, which for one rank does nothing.

mod launch;
mod shards;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use rubrium_actors::Peers;
use tch::{Device, Tensor};

pub use self::launch::Launch;
use self::launch::Meeting;
use super::binding::c10d::Backend;

static JOINED: OnceLock<Arc<Ranks>> = OnceLock::new();

/// Meets the other ranks that torchrun or Slurm started, if there are any. From then on, torch models train across
/// them. A later call gives the same ranks, with the first call's deadline.
pub fn join_peers(deadline: Duration) -> Result<Option<Arc<dyn Peers>>> {
    if JOINED.get().is_none() {
        let Some(launch) = Launch::read(|name| std::env::var(name).ok())? else { return Ok(None) };
        // Only this makes NCCL report a failure to its caller, instead of aborting the process from another thread.
        // SAFETY: no model is loaded yet, so no thread of libtorch's is reading the environment.
        unsafe { std::env::set_var("TORCH_NCCL_BLOCKING_WAIT", "1") };
        _ = JOINED.set(Arc::new(Ranks::join(&launch, deadline)?));
    }
    Ok(Some(Ranks::current()))
}

pub struct Ranks {
    pub rank: usize,
    pub size: usize,
    /// Its place among those on its machine, and their number.
    pub local_rank: usize,
    pub local_size: usize,
    /// Absent for a single process.
    meeting: Option<Meeting>,
    nccl: OnceLock<Result<Backend>>,
}

impl Ranks {
    pub fn current() -> Arc<Self> {
        let alone = || Self { rank: 0, size: 1, local_rank: 0, local_size: 1, meeting: None, nccl: OnceLock::new() };
        JOINED.get().cloned().unwrap_or_else(|| Arc::new(alone()))
    }

    pub fn join(launch: &Launch, deadline: Duration) -> Result<Self> {
        let Launch { rank, size, local_rank, local_size, ref host, port, .. } = *launch;
        let meeting = launch.meet(deadline);
        let meeting = Some(meeting.with_context(|| format!("rank {rank} can't meet the others at {host}:{port}"))?);
        let [rank, size, local_rank, local_size] = [rank, size, local_rank, local_size].map(usize::from);
        Ok(Self { rank, size, local_rank, local_size, meeting, nccl: OnceLock::new() })
    }

    /// Each rank's figures, in their order.
    pub fn figures<const N: usize>(&self, own: [f64; N]) -> Result<Vec<[f64; N]>> {
        let all: Vec<f64> = self.join_up(&Tensor::from_slice(&own), &vec![N as i64; self.size])?.try_into()?;
        Ok(all.as_chunks().0.to_vec())
    }

    /// The same to the last bit on every rank.
    pub fn sums<const N: usize>(&self, own: [f64; N]) -> Result<[f64; N]> {
        let all = self.figures(own)?;
        Ok(std::array::from_fn(|n| all.iter().map(|figures| figures[n]).sum()))
    }

    pub fn nccl(&self) -> Result<Backend> {
        let Meeting { store, attempt, .. } = self.meeting.as_ref().context("there are no other ranks")?;
        let start = || store.nccl(&format!("rubrium/{attempt}/nccl"), self.rank as u16, self.size as u16);
        self.nccl.get_or_init(start).as_ref().copied().map_err(|error| anyhow!("can't start NCCL: {error}"))
    }

    /// Every rank's vector, end to end.
    fn join_up(&self, own: &Tensor, lengths: &[i64]) -> Result<Tensor> {
        let copies = own.expand([self.size as i64, own.numel() as i64], false).contiguous().view(-1);
        self.exchange(&copies, &vec![lengths[self.rank]; self.size], lengths)
    }

    /// Cuts a vector into a piece for each rank, and returns the pieces from each, end to end. The counts are lengths.
    fn exchange(&self, input: &Tensor, sent: &[i64], received: &[i64]) -> Result<Tensor> {
        let Some(meeting) = &self.meeting else { return Ok(input.shallow_clone()) };
        let backend = if input.device() == Device::Cpu { meeting.gloo } else { self.nccl()? };
        let output = Tensor::f_empty([received.iter().sum::<i64>()], (input.kind(), input.device()))?;
        backend.all_to_all(&output, received, input, sent).and_then(|pending| pending.wait()).with_context(|| {
            format!("rank {} lost another rank, which has stopped or has missed `run.peer_timeout`", self.rank)
        })?;
        Ok(output)
    }
}

impl Peers for Ranks {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let lengths: Vec<i64> = self.figures([own.len() as f64])?.into_iter().map(|[length]| length as i64).collect();
        let all = self.join_up(&Tensor::from_slice(own), &lengths)?;
        all.split_with_sizes(&lengths, 0).iter().map(|bytes| Ok(bytes.try_into()?)).collect()
    }
}
