//! Functions and environment classes as they are written for TRL. The child's side is `_tools.py`.

use std::{cell::Cell, sync::Arc};

use anyhow::{Context, Result};
use async_trait::async_trait;
use rubrium_actors::Episode;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value as Json, json};

use super::host::{Host, Reply, Session, Trouble};
use crate::python::{Child, Interpreter, protocol::Event};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Python {
    pub path: String,
    /// A class, or a function that makes an instance.
    pub environment: Option<String>,
    #[serde(default)]
    pub interpreter: Interpreter,
}

pub struct Process {
    child: Arc<Child>,
    schemas: Vec<Json>,
    is_environment: bool,
    sessions: Cell<u64>,
}

struct Seat {
    child: Arc<Child>,
    number: u64,
    is_environment: bool,
}

impl Process {
    pub fn new((child, schemas): (Arc<Child>, Json), options: &Python) -> Result<Self> {
        let (schemas, is_environment) = (Vec::deserialize(schemas)?, options.environment.is_some());
        Ok(Self { child, schemas, is_environment, sessions: Cell::new(0) })
    }
}

#[async_trait(?Send)]
impl Host for Process {
    fn schemas(&self) -> Vec<Json> {
        self.schemas.clone()
    }

    fn is_over(&self) -> bool {
        self.child.is_over()
    }

    async fn open(&self, episode: &Episode, _: u64) -> Result<(Box<dyn Session>, String), Trouble> {
        let number = self.sessions.replace(self.sessions.get() + 1);
        let seat = Seat { child: self.child.clone(), number, is_environment: self.is_environment };
        let opening = if self.is_environment { seat.ask("reset", &episode.task.fields).await? } else { String::new() };
        Ok((Box::new(seat), opening))
    }
}

impl Seat {
    async fn ask<T: DeserializeOwned>(&self, what: &str, given: &Json) -> Result<T, Trouble> {
        let mut events = self.child.call(&mut json!({ "session": self.number, "do": what, "with": given }));
        match events.recv().await {
            Some(Event::Returned { value, .. }) => Ok(T::deserialize(value).context("its reply can't be read")?),
            Some(Event::Raised(text) | Event::Skipped(text)) => Err(Trouble::own(format!("`{what}` failed:\n{text}"))),
            Some(Event::Asked { .. }) | None => Err(Trouble::lost(self.child.end())),
        }
    }
}

#[async_trait(?Send)]
impl Session for Seat {
    async fn call(&mut self, name: &str, arguments: &Json) -> Result<Reply, Trouble> {
        self.ask("call", &json!({ "name": name, "arguments": arguments })).await
    }

    async fn reward(&mut self) -> Result<Option<f64>, Trouble> {
        if self.is_environment { self.ask("get_reward", &json!({})).await } else { Ok(None) }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.child.send(&json!({ "session": self.number, "do": "close" }));
    }
}
