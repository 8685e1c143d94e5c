//! The processes that train one model together.

mod balance;
mod exchange;
mod launch;
mod shards;

use std::{
    borrow::Borrow,
    net::Ipv4Addr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use rubrium_actors::Peers;
use tch::{Device, Tensor};

use self::launch::Meeting;
pub use self::{
    balance::balance,
    launch::Launch,
    shards::{ReduceScatter, Run},
};
use super::{binding::c10d::Backend, hardware::gpus};

static JOINED: OnceLock<Arc<Ranks>> = OnceLock::new();

/// Meets the other ranks that torchrun or Slurm started, if there are any. From then on, torch models train across
/// them. A later call gives the same ranks, with the first call's deadline.
pub fn join_peers(deadline: Duration) -> Result<Option<Arc<dyn Peers>>> {
    if JOINED.get().is_none() {
        let Some(launch) = Launch::read(|name| std::env::var(name).ok())? else { return Ok(None) };
        // Only this makes NCCL report a failure to its caller, instead of aborting the process from another thread.
        // SAFETY: no model is loaded yet, so no thread of libtorch's is reading the environment.
        unsafe { std::env::set_var("TORCH_NCCL_BLOCKING_WAIT", "1") };
        // c10d may have libtorch look for its CUDA library, which it does only once.
        _ = gpus::survey();
        _ = JOINED.set(Arc::new(Ranks::join(&launch, deadline)?));
    }
    Ok(Some(Ranks::current()))
}

#[derive(Default)]
pub struct Ranks {
    pub rank: usize,
    pub size: usize,
    /// Its place among those on its machine, and their number.
    pub local_rank: usize,
    pub local_size: usize,
    /// Absent for a single process.
    meeting: Option<Meeting>,
    nccl: OnceLock<Result<Backend>>,
    /// The type of each exchange so far.
    #[cfg(test)]
    pub exchanged: std::sync::Mutex<Vec<tch::Kind>>,
}

impl Ranks {
    pub fn current() -> Arc<Self> {
        JOINED.get().cloned().unwrap_or_else(Self::alone)
    }

    pub fn alone() -> Arc<Self> {
        Arc::new(Self { size: 1, local_size: 1, ..Self::default() })
    }

    pub fn join(launch: &Launch, deadline: Duration) -> Result<Self> {
        let Launch { rank, size, local_rank, local_size, ref host, port, .. } = *launch;
        let meeting = launch.meet(deadline);
        let meeting = Some(meeting.with_context(|| format!("rank {rank} can't meet the others at {host}:{port}"))?);
        let [rank, size, local_rank, local_size] = [rank, size, local_rank, local_size].map(usize::from);
        Ok(Self { rank, size, local_rank, local_size, meeting, ..Self::default() })
    }

    /// A real group of one rank. It trains as one of several would, and its exchanges go through Gloo or NCCL.
    pub fn loopback(deadline: Duration) -> Result<Self> {
        let (host, serves_store, names_interface) = (Ipv4Addr::LOCALHOST.to_string(), true, false);
        let launch =
            Launch { rank: 0, size: 1, local_rank: 0, local_size: 1, host, port: 0, serves_store, names_interface };
        Self::join(&launch, deadline)
    }

    /// Whether it is a single process, which exchanges nothing.
    pub fn is_alone(&self) -> bool {
        self.meeting.is_none()
    }

    /// NCCL connects in its first exchange, and takes memory that libtorch's allocator may later hold. So this makes
    /// one, between every two ranks, while the device is empty.
    pub fn connect(&self, device: Device) -> Result<()> {
        // Gloo notices at once if a rank has failed to get this far.
        self.figures([0.0])?;
        let (ones, expected) = (vec![1; self.size], Vec::from_iter(0..self.size as i64));
        let own = Tensor::from_slice(&vec![self.rank as i64; self.size]).f_to_device(device)?;
        let found = Vec::<i64>::try_from(self.all_to_all(&own, &ones, &ones)?.wait()?)?;
        ensure!(found == expected, "rank {} was sent {expected:?}, but received {found:?}", self.rank);
        Ok(())
    }

    /// Each rank's figures, in their order.
    pub fn figures<const N: usize>(&self, own: [f64; N]) -> Result<Vec<[f64; N]>> {
        let (copies, lengths) = (Tensor::from_slice(&own.repeat(self.size)), vec![N as i64; self.size]);
        let all: Vec<f64> = self.all_to_all(&copies, &lengths, &lengths)?.wait()?.try_into()?;
        Ok(all.as_chunks().0.to_vec())
    }

    /// The same to the last bit on every rank.
    pub fn sums<const N: usize>(&self, own: [f64; N]) -> Result<[f64; N]> {
        let all = self.figures(own)?;
        Ok(std::array::from_fn(|n| all.iter().map(|figures| figures[n]).sum()))
    }

    /// Takes a message for each rank, and returns one from each.
    pub fn send(&self, messages: &[impl Borrow<[u8]>]) -> Result<Vec<Vec<u8>>> {
        let sent: Vec<i64> = messages.iter().map(|message| message.borrow().len() as i64).collect();
        let ones = vec![1; self.size];
        let received: Vec<i64> = self.all_to_all(&Tensor::from_slice(&sent), &ones, &ones)?.wait()?.try_into()?;
        let all = self.all_to_all(&Tensor::from_slice(&messages.concat()), &sent, &received)?.wait()?;
        all.split_with_sizes(&received, 0).iter().map(|bytes| Ok(bytes.try_into()?)).collect()
    }

    pub fn nccl(&self) -> Result<Backend> {
        let Meeting { store, attempt, .. } = self.meeting.as_ref().context("there are no other ranks")?;
        let start = || store.nccl(&format!("rubrium/{attempt}/nccl"), self.rank as u16, self.size as u16);
        self.nccl.get_or_init(start).as_ref().copied().map_err(|error| anyhow!("can't start NCCL: {error}"))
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
        self.send(&vec![own; self.size])
    }
}
