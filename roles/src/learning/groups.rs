//! The groups of samples that reach a learner, and what a reference model makes of them.

use anyhow::anyhow;
use rubrium_actors::{Failure, Firing, Group, Prompt, Purpose, Request, Sample, Tokenizer, Value};

use crate::arithmetic::groups;

/// Samples whose rewards are compared with each other.
pub type Rewarded<'a> = (&'a [Sample], &'a [f64]);

/// A nested node has a group for each task, and a judge one for each question.
pub fn rewarded(value: &Value) -> Vec<Rewarded<'_>> {
    match value {
        Value::Rewards(all) => groups(&all.samples, &all.rewards).collect(),
        Value::Each(each) => each.values().flat_map(rewarded).collect(),
        _ => Vec::new(),
    }
}

pub async fn reference_log_probs(
    firing: &Firing,
    [trained, reference]: [&String; 2],
    groups: &[Group],
) -> Result<Vec<Vec<f32>>, Failure> {
    let [own, other] = [trained, reference].map(|model| firing.tokenizer_of(model).and_then(Tokenizer::vocabulary));
    if own.zip(other).is_some_and(|(own, other)| own != other) {
        return Err(anyhow!("`{reference}` has another vocabulary than `{trained}`, so there is no KL").into());
    }
    let samples: Vec<_> = groups.iter().flatten().map(|(ids, _)| ids.clone()).collect();
    if samples.is_empty() {
        return Ok(Vec::new());
    }
    let request =
        Request { model: Some(reference.as_str().into()), ..firing.request(Purpose::Ask, &Prompt::default()) };
    firing.log_probs(request, samples).await
}
