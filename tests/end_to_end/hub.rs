//! Models from a Hugging Face Hub on loopback.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    process::Output,
    sync::{Arc, Mutex},
    thread,
};

use serde_json::{Value as Json, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    reference::fixture,
    support::{Lab, assert_mentions},
};

const COMMITS: [&str; 2] = ["aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"];

#[derive(Default)]
struct Repository {
    /// Which of the commits `main` is.
    head: usize,
    /// The revision of each request.
    asked: Vec<String>,
}

struct Hub {
    endpoint: String,
    repository: Arc<Mutex<Repository>>,
    lab: Lab,
}

impl Hub {
    /// Its two commits are of different architectures.
    fn start() -> Self {
        let (listener, repository) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Repository>>::default());
        let (endpoint, shared) = (format!("http://{}", listener.local_addr().unwrap()), repository.clone());
        let folders = ["qwen3", "llama"].map(fixture);
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let path = request[0].split(' ').nth(1).unwrap();
                let (revision, file) = path.split_once("/resolve/").unwrap().1.split_once('/').unwrap();
                let mut repository = shared.lock().unwrap();
                repository.asked.push(revision.into());
                let commit = COMMITS.iter().position(|commit| *commit == revision).unwrap_or(repository.head);
                let (status, body) =
                    fs::read(Path::new(&folders[commit]).join(file)).map_or((404, Vec::new()), |body| (200, body));
                let headers = format!("x-repo-commit: {}\r\netag: \"{:x}\"", COMMITS[commit], xxh3_64(&body));
                _ = write!(
                    stream,
                    "HTTP/1.1 {status} X\r\n{headers}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
                    body.len()
                );
                _ = stream.write_all(if request[0].starts_with("HEAD") { &[] } else { &body });
            }
        });
        let lab = Lab::new(&[json!({ "prompt": "Why?", "completion": "Because." })]);
        let scenario = "run = { data = 'tasks.jsonl', epochs = 9 }\nnodes.learner = { type = 'supervised' }\n\
                        models.policy = { type = 'torch', weights = 'owner/model', device = 'cpu', lora.rank = 2 }";
        lab.write("scenario.toml", scenario);
        Self { endpoint, repository, lab }
    }

    fn run(&self, arguments: &str, cache: &str, offline: &str) -> Result<(), String> {
        let mut command = self.lab.command(&format!("run scenario.toml --resume {arguments}"));
        command.envs([("HF_ENDPOINT", &*self.endpoint), ("HF_HUB_OFFLINE", offline), ("NO_PROXY", "127.0.0.1")]);
        command.env("HF_HOME", self.lab.path(cache)).env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN");
        let Output { status, stderr, .. } = command.output().unwrap();
        if status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&stderr).into()) }
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.repository.lock().unwrap().asked)
    }
}

#[test]
fn a_run_keeps_its_revision_when_the_publisher_pushes_another() {
    let hub = Hub::start();
    hub.run("--out run --set run.steps=1", "cache", "0").unwrap();
    hub.take_requests();
    hub.repository.lock().unwrap().head = 1;
    hub.run("--out run --set run.steps=2", "cache", "0").unwrap();
    hub.run("--out run --set run.steps=3", "empty-cache", "0").unwrap();
    let asked = hub.take_requests();
    assert!(!asked.is_empty() && asked.iter().all(|revision| revision == COMMITS[0]), "{asked:?}");

    let json = |path: &str| serde_json::from_slice::<Json>(&fs::read(hub.lab.path(path)).unwrap()).unwrap();
    assert_eq!(json("run/checkpoints/step-000003/state.json")["state"]["revisions"]["policy"], COMMITS[0]);
    assert_eq!(json("run/model/adapter_config.json")["revision"], COMMITS[0]);
    assert_eq!(fs::read_to_string(hub.lab.path("cache/hub/models--owner--model/refs/main")).unwrap(), COMMITS[0]);
}

#[test]
fn offline_nothing_is_asked_and_the_cache_serves() {
    let hub = Hub::start();
    let refusal = hub.run("--out first --set run.steps=1", "cache", "1").unwrap_err();
    assert_mentions(&refusal, &["config.json is not in the cache", "HF_HUB_OFFLINE"]);
    assert!(hub.take_requests().is_empty());
    hub.run("--out first --set run.steps=1", "cache", "0").unwrap();
    hub.take_requests();
    hub.run("--out second --set run.steps=1", "cache", "true").unwrap();
    assert!(hub.take_requests().is_empty());
}
