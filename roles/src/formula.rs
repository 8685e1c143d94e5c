//! Formulas: Jinja expressions over numbers, with a few functions and no loops.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail};
use minijinja::{
    Environment, Expression, UndefinedBehavior, Value,
    value::{Rest, ValueKind},
};
use rubrium_actors::suggestion;
use serde::Deserialize;
use serde_json::Value as Json;

static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
    let mut environment = Environment::empty();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.add_function("min", |first: f64, rest: Rest<f64>| rest.iter().copied().fold(first, f64::min));
    environment.add_function("max", |first: f64, rest: Rest<f64>| rest.iter().copied().fold(first, f64::max));
    environment.add_function("clamp", |value: f64, low: f64, high: f64| value.max(low).min(high));
    environment.add_function("abs", f64::abs);
    environment.add_function("sqrt", f64::sqrt);
    environment.add_function("exp", f64::exp);
    environment.add_function("log", f64::ln);
    environment
});

#[derive(Deserialize)]
#[serde(try_from = "Json")]
pub struct Formula(Expression<'static, 'static>);

impl TryFrom<Json> for Formula {
    type Error = anyhow::Error;

    fn try_from(written: Json) -> Result<Self> {
        let source = match written {
            Json::String(source) => source,
            Json::Number(constant) => constant.to_string(),
            _ => bail!("must be a formula in quotes, or a number"),
        };
        let compiled = ENVIRONMENT.compile_expression_owned(source);
        compiled.map(Self).map_err(|error| anyhow!("{}: {}", error.kind(), error.detail().unwrap_or_default()))
    }
}

impl Formula {
    /// The dotted names that it reads, such as `samples.tokens`.
    pub fn variables(&self) -> Vec<String> {
        let mut names: Vec<String> = self.0.undeclared_variables(true).into_iter().collect();
        names.retain(|name| ENVIRONMENT.globals().all(|(function, _)| function != name));
        names.sort();
        names
    }

    /// A problem for each variable that is none of `known`.
    pub fn unknown_variables(&self, known: &[&str]) -> Vec<String> {
        let problem = |variable: String| {
            let name = variable.split('.').next().filter(|name| !known.contains(name))?;
            Some(format!("a formula uses the unknown `{name}`; {}", suggestion(name, known)))
        };
        self.variables().into_iter().filter_map(problem).collect()
    }

    pub fn evaluate(&self, variables: impl Into<Value>) -> Result<f64> {
        let value = self.0.eval(variables)?;
        let number = match value.kind() {
            ValueKind::Bool => Some(f64::from(value.is_true())),
            _ => f64::try_from(value.clone()).ok(),
        };
        number.filter(|number| number.is_finite()).with_context(|| format!("it gave {value:?}, not a finite number"))
    }
}

#[cfg(test)]
mod tests {
    use minijinja::context;

    use super::*;

    #[test]
    fn formulas_compute_with_real_numbers() {
        let cases = [
            ("3 / 2", 1.5),
            ("max(0, x, -1) + min(4, 3, x)", 4.0),
            ("clamp(x, 0, 1) + abs(-x) + sqrt(x * x) + log(exp(0))", 5.0),
            ("x > 1", 1.0),
            ("1 - 0.5 * flag", 0.5),
            ("x if not flag else -2", -2.0),
        ];
        for (source, expected) in cases {
            let formula = Formula::try_from(Json::from(source)).unwrap();
            assert_eq!(formula.evaluate(context! { x => 2, flag => true }).unwrap(), expected, "{source}");
        }
        assert_eq!(Formula::try_from(Json::from(0.25)).unwrap().evaluate(context! {}).unwrap(), 0.25);
    }
}
