use anyhow::{Result, bail};
use rubrium_actors::Registry;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args, _: &Registry) -> Result<String> {
    bail!("`rubrium report` is not built yet")
}
