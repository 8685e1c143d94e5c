//! The kinds of file that hold rows. Each gives its rows one at a time, as JSON text.

mod csv;
mod json;
mod parquet;

use std::{
    fs::File,
    io::{BufRead, BufReader, Cursor, Read},
    iter,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value as Json;

use super::{HUB, hub};
use crate::{Registry, registry::BUILTIN};

const MOST_ROW_BYTES: usize = 16 << 20;
const NOT_UTF8: &str = "not UTF-8 text: save the file as UTF-8 (in a spreadsheet, as \"CSV UTF-8\"), uncompressed";

/// Where a row is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spot {
    pub file: usize,
    /// The line that it starts on or, in Parquet, its row.
    pub line: usize,
    /// Counts rows from 1, through all the files.
    pub number: usize,
}

pub(super) struct Row {
    pub spot: Spot,
    pub json: Vec<u8>,
}

impl Row {
    pub fn parse(&self) -> Result<Json> {
        serde_json::from_str(str::from_utf8(&self.json).ok().context(NOT_UTF8)?).map_err(|error| {
            match error.to_string().replace(" at line 1 column", " at the row's column") {
                error if error.starts_with("recursion limit") => anyhow!("nested more than 127 deep"),
                error => anyhow!("not JSON: {}", error.replace(" at line ", " at the row's line ")),
            }
        })
    }
}

trait Container {
    /// The next row. `line` is left at its start, even on an error, which ends the file.
    fn next(&mut self, line: &mut usize) -> Result<Option<Vec<u8>>>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    /// JSON Lines, or an array.
    Json,
    Separated(u8),
    Parquet,
}

impl Format {
    fn of(name: &str) -> Option<Self> {
        match Path::new(name).extension()?.to_str()?.to_lowercase().as_str() {
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            "csv" => Some(Self::Separated(b',')),
            "tsv" => Some(Self::Separated(b'\t')),
            "parquet" => Some(Self::Parquet),
            _ => None,
        }
    }
}

pub(super) fn is_data_file(name: &str) -> bool {
    Format::of(name).is_some()
}

/// The files that one address stands for: what each is called, where it is, and its format.
#[derive(Debug, Default)]
pub(super) struct Files(Vec<(String, PathBuf, Format)>);

impl Files {
    pub fn find(address: &str) -> Result<Self> {
        let files =
            if address.starts_with(HUB) { hub::fetch(address)? } else { vec![(address.into(), address.into())] };
        let with_format = |(name, path): (String, PathBuf)| {
            let format = Format::of(&name).unwrap_or(Format::Json);
            (name, path, format)
        };
        Ok(Self(files.into_iter().map(with_format).collect()))
    }

    pub fn place(&self, spot: Spot) -> String {
        match (&self.0[spot.file], spot.line) {
            ((name, ..), 0) => name.clone(),
            ((name, _, Format::Parquet), row) => format!("{name}, row {row}"),
            // An array may be all on one line.
            ((name, ..), line) if line < spot.number && spot.file == 0 => format!("{name}:{line}, row {}", spot.number),
            ((name, ..), line) => format!("{name}:{line}"),
        }
    }

    /// Whether every field of the row is text, whatever it stands for.
    pub fn has_cells(&self, spot: Spot) -> bool {
        matches!(self.0[spot.file].2, Format::Separated(_))
    }

    /// An error names its place, and is the last item.
    pub fn rows(&self, registry: &Registry) -> impl Iterator<Item = Result<Row>> {
        let (mut spot, mut open) = (Spot { file: 0, line: 0, number: 1 }, None);
        iter::from_fn(move || {
            while spot.file < self.0.len() {
                match self.next_row(&mut open, &mut spot, registry) {
                    Ok(Some(json)) => {
                        let row = Row { spot, json };
                        spot.number += 1;
                        return Some(Ok(row));
                    }
                    Ok(None) => (open, spot.file, spot.line) = (None, spot.file + 1, 0),
                    Err(error) => {
                        let error = error.context(self.place(spot));
                        spot.file = self.0.len();
                        return Some(Err(error));
                    }
                }
            }
            None
        })
    }

    fn next_row(
        &self,
        open: &mut Option<Box<dyn Container>>,
        spot: &mut Spot,
        registry: &Registry,
    ) -> Result<Option<Vec<u8>>> {
        let (name, path, format) = &self.0[spot.file];
        let container = match (open, format) {
            (Some(container), _) => container,
            (open, Format::Json) => open.insert(json::open(text(name, path, registry)?)?),
            (open, Format::Separated(by)) => open.insert(csv::open(text(name, path, registry)?, *by)),
            (open, Format::Parquet) => open.insert(parquet::open(File::open(path)?)?),
        };
        let row = container.next(&mut spot.line)?;
        check_size(row.as_ref().map_or(0, Vec::len))?;
        Ok(row)
    }
}

fn check_size(bytes: usize) -> Result<()> {
    ensure!(bytes <= MOST_ROW_BYTES, "the row is larger than the limit of {} MiB", MOST_ROW_BYTES >> 20);
    Ok(())
}

type Text = BufReader<Box<dyn Read>>;

/// A text file, past any byte-order mark.
fn text(name: &str, path: &Path, registry: &Registry) -> Result<Text> {
    let bytes: Box<dyn Read> = if name.starts_with(BUILTIN) {
        Box::new(Cursor::new(registry.read(name)?))
    } else {
        Box::new(File::open(path)?)
    };
    let mut text = BufReader::with_capacity(1 << 18, bytes);
    let start = text.fill_buf()?;
    // A character may be cut short by the end of the buffer.
    ensure!(str::from_utf8(&start[..start.len().min(4)]).err().and_then(|error| error.error_len()).is_none(), NOT_UTF8);
    let mark = if start.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
    text.consume(mark);
    Ok(text)
}
