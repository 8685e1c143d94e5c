//! Turns each step's metrics into OpenTelemetry gauges.

use std::collections::HashMap;

use opentelemetry::{KeyValue, metrics::Meter};
use tracing::{Event, Subscriber};
use tracing_subscriber::{Layer, layer::Context};

use super::steps;

pub struct Gauges(pub Meter);

impl<S: Subscriber> Layer<S> for Gauges {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (run, metrics) = steps::fields(event);
        let run = [KeyValue::new("rubrium.run", run)];
        for (key, value) in serde_json::from_str::<HashMap<String, Option<f64>>>(&metrics).unwrap_or_default() {
            let gauge = self.0.f64_gauge(format!("rubrium.{}", key.chars().map(allowed).collect::<String>())).build();
            value.into_iter().for_each(|value| gauge.record(value, &run));
        }
    }
}

fn allowed(character: char) -> char {
    match character {
        '/' | '.' => '.',
        _ if character.is_ascii_alphanumeric() => character,
        _ => '_',
    }
}
