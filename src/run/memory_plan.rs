//! `rubrium validate --gpu-memory`: what a run's models would take on GPUs that need not be here.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    path::{Path, PathBuf, absolute},
};

use anyhow::{Result, ensure};
use rubrium_actors::{
    DevicePlan, Gpus, Registry,
    driver::plan_memory,
    run_folder::MODEL,
    scenario::{Resolved, Scenario},
};
use serde_json::Value as Json;

/// In GiB: what the driver and CUDA keep of a card. On an 80 GiB H100 that is about 0.9.
const RESERVED: f64 = 1.0;

#[derive(clap::Args)]
pub struct Args {
    /// Also show the memory plan for a GPU of this size, as it is sold: 80 for an H100. Fetches only config.json
    #[arg(long, value_name = "GIB", value_parser = free_bytes, allow_negative_numbers = true)]
    gpu_memory: Option<usize>,
    /// How many such GPUs the run has, with a process for each
    #[arg(long, value_name = "N", default_value = "1", requires = "gpu_memory")]
    #[arg(value_parser = count, allow_negative_numbers = true)]
    gpus: NonZeroUsize,
}

fn free_bytes(size: &str) -> Result<usize, &'static str> {
    let size = size.parse().ok().filter(|&size: &f64| size > RESERVED && size <= 10_000.0);
    let size = size.ok_or("must be a number of GiB, above 1 and at most 10000")?;
    Ok(((size - RESERVED) * f64::from(1 << 30)) as usize)
}

fn count(count: &str) -> Result<NonZeroUsize, &'static str> {
    count.parse().map_err(|_| "must be a whole number above 0")
}

/// Plans a scenario, or its phases in their order.
pub struct Planner<'a> {
    gpus: Gpus,
    registry: &'a Registry,
    /// The table of each model that an earlier phase trains, by the folder that it will be saved in.
    trained: HashMap<PathBuf, Json>,
}

impl<'a> Planner<'a> {
    /// Absent unless a plan is asked for.
    pub fn new(args: &Args, registry: &'a Registry) -> Option<Self> {
        Some(Self { gpus: Gpus { count: args.gpus, free: args.gpu_memory? }, registry, trained: HashMap::new() })
    }

    /// `folder` is where the scenario would run.
    pub fn plan(&mut self, resolved: &Resolved, folder: &Path) -> Result<String> {
        let scenario = Scenario::check(self.with_stand_ins(resolved.clone()), self.registry)?;
        let trained: Vec<_> = scenario.models.iter().filter(|(_, spec)| spec.trainable).collect();
        for (name, _) in &trained {
            let saved = if trained.len() == 1 { folder.join(MODEL) } else { folder.join(MODEL).join(name) };
            self.trained.insert(absolute(saved)?, scenario.resolved.table["models"][name].clone());
        }
        for (name, spec) in trained.into_iter().filter(|_| self.gpus.count.get() > 1) {
            ensure!(spec.policy.trains_across_ranks(), "the model `{name}` can be trained only by a single process");
        }
        let plans = plan_memory(&scenario, self.gpus)?;
        Ok(if plans.is_empty() { "  no model is local\n".into() } else { plans.iter().map(show).collect() })
    }

    /// A model that is yet to be trained has the shape and the adapters of the one that it will be trained from.
    fn with_stand_ins(&self, mut resolved: Resolved) -> Resolved {
        let models = resolved.table.get_mut("models").and_then(Json::as_object_mut);
        for model in models.into_iter().flat_map(|models| models.values_mut()) {
            let Some(earlier) = model["weights"].as_str().and_then(|path| self.trained.get(Path::new(path))) else {
                continue;
            };
            for key in ["weights", "lora"].into_iter().filter(|key| !earlier[key].is_null()) {
                model[key] = earlier[key].clone();
            }
        }
        resolved
    }
}

fn show(plan: &DevicePlan) -> String {
    let mut text = format!("  {}:\n", plan.summary());
    for model in &plan.models {
        text += &format!("    {}\n", model.summary());
        let sizes: Vec<_> = model.sizes.iter().map(|(key, size)| format!("{key} = {size}")).collect();
        text.extend((!sizes.is_empty()).then(|| format!("      {}\n", sizes.join(", "))));
    }
    text
}
