//! Tells the Python package of each step, through a file that all of a sweep's processes add to.

use std::{env, fmt::Debug, fs::File, io::Write};

use serde_json::Value as Json;
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context};

pub struct Steps(File);

impl Steps {
    pub fn from_environment() -> Option<Self> {
        File::options().append(true).open(env::var_os("RUBRIUM_STEPS")?).ok().map(Self)
    }
}

impl<S: Subscriber> Layer<S> for Steps {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (run, metrics) = fields(event);
        // In one write, so that lines don't mix.
        _ = (&self.0).write_all(format!("[{},{metrics}]\n", Json::from(run)).as_bytes());
    }
}

/// A step's run folder, and its metrics in JSON.
pub fn fields(event: &Event<'_>) -> (String, String) {
    let (mut run, mut metrics) = (String::new(), String::new());
    event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
        "run" => run = format!("{value:?}"),
        "metrics" => metrics = format!("{value:?}"),
        _ => {}
    });
    (run, metrics)
}
