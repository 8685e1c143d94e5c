//! The public API of `torch` in a build without that Cargo feature, so that its callers need no `cfg`.
//!
//! The model type stays registered: most scenarios declare `torch` models, and must still be checked, drawn, reported
//! on, and run where those models are replaced or unused.

use std::{env, path::Path, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use async_trait::async_trait;
use rubrium_actors::{Declared, Footprint, Load, Peers, Policy, PolicySpec};
use serde::Deserialize;

use crate::{NO_TORCH, TORCH_OPTIONS};

/// Accepts any options, and never loads.
#[derive(Clone, Deserialize)]
pub struct TorchSpec {}

#[async_trait(?Send)]
impl PolicySpec for TorchSpec {
    fn declared() -> Declared {
        TORCH_OPTIONS
    }

    fn trains_across_ranks(&self) -> bool {
        true
    }

    async fn footprint(&self, _: Load<'_>) -> Result<Option<Footprint>> {
        bail!(NO_TORCH)
    }

    async fn load(&self, _: Load<'_>) -> Result<Rc<dyn Policy>> {
        bail!(NO_TORCH)
    }
}

/// # Safety
/// As in a full build, the process must have no other thread.
pub unsafe fn set_up_process() {}

/// Fails if torchrun or Slurm started several ranks, each of which would otherwise do the whole run alone.
pub fn join_peers(_deadline: Duration) -> Result<Option<Arc<dyn Peers>>> {
    let launcher =
        ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"].into_iter().find_map(|name| Some((name, env::var(name).ok()?)));
    match launcher {
        Some((name, size)) if !matches!(size.parse::<u16>(), Ok(0 | 1)) => bail!(
            "{name} is {size}, but ranks communicate through libtorch, and this Rubrium was built without it. \
             Start a single process, or use a full build (`make build`)"
        ),
        _ => Ok(None),
    }
}

pub async fn merge_adapters(_folder: &Path) -> Result<bool> {
    bail!(
        "merging LoRA adapters needs libtorch, and this Rubrium was built without it. \
         Export without --merge and merge with peft, or use a full build (`make build`)"
    )
}

pub mod doctor {
    use std::{fmt, iter};

    use anyhow::Result;

    pub fn facts() -> Vec<(&'static str, Result<String>)> {
        let fact = "none: built without the Cargo feature `torch`, so only served and simulated models can run";
        vec![("libtorch", Ok(fact.into()))]
    }

    pub fn examine_devices() -> impl Iterator<Item = (String, Result<Vec<Finding>>)> {
        iter::empty()
    }

    /// Uninhabited, since there is no device to examine.
    pub enum Finding {}

    impl Finding {
        pub fn passes(&self) -> bool {
            match *self {}
        }
    }

    impl fmt::Display for Finding {
        fn fmt(&self, _: &mut fmt::Formatter) -> fmt::Result {
            match *self {}
        }
    }
}
