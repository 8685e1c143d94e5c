//! The roles, policies and built-in files that scenarios can name.

use std::{fs::File, io::Read, rc::Rc};

use anyhow::{Context, Result, ensure};
use include_dir::Dir;
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::{Faults, PolicySpec, Role, scenario::options};

/// Starts the path of a file that is embedded in the binary.
pub(crate) const BUILTIN: &str = "builtin:";
const MOST_FILE_BYTES: usize = 1 << 20;

pub(crate) struct Entry<T: ?Sized> {
    pub about: &'static str,
    pub build: fn(Json, &str, &mut Faults) -> Option<Rc<T>>,
}

#[derive(Default)]
pub struct Registry {
    pub(crate) roles: IndexMap<&'static str, Entry<dyn Role>>,
    pub(crate) policies: IndexMap<&'static str, Entry<dyn PolicySpec>>,
    builtins: Option<&'static Dir<'static>>,
}

impl Registry {
    /// Lets a node have `type = name`. Its other keys, but for `inputs`, become an `R`.
    pub fn role<R: Role + DeserializeOwned + 'static>(mut self, name: &'static str, about: &'static str) -> Self {
        let build = |json, place: &str, faults: &mut _| Some(Rc::new(options::parse::<R>(json, place, faults)?) as _);
        self.roles.insert(name, Entry { about, build });
        self
    }

    /// Lets a model have `type = name`. Its other keys, but for `sampling`, become a `P`.
    pub fn policy<P: PolicySpec + DeserializeOwned + 'static>(
        mut self,
        name: &'static str,
        about: &'static str,
    ) -> Self {
        let build = |json, place: &str, faults: &mut _| Some(Rc::new(options::parse::<P>(json, place, faults)?) as _);
        self.policies.insert(name, Entry { about, build });
        self
    }

    /// Each `NAME.toml` at the top of `files` becomes a built-in scenario.
    pub fn builtins(self, files: &'static Dir<'static>) -> Self {
        Self { builtins: Some(files), ..self }
    }

    /// Names and descriptions.
    pub fn roles(&self) -> Vec<(&str, &str)> {
        self.roles.iter().map(|(name, entry)| (*name, entry.about)).collect()
    }

    pub fn policies(&self) -> Vec<(&str, &str)> {
        self.policies.iter().map(|(name, entry)| (*name, entry.about)).collect()
    }

    pub fn scenarios(&self) -> Vec<(&str, &str)> {
        describe(self.builtins)
    }

    /// Built-in layers that are no scenario alone, but go over one.
    pub fn overlays(&self) -> Vec<(&str, &str)> {
        describe(self.builtins.and_then(|files| files.get_dir("overlays")))
    }

    /// Reads a scenario's file from the disk or, under `builtin:`, from the binary.
    pub fn read(&self, path: &str) -> Result<String> {
        let text = match path.strip_prefix(BUILTIN) {
            Some(name) => {
                let file = self.builtins.and_then(|files| files.get_file(name)?.contents_utf8());
                file.map(str::to_owned).context("no such built-in file")
            }
            None => read_file(path),
        };
        let mut text = text.with_context(|| format!("can't read {path}"))?;
        text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
        Ok(text)
    }
}

fn read_file(path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MOST_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MOST_FILE_BYTES, "it is over the limit of {} MiB", MOST_FILE_BYTES >> 20);
    Ok(String::from_utf8(bytes)?)
}

/// A scenario's description is the comment on its first line.
fn describe(folder: Option<&'static Dir>) -> Vec<(&'static str, &'static str)> {
    let describe = |file: &'static include_dir::File| {
        let about = file.contents_utf8()?.lines().next()?.trim_start_matches(['#', ' ']);
        Some((file.path().file_name()?.to_str()?.strip_suffix(".toml")?, about))
    };
    let mut all: Vec<_> = folder.iter().flat_map(|folder| folder.files()).filter_map(describe).collect();
    all.sort_unstable();
    all
}
