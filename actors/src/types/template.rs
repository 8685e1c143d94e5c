//! Prompt templates. What a task or a model wrote is only ever a value in one, never its source.

use std::{collections::HashSet, fmt, sync::Arc};

use anyhow::{Result, anyhow, ensure};
use minijinja::{
    Environment, ErrorKind, UndefinedBehavior, Value,
    machinery::{Token, tokenize},
    syntax::SyntaxConfig,
};
use serde::Deserialize;

use crate::types::suggestion;

const MOST_SOURCE_BYTES: usize = 256 << 10;
const LONGEST_CHAIN: usize = 1000;
/// Twice the largest row.
const MOST_OUTPUT_BYTES: usize = 32 << 20;
/// Jinja spends one on each instruction, and on each 64 bytes that it makes, so this bounds both time and memory.
const FUEL: u64 = 2_000_000;

/// Jinja with the whitespace rules that chat templates are written for.
pub fn jinja_environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the default delimiters are valid"));
    environment.set_fuel(Some(FUEL));
    environment
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Template {
    environment: Arc<Environment<'static>>,
    /// Found once, since Jinja parses the source again to list them.
    variables: Arc<HashSet<String>>,
}

impl Template {
    const NAME: &str = "prompt";
    /// What every template sees, whatever its role.
    const CONTEXT: [&str; 8] =
        ["task", "question", "messages", "completion", "ground_truth", "step", "progress", "inputs"];

    pub fn new(source: impl Into<String>) -> Result<Self> {
        let (source, most) = (source.into(), MOST_SOURCE_BYTES >> 10);
        ensure!(source.len() <= MOST_SOURCE_BYTES, "the template is over the limit of {most} KiB");
        let mut environment = jinja_environment();
        check_chains(&source, environment.syntax())?;
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.add_template_owned(Self::NAME, source)?;
        let variables = environment.get_template(Self::NAME)?.undeclared_variables(false).into();
        Ok(Self { environment: environment.into(), variables })
    }

    pub fn render(&self, context: &Value) -> Result<String> {
        let text = self.compiled().render(context.clone()).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => anyhow!("the prompt template went over the limit of {FUEL} steps of work"),
            _ => anyhow!("the prompt template failed: {error:#}"),
        })?;
        let most = MOST_OUTPUT_BYTES >> 20;
        ensure!(text.len() <= MOST_OUTPUT_BYTES, "the prompt template's output is over the limit of {most} MiB");
        Ok(text.trim().to_owned())
    }

    pub fn uses(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    /// Each `NAME` of its `inputs.NAME`.
    pub fn inputs(&self) -> Vec<String> {
        let read = self.compiled().undeclared_variables(true);
        read.iter().filter_map(|name| Some(name.strip_prefix("inputs.")?.split('.').next()?.to_owned())).collect()
    }

    /// A problem for each variable that neither the common context nor `provided` has.
    pub fn unknown_variables(&self, provided: &[&str]) -> Vec<String> {
        let known: Vec<&str> = Self::CONTEXT.iter().chain(provided).copied().collect();
        let mut used: Vec<String> = self.variables.iter().cloned().collect();
        used.retain(|name| {
            !known.contains(&name.as_str()) && self.environment.globals().all(|(global, _)| global != name)
        });
        used.sort();
        used.iter()
            .map(|name| format!("the template uses the unknown `{name}`; {}", suggestion(name, &known)))
            .collect()
    }

    fn compiled(&self) -> minijinja::Template<'_, '_> {
        self.environment.get_template(Self::NAME).expect("added on construction")
    }
}

/// Jinja limits its own depth in brackets and blocks, but not in `a + b + ...` or a row of `elif`s.
fn check_chains(source: &str, syntax: &SyntaxConfig) -> Result<()> {
    let (mut in_tag, mut branches) = (0, 0);
    for (token, _) in tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        in_tag =
            if matches!(token, Token::VariableEnd | Token::BlockEnd | Token::TemplateData(_)) { 0 } else { in_tag + 1 };
        branches += usize::from(matches!(token, Token::Ident("elif")));
        ensure!(in_tag <= LONGEST_CHAIN, "a tag is over the limit of {LONGEST_CHAIN} names, values and operators");
        ensure!(branches <= LONGEST_CHAIN, "the template is over the limit of {LONGEST_CHAIN} `elif`s");
    }
    Ok(())
}

impl TryFrom<String> for Template {
    type Error = anyhow::Error;

    fn try_from(source: String) -> Result<Self> {
        Self::new(source)
    }
}

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Template").field(&self.compiled().source()).finish()
    }
}
