//! Calls to the functions of one Python file, which outlast a child that hangs or dies.

use std::{
    cell::RefCell,
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use futures::{StreamExt, stream::FuturesUnordered};
use rubrium_actors::{Failure, Figure, Firing, Skip, clock::real_timeout};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::{
    select,
    sync::{Mutex, RwLock},
};

use super::{
    child::Child,
    loader::{Interpreter, Loader, Timeout},
    models::{self, Answered},
    protocol::Event,
    values,
};

/// What the child loads, and checks.
pub struct Setup<'a> {
    pub path: &'a str,
    /// How its functions are called: a key of `STYLES` in `_calls.py`.
    pub style: &'a str,
    pub functions: &'a [String],
    /// The names that they will be passed.
    pub arguments: Vec<&'a String>,
}

/// Why a call has no value.
pub enum Trouble {
    Raised(String),
    TimedOut,
    Died(anyhow::Error),
    Failed(Failure),
}

impl From<Failure> for Trouble {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub struct Script {
    loader: Loader,
    timeout: Duration,
    asynchronous: Vec<String>,
    child: Mutex<Arc<Child>>,
    /// Async calls share the child. Any other has it alone, so that its time starts when it does.
    turn: RwLock<()>,
}

impl Script {
    pub fn start(setup: Setup, interpreter: &Interpreter, timeout: Timeout) -> Result<Self> {
        let Setup { path, style, functions, arguments } = setup;
        let setup = json!({ "path": path, "style": style, "functions": functions, "arguments": arguments });
        let loader = Loader::new(path, setup, interpreter, timeout);
        let (child, asynchronous) = loader.start()?;
        let (child, asynchronous) = (Mutex::new(child), Vec::deserialize(asynchronous)?);
        Ok(Self { loader, timeout: timeout.0, asynchronous, child, turn: RwLock::default() })
    }

    pub async fn call(&self, firing: &Firing, function: &str, arguments: Json) -> Result<(Json, Answered), Trouble> {
        let mut message = json!({ "function": function, "episode": values::episode(firing), "arguments": arguments });
        if self.asynchronous.iter().any(|name| name == function) {
            let _shared = self.turn.read().await;
            match self.attempt(firing, &mut message, false).await {
                // That may have been another call's doing. Alone, it is this one's.
                Err(Trouble::TimedOut | Trouble::Died(_)) => {}
                outcome => return outcome,
            }
        }
        let _alone = self.turn.write().await;
        self.attempt(firing, &mut message, true).await
    }

    /// A hang costs its episode. An exception is a bug that the next episode would meet too, so it ends the run.
    pub fn failure(&self, function: &str, trouble: Trouble) -> Failure {
        match trouble {
            Trouble::Raised(traceback) => anyhow!("`{function}` raised an exception:\n{traceback}").into(),
            Trouble::TimedOut => {
                Failure::skip("python_timeout", format!("`{function}` ran past its `timeout` of {:?}", self.timeout))
            }
            Trouble::Died(error) => error.context(format!("`{function}` gave no result")).into(),
            Trouble::Failed(failure) => failure,
        }
    }

    async fn living_child(&self) -> Result<Arc<Child>, Failure> {
        let mut child = self.child.lock().await;
        if child.is_over() {
            *child = self.loader.start_again().await?.0;
        }
        Ok(child.clone())
    }

    async fn attempt(&self, firing: &Firing, message: &mut Json, is_alone: bool) -> Result<(Json, Answered), Trouble> {
        let child = self.living_child().await?;
        let mut events = child.call(message);
        let mut unfinished = Unfinished(is_alone.then_some(&child));
        let answered = RefCell::default();
        let (mut questions, mut time_left) = (FuturesUnordered::new(), self.timeout);
        let last = loop {
            // The time that its models take is not the function's.
            let (is_timed, since) = (questions.is_empty(), Instant::now());
            select! {
                biased;
                event = events.recv() => match event.ok_or_else(|| Trouble::Died(child.end()))? {
                    Event::Asked { number, question } => {
                        questions.push(models::answer(firing, number, question, &answered));
                    }
                    last => break last,
                },
                Some(answer) = questions.next() => child.send(&answer?),
                _ = real_timeout(time_left, pending::<()>()), if is_timed => {
                    child.end();
                    return Err(Trouble::TimedOut);
                }
            }
            time_left = if is_timed { time_left.saturating_sub(since.elapsed()) } else { time_left };
        };
        unfinished.0 = None;
        match last {
            Event::Returned { value, figures } => {
                record(firing, figures);
                Ok((value, answered.take()))
            }
            Event::Skipped(detail) => {
                let models = answered.take().skips.into_iter().find(|skip| skip.detail == detail);
                Err(Failure::Skip(models.unwrap_or(Skip { cause: "python_skip", detail })).into())
            }
            Event::Raised(traceback) => Err(Trouble::Raised(traceback)),
            Event::Asked { .. } => unreachable!("a question doesn't end the loop"),
        }
    }
}

/// A function can't be interrupted, so a call that has the child alone and is given up takes the child with it.
struct Unfinished<'a>(Option<&'a Child>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.map(Child::end);
    }
}

fn record(firing: &Firing, figures: Vec<(String, f64, f64)>) {
    let mut sums = indexmap::IndexMap::<String, [f64; 2]>::new();
    for (name, part, whole) in figures {
        let sum = sums.entry(name).or_default();
        *sum = [sum[0] + part, sum[1] + whole];
    }
    for (name, [part, whole]) in sums {
        match firing.episode.held_out {
            true => firing.measure(&name, Figure::share(part, whole)),
            false => firing.metrics().share(name, part, whole),
        }
    }
}
