//! An OpenAI-compatible server on loopback, which answers as a test tells it to.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use serde_json::{Value as Json, json};

use crate::http;

#[derive(Clone)]
pub struct Call {
    /// Counts from 0, leaving out the trial call.
    pub number: usize,
    pub body: Json,
    pub authorization: String,
}

impl Call {
    pub fn prompt(&self) -> &str {
        self.body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap()
    }

    /// The verdict that the scripted model would give: see `scripted.rs`.
    pub fn scripted_verdict(&self) -> bool {
        let Some((_, judged)) = self.prompt().split_once("<answer>\nanswer ") else { return true };
        let digits = judged.lines().nth_back(1).unwrap().rsplit(' ').next().unwrap();
        digits.as_bytes()[judged[..1].parse::<usize>().unwrap()] == b'1'
    }
}

pub enum Response {
    Http { status: u16, headers: &'static str, body: String },
    HangUp,
}

impl Response {
    /// It counts 100 tokens in and 10 out.
    pub fn message(message: Json, finish_reason: &str) -> Self {
        Self::choice(json!({ "message": message, "finish_reason": finish_reason }))
    }

    fn choice(choice: Json) -> Self {
        let usage = json!({ "prompt_tokens": 100, "completion_tokens": 10 });
        Self::Http { status: 200, headers: "", body: json!({ "choices": [choice], "usage": usage }).to_string() }
    }

    /// The likelier of Yes and No, with log-probabilities that leave a fifth to other words.
    pub fn believes(p: f64) -> Self {
        let token = |word: &str, p: f64| json!({ "token": word, "logprob": p.ln() });
        let top = [token("Yes", 0.8 * p), token("No", 0.8 * (1.0 - p)), token("The", 0.2)];
        let mut chosen = top[usize::from(p <= 0.5)].clone();
        chosen["top_logprobs"] = json!(top);
        let message = json!({ "content": chosen["token"] });
        Self::choice(json!({ "message": message, "finish_reason": "stop", "logprobs": { "content": [chosen] } }))
    }

    pub fn says(content: impl Into<String>) -> Self {
        Self::message(json!({ "content": content.into() }), "stop")
    }

    pub fn verdict(yes: bool) -> Self {
        Self::says(if yes { "Yes" } else { "No" })
    }

    /// Tells the client to try again at once, so that tests don't wait.
    pub fn error(status: u16, message: &str) -> Self {
        let body = json!({ "error": { "message": message } }).to_string();
        Self::Http { status, headers: "retry-after-ms: 1\r\n", body }
    }
}

#[derive(Default)]
pub struct Log {
    pub calls: Vec<Call>,
    in_flight: usize,
    pub most_in_flight: usize,
}

pub struct Server {
    pub url: String,
    pub log: Arc<Mutex<Log>>,
}

impl Server {
    /// The trial call always succeeds.
    pub fn start(answer: impl Fn(&Call) -> Response + Send + Sync + 'static) -> Self {
        Self::start_with_trial(|_| Response::says("Yes"), answer)
    }

    pub fn start_with_trial(
        trial: fn(&Call) -> Response,
        answer: impl Fn(&Call) -> Response + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::<Mutex<Log>>::default();
        let log = shared.clone();
        let respond = move |mut call: Call| {
            if call.body.is_null() {
                return Response::Http {
                    status: 200,
                    headers: "",
                    body: json!({ "data": [{ "id": "only" }] }).to_string(),
                };
            } else if call.prompt().ends_with("is 2 even?") {
                return trial(&call);
            }
            {
                let mut log = log.lock().unwrap();
                call.number = log.calls.len();
                log.calls.push(call.clone());
                log.in_flight += 1;
                log.most_in_flight = log.most_in_flight.max(log.in_flight);
            }
            let response = answer(&call);
            log.lock().unwrap().in_flight -= 1;
            response
        };
        let address = http::serve(move |request| {
            let body = serde_json::from_slice(&request.body).unwrap_or_default();
            match respond(Call { number: 0, body, authorization: request.header("authorization").into() }) {
                Response::Http { status, headers, body } => Some((status, headers.into(), body.into())),
                Response::HangUp => None,
            }
        });
        Self { url: format!("http://{address}/v1"), log: shared }
    }

    pub fn calls(&self) -> Vec<Call> {
        self.log.lock().unwrap().calls.clone()
    }

    /// The setting that puts this server behind a model, with no cache on disk.
    pub fn behind(&self, model: &str) -> String {
        format!("models.{model}={{type='openai', url='{}', cache=false}}", self.url)
    }
}

/// A real server, which ends with the test.
pub struct Serving(pub Child);

impl Serving {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.stderr(Stdio::null()).process_group(0).spawn().unwrap())
    }

    /// Adds `--host` and `--port` to the command, and returns its address once it listens.
    pub fn start(command: &mut Command) -> (Self, SocketAddr) {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        command.args(["--host", "127.0.0.1", "--port", &address.port().to_string()]);
        let mut server = Self::spawn(command.stdout(Stdio::null()));
        while TcpStream::connect(address).is_err() {
            assert!(server.0.try_wait().unwrap().is_none(), "{command:?} has exited");
            thread::sleep(Duration::from_millis(200));
        }
        (server, address)
    }
}

impl Drop for Serving {
    /// With the workers that it started.
    fn drop(&mut self) {
        _ = Command::new("sh").args(["-c", &format!("kill -KILL -{}", self.0.id())]).status();
        _ = self.0.wait();
    }
}
