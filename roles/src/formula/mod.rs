//! Formulas: Jinja expressions over numbers, with a few functions and no loops.

pub(crate) mod variables;

use std::{mem, sync::LazyLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::{
    Environment, ErrorKind, Expression, UndefinedBehavior, Value,
    machinery::{Token, tokenize},
    value::{Rest, ValueKind},
};
use rubrium_actors::suggestion;
use serde::Deserialize;
use serde_json::Value as Json;

const MOST_BYTES: usize = 1024;
/// More than the longest formula spends on arithmetic. It stops one that makes a long text.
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
pub struct Formula {
    expression: Expression<'static, 'static>,
    /// Each name in it, with the field that follows if one does.
    names: Vec<String>,
}

impl TryFrom<Json> for Formula {
    type Error = anyhow::Error;

    fn try_from(written: Json) -> Result<Self> {
        let source = match written {
            Json::String(source) => source,
            Json::Number(constant) => constant.to_string(),
            _ => bail!("must be a formula in quotes, or a number"),
        };
        ensure!(source.len() <= MOST_BYTES, "the formula is over the limit of {MOST_BYTES} bytes");
        // Jinja would find that there are none only when the formula is first evaluated.
        let mut tokens = tokenize(&source, true, ENVIRONMENT.syntax().clone()).map_while(Result::ok);
        let has_filter = tokens.any(|(token, _)| matches!(token, Token::Pipe | Token::Ident("is")));
        ensure!(!has_filter, "a formula has no filters (`|`) and no tests (`is`); a Python role can do more");
        let compiled = ENVIRONMENT.compile_expression_owned(with_numeric_products(&source));
        let expression =
            compiled.map_err(|error| anyhow!("{}: {}", error.kind(), error.detail().unwrap_or_default()))?;
        Ok(Self { expression, names: names_in(&source) })
    }
}

fn names_in(source: &str) -> Vec<String> {
    let tokens = tokenize(source, true, ENVIRONMENT.syntax().clone()).map_while(Result::ok);
    let tokens: Vec<_> = tokens.map(|(token, _)| token).collect();
    let name = |start: usize| match &tokens[start..] {
        [Token::Ident(name), Token::Dot, Token::Ident(field), ..] => Some(format!("{name}.{field}")),
        [Token::Ident(name), ..] => Some(name.to_string()),
        _ => None,
    };
    (0..tokens.len()).filter_map(name).collect()
}

/// Divides each product by 1, which only a number survives. MiniJinja lets `[0] * 10**8` make a list for no fuel, and has
/// no hook on its operators, so the source is the only place to stop that.
fn with_numeric_products(source: &str) -> String {
    use Token::*;
    let mut ends = Vec::new();
    let (mut in_product, mut outside, mut operand_end) = (false, Vec::new(), None);
    for (token, span) in tokenize(source, true, ENVIRONMENT.syntax().clone()).map_while(Result::ok) {
        let binds_tighter = matches!(token, Pow | Dot | Pipe | ParenOpen | BracketOpen | Str(_) | String(_));
        ends.extend(operand_end.filter(|_| !binds_tighter && mem::take(&mut in_product)));
        match token {
            Mul => in_product = operand_end.is_some(),
            ParenOpen | BracketOpen | BraceOpen => outside.push(mem::take(&mut in_product)),
            ParenClose | BracketClose | BraceClose => in_product = outside.pop().unwrap_or_default(),
            _ => {}
        }
        let is_value = matches!(token, Ident(_) | Str(_) | String(_) | Int(_) | Int128(_) | Float(_));
        let closes = matches!(token, ParenClose | BracketClose | BraceClose);
        operand_end = (is_value || closes).then_some(span.end_offset as usize);
    }
    ends.extend(operand_end.filter(|_| in_product));
    let mut source = source.to_owned();
    ends.iter().rev().for_each(|&end| source.insert_str(end, " / 1 "));
    source
}

impl Formula {
    /// The dotted names that it reads, such as `samples.tokens`.
    pub fn variables(&self) -> Vec<String> {
        let mut names: Vec<String> = self.expression.undeclared_variables(true).into_iter().collect();
        names.retain(|name| ENVIRONMENT.globals().all(|(function, _)| function != name));
        names.sort();
        names
    }

    /// All that it may read of the variable `name`: `name.FIELD` for each field, or `name` for the whole.
    pub fn reads(&self, name: &str) -> impl Iterator<Item = &String> {
        self.names.iter().filter(move |read| read.split('.').next() == Some(name))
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
        self.evaluate_or_none(variables)?.context("it gave None, not a finite number")
    }

    /// Only a formula that spells out `none` can give it, so that a task's null is never taken for it.
    pub fn may_give_none(&self) -> bool {
        self.names.iter().any(|name| name.eq_ignore_ascii_case("none"))
    }

    pub fn evaluate_or_none(&self, variables: impl Into<Value>) -> Result<Option<f64>> {
        let value = self.expression.eval(variables).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => anyhow!("it went over the limit of {FUEL} steps of work"),
            _ => error.into(),
        })?;
        let number = match value.kind() {
            ValueKind::None if self.may_give_none() => return Ok(None),
            ValueKind::Bool => Some(f64::from(value.is_true())),
            // Not shown, since it may be of any length.
            kind @ (ValueKind::String | ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) => {
                bail!("it gave a {kind}, not a finite number")
            }
            _ => f64::try_from(value.clone()).ok(),
        };
        number
            .filter(|number| number.is_finite())
            .map(Some)
            .with_context(|| format!("it gave {value:?}, not a finite number"))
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
            ("2 * x ** 3 * -abs(x * 2) + [1, 5 * x][1] * 3 // 4 - 3 * x % 4 if 'é' and x * 1 else 0", -59.0),
            ("x > 1", 1.0),
            ("1 - 0.5 * flag", 0.5),
            ("x if not flag else -2", -2.0),
        ];
        for (source, expected) in cases {
            let formula = Formula::try_from(Json::from(source)).unwrap();
            assert_eq!(formula.evaluate(context! { x => 2, flag => true }).unwrap(), expected, "{source}");
        }
        let longest = Formula::try_from(Json::from(format!("x{}", "+1".repeat(MOST_BYTES / 2 - 1)))).unwrap();
        assert_eq!(longest.evaluate(context! { x => 2 }).unwrap(), 513.0);
        let deepest = Formula::try_from(Json::from(format!("{}x", "-".repeat(MOST_BYTES - 1)))).unwrap();
        assert_eq!(deepest.evaluate(context! { x => 2 }).unwrap(), -2.0);
        assert_eq!(Formula::try_from(Json::from(0.25)).unwrap().evaluate(context! {}).unwrap(), 0.25);
    }

    #[test]
    fn no_formula_burns_time_memory_or_the_stack() {
        let cases = [
            ("'x' * 10**10".into(), "steps of work"),
            ("'x' * 10**7 ~ 'x' * 10**7".into(), "steps of work"),
            ("2 in [1] * 10**8".into(), "unsupported types"),
            ("'' ~ 10**8 * [10**8 * (1 and [1])[:1]]".into(), "unsupported types"),
            ("{([1] * - -10**8): 1}".into(), "unsupported types"),
            ("max(*[1] * 10**8)".into(), "unsupported types"),
            ("9 ** 9 ** 9 ** 9".into(), "unable to calculate"),
            ("9.0 ** 999".into(), "not a finite number"),
            (format!("{}1{}", "(".repeat(500), ")".repeat(500)), "recursion"),
            (format!("{}1", "1+".repeat(MOST_BYTES / 2)), "limit of 1024 bytes"),
        ];
        for (source, expected) in cases {
            let value = Formula::try_from(Json::from(source.clone())).and_then(|formula| formula.evaluate(context! {}));
            let error = value.expect_err(&source).to_string();
            assert!(error.contains(expected), "{source:.50}: {error:.200}");
        }
    }
}
