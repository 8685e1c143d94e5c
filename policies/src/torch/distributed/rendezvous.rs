//! Reads this process's rank from what torchrun or Slurm set, and finds the other ranks through a TCP store.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::torch::binding::c10d::{Backend, Store};

/// The variables that hold the number of ranks and this rank, in all and on its machine. torchrun's come first, as
/// Slurm may have started it. Slurm sets `SLURM_NTASKS` for a batch script too, but this count only under `srun`.
const LAUNCHERS: [[&str; 4]; 2] = [
    ["WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_NTASKS_PER_NODE", "SLURM_LOCALID"],
];
const USUAL_PORT: u16 = 29500;

#[derive(Debug, PartialEq)]
pub struct LaunchEnv {
    pub rank: u16,
    pub world_size: u16,
    pub local_rank: u16,
    pub local_world_size: u16,
    pub host: String,
    pub port: u16,
    /// Under torchrun, its agent serves the store. Otherwise rank 0 does.
    pub serves_store: bool,
    pub names_interface: bool,
}

pub struct Rendezvous {
    pub store: Store,
    /// Sets this launch's keys apart in the store.
    pub attempt: i64,
    pub gloo: Backend,
}

impl LaunchEnv {
    /// Absent for a single process.
    pub fn of_process() -> Result<Option<Self>> {
        Self::read(|name| std::env::var(name).ok())
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let number = |name: &str| {
            let parse = |text: String| {
                text.parse::<u16>().ok().with_context(|| format!("{name} is `{text}`, not a number up to 65535"))
            };
            variable(name).map(parse).transpose()
        };
        let Some([sizes, ranks, local_sizes, local_ranks]) =
            LAUNCHERS.into_iter().find(|names| variable(names[0]).is_some())
        else {
            return Ok(None);
        };
        let Some(world_size) = number(sizes)?.filter(|&world_size| world_size > 1) else { return Ok(None) };
        let missing = |name: &str| format!("{sizes} is {world_size}, but {name} is not set");
        let rank = number(ranks)?.with_context(|| missing(ranks))?;
        ensure!(rank < world_size, "{ranks} is {rank}, but {sizes} is {world_size}, and ranks count from 0");
        Ok(Some(Self {
            rank,
            world_size,
            local_rank: number(local_ranks)?.unwrap_or(0),
            local_world_size: number(local_sizes)?.unwrap_or(1).max(1),
            host: variable("MASTER_ADDR").with_context(|| missing("MASTER_ADDR"))?,
            port: number("MASTER_PORT")?.unwrap_or(USUAL_PORT),
            serves_store: rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE").as_deref() != Some("True"),
            names_interface: variable("GLOO_SOCKET_IFNAME").is_some(),
        }))
    }

    pub fn rendezvous(&self, deadline: Duration) -> Result<Rendezvous> {
        let addresses = (self.host.as_str(), self.port).to_socket_addrs()?;
        let first = addresses.min_by_key(SocketAddr::is_ipv6).context("the name has no address")?;
        // Left to itself, c10d would listen on every interface.
        let listener = self.serves_store.then(|| TcpListener::bind(first)).transpose().context("can't listen there")?;
        // Given port 0, the system has chosen one.
        let first = listener.as_ref().map_or(Ok(first), TcpListener::local_addr)?;
        let store = Store::connect(&first.ip().to_string(), first.port(), listener, deadline)?;
        let attempt = self.agree_on_attempt(&store, deadline)?;
        let address = (!self.names_interface).then(|| address_towards(first)).transpose()?;
        let gloo = store.gloo(&format!("rubrium/{attempt}/gloo"), self.rank, self.world_size, address)?;
        Ok(Rendezvous { store, attempt, gloo })
    }

    /// torchrun's store keeps the addresses of dead ranks through a restart, and its machines may count restarts
    /// differently. So rank 0 numbers the attempt, and tells each of the others under a ticket that is new.
    fn agree_on_attempt(&self, store: &Store, deadline: Duration) -> Result<i64> {
        let add = |key: &str, amount| store.add(&format!("rubrium/{key}"), amount);
        let began = Instant::now();
        let wait = |what: &str| {
            thread::sleep(Duration::from_millis(20));
            ensure!(began.elapsed() < deadline, "{what} within {deadline:?} (`run.peer_timeout`)");
            Ok(())
        };
        if self.rank > 0 {
            let answer = format!("answers/{}", add("tickets", 1)?);
            while add(&answer, 0)? == 0 {
                wait("rank 0 did not come")?;
            }
            let attempt = add(&answer, 0)?;
            add(&format!("{attempt}/present"), 1)?;
            return Ok(attempt);
        }
        let (attempt, mut answered) = (add("attempts", 1)?, 0);
        loop {
            while answered < add("tickets", 0)? {
                answered += 1;
                add(&format!("answers/{answered}"), attempt)?;
            }
            let present = 1 + add(&format!("{attempt}/present"), 0)?;
            if present >= self.world_size.into() {
                return Ok(attempt);
            }
            wait(&format!("only {present} of {} ranks came", self.world_size))?;
        }
    }
}

/// This machine's address on its route to `other`. Nothing is sent.
fn address_towards(other: SocketAddr) -> Result<IpAddr> {
    let any: IpAddr = if other.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(other)?;
    Ok(socket.local_addr()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<LaunchEnv>> {
        LaunchEnv::read(|name| {
            variables.split(' ').find_map(|set| Some(set.strip_prefix(name)?.strip_prefix('=')?.into()))
        })
    }

    #[test]
    fn torchrun_comes_before_slurm_and_a_batch_script_is_one_process() {
        let srun = "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0 MASTER_ADDR=first";
        let (host, names_interface) = (String::from("first"), false);
        let slurm = LaunchEnv {
            rank: 0,
            world_size: 4,
            local_rank: 0,
            local_world_size: 1,
            host,
            port: 29500,
            serves_store: true,
            names_interface,
        };
        assert_eq!(read(srun).unwrap().as_ref(), Some(&slurm));
        let torchrun =
            format!("{srun} WORLD_SIZE=16 RANK=0 LOCAL_RANK=3 MASTER_PORT=7 TORCHELASTIC_USE_AGENT_STORE=True")
                + " LOCAL_WORLD_SIZE=8";
        let expected =
            LaunchEnv { world_size: 16, local_rank: 3, local_world_size: 8, port: 7, serves_store: false, ..slurm };
        assert_eq!(read(&torchrun).unwrap(), Some(expected));
        for alone in ["", "SLURM_NTASKS=4 SLURM_PROCID=0", &format!("{srun} WORLD_SIZE=1 RANK=0")] {
            assert_eq!(read(alone).unwrap(), None, "{alone}");
        }
    }

    #[test]
    fn a_wrong_variable_is_named() {
        for (variables, expected) in [
            ("WORLD_SIZE=two", "WORLD_SIZE is `two`"),
            ("WORLD_SIZE=2", "but RANK is not set"),
            ("WORLD_SIZE=2 RANK=2", "RANK is 2, but WORLD_SIZE is 2"),
            ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1", "but MASTER_ADDR is not set"),
        ] {
            assert!(read(variables).unwrap_err().to_string().contains(expected), "{variables}");
        }
    }
}
