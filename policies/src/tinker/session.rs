//! A session with a server, which holds a model there for as long as it lasts.

use std::{
    cell::Cell,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tokio::{sync::Semaphore, time::timeout};

use super::client::{Address, Client};

/// The release of Tinker's SDK whose protocol this is.
const SDK_VERSION: &str = "0.27.2";
const HEARTBEAT: Duration = Duration::from_secs(10);

/// For a million tokens.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    /// Each time that the trainer reads them.
    pub train: f64,
}

pub struct Session {
    pub client: Client,
    pub id: String,
    pub base_model: String,
    pub price: Price,
    /// One for each call in flight.
    pub slots: Semaphore,
    pub models: Counter,
    pub samplers: Counter,
    /// Tells the heartbeat's thread which model to unload at the end.
    held: Option<Sender<Option<String>>>,
    heartbeat: Option<JoinHandle<Result<()>>>,
}

/// The server orders most things by numbers that the client gives them.
#[derive(Default)]
pub struct Counter(Cell<i32>);

impl Counter {
    pub fn starting_at(first: i32) -> Self {
        Self(first.into())
    }

    pub fn next(&self) -> i32 {
        self.0.replace(self.0.get() + 1)
    }
}

impl Session {
    pub async fn open(address: Address, base_model: &str, retries: u32, slots: usize, price: Price) -> Result<Self> {
        // A wrong address should be known in seconds.
        let mut client = Client::new(address.clone(), retries.min(2))?;
        let offered = client.get("get_server_capabilities").await;
        let offered = offered.with_context(|| format!("{} doesn't answer as a Tinker server", address.url))?;
        let names = offered.field("supported_models").as_array().into_iter().flatten();
        let names: Vec<&str> = names.filter_map(|model| model["model_name"].as_str()).collect();
        // SkyRL would take any name, and give its own model.
        ensure!(names.contains(&base_model), "`weights` is {base_model}, but the server has {}", names.join(", "));
        client.retries = retries;

        let session = json!({ "tags": ["rubrium"], "sdk_version": SDK_VERSION });
        let id = client.post("create_session", &session).await?.text("session_id")?;
        let ((held, models), beat) = (mpsc::channel(), json!({ "session_id": id }));
        Ok(Self {
            client,
            id,
            base_model: base_model.into(),
            price,
            slots: Semaphore::new(slots),
            models: Counter::default(),
            samplers: Counter::default(),
            held: Some(held),
            heartbeat: Some(thread::spawn(move || keep_alive(&address, &beat, &models))),
        })
    }

    pub fn hold(&self, model: Option<&str>) {
        self.held.iter().for_each(|held| _ = held.send(model.map(String::from)));
    }
}

/// On a thread of its own, so that no long work can make the server take the session for dead.
fn keep_alive(address: &Address, beat: &Json, models: &Receiver<Option<String>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let tell = |path, body: &Json| {
        let told = async { timeout(HEARTBEAT / 2, Client::new(address.clone(), 1)?.post(path, body)).await? };
        runtime.block_on(told).map(drop)
    };
    let mut held = None;
    loop {
        _ = tell("session_heartbeat", beat);
        match models.recv_timeout(HEARTBEAT) {
            Ok(model) => held = model,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return held.map_or(Ok(()), |model| tell("unload_model", &json!({ "model_id": model })));
            }
        }
    }
}

impl Drop for Session {
    /// Frees the model's place for the next run. If that fails, the server does so once the heartbeats have stopped.
    fn drop(&mut self) {
        self.held = None;
        _ = self.heartbeat.take().map(JoinHandle::join);
    }
}
