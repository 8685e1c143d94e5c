//! A function's questions to the scenario's models.

use std::cell::RefCell;

use anyhow::{Result, bail, ensure};
use rubrium_actors::{ChatMessage, Draw, Failure, Firing, Form, Levels, Prompt, Purpose, Request, Sampling, Skip};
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

/// The reply to the child. A bad question and a skip are raised in the function, and a skip also joins `skips`.
pub async fn answer(firing: &Firing, number: u64, question: Json, skips: &RefCell<Vec<Skip>>) -> Result<Json, Failure> {
    let (kind, value) = match parse(firing, question) {
        Err(error) => ("error", format!("{error:#}").into()),
        Ok(question) => match ask(firing, question).await {
            Err(Failure::Skip(skip)) => {
                skips.borrow_mut().push(skip.clone());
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

async fn ask(firing: &Firing, question: Question) -> Result<(&'static str, Json), Failure> {
    let Question { model, mut messages, wanted } = question;
    let request = |messages| Request {
        model: model.map(Into::into),
        ..firing.request(Purpose::Chat { messages }, &Prompt::default())
    };
    match wanted {
        Wanted::Sample { n, sampling } => {
            let samples = firing.sample(request(messages), Draw { n, sampling, grammar: None }).await?;
            Ok(("samples", values::samples(&samples)))
        }
        Wanted::Decide { levels } => {
            let form = Form { levels: levels.unwrap_or_default(), ..Form::default() };
            messages.last_mut().expect("not empty").content += &format!("\n\n{}", form.instruction());
            let verdict = firing.decide(vec![request(messages)], &form).await?.remove(0)?;
            Ok(("json", json!([verdict.values[0], verdict.p.first()])))
        }
    }
}
