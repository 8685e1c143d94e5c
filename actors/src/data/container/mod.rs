//! The kinds of file that hold rows. Each gives its rows one at a time, as JSON text.

mod bytes;
mod csv;
mod json;
mod parquet;

use std::{
    io::Read,
    iter,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value as Json;

use self::bytes::{Text, text};
pub(super) use self::json::parse_json;
use super::{HUB, hub};
use crate::data::Builtins;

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
        let text = str::from_utf8(&self.json).ok().context(NOT_UTF8)?;
        parse_json(text).map_err(|error| match error.to_string().replace(" at line 1 column", " at the row's column") {
            error if error.starts_with("recursion limit") => anyhow!("nested more than 127 deep"),
            _ if !text.starts_with(['{', '[']) => anyhow!("not JSON: a row starts with `{{`, and not `{text:.20}`"),
            error => anyhow!("not JSON: {}", error.replace(" at line ", " at the row's line ")),
        })
    }
}

trait Container {
    /// The next row. `line` is left at its start, even on an error, which ends the file.
    fn next(&mut self, line: &mut usize) -> Result<Option<Vec<u8>>>;

    /// The names of a spreadsheet's columns, once it has given a row.
    fn columns(&self) -> &[String] {
        &[]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    /// JSON Lines, or an array.
    Json,
    /// With the separator that its name promises.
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

    /// For a file whose name doesn't say, such as a pipe.
    fn of_content(path: &Path) -> Option<Self> {
        let mut start = Vec::new();
        bytes::open(path).ok()?.take(1 << 10).read_to_end(&mut start).ok()?;
        match start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start() {
            [b'P', b'A', b'R', b'1', ..] => Some(Self::Parquet),
            [] | [b'{' | b'[', ..] => Some(Self::Json),
            _ => Some(Self::Separated(b',')),
        }
    }
}

pub(super) fn is_data_file(name: &str) -> bool {
    Format::of(name).is_some()
}

/// The files that one address stands for.
#[derive(Debug, Default)]
pub(super) struct Files(Vec<Found>);

#[derive(Debug)]
struct Found {
    name: String,
    path: PathBuf,
    format: Format,
    columns: OnceLock<Arc<[String]>>,
}

impl Files {
    pub fn find(address: &str) -> Result<Self> {
        let files =
            if address.starts_with(HUB) { hub::fetch(address)? } else { vec![(address.into(), address.into())] };
        let with_format = |(name, path): (String, PathBuf)| {
            let format = Format::of(&name).or_else(|| Format::of_content(&path)).unwrap_or(Format::Json);
            Found { name, path, format, columns: OnceLock::new() }
        };
        Ok(Self(files.into_iter().map(with_format).collect()))
    }

    pub fn place(&self, spot: Spot) -> String {
        let Found { name, format, .. } = &self.0[spot.file];
        match (format, spot.line) {
            (_, 0) => name.clone(),
            (Format::Parquet, row) => format!("{name}, row {row}"),
            // An array may be all on one line.
            (_, line) if line < spot.number && spot.file == 0 => format!("{name}:{line}, row {}", spot.number),
            (_, line) => format!("{name}:{line}"),
        }
    }

    /// Empty unless the row is a spreadsheet's.
    pub fn columns(&self, spot: Spot) -> Arc<[String]> {
        self.0[spot.file].columns.get().cloned().unwrap_or_default()
    }

    /// An error names its place, and is the last item.
    pub fn rows(&self, builtins: Builtins) -> impl Iterator<Item = Result<Row>> {
        let (mut spot, mut open) = (Spot { file: 0, line: 0, number: 1 }, None);
        iter::from_fn(move || {
            while spot.file < self.0.len() {
                match self.next_row(&mut open, &mut spot, builtins) {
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
        builtins: Builtins,
    ) -> Result<Option<Vec<u8>>> {
        let Found { name, path, format, columns } = &self.0[spot.file];
        let container = match (open, format) {
            (Some(container), _) => container,
            (open, Format::Json) => open.insert(json::open(text(name, path, builtins)?)?),
            (open, Format::Separated(by)) => open.insert(csv::open(text(name, path, builtins)?, *by)?),
            (open, Format::Parquet) => open.insert(parquet::open(bytes::open(path)?)?),
        };
        let row = container.next(&mut spot.line)?;
        columns.get_or_init(|| container.columns().into());
        check_size(row.as_ref().map_or(0, Vec::len))?;
        Ok(row)
    }
}

fn check_size(bytes: usize) -> Result<()> {
    ensure!(bytes <= MOST_ROW_BYTES, "the row is larger than the limit of {} MiB", MOST_ROW_BYTES >> 20);
    Ok(())
}
