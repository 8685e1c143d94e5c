//! A scenario that is a series of others, joined by the files that they write.

use std::path::{Path, absolute};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::{
    Declarations, Resolved, defaults, is_plain_name,
    layers::{load_files, merge, stem, take_extends},
    options,
    paths::{Base, PHASE},
};
use crate::{scenario::Registry, types::suggestion};

#[derive(Clone, Debug)]
pub struct Phase {
    /// Also its folder within the run's.
    pub name: String,
    pub resolved: Resolved,
    /// Whether an earlier phase writes its tasks, so that they can't be checked before that has run.
    pub awaits_data: bool,
}

/// Turns a list of scenarios into a table of phases, and pins down what each phase extends.
pub(super) fn find_scenarios(layer: &mut Json, base: &Base, registry: &Registry) -> Result<()> {
    let Some(phases) = layer.get_mut("phases") else { return Ok(()) };
    if let Ok(scenarios) = Vec::<String>::deserialize(&*phases) {
        let table: Map<_, _> = scenarios.iter().map(|name| (stem(name), json!({ "extends": name }))).collect();
        ensure!(table.len() == scenarios.len(), "two phases have one name; write them as [phases.NAME] tables");
        *phases = table.into();
    }
    for phase in phases.as_object_mut().context("`phases` must be a list of scenarios, or a table")?.values_mut() {
        let extended = take_extends(phase, base, registry)?;
        if !extended.is_empty() {
            phase["extends"] = extended.into();
        }
    }
    Ok(())
}

impl Resolved {
    /// Empty if the scenario has no phases. A phase's own keys go over those outside `phases`, and those over what it
    /// extends.
    pub fn phases(&self, run_folder: &Path, registry: &Registry) -> Result<Vec<Phase>> {
        let mut shared = self.table.clone();
        let Some(Json::Object(tables)) = options::remove(&mut shared, &["phases"]) else { return Ok(Vec::new()) };
        ensure!(!tables.is_empty(), "`phases` is empty");
        if let Some(key) = ["nodes", "stores"].into_iter().find(|key| shared.get(key).is_some()) {
            let names: Vec<&str> = tables.keys().map(String::as_str).collect();
            bail!("`{key}` belong to one phase: write phases.NAME.{key}, where NAME is one of {}", names.join(", "));
        }
        let mut phases: Vec<Phase> = Vec::new();
        for (name, own) in tables {
            let mut table = expand(&name, own, shared.clone(), registry).with_context(|| format!("phases.{name}"))?;
            let mut awaits_data = false;
            Declarations::of(&table, &Json::Null, registry).for_each_path(&mut table, |place, _, path| {
                let Some(inside) = path.strip_prefix(PHASE) else { return Ok(()) };
                let (source, earlier) =
                    (inside.split('/').next().unwrap_or_default(), phases.iter().map(|phase| &phase.name));
                ensure!(
                    earlier.clone().any(|name| name == source),
                    "phases.{name}: `{path}` names no earlier phase; {}",
                    suggestion(source, earlier)
                );
                awaits_data |= place[0] != "models";
                *path = absolute(run_folder.join(inside))?.to_string_lossy().into();
                Ok(())
            })?;
            let shares_tasks = |earlier: &Phase| earlier.resolved.table["run"]["data"] == table["run"]["data"];
            if let Some(earlier) =
                phases.iter().find(|earlier| shares_tasks(earlier) && !table["eval"]["split"].is_null())
            {
                ensure!(
                    earlier.resolved.table["eval"]["split"] == table["eval"]["split"],
                    "phases.{name}: `{}` would have seen the tasks that eval.split holds out; give them as eval.data",
                    earlier.name
                );
            }
            phases.push(Phase { resolved: Self { name: format!("{}/{name}", self.name), table }, name, awaits_data });
        }
        Ok(phases)
    }
}

fn expand(name: &str, mut own: Json, mut shared: Json, registry: &Registry) -> Result<Json> {
    ensure!(is_plain_name(name), "a name may hold only letters, digits, `_` and `-`");
    ensure!(own.is_object(), "must be a table");
    let extended = options::remove(&mut own, &["extends"]).map(Vec::deserialize).transpose()?.unwrap_or_default();
    let below = load_files(&extended, registry)?;
    // Held-out tasks are for the phases that say how to score them.
    if [&below, &own].iter().all(|table| table.get("eval").is_none()) {
        options::remove(&mut shared, &["eval"]);
    }
    // A mapping of the user's fields doesn't fit the rows that a phase wrote, but held-out tasks still need it.
    let is_written =
        own["run"]["data"].as_str().or(below["run"]["data"].as_str()).is_some_and(|data| data.starts_with(PHASE));
    if is_written {
        let fields = options::remove(&mut shared, &["run", "fields"]);
        if let (Some(fields), Some(Json::Object(eval))) = (fields, shared.get_mut("eval")) {
            eval.entry("fields").or_insert(fields);
        }
    }
    if below["run"]["data"].as_str().is_some_and(|data| data.starts_with(PHASE)) {
        options::remove(&mut shared, &["run", "data"]);
    }
    let mut table = merge(merge(below, shared)?, own)?;
    defaults::apply(&mut table, registry)?;
    ensure!(table.get("phases").is_none(), "a phase can't have phases of its own");
    Ok(table)
}
