//! `rubrium run --dry-run`: runs one episode, shows it, and projects the whole run from it.

mod projection;
mod recorder;
mod transcript;

use std::{num::NonZeroUsize, path::Path, rc::Rc, sync::Arc};

use anyhow::{Context, Result};
use indexmap::IndexMap;
use rubrium_actors::{
    Registry,
    data::Dataset,
    driver,
    run_folder::Reader,
    scenario::{Resolved, Scenario},
};

use self::{
    projection::Plan,
    recorder::{Prompts, Recorder},
};
use crate::run::stages;

pub fn run(resolved: &Resolved, registry: &Registry) -> Result<String> {
    let mut stages = stages(resolved, Path::new("."), registry)?;
    let mut scenario = stages.remove(0).scenario;
    let mut data = Dataset::load(&scenario, registry)?;
    let plan = Plan::of(&scenario, &data);
    data.held_out.truncate(1);
    shrink_to_one_episode(&mut scenario);

    let (prompts, mut logs) = (Prompts::default(), IndexMap::new());
    let shows_held_out = !scenario.has_steps();
    for (name, model) in &mut scenario.models {
        let recorder =
            Recorder { inner: model.policy.clone(), log: Rc::default(), prompts: prompts.clone(), shows_held_out };
        logs.insert(name.clone(), recorder.log.clone());
        model.policy = Rc::new(recorder);
    }
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path().join("run");
    eprintln!("running one episode");
    driver::run(&scenario, &data, &folder, false, &|_| {})?;

    let (run, mut first, mut metrics) = (Reader::open(&folder)?, None, Vec::new());
    run.for_each_episode(shows_held_out, |episode, _| _ = first.get_or_insert(episode))?;
    run.for_each_step(|step| metrics.push(step))?;
    let episode = first.context("no episode ran")?;
    let mut shown =
        transcript::show(&scenario, &prompts.borrow(), &episode) + &plan.project(&scenario, &logs, &metrics)?;
    let later: Vec<String> = stages.into_iter().filter_map(|stage| stage.phase).collect();
    if !later.is_empty() {
        shown += &format!("This is the first phase alone. These follow it: {}.\n", later.join(", "));
    }
    Ok(shown)
}

fn shrink_to_one_episode(scenario: &mut Scenario) {
    let run = &mut scenario.run;
    (run.steps, run.batch, run.max_refill, run.max_dropped) = (Some(1), NonZeroUsize::MIN, Some(0), 0.0);
    if let Some(eval) = &mut scenario.eval {
        Arc::make_mut(eval).every = None;
    }
}
