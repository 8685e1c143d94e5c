//! A served model's options, and where its key comes from.

use std::{env, num::NonZeroUsize, path::PathBuf};

use anyhow::{Context, Result};
use reqwest::Url;
use rubrium_actors::broken;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::http::{self, Service, variable};

const OPENAI: Service =
    Service { url: "https://api.openai.com/v1", url_variable: "OPENAI_BASE_URL", key_variable: "OPENAI_API_KEY" };

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OpenAiSpec {
    url: Option<String>,
    /// May be left out if the server has only one.
    pub(super) model: Option<String>,
    /// The environment variable that holds the key.
    key_env: Option<String>,
    pub(super) concurrency: NonZeroUsize,
    pub(super) requests_per_minute: Option<NonZeroUsize>,
    pub(super) tokens_per_minute: Option<NonZeroUsize>,
    /// Seconds for one attempt.
    pub(super) timeout: f64,
    pub(super) retries: u32,
    pub(super) price: Option<Price>,
    pub(super) cache: CacheChoice,
    /// More fields for every request, such as `reasoning_effort`.
    pub(super) extra: Map<String, Json>,
}

impl Default for OpenAiSpec {
    fn default() -> Self {
        Self {
            url: None,
            model: None,
            key_env: None,
            concurrency: NonZeroUsize::new(32).expect("not zero"),
            requests_per_minute: None,
            tokens_per_minute: None,
            timeout: 180.0,
            // An episode may need hundreds of calls. With 3 in 10 failing, this loses one call in six million.
            retries: 12,
            price: None,
            cache: CacheChoice::Switch(true),
            extra: Map::new(),
        }
    }
}

/// For a million tokens.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    /// Input that the server says it had cached.
    pub cached_input: Option<f64>,
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "must be true, false or { path = \"FOLDER\" }")]
pub enum CacheChoice {
    Switch(bool),
    Folder { path: PathBuf },
}

impl CacheChoice {
    pub fn folder(&self) -> Result<Option<PathBuf>> {
        let home = || variable("XDG_CACHE_HOME").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".cache")));
        Ok(match self {
            Self::Switch(false) => None,
            Self::Switch(true) => {
                Some(home().context("there is no home folder; set `cache`")?.join("rubrium/verdicts"))
            }
            Self::Folder { path } => Some(path.clone()),
        })
    }
}

fn parse_url(written: &str) -> Result<Url> {
    let mut url = http::parse_url(written, "http://localhost:8000/v1")?;
    let path = url.path().trim_end_matches('/').trim_end_matches("/chat/completions").to_owned();
    url.set_path(if url.path() == "/" { "/v1" } else { &path });
    Ok(url)
}

impl OpenAiSpec {
    pub(super) fn check(&self) -> Vec<String> {
        let Price { input, output, cached_input } = self.price.unwrap_or_default();
        let rules = [
            (self.timeout > 0.0 && self.timeout <= 86_400.0, "`timeout` must be above 0 and at most a day's seconds"),
            (input.min(output).min(cached_input.unwrap_or(0.0)) >= 0.0, "a `price` can't be negative"),
            (self.concurrency.get() <= 65_536, "`concurrency` can be at most 65536"),
            (
                ["messages", "stream", "n"].iter().all(|key| !self.extra.contains_key(*key)),
                "`extra` can't set `messages`, `stream` or `n`",
            ),
        ];
        broken(rules)
            .into_iter()
            .chain(self.url.iter().filter_map(|url| Some(parse_url(url).err()?.to_string())))
            .collect()
    }

    /// What `calls` that took `seconds` alone take when other calls keep every slot in use.
    pub fn seconds_when_full(&self, calls: usize, seconds: f64) -> f64 {
        seconds * calls as f64 / calls.next_multiple_of(self.concurrency.get()).max(1) as f64
    }

    /// The least time that its limits for each minute allow.
    pub fn seconds_at_its_rates(&self, calls: f64, tokens: f64) -> f64 {
        let seconds =
            |amount: f64, limit: Option<NonZeroUsize>| limit.map_or(0.0, |limit| 60.0 * amount / limit.get() as f64);
        seconds(calls, self.requests_per_minute).max(seconds(tokens, self.tokens_per_minute))
    }

    pub(super) fn url(&self) -> Result<Url> {
        parse_url(&self.url.clone().or(variable(OPENAI.url_variable)).unwrap_or(OPENAI.url.into()))
    }

    pub(super) fn key(&self, url: &Url) -> Result<Option<String>> {
        OPENAI.key(self.key_env.as_deref(), url)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_be_written_as_any_servers_manual_has_it() {
        for written in ["http://h:8000", "http://h:8000/", "http://h:8000/v1/", "http://h:8000/v1/chat/completions"] {
            assert_eq!(parse_url(written).unwrap().as_str(), "http://h:8000/v1");
        }
        assert_eq!(parse_url("https://h/a/b?api-version=1").unwrap().as_str(), "https://h/a/b?api-version=1");
        for written in ["localhost:8000", "https://me:hunter2@h/v1", "https://h/v1?api_key=hunter2"] {
            assert!(!parse_url(written).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
