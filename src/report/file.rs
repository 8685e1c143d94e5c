//! Writes the page's file.

use std::{
    fs::{self, File, Permissions},
    io::{Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};

use super::html::OPENING;

/// Only an earlier report is written over.
pub fn check_replaceable(out: &Path) -> Result<()> {
    let mut opening = Vec::new();
    let is_safe = !out.is_file() || {
        File::open(out)?.take(OPENING.len() as u64).read_to_end(&mut opening)?;
        OPENING.as_bytes().starts_with(&opening)
    };
    ensure!(is_safe, "{} already exists, and is not a report; choose another --out", out.display());
    Ok(())
}

/// A browser sees the old content or the new. A link is followed, and a file keeps its permissions.
pub fn replace(out: &Path, content: &str) -> Result<()> {
    let write = || {
        let old = fs::metadata(out).ok();
        // A pipe can't be replaced, nor can what a dangling link will name.
        if old.as_ref().map_or(out.is_symlink(), |old| !old.is_file()) {
            return fs::write(out, content);
        }
        let out = fs::canonicalize(out).or_else(|_| std::path::absolute(out))?;
        let folder = out.parent().unwrap_or(&out);
        fs::create_dir_all(folder)?;
        let mut partial = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        if let Some(old) = old {
            partial.as_file().set_permissions(old.permissions())?;
        }
        partial.write_all(content.as_bytes())?;
        partial.persist(&out)?;
        Ok(())
    };
    write().with_context(|| format!("can't write {}", out.display()))
}
