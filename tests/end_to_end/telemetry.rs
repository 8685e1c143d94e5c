//! Spans and metrics as they reach a collector, the run folder's trace, and TensorBoard's events.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Command, Stdio},
    sync::mpsc,
    thread,
};

use opentelemetry_proto::tonic::{
    collector::{metrics::v1::ExportMetricsServiceRequest, trace::v1::ExportTraceServiceRequest},
    common::v1::any_value::Value as Any,
    metrics::v1::{metric::Data, number_data_point::Value as Number},
    trace::v1::Span,
};
use prost::Message;
use serde_json::{Value as Json, json};

use crate::{
    reference::fixture,
    scripted::NOTES,
    server::Serving,
    simulation::small_world,
    support::{Lab, assert_mentions, column, task, tasks, with},
};

pub const EVENTS: &str = "tensorboard/events.out.tfevents.0.rubrium";
const RUN: &str = "run scenario.toml --out run --set run.steps=1";

#[derive(Default)]
struct Received {
    spans: Vec<Span>,
    gauges: BTreeMap<String, f64>,
    warnings: String,
}

impl Received {
    fn named(&self, name: &str) -> Vec<&Span> {
        self.spans.iter().filter(|span| span.name == name).collect()
    }

    fn children(&self, parent: &Span) -> Vec<&Span> {
        self.spans.iter().filter(|span| span.parent_span_id == parent.span_id).collect()
    }

    fn linked(&self, from: &Span) -> Vec<&Span> {
        let find = |id: &[u8]| self.spans.iter().find(|span| span.span_id == id).expect("a link to no span");
        from.links.iter().map(|link| find(&link.span_id)).collect()
    }
}

fn attribute(span: &Span, key: &str) -> Json {
    match span.attributes.iter().find(|pair| pair.key == key).and_then(|pair| pair.value.clone()?.value) {
        Some(Any::StringValue(text)) => text.into(),
        Some(Any::IntValue(number)) => number.into(),
        Some(Any::DoubleValue(number)) => number.into(),
        Some(Any::BoolValue(flag)) => flag.into(),
        _ => Json::Null,
    }
}

fn names<'a>(spans: &[&'a Span]) -> BTreeSet<&'a str> {
    spans.iter().map(|span| &*span.name).collect()
}

/// A request's path and body.
fn read_request(stream: &mut TcpStream) -> Option<(String, Vec<u8>)> {
    let (mut bytes, mut buffer) = (Vec::new(), [0; 1 << 16]);
    loop {
        let count = stream.read(&mut buffer).ok().filter(|&count| count > 0)?;
        bytes.extend(&buffer[..count]);
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut request = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(start) = request.parse(&bytes).unwrap() else { continue };
        let length = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"))?;
        if bytes.len() - start == str::from_utf8(length.value).unwrap().parse::<usize>().unwrap() {
            return Some((request.path?.into(), bytes[start..].into()));
        }
    }
}

/// Runs the binary, which must succeed, against a collector on this listener's port. Returns its standard error.
fn run_against(listener: &TcpListener, lab: &Lab, variables: &[(&str, &str)]) -> String {
    let mut command = lab.command(RUN);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("OTEL_")) {
        command.env_remove(name);
    }
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint).env("NO_PROXY", "127.0.0.1").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{warnings}");
    warnings
}

fn collect(lab: &Lab, status: &'static str, variables: &[(&str, &str)]) -> Received {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (server, (sender, requests)) = (listener.try_clone().unwrap(), mpsc::channel());
    thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            _ = read_request(&mut stream).map(|request| sender.send(request));
            _ = write!(stream, "HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
        }
    });
    let mut received = Received { warnings: run_against(&listener, lab, variables), ..Received::default() };
    for (path, body) in requests.try_iter() {
        if path == "/v1/traces" {
            let resources = ExportTraceServiceRequest::decode(&*body).unwrap().resource_spans;
            received.spans.extend(resources.into_iter().flat_map(|one| one.scope_spans).flat_map(|one| one.spans));
            continue;
        }
        let resources = ExportMetricsServiceRequest::decode(&*body).unwrap().resource_metrics;
        for metric in resources.into_iter().flat_map(|one| one.scope_metrics).flat_map(|one| one.metrics) {
            let Some(Data::Gauge(gauge)) = metric.data else { panic!("{} is no gauge", metric.name) };
            let Some(Number::AsDouble(value)) = gauge.data_points[0].value else { panic!() };
            received.gauges.insert(metric.name, value);
        }
    }
    received
}

