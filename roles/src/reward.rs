use anyhow::{Context, Result};
use async_trait::async_trait;
use indexmap::IndexMap;
use minijinja::{
    Value as Variable, context,
    value::{Serde, ValueKind},
};
use rubrium_actors::{
    Failure, Firing, Index, Input, Kind, Origin, Outputs, Ports, RewardGroup, Role, Rubric, Sample, Value, suggestion,
};
use serde::Deserialize;

use crate::{
    arithmetic::{commonest_weight_share, discriminating},
    formula::Formula,
};

/// Each input is a variable of the formula, under its port's name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reward {
    formula: Formula,
    /// Named parts, which are logged. The formula may use them all, and each may use those before it.
    #[serde(default)]
    terms: IndexMap<String, Formula>,
}

const CONTEXT: [(&str, Kind); 3] = [("task", Kind::Json), ("step", Kind::Scores), ("progress", Kind::Scores)];

#[async_trait(?Send)]
impl Role for Reward {
    fn ports(&self) -> Ports {
        let kinds = [Kind::Scores, Kind::Verdicts, Kind::Rubrics, Kind::Samples, Kind::Rewards, Kind::Json];
        Ports::default()
            .input("samples", Input::from(Kind::Samples).aligned())
            .other_inputs(Input::any_of(&kinds).optional().aligned())
            .output("rewards", Kind::Rewards, Index::Like("samples"))
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let mut known: IndexMap<&str, Kind> = CONTEXT.into_iter().collect();
        known.extend(inputs.iter().map(|(name, &kind)| (name.as_str(), kind)));
        let mut problems = Vec::new();
        for (name, term) in &self.terms {
            problems.extend(unknown_variables(term, &known).map(|problem| format!("the term `{name}` {problem}")));
            if known.insert(name, Kind::Scores).is_some() {
                problems.push(format!("the term `{name}` has the name of another variable"));
            }
        }
        problems.extend(unknown_variables(&self.formula, &known).map(|problem| format!("the formula {problem}")));
        problems
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let samples = firing.samples("samples").context("no samples")?.clone();
        let episode = &firing.episode;
        let context = [Serde(&episode.task.fields).into(), episode.step.into(), episode.progress.into()];
        let mut group = RewardGroup { samples, rewards: Vec::new(), terms: IndexMap::new() };
        for n in 0..group.samples.len() {
            let mut variables: IndexMap<&str, Variable> =
                CONTEXT.iter().map(|(name, _)| *name).zip(context.clone()).collect();
            let mut log = |name: &str, value| group.terms.entry(name.into()).or_default().push(value);
            for (name, value) in &firing.inputs {
                let entry = entry(value, n);
                if entry.kind() == ValueKind::Number {
                    log(name, f64::try_from(entry.clone())?);
                }
                variables.insert(name, entry);
            }
            let evaluate = |formula: &Formula, variables: &IndexMap<&str, Variable>| {
                formula.evaluate(Variable::from_pairs(variables.iter().map(|(name, value)| (*name, value.clone()))))
            };
            for (name, term) in &self.terms {
                let value = evaluate(term, &variables).with_context(|| format!("the term `{name}` failed"))?;
                log(name, value);
                variables.insert(name, value.into());
            }
            group.rewards.push(evaluate(&self.formula, &variables).context("the formula failed")?);
        }
        let mut metrics = firing.metrics();
        metrics.mean("mean", group.rewards.iter().copied());
        group.terms.iter().for_each(|(name, values)| metrics.mean(name, values.iter().copied()));
        Ok(vec![Value::Rewards(group.into())])
    }
}

/// What a formula sees of an input for sample `n`.
fn entry(value: &Value, n: usize) -> Variable {
    match value {
        Value::Scores(scores) => scores[n].into(),
        Value::Rewards(group) => group.rewards[n].into(),
        Value::Samples(samples) => sample_fields(&samples[n], n),
        Value::Rubrics(rubrics) => rubric_fields(&rubrics[n], None),
        Value::Verdicts(all) => rubric_fields(&all.rubrics[n].rubric, Some(discriminating(&all.rubrics[n]).count())),
        Value::Json(json) => Serde(json).into(),
    }
}

fn sample_fields(sample: &Sample, index: usize) -> Variable {
    context! { tokens => sample.length, truncated => sample.truncated, text => sample.text.clone(), index }
}

fn rubric_fields(rubric: &Rubric, discriminating: Option<usize>) -> Variable {
    let fields = [
        ("parsed", Variable::from(rubric.origin != Origin::Malformed)),
        ("proposed", rubric.proposed().count().into()),
        ("kept", rubric.criteria.len().into()),
        ("commonest_weight_share", commonest_weight_share(rubric.proposed()).into()),
    ];
    Variable::from_pairs(fields.into_iter().chain(discriminating.map(|count| ("discriminating", count.into()))))
}

/// The fields that an input of this kind has; none if it is a number.
fn field_names(kind: Kind) -> Vec<String> {
    let example = match kind {
        Kind::Samples => sample_fields(&Sample::default(), 0),
        Kind::Rubrics => rubric_fields(&Rubric::default(), None),
        Kind::Verdicts => rubric_fields(&Rubric::default(), Some(0)),
        Kind::Scores | Kind::Rewards | Kind::Json => return Vec::new(),
    };
    example.try_iter().into_iter().flatten().map(|name| name.to_string()).collect()
}

fn unknown_variables(formula: &Formula, known: &IndexMap<&str, Kind>) -> impl Iterator<Item = String> {
    formula.variables().into_iter().filter_map(|variable| {
        let (name, field) = variable.split_once('.').unwrap_or((&variable, ""));
        let Some(&kind) = known.get(name) else {
            return Some(format!(
                "uses `{name}`, which is no input or earlier term; {}",
                suggestion(name, known.keys())
            ));
        };
        match field_names(kind) {
            _ if kind == Kind::Json => None,
            fields if fields.is_empty() => {
                (!field.is_empty()).then(|| format!("uses `{variable}`, but `{name}` is a number"))
            }
            fields if fields.iter().any(|known| known == field) => None,
            fields => Some(format!("uses `{variable}`, which is not a field of {kind}; {}", suggestion(field, fields))),
        }
    })
}
