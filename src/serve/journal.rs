//! Keeps pools on disk, with the replies that changed them: a line for each, which is durable before its reply is sent.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use rubrium_actors::{
    Stores,
    data::{Dataset, Fingerprint},
    run_folder::FORMAT_VERSION,
};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

const JOURNAL: &str = "pools.jsonl";

#[derive(Default, Serialize, Deserialize)]
pub struct Entry {
    /// These take the place of those with the same keys.
    pub pools: Stores,
    /// By a hash of the request.
    pub replies: Vec<(String, Json)>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format_version: u64,
    /// Pools go by ids, which another file may give to other tasks.
    data: Fingerprint,
}

pub struct Journal {
    path: PathBuf,
    header: Header,
    /// Absent until the journal has been rewritten, and after a write that may have left half a line.
    file: Option<File>,
    appended: usize,
    _lock: File,
}

impl Journal {
    /// Also returns what it holds, oldest first.
    pub fn open(folder: &Path, data: &Dataset) -> Result<(Self, Vec<Entry>)> {
        fs::create_dir_all(folder).with_context(|| format!("can't create {}", folder.display()))?;
        let (lock, path) = (File::create(folder.join(".lock"))?, folder.join(JOURNAL));
        lock.try_lock().map_err(|_| anyhow!("another process is using {}; choose another --out", folder.display()))?;
        let read = || {
            let bytes = if path.exists() { fs::read(&path)? } else { Vec::new() };
            // A line that was cut short had no reply.
            let mut lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
            if let Some(Header { format_version, data: saved }) =
                lines.next().map(serde_json::from_slice).transpose()?
            {
                anyhow::ensure!(format_version == FORMAT_VERSION, "it has format {format_version}");
                data.compare(&saved).context("its pools are of other tasks; choose another --out")?;
            }
            anyhow::Ok(lines.map(serde_json::from_slice).collect::<Result<_, _>>()?)
        };
        let entries = read().with_context(|| format!("can't go on from {}", path.display()))?;
        let header = Header { format_version: FORMAT_VERSION, data: data.fingerprint() };
        Ok((Self { path, header, file: None, appended: 0, _lock: lock }, entries))
    }

    /// `everything` includes `change`. From time to time it is written in place of all that came before.
    pub fn record(&mut self, change: &Entry, everything: impl FnOnce() -> Entry) -> Result<()> {
        const MOST_APPENDED: usize = 16_384;
        let written = match self.file.take().filter(|_| self.appended < MOST_APPENDED) {
            Some(file) => write_line(&file, change).map(|()| (file, self.appended + 1)),
            None => self.rewrite(&everything()).map(|file| (file, 0)),
        };
        let (file, appended) = written.with_context(|| format!("can't write {}", self.path.display()))?;
        (self.file, self.appended) = (Some(file), appended);
        Ok(())
    }

    fn rewrite(&self, everything: &Entry) -> Result<File> {
        let partial = self.path.with_extension("partial");
        let file = File::create(&partial)?;
        write_line(&file, &self.header)?;
        write_line(&file, everything)?;
        fs::rename(partial, &self.path)?;
        File::open(self.path.with_file_name("."))?.sync_all()?;
        Ok(file)
    }
}

fn write_line(file: &File, line: &impl Serialize) -> Result<()> {
    let mut writer = BufWriter::new(file);
    serde_json::to_writer(&mut writer, line)?;
    writer.write_all(b"\n")?;
    writer.flush()?;
    Ok(file.sync_data()?)
}
