//! Finds the places in a scenario's table that its plug-ins, and the core's own tables, have declared.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::{Registry, registry::Entry, settings::DECLARED};
use crate::types::{Declared, OptionKind, ValidationErrors};

/// Each place is a path of keys from the top of the table, which need not have a value there.
#[derive(Clone, Debug, Default)]
pub struct Declarations(Vec<(Vec<String>, OptionKind)>);

impl Declarations {
    /// `below` is what the table will go over, and may have the `type` that the table leaves out.
    pub(super) fn of(table: &Json, below: &Json, registry: &Registry) -> Self {
        let mut all = Self::default();
        all.add_scenario(&[], table, below, registry);
        for (name, phase) in table["phases"].as_object().into_iter().flatten() {
            all.add_scenario(&["phases", name], phase, &below["phases"][name], registry);
        }
        all
    }

    fn add_scenario(&mut self, prefix: &[&str], table: &Json, below: &Json, registry: &Registry) {
        self.add(prefix, DECLARED, table);
        self.add_plug_ins(&[prefix, &["models"]].concat(), &table["models"], &below["models"], &registry.policies);
        self.add_plug_ins(&[prefix, &["nodes"]].concat(), &table["nodes"], &below["nodes"], &registry.roles);
        let roles = registry.roles.iter().map(|(name, entry)| (*name, entry.declared));
        let types = roles.chain(registry.policies.iter().map(|(name, entry)| (*name, entry.declared)));
        for (name, declared) in types.filter(|(name, _)| table["defaults"].get(name).is_some()) {
            self.add(&[prefix, &["defaults", name]].concat(), declared, &table["defaults"][name]);
        }
    }

    fn add_plug_ins<T: ?Sized>(
        &mut self,
        prefix: &[&str],
        tables: &Json,
        below: &Json,
        known: &IndexMap<&str, Entry<T>>,
    ) {
        for (name, table) in tables.as_object().into_iter().flatten() {
            let named = table["type"].as_str().or(below[name]["type"].as_str());
            // A phase's types come only with what it extends, and until then its table may be of any.
            for (_, entry) in known.iter().filter(|(known, _)| named.is_none_or(|named| named == **known)) {
                self.add(&[prefix, &[name]].concat(), entry.declared, table);
            }
        }
    }

    fn add(&mut self, prefix: &[&str], declared: Declared, table: &Json) {
        for (key, kind) in declared {
            let keys = match key.split_once(".*.") {
                Some((parent, key)) => {
                    let names = table[parent].as_object().into_iter().flat_map(|named| named.keys());
                    names.map(|name| vec![parent, name, key]).collect()
                }
                None => vec![Vec::from_iter(key.split('.'))],
            };
            self.0.extend(
                keys.iter().map(|keys| (prefix.iter().chain(keys).map(|key| key.to_string()).collect(), *kind)),
            );
        }
    }

    /// What has been declared of this place, or of a table that holds it.
    pub fn kinds(&self, place: &[&str]) -> impl Iterator<Item = OptionKind> {
        let holds = move |declared: &[String]| place.get(..declared.len()).is_some_and(|start| start == declared);
        self.0.iter().filter(move |(declared, _)| holds(declared)).map(|(_, kind)| *kind)
    }

    /// Visits each path that the table has a text for.
    pub(super) fn for_each_path(
        &self,
        table: &mut Json,
        mut visit: impl FnMut(&[String], OptionKind, &mut String) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        // Once each, though several types may declare it.
        let paths: IndexMap<_, _> =
            self.0.iter().filter(|(_, kind)| kind.is_path()).map(|(place, kind)| (place, *kind)).collect();
        for (place, kind) in paths {
            if let Some(Json::String(path)) = place.iter().try_fold(&mut *table, |table, key| table.get_mut(key)) {
                visit(place, kind, path)?;
            }
        }
        Ok(())
    }

    /// No message repeats the value, which may be the secret itself.
    pub(super) fn check_secrets(&self, table: &Json, errors: &mut ValidationErrors) {
        let is_name = |text: &str| text.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        for (place, _) in self.0.iter().filter(|(_, kind)| *kind == OptionKind::Secret) {
            let written = place.iter().fold(table, |table, key| &table[key]);
            if written.as_str().is_some_and(|text| !is_name(text)) {
                let (owner, key) = (place[..2].join("."), place[2..].join("."));
                errors.add(owner, format!("`{key}` must be a variable's name, in capitals, and not the key"));
            }
        }
    }
}
