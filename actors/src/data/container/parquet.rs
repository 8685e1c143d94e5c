//! Parquet, with its structs as objects and its lists as arrays.

use std::{
    fs::File,
    panic::{AssertUnwindSafe, catch_unwind},
};

use anyhow::{Context, Result};
use parquet::{
    file::reader::SerializedFileReader,
    record::{Field, reader::RowIter},
};
use serde::{Serialize, Serializer};

use super::Container;
use crate::types::Failure;

pub(super) fn open(file: File) -> Result<Box<dyn Container>> {
    Ok(Box::new(SerializedFileReader::new(file).context("not Parquet")?.into_iter()))
}

impl Container for RowIter<'static> {
    fn next(&mut self, line: &mut usize) -> Result<Option<Vec<u8>>> {
        *line += 1;
        // The library panics on some damaged files.
        let row = catch_unwind(AssertUnwindSafe(|| Iterator::next(self)));
        let row = row.map_err(|panic| Failure::from_panic(panic).into_error()).and_then(|row| Ok(row.transpose()?));
        let Some(row) = row.context("can't be read as Parquet")? else { return Ok(None) };
        Ok(Some(serde_json::to_vec(&AsJson(&Field::Group(row)))?))
    }
}

/// Writes a field without first copying it into a JSON value.
struct AsJson<'a>(&'a Field);

impl Serialize for AsJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Field::Str(text) => serializer.serialize_str(text),
            // Widened first, 0.7 would be 0.699999988.
            Field::Float(number) => serializer.serialize_f32(*number),
            Field::Group(row) => serializer.collect_map(row.get_column_iter().map(|(name, field)| (name, Self(field)))),
            Field::ListInternal(list) => serializer.collect_seq(list.elements().iter().map(Self)),
            other => other.to_json_value().serialize(serializer),
        }
    }
}
