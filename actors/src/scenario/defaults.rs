//! `[defaults.TYPE]`: options for each node or model of a type, whatever its name.

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;

use super::{Registry, options};
use crate::types::suggestion;

/// Moves each into the tables that don't set it, so that a run's saved scenario spells all of them out.
pub(super) fn apply(table: &mut Json, registry: &Registry) -> Result<()> {
    let Some(defaults) = options::remove(table, &["defaults"]) else { return Ok(()) };
    for (type_name, given) in defaults.as_object().context("`defaults` must be a table")? {
        let mut known = registry.roles.keys().chain(registry.policies.keys());
        let suggested = suggestion(type_name, known.clone());
        ensure!(known.any(|known| known == type_name), "defaults.{type_name}: there is no such type; {suggested}");
        let given = given.as_object().with_context(|| format!("defaults.{type_name} must be a table of options"))?;
        let sort = if registry.roles.contains_key(type_name.as_str()) { "nodes" } else { "models" };
        let tables = table.get_mut(sort).and_then(Json::as_object_mut).into_iter().flat_map(|all| all.values_mut());
        for own in tables.filter(|own| own["type"] == *type_name).filter_map(Json::as_object_mut) {
            given.iter().for_each(|(key, value)| _ = own.entry(key).or_insert_with(|| value.clone()));
        }
    }
    Ok(())
}