#[test]
fn a_collector_gets_each_episode_as_a_tree_with_its_links_and_none_of_its_text() {
    let lab = small_world();
    let received = collect(&lab, "200 OK", &[]);
    let (scenario, step) = (lab.load(&[]).unwrap().0, &lab.metrics()[1]);
    let [commit] = received.named("commit")[..] else { panic!("not one commit") };
    assert_eq!(names(&received.children(commit)), ["update"].into());
    let episodes = received.linked(commit);
    assert_eq!(episodes.iter().map(|span| &span.trace_id).collect::<BTreeSet<_>>().len(), 8);
    assert_eq!(received.named("episode").len(), 8 + 2 * 4);

    let mut output_tokens = 0;
    for episode in episodes {
        assert!(episode.parent_span_id.is_empty() && received.linked(episode) == [commit]);
        let firings = received.children(episode);
        assert_eq!(names(&firings), scenario.nodes.keys().map(String::as_str).collect());
        for firing in firings {
            let (senders, node) = (received.linked(firing), &scenario.nodes[&firing.name]);
            assert_eq!(names(&senders), node.inputs.values().map(|source| &*source.node).collect());
            for sender in senders {
                assert!(
                    sender.trace_id == episode.trace_id && sender.end_time_unix_nano <= firing.start_time_unix_nano
                );
            }
            assert!(firing.end_time_unix_nano <= episode.end_time_unix_nano);
            assert!(attribute(firing, "rubrium.queue_seconds").is_f64());
            let calls = received.children(firing);
            match &*firing.name {
                "reasoner" => {
                    let keys = ["operation.name", "provider.name", "request.choice.count", "request.temperature"];
                    let said = keys.map(|key| attribute(calls[0], &format!("gen_ai.{key}")));
                    assert_eq!(json!([calls[0].name, said]), json!(["chat policy", ["chat", "simulated", 8, 0.7]]));
                    output_tokens += attribute(calls[0], "gen_ai.usage.output_tokens").as_u64().unwrap();
                }
                "verifier" => assert_eq!(names(&calls), ["chat initial"].into()),
                "grade_base" => assert_eq!(names(&calls), ["chat judge"].into()),
                "answer_reward" => assert_mentions(attribute(firing, "rubrium.scores").as_str().unwrap(), &["history"]),
                _ => {}
            }
        }
    }
    assert_eq!(step["reasoner/output_tokens"], output_tokens);
    let sent = format!("{:?}", received.spans);
    assert!(!sent.contains('§') && !sent.contains("Task ") && !received.warnings.contains("warning"));
    for (key, value) in step.as_object().unwrap() {
        assert_eq!(
            received.gauges.get(&format!("rubrium.{}", key.replace('/', "."))).copied(),
            value.as_f64(),
            "{key}"
        );
    }
}

#[test]
fn a_nested_episodes_span_is_within_its_parents() {
    let lab = small_world();
    lab.write("scenario.toml", "extends = 'r-zero+simulated'\nrun.batch = 1\nmodels.challenger.malformed_rate = 0");
    let received = collect(&lab, "200 OK", &[]);
    let (roots, nested): (Vec<_>, Vec<_>) =
        received.named("episode").into_iter().partition(|span| span.parent_span_id.is_empty());
    assert_eq!((roots.len(), nested.len()), (1, 4));
    for episode in nested {
        assert!(
            episode.parent_span_id == roots[0].span_id && episode.end_time_unix_nano <= roots[0].end_time_unix_nano
        );
        assert_eq!(names(&received.children(episode)), ["solver", "vote", "solver_reward"].into());
    }
}

#[test]
fn a_conversation_has_a_span_for_each_turn_and_each_call() {
    let lab = small_world();
    let search = "nodes.reasoner.tools.search.field = 'prompt'";
    lab.write("scenario.toml", &format!("extends = 'dr-tulu-search+simulated'\nrun.batch = 1\n{search}"));
    let (received, answers) = (collect(&lab, "200 OK", &[]), lab.episodes().remove(0)["answers"].take());
    assert!(received.named("conversation").len() == 8 && !received.named("execute_tool search").is_empty());
    for conversation in received.named("conversation") {
        let turns = answers[attribute(conversation, "rubrium.sample").as_u64().unwrap() as usize]["turns"].as_array();
        let within = received.children(conversation);
        let count = |name: &str| within.iter().filter(|span| attribute(span, "gen_ai.operation.name") == name).count();
        assert_eq!([count("chat"), count("execute_tool") + 1], [turns.unwrap().len(); 2]);
    }
}

