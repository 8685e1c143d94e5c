//! Calls a Tinker server, tries again when that may help, and waits for the futures that it returns.

use std::{
    cell::{Cell, OnceCell},
    fmt,
    fs::File,
    io::Write,
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use prost::Message;
use reqwest::{
    Method, RequestBuilder, StatusCode, Url,
    header::{ACCEPT, CONTENT_TYPE, LOCATION},
};
use serde_json::{Value as Json, json};
use tokio::time::sleep;

use super::wire::PROTOBUF;
use crate::http::{self, backoff};

/// SkyRL holds a poll for five minutes before it says to ask again.
const LONGEST_SILENCE: Duration = Duration::from_secs(360);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MOST_REPLY_MIB: usize = 1024;

/// The server has answered, and not with what was asked for.
#[derive(Debug)]
pub struct Refused {
    pub status: StatusCode,
    detail: String,
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server answered {}: {}", self.status.as_u16(), self.detail)
    }
}

impl std::error::Error for Refused {}

impl Refused {
    pub fn status_of(error: &Error) -> Option<u16> {
        error.downcast_ref::<Self>().map(|refused| refused.status.as_u16())
    }
}

pub enum Reply {
    Json(Json),
    Protobuf(Vec<u8>),
}

impl Reply {
    pub fn field(&self, name: &str) -> &Json {
        if let Self::Json(json) = self { &json[name] } else { &Json::Null }
    }

    pub fn text(&self, name: &str) -> Result<String> {
        Ok(self.field(name).as_str().with_context(|| format!("the server's reply has no `{name}`"))?.into())
    }

    pub fn decode<M: Message + Default>(self) -> Result<M> {
        let Self::Protobuf(bytes) = self else { bail!("the server's result is JSON, where protobuf was asked for") };
        M::decode(&*bytes).context("the server's result is unreadable")
    }
}

#[derive(Clone)]
pub struct Address {
    pub url: Url,
    pub key: Option<String>,
}

pub struct Client {
    pub address: Address,
    http: reqwest::Client,
    pub retries: u32,
    /// Since it was last taken.
    pub retried: Cell<usize>,
    /// Why the server was given up on. Later calls then fail at once.
    lost: OnceCell<String>,
}

impl Client {
    pub fn new(address: Address, retries: u32) -> Result<Self> {
        let http = http::client(&address.url).read_timeout(LONGEST_SILENCE).build()?;
        Ok(Self { address, http, retries, retried: Cell::default(), lost: OnceCell::new() })
    }

    /// The key goes to no other host, such as one that holds a download.
    fn request_to(&self, method: Method, url: Url) -> RequestBuilder {
        let key = self.address.key.iter().filter(|_| url.origin() == self.address.url.origin());
        key.fold(self.http.request(method, url.clone()), |request, key| request.header("x-api-key", key))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.request_to(method, http::join(&self.address.url, &format!("api/v1/{path}")))
    }

    pub async fn get(&self, path: &str) -> Result<Reply> {
        self.send(self.request(Method::GET, path)).await
    }

    pub async fn delete(&self, path: &str) -> Result<Reply> {
        self.send(self.request(Method::DELETE, path)).await
    }

    pub async fn post(&self, path: &str, body: &Json) -> Result<Reply> {
        self.send(self.request(Method::POST, path).json(body)).await
    }

    /// Submits work, and waits for its result.
    pub async fn call(&self, path: &str, body: &Json) -> Result<Reply> {
        self.wait(self.post(path, body).await?).await
    }

    pub async fn call_protobuf(&self, path: &str, body: impl Message) -> Result<Reply> {
        let request = self.request(Method::POST, path).header(CONTENT_TYPE, PROTOBUF).body(body.encode_to_vec());
        drop(body);
        self.wait(self.send(request).await?).await
    }

    async fn wait(&self, future: Reply) -> Result<Reply> {
        let body = json!({ "request_id": future.text("request_id")? });
        loop {
            let poll = self.request(Method::POST, "retrieve_future").header(ACCEPT, PROTOBUF).json(&body);
            match self.send(poll).await {
                Ok(reply) if reply.field("type") == "try_again" => {}
                Err(error) if Refused::status_of(&error) == Some(408) => {}
                Ok(reply) if !reply.field("error").is_null() => {
                    bail!(self.refused(StatusCode::BAD_REQUEST, &reply.field("error").to_string()))
                }
                done => return done,
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Each attempt sends the very same bytes. So the server knows a training call again by its `seq_id`, and runs it once.
    async fn send(&self, request: RequestBuilder) -> Result<Reply> {
        self.persist(async || {
            let mut response = request.try_clone().context("the request is malformed")?.send().await?;
            let bytes = http::read(&mut response, MOST_REPLY_MIB).await?;
            if !response.status().is_success() {
                bail!(self.refused(response.status(), &String::from_utf8_lossy(&bytes)));
            } else if response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == PROTOBUF) {
                return Ok(Reply::Protobuf(bytes));
            }
            let json = if bytes.is_empty() { Ok(Json::Null) } else { serde_json::from_slice(&bytes) };
            Ok(Reply::Json(json.map_err(|_| self.refused(response.status(), &String::from_utf8_lossy(&bytes)))?))
        })
        .await
    }

    /// An archive's address is a redirect to the file.
    pub async fn download(&self, path: &str) -> Result<File> {
        self.persist(async || {
            let mut response = self.request(Method::GET, path).send().await?;
            if let Some(location) = response.headers().get(LOCATION) {
                let url = response.url().join(location.to_str()?)?;
                response = self.request_to(Method::GET, url).send().await?;
            }
            if !response.status().is_success() {
                let text = http::read(&mut response, 1).await?;
                bail!(self.refused(response.status(), &String::from_utf8_lossy(&text)));
            }
            let mut file = tempfile::tempfile()?;
            while let Some(chunk) = response.chunk().await? {
                file.write_all(&chunk)?;
            }
            Ok(file)
        })
        .await
    }

    async fn persist<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            ensure!(self.lost.get().is_none(), "{}", self.lost.get().map_or("", String::as_str));
            let error = match attempt().await {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            let is_unreachable = error.is::<reqwest::Error>();
            failures += 1;
            if is_unreachable && failures > self.retries {
                let why = format!("can't reach {}: {}", self.address.url, error.root_cause());
                return Err(anyhow!(self.lost.get_or_init(|| why).clone()));
            } else if failures > self.retries
                || !(is_unreachable || matches!(Refused::status_of(&error), Some(425 | 429 | 500..)))
            {
                return Err(error);
            }
            self.retried.update(|retried| retried + 1);
            let wait = backoff(failures, self.retried.get() as u64);
            tracing::debug!(url = self.address.url.as_str(), "trying again in {wait:.1?}: {}", error.root_cause());
            sleep(wait).await;
        }
    }

    fn refused(&self, status: StatusCode, text: &str) -> Refused {
        let json: Json = serde_json::from_str(text).unwrap_or_default();
        let detail = json["detail"].as_str().or(json.as_str()).unwrap_or(text);
        // Some servers repeat a key in their errors.
        let detail = self.address.key.iter().fold(detail.to_owned(), |detail, key| detail.replace(key, "[key]"));
        Refused { status, detail: detail.chars().take(600).collect() }
    }
}
