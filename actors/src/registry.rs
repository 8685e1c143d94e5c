//! The roles, policies and built-in files that scenarios can name.

use std::{fs::File, io::Read, rc::Rc};

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, File as Embedded};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::{Faults, PolicySpec, Role, scenario::options};

/// Starts the path of a file that is embedded in the binary.
pub(crate) const BUILTIN: &str = "builtin:";
const OVERLAYS: &str = "overlays";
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

    /// Each `NAME.toml` in `files` or one of its folders becomes a built-in scenario, but for those in `overlays/`.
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
        describe(self.scenario_files())
    }

    /// Built-in layers that are no scenario alone, but go over one.
    pub fn overlays(&self) -> Vec<(&str, &str)> {
        describe(self.builtins.and_then(|files| files.get_dir(OVERLAYS)).into_iter().flat_map(Dir::files))
    }

    fn scenario_files(&self) -> impl Iterator<Item = &'static Embedded<'static>> {
        let folders = self.builtins.into_iter().flat_map(|top| top.dirs().chain([top]));
        folders.filter(|folder| folder.path() != OVERLAYS).flat_map(Dir::files)
    }

    /// Reads a scenario's file from the disk or, under `builtin:`, from the binary.
    pub fn read(&self, path: &str) -> Result<String> {
        let text = match path.strip_prefix(BUILTIN) {
            Some(name) => {
                // A scenario's path leaves out its folder, so that those in run folders outlast a move.
                let scenario = self.scenario_files().find(|file| file.path().file_name() == Some(name.as_ref()));
                let file = scenario.or_else(|| self.builtins?.get_file(name));
                file.and_then(Embedded::contents_utf8).map(str::to_owned).context("no such built-in file")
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
fn describe(files: impl Iterator<Item = &'static Embedded<'static>>) -> Vec<(&'static str, &'static str)> {
    let describe = |file: &'static Embedded| {
        let about = file.contents_utf8()?.lines().next()?.trim_start_matches(['#', ' ']);
        Some((file.path().file_name()?.to_str()?.strip_suffix(".toml")?, about))
    };
    let mut all: Vec<_> = files.filter_map(describe).collect();
    all.sort_unstable();
    all
}
