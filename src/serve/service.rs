//! Answers requests for rewards, however they came.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use anyhow::{Context, Error, Result, anyhow, ensure};
use indexmap::IndexMap;
use rubrium_actors::{
    Failure, Given, Sample, Skip, Stores, Task,
    driver::{Scored, Scorer},
    split_thinking,
};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::{sync::OnceCell, task::spawn_local};
use xxhash_rust::xxh3::xxh3_128;

use super::{
    journal::{Entry, Journal},
    tasks::TaskIndex,
};
use crate::{grade, terminal::inert_lines};

pub const MOST_RESPONSES: usize = 1024;
/// At least this many replies, and this many unfinished groups, are remembered.
const REMEMBERED: usize = 4096;

/// A reply that is no reward.
pub struct Refusal {
    pub status: u16,
    pub body: Json,
}

impl Refusal {
    pub fn new(status: u16, error: impl std::fmt::Display) -> Self {
        Self { status, body: json!({ "error": format!("{error:#}") }) }
    }
}

/// Any other error is the request's own fault.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::new(400, error)
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Fatal(error) => Self::new(500, error),
            Failure::Skip(ref skip @ Skip { cause, ref detail }) => Self {
                status: if skip.may_be_the_prompts_doing() { 422 } else { 503 },
                body: json!({ "error": detail, "cause": cause }),
            },
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    task: Json,
    /// A whole group. Each is a text, or messages that end in one.
    responses: Option<Vec<Json>>,
    /// One of a group whose others come in requests of their own.
    response: Option<Json>,
    tokens: Option<Vec<usize>>,
    step: Option<u64>,
    progress: Option<f64>,
    evolve: Option<bool>,
}

/// Where the trainer is, which a formula may read.
#[derive(Clone, Copy)]
pub struct Moment {
    step: u64,
    progress: f64,
}

impl Moment {
    pub const UNKNOWN: Self = Self { step: 1, progress: 0.0 };
}

pub struct Service {
    pub scorer: Scorer,
    pub tasks: TaskIndex,
    journal: RefCell<Option<Journal>>,
    /// To the groups that changed a pool, or are about to.
    replies: RefCell<IndexMap<String, Rc<OnceCell<Json>>>>,
    /// By task, the samples that have come one at a time.
    gathered: RefCell<IndexMap<String, Vec<Sample>>>,
}

impl Service {
    pub fn new(scorer: Scorer, tasks: TaskIndex, journal: Option<(Journal, Vec<Entry>)>) -> Self {
        let ((journal, entries), mut known) = (journal.unzip(), IndexMap::new());
        for Entry { pools, replies } in entries.into_iter().flatten() {
            pools.into_iter().for_each(|(store, own)| scorer.pools.borrow_mut().entry(store).or_default().extend(own));
            known.extend(replies.into_iter().map(|(request, reply)| (request, Rc::new(reply.into()))));
        }
        Self { scorer, tasks, journal: journal.into(), replies: known.into(), gathered: RefCell::default() }
    }

    pub async fn score(self: &Rc<Self>, request: Json) -> Result<Json, Refusal> {
        let Request { task, responses, response, tokens, step, progress, evolve } =
            Request::deserialize(request).context("the request is malformed")?;
        let moment = Moment { step: step.unwrap_or(1), progress: progress.unwrap_or(0.0) };
        let (task, is_group) = (self.tasks.find(task, &self.scorer.reward)?, responses.is_some());
        let responses =
            responses.xor(response.map(|one| vec![one])).context("give either `responses` or `response`")?;
        let mut samples = self.samples(&responses, tokens)?;
        match (evolve, is_group) {
            (Some(false), _) if self.scorer.reward.evolves() => Ok(self.run(task, samples, false, moment).await?.0),
            (_, true) => self.score_group(task, samples, moment).await,
            (_, false) => self.score_one(task, samples.remove(0), moment).await,
        }
    }

