//! What a server's response means.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::{StatusCode, header::HeaderMap};
use rubrium_actors::{Skip, TokenChoice};
use serde_json::{Value as Json, json};

use super::body::Body;

pub const REQUEST_REFUSED: &str = "request_refused";
pub const WANTS_KEY: &str = "the server wants a valid key, from the variable that `key_env` names";

#[derive(Default)]
pub struct Reply {
    pub content: String,
    pub reasoning: String,
    /// Each is `{name, arguments}`, with the arguments as JSON text.
    pub calls: Vec<Json>,
    /// Empty unless log-probabilities were asked for, and given.
    pub tokens: Vec<TokenChoice>,
    pub finish: Finish,
    pub model: String,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// With those of the reasoning.
    pub output_tokens: usize,
    pub reasoning_tokens: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Finish {
    Whole,
    /// By a limit on its length.
    Cut,
    /// By the model or a filter, in these words.
    Refused(String),
    /// For this reason, or one that is not known to mean any of the others.
    Broken(String),
    #[default]
    Unsaid,
}

impl Finish {
    /// Servers that pass on another's replies keep its words.
    fn of(choice: &Json) -> Self {
        if let Some(refusal) = choice["message"]["refusal"].as_str().filter(|words| !words.is_empty()) {
            return Self::Refused(excerpt(refusal));
        } else if choice["error"].is_object() {
            return Self::Broken(complaint(&choice.to_string()));
        }
        let reason = excerpt(choice["finish_reason"].as_str().unwrap_or_default());
        match &*reason.to_lowercase() {
            "" => Self::Unsaid,
            "stop" | "eos" | "eos_token" | "stop_sequence" | "end_turn" | "complete" | "completed" => Self::Whole,
            "tool_calls" | "tool_call" | "tool_use" if choice["message"]["tool_calls"][0].is_object() => Self::Whole,
            "length" | "max_tokens" | "max_output_tokens" | "model_length" | "model_context_window_exceeded" => {
                Self::Cut
            }
            "content_filter" | "refusal" | "safety" | "recitation" | "prohibited_content" | "guardrail_intervened" => {
                Self::Refused(reason)
            }
            _ => Self::Broken(reason),
        }
    }
}

pub enum Trouble {
    /// Worth another attempt, after the wait that the server asked for, if any.
    Passing(anyhow::Error, Option<Duration>),
    /// The request can be sent again without these fields.
    Avoidable(Vec<&'static str>),
    /// The request can be sent again without the limit on its output, which the scenario didn't ask for.
    NoRoom,
    /// Either the key or this one prompt is barred.
    Forbidden(anyhow::Error),
    /// This request will never do.
    Refused(Skip),
    /// No request will.
    Final(anyhow::Error),
}

/// For servers that don't count.
pub fn estimate_tokens(text: &str) -> usize {
    text.len().div_ceil(4)
}

impl Reply {
    pub fn parse(text: &str, sent: &Body) -> Result<Self> {
        let json: Json =
            serde_json::from_str(text).ok().with_context(|| format!("it sent no JSON: {}", excerpt(text)))?;
        let choice = &json["choices"][0];
        let message = choice.get("message").with_context(|| format!("it sent no completion: {}", complaint(text)))?;
        let content = words(&message["content"]);
        let reasonings = [&message["reasoning"], &message["reasoning_content"]].map(words);
        let reasoning = reasonings.into_iter().find(|words| !words.is_empty());
        let parts = message["content"].as_array().into_iter().flatten();
        let reasoning = reasoning.unwrap_or_else(|| parts.map(|part| words(&part["thinking"])).collect());

        let count = |pointer| json["usage"].pointer(pointer).and_then(Json::as_u64).map(|count| count as usize);
        let reasoning_tokens = count("/completion_tokens_details/reasoning_tokens").unwrap_or(0);
        let written = count("/completion_tokens").unwrap_or(estimate_tokens(&content) + estimate_tokens(&reasoning));
        // Gemini and xAI charge for reasoning, but leave it out of `completion_tokens`.
        let by_total = count("/total_tokens").zip(count("/prompt_tokens")).map(|(all, some)| all.saturating_sub(some));
        let by_parts = if reasoning_tokens > written { written.saturating_add(reasoning_tokens) } else { written };
        Ok(Self {
            tokens: token_choices(&choice["logprobs"]["content"]).unwrap_or_default(),
            finish: Finish::of(choice),
            model: words(&json["model"]),
            prompt_tokens: count("/prompt_tokens").unwrap_or_else(|| estimate_tokens(&sent.text())),
            cached_tokens: count("/prompt_tokens_details/cached_tokens").unwrap_or(0),
            output_tokens: by_parts.max(by_total.unwrap_or(0)),
            reasoning_tokens,
            calls: message["tool_calls"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|call| call["function"].clone())
                .collect(),
            content,
            reasoning,
        })
    }

    /// Its calls, with their arguments as objects. An error is worded for the model.
    pub fn read_calls(&self) -> Result<Vec<Json>> {
        let read = |call: &Json| {
            let arguments = match call["arguments"].as_str() {
                Some("") => json!({}),
                Some(text) => serde_json::from_str(text).context("its arguments are not JSON")?,
                None => call["arguments"].clone(),
            };
            ensure!(arguments.is_object(), "its arguments must be a JSON object");
            Ok(json!({ "name": call["name"].as_str().context("it has no `name`")?, "arguments": arguments }))
        };
        self.calls.iter().map(read).collect()
    }

