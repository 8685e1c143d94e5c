//! Calls a server within its limits, and tries again when that may help.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use reqwest::{Method, StatusCode, Url, header::HeaderMap};
use rubrium_actors::{Failure, Request, Skip, Usage};
use serde_json::{Map, Value as Json};
use tokio::{sync::Semaphore, time::sleep};

use super::{
    body::{Body, LOGPROBS},
    pace::Pace,
    reply::{Finish, REQUEST_REFUSED, Reply, Trouble, WANTS_KEY, estimate_tokens},
    spec::{OpenAiSpec, Price},
    thinking::{self, Habits},
};
use crate::http::{self, SERVER_FAILED, TooLong, backoff};

const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(300);
const MOST_REPLY_MIB: usize = 16;

pub struct Client {
    pub url: Url,
    pub extra: Map<String, Json>,
    http: reqwest::Client,
    key: Option<String>,
    slots: Semaphore,
    requests: Pace,
    tokens: Pace,
    retries: u32,
    price: Price,
    /// The fields that this server has turned down.
    refused: RefCell<HashSet<&'static str>>,
    /// Whether it says why a reply ended. If it does, a reply with no reason was broken off.
    gives_reasons: Cell<bool>,
    pub habits: Habits,
}

impl Client {
    pub fn new(spec: &OpenAiSpec) -> Result<Self> {
        let url = spec.url()?;
        Ok(Self {
            http: http::client(&url).timeout(Duration::from_secs_f64(spec.timeout)).build()?,
            key: spec.key(&url)?,
            url,
            extra: spec.extra.clone(),
            slots: Semaphore::new(spec.concurrency.get()),
            requests: Pace::new(spec.requests_per_minute),
            tokens: Pace::new(spec.tokens_per_minute),
            retries: spec.retries,
            price: spec.price.unwrap_or_default(),
            refused: RefCell::default(),
            gives_reasons: Cell::default(),
            habits: Habits::new(),
        })
    }

