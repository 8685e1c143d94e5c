//! The ranks that train one model together, and their collectives on scalars and bytes.

use std::{
    borrow::Borrow,
    net::Ipv4Addr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use rubrium_actors::Peers;
use tch::{Device, Tensor};

use super::rendezvous::{LaunchEnv, Rendezvous};
use crate::torch::{binding::c10d::Backend, device::gpus};

/// A process is one rank for all its life, and a model's `Load` has no way to carry its group.
static JOINED: OnceLock<Arc<ProcessGroup>> = OnceLock::new();

/// Joins the other ranks that torchrun or Slurm started, if there are any. From then on, torch models train across
/// them. A later call gives the same ranks, with the first call's deadline.
pub fn join_peers(deadline: Duration) -> Result<Option<Arc<dyn Peers>>> {
    if JOINED.get().is_none() {
        let Some(launch) = LaunchEnv::of_process()? else { return Ok(None) };
        // c10d may have libtorch look for its CUDA library, which it does only once.
        _ = gpus::detect();
        _ = JOINED.set(Arc::new(ProcessGroup::join(&launch, deadline)?));
    }
    Ok(Some(ProcessGroup::current()))
}

#[derive(Default)]
pub struct ProcessGroup {
    pub rank: usize,
    pub world_size: usize,
    /// Its place among those on its machine, and their number.
    pub local_rank: usize,
    pub local_world_size: usize,
    /// Absent for a single process.
    pub(super) rendezvous: Option<Rendezvous>,
    nccl: OnceLock<Result<Backend>>,
    /// The type of each all-to-all so far.
    #[cfg(test)]
    pub collectives: std::sync::Mutex<Vec<tch::Kind>>,
}

impl ProcessGroup {
    pub fn current() -> Arc<Self> {
        JOINED.get().cloned().unwrap_or_else(Self::single_process)
    }

    pub fn single_process() -> Arc<Self> {
        Arc::new(Self { world_size: 1, local_world_size: 1, ..Self::default() })
    }

    pub fn join(launch: &LaunchEnv, deadline: Duration) -> Result<Self> {
        let LaunchEnv { rank, world_size, local_rank, local_world_size, ref host, port, .. } = *launch;
        let rendezvous = launch.rendezvous(deadline);
        let rendezvous =
            Some(rendezvous.with_context(|| format!("rank {rank} can't meet the others at {host}:{port}"))?);
        let [rank, world_size, local_rank, local_world_size] =
            [rank, world_size, local_rank, local_world_size].map(usize::from);
        Ok(Self { rank, world_size, local_rank, local_world_size, rendezvous, ..Self::default() })
    }

    /// A real group of one rank. It trains as one of several would, and its collectives go through Gloo or NCCL.
    pub fn loopback(deadline: Duration) -> Result<Self> {
        let (host, serves_store, names_interface) = (Ipv4Addr::LOCALHOST.to_string(), true, false);
        let launch = LaunchEnv {
            rank: 0,
            world_size: 1,
            local_rank: 0,
            local_world_size: 1,
            host,
            port: 0,
            serves_store,
            names_interface,
        };
        Self::join(&launch, deadline)
    }

    /// Whether it is a single process, which exchanges nothing.
    pub fn is_single_process(&self) -> bool {
        self.rendezvous.is_none()
    }

    /// NCCL connects in its first collective, and takes memory that libtorch's allocator may later hold. So this makes
    /// one, between every two ranks, while the device is empty.
    pub fn warm_up(&self, device: Device) -> Result<()> {
        // Gloo notices at once if a rank has failed to get this far.
        self.all_gather_scalars([0.0])?;
        let (ones, expected) = (vec![1; self.world_size], Vec::from_iter(0..self.world_size as i64));
        let own = Tensor::from_slice(&vec![self.rank as i64; self.world_size]).f_to_device(device)?;
        let found = Vec::<i64>::try_from(self.all_to_all(&own, &ones, &ones)?.wait()?)?;
        ensure!(found == expected, "rank {} was sent {expected:?}, but received {found:?}", self.rank);
        Ok(())
    }

    /// An all-gather of a few numbers. They come in the ranks' order.
    pub fn all_gather_scalars<const N: usize>(&self, own: [f64; N]) -> Result<Vec<[f64; N]>> {
        let (copies, lengths) = (Tensor::from_slice(&own.repeat(self.world_size)), vec![N as i64; self.world_size]);
        let all: Vec<f64> = self.all_to_all(&copies, &lengths, &lengths)?.wait()?.try_into()?;
        Ok(all.as_chunks().0.to_vec())
    }

    /// An all-reduce, whose sums are the same to the last bit on every rank.
    pub fn all_reduce_sum<const N: usize>(&self, own: [f64; N]) -> Result<[f64; N]> {
        let all = self.all_gather_scalars(own)?;
        Ok(std::array::from_fn(|n| all.iter().map(|scalars| scalars[n]).sum()))
    }

    /// Takes a message for each rank, and returns one from each.
    pub fn all_to_all_bytes(&self, messages: &[impl Borrow<[u8]>]) -> Result<Vec<Vec<u8>>> {
        let sent: Vec<i64> = messages.iter().map(|message| message.borrow().len() as i64).collect();
        let ones = vec![1; self.world_size];
        let received: Vec<i64> = self.all_to_all(&Tensor::from_slice(&sent), &ones, &ones)?.wait()?.try_into()?;
        let all = self.all_to_all(&Tensor::from_slice(&messages.concat()), &sent, &received)?.wait()?;
        all.split_with_sizes(&received, 0).iter().map(|bytes| Ok(bytes.try_into()?)).collect()
    }

    pub fn nccl(&self) -> Result<Backend> {
        let Rendezvous { store, attempt, .. } = self.rendezvous.as_ref().context("there are no other ranks")?;
        let start = || store.nccl(&format!("rubrium/{attempt}/nccl"), self.rank as u16, self.world_size as u16);
        self.nccl.get_or_init(start).as_ref().copied().map_err(|error| anyhow!("can't start NCCL: {error}"))
    }
}

impl Peers for ProcessGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.world_size
    }

    fn all_gather_object(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.all_to_all_bytes(&vec![own; self.world_size])
    }
}
