//! What spans say. Those of model calls follow OpenTelemetry's semantic conventions for generative AI.

use std::{env, time::Duration};

use serde_json::{Value as Json, json};
use tracing::{Span, field::Empty, info_span};

use crate::types::{Draw, Episode, Failure, Form, Request, Sample, Skip, Task, Usage, Value, Verdict};

pub(crate) fn episode(task: &Task, step: u64, slot: usize, held_out: bool) -> Span {
    info_span!(
        parent: None,
        "episode",
        otel.status_code = Empty,
        "error.type" = Empty,
        rubrium.task = task.id,
        rubrium.step = step as i64,
        rubrium.slot = slot as i64,
        rubrium.held_out = held_out,
    )
}

pub(crate) fn nested_episode(episode: &Episode, parent: &Span) -> Span {
    info_span!(parent: parent, "episode", otel.status_code = Empty, "error.type" = Empty, rubrium.task = episode.task.id)
}

pub(crate) fn firing(episode: &Episode, node: &str, role: &str) -> Span {
    info_span!(
        parent: &episode.span,
        "firing",
        otel.name = node,
        otel.status_code = Empty,
        "error.type" = Empty,
        rubrium.role = role,
        rubrium.scores = Empty,
        rubrium.queue_seconds = Empty,
        rubrium.work_seconds = Empty,
    )
}

/// Only the cause, since the detail may quote a model.
pub(crate) fn record_failure(span: &Span, failure: &Failure) {
    span.record("otel.status_code", "error");
    span.record("error.type", if let Failure::Skip(skip) = failure { skip.cause } else { "fatal" });
}

pub(crate) fn record_times(span: &Span, whole: Duration, queued: Duration) {
    span.record("rubrium.queue_seconds", queued.as_secs_f64());
    span.record("rubrium.work_seconds", (whole - queued).as_secs_f64());
}

/// Scores, or rewards with their terms: the outputs that hold no text.
pub(crate) fn record_scores(span: &Span, outputs: &[Value]) {
    let scores = outputs.iter().find(|value| matches!(value, Value::Scores(_) | Value::Rewards(_)));
    span.record("rubrium.scores", scores.map(|scores| json!(scores).to_string()));
}

/// What a model is called outside the scenario.
pub(crate) struct Identity {
    pub provider: &'static str,
    pub model: String,
    pub is_served: bool,
}

impl Identity {
    pub fn span(&self, name: &str, purpose: &str, requests: usize) -> Span {
        info_span!(
            "model",
            otel.name = format!("chat {}", self.model),
            otel.kind = if self.is_served { "client" } else { "internal" },
            otel.status_code = Empty,
            "error.type" = Empty,
            gen_ai.operation.name = "chat",
            gen_ai.provider.name = self.provider,
            gen_ai.request.model = self.model,
            gen_ai.request.choice.count = Empty,
            gen_ai.request.max_tokens = Empty,
            gen_ai.request.temperature = Empty,
            gen_ai.request.top_p = Empty,
            gen_ai.request.top_k = Empty,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            gen_ai.input.messages = Empty,
            gen_ai.output.messages = Empty,
            rubrium.model = name,
            rubrium.purpose = purpose,
            rubrium.requests = requests as i64,
            rubrium.cost = Empty,
            rubrium.retries = Empty,
            rubrium.queue_seconds = Empty,
            rubrium.work_seconds = Empty,
        )
    }
}

pub(crate) fn record_usage(span: &Span, usage: Usage) {
    span.record("gen_ai.usage.input_tokens", usage.prompt_tokens as i64);
    span.record("gen_ai.usage.output_tokens", usage.output_tokens as i64);
    span.record("rubrium.cost", (usage.cost > 0.0).then_some(usage.cost));
    span.record("rubrium.retries", (usage.retries > 0).then_some(usage.retries as i64));
}

pub(crate) fn record_draw(span: &Span, request: &Request, Draw { n, sampling, .. }: &Draw) {
    span.record("gen_ai.request.choice.count", *n as i64);
    span.record("gen_ai.request.max_tokens", sampling.output_limit() as i64);
    span.record("gen_ai.request.temperature", sampling.temperature);
    span.record("gen_ai.request.top_p", sampling.top_p);
    span.record("gen_ai.request.top_k", sampling.top_k.map(|top_k| top_k as f64));
    if shows_content(span) {
        span.record("gen_ai.input.messages", input(request));
    }
}

pub(crate) fn record_samples(span: &Span, samples: &[Sample]) {
    if shows_content(span) {
        let message = |sample: &Sample| output(&sample.thinking, &sample.text, sample.truncated);
        span.record("gen_ai.output.messages", Json::from_iter(samples.iter().map(message)).to_string());
    }
}

/// The questions of one call are separate conversations, so each gets a span to hold its text.
pub(crate) fn record_verdicts(span: &Span, requests: &[Request], form: &Form, verdicts: &[Result<Verdict, Skip>]) {
    if !shows_content(span) {
        return;
    }
    for (request, verdict) in requests.iter().zip(verdicts) {
        let reply = verdict.as_ref().ok().map(|Verdict { values, reason, .. }| {
            let levels: Vec<&str> = values.iter().map(|&value| form.levels.name(value)).collect();
            json!([output(reason, &levels.join(", "), false)]).to_string()
        });
        let _question = info_span!(
            parent: span,
            "question",
            gen_ai.input.messages = input(request),
            gen_ai.output.messages = reply,
            "error.type" = verdict.as_ref().err().map(|skip| skip.cause),
        );
    }
}

fn shows_content(span: &Span) -> bool {
    let asked = || env::var("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT").unwrap_or_default().to_lowercase();
    !span.is_disabled() && ["true", "span_only", "span_and_event"].contains(&asked().trim())
}

fn input(request: &Request) -> Option<String> {
    let messages = request.messages().ok()?.into_iter();
    let messages = messages.map(|turn| json!({ "role": turn.role, "parts": [part("text", &turn.text())] }));
    Some(Json::from_iter(messages).to_string())
}

fn output(reasoning: &str, text: &str, truncated: bool) -> Json {
    let reasoning = (!reasoning.is_empty()).then(|| part("reasoning", reasoning));
    let parts: Json = reasoning.into_iter().chain([part("text", text)]).collect();
    json!({ "role": "assistant", "parts": parts, "finish_reason": if truncated { "length" } else { "stop" } })
}

fn part(kind: &str, content: &str) -> Json {
    json!({ "type": kind, "content": content })
}
