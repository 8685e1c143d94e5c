//! A private copy of a file's rows, so that a large file needn't be in memory and may change under a run.

use std::{
    env,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    sync::Mutex,
};

use anyhow::{Context, Result};
use tempfile::SpooledTempFile;

use super::container::{Row, Spot};

/// More bytes than this go to a temporary file that has no name, and so ends with the process.
const MOST_IN_MEMORY: usize = 64 << 20;

/// Every row is pushed before any is got.
#[derive(Debug)]
pub(super) struct Spool(Mutex<(BufWriter<SpooledTempFile>, u64)>);

impl Default for Spool {
    fn default() -> Self {
        Self(Mutex::new((BufWriter::with_capacity(1 << 18, SpooledTempFile::new(MOST_IN_MEMORY)), 0)))
    }
}

impl Spool {
    /// Returns the row's offset.
    pub fn push(&self, row: &Row) -> Result<u64> {
        let (file, length) = &mut *self.0.lock().expect("nothing panics with the lock");
        let header = [row.spot.file, row.spot.line, row.spot.number, row.json.len()].map(usize::to_le_bytes);
        let offset = *length;
        *length += (size_of_val(&header) + row.json.len()) as u64;
        file.write_all(header.as_flattened()).and_then(|()| file.write_all(&row.json)).with_context(failure)?;
        Ok(offset)
    }

    pub fn get(&self, offset: u64) -> Result<Row> {
        let (file, _) = &mut *self.0.lock().expect("nothing panics with the lock");
        let mut read = || {
            file.seek(SeekFrom::Start(offset))?;
            let mut header = [[0; size_of::<usize>()]; 4];
            file.get_mut().read_exact(header.as_flattened_mut())?;
            let [index, line, number, length] = header.map(usize::from_le_bytes);
            let mut json = vec![0; length];
            file.get_mut().read_exact(&mut json)?;
            io::Result::Ok(Row { spot: Spot { file: index, line, number }, json })
        };
        read().with_context(failure)
    }
}

fn failure() -> String {
    format!("can't keep a copy of the rows in {} (TMPDIR chooses the folder)", env::temp_dir().display())
}
