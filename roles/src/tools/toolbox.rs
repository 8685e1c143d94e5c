//! A node's tools, and one conversation's use of them.

use std::{cell::OnceCell, rc::Rc, sync::Arc};

use anyhow::{Context, Result, bail};
use indexmap::IndexMap;
use rubrium_actors::{Declared, Failure, Firing, OptionKind, Task, clock::real_timeout};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::sync::{Semaphore, SemaphorePermit};
use tracing::{Instrument, field::Empty, info_span};

use super::{
    host::{Host, Reply, Session, Trouble, name_in},
    source::Source,
};

/// The most conversations of a node that have hosts of their own at once.
const MOST_ALONE: usize = 8;

#[derive(Default, Deserialize)]
#[serde(transparent)]
pub struct Toolbox {
    sources: IndexMap<String, Source>,
    #[serde(skip)]
    alone: OnceCell<Semaphore>,
}

/// One conversation's sessions.
#[derive(Default)]
pub struct Kit<'a> {
    pub schemas: Arc<[Json]>,
    /// What its environments add to the task's last turn.
    pub opening: String,
    sessions: Vec<(Lease<'a>, Box<dyn Session>)>,
    /// Each tool's place in `sessions`.
    owners: IndexMap<String, usize>,
    /// Given back only once the sessions have closed.
    places: Vec<SemaphorePermit<'a>>,
}

struct Lease<'a> {
    name: &'a str,
    source: &'a Source,
    host: Rc<dyn Host>,
}

impl Toolbox {
    pub const DECLARED: Declared = &[
        ("tools.*.path", OptionKind::Path),
        ("tools.*.key_env", OptionKind::Secret),
        ("tools.*.url", OptionKind::Resumable),
        ("tools.*.concurrency", OptionKind::Resumable),
        ("tools.*.timeout", OptionKind::Operational),
    ];

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    pub fn has_environment(&self) -> bool {
        self.sources.values().any(Source::is_environment)
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        let all = self.sources.iter();
        all.flat_map(|(name, source)| {
            source.problems().into_iter().map(move |problem| format!("tools.{name}: {problem}"))
        })
    }

    pub fn prepare(&self) -> Result<()> {
        self.sources.iter().try_for_each(|(name, source)| source.prepare().with_context(|| format!("tools.{name}")))
    }

    pub fn check_task(&self, task: &Task) -> Result<()> {
        self.sources.values().try_for_each(|source| source.check_task(task))
    }

    /// What a model would be offered. No session is opened.
    pub async fn schemas(&self) -> Result<Vec<Json>, Failure> {
        let mut all = Vec::new();
        for (name, source) in &self.sources {
            all.extend(source.offered(&*source.host(name, true).await.map_err(into_failure)?)?);
        }
        Ok(all)
    }

    /// Runs a conversation. If it loses a host, that may be another's doing, so it is run again with hosts of its own.
    pub async fn lend<T>(
        &self,
        firing: &Firing,
        conversation: impl AsyncFn(Kit) -> Result<T, Trouble>,
    ) -> Result<T, Failure> {
        let attempt = async |is_shared| conversation(self.open(firing, is_shared).await?).await;
        match attempt(true).await {
            Err(Trouble::Lost(_)) => {
                firing.metrics().total("restarted_conversations", 1.0);
                let _alone = self.alone.get_or_init(|| Semaphore::new(MOST_ALONE)).acquire().await;
                attempt(false).await.map_err(into_failure)
            }
            outcome => outcome.map_err(into_failure),
        }
    }

    async fn open(&self, firing: &Firing, is_shared: bool) -> Result<Kit<'_>, Trouble> {
        let (mut kit, mut schemas) = (Kit::default(), Vec::new());
        for (name, source) in &self.sources {
            kit.places.push(source.place().await);
            let lease = Lease { name, source, host: source.host(name, is_shared).await? };
            let offered = source.offered(&*lease.host).with_context(|| format!("tools.{name}"))?;
            kit.claim(name, &offered)?;
            schemas.extend(offered);
            let (session, opening) = lease.wait(lease.host.open(&firing.episode, firing.seed())).await?;
            kit.opening += &lease.cut(opening);
            kit.sessions.push((lease, session));
        }
        kit.schemas = schemas.into();
        Ok(kit)
    }
}

fn into_failure(trouble: Trouble) -> Failure {
    match trouble {
        Trouble::Lost(detail) => Failure::skip(Trouble::CAUSE, detail),
        Trouble::Failed(failure) => failure,
    }
}

impl Lease<'_> {
    async fn wait<T>(&self, work: impl Future<Output = Result<T, Trouble>>) -> Result<T, Trouble> {
        let timeout = self.source.timeout.0;
        let detail = match real_timeout(timeout, work).await {
            Some(Err(Trouble::Lost(detail))) => detail,
            Some(outcome) => return outcome,
            None => format!("it ran past its `timeout` of {timeout:?}"),
        };
        self.source.retire(&self.host).await;
        Err(Trouble::Lost(format!("`{}`: {detail}", self.name)))
    }

    fn cut(&self, mut text: String) -> String {
        if let Some((end, _)) = text.char_indices().nth(self.source.max_characters()) {
            text.replace_range(end.., "\n[The rest was cut.]");
            text.shrink_to_fit();
        }
        text
    }
}

impl Kit<'_> {
    fn claim(&mut self, source: &str, schemas: &[Json]) -> Result<()> {
        for tool in schemas.iter().map(name_in) {
            if self.owners.insert(tool.into(), self.sessions.len()).is_some() {
                bail!("tools.{source}: there is already a tool named `{tool}`; `functions` can leave one out");
            }
        }
        Ok(())
    }

    /// Whatever the model or the tool got wrong is in the reply.
    pub async fn call(&mut self, name: &str, arguments: &Json) -> Result<Reply, Trouble> {
        let Some(&owner) = self.owners.get(name) else {
            let known = Vec::from_iter(self.owners.keys().map(String::as_str)).join(", ");
            return Ok(Self::refusal(&format!("there is no such tool; use one of: {known}")));
        };
        let span = info_span!(
            "tool",
            otel.name = format!("execute_tool {name}"),
            otel.status_code = Empty,
            "error.type" = Empty,
            gen_ai.operation.name = "execute_tool",
            gen_ai.tool.name = name,
        );
        let (lease, session) = &mut self.sessions[owner];
        let reply = lease.wait(session.call(name, arguments)).instrument(span.clone()).await;
        if !reply.as_ref().is_ok_and(|reply| !reply.failed) {
            span.record("otel.status_code", "error");
            span.record("error.type", if reply.is_ok() { "tool_error" } else { Trouble::CAUSE });
        }
        let Reply { text, failed, done } = reply?;
        let text = lease.cut(text);
        Ok(Reply { text: if failed { Self::refusal(&text).text } else { text }, failed, done })
    }

    /// How a model is told of any error.
    pub fn refusal(problem: &str) -> Reply {
        Reply::error(json!({ "error": problem }).to_string())
    }

    /// The sum of its environments' own rewards, or NaN if they give none.
    pub async fn reward(mut self) -> Result<f64, Trouble> {
        let mut rewards = Vec::new();
        for (lease, session) in &mut self.sessions {
            rewards.extend(lease.wait(session.reward()).await?);
        }
        Ok(rewards.into_iter().reduce(|sum, more| sum + more).unwrap_or(f64::NAN))
    }
}
