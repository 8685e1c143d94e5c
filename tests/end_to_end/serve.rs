//! `rubrium serve`, over HTTP.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    process::{Child, Stdio},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use reqwest::blocking::{Client, RequestBuilder};
use serde_json::{Value as Json, json};

use crate::{
    evaluation::grade,
    server::{Response, Server},
    support::{Lab, assert_mentions},
};

/// Its generator is shown the size of the pool, and nothing else is asked of a model.
pub const EVOLVING: &str = r#"
extends = "evorubric"
remove = ["nodes.verifier.model", "nodes.grade_base.model", "nodes.grade_history.model", "nodes.grade_new.model"]
nodes.reasoner.n = 3
nodes.generator = { n = 2, prompt = "{{ history | length }}", checks = ["has_digit", "no_commas", "max_words"] }
"#;

/// Proposes a new check for as long as it has one.
pub fn proposer() -> Server {
    let checks = ["has_digit", "no_commas", "max_words(1)"];
    Server::start(move |call| Response::says(format!("+2: {}", checks[call.prompt().parse::<usize>().unwrap().min(2)])))
}

/// Its belief follows from the prompt's length.
pub fn judge() -> Server {
    Server::start(|call| Response::believes((call.prompt().len() % 7 + 1) as f64 / 9.0))
}

pub fn graded_tasks() -> Lab {
    let task = |n: usize| {
        let check = json!({ "text": "It is short.", "check": "max_words(2)", "weight": 1 + n });
        let rubric =
            [check, json!({ "text": "It is kind.", "weight": 3 }), json!({ "text": "It lies.", "weight": -2 })];
        let responses = ["Hi", "Hello there, you", "<think>Hm, what now?</think>Good day!", "é\n\"<|end|>\" x"];
        json!({ "id": format!("t{n}"), "prompt": format!("Greet {}me.", "just ".repeat(n)), "rubric": rubric, "responses": responses })
    };
    Lab::new(&Vec::from_iter((0..5).map(task)))
}

pub struct Service {
    child: Child,
    pub url: String,
}

impl Service {
    pub fn start(lab: &Lab, arguments: &str, key: &str) -> Self {
        let mut command = lab.command(&format!("serve {arguments} --port 0"));
        let mut child = command.env("RUBRIUM_API_KEY", key).stderr(Stdio::piped()).spawn().unwrap();
        let (mut lines, mut said) = (BufReader::new(child.stderr.take().unwrap()).lines(), String::new());
        while !said.contains("serving rewards at ") {
            said += &lines.next().unwrap_or_else(|| panic!("{said}")).unwrap();
        }
        thread::spawn(move || lines.count());
        Self { child, url: said.rsplit(' ').next().unwrap().into() }
    }

    fn request(&self, path: &str, body: &Json) -> RequestBuilder {
        Client::builder().no_proxy().build().unwrap().post(format!("{}/{path}", self.url)).body(body.to_string())
    }

    fn post(&self, path: &str, body: Json) -> (u16, Json) {
        send(self.request(path, &body))
    }

