//! Refuses a scenario that is too large to check quickly.

use anyhow::{Result, ensure};
use serde_json::Value as Json;
use toml::de::{DeTable, DeValue};

/// With the text of every file that it names.
const MOST_BYTES: usize = 4 << 20;
const DEEPEST: usize = 32;
const MOST_KEYS: usize = 10_000;
const LONGEST_NAME: usize = 256;
/// Of nodes, models, stores and phases, each.
const MOST_NAMED: usize = 256;
const MOST_EDGES: usize = 4096;

pub(super) fn check_size(bytes: usize) -> Result<()> {
    let most = MOST_BYTES >> 20;
    ensure!(bytes <= MOST_BYTES, "the scenario and the files that it names are over the limit of {most} MiB");
    Ok(())
}

/// TOML's parser limits dotted keys and brackets apart. Together they go deep enough to overflow the stack in serde.
pub(super) fn check_depth(text: &str) -> Result<()> {
    fn fits(value: &DeValue, room: usize) -> bool {
        match value {
            DeValue::Array(list) => list.iter().all(|value| room > 0 && fits(value.get_ref(), room - 1)),
            DeValue::Table(table) => table.values().all(|value| room > 0 && fits(value.get_ref(), room - 1)),
            _ => true,
        }
    }
    let (table, _) = DeTable::parse_recoverable(text);
    ensure!(fits(&DeValue::Table(table.into_inner()), DEEPEST), "it is nested more than {DEEPEST} deep");
    Ok(())
}

pub(super) fn check(scenario: &Json) -> Result<()> {
    check_tables(scenario)?;
    let entries = |key: &str| scenario[key].as_object().into_iter().flatten();
    for key in ["nodes", "models", "stores", "phases"] {
        let count = entries(key).count();
        ensure!(count <= MOST_NAMED, "there are {count} {key}, over the limit of {MOST_NAMED}");
    }
    let edges = entries("nodes").filter_map(|(_, node)| node["inputs"].as_object()).map(|inputs| inputs.len());
    let edges: usize = edges.sum();
    ensure!(edges <= MOST_EDGES, "the nodes have {edges} inputs in all, over the limit of {MOST_EDGES}");
    // Merging would take such a key for an index, and make a list that long.
    for key in scenario.as_object().into_iter().flat_map(|table| table.keys()) {
        ensure!(!key.contains('['), "`{key}` is not a key");
    }
    Ok(())
}

fn check_tables(json: &Json) -> Result<()> {
    match json {
        Json::Array(list) => list.iter().try_for_each(check_tables),
        Json::Object(table) => {
            ensure!(table.len() <= MOST_KEYS, "a table has {} keys, over the limit of {MOST_KEYS}", table.len());
            table.iter().try_for_each(|(key, value)| {
                ensure!(key.len() <= LONGEST_NAME, "the key `{key:.20}...` is over the limit of {LONGEST_NAME} bytes");
                check_tables(value)
            })
        }
        _ => Ok(()),
    }
}
