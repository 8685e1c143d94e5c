//! The roles, policies and built-in files that scenarios can name.

use std::rc::Rc;

use anyhow::Result;
use include_dir::{Dir, File};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::{
    data::Builtins,
    model::PolicySpec,
    role::Role,
    scenario::options,
    types::{Declared, ValidationErrors},
};

pub(crate) struct Entry<T: ?Sized> {
    pub about: &'static str,
    pub declared: Declared,
    pub build: fn(Json, &str, &mut ValidationErrors) -> Option<Rc<T>>,
}

#[derive(Default)]
pub struct Registry {
    pub(crate) roles: IndexMap<&'static str, Entry<dyn Role>>,
    pub(crate) policies: IndexMap<&'static str, Entry<dyn PolicySpec>>,
    pub(crate) builtins: Builtins,
}

impl Registry {
    /// Lets a node have `type = name`. Its other keys, but for `inputs`, become an `R`.
    pub fn role<R: Role + DeserializeOwned + 'static>(mut self, name: &'static str, about: &'static str) -> Self {
        let build = |json, place: &str, errors: &mut _| Some(Rc::new(options::parse::<R>(json, place, errors)?) as _);
        self.roles.insert(name, Entry { about, declared: R::declared(), build });
        self
    }

    /// Lets a model have `type = name`. Its other keys, but for `sampling`, become a `P`.
    pub fn policy<P: PolicySpec + DeserializeOwned + 'static>(
        mut self,
        name: &'static str,
        about: &'static str,
    ) -> Self {
        let build = |json, place: &str, errors: &mut _| Some(Rc::new(options::parse::<P>(json, place, errors)?) as _);
        self.policies.insert(name, Entry { about, declared: P::declared(), build });
        self
    }

    /// Each `NAME.toml` in `files` or one of its folders becomes a built-in scenario, but for those in `overlays/`.
    pub fn builtins(self, files: &'static Dir<'static>) -> Self {
        Self { builtins: Builtins(Some(files)), ..self }
    }

    /// Names and descriptions.
    pub fn roles(&self) -> Vec<(&str, &str)> {
        self.roles.iter().map(|(name, entry)| (*name, entry.about)).collect()
    }

    pub fn policies(&self) -> Vec<(&str, &str)> {
        self.policies.iter().map(|(name, entry)| (*name, entry.about)).collect()
    }

    pub fn scenarios(&self) -> Vec<(&str, &str)> {
        describe(self.builtins.scenarios())
    }

    /// Built-in layers that are no scenario alone, but go over one.
    pub fn overlays(&self) -> Vec<(&str, &str)> {
        describe(self.builtins.overlays())
    }

    /// Reads a scenario's file from the disk or, under `builtin:`, from the binary.
    pub fn read(&self, path: &str) -> Result<String> {
        self.builtins.read(path)
    }
}

/// A scenario's description is the comment on its first line.
fn describe(files: impl Iterator<Item = &'static File<'static>>) -> Vec<(&'static str, &'static str)> {
    let describe = |file: &'static File| {
        let about = file.contents_utf8()?.lines().next()?.trim_start_matches(['#', ' ']);
        Some((file.path().file_name()?.to_str()?.strip_suffix(".toml")?, about))
    };
    let mut all: Vec<_> = files.filter_map(describe).collect();
    all.sort_unstable();
    all
}
