//! Loads a run's models, once it is known that they fit.

use std::rc::Rc;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use indexmap::{IndexMap, IndexSet};

use super::{Event, Launch};
use crate::{
    checkpoint::{Checkpoints, State},
    model::{DevicePlan, Gpus, Load, Model, Policy, plan_devices},
    runtime::clock,
    scenario::{ModelSpec, Scenario},
    telemetry::spans::Identity,
};

type Loads<'a> = IndexMap<&'a str, Load<'a>>;

pub async fn load(
    launch: &Launch<'_>,
    scenario: &Scenario,
    checkpoints: &Checkpoints,
    state: &mut State,
) -> Result<IndexMap<String, Model>> {
    let saved: IndexMap<_, _> =
        state.versions.keys().map(|name| (name.as_str(), checkpoints.model_folder(state.step, name))).collect();
    let (mut models, revisions) = (IndexMap::new(), state.revisions.clone());
    // Served models come first, so that a wrong address is soon known.
    for is_served in [true, false] {
        let mut loads = loads(scenario, is_served);
        for (&name, load) in &mut loads {
            load.checkpoint = saved.get(name).map(AsRef::as_ref);
            load.revision = revisions.get(name).map(String::as_str);
        }
        give_budgets(scenario, &mut loads).await?;
        for (name, load) in loads {
            (launch.observer)(Event::Loading { model: name });
            let policy = scenario.models[name].policy.load(load).await.with_context(|| failed(name))?;
            state.revisions.extend(policy.revision().map(|revision| (name.into(), revision.into())));
            let version = state.versions.get(name).copied().unwrap_or(0);
            let mut model = Model::start(name, identity(name, &scenario.models[name]), policy, load.sampling, version);
            model.verdict_temperature = scenario.verdict_temperature(name);
            models.insert(name.into(), model);
        }
    }
    Ok(models)
}

fn identity(name: &str, ModelSpec { type_name, policy, .. }: &ModelSpec) -> Identity {
    Identity { provider: type_name, model: policy.model_name().unwrap_or(name).into(), is_served: policy.is_served() }
}

/// How each rank of a run on these GPUs would share out its memory, or why that run would be refused.
pub fn plan_memory(scenario: &Scenario, gpus: Gpus) -> Result<Vec<DevicePlan>> {
    clock::block_on(false, async {
        let mut loads = loads(scenario, false);
        loads.values_mut().for_each(|load| load.gpus = Some(gpus));
        let mut plans = give_budgets(scenario, &mut loads).await?;
        for model_plan in plans.iter_mut().flat_map(|plan| &mut plan.models) {
            let name = model_plan.model.as_str();
            model_plan.sizes = scenario.models[name].policy.sizes(loads[name]).await.with_context(|| failed(name))?;
        }
        Ok(plans)
    })
}

/// Refuses a model that wouldn't load, without loading any. Returns a note on each that couldn't be checked.
pub fn inspect_models(scenario: &Scenario) -> Result<IndexSet<String>> {
    clock::block_on(false, async {
        let inspect =
            async |(name, spec): (&String, &ModelSpec)| spec.policy.inspect().await.with_context(|| failed(name));
        Ok(try_join_all(scenario.models.iter().map(inspect)).await?.into_iter().flatten().collect())
    })
}

/// As a frozen model, with the memory that its device has.
pub(super) async fn load_alone(scenario: &Scenario, name: &str) -> Result<Rc<dyn Policy>> {
    let (spec, longest) = (&scenario.models[name], scenario.longest_sequence(name));
    let mut loads = Loads::from([(name, Load { sampling: spec.sampling, longest, ..Load::default() })]);
    give_budgets(scenario, &mut loads).await?;
    spec.policy.load(loads[name]).await.with_context(|| failed(name))
}

fn loads(scenario: &Scenario, is_served: bool) -> Loads<'_> {
    let specs = scenario.models.iter().filter(|(_, spec)| spec.policy.is_served() == is_served);
    let loads = specs.map(|(name, spec)| {
        let longest = scenario.longest_sequence(name);
        // A step's only update needs no old log-probabilities, unless it is stale.
        let mut all = scenario.nodes.values().map(|node| &node.ports);
        let learner = all.clone().find(|ports| ports.trains.as_ref() == Some(name));
        let rescores =
            learner.is_some_and(|ports| ports.clips_narrowly && (ports.has_minibatches || scenario.run.lag > 0));
        let is_reference = all.any(|ports| ports.trains.is_some() && ports.more_models.contains(name));
        (
            name.as_str(),
            Load {
                trainable: spec.trainable,
                clips_gradient: learner.is_some_and(|ports| ports.clips_gradient),
                is_reference,
                sampling: spec.sampling,
                longest,
                rescores,
                ..Load::default()
            },
        )
    });
    loads.collect()
}

async fn give_budgets(scenario: &Scenario, loads: &mut Loads<'_>) -> Result<Vec<DevicePlan>> {
    let mut footprints = Vec::new();
    for (&name, &load) in loads.iter() {
        let footprint = scenario.models[name].policy.footprint(load).await.with_context(|| failed(name))?;
        footprints.extend(footprint.map(|footprint| (name, footprint)));
    }
    let plans = plan_devices(&footprints)?;
    for model_plan in plans.iter().flat_map(|plan| &plan.models) {
        loads[model_plan.model.as_str()].budget = Some(model_plan.budget);
    }
    Ok(plans)
}

fn failed(name: &str) -> String {
    format!("can't load the model `{name}`")
}
