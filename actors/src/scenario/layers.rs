//! Resolves a scenario file, those it extends, and the command line's settings into one table.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use config::{Config, File, FileFormat};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{defaults, limits, options, paths::Base, phases};
use crate::{data::BUILTIN, scenario::Registry, types::suggestion};

const MOST_EXTENDS: usize = 32;
const MOST_FILES: usize = 64;

/// A scenario as one table, not yet checked.
#[derive(Clone, Debug)]
pub struct Resolved {
    /// The file's or the built-in's name.
    pub name: String,
    pub table: Json,
}

impl Resolved {
    /// `scenario` is a file or a built-in's name, or several joined by `+`. Each of `settings` is `key=value`.
    pub fn load(scenario: &str, settings: &[String], registry: &Registry) -> Result<Self> {
        let here = Base::Folder(".".into());
        let paths = here.find_scenarios(scenario, registry)?;
        let mut table = load_files(&paths, registry)?;
        // A new type clears a model's other keys, so it goes before the settings that give it new ones.
        let mut settings: Vec<&String> = settings.iter().collect();
        settings.sort_by_key(|setting| !setting.split('=').next().is_some_and(|key| key.trim().ends_with(".type")));
        for setting in settings {
            let applied = parse_setting(setting)
                .and_then(|layer| lay_over(table, prepare(layer, &here, registry)?, &here, registry));
            table = applied.with_context(|| format!("--set {setting}"))?;
        }
        if table.get("phases").is_none() {
            defaults::apply(&mut table, registry)?;
        }
        Ok(Self { name: paths.iter().map(|path| stem(path)).collect::<Vec<_>>().join("+"), table })
    }

    /// The setting that gives a key some text, whatever that text looks like.
    pub fn setting(key: &str, text: &str) -> String {
        format!("{key}={}", toml::Value::from(text))
    }

    /// The setting that `--data` stands for.
    pub fn data_setting(path: &str) -> String {
        Self::setting("run.data", path)
    }

    pub fn to_toml(&self) -> Result<String> {
        Ok(toml::to_string(&self.table)?)
    }
}

pub(super) fn stem(path: &str) -> String {
    Path::new(path.trim_start_matches(BUILTIN)).file_stem().unwrap_or_default().to_string_lossy().into()
}

/// Each file goes over those that it extends. One that several extend counts once, so two variants of it combine.
pub(super) fn load_files(paths: &[String], registry: &Registry) -> Result<Json> {
    let mut layers = IndexMap::new();
    paths.iter().try_for_each(|path| collect(path, registry, 0, &mut layers))?;
    layers.into_iter().try_fold(json!({}), |below, (path, layer)| {
        lay_over(below, layer, &Base::of_file(&path), registry).context(path)
    })
}

fn collect(path: &str, registry: &Registry, depth: usize, layers: &mut IndexMap<String, Json>) -> Result<()> {
    ensure!(depth < MOST_EXTENDS, "{path}: `extends` goes round in a circle, or more than {MOST_EXTENDS} deep");
    if layers.contains_key(path) {
        return Ok(());
    }
    let text = registry.read(path)?;
    limits::check_depth(&text).context(path.to_owned())?;
    let mut layer: Json = toml::from_str(&text).with_context(|| format!("{path} is not TOML"))?;
    let base = Base::of_file(path);
    for parent in take_extends(&mut layer, &base, registry).context(path.to_owned())? {
        collect(&parent, registry, depth + 1, layers)?;
    }
    ensure!(layers.len() < MOST_FILES, "the scenario is made of more than {MOST_FILES} files");
    layers.insert(path.into(), prepare(layer, &base, registry).context(path.to_owned())?);
    Ok(())
}

pub(super) fn take_extends(layer: &mut Json, base: &Base, registry: &Registry) -> Result<Vec<String>> {
    let names = match options::remove(layer, &["extends"]) {
        Some(Json::String(name)) => vec![name],
        Some(names) => Vec::deserialize(names).ok().context("`extends` must name a scenario, or be a list of them")?,
        None => Vec::new(),
    };
    Ok(names.iter().map(|name| base.find_scenarios(name, registry)).collect::<Result<Vec<_>>>()?.concat())
}

/// The value is TOML if it reads as TOML, and text otherwise.
fn parse_setting(setting: &str) -> Result<Json> {
    let (key, value) = setting.split_once('=').context("expected KEY=VALUE")?;
    limits::check_depth(setting)?;
    toml::from_str(setting)
        .or_else(|_| toml::from_str(&Resolved::setting(key, value)))
        .with_context(|| format!("`{key}` is not a key"))
}

/// Pins down the scenarios that a layer's phases extend, and reads in its files.
fn prepare(mut layer: Json, base: &Base, registry: &Registry) -> Result<Json> {
    limits::check(&layer)?;
    phases::find_scenarios(&mut layer, base, registry)?;
    base.read_files(&mut layer, registry)?;
    Ok(layer)
}

/// Which keys are paths depends on each table's `type`, which may be in a layer below.
fn lay_over(below: Json, mut layer: Json, base: &Base, registry: &Registry) -> Result<Json> {
    base.resolve_paths(&mut layer, &below, registry)?;
    merge(below, layer)
}

pub(super) fn merge(mut below: Json, mut layer: Json) -> Result<Json> {
    if let Some(removals) = options::remove(&mut layer, &["remove"]) {
        for path in Vec::<String>::deserialize(removals).context("`remove` must be a list of keys")? {
            remove(&mut below, &path)?;
        }
    }
    for (name, model) in below.get_mut("models").and_then(Json::as_object_mut).into_iter().flatten() {
        let new_type = &layer["models"][name]["type"];
        if let (true, Json::Object(keys)) =
            (new_type.is_string() && model["type"].is_string() && *new_type != model["type"], model)
        {
            keys.retain(|key, _| key == "sampling");
        }
    }
    let source = |table: &Json| {
        let text = toml::to_string(table).context("a number is not finite")?;
        anyhow::Ok(File::from_str(&text, FileFormat::Toml))
    };
    let merged: Json =
        Config::builder().add_source(source(&below)?).add_source(source(&layer)?).build()?.try_deserialize()?;
    limits::check(&merged)?;
    limits::check_size(merged.to_string().len())?;
    Ok(merged)
}

fn remove(table: &mut Json, path: &str) -> Result<()> {
    let keys: Vec<&str> = path.split('.').collect();
    let mut reached = &*table;
    for key in &keys {
        let known = || reached.as_object().into_iter().flat_map(|table| table.keys());
        let missing = || format!("can't remove `{path}`: there is no `{key}`; {}", suggestion(key, known()));
        reached = reached.get(key).with_context(missing)?;
    }
    options::remove(table, &keys);
    Ok(())
}
