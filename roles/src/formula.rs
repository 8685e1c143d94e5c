//! Formulas: Jinja expressions over numbers, with a few functions and no loops.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::{
    Environment, ErrorKind, Expression, UndefinedBehavior, Value,
    value::{Rest, ValueKind},
};
use rubrium_actors::suggestion;
use serde::Deserialize;
use serde_json::Value as Json;

const MOST_BYTES: usize = 4096;
/// More than the longest formula spends on arithmetic. It stops one that repeats a text or a list.
const FUEL: u64 = 100_000;

static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
    let mut environment = Environment::empty();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_fuel(Some(FUEL));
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
        ensure!(source.len() <= MOST_BYTES, "the formula is over the limit of {MOST_BYTES} bytes");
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
        let value = self.0.eval(variables).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => anyhow!("it went over the limit of {FUEL} steps of work"),
            _ => error.into(),
        })?;
        let number = match value.kind() {
            ValueKind::Bool => Some(f64::from(value.is_true())),
            // Not shown, since it may be of any length.
            kind @ (ValueKind::String | ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) => {
                bail!("it gave a {kind}, not a finite number")
            }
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

    #[test]
    fn no_formula_burns_time_memory_or_the_stack() {
        let cases = [
            ("'x' * 10**10".into(), "steps of work"),
            ("'x' * 10**7 ~ 'x' * 10**7".into(), "steps of work"),
            ("2 in [1] * 10**8".into(), "steps of work"),
            ("[[1] * 10**8] * 10**8 == [[1] * 10**8] * 10**8".into(), "steps of work"),
            ("'' ~ [[1] * 10**8] * 10**8".into(), "steps of work"),
            ("max(*([1] * 10**8))".into(), "steps of work"),
            ("9 ** 9 ** 9 ** 9".into(), "unable to calculate"),
            ("9.0 ** 999".into(), "not a finite number"),
            (format!("{}1{}", "(".repeat(2000), ")".repeat(2000)), "recursion"),
            (format!("{}1", "-".repeat(4000)), "recursion"),
            (format!("{}1", "1+".repeat(2048)), "limit of 4096 bytes"),
        ];
        for (source, expected) in cases {
            let value = Formula::try_from(Json::from(source.clone())).and_then(|formula| formula.evaluate(context! {}));
            let error = value.expect_err(&source).to_string();
            assert!(error.contains(expected), "{source:.50}: {error:.200}");
        }
    }
}
