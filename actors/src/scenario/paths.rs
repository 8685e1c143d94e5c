//! Finds what a scenario's paths name, relative to the file that they are written in.

use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, ensure};
use serde_json::Value as Json;

use super::{Declarations, limits};
use crate::{
    data::BUILTIN,
    scenario::Registry,
    types::{OptionKind, suggestion},
};

/// Starts a path into the folder of an earlier phase, as in `phase:warm-up/model`.
pub(super) const PHASE: &str = "phase:";

/// Where a layer's relative paths start from.
pub(super) enum Base {
    Builtin,
    Folder(PathBuf),
}

impl Base {
    pub fn of_file(path: &str) -> Self {
        match Path::new(path).parent() {
            Some(folder) if !path.starts_with(BUILTIN) => Self::Folder(folder.into()),
            _ => Self::Builtin,
        }
    }

    pub fn locate(&self, path: &str) -> Result<String> {
        Ok(match self {
            _ if [BUILTIN, PHASE, "hf://"].iter().any(|scheme| path.starts_with(scheme)) => path.into(),
            Self::Builtin => format!("{BUILTIN}{}", path.trim_start_matches("../")),
            Self::Folder(folder) => absolute(folder.join(path))?.to_string_lossy().into(),
        })
    }

    /// The files that `A+B+...` names. A name with no dot or slash is a built-in's; anything else is a path.
    pub fn find_scenarios(&self, scenarios: &str, registry: &Registry) -> Result<Vec<String>> {
        let whole = self.locate(scenarios)?;
        if scenarios.contains('+') && Path::new(&whole).is_file() {
            return Ok(vec![whole]);
        }
        let find = |name: &str| {
            if name.contains(['.', '/']) {
                return self.locate(name);
            }
            let (whole, overlays) = (registry.scenarios(), registry.overlays());
            let folder = if overlays.iter().any(|(overlay, _)| *overlay == name) { "overlays/" } else { "" };
            let names: Vec<&str> = whole.iter().chain(&overlays).map(|(name, _)| *name).collect();
            ensure!(names.contains(&name), "no built-in scenario is named `{name}`; {}", suggestion(name, &names));
            Ok(format!("{BUILTIN}{folder}{name}.toml"))
        };
        scenarios.split('+').map(find).collect()
    }

    /// Makes a layer's paths hold wherever it is read. `below` is what it will go over.
    pub fn resolve_paths(&self, layer: &mut Json, below: &Json, registry: &Registry) -> Result<()> {
        Declarations::of(layer, below, registry).for_each_path(layer, |_, kind, path| {
            let located = self.locate(path)?;
            let is_relative = Path::new(path).starts_with(".") || Path::new(path).starts_with("..");
            if kind == OptionKind::Path || is_relative || (!path.is_empty() && Path::new(&located).exists()) {
                *path = located;
            }
            Ok(())
        })
    }

    /// Reads in each `{ file = "path" }`.
    pub fn read_files(&self, layer: &mut Json, registry: &Registry) -> Result<()> {
        let mut bytes = 0;
        for_each_file(layer, &mut |path| {
            let text = registry.read(&self.locate(path)?)?;
            bytes += text.len();
            limits::check_size(bytes)?;
            Ok(text.replace("\r\n", "\n"))
        })
    }
}

/// Replaces each `{ file = "path" }` with the text that `read` gives for it.
pub(super) fn for_each_file(json: &mut Json, read: &mut impl FnMut(&str) -> Result<String>) -> Result<()> {
    let Json::Object(table) = json else { return Ok(()) };
    match table.get("file") {
        Some(Json::String(path)) if table.len() == 1 => *json = read(path)?.into(),
        _ => table.values_mut().try_for_each(|value| for_each_file(value, read))?,
    }
    Ok(())
}
