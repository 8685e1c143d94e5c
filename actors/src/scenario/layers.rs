//! Resolves a scenario file, those it extends, and the command line's settings into one table.

use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, bail, ensure};
use config::{Config, File, FileFormat};
use serde::Deserialize;
use serde_json::Value as Json;

use super::options;
use crate::{Registry, registry::BUILTIN, suggestion};

const MOST_EXTENDS: usize = 32;

/// A scenario as one table, not yet checked.
#[derive(Clone, Debug)]
pub struct Resolved {
    /// The file's or the built-in's name.
    pub name: String,
    pub table: Json,
}

/// Where a layer's relative paths start from.
enum Base {
    Builtin,
    Folder(PathBuf),
}

impl Base {
    fn locate(&self, path: &str) -> Result<String> {
        Ok(match self {
            _ if path.starts_with(BUILTIN) => path.into(),
            Self::Builtin => format!("{BUILTIN}{path}"),
            Self::Folder(folder) => absolute(folder.join(path))?.to_string_lossy().into(),
        })
    }
}

impl Resolved {
    /// `scenario` is a file or a built-in's name. Each of `settings` is `key=value`.
    pub fn load(scenario: &str, settings: &[String], registry: &Registry) -> Result<Self> {
        let here = Base::Folder(".".into());
        let path = find(scenario, &here, registry)?;
        let mut table = load_file(&path, registry, 0)?;
        for setting in settings {
            let applied = parse_setting(setting).and_then(|layer| overlay(table, layer, &here, registry));
            table = applied.with_context(|| format!("--set {setting}"))?;
        }
        let stem = Path::new(path.trim_start_matches(BUILTIN)).file_stem().unwrap_or_default();
        Ok(Self { name: stem.to_string_lossy().into(), table })
    }

    /// The setting that `--data` stands for.
    pub fn data_setting(path: &str) -> String {
        format!("run.data={}", toml::Value::from(path))
    }

    pub fn to_toml(&self) -> Result<String> {
        Ok(toml::to_string(&self.table)?)
    }
}

/// The files that copy a built-in scenario out as `NAME.toml`: their relative paths and their contents.
pub fn builtin_files(name: &str, registry: &Registry) -> Result<Vec<(String, String)>> {
    let text = registry.read(&find(name, &Base::Builtin, registry)?)?;
    let mut layer: Json = toml::from_str(&text)?;
    let mut paths: Vec<String> = data_paths(&mut layer).into_iter().map(|path| path.clone()).collect();
    for_each_file(&mut layer, &mut |path| {
        paths.push(path.into());
        Ok(String::new())
    })?;
    let mut files = vec![(format!("{name}.toml"), text)];
    paths.sort();
    paths.dedup();
    for path in paths {
        files.push((path.clone(), registry.read(&Base::Builtin.locate(&path)?)?));
    }
    Ok(files)
}

/// A name with no dot or slash is a built-in's; anything else is a path.
fn find(scenario: &str, base: &Base, registry: &Registry) -> Result<String> {
    if scenario.contains(['.', '/']) {
        return base.locate(scenario);
    }
    let names: Vec<&str> = registry.scenarios().into_iter().map(|(name, _)| name).collect();
    ensure!(names.contains(&scenario), "no built-in scenario is named `{scenario}`; {}", suggestion(scenario, &names));
    Ok(format!("{BUILTIN}{scenario}.toml"))
}

fn load_file(path: &str, registry: &Registry, depth: usize) -> Result<Json> {
    ensure!(depth < MOST_EXTENDS, "{path}: `extends` goes round in a circle, or more than {MOST_EXTENDS} deep");
    let mut layer: Json = toml::from_str(&registry.read(path)?).with_context(|| format!("{path} is not TOML"))?;
    let base = match Path::new(path).parent() {
        Some(folder) if !path.starts_with(BUILTIN) => Base::Folder(folder.into()),
        _ => Base::Builtin,
    };
    let below = match options::remove(&mut layer, &["extends"]) {
        Some(Json::String(parent)) => {
            load_file(&find(&parent, &base, registry).context(path.to_owned())?, registry, depth + 1)?
        }
        Some(_) => bail!("{path}: `extends` must be the name or the path of one scenario"),
        None => Json::Object(Default::default()),
    };
    overlay(below, layer, &base, registry).context(path.to_owned())
}

/// The value is TOML if it reads as TOML, and text otherwise.
fn parse_setting(setting: &str) -> Result<Json> {
    let (key, value) = setting.split_once('=').context("expected KEY=VALUE")?;
    toml::from_str(&format!("{key} = {value}"))
        .or_else(|_| toml::from_str(&format!("{key} = {}", toml::Value::from(value))))
        .with_context(|| format!("`{key}` is not a key"))
}

fn overlay(mut below: Json, mut layer: Json, base: &Base, registry: &Registry) -> Result<Json> {
    if let Some(removals) = options::remove(&mut layer, &["remove"]) {
        for path in Vec::<String>::deserialize(removals).context("`remove` must be a list of keys")? {
            remove(&mut below, &path)?;
        }
    }
    for path in data_paths(&mut layer) {
        *path = base.locate(path)?;
    }
    locate_weights(&mut layer, base)?;
    locate_paths(&mut layer, base)?;
    for_each_file(&mut layer, &mut |path| Ok(registry.read(&base.locate(path)?)?.replace("\r\n", "\n")))?;

    let source = |table: &Json| {
        let text = toml::to_string(table).context("a number is not finite")?;
        anyhow::Ok(File::from_str(&text, FileFormat::Toml))
    };
    Ok(Config::builder().add_source(source(&below)?).add_source(source(&layer)?).build()?.try_deserialize()?)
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

fn text_at<'a>(table: &'a mut Json, key: &str) -> Option<&'a mut String> {
    match table.get_mut(key)? {
        Json::String(text) => Some(text),
        _ => None,
    }
}

fn data_paths(layer: &mut Json) -> Vec<&mut String> {
    let tables = layer.as_object_mut().into_iter().flatten().filter(|(name, _)| *name == "run" || *name == "eval");
    tables.filter_map(|(_, table)| text_at(table, "data")).collect()
}

/// `weights` is a folder if it starts with a dot or there is one by that name. Otherwise it is a name on the Hub.
fn locate_weights(layer: &mut Json, base: &Base) -> Result<()> {
    let models = layer.get_mut("models").and_then(Json::as_object_mut).into_iter().flat_map(|all| all.values_mut());
    for weights in models.filter_map(|model| text_at(model, "weights")) {
        let located = base.locate(weights)?;
        if weights.starts_with('.') || Path::new(&located).is_dir() {
            *weights = located;
        }
    }
    Ok(())
}

/// A key called `path`, at any depth of a node or a model, names a file or a folder.
fn locate_paths(json: &mut Json, base: &Base) -> Result<()> {
    if let Some(path) = text_at(json, "path") {
        *path = base.locate(path)?;
    }
    json.as_object_mut().into_iter().flat_map(|table| table.values_mut()).try_for_each(|json| locate_paths(json, base))
}

/// Replaces each `{ file = "path" }` with the text that `read` gives for it.
fn for_each_file(json: &mut Json, read: &mut impl FnMut(&str) -> Result<String>) -> Result<()> {
    let Json::Object(table) = json else { return Ok(()) };
    match table.get("file") {
        Some(Json::String(path)) if table.len() == 1 => *json = read(path)?.into(),
        _ => table.values_mut().try_for_each(|value| for_each_file(value, read))?,
    }
    Ok(())
}
