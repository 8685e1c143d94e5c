//! Requests as OpenRLHF and slime make them: a sample at a time, with a prompt and a label for its task.

use std::{
    rc::Rc,
    sync::{Arc, LazyLock},
};

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use regex::Regex;
use rubrium_actors::Task;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::service::{MOST_RESPONSES, Moment, Refusal, Service};

/// Both decode a response with the tokens that end and pad it.
static ENDING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:\s*(?:<[|｜][^\s<>]{1,40}[|｜]>|</s>|<(?:eos|pad|end_of_turn)>))+\s*$").expect("valid")
});

#[derive(Deserialize)]
struct OpenRlhf {
    /// Each is a prompt and its response.
    query: Vec<String>,
    prompts: Vec<String>,
    #[serde(default)]
    labels: Option<Vec<Json>>,
}

#[derive(Deserialize)]
struct Slime {
    prompt: Json,
    response: String,
    #[serde(default)]
    label: Json,
}

pub async fn openrlhf(service: &Rc<Service>, request: Json) -> Result<Json, Refusal> {
    let OpenRlhf { query, prompts, labels } = OpenRlhf::deserialize(request).context("the request is malformed")?;
    let labels = labels.unwrap_or(vec![Json::Null; query.len()]);
    if prompts.len() != query.len() || labels.len() != query.len() || query.len() > MOST_RESPONSES {
        return Err(
            anyhow!("`query`, `prompts` and `labels` must be as long as each other, up to {MOST_RESPONSES}").into()
        );
    }
    let reward = async |((query, prompt), label): ((&String, String), Json)| {
        // A tokenizer may put a token before it.
        let (_, response) = query.split_once(&prompt).context("a `query` doesn't hold its prompt")?;
        reward(service, prompt.as_str().into(), response, label).await
    };
    let rewards = join_all(query.iter().zip(prompts).zip(labels).map(reward)).await;
    let rewards = rewards.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(json!({ "rewards": rewards, "scores": rewards, "extra_logs": {} }))
}

pub async fn slime(service: &Rc<Service>, request: Json) -> Result<Json, Refusal> {
    let Slime { prompt, response, label } = Slime::deserialize(request).context("the request is malformed")?;
    Ok(reward(service, prompt, &response, label).await?.into())
}

async fn reward(service: &Rc<Service>, prompt: Json, response: &str, label: Json) -> Result<f64, Refusal> {
    let task = find(service, prompt, label)?;
    let sample = service.samples(&[ENDING.replace(response, "").into()], None)?.remove(0);
    let reply = service.score_one(task, sample, Moment::UNKNOWN).await?;
    reply["rewards"][0].as_f64().ok_or_else(|| Refusal::new(422, "the scenario gave this answer no reward"))
}

fn find(service: &Service, prompt: Json, label: Json) -> Result<Arc<Task>> {
    let (tasks, reward) = (&service.tasks, &service.scorer.reward);
    if label.is_object() {
        return tasks.find(label, reward);
    }
    let question = reward.task(json!({ "prompt": prompt }))?.question();
    // A label is often the right answer, which may happen to be another task's id. The prompt may be in a chat template.
    let is_asked = |task: &Arc<Task>| task.messages.last().is_some_and(|last| question.contains(last.text().trim()));
    match tasks.with_id(&label)?.filter(is_asked) {
        Some(task) => Ok(task),
        None => tasks.with_prompt(&question)?.context(
            "can't tell the task: the label must be the id of the task in --data that has this prompt, or its whole row",
        ),
    }
}
