//! What formulas see of the episode and of each kind of input.

use indexmap::IndexMap;
use minijinja::{Error, ErrorKind, Value as Variable, context, value::Serde};
use rubrium_actors::{Episode, Graded, Kind, Origin, Rubric, Sample, Value, suggestion};

use crate::{
    arithmetic::{commonest_weight_share, deviation, discriminating, mean, scored, scores},
    formula::Formula,
};

pub const KINDS: [Kind; 7] =
    [Kind::Tasks, Kind::Scores, Kind::Verdicts, Kind::Rubrics, Kind::Samples, Kind::Rewards, Kind::Json];
pub const CONTEXT: [(&str, Kind); 3] = [("task", Kind::Json), ("step", Kind::Scores), ("progress", Kind::Scores)];

const UNCOUNTED: &str = "nothing counted this answer's tokens; a `stored` node's `tokens` can name a field that has them, or a request give them";

pub fn context(episode: &Episode) -> [(&'static str, Variable); 3] {
    let [task, step, progress] = CONTEXT.map(|(name, _)| name);
    [(task, Serde(&episode.task.fields).into()), (step, episode.step.into()), (progress, episode.progress.into())]
}

/// What an episode's record must keep, for these formulas to be worked out again.
pub fn reads<'a>(formulas: impl IntoIterator<Item = &'a Formula>) -> Vec<String> {
    formulas.into_iter().flat_map(|formula| formula.reads("task").chain(formula.reads("progress"))).cloned().collect()
}

/// Sample `n`'s number in an input of scores or rewards.
pub fn number(value: &Value, n: usize) -> Option<f64> {
    Some(value.numbers()?[n])
}

/// A missing score adds nothing to a formula.
pub fn or_zero(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

/// A list of all of an input's entries.
pub fn entries(value: &Value) -> Variable {
    let count = match value {
        // A formula sees verdicts by rubric, where a prompt sees them by answer.
        Value::Verdicts(all) => all.rubrics.len(),
        Value::Json(_) => return entry(value, 0),
        _ => value.entries(),
    };
    (0..count).map(|n| entry(value, n)).collect::<Vec<_>>().into()
}

/// What a formula sees of an input for sample `n`.
pub fn entry(value: &Value, n: usize) -> Variable {
    match value {
        Value::Scores(scores) => or_zero(scores[n]).into(),
        Value::Rewards(group) => or_zero(group.rewards[n]).into(),
        Value::Samples(samples) => sample_fields(&samples[n], n),
        Value::Rubrics(rubrics) => rubric_fields(&rubrics[n], None),
        Value::Verdicts(all) => rubric_fields(&all.rubrics[n].rubric, Some(&all.rubrics[n])),
        Value::Json(json) => Serde(json).into(),
        Value::Tasks(all) => task_fields(all[n].task.is_some(), all[n].similar),
        Value::Each(each) => {
            result_fields(&scored(each.0[n].as_ref().and_then(|(_, value)| value.numbers()).unwrap_or_default()))
        }
    }
}

fn task_fields(parsed: bool, similar: f64) -> Variable {
    context! { parsed, similar }
}

/// With no scores, all are 0.
fn result_fields(scores: &[f64]) -> Variable {
    let [min, max] = [f64::min, f64::max].map(|pick| scores.iter().copied().reduce(pick).unwrap_or(0.0));
    context! { count => scores.len(), mean => mean(scores), std => deviation(scores), min, max }
}

fn sample_fields(sample: &Sample, index: usize) -> Variable {
    let tokens = match sample.length {
        0 if !sample.text.is_empty() && sample.turns.is_empty() => {
            Error::new(ErrorKind::InvalidOperation, UNCOUNTED).into()
        }
        length => Variable::from(length),
    };
    let (tool_calls, tool_errors) =
        (sample.tool_calls().count(), sample.tool_calls().filter(|call| call.failed).count());
    let turns = Variable::from(Serde(&sample.turns));
    context! { tokens, truncated => sample.truncated, text => sample.text.clone(), index, turns, tool_calls, tool_errors }
}

fn rubric_fields(rubric: &Rubric, graded: Option<&Graded>) -> Variable {
    let fields = [
        ("parsed", Variable::from(rubric.origin != Origin::Malformed)),
        ("proposed", rubric.proposed().count().into()),
        ("kept", rubric.criteria.len().into()),
        ("commonest_weight_share", commonest_weight_share(rubric.proposed()).into()),
    ];
    let of_verdicts = |graded: &Graded| {
        let scores = scores(graded.rows(), graded.met.first().map_or(0, Vec::len));
        [("discriminating", discriminating(graded).count().into()), ("scores", scores.into())]
    };
    Variable::from_pairs(fields.into_iter().chain(graded.into_iter().flat_map(of_verdicts)))
}

/// The fields that an input of this kind has; none if it is a number.
fn field_names(kind: Kind) -> Vec<String> {
    let example = match kind {
        Kind::Samples => sample_fields(&Sample::default(), 0),
        Kind::Rubrics => rubric_fields(&Rubric::default(), None),
        Kind::Verdicts => rubric_fields(&Rubric::default(), Some(&Graded::default())),
        Kind::Tasks => task_fields(false, 0.0),
        Kind::Results => result_fields(&[]),
        Kind::Scores | Kind::Rewards | Kind::Json => return Vec::new(),
    };
    example.try_iter().into_iter().flatten().map(|name| name.to_string()).collect()
}

pub fn unknown_fields(formula: &Formula, known: &IndexMap<&str, Kind>) -> impl Iterator<Item = String> {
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
