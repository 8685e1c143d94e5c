//! Starts children for one Python file, which must all load the same code.

use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rubrium_actors::scenario::digest_of_file;
use serde::Deserialize;
use serde_json::Value as Json;
use tokio::task::spawn_blocking;

use super::child::Child;

#[derive(Deserialize)]
#[serde(transparent)]
pub struct Interpreter(String);

impl Default for Interpreter {
    fn default() -> Self {
        Self(default_interpreter())
    }
}

/// The installed command sets the variable to its own environment's Python.
pub fn default_interpreter() -> String {
    env::var("RUBRIUM_PYTHON").unwrap_or_else(|_| "python3".into())
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Timeout(pub Duration);

impl Default for Timeout {
    fn default() -> Self {
        Self(Duration::from_secs(60))
    }
}

impl TryFrom<f64> for Timeout {
    type Error = anyhow::Error;

    fn try_from(seconds: f64) -> Result<Self> {
        ensure!((1e-3..=1e6).contains(&seconds), "must be from 0.001 to a million seconds");
        Ok(Self(Duration::from_secs_f64(seconds)))
    }
}

impl Timeout {
    /// Importing a large library from a cold disk takes longer than any call should.
    pub fn to_load(self) -> Duration {
        self.0.max(Duration::from_secs(300))
    }
}

#[derive(Clone)]
pub struct Loader {
    interpreter: String,
    setup: Json,
    path: PathBuf,
    digest: Option<u64>,
    timeout: Timeout,
}

impl Loader {
    pub fn new(path: &str, setup: Json, Interpreter(interpreter): &Interpreter, timeout: Timeout) -> Self {
        // The child has the better words for a file that can't be read.
        let digest = digest_of_file(Path::new(path)).ok();
        Self { interpreter: interpreter.clone(), setup, path: path.into(), digest, timeout }
    }

    /// Also returns what the child says of the file.
    pub fn start(&self) -> Result<(Arc<Child>, Json)> {
        let started = Child::start(&self.interpreter, &self.setup, self.timeout.to_load());
        let (child, loaded) = started.with_context(|| format!("can't load {}", self.setup["path"]))?;
        Ok((child.into(), loaded))
    }

    pub async fn start_again(&self) -> Result<(Arc<Child>, Json)> {
        let (own, is_same) = (self.clone(), self.digest == Some(digest_of_file(&self.path)?));
        ensure!(is_same, "{} has changed since the run began, and must be loaded again", self.path.display());
        spawn_blocking(move || own.start()).await?
    }
}