    pub fn samples(&self, responses: &[Json], tokens: Option<Vec<usize>>) -> Result<Vec<Sample>> {
        ensure!((1..=MOST_RESPONSES).contains(&responses.len()), "a request has from 1 to {MOST_RESPONSES} responses");
        let mut nodes = self.scorer.reward.scenario.nodes.iter();
        if let Some((node, _)) = nodes.find(|(_, node)| tokens.is_none() && !node.ports.reads_tokens.is_empty()) {
            return Err(anyhow!("`{node}` reads each answer's tokens. Give their `tokens`, or take that term out"));
        }
        let tokens = tokens.unwrap_or(vec![0; responses.len()]);
        ensure!(tokens.len() == responses.len(), "`tokens` must have a count for each response");
        let sample = |(response, length): (&Json, usize)| {
            let last = response.as_array().and_then(|messages| messages.last()).filter(|last| last["role"].is_string());
            let written = match last.map_or(response, |last| &last["content"]) {
                Json::Null if last.is_some() => "",
                text => text.as_str().context("a response must be a text, or a list of messages")?,
            };
            let (thinking, text) = split_thinking(written, false);
            Ok(Sample { text: text.into(), thinking: thinking.into(), length, is_answer: true, ..Sample::default() })
        };
        responses.iter().zip(tokens).map(sample).collect()
    }

    /// A group that has changed the pools gets its first reply again, and changes nothing more.
    async fn score_group(&self, task: Arc<Task>, samples: Vec<Sample>, moment: Moment) -> Result<Json, Refusal> {
        if !self.scorer.reward.evolves() {
            return Ok(self.run(task, samples, true, moment).await?.0);
        }
        let asked = json!([task.id, task.fields, samples, moment.step]).to_string();
        let request = format!("{:032x}", xxh3_128(asked.as_bytes()));
        let reply = forget_oldest(&mut self.replies.borrow_mut()).entry(request.clone()).or_default().clone();
        let first = async || {
            let (mut reply, pools) = self.run(task, samples, true, moment).await?;
            reply["pools"] = json!(pools);
            self.record(Entry { pools, replies: vec![(request, reply.clone())] }).map_err(Failure::Fatal)?;
            Ok::<_, Refusal>(reply)
        };
        reply.get_or_try_init(first).await.cloned()
    }

    /// On the pool as it stands, which evolves once as many different answers have come as the scenario would draw.
    pub async fn score_one(self: &Rc<Self>, task: Arc<Task>, sample: Sample, moment: Moment) -> Result<Json, Refusal> {
        let reward = &self.scorer.reward;
        let (reply, _) = self.run(task.clone(), vec![sample.clone()], !reward.evolves(), moment).await?;
        if !reward.evolves() {
            return Ok(reply);
        }
        let mut gathered = self.gathered.borrow_mut();
        let group = forget_oldest(&mut gathered).entry(task.id.clone()).or_default();
        if !group.iter().any(|other| (&other.text, &other.thinking) == (&sample.text, &sample.thinking)) {
            group.push(sample);
        }
        if group.len() >= reward.group_size {
            let (service, mut group) = (self.clone(), gathered.swap_remove(&task.id).unwrap_or_default());
            // So that the same group is known again, in whatever order it comes.
            group.sort_by(|a, b| a.text.cmp(&b.text));
            spawn_local(async move {
                if let Err(Refusal { body, .. }) = service.score_group(task, group, moment).await {
                    eprintln!("a pool didn't evolve: {}", inert_lines(&body["error"].to_string()));
                }
            });
        }
        Ok(reply)
    }

    /// Returns the line that `grade` would print, with each response's reward, and the pools that changed.
    async fn run(
        &self,
        task: Arc<Task>,
        samples: Vec<Sample>,
        is_whole_group: bool,
        Moment { step, progress }: Moment,
    ) -> Result<(Json, Stores), Failure> {
        let given = Given { samples: samples.into(), is_whole_group };
        let Scored { record, changed } = self.scorer.score(task, given, step, progress).await?;
        let rewards = json!(record.score);
        let mut reply = grade::line(&self.scorer.reward.scenario, record);
        reply["rewards"] = rewards;
        Ok((reply, changed))
    }

    /// Goes back to these pools, as a trainer does that resumes from its own checkpoint.
    pub fn restore(&self, pools: Stores) {
        self.scorer.pools.replace(pools);
        self.replies.take();
        self.gathered.take();
    }

    fn record(&self, change: Entry) -> Result<()> {
        let everything = || {
            let replies = self.replies.borrow();
            let known = replies.iter().filter_map(|(request, reply)| Some((request.clone(), reply.get()?.clone())));
            Entry { pools: self.scorer.pools.borrow().clone(), replies: known.chain(change.replies.clone()).collect() }
        };
        self.journal.borrow_mut().as_mut().map_or(Ok(()), |journal| journal.record(&change, everything))
    }
}

fn forget_oldest<T>(all: &mut IndexMap<String, T>) -> &mut IndexMap<String, T> {
    if all.len() >= 2 * REMEMBERED {
        all.drain(..all.len() - REMEMBERED);
    }
    all
}
