//! Loads a run's models, once it is known that they fit.

use anyhow::{Context, Result};
use indexmap::IndexMap;

use super::{Event, Launch};
use crate::{
    Load,
    checkpoint::{Checkpoints, State},
    memory::share_out,
    model::Model,
    scenario::Scenario,
    spans::Identity,
};

pub async fn load(
    launch: &Launch<'_>,
    scenario: &Scenario,
    checkpoints: &Checkpoints,
    state: &State,
) -> Result<IndexMap<String, Model>> {
    let saved: IndexMap<_, _> =
        state.versions.keys().map(|name| (name, checkpoints.model_folder(state.step, name))).collect();
    let mut models = IndexMap::new();
    // Served models come first, so that a wrong address is soon known.
    for is_served in [true, false] {
        let (mut loads, mut footprints) = (IndexMap::new(), Vec::new());
        for (name, spec) in scenario.models.iter().filter(|(_, spec)| spec.policy.is_served() == is_served) {
            let checkpoint = saved.get(name).map(AsRef::as_ref);
            let load = Load { trainable: spec.trainable, checkpoint, sampling: spec.sampling, ..Load::default() };
            let footprint = spec.policy.footprint(load).await.with_context(|| failed(name))?;
            footprints.extend(footprint.map(|footprint| (name.as_str(), footprint)));
            loads.insert(name.as_str(), load);
        }
        for ((name, _), room) in footprints.iter().zip(share_out(&footprints)?) {
            loads[name].room = Some(room);
        }
        for (name, load) in loads {
            (launch.observer)(Event::Loading { model: name });
            let policy = scenario.models[name].policy.load(load).await.with_context(|| failed(name))?;
            let version = state.versions.get(name).copied().unwrap_or(0);
            models
                .insert(name.into(), Model::start(name, Identity::of(scenario, name), policy, load.sampling, version));
        }
    }
    Ok(models)
}

fn failed(name: &str) -> String {
    format!("can't load the model `{name}`")
}
