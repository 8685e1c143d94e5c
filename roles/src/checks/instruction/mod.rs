//! Checks that behave as IFEval's reference checker does, quirks included, so that scores compare with published ones.

/// A regular expression that is compiled when it is first used.
macro_rules! pattern {
    ($pattern:literal) => {{
        static PATTERN: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($pattern).expect("the pattern compiles"));
        &*PATTERN
    }};
}

mod catalogue;
mod count;
mod language;
mod tokens;

use std::fmt;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde_json::{Deserializer, Value as Json};

pub(super) use self::{catalogue::INSTRUCTIONS, count::Count};

/// What an argument must be.
#[derive(Clone, Copy)]
pub(super) enum Sort {
    Number,
    Text,
    Texts,
    Relation,
}

pub(super) type Parameters = &'static [(&'static str, Sort)];

impl Sort {
    pub fn placeholder(self, number: &str, text: &str) -> String {
        match self {
            Self::Number => number.into(),
            Self::Text | Self::Relation => text.into(),
            Self::Texts => format!("[{text}]"),
        }
    }

    fn check(self, value: &Json) -> Result<()> {
        let is_text = |value: &Json| value.as_str().is_some_and(|text| !text.trim().is_empty());
        let (fits, wanted) = match self {
            Self::Number => (value.as_u64().is_some_and(|n| n <= 1_000_000), "a whole number up to a million"),
            Self::Text => (is_text(value), "text that isn't blank"),
            Self::Texts => {
                (value.as_array().is_some_and(|all| !all.is_empty() && all.iter().all(is_text)), "a list of texts")
            }
            Self::Relation => (value == "at least" || value == "less than", r#""at least" or "less than""#),
        };
        ensure!(fits, "must be {wanted}");
        Ok(())
    }
}

/// A call's arguments, checked and in the order of its parameters.
#[derive(Default)]
pub(super) struct Arguments(IndexMap<&'static str, Json>);

impl Arguments {
    /// `list` is like `keyword="sea", frequency=2`.
    pub fn parse(mut list: &str, parameters: Parameters) -> Result<Self> {
        let mut given = IndexMap::new();
        while !list.trim().is_empty() {
            let (name, rest) = list.split_once('=').context("an argument has no name")?;
            let name = name.trim();
            ensure!(parameters.iter().any(|(known, _)| *known == name), "it takes no `{name}`");
            let mut values = Deserializer::from_str(rest).into_iter::<Json>();
            let value = values.next().and_then(Result::ok).with_context(|| format!("`{name}` is not JSON"))?;
            ensure!(given.insert(name, value).is_none(), "`{name}` is given twice");
            let rest = rest[values.byte_offset()..].trim_start();
            list = if rest.is_empty() { rest } else { rest.strip_prefix(',').context("a comma is missing")? };
        }
        let take = |&(name, sort): &(&'static str, Sort)| {
            let value = given.swap_remove(name).with_context(|| format!("`{name}` is missing"))?;
            sort.check(&value).with_context(|| format!("`{name}`"))?;
            Ok((name, value))
        };
        parameters.iter().map(take).collect::<Result<_>>().map(Self)
    }

    /// Puts each argument in place of its `{name}`.
    pub fn fill(&self, about: &str) -> String {
        let filled = about.split(['{', '}']).map(|part| match self.0.get(part) {
            Some(Json::String(relation)) if part.ends_with("relation") => relation.clone(),
            Some(value) => value.to_string(),
            None => part.into(),
        });
        filled.collect()
    }

    fn number(&self, name: &str) -> usize {
        self.0[name].as_u64().unwrap_or_default() as usize
    }

    fn text(&self, name: &str) -> &str {
        self.0[name].as_str().unwrap_or_default().trim()
    }

    fn lowercase_texts(&self, name: &str) -> Vec<String> {
        self.0[name].as_array().into_iter().flatten().filter_map(Json::as_str).map(str::to_lowercase).collect()
    }
}

impl fmt::Display for Arguments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests;