    /// What the server says that it offers. Not every server says.
    pub async fn models(&self) -> Result<Vec<Json>> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            match self.exchange(Method::GET, "models", None).await {
                Ok((status, _, text)) if attempt > self.retries || !(status.is_server_error() || status == 429) => {
                    let listing: Json = serde_json::from_str(&text).unwrap_or_default();
                    return Ok(listing["data"].as_array().cloned().unwrap_or_default());
                }
                // A wrong address should be known in seconds.
                Err(error) if attempt > self.retries.min(2) => {
                    return Err(anyhow!("{}", error.root_cause()).context(format!("can't reach {}", self.url)));
                }
                _ => sleep(backoff(attempt, 0)).await,
            }
        }
    }

    /// Asks a small question to learn the server's ways, and returns the name that it gives its model.
    pub async fn try_out(&self, model: &str) -> Result<String> {
        let ask = async |thinking| {
            let tried = self.persist(None, |_| Ok(Body::trial(model, thinking)), |_, reply| Ok(reply)).await;
            let failed = || format!("a trial call to `{model}` at {} failed", self.url);
            tried.map_err(Failure::into_error).with_context(failed)
        };
        let reply = ask(None).await?;
        self.gives_reasons.set(reply.finish != Finish::Unsaid);
        if reply.finish == Finish::Cut && !self.habits.thinks(None) {
            self.habits.suspect_open_thinking();
        }
        if self.habits.thinks(None) {
            ask(Some(false)).await?;
            let room = thinking::ROOM;
            eprintln!("`{model}` thinks before it answers: it gets {room} tokens for that, unless `max_tokens` is set");
        }
        Ok(reply.model)
    }

    /// `body` is told how many replies `read` has turned down so far.
    pub async fn complete<T>(
        &self,
        request: &Request,
        body: impl Fn(u32) -> Result<Body>,
        read: impl Fn(&Body, Reply) -> Result<T>,
    ) -> Result<T, Failure> {
        self.persist(Some(request), body, read).await
    }

    async fn persist<T>(
        &self,
        request: Option<&Request>,
        body: impl Fn(u32) -> Result<Body>,
        read: impl Fn(&Body, Reply) -> Result<T>,
    ) -> Result<T, Failure> {
        let spend = |usage| request.iter().for_each(|request| request.spend(usage));
        let (mut failed, mut unreadable, mut is_limited, mut was_too_long) = (0, 0, true, false);
        loop {
            let slot = self.slots.acquire().await?;
            // Built only now, so that the thousands of calls that wait hold no prompts.
            let mut body = body(unreadable)?;
            let had_room = self.habits.thinks(body.thinking);
            self.prepare(&mut body, is_limited);
            if was_too_long {
                // They make long thinking hundreds of times longer.
                body.adapt(&LOGPROBS.into());
            }
            let estimate = estimate_tokens(&body.text());
            self.requests.take(1).await;
            self.tokens.take(estimate).await;
            if request.is_some_and(|request| request.episode.budget.is_spent()) {
                return Err(Failure::skip(Skip::OVER_BUDGET, "run.max_cost is spent"));
            }
            spend(Usage { began: Some(tokio::time::Instant::now()), ..Usage::default() });
            let sent = self.send(&body).await;
            drop(slot);

            if let Ok(reply) = &sent {
                spend(self.usage(reply));
                self.tokens.owe(reply.prompt_tokens.saturating_add(reply.output_tokens).saturating_sub(estimate));
            }
            // A trial asks only whether the server answers.
            let sent = if request.is_some() { sent.and_then(|reply| self.finished(reply)) } else { sent };

            let (cause, error, wait) = match sent {
                Ok(Reply { finish: Finish::Cut, .. })
                    if body.has_default_limit && !had_room && self.habits.thinks(body.thinking) =>
                {
                    spend(Usage { retries: 1, ..Usage::default() });
                    continue;
                }
                Ok(reply) => {
                    let error = match read(&body, reply) {
                        Ok(value) => return Ok(value),
                        Err(error) => error.context("the reply is no verdict"),
                    };
                    unreadable += 1;
                    (Skip::UNREADABLE_VERDICT, error, Duration::ZERO)
                }
                Err(Trouble::NoRoom) => {
                    is_limited = false;
                    continue;
                }
                Err(Trouble::Forbidden(error)) if request.is_some() && self.admits_others(&body, spend).await => {
                    return Err(Failure::skip(REQUEST_REFUSED, error.to_string()));
                }
                Err(Trouble::Forbidden(error)) => return Err(error.context(WANTS_KEY).into()),
                Err(Trouble::Passing(error, asked)) => {
                    failed += 1;
                    was_too_long |= error.is::<TooLong>();
                    let wait = backoff(failed, request.map_or(0, Request::seed));
                    (SERVER_FAILED, error, asked.map_or(wait, |asked| asked.min(LONGEST_ASKED_WAIT)))
                }
                Err(Trouble::Avoidable(fields)) if !fields.iter().any(|field| self.extra.contains_key(*field)) => {
                    self.refused.borrow_mut().extend(fields);
                    continue;
                }
                Err(Trouble::Avoidable(fields)) => {
                    return Err(anyhow!("the server refuses {}", fields.join(", ")).into());
                }
                Err(Trouble::Refused(skip)) => return Err(skip.into()),
                Err(Trouble::Final(error)) => return Err(error.into()),
            };
            drop(body);
            if failed + unreadable > self.retries {
                // Only the judge's own replies can make a criterion unreadable: an outage must not reject one.
                let cause = if failed > unreadable { SERVER_FAILED } else { cause };
                return Err(Failure::skip(cause, format!("{error:#} (tried {} times)", failed + unreadable)));
            }
            spend(Usage { retries: 1, ..Usage::default() });
            tracing::debug!(url = self.url.as_str(), "trying again in {wait:.1?}: {error:#}");
            sleep(wait).await;
        }
    }

    fn prepare(&self, body: &mut Body, is_limited: bool) {
        if !is_limited {
            body.drop_limit();
        } else if body.has_default_limit && self.habits.thinks(body.thinking) {
            body.raise_limit(thinking::ROOM);
        }
        body.extend(&self.extra);
        body.adapt(&self.refused.borrow());
    }

    /// Lets a reply through only if the model or a limit on its length ended it.
    fn finished(&self, reply: Reply) -> Result<Reply, Trouble> {
        let broken = |why: &str| Trouble::Passing(anyhow!("its reply was broken off: {why}"), None);
        match &reply.finish {
            Finish::Refused(words) => {
                Err(Trouble::Refused(Skip { cause: REQUEST_REFUSED, detail: format!("it refused to reply: {words}") }))
            }
            Finish::Broken(reason) => Err(broken(reason)),
            Finish::Unsaid if self.gives_reasons.get() => Err(broken("it has no `finish_reason`")),
            _ => Ok(reply),
        }
    }

    /// Tells a flagged prompt from a barred key, by asking something harmless.
    async fn admits_others(&self, barred: &Body, spend: impl Fn(Usage)) -> bool {
        let mut body = Body::trial(barred.fields["model"].as_str().unwrap_or_default(), Some(false));
        self.prepare(&mut body, true);
        let _slot = self.slots.acquire().await;
        self.requests.take(1).await;
        let sent = self.send(&body).await.inspect(|reply| spend(self.usage(reply)));
        !matches!(sent, Err(Trouble::Forbidden(_)))
    }

    fn usage(&self, reply: &Reply) -> Usage {
        let Price { input, output, cached_input } = self.price;
        let cached = reply.cached_tokens.min(reply.prompt_tokens);
        let cost = (reply.prompt_tokens - cached) as f64 * input
            + cached as f64 * cached_input.unwrap_or(input)
            + reply.output_tokens as f64 * output;
        Usage { cost: cost / 1e6, ..Usage::tokens(reply.prompt_tokens, reply.output_tokens) }
    }

    async fn send(&self, body: &Body) -> Result<Reply, Trouble> {
        let passing = |error| Trouble::Passing(error, None);
        let (status, headers, text) =
            self.exchange(Method::POST, "chat/completions", Some(body)).await.map_err(passing)?;
        let mut reply = match status.is_success() {
            true => Reply::parse(&text, body).map_err(passing)?,
            false => Reply::in_error(&text, body).ok_or_else(|| Trouble::of_response(status, &headers, &text, body))?,
        };
        if reply.finish == Finish::Unsaid && body.output_limit().is_some_and(|most| reply.output_tokens >= most) {
            reply.finish = Finish::Cut;
        }
        self.habits.set_apart(&mut reply, body.thinking);
        Ok(reply)
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Option<&Body>,
    ) -> Result<(StatusCode, HeaderMap, String)> {
        let mut request = self.http.request(method, http::join(&self.url, path));
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        if let Some(body) = body {
            request = request.json(&body.fields);
        }
        let mut response = request.send().await?;
        let mut text = String::from_utf8_lossy(&http::read(&mut response, MOST_REPLY_MIB).await?).into_owned();
        // Some servers repeat a key in their errors. A short one is a placeholder, and may well be a word.
        if let Some(key) = self.key.as_ref().filter(|key| key.len() >= 12 || !response.status().is_success()) {
            text = text.replace(key, "[key]");
        }
        Ok((response.status(), response.headers().clone(), text))
    }
}