    /// OpenAI reports a reply that spent its whole limit on reasoning as an error.
    pub fn in_error(text: &str, sent: &Body) -> Option<Self> {
        complaint(text).contains("output limit was reached").then(|| Self {
            finish: Finish::Cut,
            prompt_tokens: estimate_tokens(&sent.text()),
            output_tokens: sent.output_limit().unwrap_or(0),
            ..Self::default()
        })
    }
}

/// A server that names no alternatives would make every verdict look certain.
fn token_choices(content: &Json) -> Option<Vec<TokenChoice>> {
    let token = |json: &Json| Some((json["token"].as_str()?.to_owned(), json["logprob"].as_f64()?));
    let choice = |json: &Json| {
        let top = json["top_logprobs"].as_array().filter(|top| !top.is_empty())?;
        Some(TokenChoice { chosen: token(json)?, top: top.iter().filter_map(token).collect() })
    };
    content.as_array()?.iter().map(choice).collect()
}

/// A string, or the text of a list of parts.
fn words(json: &Json) -> String {
    match json {
        Json::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        other => other.as_str().unwrap_or_default().into(),
    }
}

/// An error's own words, wherever this server puts them.
fn complaint(text: &str) -> String {
    let json: Json = serde_json::from_str(text).unwrap_or_default();
    let words = ["/error/message", "/message", "/detail", "/error"].iter().find_map(|at| json.pointer(at)?.as_str());
    excerpt(words.unwrap_or(text))
}

/// Short, and with nothing left to act on a terminal.
pub fn excerpt(text: &str) -> String {
    text.chars().take(400).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

impl Trouble {
    pub fn of_response(status: StatusCode, headers: &HeaderMap, text: &str, sent: &Body) -> Self {
        const TOO_LONG: [&str; 6] =
            ["context length", "context_length", "context size", "context window", "maximum model length", "too long"];
        let complaint = complaint(text);
        let error = anyhow!("{status}: {complaint}");
        let is_too_long = TOO_LONG.iter().any(|words| text.to_lowercase().contains(words));
        let names_limit = ["max_tokens", "completion", "output tokens"].iter().any(|words| complaint.contains(words));
        let avoidable = sent.avoidable(&complaint);
        match status.as_u16() {
            _ if text.contains("insufficient_quota") => Self::Final(error),
            401 => Self::Final(error.context(WANTS_KEY)),
            // OpenAI's way to refuse the log-probabilities of a model that reasons.
            403 if avoidable.contains(&"logprobs") => Self::Avoidable(avoidable),
            403 | 451 => Self::Forbidden(error),
            408 | 409 | 429 | 500.. => Self::Passing(error, retry_after(headers)),
            400 | 422 if sent.has_default_limit && names_limit && avoidable.is_empty() => Self::NoRoom,
            400 | 413 | 422 if is_too_long || status == 413 => {
                Self::Refused(Skip { cause: Skip::PROMPT_TOO_LONG, detail: error.to_string() })
            }
            400 | 422 if !avoidable.is_empty() => Self::Avoidable(avoidable),
            400 | 422 if !sent.is_blamed_by(&complaint) => {
                Self::Refused(Skip { cause: REQUEST_REFUSED, detail: error.to_string() })
            }
            _ => Self::Final(error),
        }
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = |name, unit: f64| Duration::try_from_secs_f64(header(name)?.trim().parse::<f64>().ok()? * unit).ok();
    let until_date = || httpdate::parse_http_date(header("retry-after")?).ok()?.duration_since(SystemTime::now()).ok();
    seconds("retry-after-ms", 1e-3).or(seconds("retry-after", 1.0)).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use rubrium_actors::Sampling;

    use super::*;

    #[test]
    fn milliseconds_go_before_seconds_or_a_date() {
        let wait = |headers: &[(&'static str, &str)]| {
            retry_after(&headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect())
        };
        assert_eq!(wait(&[("retry-after", "3"), ("retry-after-ms", "20")]), Some(Duration::from_millis(20)));
        assert_eq!(wait(&[("retry-after", "1.5")]), Some(Duration::from_millis(1500)));
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3600));
        assert!((3000..=3600).contains(&wait(&[("retry-after", &date)]).unwrap().as_secs()));
        for nonsense in ["-1", "NaN", "soon", "Wed, 21 Oct 2015 07:28:00 GMT"] {
            assert_eq!(wait(&[("retry-after", nonsense)]), None);
        }
    }

    #[test]
    fn each_servers_word_for_a_long_prompt_is_known() {
        let errors = [
            r#"{"error": {"message": "Input is over the limit.", "code": "context_length_exceeded"}}"#,
            r#"{"object": "error", "message": "This model's maximum context length is 8 tokens; lower max_tokens."}"#,
            r#"{"error": {"message": "the request exceeds the available context size, try increasing it"}}"#,
            r#"{"message": "The input (9 tokens) is longer than the model's context length (8 tokens)."}"#,
        ];
        let sent =
            Body::sample("m", Vec::new(), &[], &Sampling { max_tokens: 4.try_into().ok(), ..Sampling::default() }, 0);
        for error in errors {
            let trouble = Trouble::of_response(StatusCode::BAD_REQUEST, &HeaderMap::new(), error, &sent);
            assert!(matches!(trouble, Trouble::Refused(Skip { cause: Skip::PROMPT_TOO_LONG, .. })), "{error}");
        }
    }
}
