//! A grader's own checks. Only the functions that the scenario lists can be named, and their arguments are only JSON.

use std::cell::OnceCell;

use anyhow::{Context, Result};
use rubrium_actors::{Failure, Firing, Origin, Skip, Turn};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{
    loader::{Interpreter, Timeout},
    script::{Script, Setup, Trouble},
    values,
};
use crate::checks::find;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Checks {
    path: String,
    functions: Vec<String>,
    #[serde(default)]
    interpreter: Interpreter,
    #[serde(default)]
    timeout: Timeout,
    #[serde(skip)]
    script: OnceCell<Script>,
}

pub struct Call<'a> {
    checks: &'a Checks,
    function: &'a str,
    arguments: Vec<Json>,
}

impl Checks {
    pub fn problems(&self) -> impl Iterator<Item = String> {
        let taken = self.functions.iter().filter(|name| find(name).is_ok());
        taken.map(|name| format!("the catalogue already has a check named `{name}`"))
    }

    pub fn prepare(&self) -> Result<()> {
        let setup = Setup { path: &self.path, style: "check", functions: &self.functions, arguments: Vec::new() };
        _ = self.script.set(Script::start(setup, &self.interpreter, self.timeout)?);
        Ok(())
    }

    /// `None` if it names none of the functions.
    pub fn parse(&self, call: &str) -> Option<Result<Call<'_>>> {
        let (name, list) = call.trim().split_once('(').unwrap_or((call.trim(), ")"));
        let function = self.functions.iter().find(|function| *function == name.trim_end())?;
        let arguments = list.strip_suffix(')').and_then(|list| serde_json::from_str(&format!("[{list}]")).ok());
        let arguments = arguments.with_context(|| format!("the arguments in `{call}` must be JSON values"));
        Some(arguments.map(|arguments| Call { checks: self, function, arguments }))
    }
}

impl Call<'_> {
    /// From 0 to 1. `origin` is that of the criterion's rubric.
    pub async fn verdict(&self, firing: &Firing, answer: &str, turns: &[Turn], origin: Origin) -> Result<f64, Failure> {
        let script = self.checks.script.get().context("the role was not prepared")?;
        let arguments = [json!(turns), answer.into()].into_iter().chain(self.arguments.iter().cloned()).collect();
        let failure = match script.call(firing, self.function, arguments).await {
            Ok((returned, _)) => match values::verdict(&returned) {
                Ok(met) => return Ok(met),
                Err(error) => error.context(format!("in what `{}` returned", self.function)).into(),
            },
            Err(Trouble::Failed(failure)) => return Err(failure),
            Err(trouble) => script.failure(self.function, trouble),
        };
        // A model chose the arguments, and must not be able to end the run with them.
        Err(match origin {
            Origin::Proposed => Failure::skip(Skip::UNREADABLE_VERDICT, format!("{:#}", failure.into_error())),
            _ => failure,
        })
    }
}
