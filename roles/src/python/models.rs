//! A function's questions to the scenario's models.

use std::cell::RefCell;

use anyhow::{Result, bail, ensure};
use rubrium_actors::{
    ChatMessage, Draw, Failure, Firing, Form, Levels, Prompt, Purpose, Request, Sample, Sampling, Skip,
};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::values;

const MOST_SAMPLES: usize = 1024;

#[derive(Deserialize)]
struct Question {
    model: Option<String>,
    messages: Vec<ChatMessage>,
    wanted: Wanted,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Wanted {
    Sample { n: usize, sampling: Sampling },
    Decide { levels: Option<Levels> },
}

/// What came of one call's questions.
#[derive(Default)]
pub struct Answered {
    pub skips: Vec<Skip>,
    /// Each with the model that the function named, if it did. A sample's `number` is its place here.
    pub samples: Vec<(Option<String>, Sample)>,
}

/// The reply to the child. A bad question and a skip are raised in the function.
pub async fn answer(firing: &Firing, number: u64, question: Json, all: &RefCell<Answered>) -> Result<Json, Failure> {
    let (kind, value) = match parse(firing, question) {
        Err(error) => ("error", format!("{error:#}").into()),
        Ok(question) => match ask(firing, question, all).await {
            Err(Failure::Skip(skip)) => {
                all.borrow_mut().skips.push(skip.clone());
                ("skip", skip.detail.into())
            }
            answered => answered?,
        },
    };
    Ok(json!({ "number": number, "kind": kind, "value": value }))
}

fn parse(firing: &Firing, question: Json) -> Result<Question> {
    let question = Question::deserialize(question)?;
    firing.check_model(question.model.as_deref())?;
    ensure!(!question.messages.is_empty(), "the conversation is empty");
    if let Wanted::Sample { n, sampling } = &question.wanted {
        ensure!((1..=MOST_SAMPLES).contains(n), "`n` must be from 1 to {MOST_SAMPLES}");
        if let Some(problem) = sampling.problems().pop() {
            bail!(problem);
        }
    }
    Ok(question)
}

async fn ask(firing: &Firing, question: Question, all: &RefCell<Answered>) -> Result<(&'static str, Json), Failure> {
    let Question { model, mut messages, wanted } = question;
    let request = |messages| Request {
        model: model.as_deref().map(Into::into),
        ..firing.request(Purpose::Chat { messages }, &Prompt::default())
    };
    match wanted {
        Wanted::Sample { n, sampling } => {
            let samples = firing.sample(request(messages), Draw { n, sampling, grammar: None }).await?;
            let (mut sent, kept) = (values::samples(&samples), &mut all.borrow_mut().samples);
            for (n, sample) in samples.iter().enumerate() {
                sent[n]["number"] = kept.len().into();
                kept.push((model.clone(), sample.clone()));
            }
            Ok(("samples", sent))
        }
        Wanted::Decide { levels } => {
            let form = Form { levels: levels.unwrap_or_default(), ..Form::default() };
            messages.last_mut().expect("not empty").content += &format!("\n\n{}", form.instruction());
            let verdict = firing.decide(vec![request(messages)], &form).await?.remove(0)?;
            Ok(("json", json!([verdict.values[0], verdict.p.first()])))
        }
    }
}
