//! Finds a row's fields, and reads values however people have typed them.

use std::{borrow::Cow, convert::identity, ops::Deref};

use anyhow::{Result, bail};
use serde_json::Value as Json;

use crate::data::container::parse_json;

/// What keyboards and word processors put for a minus.
pub(super) const MINUSES: [char; 9] = ['-', '−', '‐', '‑', '‒', '–', '—', '﹣', '－'];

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
        match parse_json(text) {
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

/// The field that the scenario names, or else the first of the usual ones that has a value. A name is first sought
/// as it is spelt, and then as a person might head a column with it.
pub(super) fn find<'a>(row: &'a Json, mapped: &'a Option<String>, usual: &[&'a str]) -> Option<Field<'a>> {
    match mapped {
        Some(path) => at(row, path),
        None => find_as_spelt(row, usual).or_else(|| usual.iter().find_map(|path| seek(row, path, folded))),
    }
}

pub(super) fn find_as_spelt<'a>(row: &'a Json, names: &[&'a str]) -> Option<Field<'a>> {
    names.iter().find_map(|path| seek(row, path, identity))
}

/// The value at a dotted path, which may lead through lists and through JSON held as text.
pub(super) fn at<'a>(row: &'a Json, name: &'a str) -> Option<Field<'a>> {
    find(row, &None, &[name])
}

/// Whether two names are one, as `Reference Answer` and `reference_answer` are.
pub(super) fn is_same_name(a: &str, b: &str) -> bool {
    a.bytes().map(folded).eq(b.bytes().map(folded))
}

fn folded(byte: u8) -> u8 {
    if byte == b' ' { b'_' } else { byte.to_ascii_lowercase() }
}

fn seek<'a>(row: &'a Json, name: &'a str, fold: impl Fn(u8) -> u8 + Copy) -> Option<Field<'a>> {
    follow(row, name, fold).filter(|value| !value.is_null()).map(|value| Field { name, value })
}

fn follow<'a>(json: &'a Json, path: &str, fold: impl Fn(u8) -> u8 + Copy) -> Option<Cow<'a, Json>> {
    match json {
        // Rows have few keys, and comparing them is quicker than hashing the path. A key may have dots of its own.
        Json::Object(fields) if !path.is_empty() => {
            let starts_path = |key: &str| key.bytes().zip(path.bytes()).all(|(a, b)| fold(a) == fold(b));
            let mut likely = fields.iter().filter(|(key, _)| starts_path(key));
            likely.find_map(|(key, value)| match path.get(key.len()..)? {
                "" => Some(Cow::Borrowed(value)),
                rest => follow(value, rest.strip_prefix('.')?, fold),
            })
        }
        Json::Array(items) => match path.split_once('.') {
            Some((index, rest)) => follow(items.get(index.parse::<usize>().ok()?)?, rest, fold),
            None => items.get(path.parse::<usize>().ok()?).map(Cow::Borrowed),
        },
        Json::String(text) if is_nested(text) => {
            Some(Cow::Owned(follow(&parse_json(text).ok()?, path, fold)?.into_owned()))
        }
        _ => None,
    }
}

fn is_nested(text: &str) -> bool {
    text.trim_start().starts_with(['[', '{', '"'])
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
    let typed = || {
        let text = json.as_str()?.trim().replace(MINUSES, "-").replace('＋', "+");
        // Before three digits, a comma may part thousands.
        let is_decimal = text.split_once(',').is_some_and(|(_, fraction)| fraction.len() != 3);
        if is_decimal { text.replace(',', ".") } else { text }.parse().ok()
    };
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
            parse_json(text).map_or_else(|_| vec![text.clone()], |packed| labels(&packed))
        }
        scalar => label(scalar).into_iter().collect(),
    }
}
