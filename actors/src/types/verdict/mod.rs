//! The form that a judge is asked to reply in, and what it said.

mod probability;
mod read;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json, json};

pub use self::probability::TokenChoice;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// From 0 for the lowest level to 1 for the highest: one value, or one for each item of a list.
    pub values: Vec<f64>,
    /// The probability of Yes for each value or, on a scale, its expectation. Empty if the model gave none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub p: Vec<f64>,
    /// What the judge said beside its verdict.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
}

impl From<bool> for Verdict {
    fn from(yes: bool) -> Self {
        Self { values: vec![f64::from(yes)], ..Self::default() }
    }
}

/// The default is a bare Yes or No.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Form {
    pub levels: Levels,
    /// Asks for a verdict on each of this many numbered items.
    pub items: Option<usize>,
    /// Asks for reasons before the verdict.
    pub reasoning: bool,
}

/// The names of the verdicts, lowest first. A scenario lists them, or gives N for 1 to N.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Json")]
pub struct Levels(Arc<[String]>);

static NO_YES: LazyLock<Levels> = LazyLock::new(|| Levels::named(&["No", "Yes"]));

impl Default for Levels {
    fn default() -> Self {
        NO_YES.clone()
    }
}

impl Levels {
    const MOST: u64 = 101;

    pub fn named(names: &[&str]) -> Self {
        Self(names.iter().map(|name| name.to_string()).collect())
    }

    pub fn names(&self) -> &[String] {
        &self.0
    }

    pub fn is_binary(&self) -> bool {
        *self == *NO_YES
    }

    /// Levels are evenly spaced from 0 to 1.
    pub fn value(&self, level: usize) -> f64 {
        level as f64 / (self.0.len() - 1) as f64
    }

    pub fn name(&self, value: f64) -> &str {
        &self.0[self.level(value)]
    }

    /// The nearest to a value.
    pub fn level(&self, value: f64) -> usize {
        (value * (self.0.len() - 1) as f64).round() as usize
    }
}

impl TryFrom<Json> for Levels {
    type Error = anyhow::Error;

    fn try_from(written: Json) -> Result<Self> {
        let names: Vec<String> = match written {
            Json::Array(names) => {
                names.iter().map(|name| name.as_str().map_or(name.to_string(), |name| name.trim().into())).collect()
            }
            Json::Number(top) => {
                (1..=top.as_u64().context("must be whole")?.min(Self::MOST + 1)).map(|n| n.to_string()).collect()
            }
            _ => bail!("must be the number of levels, or a list of their names from lowest to highest"),
        };
        ensure!((2..=Self::MOST as usize).contains(&names.len()), "must have from 2 to {} levels", Self::MOST);
        for (n, name) in names.iter().enumerate() {
            ensure!(name.starts_with(char::is_alphanumeric), "the level `{name}` must start with a letter or a digit");
            ensure!(!names[..n].iter().any(|other| other.eq_ignore_ascii_case(name)), "`{name}` is there twice");
        }
        Ok(Self(names.into()))
    }
}

impl Form {
    /// Whether the reply is one level's name and no more. Any other is JSON.
    pub fn is_bare(&self) -> bool {
        self.items.is_none() && !self.reasoning
    }

    /// What a template shows as `reply`.
    pub fn instruction(&self) -> String {
        let choice = match self.levels.names().split_last() {
            Some((last, others)) if !self.levels.is_binary() => format!("{} or {last}", others.join(", ")),
            _ => "Yes or No".into(),
        };
        let reasoning = if self.reasoning { r#""reasoning": "<your reasons, in brief>", "# } else { "" };
        match self.items {
            None if self.levels.is_binary() && !self.reasoning => format!("Reply {choice}."),
            None if !self.reasoning => format!("Reply with {choice}, and nothing else."),
            None => format!(r#"Reply in JSON: {{{reasoning}"verdict": "<{choice}>"}}"#),
            Some(items) => format!(
                r#"Reply in JSON, with a verdict for each number from 1 to {items}: {{{reasoning}"verdicts": {{"1": "<{choice}>", ...}}}}"#
            ),
        }
    }

    /// The reply that says this.
    pub fn write(&self, verdict: &Verdict) -> String {
        let names: Vec<&str> = verdict.values.iter().map(|&value| self.levels.name(value)).collect();
        // Spaced as the grammar has it, so that a model trained on these replies is asked for the very same.
        let reasoning =
            if self.reasoning { format!(r#""reasoning": {}, "#, json!(verdict.reason)) } else { String::new() };
        let numbered: Vec<String> =
            names.iter().zip(1..).map(|(name, n)| format!(r#""{n}": {}"#, json!(name))).collect();
        match self.items {
            _ if self.is_bare() => names[0].into(),
            None => format!(r#"{{{reasoning}"verdict": {}}}"#, json!(names[0])),
            Some(_) => format!(r#"{{{reasoning}"verdicts": {{{}}}}}"#, numbered.join(", ")),
        }
    }

    /// The JSON schema of a reply that is not bare.
    pub fn schema(&self) -> Json {
        let object = |properties: Map<String, Json>| {
            let required: Vec<&String> = properties.keys().collect();
            json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
        };
        let level = json!({ "type": "string", "enum": self.levels.names() });
        let verdicts = match self.items {
            Some(items) => ("verdicts".into(), object((1..=items).map(|n| (n.to_string(), level.clone())).collect())),
            None => ("verdict".into(), level),
        };
        let reasoning = self.reasoning.then(|| ("reasoning".into(), json!({ "type": "string" })));
        object(reasoning.into_iter().chain([verdicts]).collect())
    }

    /// A Lark grammar of the replies, whose reasons have at most `reason_characters`.
    pub fn grammar(&self, reason_characters: usize) -> String {
        if self.is_bare() {
            let names: Vec<String> = self.levels.names().iter().map(|name| json!(name).to_string()).collect();
            return format!("start: {}", names.join(" | "));
        }
        let mut schema = self.schema();
        if self.reasoning {
            schema["properties"]["reasoning"]["maxLength"] = reason_characters.into();
        }
        schema["x-guidance"] = json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " });
        format!("start: %json {schema}")
    }
}
