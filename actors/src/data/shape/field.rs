//! Finds a row's fields, and reads values however people have typed them.

use std::{borrow::Cow, ops::Deref};

use anyhow::{Result, bail};
use serde_json::Value as Json;

/// A field that has a value, and the path that it was found at.
pub(super) struct Field<'a> {
    pub name: &'a str,
    value: Cow<'a, Json>,
}

impl Deref for Field<'_> {
    type Target = Json;

    fn deref(&self) -> &Json {
        &self.value
    }
}

impl Field<'_> {
    /// The list or object that this text spells out, as a spreadsheet's cell must. Other values stay as they are.
    pub fn unpacked(self) -> Result<Self> {
        let Some(text) = self.as_str().map(str::trim).filter(|text| is_packed(text)) else { return Ok(self) };
        match serde_json::from_str(text) {
            Ok(value) => Ok(Self { value: Cow::Owned(value), ..self }),
            Err(error) => bail!("`{}` starts like JSON, but isn't: {error}", self.name),
        }
    }
}

/// Single quotes count, so that a list that Python printed is refused and not taken for a sentence.
fn is_packed(text: &str) -> bool {
    let inside = text.strip_prefix(['[', '{']).map(str::trim_start);
    inside.is_some_and(|inside| inside.starts_with(['{', '[', '"', '\'']) || inside == "]" || inside == "}")
}

/// The field that the scenario names, or else the first of the usual ones that has a value.
pub(super) fn find<'a>(row: &'a Json, mapped: &'a Option<String>, usual: &[&'a str]) -> Option<Field<'a>> {
    match mapped {
        Some(path) => at(row, path),
        None => usual.iter().find_map(|path| at(row, path)),
    }
}

/// The value at a dotted path, which may lead through lists and through JSON held as text.
pub(super) fn at<'a>(row: &'a Json, name: &'a str) -> Option<Field<'a>> {
    follow(row, name).filter(|value| !value.is_null()).map(|value| Field { name, value })
}

fn follow<'a>(json: &'a Json, path: &str) -> Option<Cow<'a, Json>> {
    match json {
        // Rows have few keys, and comparing them is quicker than hashing the path. A key may have dots of its own.
        Json::Object(fields) => {
            let first = path.as_bytes().first()?;
            let mut likely = fields.iter().filter(|(key, _)| key.as_bytes().first() == Some(first));
            likely.find_map(|(key, value)| match path.strip_prefix(key.as_str())? {
                "" => Some(Cow::Borrowed(value)),
                rest => follow(value, rest.strip_prefix('.')?),
            })
        }
        Json::Array(items) => match path.split_once('.') {
            Some((index, rest)) => follow(items.get(index.parse::<usize>().ok()?)?, rest),
            None => items.get(path.parse::<usize>().ok()?).map(Cow::Borrowed),
        },
        Json::String(text) => Some(Cow::Owned(follow(&serde_json::from_str(text).ok()?, path)?.into_owned())),
        _ => None,
    }
}

/// 3.0 as 3: a column of integers turns to floats once it has a gap.
pub(super) fn whole(json: &Json) -> Cow<'_, Json> {
    match json.as_f64() {
        Some(number) if number.fract() == 0.0 && number.abs() < 1e15 => Cow::Owned((number as i64).into()),
        _ => Cow::Borrowed(json),
    }
}

/// Text as it is, and anything else as JSON.
pub(super) fn as_text(json: &Json) -> String {
    json.as_str().map_or_else(|| whole(json).to_string(), str::to_owned)
}

pub(super) fn as_number(json: &Json) -> Option<f64> {
    let typed = || json.as_str()?.trim().replace('−', "-").parse().ok();
    json.as_f64().or_else(typed).filter(|number| number.is_finite())
}

/// One label, a list of them, or an object of them as `name:value`.
pub(super) fn labels(json: &Json) -> Vec<String> {
    let label = |json: &Json| match json {
        Json::Null | Json::Array(_) | Json::Object(_) => None,
        scalar => Some(as_text(scalar)).filter(|label| !label.trim().is_empty()),
    };
    match json {
        Json::Array(items) => items.iter().filter_map(label).collect(),
        Json::Object(fields) => {
            fields.iter().filter_map(|(name, value)| Some(format!("{name}:{}", label(value)?))).collect()
        }
        Json::String(text) if is_packed(text) => {
            serde_json::from_str(text).map_or_else(|_| vec![text.clone()], |packed| labels(&packed))
        }
        scalar => label(scalar).into_iter().collect(),
    }
}
