//! What every type of tool comes down to.

use std::env;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use reqwest::Url;
use rubrium_actors::{Episode, Failure, ensure_no_secret};
use serde::Deserialize;
use serde_json::{Value as Json, json};

/// The most that is read of one message from a server.
pub const MOST_BYTES: usize = 16 << 20;

/// A process or a connection, which conversations share until something goes wrong with it.
#[async_trait(?Send)]
pub trait Host {
    fn schemas(&self) -> Vec<Json>;

    fn is_over(&self) -> bool {
        false
    }

    /// Also returns what an environment adds to the task's last turn. `seed` is the same for a whole group.
    async fn open(&self, episode: &Episode, seed: u64) -> Result<(Box<dyn Session>, String), Trouble>;
}

/// One conversation's use of a host.
#[async_trait(?Send)]
pub trait Session {
    async fn call(&mut self, name: &str, arguments: &Json) -> Result<Reply, Trouble>;

    /// An environment's own, once the conversation is over.
    async fn reward(&mut self) -> Result<Option<f64>, Trouble> {
        Ok(None)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Reply {
    pub text: String,
    pub failed: bool,
    /// Whether an environment ends the conversation here.
    pub done: bool,
}

impl Reply {
    pub fn error(text: impl Into<String>) -> Self {
        Self { text: text.into(), failed: true, done: false }
    }
}

/// Why a conversation can't go on.
pub enum Trouble {
    /// Its host died or hung, which may have been another conversation's doing.
    Lost(String),
    Failed(Failure),
}

impl Trouble {
    pub const CAUSE: &str = "tool_failed";

    pub fn lost(error: impl Into<anyhow::Error>) -> Self {
        Self::Lost(format!("{:#}", error.into()))
    }

    /// Drops the episode at once.
    pub fn own(detail: String) -> Self {
        Self::Failed(Failure::skip(Self::CAUSE, detail))
    }
}

impl From<Failure> for Trouble {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<anyhow::Error> for Trouble {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(error.into())
    }
}

pub fn schema(name: &str, description: &str, parameters: Json) -> Json {
    json!({ "type": "function", "function": { "name": name, "description": description, "parameters": parameters } })
}

pub fn name_in(schema: &Json) -> &str {
    schema["function"]["name"].as_str().unwrap_or_default()
}

/// A tool as MCP lists it.
pub fn from_mcp(tool: &Json) -> Json {
    let [name, description] = ["name", "description"].map(|key| tool[key].as_str().unwrap_or_default());
    schema(name, description, tool["inputSchema"].clone())
}

/// The text of an MCP result. A model is shown no other kind of content.
pub fn mcp_text(result: &Json) -> Option<String> {
    let parts = result["content"].as_array().filter(|parts| !parts.is_empty())?;
    let text = |part: &Json| {
        let text = part["text"].as_str().or(part["resource"]["text"].as_str());
        text.map_or_else(|| format!("[{}, not shown]", part["type"].as_str().unwrap_or("content")), Into::into)
    };
    Some(Vec::from_iter(parts.iter().map(text)).join("\n"))
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Address(pub Url);

impl TryFrom<String> for Address {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let url = Url::parse(&text).context("`url` is no address")?;
        ensure!(matches!(url.scheme(), "http" | "https"), "`url` must begin with http:// or https://");
        ensure_no_secret(&url)?;
        Ok(Self(url))
    }
}

/// A key is sent only where the scenario names its variable.
pub fn key(key_env: Option<&String>) -> Result<Option<String>> {
    key_env
        .map(|name| env::var(name).with_context(|| format!("the environment variable {name} is not set")))
        .transpose()
}

/// It follows no redirect, which could take a key or a call elsewhere.
pub fn http_client() -> Result<reqwest::Client> {
    Ok(reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build()?)
}
