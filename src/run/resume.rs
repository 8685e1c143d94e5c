//! Resumes a run from the scenario files in its own folder, whatever has become of those that it was begun from.

use std::{fs, path::Path};

use anyhow::{Context, Error, Result, anyhow};
use rubrium_actors::{
    Registry,
    checkpoint::resume_advice,
    run_folder::{PHASES, SCENARIO},
    scenario::{Phase, Resolved},
};
use serde_json::Value as Json;

/// A run's `phases.toml` only names what its phases extend. So when it is run again, a phase that has begun takes
/// from its own `scenario.toml` all that `phases.toml` and the command line don't set.
pub fn phases(resolved: &Resolved, folder: &Path, registry: &Registry) -> Result<Vec<Phase>> {
    let mut phases = resolved.phases(folder, registry)?;
    let is_own = format!("{}.toml", resolved.name) == PHASES;
    for phase in phases.iter_mut().filter(|_| is_own) {
        let path = folder.join(&phase.name).join(SCENARIO);
        let Ok(text) = fs::read_to_string(&path) else { continue };
        let mut begun: Json = toml::from_str(&text).with_context(|| format!("{} is not TOML", path.display()))?;
        for layer in [&resolved.table, &resolved.table["phases"][&phase.name]] {
            copy_keys(layer, &phase.resolved.table, &mut begun);
        }
        if begun != phase.resolved.table {
            eprintln!("phase `{}` keeps its settings in {}", phase.name, path.display());
            phase.resolved.table = begun;
        }
    }
    Ok(phases)
}

/// Gives `to` the values that `from` has for the keys that `layer` sets.
fn copy_keys(layer: &Json, from: &Json, to: &mut Json) {
    for (key, set) in layer.as_object().into_iter().flatten().filter(|(key, _)| from.get(key).is_some()) {
        if set.is_object() && to[key].is_object() {
            copy_keys(set, &from[key], &mut to[key]);
        } else {
            to[key] = from[key].clone();
        }
    }
}

/// For a scenario with errors: the settings that began a run may no longer suit a built-in one.
pub fn advise(errors: Error, folder: &Path, resume: bool) -> Error {
    let holds_run = [SCENARIO, PHASES].iter().any(|name| folder.join(name).exists());
    if resume && holds_run { anyhow!("{errors:#}\n{}", resume_advice(folder)) } else { errors }
}
