//! Tells whether the files that a scenario's nodes read are still what they were.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use anyhow::{Context, Result};
use indexmap::IndexSet;
use regex::Regex;
use xxhash_rust::xxh3::Xxh3;

use super::Scenario;

impl Scenario {
    /// By path, for each file that a running node's options name.
    pub(crate) fn file_digests(&self) -> Result<BTreeMap<String, u64>> {
        let mut digests = BTreeMap::new();
        self.declarations.for_each_path(&mut self.resolved.table.clone(), |place, _, path| {
            if place[0] == "nodes" && self.nodes.contains_key(&place[1]) && Path::new(path).is_file() {
                digests.insert(path.clone(), digest_of_file(Path::new(path))?);
            }
            Ok(())
        })?;
        Ok(digests)
    }
}

/// Of its content, and that of the files that it imports.
pub fn digest_of_file(path: &Path) -> Result<u64> {
    let mut hasher = Xxh3::new();
    for path in [path.to_owned()].into_iter().chain(imported_files(path)) {
        let read = File::open(&path).and_then(|mut file| io::copy(&mut file, &mut hasher));
        read.with_context(|| format!("can't read {}", path.display()))?;
    }
    Ok(hasher.digest())
}

/// The modules that a Python file imports from its own folder, directly or not.
pub fn imported_files(path: &Path) -> Vec<PathBuf> {
    let (mut files, mut done) = (IndexSet::from([path.to_owned()]), 0);
    while let Some(file) = files.get_index(done).filter(|file| file.extension().is_some_and(|end| end == "py")) {
        let source = fs::read_to_string(file).unwrap_or_default();
        let folders = [path, file].map(|file| file.with_file_name(""));
        for module in modules_named(&source) {
            let forms = [format!("{module}.py"), format!("{module}/__init__.py")];
            let places = folders.iter().flat_map(|folder| forms.iter().map(|form| folder.join(form)));
            files.extend(places.filter(|place| place.is_file()));
        }
        done += 1;
    }
    files.into_iter().skip(1).collect()
}

/// As relative paths, each that an import statement could load, with the packages above it.
fn modules_named(source: &str) -> Vec<String> {
    static IMPORT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?m)^\s*(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*\)|[\w., ]+)").expect("valid"));
    let mut modules = Vec::new();
    for found in IMPORT.captures_iter(source) {
        let package = found.get(1).map_or("", |package| package.as_str());
        for name in found[2].split([',', '(', ')']).filter_map(|item| item.split_whitespace().next()) {
            let parts: Vec<&str> = package.split('.').chain(name.split('.')).filter(|part| !part.is_empty()).collect();
            modules.extend((1..=parts.len()).map(|count| parts[..count].join("/")));
        }
    }
    modules
}
