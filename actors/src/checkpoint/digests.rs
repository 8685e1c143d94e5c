//! Tells whether a checkpoint's files are still as they were written.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::Xxh3;

/// By path within the checkpoint.
pub type Digests = BTreeMap<PathBuf, String>;

fn digest(path: &Path) -> io::Result<String> {
    let mut hasher = Xxh3::new();
    io::copy(&mut BufReader::with_capacity(1 << 20, File::open(path)?), &mut hasher)?;
    Ok(format!("{:016x}", hasher.digest()))
}

/// Also makes every file and folder durable.
pub fn seal(root: &Path, path: &Path, digests: &mut Digests) -> Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| seal(root, &entry?.path(), digests))?;
    } else {
        digests.insert(path.strip_prefix(root)?.into(), digest(path)?);
    }
    Ok(File::open(path)?.sync_all()?)
}

pub fn verify(root: &Path, digests: &Digests) -> Result<()> {
    for (path, written) in digests {
        let found = digest(&root.join(path)).with_context(|| format!("can't read {}", path.display()))?;
        ensure!(found == *written, "{} has changed since it was written", path.display());
    }
    Ok(())
}