#[test]
fn prompts_and_answers_are_exported_on_request() {
    let lab = small_world();
    let received = collect(&lab, "200 OK", &[("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")]);
    let messages = |name: &str, side: &str| -> Vec<Json> {
        let texts = received.named(name).into_iter().map(|span| attribute(span, &format!("gen_ai.{side}.messages")));
        texts.flat_map(|text| serde_json::from_str::<Vec<Json>>(text.as_str().unwrap()).unwrap()).collect()
    };
    let episode = &lab.episodes()[0];
    let parts = |text: &Json| json!([{ "type": "text", "content": text }]);
    assert!(
        messages("chat policy", "input").contains(&json!({ "role": "user", "parts": parts(&episode["question"]) }))
    );
    let answer = &episode["answers"][3]["text"];
    let reply = json!({ "role": "assistant", "parts": parts(answer), "finish_reason": "stop" });
    assert!(messages("chat policy", "output").contains(&reply));
    assert_mentions(&json!(messages("question", "input")).to_string(), &[answer.as_str().unwrap()]);
    assert!(messages("question", "output").iter().any(|reply| reply["parts"] == parts(&json!("Yes"))));
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn a_local_models_calls_are_linked_with_the_batches_that_they_share() {
    let lab = Lab::new(&tasks(3));
    let model = format!("{{ type = 'torch', weights = '{}', sampling.max_tokens = 3 }}", fixture("llama"));
    let nodes = "reasoner = { type = 'reasoner', model = 'policy', n = 2 }\n\
                 reward = { type = 'reward', formula = 'samples.index', inputs.samples = 'reasoner' }\n\
                 learner = { type = 'learner', inputs.only = 'reward' }";
    lab.write("scenario.toml", &format!("run.data = 'tasks.jsonl'\nmodels.policy = {model}\n[nodes]\n{nodes}"));
    let received = collect(&lab, "200 OK", &[]);
    let batch = received.named("batch").into_iter().min_by_key(|span| span.start_time_unix_nano).unwrap();
    let calls = received.linked(batch);
    assert_eq!(calls.iter().map(|call| &call.trace_id).collect::<BTreeSet<_>>().len(), 3);
    for call in calls {
        assert!(attribute(call, "gen_ai.provider.name") == "torch" && received.linked(call).contains(&batch));
        assert!(attribute(call, "rubrium.queue_seconds").as_f64() > Some(0.0));
    }
}

#[test]
fn a_collector_that_hangs_refuses_or_speaks_another_protocol_gets_a_warning_and_the_run_goes_on() {
    // It never accepts, and the exporter would wait a day, so this ends only because the run doesn't wait.
    let (silent, lab) = (TcpListener::bind("127.0.0.1:0").unwrap(), small_world());
    let warnings = run_against(&silent, &lab, &[("OTEL_EXPORTER_OTLP_TIMEOUT", "86400000")]);
    assert_mentions(&warnings, &["did not answer in time"]);
    assert_eq!(lab.episodes().len(), 8);

    assert_eq!(collect(&small_world(), "401 Unauthorized", &[]).warnings.matches("did not reach").count(), 1);
    let grpc = collect(&small_world(), "200 OK", &[("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")]);
    assert_mentions(&grpc.warnings, &["traces are not exported", "TRACES_PROTOCOL is `grpc`", "`http/protobuf`"]);
    assert!(grpc.spans.is_empty() && !grpc.gauges.is_empty());
    let disabled = collect(&small_world(), "200 OK", &[("OTEL_SDK_DISABLED", "true")]);
    assert!(disabled.spans.is_empty() && disabled.gauges.is_empty());
}

#[test]
fn a_failed_export_of_metrics_is_reported() {
    let refused = collect(&small_world(), "401 Unauthorized", &[("OTEL_TRACES_EXPORTER", "none")]);
    assert_mentions(&refused.warnings, &["did not reach", "401"]);
}

#[test]
fn a_collector_with_certificates_of_its_own_is_reached_when_they_are_named() {
    let (lab, root) = (small_world(), env!("CARGO_MANIFEST_DIR"));
    let mut command = Command::new("python3");
    command.arg(format!("{root}/tests/reference/tls_collector.py")).current_dir(lab.path(""));
    let mut collector = Serving::spawn(command.stdout(Stdio::piped()));
    let mut lines = BufReader::new(collector.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let endpoint = format!("https://127.0.0.1:{}", lines.next().unwrap());
    let warnings = |trusted: &str| {
        _ = fs::remove_dir_all(lab.path("run"));
        let variables = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &*endpoint),
            ("OTEL_EXPORTER_OTLP_CERTIFICATE", trusted),
            ("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", "certificate.pem"),
            ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "key.pem"),
        ];
        run_against(&TcpListener::bind("127.0.0.1:0").unwrap(), &lab, &variables)
    };
    assert_mentions(&warnings(""), &["did not reach"]);
    assert_mentions(&warnings("missing.pem"), &["not exported", "OTEL_EXPORTER_OTLP_CERTIFICATE", "missing.pem"]);
    assert!(!warnings("certificate.pem").contains("OTLP"));
    drop(collector);
    assert_eq!(BTreeSet::from_iter(lines), ["/v1/metrics", "/v1/traces"].map(String::from).into());
}

