//! Whether a run's models fit in memory, and how much each may use beyond what it always holds.

use std::{collections::HashSet, num::NonZeroUsize};

use anyhow::{Result, ensure};
use indexmap::IndexMap;

/// The rest is for the allocator's waste, and for all that is not a model.
const USABLE_SHARE: f64 = 0.9;

/// GPUs to plan for, in place of this machine's. Each has a rank of its own.
#[derive(Clone, Copy, Debug)]
pub struct Gpus {
    pub count: NonZeroUsize,
    /// The bytes that are free on each.
    pub free: usize,
}

/// A model's estimate of its own needs, in bytes.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub device: String,
    /// On that device, before any model is loaded.
    pub free: usize,
    /// What the scenario says to take for `free`.
    pub stated: Option<usize>,
    pub weights: usize,
    /// Models on one device that give the same name hold their weights once.
    pub shared_as: Option<String>,
    /// What else it always holds.
    pub state: usize,
    /// Its minimum working memory.
    pub min_budget: usize,
    /// The part of its budget that it leaves free between passes. A device runs one pass at a time, so its models take
    /// turns in the largest of these.
    pub scratch: usize,
    /// What would make it smaller.
    pub remedies: Vec<String>,
}

/// How one device's memory is shared out, in bytes.
#[derive(Debug)]
pub struct DevicePlan {
    pub device: String,
    pub free: usize,
    pub models: Vec<ModelPlan>,
}

/// What a model adds to its device's total, so what several share is counted under one of them.
#[derive(Debug)]
pub struct ModelPlan {
    pub model: String,
    pub weights: usize,
    pub state: usize,
    pub working: usize,
    /// Its working memory: its minimum, and an equal share of what the device has to spare.
    pub budget: usize,
    /// What its policy makes of that budget.
    pub sizes: Vec<(&'static str, usize)>,
    remedies: Vec<String>,
}

/// Fails unless every device can hold its models.
pub(crate) fn plan_devices(models: &[(&str, Footprint)]) -> Result<Vec<DevicePlan>> {
    let mut devices = IndexMap::<_, Vec<_>>::new();
    for (name, footprint) in models {
        devices.entry(&footprint.device).or_default().push((*name, footprint));
    }
    let plans: Vec<_> = devices.values().map(|models| DevicePlan::new(models)).collect();
    let refusals: Vec<_> = plans.iter().filter(|plan| plan.needed() > plan.usable()).map(DevicePlan::refusal).collect();
    ensure!(refusals.is_empty(), refusals.join("\n"));
    Ok(plans)
}

impl DevicePlan {
    fn new(models: &[(&str, &Footprint)]) -> Self {
        let mut loaded = HashSet::new();
        let mut largest_scratch = models.iter().map(|(_, own)| own.scratch).max();
        let allot = |&(name, own): &(&str, &Footprint)| {
            let is_first = own.shared_as.clone().is_none_or(|name| loaded.insert(name));
            let lends_scratch = largest_scratch.take_if(|largest| *largest == own.scratch).is_some();
            ModelPlan {
                model: name.into(),
                weights: if is_first { own.weights } else { 0 },
                state: own.state,
                working: own.min_budget.saturating_sub(if lends_scratch { 0 } else { own.scratch }),
                budget: own.min_budget,
                sizes: Vec::new(),
                remedies: own.remedies.clone(),
            }
        };
        let free = models.iter().filter_map(|(_, own)| own.stated).min().unwrap_or(models[0].1.free);
        let mut plan = Self { device: models[0].1.device.clone(), free, models: models.iter().map(allot).collect() };
        let share = plan.usable().saturating_sub(plan.needed()) / models.len();
        plan.models.iter_mut().for_each(|model| model.budget += share);
        plan
    }

    pub fn usable(&self) -> usize {
        (self.free as f64 * USABLE_SHARE) as usize
    }

    pub fn needed(&self) -> usize {
        self.models.iter().flat_map(|model| [model.weights, model.state, model.working]).fold(0, usize::saturating_add)
    }

    /// The total, against what may be used.
    pub fn summary(&self) -> String {
        let [needed, usable, free] = [self.needed(), self.usable(), self.free].map(gigabytes);
        let device = &self.device;
        format!("the models need about {needed} on {device}, where they may use {usable} of the {free} that is free")
    }

    fn refusal(&self) -> String {
        let mut text = format!("{} (a model's `memory_gb` overrides that):", self.summary());
        for model in &self.models {
            text += &format!("\n  {}", model.summary());
            text.extend(model.remedies.iter().map(|remedy| format!("\n    - {remedy}")));
        }
        text
    }
}

impl ModelPlan {
    pub fn summary(&self) -> String {
        let [weights, state, working] = [self.weights, self.state, self.working].map(gigabytes);
        format!("`{}`: {weights} of weights, {state} for training them, and {working} of working memory", self.model)
    }
}

fn gigabytes(bytes: usize) -> String {
    format!("{:.1} GB", bytes as f64 / 1e9)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(device: &str, shared_as: Option<&str>) -> Footprint {
        let (device, shared_as) = (device.into(), shared_as.map(String::from));
        Footprint { device, free: 1000, weights: 400, shared_as, state: 20, min_budget: 100, ..Footprint::default() }
    }

    fn budgets(models: &[(&str, Footprint)]) -> Vec<Vec<usize>> {
        plan_devices(models)
            .unwrap()
            .iter()
            .map(|plan| plan.models.iter().map(|model| model.budget).collect())
            .collect()
    }

    #[test]
    fn each_device_is_shared_out_alone_and_shared_weights_count_once() {
        let fitting =
            [("a", model("0", Some("base"))), ("b", model("1", Some("base"))), ("c", model("0", Some("base")))];
        assert_eq!(budgets(&fitting), [vec![230, 230], vec![480]]);
        let mut apart = [("a", model("0", None)), ("b", model("0", Some("base")))];
        assert!(plan_devices(&apart).is_err());
        apart[1].1.stated = Some(2000);
        assert_eq!(budgets(&apart), [[480, 480]]);
    }

    #[test]
    fn whichever_model_runs_a_pass_the_device_holds_it_beside_the_others_caches() {
        let scratches = [30, 60, 60];
        let models = scratches.map(|scratch| ("a", Footprint { scratch, ..model("0", Some("base")) }));
        let budgets = budgets(&models).concat();
        let caches: usize = budgets.iter().zip(scratches).map(|(budget, scratch)| budget - scratch).sum();
        // All that may be used, but for the remainder of sharing it in three.
        assert_eq!(400 + 3 * 20 + caches + 60, 900 - 2);
    }
}
