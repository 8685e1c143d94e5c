//! Tells whether a checkpoint's files are still as they were written.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::Xxh3;

/// The hashes of files, by path.
pub type Digests = BTreeMap<PathBuf, String>;

/// A file that is hashed as it is written, so that a checkpoint needn't read it back.
pub struct HashedFile {
    path: PathBuf,
    file: File,
    hasher: Xxh3,
}

impl HashedFile {
    /// Also creates its folder.
    pub fn create(path: &Path) -> Result<Self> {
        let file = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(path));
        Ok(Self { path: path.into(), file: file.with_context(|| cant_write(path))?, hasher: Xxh3::new() })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.file.write_all(bytes).with_context(|| cant_write(&self.path))
    }

    /// Makes it durable, and returns its path and its hash.
    pub fn finish(self) -> Result<(PathBuf, String)> {
        self.file.sync_all().with_context(|| cant_write(&self.path))?;
        Ok((self.path, hexadecimal(&self.hasher)))
    }
}

fn cant_write(path: &Path) -> String {
    format!("can't write {}", path.display())
}

fn hexadecimal(hasher: &Xxh3) -> String {
    format!("{:016x}", hasher.digest())
}

fn digest(path: &Path) -> io::Result<String> {
    let mut hasher = Xxh3::new();
    io::copy(&mut BufReader::with_capacity(1 << 20, File::open(path)?), &mut hasher)?;
    Ok(hexadecimal(&hasher))
}

/// The same, by their paths within `root`.
pub fn within(root: &Path, digests: Digests) -> Result<Digests> {
    let relative = |(path, digest): (PathBuf, String)| {
        let inside = path.strip_prefix(root).with_context(|| format!("{} is outside it", path.display()))?;
        Ok((inside.into(), digest))
    };
    digests.into_iter().map(relative).collect()
}

/// Adds the files that `digests` lacks, and makes them and every folder durable.
pub fn seal(root: &Path, path: &Path, digests: &mut Digests) -> Result<()> {
    let inside = path.strip_prefix(root)?;
    if digests.contains_key(inside) {
        return Ok(());
    }
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| seal(root, &entry?.path(), digests))?;
    } else {
        digests.insert(inside.into(), digest(path)?);
    }
    Ok(File::open(path)?.sync_all()?)
}

pub fn verify(root: &Path, digests: impl IntoIterator<Item = (PathBuf, String)>) -> Result<()> {
    for (path, written) in digests {
        let found = digest(&root.join(&path)).with_context(|| format!("can't read {}", path.display()))?;
        ensure!(found == written, "{} has changed since it was written", path.display());
    }
    Ok(())
}

#[test]
fn a_file_that_was_hashed_as_it_was_written_is_not_read_back() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (root, mut file) = (folder.path(), HashedFile::create(&folder.path().join("model/large"))?);
    [&b"one, "[..], b"two"].into_iter().try_for_each(|bytes| file.write(bytes))?;
    let mut digests = within(root, [file.finish()?].into())?;
    verify(root, digests.clone())?;

    ["model/large", "model/small"].into_iter().try_for_each(|name| fs::write(root.join(name), "other"))?;
    seal(root, root, &mut digests)?;
    assert_eq!(Vec::from_iter(digests.keys()), ["model/large", "model/small"].map(Path::new));
    assert_eq!(verify(root, digests).unwrap_err().to_string(), "model/large has changed since it was written");
    Ok(())
}
