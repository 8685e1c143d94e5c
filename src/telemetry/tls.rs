//! The `OTEL_*` variables for certificates, which the exporter leaves to its HTTP client.

use std::{env, fs, thread, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT;
use reqwest::{Certificate, Identity, blocking::Client};

/// The value and the name of a signal's own variable, or else of the one for all signals.
pub fn setting(signal: &str, name: &str) -> Option<(String, String)> {
    let names = [format!("OTEL_EXPORTER_OTLP_{signal}_{name}"), format!("OTEL_EXPORTER_OTLP_{name}")];
    names.into_iter().find_map(|name| Some((env::var(&name).ok().filter(|value| !value.trim().is_empty())?, name)))
}

pub fn client(signal: &str) -> Result<Client> {
    let file = |name| {
        let read =
            |(path, name): (String, String)| fs::read(&path).with_context(|| format!("{name}: can't read {path}"));
        setting(signal, name).map(read).transpose()
    };
    let timeout = setting(signal, "TIMEOUT").and_then(|(milliseconds, _)| milliseconds.parse().ok());
    let mut client =
        Client::builder().timeout(timeout.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis));
    if let Some(pem) = file("CERTIFICATE")? {
        let trusted = Certificate::from_pem_bundle(&pem).unwrap_or_default();
        ensure!(!trusted.is_empty(), "the file of OTEL_EXPORTER_OTLP_CERTIFICATE holds no certificate in PEM");
        client = client.tls_certs_only(trusted);
    }
    let own: Vec<Vec<u8>> = [file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?].into_iter().flatten().collect();
    if !own.is_empty() {
        let identity = Identity::from_pem(&own.join(&b'\n'));
        client = client
            .identity(identity.context("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY must be a pair in PEM")?);
    }
    // A blocking client can't be built on a thread that runs async tasks.
    Ok(thread::spawn(|| client.build()).join().map_err(|_| anyhow!("the HTTP client panicked"))??)
}
