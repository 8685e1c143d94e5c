//! The scenarios, prompts and tasks that are embedded in the binary.

use std::{fs::File, io::Read};

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, File as Embedded};

/// Starts the path of a file that is embedded in the binary.
pub(crate) const BUILTIN: &str = "builtin:";
const OVERLAYS: &str = "overlays";
const MOST_FILE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Default)]
pub(crate) struct Builtins(pub Option<&'static Dir<'static>>);

impl Builtins {
    pub fn overlays(self) -> impl Iterator<Item = &'static Embedded<'static>> {
        self.0.and_then(|files| files.get_dir(OVERLAYS)).into_iter().flat_map(Dir::files)
    }

    pub fn scenarios(self) -> impl Iterator<Item = &'static Embedded<'static>> {
        let folders = self.0.into_iter().flat_map(|top| top.dirs().chain([top]));
        folders.filter(|folder| folder.path() != OVERLAYS).flat_map(Dir::files)
    }

    /// Reads a scenario's file from the disk or, under `builtin:`, from the binary.
    pub fn read(self, path: &str) -> Result<String> {
        let text = match path.strip_prefix(BUILTIN) {
            Some(name) => {
                // A scenario's path leaves out its folder, so that those in run folders outlast a move.
                let scenario = self.scenarios().find(|file| file.path().file_name() == Some(name.as_ref()));
                let file = scenario.or_else(|| self.0?.get_file(name));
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
