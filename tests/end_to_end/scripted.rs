//! A model that says what each task's own fields tell it to, and notes what it was asked.

use std::{cell::RefCell, path::Path, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use rubrium::{
    ChatMessage, Conversation, Criterion, Draw, Failure, Form, Load, Metrics, Policy, PolicySpec, Purpose, Request,
    Sample, Sampling, Skip, Tokenizer, Tokens, Update, Usage, Verdict,
};
use serde::Deserialize;
use serde_json::Value as Json;

#[derive(Default)]
pub struct Notes {
    pub loaded: usize,
    /// Each request's node and prompt.
    pub prompts: Vec<(String, Vec<ChatMessage>)>,
    /// Those that the latest turn of a conversation was offered.
    pub tools: Vec<Json>,
    pub updates: Vec<Update>,
    pub in_flight: usize,
    pub most_in_flight: usize,
    /// Makes every request of this step fatal.
    pub crash_at_step: Option<u64>,
}

thread_local! {
    /// A run's actors live on the thread that started it, so each test has its own.
    pub static NOTES: RefCell<Notes> = RefCell::default();
}

/// - Answer n is the task's `answers[n]`, or else `answer n`. It is as long as the task's `tokens[n]`, if it has that.
/// - In conversation n, a speaker's turns are the task's `says[SPEAKER][n]`, where SPEAKER is `assistant` or another's
///   model. Each is a text, a call, a list of calls or `{malformed}`.
/// - Proposals come from the task's `proposals`, which has a list for each step.
/// - A criterion's last word holds its verdicts, a level from 0 for each answer; `?` is unreadable. An overall
///   rating is the first criterion's. With no digits it is level 1, and for a text with no `answer n` in it, 0.
/// - The verifier rejects a criterion that says `bogus`, and can't read one that says `gibberish`.
/// - A call about a criterion that says `endless`, `flagged` or `outage` fails as a server's would.
/// - A task with `"fail": "skip"` or `"fail": "panic"` does that.
#[derive(Clone, Deserialize)]
pub struct Scripted {}

#[async_trait(?Send)]
impl PolicySpec for Scripted {
    fn trains_across_ranks(&self) -> bool {
        true
    }

    async fn load(&self, _: Load<'_>) -> Result<Rc<dyn Policy>> {
        NOTES.with_borrow_mut(|notes| notes.loaded += 1);
        Ok(Rc::new(self.clone()))
    }
}

async fn receive(request: &Request) -> Result<()> {
    let messages = request.messages()?;
    NOTES.with_borrow_mut(|notes| {
        notes.prompts.push((request.node.to_string(), messages));
        notes.in_flight += 1;
        notes.most_in_flight = notes.most_in_flight.max(notes.in_flight);
    });
    // Episodes finish out of order.
    tokio::time::sleep(Duration::from_millis(request.seed() % 4)).await;
    NOTES.with_borrow_mut(|notes| {
        notes.in_flight -= 1;
        ensure!(notes.crash_at_step != Some(request.episode.step), "the scripted crash");
        Ok(())
    })
}

fn refuse(criterion: &Criterion) -> Result<(), Failure> {
    let causes = [("endless", Skip::PROMPT_TOO_LONG), ("flagged", "request_refused"), ("outage", "server_failed")];
    let found = causes.into_iter().find(|(word, _)| criterion.text.starts_with(word));
    found.map_or(Ok(()), |(word, cause)| Err(Failure::skip(cause, word)))
}

fn turn(request: &Request, Conversation { messages, tools, .. }: &Conversation) -> Sample {
    NOTES.with_borrow_mut(|notes| notes.tools = tools.to_vec());
    let all = request.episode.task.fields["says"][request.model.as_deref().unwrap_or("assistant")].as_array().unwrap();
    let own = messages.iter().filter(|message| message.role == "assistant").count();
    let said = &all[request.call as usize / 4000 % all.len()][own];
    let calls = said.as_array().cloned().unwrap_or_else(|| said.get("name").iter().map(|_| said.clone()).collect());
    let output = Vec::from_iter(said.as_str().unwrap_or("?").chars().map(u32::from));
    Sample {
        text: said.as_str().unwrap_or_default().into(),
        length: output.len(),
        ids: Some(Arc::new(Tokens::given([0].into(), output))),
        calls,
        malformed_call: said["malformed"].as_str().map(Into::into),
        ..Sample::default()
    }
}

#[async_trait(?Send)]
impl Policy for Scripted {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure> {
        receive(request).await?;
        let task = &request.episode.task.fields;
        match task["fail"].as_str() {
            Some("skip") => return Err(Failure::skip(Skip::PROMPT_TOO_LONG, "the scripted skip")),
            Some(_) => panic!("the scripted panic"),
            None => {}
        }
        if let Some(conversation) = &request.conversation {
            return Ok(vec![turn(request, conversation)]);
        }
        let sample = |n: usize| {
            let (text, length) = match request.purpose {
                _ if request.form.is_some() => (task["replies"][n].as_str().unwrap().into(), 3),
                Purpose::Pose => (task["questions"][n].as_str().unwrap().into(), 3),
                // A nested episode has its parent's fields, and a paired sample is a call of its own.
                Purpose::Answer
                    if let Some(own) = task.get(request.episode.task.question()).or(task.get(&*request.node)) =>
                {
                    (own[n + request.call as usize].as_str().unwrap().into(), 3)
                }
                Purpose::Answer => (
                    task["answers"][n].as_str().map_or(format!("answer {n}"), str::to_owned),
                    task["tokens"][n].as_u64().unwrap_or(3) as usize,
                ),
                // The evaluation before training is step 0, which has no list.
                _ if request.episode.step == 0 => ("none".into(), 3),
                _ => (task["proposals"][request.episode.step as usize - 1][n].as_str().unwrap_or("none").into(), 3),
            };
            let (output, log_probs) = (vec![n as u32; length], vec![-1.0; length]);
            let ids = Tokens { prompt: [request.episode.slot as u32].into(), output, log_probs, ..Tokens::default() };
            Sample {
                text,
                length,
                truncated: length >= draw.sampling.output_limit(),
                ids: Some(Arc::new(ids)),
                ..Sample::default()
            }
        };
        let samples: Vec<Sample> = (0..draw.n).map(sample).collect();
        request.spend(Usage::tokens(1, samples.iter().map(|sample| sample.length).sum()));
        Ok(samples)
    }

    async fn decide(&self, request: &Request, form: &Form, _: &Sampling) -> Result<Verdict, Failure> {
        receive(request).await?;
        request.spend(Usage::tokens(1, 0));
        if let Purpose::Judge { criterion, .. } = &request.purpose {
            refuse(criterion)?;
        } else if let Purpose::Verify { criterion, .. } = &request.purpose {
            refuse(criterion)?;
        }
        let digit = |criterion: &Criterion, answer: &str| {
            if let Some((_, level)) = answer.split_once("rated ") {
                return level.as_bytes()[0];
            }
            let digits = criterion.text.rsplit(' ').next().unwrap().as_bytes();
            answer.split_once("answer ").map_or(b'0', |(_, rest)| match digits[0] {
                b'0'..=b'9' | b'?' => digits[usize::from(rest.as_bytes()[0] - b'0')],
                _ => b'1',
            })
        };
        let digits = match &request.purpose {
            Purpose::Verify { criterion, .. } if criterion.text.contains("gibberish") => vec![b'?'],
            Purpose::Verify { criterion, .. } if criterion.text.contains("bogus") => vec![b'0'],
            Purpose::Judge { answer, criterion } => vec![digit(criterion, answer)],
            Purpose::JudgeAll { answer, criteria } => {
                criteria.iter().take(form.items.unwrap_or(1)).map(|criterion| digit(criterion, answer)).collect()
            }
            Purpose::JudgeGroup { answers, criteria } => {
                let each: Vec<u8> = answers.iter().map(|answer| digit(&criteria[0], answer)).collect();
                let best = (0..each.len()).max_by_key(|&n| each[n]).unwrap() as u8;
                if form.items.is_some() { each } else { vec![b'0' + best] }
            }
            _ => vec![b'1'],
        };
        if digits.contains(&b'?') {
            return Err(Failure::skip(Skip::UNREADABLE_VERDICT, "the verdict was unreadable"));
        }
        let values: Vec<f64> = digits.into_iter().map(|digit| form.levels.value(usize::from(digit - b'0'))).collect();
        Ok(Verdict {
            p: values.iter().filter(|_| form.reasoning).map(|value| 0.25 + value / 2.0).collect(),
            values,
            reason: if form.reasoning { "As scripted.".into() } else { String::new() },
        })
    }

    async fn log_probs(&self, _: &Request, samples: &[Arc<Tokens>]) -> Result<Vec<Vec<f32>>, Failure> {
        Ok(samples.iter().map(|ids| vec![-2.0; ids.output.len()]).collect())
    }

    async fn learn(&self, update: Update) -> Result<Metrics> {
        NOTES.with_borrow_mut(|notes| notes.updates.push(update));
        Ok(Metrics::default())
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        Ok(std::fs::create_dir_all(folder)?)
    }

    fn tokenizer(&self) -> Option<&dyn Tokenizer> {
        Some(self)
    }
}

/// A token for each character.
impl Tokenizer for Scripted {
    fn prompt(&self, messages: &[ChatMessage], _: Option<bool>) -> Result<Vec<u32>> {
        Ok(messages.iter().flat_map(|message| message.content.chars()).map(u32::from).collect())
    }

    fn token_ends(&self, text: &str) -> Result<Vec<usize>> {
        Ok(text.char_indices().map(|(start, c)| start + c.len_utf8()).collect())
    }

    fn context_length(&self) -> usize {
        1 << 20
    }
}
