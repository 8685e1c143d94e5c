//! One entry of a node's `tools`, and the hosts that it starts.

use std::{
    cell::{Cell, OnceCell},
    num::NonZeroUsize,
    rc::Rc,
};

use anyhow::{Context, Result, anyhow, ensure};
use rubrium_actors::{Task, clock::real_timeout, suggestion};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

use super::{
    Corpus,
    host::{Host, Trouble, name_in},
    mcp::Mcp,
    openenv::OpenEnv,
    python::{Process, Python},
    search::Search,
};
use crate::python::{Loader, Timeout};

#[derive(Deserialize)]
pub struct Source {
    /// Those that the model may call. An environment's or a server's are all offered, unless some are listed.
    #[serde(default)]
    functions: Vec<String>,
    /// For each call.
    #[serde(default)]
    pub timeout: Timeout,
    /// A longer result is cut.
    max_characters: Option<NonZeroUsize>,
    /// The most conversations that use it at once.
    concurrency: Option<NonZeroUsize>,
    #[serde(flatten)]
    kind: Kind,
    #[serde(skip)]
    state: State,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Kind {
    Python(Python),
    Mcp(Mcp),
    OpenEnv(OpenEnv),
    Search(Rc<Corpus>),
}

#[derive(Default)]
struct State {
    shared: Mutex<Option<Rc<dyn Host>>>,
    /// Once a host has started, one that doesn't is an outage, and no longer a mistake in the scenario.
    has_worked: Cell<bool>,
    loader: OnceCell<Loader>,
    places: OnceCell<Semaphore>,
}

impl Source {
    const MOST_CHARACTERS: usize = 1_000_000;

    pub fn problems(&self) -> Vec<String> {
        let mut problems = match &self.kind {
            Kind::Python(Python { environment: None, .. }) if self.functions.is_empty() => {
                vec!["it needs `functions` or an `environment`".into()]
            }
            Kind::Mcp(mcp) => mcp.problems(),
            _ => Vec::new(),
        };
        let is_over = self.max_characters() > Self::MOST_CHARACTERS;
        problems.extend(is_over.then(|| "`max_characters` can be at most a million".into()));
        problems
    }

    pub fn max_characters(&self) -> usize {
        self.max_characters.map_or(16_000, usize::from)
    }

    pub fn is_environment(&self) -> bool {
        matches!(self.kind, Kind::Python(Python { environment: Some(_), .. }) | Kind::OpenEnv(_))
    }

    /// Servers are left until they are needed, as served models are.
    pub fn prepare(&self) -> Result<()> {
        match &self.kind {
            Kind::Search(corpus) => corpus.prepare(),
            Kind::Python(python) => {
                let functions = if self.is_environment() { &[] } else { &self.functions[..] };
                let tools = json!({ "functions": functions, "environment": python.environment, "max_characters": self.max_characters() });
                let setup = json!({ "path": python.path, "tools": tools });
                let loader = Loader::new(&python.path, setup, &python.interpreter, self.timeout);
                let host = Rc::new(Process::new(loader.start()?, python)?);
                self.offered(&*host)?;
                *self.state.shared.try_lock()? = Some(host);
                self.state.has_worked.set(true);
                _ = self.state.loader.set(loader);
                Ok(())
            }
            Kind::Mcp(_) | Kind::OpenEnv(_) => Ok(()),
        }
    }

    pub fn check_task(&self, task: &Task) -> Result<()> {
        if let Kind::Search(corpus) = &self.kind { corpus.check_task(task) } else { Ok(()) }
    }

    /// The schemas of those of a host's tools that the model may call.
    pub fn offered(&self, host: &dyn Host) -> Result<Vec<Json>> {
        let mut all = host.schemas();
        for name in &self.functions {
            let known = || all.iter().map(name_in);
            ensure!(known().any(|known| known == name), "it has no tool `{name}`; {}", suggestion(name, known()));
        }
        all.retain(|schema| self.functions.is_empty() || self.functions.iter().any(|name| name == name_in(schema)));
        Ok(all)
    }

    /// Waits until one more conversation may use it.
    pub async fn place(&self) -> SemaphorePermit<'_> {
        // One is also all that an OpenEnv server takes by default.
        let default = if matches!(self.kind, Kind::OpenEnv(_)) { 1 } else { usize::MAX };
        let most = self.concurrency.map_or(default, usize::from).min(Semaphore::MAX_PERMITS);
        self.state.places.get_or_init(|| Semaphore::new(most)).acquire().await.expect("it is never closed")
    }

    /// The host that conversations share, or else a new one.
    pub async fn host(&self, name: &str, is_shared: bool) -> Result<Rc<dyn Host>, Trouble> {
        let find = async {
            if !is_shared {
                return self.start(name).await;
            }
            let mut shared = self.state.shared.lock().await;
            match shared.clone().filter(|host| !host.is_over()) {
                Some(host) => Ok(host),
                None => Ok(shared.insert(self.start(name).await?).clone()),
            }
        };
        let patience = self.timeout.to_load();
        let found = real_timeout(patience, find).await.unwrap_or_else(|| Err(anyhow!("no answer in {patience:?}")));
        self.state.has_worked.update(|has_worked| has_worked || found.is_ok());
        found.map_err(|error| match self.state.has_worked.get() {
            true => Trouble::Lost(format!("`{name}`: {error:#}")),
            false => error.context(format!("tools.{name}")).into(),
        })
    }

    /// Gives it no more conversations. It ends, with any call that hangs in it, when the last of its own does.
    pub async fn retire(&self, host: &Rc<dyn Host>) {
        self.state.shared.lock().await.take_if(|shared| Rc::ptr_eq(shared, host));
    }

    async fn start(&self, name: &str) -> Result<Rc<dyn Host>> {
        Ok(match &self.kind {
            Kind::Search(corpus) => Rc::new(Search { name: name.into(), corpus: corpus.clone() }),
            Kind::Python(python) => {
                let loader = self.state.loader.get().context("the role was not prepared")?;
                Rc::new(Process::new(loader.start_again().await?, python)?)
            }
            Kind::Mcp(mcp) => Rc::new(mcp.connect().await?),
            Kind::OpenEnv(server) => Rc::new(server.connect(name).await?),
        })
    }
}
