//! Deserialises a table of options, reporting every bad key instead of only the first.

use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use serde_path_to_error::Segment;

use crate::types::{ValidationErrors, suggestion};

/// Each costs another pass over the table.
const MOST_BAD_KEYS: usize = 100;

/// Each bad key is reported and left out, and the rest tried again. So a value may come back beside errors,
/// which lets checking go on to the wiring.
pub(crate) fn parse<T: DeserializeOwned>(mut json: Json, place: &str, errors: &mut ValidationErrors) -> Option<T> {
    let mut left_out: Vec<String> = Vec::new();
    while left_out.len() < MOST_BAD_KEYS {
        let error = match serde_path_to_error::deserialize(&json) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let as_key = |segment: &Segment| match segment {
            Segment::Map { key } => Some(key.clone()),
            _ => None,
        };
        let keys: Vec<String> = error.path().iter().map_while(as_key).collect();
        let message = error.inner().to_string();
        if !left_out.iter().any(|key| message == format!("missing field `{key}`")) {
            let path: Vec<&str> = [place].into_iter().chain(keys.iter().map(String::as_str)).collect();
            errors.add(path.join(".").trim_start_matches('.'), reword(&message));
        }
        remove(&mut json, &keys)?;
        left_out.extend(keys.last().cloned());
    }
    None
}

/// Takes the value at a path of keys out of nested tables.
pub(super) fn remove(json: &mut Json, keys: &[impl AsRef<str>]) -> Option<Json> {
    let (last, parents) = keys.split_last()?;
    let table = parents.iter().try_fold(json, |table, key| table.get_mut(key.as_ref()))?;
    table.as_object_mut()?.shift_remove(last.as_ref())
}

const PLAIN_TYPES: [(&str, &str); 5] = [
    ("a nonzero usize", "a whole number above 0"),
    ("a nonzero u64", "a whole number above 0"),
    ("expected usize", "expected a whole number"),
    ("expected u64", "expected a whole number"),
    ("expected f64", "expected a number"),
];

/// Turns serde's words into a scenario's. It quotes the offending name first, then the known ones.
fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match (message.split(" `").next(), quoted.next()) {
        (Some("unknown field"), Some(key)) => format!("unknown key; {}", suggestion(key, quoted)),
        (Some("unknown variant"), Some(name)) => format!("unknown value `{name}`; {}", suggestion(name, quoted)),
        (Some("missing field"), Some(key)) => format!("needs the key `{key}`"),
        _ => PLAIN_TYPES.iter().fold(message.into(), |message, (rust, plain)| message.replace(rust, plain)),
    }
}
