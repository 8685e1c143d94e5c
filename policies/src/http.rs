//! What the clients of all servers share: where a request and a key may go, and how long to wait after a failure.

use std::{env, fmt, net::IpAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use reqwest::{ClientBuilder, Response, Url, redirect};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The cause of a skip, where a server has failed a call.
pub const SERVER_FAILED: &str = "server_failed";

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// The scenario is saved with the run, so none of these messages may repeat what could be a key.
pub fn parse_url(written: &str, example: &str) -> Result<Url> {
    let url = Url::parse(written).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.with_context(|| format!("`url` must be an address such as {example}"))?;
    rubrium_actors::ensure_no_secret(&url)?;
    Ok(url)
}

pub fn join(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{path}", base.path().trim_end_matches('/')));
    url
}

/// A hosted service, and the environment variables that its own client reads.
pub struct Service {
    pub url: &'static str,
    pub url_variable: &'static str,
    pub key_variable: &'static str,
}

impl Service {
    /// Unless the scenario names a variable, the service's goes only where it was meant to, or stays on this machine.
    pub fn key(&self, key_env: Option<&str>, url: &Url) -> Result<Option<String>> {
        if let Some(name) = key_env {
            return variable(name).map(Some).with_context(|| format!("the environment variable {name} is not set"));
        }
        let is_hosted = url.as_str() == self.url;
        let meant_for = Url::parse(&variable(self.url_variable).unwrap_or(self.url.into()));
        let is_meant = is_hosted || meant_for.is_ok_and(|meant| meant.origin() == url.origin());
        let key = variable(self.key_variable).filter(|_| is_meant || is_loopback(url));
        ensure!(key.is_some() || !is_hosted, "set {}, or give another `url`", self.key_variable);
        Ok(key)
    }
}

pub fn client(url: &Url) -> ClientBuilder {
    // Each call in flight holds a socket, and a shell allows 1,024 files or fewer until asked for more.
    _ = rlimit::increase_nofile_limit(1 << 16);
    // A redirect would take the prompts somewhere that the scenario never named.
    let client = ClientBuilder::new().redirect(redirect::Policy::none()).connect_timeout(Duration::from_secs(10));
    if is_loopback(url) { client.no_proxy() } else { client }
}

/// A reply has more than this many MiB.
#[derive(Debug)]
pub struct TooLong(usize);

impl fmt::Display for TooLong {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "its reply is over {} MiB", self.0)
    }
}

pub async fn read(response: &mut Response, most_mib: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend(chunk);
        ensure!(bytes.len() <= most_mib << 20, TooLong(most_mib));
    }
    Ok(bytes)
}

/// Doubles each time. It is cut by up to half, so that calls that failed together don't return together.
pub fn backoff(failures: u32, seed: u64) -> Duration {
    let share = xxh3_64_with_seed(&failures.to_le_bytes(), seed) as f64 / u64::MAX as f64;
    (FIRST_WAIT * (1 << (failures - 1).min(16))).min(LONGEST_WAIT).mul_f64(1.0 - share / 2.0)
}
