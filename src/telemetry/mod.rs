//! Where spans and metrics go, besides the run folder: to an OTLP collector, to standard error, and to Python.

mod gauges;
mod otlp;
mod steps;
mod tls;

use std::io::{self, IsTerminal};

use opentelemetry::{metrics::MeterProvider, trace::TracerProvider};
use rubrium_actors::METRICS_TARGET;
use tracing::Level;
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{Targets, filter_fn},
    fmt::format::FmtSpan,
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use self::{gauges::Gauges, otlp::Export, steps::Steps};

/// Lasts as long as the command, and then sends what is left.
pub struct Telemetry {
    _export: Export,
}

pub fn start() -> Telemetry {
    let export = Export::from_environment();
    let mut layers = Vec::new();
    if let Ok(filter) = EnvFilter::try_from_env("RUBRIUM_LOG") {
        let logger = tracing_subscriber::fmt::layer().with_span_events(FmtSpan::CLOSE);
        layers.push(logger.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).with_filter(filter).boxed());
    }
    if let Some(traces) = &export.traces {
        let spans = tracing_opentelemetry::layer().with_tracer(traces.tracer("rubrium"));
        let spans = spans.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
        // Other crates' spans and events would include the exporter's own requests.
        let ours = filter_fn(|site| site.is_span() && site.target().starts_with("rubrium"));
        layers.push(spans.with_context_activation(false).with_filter(ours).boxed());
    }
    let steps = Targets::new().with_target(METRICS_TARGET, Level::INFO);
    layers.extend(Steps::from_environment().map(|file| file.with_filter(steps.clone()).boxed()));
    if let Some(metrics) = &export.metrics {
        layers.push(Gauges(metrics.meter("rubrium")).with_filter(steps).boxed());
    }
    if !layers.is_empty() {
        // A program that has a subscriber of its own keeps it.
        _ = tracing_subscriber::registry().with(layers).try_init();
    }
    Telemetry { _export: export }
}
