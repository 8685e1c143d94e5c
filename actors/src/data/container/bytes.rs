//! Opens a file, or a pipe, as often as it is asked for.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs::{self, File},
    io::{self, BufRead, BufReader, Cursor, Read, Seek},
    mem,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result, ensure};

use super::NOT_UTF8;
use crate::{data::BUILTIN, data::Builtins};

const BUFFER_BYTES: usize = 1 << 18;

pub(super) type Text = BufReader<Box<dyn Read>>;

/// A pipe can be read only once, so it is kept in a temporary file, which serves one reader at a time.
pub(super) fn open(path: &Path) -> Result<File> {
    // Process-wide, as the pipe is: every phase and role that names it needs the one reading.
    static PIPES: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());
    let mut pipes = PIPES.lock().expect("nothing panics with the lock");
    let kept = match pipes.entry(path.into()) {
        Entry::Occupied(kept) => kept.into_mut(),
        Entry::Vacant(_) if !fs::metadata(path)?.file_type().is_fifo() => return Ok(File::open(path)?),
        Entry::Vacant(place) => {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut File::open(path)?, &mut copy).context("can't keep a copy of the pipe in TMPDIR")?;
            place.insert(copy)
        }
    };
    kept.rewind()?;
    Ok(kept.try_clone()?)
}

/// A text file, past any byte-order mark, with lines that end in LF or CRLF.
pub(super) fn text(name: &str, path: &Path, builtins: Builtins) -> Result<Text> {
    let bytes: Box<dyn Read> =
        if name.starts_with(BUILTIN) { Box::new(Cursor::new(builtins.read(name)?)) } else { Box::new(open(path)?) };
    let mut text = BufReader::with_capacity(BUFFER_BYTES, bytes);
    let start = text.fill_buf()?;
    // A character may be cut short by the end of the buffer.
    ensure!(str::from_utf8(&start[..start.len().min(4)]).err().and_then(|error| error.error_len()).is_none(), NOT_UTF8);
    let mark = if start.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
    let first_end = start.windows(2).find(|pair| matches!(pair[0], b'\r' | b'\n'));
    let has_bare_returns = first_end.is_some_and(|pair| pair[0] == b'\r' && pair[1] != b'\n' && pair[1] != b'\r');
    text.consume(mark);
    if !has_bare_returns {
        return Ok(text);
    }
    Ok(BufReader::with_capacity(BUFFER_BYTES, Box::new(LineFeeds { text, after_return: false })))
}

/// Turns each CR, and each CRLF, into LF.
struct LineFeeds {
    text: Text,
    after_return: bool,
}

impl Read for LineFeeds {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.text.read(buffer)?, 0);
            for n in 0..count {
                let byte = buffer[n];
                if !mem::replace(&mut self.after_return, byte == b'\r') || byte != b'\n' {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
