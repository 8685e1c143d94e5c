//! The one collective that all the others are made of: an all-to-all, which for a single process does nothing.

use anyhow::{Error, Result};
use tch::{Device, Tensor};

use super::ProcessGroup;
use crate::torch::binding::c10d::Pending;

/// What c10d, Gloo and NCCL say of a time-out or a closed connection.
const SIGNS_OF_LOSS: [&str; 7] =
    ["timeout", "timed out", "timing out", "closed", "connection reset", "broken pipe", "remote process exited"];

/// An all-to-all that has been started.
#[must_use]
pub struct AllToAll {
    rank: usize,
    output: Tensor,
    /// Absent for a single process.
    pending: Option<Pending>,
}

impl ProcessGroup {
    /// Cuts a vector into a piece for each rank, and sends them. The counts are lengths.
    pub(super) fn all_to_all(&self, input: &Tensor, sent: &[i64], received: &[i64]) -> Result<AllToAll> {
        let (rank, device) = (self.rank, input.device());
        let Some(rendezvous) = &self.rendezvous else {
            return Ok(AllToAll { rank, output: input.shallow_clone(), pending: None });
        };
        #[cfg(test)]
        self.collectives.lock().unwrap().push(input.kind());
        let output = Tensor::f_empty([received.iter().sum::<i64>()], (input.kind(), device))?;
        let backend = if device == Device::Cpu { Ok(rendezvous.gloo) } else { self.nccl() };
        let pending = backend.and_then(|backend| backend.all_to_all(&output, received, input, sent));
        Ok(AllToAll { rank, output, pending: Some(pending.map_err(|error| explain(error, rank, device))?) })
    }
}

impl AllToAll {
    /// The pieces from each rank, end to end.
    pub fn wait(self) -> Result<Tensor> {
        let Self { rank, output, pending } = self;
        pending.map_or(Ok(()), Pending::wait).map_err(|error| explain(error, rank, output.device()))?;
        Ok(output)
    }
}

fn explain(error: Error, rank: usize, device: Device) -> Error {
    let said = format!("{error:#}").to_lowercase();
    error.context(if SIGNS_OF_LOSS.iter().any(|sign| said.contains(sign)) {
        format!("rank {rank} lost another rank, which has stopped or has missed `run.peer_timeout`")
    } else if device == Device::Cpu {
        format!("Gloo failed on rank {rank}")
    } else {
        format!("NCCL failed on rank {rank} (run `rubrium doctor`, or set NCCL_DEBUG=WARN, to see why)")
    })
}

#[test]
fn only_a_time_out_or_a_closed_connection_is_a_lost_rank() {
    let explained = |said: &'static str| format!("{:#}", explain(Error::msg(said), 3, Device::Cuda(0)));
    for said in [
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7) ran for 5001 milliseconds before timing out.",
        "NCCL error: remote process exited or there was a network error, NCCL version 2.28.9",
        "Failed to recv, got 0 bytes. Connection was likely closed. Did the remote server shutdown or crash?",
    ] {
        assert!(explained(said).starts_with("rank 3 lost another rank"), "{said}");
    }
    for said in [
        "ncclUnhandledCudaError: Call to CUDA function failed. Last error: Cuda failure 2 'out of memory'",
        "ncclInvalidUsage: Duplicate GPU detected : rank 0 and rank 3 both on CUDA device 1000",
    ] {
        let explained = explained(said);
        assert!(!explained.contains("lost") && explained.ends_with(said), "{explained}");
        assert!(explained.contains("`rubrium doctor`") && explained.contains("NCCL_DEBUG=WARN"), "{explained}");
    }
}
