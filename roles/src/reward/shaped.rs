use anyhow::{Context, Result};
use async_trait::async_trait;
use indexmap::IndexMap;
use minijinja::{Value as Variable, value::ValueKind};
use rubrium_actors::{Failure, Firing, Index, Input, Kind, Outputs, Ports, RewardGroup, Role, Value};
use serde::Deserialize;

use crate::{
    arithmetic::{advantages, by_group, scored},
    formula::{
        Formula,
        variables::{CONTEXT, KINDS, context, entry, number, or_zero, reads, unknown_fields},
    },
};

/// Each input is a variable of the formula, under its port's name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reward {
    formula: Formula,
    /// Named parts, which are logged. The formula may use them all, and each may use those before it.
    #[serde(default)]
    terms: IndexMap<String, Formula>,
    /// Inputs that the formulas see as z-scores within the group, so that none outweighs another by its scale.
    #[serde(default)]
    normalise: Vec<String>,
}

#[async_trait(?Send)]
impl Role for Reward {
    fn ports(&self) -> Ports {
        let variables = self.formulas().flat_map(Formula::variables);
        let reads_tokens = variables.filter_map(|name| Some(name.strip_suffix(".tokens")?.to_owned())).collect();
        Ports { reads_tokens, reads: reads(self.formulas()), filters: self.formula.may_give_none(), ..Ports::default() }
            .input("samples", Input::from(Kind::Samples).aligned())
            .other_inputs(Input::any_of(&KINDS).optional().aligned().gathering())
            .output("rewards", Kind::Rewards, Index::Like("samples"))
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let mut known: IndexMap<&str, Kind> = CONTEXT.into_iter().collect();
        known.extend(inputs.iter().map(|(name, &kind)| (name.as_str(), kind)));
        let is_number = |name: &&String| matches!(inputs.get(*name), Some(Kind::Scores | Kind::Rewards));
        let others = self.normalise.iter().filter(|name| !is_number(name));
        let mut problems = Vec::from_iter(
            others.map(|name| format!("`normalise` names `{name}`, which is no input of scores or rewards")),
        );
        for (name, term) in &self.terms {
            problems.extend(unknown_fields(term, &known).map(|problem| format!("the term `{name}` {problem}")));
            if known.insert(name, Kind::Scores).is_some() {
                problems.push(format!("the term `{name}` has the name of another variable"));
            }
        }
        problems.extend(unknown_fields(&self.formula, &known).map(|problem| format!("the formula {problem}")));
        problems
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let samples = firing.samples("samples").context("no samples")?.clone();
        let context = context(&firing.episode);
        let mut inputs = firing.inputs.clone();
        for name in &self.normalise {
            let given = firing.numbers(name).context("no scores")?;
            let normalised = by_group(&samples, given, |group| advantages(group, 1e-6));
            inputs[name] = Value::Scores(normalised.into());
        }
        let mut group = RewardGroup { samples, rewards: Vec::new(), terms: IndexMap::new() };
        for n in 0..group.samples.len() {
            let mut variables: IndexMap<&str, Variable> = context.clone().into();
            let mut log = |name: &str, value| group.terms.entry(name.into()).or_default().push(value);
            for (name, value) in &inputs {
                let entry = entry(value, n);
                if entry.kind() == ValueKind::Number {
                    log(name, number(value, n).unwrap_or(f64::try_from(entry.clone())?));
                }
                variables.insert(name, entry);
            }
            let is_unscored = self.is_unscored(firing, n);
            let evaluate = |formula: &Formula, variables: &IndexMap<&str, Variable>| {
                if is_unscored {
                    return Ok(f64::NAN);
                }
                let variables = Variable::from_pairs(variables.iter().map(|(name, value)| (*name, value.clone())));
                anyhow::Ok(formula.evaluate_or_none(variables)?.unwrap_or(f64::NAN))
            };
            for (name, term) in &self.terms {
                let value = evaluate(term, &variables).with_context(|| format!("the term `{name}` failed"))?;
                log(name, value);
                variables.insert(name, or_zero(value).into());
            }
            group.rewards.push(evaluate(&self.formula, &variables).context("the formula failed")?);
        }
        let mut metrics = firing.metrics();
        metrics.mean("mean", scored(&group.rewards));
        group.terms.iter().for_each(|(name, values)| metrics.mean(name, scored(values)));
        Ok(vec![Value::Rewards(group.into())])
    }
}

impl Reward {
    fn formulas(&self) -> impl Iterator<Item = &Formula> {
        self.terms.values().chain([&self.formula])
    }

    /// As in TRL, a sample has no reward if every score of it is missing. Any number would rank it among the others.
    fn is_unscored(&self, firing: &Firing, n: usize) -> bool {
        let is_read = |name: &str| self.formulas().any(|formula| formula.reads(name).next().is_some());
        let read = firing.inputs.iter().filter(|(name, _)| is_read(name));
        let mut scores = read.filter_map(|(_, value)| number(value, n)).peekable();
        scores.peek().is_some() && scores.all(f64::is_nan)
    }
}
