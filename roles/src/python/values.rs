//! Values on their way to Python and back.

use anyhow::{Context, Result, ensure};
use rubrium_actors::{Firing, Sample, Value};
use serde_json::{Value as Json, json};

pub fn episode(firing: &Firing) -> Json {
    let (episode, task) = (&firing.episode, &firing.episode.task);
    json!({
        "step": episode.step, "progress": episode.progress, "held_out": episode.held_out, "seed": firing.seed(),
        "task": {
            "id": task.id, "fields": task.fields, "messages": task.messages, "question": task.question(),
            "rubric": task.rubric, "completion": task.completion, "ground_truth": task.ground_truth,
        },
    })
}

pub fn samples(samples: &[Sample]) -> Json {
    let with_ids = |sample: &Sample| {
        let mut json = json!(sample);
        json["ids"] = json!(sample.ids.as_ref().map(|ids| &ids.output));
        json
    };
    samples.iter().map(with_ids).collect()
}

/// A kind that `decode` in `_calls.py` knows, and the value.
pub fn input(value: &Value) -> Json {
    match value {
        Value::Samples(all) => json!(["samples", samples(all)]),
        Value::Rubrics(rubrics) => json!(["rubrics", rubrics]),
        Value::Verdicts(verdicts) => json!(["rubrics", verdicts.rubrics]),
        Value::Rewards(group) => json!(["json", group.rewards]),
        Value::Scores(_) | Value::Json(_) | Value::Tasks(_) | Value::Each(_) => json!(["json", value]),
    }
}

/// The start of a value, for an error.
fn shown(value: &Json) -> String {
    if value.is_null() { "None".into() } else { format!("{:.80}", value.to_string()) }
}

pub fn list<'a>(value: &'a Json, length: usize, each: &str) -> Result<&'a [Json]> {
    let items =
        value.as_array().with_context(|| format!("{} is not a list, with an entry for each {each}", shown(value)))?;
    ensure!(items.len() == length, "a list has {} entries, not one for each {each} ({length})", items.len());
    Ok(items)
}

pub fn number(value: &Json) -> Result<f64> {
    value.as_f64().or(value.as_bool().map(f64::from)).with_context(|| format!("{} is not a number", shown(value)))
}

pub fn verdict(value: &Json) -> Result<f64> {
    let met = number(value)?;
    ensure!((0.0..=1.0).contains(&met), "a verdict is True, False or from 0 to 1, not {met}");
    Ok(met)
}
