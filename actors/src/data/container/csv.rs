//! A spreadsheet's CSV. The first row names the fields, and every cell is text.

use std::{
    borrow::Cow,
    collections::HashSet,
    io::{BufRead, Chain, Read, Take},
    mem,
};

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder, Terminator};
use serde::Serializer;

use super::{Container, MOST_ROW_BYTES, NOT_UTF8, Text, check_size};

/// Follows the file. The parser ends an open quote silently, but then this is found in a cell.
const END: &str = "\n\0\n";
const BUFFER_BYTES: usize = 1 << 16;
const SEPARATORS: [u8; 4] = *b"|\t;,";

struct Csv {
    reader: Reader<Take<Chain<Text, &'static [u8]>>>,
    record: ByteRecord,
    names: Vec<String>,
    /// Whether Excel's `sep=;` is yet to be passed over.
    has_hint: bool,
}

pub(super) fn open(mut text: Text, usual: u8) -> Result<Box<dyn Container>> {
    let start = text.fill_buf()?;
    let hint = match *start {
        [b's', b'e', b'p', b'=', separator, b'\r' | b'\n', ..] => Some(separator),
        _ => None,
    };
    let delimiter = hint.unwrap_or_else(|| separator(start, usual));
    let mut builder = ReaderBuilder::new();
    // With the default terminator, the parser's count of lines lags behind a CRLF.
    builder.terminator(Terminator::Any(b'\n')).delimiter(delimiter).has_headers(false).flexible(true);
    let reader = builder.buffer_capacity(BUFFER_BYTES).from_reader(text.chain(END.as_bytes()).take(0));
    Ok(Box::new(Csv { reader, record: ByteRecord::new(), names: Vec::new(), has_hint: hint.is_some() }))
}

/// The one that parts the first row into most names. The other rows have no say, since prose is full of them all.
fn separator(start: &[u8], usual: u8) -> u8 {
    let names = |separator: &u8| {
        let mut reader = ReaderBuilder::new().delimiter(*separator).from_reader(start.trim_ascii_start());
        reader.byte_headers().map_or(0, ByteRecord::len)
    };
    SEPARATORS.into_iter().chain([usual]).max_by_key(names).unwrap_or(usual)
}

impl Container for Csv {
    fn next(&mut self, line: &mut usize) -> Result<Option<Vec<u8>>> {
        loop {
            self.reader.get_mut().set_limit((MOST_ROW_BYTES + 2 * BUFFER_BYTES) as u64);
            if !self.reader.read_byte_record(&mut self.record)? {
                return Ok(None);
            }
            let bytes = self.record.as_slice();
            let is_cut = self.reader.get_ref().limit() == 0;
            let is_open = bytes.ends_with(END.as_bytes());
            let breaks = bytes.iter().filter(|&&byte| byte == b'\n').count() + usize::from(!is_cut && !is_open);
            *line = self.reader.position().line() as usize - breaks;
            ensure!(!is_open, "a quote is never closed");
            check_size(if is_cut { usize::MAX } else { bytes.len() })?;
            if mem::take(&mut self.has_hint) || matches!(bytes.trim_ascii(), b"" | b"\0") {
                continue;
            }
            let cells = self.record.iter().map(cell).collect::<Result<Vec<_>>>()?;
            if self.names.is_empty() {
                self.names = cells.iter().map(|name| name.trim().to_owned()).collect();
                let mut seen = HashSet::new();
                if let Some(name) = self.names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
                    bail!("two columns are named `{name}`");
                }
                continue;
            }
            ensure!(
                cells.iter().skip(self.names.len()).all(|cell| cell.trim().is_empty()),
                "has {} cells, but the first row names {}; is a separator outside quotes, or a title above the names?",
                cells.len(),
                self.names.len()
            );
            let fields = self.names.iter().zip(&cells).filter(|(name, cell)| !name.is_empty() && !cell.is_empty());
            let mut json = Vec::with_capacity(2 * bytes.len());
            serde_json::Serializer::new(&mut json).collect_map(fields)?;
            return Ok(Some(json));
        }
    }

    fn columns(&self) -> &[String] {
        &self.names
    }
}

fn cell(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let text = str::from_utf8(bytes).ok().context(NOT_UTF8)?.trim_end_matches('\r');
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").into() } else { text.into() })
}
