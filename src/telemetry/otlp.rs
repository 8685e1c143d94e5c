//! OTLP export, as the standard `OTEL_*` variables ask for it. Whatever goes wrong is a warning, and the run goes on.

use std::{
    env,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use opentelemetry_otlp::{MetricExporter, SpanExporter, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    metrics::{SdkMeterProvider, Temporality, data::ResourceMetrics, exporter::PushMetricExporter},
    trace::{self, BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider, SpanData},
};

use super::tls;

/// The usual 2,048 is less than one step's spans.
const QUEUED_SPANS: usize = 32_768;
/// A commit links to each of its episodes, and a call to each batch that it was in.
const LINKS_PER_SPAN: u32 = 4096;
/// At exit, a collector gets this long to accept each batch, and the longer time for them all.
const PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub struct Export {
    pub traces: Option<SdkTracerProvider>,
    pub metrics: Option<SdkMeterProvider>,
    health: Arc<Health>,
}

#[derive(Debug, Default)]
struct Health {
    batches_accepted: AtomicUsize,
    has_warned: AtomicBool,
}

impl Health {
    fn note(&self, sent: OTelSdkResult) -> OTelSdkResult {
        sent.inspect_err(|error| self.warn_once(&error.to_string()))?;
        self.batches_accepted.fetch_add(1, Relaxed);
        Ok(())
    }

    fn warn_once(&self, problem: &str) {
        if !self.has_warned.swap(true, Relaxed) {
            eprintln!("warning: some telemetry did not reach the OTLP collector: {problem}");
        }
    }
}

impl Export {
    pub fn from_environment() -> Self {
        let health = Arc::<Health>::default();
        Self {
            traces: if_wanted("TRACES", || traces(&health)),
            metrics: if_wanted("METRICS", || metrics(&health)),
            health,
        }
    }
}

impl Drop for Export {
    /// The sending is left to threads that are abandoned if the collector stalls.
    fn drop(&mut self) {
        let (busy, done) = mpsc::channel::<()>();
        let in_background = |shut_down: Box<dyn FnOnce() + Send>| {
            let busy = busy.clone();
            thread::spawn(move || (shut_down(), drop(busy)));
        };
        self.traces.take().into_iter().for_each(|traces| in_background(Box::new(move || _ = traces.shutdown())));
        self.metrics.take().into_iter().for_each(|metrics| in_background(Box::new(move || _ = metrics.shutdown())));
        drop(busy);

        let began = Instant::now();
        let mut accepted = self.health.batches_accepted.load(Relaxed);
        while done.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
            let before = std::mem::replace(&mut accepted, self.health.batches_accepted.load(Relaxed));
            if accepted == before || began.elapsed() >= LONGEST_WAIT {
                return self.health.warn_once("it did not answer in time");
            }
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty())
}

fn if_wanted<T>(signal: &str, start: impl FnOnce() -> Result<T>) -> Option<T> {
    let started = is_wanted(signal).and_then(|is_wanted| is_wanted.then(start).transpose());
    started.inspect_err(|error| eprintln!("warning: {} are not exported: {error:#}", signal.to_lowercase())).ok()?
}

fn is_wanted(signal: &str) -> Result<bool> {
    let setting = |name| tls::setting(signal, name).map(|(value, name)| (value.trim().to_lowercase(), name));
    let is_named = match variable(&format!("OTEL_{signal}_EXPORTER")).as_deref() {
        _ if variable("OTEL_SDK_DISABLED").is_some_and(|disabled| disabled == "true") => false,
        None => setting("ENDPOINT").is_some(),
        Some("none") => false,
        Some(names) if names.split(',').any(|name| name.trim() == "otlp") => true,
        Some(other) => bail!("OTEL_{signal}_EXPORTER is `{other}`, but the only exporter is `otlp`"),
    };
    if let Some((protocol, name)) = setting("PROTOCOL").filter(|_| is_named) {
        ensure!(
            protocol == "http/protobuf",
            "{name} is `{protocol}`, but the only protocol is `http/protobuf`, which collectors serve on port 4318"
        );
    }
    Ok(is_named)
}

fn resource() -> Resource {
    let is_named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|attributes| attributes.contains("service.name="));
    if is_named { Resource::builder() } else { Resource::builder().with_service_name("rubrium") }.build()
}

fn traces(health: &Arc<Health>) -> Result<SdkTracerProvider> {
    let exporter = SpanExporter::builder().with_http().with_http_client(tls::client("TRACES")?).build()?;
    let exporter = Watched { exporter, health: health.clone() };
    let (mut batches, mut provider) = (BatchConfigBuilder::default(), SdkTracerProvider::builder());
    if variable("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
        batches = batches.with_max_queue_size(QUEUED_SPANS);
    }
    if variable("OTEL_SPAN_LINK_COUNT_LIMIT").is_none() {
        provider = provider.with_max_links_per_span(LINKS_PER_SPAN);
    }
    let processor = BatchSpanProcessor::builder(exporter).with_batch_config(batches.build()).build();
    Ok(provider.with_resource(resource()).with_span_processor(processor).build())
}

fn metrics(health: &Arc<Health>) -> Result<SdkMeterProvider> {
    let exporter = MetricExporter::builder().with_http().with_http_client(tls::client("METRICS")?).build()?;
    let exporter = Watched { exporter, health: health.clone() };
    Ok(SdkMeterProvider::builder().with_resource(resource()).with_periodic_exporter(exporter).build())
}

/// Notes how the collector answers.
#[derive(Debug)]
struct Watched<E> {
    exporter: E,
    health: Arc<Health>,
}

impl trace::SpanExporter for Watched<SpanExporter> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.health.note(self.exporter.export(batch).await)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

impl PushMetricExporter for Watched<MetricExporter> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.health.note(self.exporter.export(metrics).await)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.exporter.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.exporter.temporality()
    }
}