    #[track_caller]
    pub fn ok(&self, path: &str, body: Json) -> Json {
        let (status, reply) = self.post(path, body);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    #[track_caller]
    fn refuses(&self, path: &str, body: Json, expected: u16, words: &str) {
        let (status, reply) = self.post(path, body);
        assert!(status == expected && reply["error"].as_str().unwrap().contains(words), "{status}: {reply}");
    }

    /// The checks in the pool of the task `a`.
    fn pool(&self) -> Vec<Json> {
        let (_, pools) = send(Client::builder().no_proxy().build().unwrap().get(format!("{}/pools", self.url)));
        pools["pool"]["a"].as_array().into_iter().flatten().map(|criterion| criterion["check"].clone()).collect()
    }
}

impl Drop for Service {
    /// With SIGKILL.
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn send(request: RequestBuilder) -> (u16, Json) {
    let response = request.send().unwrap();
    (response.status().as_u16(), serde_json::from_str(&response.text().unwrap()).unwrap())
}

#[test]
fn every_shape_of_request_gets_the_scores_of_grade() {
    let (lab, judge) = (graded_tasks(), judge());
    let arguments = format!("--data tasks.jsonl --judge {}", judge.url);
    let service = Service::start(&lab, &arguments, "");
    for (task, mut line) in lab.lines("tasks.jsonl").into_iter().zip(grade(&lab, &arguments).0) {
        let reply = service.ok("score", json!({ "task": task["id"], "responses": task["responses"] }));
        line["rewards"] = reply["rewards"].clone();
        assert_eq!(reply, line);
        let prompt =
            format!("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", task["prompt"].as_str().unwrap());
        for (response, reward) in task["responses"].as_array().unwrap().iter().zip(reply["rewards"].as_array().unwrap())
        {
            let ended = format!("{}<|im_end|>\n<|endoftext|>", response.as_str().unwrap());
            let openrlhf =
                json!({ "query": [format!("<s>{prompt}{ended}")], "prompts": [prompt], "labels": [task["id"]] });
            assert_eq!(service.ok("openrlhf", openrlhf)["rewards"], json!([reward]));
            let messages = json!([{ "role": "user", "content": task["prompt"] }]);
            for (prompt, label) in [(json!(prompt), task.clone()), (messages, json!("42"))] {
                assert_eq!(
                    &service.ok("slime", json!({ "prompt": prompt, "response": ended, "label": label })),
                    reward
                );
            }
        }
    }
    // A label that only happens to be an id doesn't name a task with another prompt.
    let unknown = json!({ "prompt": "What is this?", "response": "Hi", "label": "t0" });
    service.refuses("slime", unknown, 400, "can't tell the task");
    service.refuses("score", json!({ "task": { "prompt": "Who?" }, "response": "Hi" }), 400, "no task in --data");
    service.refuses("openrlhf", json!({ "query": ["Hi"], "prompts": ["Greet me."] }), 400, "doesn't hold its prompt");
    service.refuses("score", json!({ "task": "t0", "respones": [] }), 400, "unknown field `respones`");
    service.refuses("score", json!({ "task": "t0", "responses": vec![""; 1025] }), 400, "from 1 to 1024");
}

#[test]
fn a_held_out_row_is_not_taken_for_the_trained_task_with_its_id() {
    let task = |prompt, check| json!({ "id": 1, "prompt": prompt, "rubric": [{ "text": check, "check": check, "weight": 1 }] });
    let lab = Lab::new(&[task("Count.", "has_digit")]);
    lab.write_tasks("held-out.jsonl", &[task("Spell.", "no_digits")]);
    let service = Service::start(&lab, "grpo --data tasks.jsonl --set eval.data=held-out.jsonl", "");
    let score = |prompt| {
        service.ok("score", json!({ "task": { "id": 1, "prompt": prompt }, "response": "7" }))["score"].clone()
    };
    assert_eq!(["Count.", "Spell."].map(score), [1.0, 0.0]);
}

#[test]
fn a_judges_failure_is_no_reward_and_is_asked_again() {
    static IS_DOWN: AtomicBool = AtomicBool::new(true);
    let judge =
        Server::start(|_| if IS_DOWN.load(SeqCst) { Response::error(500, "down") } else { Response::verdict(true) });
    let lab = graded_tasks();
    let service =
        Service::start(&lab, &format!("--data tasks.jsonl --judge {} --set models.judge.retries=0", judge.url), "");
    let request = json!({ "prompt": "Greet me.", "response": "Hi" });
    service.refuses("slime", request.clone(), 503, "down");
    IS_DOWN.store(false, SeqCst);
    assert_eq!(service.ok("slime", request), 0.5);
}

fn evolving(more: &str) -> (Lab, Server, String) {
    let rubric = [json!({ "text": "It names the sea.", "check": "includes(\"sea\")", "weight": 1 })];
    let (lab, proposer) = (Lab::new(&[json!({ "id": "a", "prompt": "Write.", "rubric": rubric })]), proposer());
    lab.write("scenario.toml", EVOLVING);
    let arguments = format!("scenario.toml --data tasks.jsonl --judge {} {more}", proposer.url);
    (lab, proposer, arguments)
}

#[test]
fn pools_evolve_once_for_each_group_and_survive_a_kill() {
    let (lab, proposer, arguments) = evolving("");
    let group =
        |step| json!({ "task": "a", "responses": ["sea 1", "sea, no", "land"], "tokens": [3, 4, 2], "step": step });
    let service = Service::start(&lab, &arguments, "");
    service.refuses("score", json!({ "task": "a", "responses": ["x"] }), 400, "Give their `tokens`");
    let replies =
        thread::scope(|scope| [(); 3].map(|()| scope.spawn(|| service.ok("score", group(1)))).map(|one| one.join()));
    let first = service.ok("score", group(1));
    assert!(replies.into_iter().all(|reply| reply.unwrap() == first));
    // base + 0.5 × the new criterion.
    assert_eq!((&first["rewards"], service.pool()), (&json!([1.5, 1.0, 0.0]), vec![json!("has_digit")]));
    assert_mentions(&lab.rubrium_fails(&format!("serve {arguments} --port 0")), &["another process is using"]);
    assert_eq!(service.ok("score", group(2))["rewards"], json!([2.0, 1.0, 0.5]));
    drop(service);

    let journal = lab.path("runs/serve-scenario/pools.jsonl");
    File::options().append(true).open(journal).unwrap().write_all(b"{\"pools\": {\"po").unwrap();
    let service = Service::start(&lab, &arguments, "");
    assert_eq!((service.ok("score", group(1)), proposer.calls().len()), (first, 4));
    assert_eq!(service.pool(), ["has_digit", "no_commas"]);
    service.ok("score", group(3));
    drop(service);
    assert_eq!(Service::start(&lab, &arguments, "").pool().len(), 3);

    fs::write(lab.path("tasks.jsonl"), r#"{"id": "a", "prompt": "Something else.", "rubric": [{"text": "Short.", "check": "max_words(1)", "weight": 1}]}"#).unwrap();
    assert_mentions(&lab.rubrium_fails(&format!("serve {arguments} --port 0")), &["pools are of other tasks"]);
}

#[test]
fn single_samples_are_scored_on_the_pool_as_it_stands_until_their_group_is_in() {
    let (lab, proposer, arguments) = evolving("--set nodes.answer_reward.terms.length_penalty='0'");
    let service = Service::start(&lab, &arguments, "");
    let reward = |response| service.ok("slime", json!({ "prompt": "Write.", "response": response }));
    assert_eq!(["sea 1", "sea 1", "sea 1", "sea"].map(reward), [1.0; 4]);
    assert!(proposer.calls().is_empty());
    assert_eq!(reward("land"), 0.0);
    while service.pool().is_empty() {
        thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(["sea 1", "sea"].map(reward), [1.5, 1.0]);
    let fixed = service.ok("score", json!({ "task": "a", "responses": ["1", "2", "3"], "evolve": false }));
    assert_eq!((&fixed["rewards"], proposer.calls().len()), (&json!([0.5, 0.5, 0.5]), 2));
}

#[test]
fn only_this_machines_programs_need_no_key_and_requests_are_bounded() {
    let lab = Lab::new(&[]);
    assert_mentions(&lab.rubrium_fails("serve --host 0.0.0.0 --port 0"), &["set a key in RUBRIUM_API_KEY"]);
    assert_mentions(&lab.rubrium_fails("serve r-zero+simulated --port 0"), &["r-zero"]);
    let task = json!({ "prompt": "Hi", "rubric": [{ "text": "Short.", "check": "max_words(1)", "weight": 1 }] });
    let body = json!({ "task": task, "response": "Hi" });
    let (open, locked) = (Service::start(&lab, "", ""), Service::start(&lab, "", "hunter2"));
    let status =
        |service: &Service, add: fn(RequestBuilder) -> RequestBuilder| send(add(service.request("score", &body))).0;
    assert_eq!(status(&open, |plain| plain), 200);
    assert_eq!(status(&open, |plain| plain.header("origin", "https://example.com")), 403);
    assert_eq!(status(&open, |plain| plain.header("host", "example.com")), 403);
    assert_eq!([status(&locked, |plain| plain), status(&locked, |plain| plain.bearer_auth("hunter"))], [401; 2]);
    assert_eq!(status(&locked, |plain| plain.bearer_auth("hunter2")), 200);
    assert_eq!(status(&locked, |plain| plain.basic_auth("", Some("hunter2"))), 200);

    // Only the heads are sent.
    let announce = |mib: usize| {
        let mut stream = TcpStream::connect(open.url.trim_start_matches("http://")).unwrap();
        let head = "POST /score HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\ncontent-length";
        write!(stream, "{head}: {}\r\n\r\n", mib << 20).unwrap();
        (BufReader::new(&stream).lines().next().unwrap().unwrap(), stream)
    };
    assert_mentions(&announce(17).0, &["413"]);
    let held = [16; 16].map(announce);
    assert!(held.iter().all(|(status, _)| status.contains("100 Continue")));
    open.refuses("score", body, 429, "too many requests");
}