/// The complete events of a trace, whose closing bracket may be missing.
fn trace(lab: &Lab) -> Vec<Json> {
    let text = fs::read_to_string(lab.path("run/trace.json")).unwrap();
    let events: Vec<Json> = serde_json::from_str(&format!("{}]", text.trim_end().trim_end_matches(']'))).unwrap();
    assert_eq!(text.lines().filter(|line| line.starts_with('{')).count(), events.len());
    events.into_iter().filter(|event| event["ph"] == "X").collect()
}

fn of_kind<'a>(events: &'a [Json], kind: &'a str) -> impl Iterator<Item = &'a Json> {
    events.iter().filter(move |event| event["cat"] == kind)
}

#[test]
fn the_trace_agrees_with_the_metrics_and_no_two_events_overlap_on_a_track() {
    let lab = small_world();
    lab.run(&["models.judge.concurrency=20"]);
    let (events, metrics) = (trace(&lab), lab.metrics());
    let number = |event: &Json, key: &str| event[key].as_u64().unwrap();
    for (step, held_out, key) in [(2, false, "grade_new/seconds"), (3, true, "eval/reasoner/seconds")] {
        let firings = of_kind(&events, "firing").filter(|event| {
            event["args"]["step"] == step
                && event["args"]["held_out"] == held_out
                && key.split('/').any(|node| event["name"] == node)
        });
        let seconds = firings.map(|event| number(event, "dur")).sum::<u64>() as f64 / 1e6;
        assert!(seconds > 1.0 && (seconds - metrics[step][key].as_f64().unwrap()).abs() < 1e-6);
    }
    let mut tracks: Vec<_> = events.iter().map(|event| ["tid", "ts", "dur"].map(|key| number(event, key))).collect();
    tracks.sort_unstable();
    assert!(tracks.windows(2).all(|pair| pair[0][0] != pair[1][0] || pair[0][1] + pair[0][2] <= pair[1][1]));
    assert!(of_kind(&events, "model").count() > of_kind(&events, "episode").count());
}

#[test]
fn a_long_runs_trace_keeps_whole_steps_spread_over_it() {
    // Ids this long fill the trace in few steps.
    let lab = Lab::new(&[0, 1].map(|n| with(task(n), "id", format!("{n}{}", "x".repeat(900_000)).into())));
    lab.run(&["run.epochs=12", "remove=['nodes.memory']"]);
    let events = trace(&lab);
    assert!(fs::metadata(lab.path("run/trace.json")).unwrap().len() <= 16 << 20);
    let steps = |kind| column(of_kind(&events, kind).map(|event| &event["args"]), "step");
    assert_eq!(steps("commit"), json!([2, 4, 6, 8, 10, 12]));
    assert_eq!(steps("episode"), json!([2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 12, 12]));
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs TensorBoard")]
fn after_a_crash_in_mid_write_the_trace_and_tensorboard_have_each_step_once() {
    let lab = Lab::new(&tasks(2));
    let settings = ["run.epochs=5", "run.checkpoint_every=2"];
    NOTES.with_borrow_mut(|notes| notes.crash_at_step = Some(4));
    lab.run_in("run", &settings).unwrap_err();
    assert_eq!(of_kind(&trace(&lab), "commit").count(), 3);
    for log in ["trace.json", EVENTS] {
        let mut file = fs::File::options().append(true).open(lab.path(&format!("run/{log}"))).unwrap();
        file.write_all(b",\n{\"name\":\"tor").unwrap();
    }
    NOTES.take();
    lab.run(&settings);
    let events = trace(&lab);
    assert_eq!(column(of_kind(&events, "commit").map(|event| &event["args"]), "step"), json!([1, 2, 3, 4, 5]));
    assert!(of_kind(&events, "commit").is_sorted_by_key(|event| event["ts"].as_u64()));

    let script = "import json, sys\n\
                  from tensorboard.backend.event_processing.event_accumulator import EventAccumulator\n\
                  events = EventAccumulator(sys.argv[1]).Reload()\n\
                  print(json.dumps({t: [[e.step, e.value] for e in events.Scalars(t)] for t in events.Tags()['scalars']}))";
    let mut python = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.venv/bin/python"));
    let output = python.args(["-c", script]).arg(lab.path("run/tensorboard")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut expected: BTreeMap<String, Vec<(u64, f32)>> = BTreeMap::new();
    for line in lab.metrics() {
        for (key, value) in line.as_object().unwrap().iter().filter(|(key, _)| *key != "step") {
            let point = (line["step"].as_u64().unwrap(), value.as_f64().unwrap() as f32);
            expected.entry(key.clone()).or_default().push(point);
        }
    }
    assert_eq!((expected["dropped"].len(), expected["memory/added"].len()), (5, 5));
    assert_eq!(serde_json::from_slice::<BTreeMap<String, Vec<(u64, f32)>>>(&output.stdout).unwrap(), expected);
}
