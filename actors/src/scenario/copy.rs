//! Copies a built-in scenario out, so that an edit to any part of it counts.

use anyhow::{Result, bail};
use indexmap::IndexMap;
use regex::{Captures, Regex};
use serde_json::Value as Json;

use super::{
    Declarations,
    paths::{Base, PHASE, for_each_file},
};
use crate::{scenario::Registry, types::OptionKind};

/// `NAME.toml`, the scenarios that it extends, and their prompts and data: relative paths, and contents.
pub fn builtin_files(name: &str, registry: &Registry) -> Result<Vec<(String, String)>> {
    let mut files = IndexMap::new();
    copy(name, registry, &mut files)?;
    Ok(files.into_iter().collect())
}

fn copy(name: &str, registry: &Registry, files: &mut IndexMap<String, String>) -> Result<()> {
    let [path] = &Base::Builtin.find_scenarios(name, registry)?[..] else { bail!("copy one scenario at a time") };
    // The copies lie beside `prompts/` and `data/`, not in a folder of their scheme.
    let text = registry.read(path)?.replace("\"../", "\"");
    let paths = files_named(toml::from_str(&text)?, registry)?;
    let (text, parents) = with_local_parents(&text);
    if files.insert(format!("{name}.toml"), text).is_some() {
        return Ok(());
    }
    for path in paths {
        files.insert(path.clone(), registry.read(&Base::Builtin.locate(&path)?)?);
    }
    parents.iter().try_for_each(|parent| copy(parent, registry, files))
}

fn files_named(mut layer: Json, registry: &Registry) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    Declarations::of(&layer, &Json::Null, registry).for_each_path(&mut layer, |_, kind, path| {
        paths.extend((kind == OptionKind::Path && !path.starts_with(PHASE)).then(|| path.clone()));
        Ok(())
    })?;
    for_each_file(&mut layer, &mut |path| {
        paths.push(path.into());
        Ok(String::new())
    })?;
    Ok(paths)
}

/// Points each built-in's name at its copy, and lists them. The text itself is edited, to keep its comments.
fn with_local_parents(text: &str) -> (String, Vec<String>) {
    let setting = Regex::new(r#"(?m)^([^#\n]*\b(?:extends|phases) *= *)("[^"]*"|\[[^\]]*\])"#).expect("valid");
    let quoted = Regex::new(r#""([\w+-]+)""#).expect("valid");
    let mut parents = Vec::new();
    let text = setting.replace_all(text, |setting: &Captures| {
        let names = quoted.replace_all(&setting[2], |names: &Captures| {
            parents.extend(names[1].split('+').map(str::to_owned));
            format!("\"{}.toml\"", names[1].replace('+', ".toml+"))
        });
        format!("{}{names}", &setting[1])
    });
    (text.into_owned(), parents)
}
