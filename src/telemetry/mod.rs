//! Where spans and logs go.

use std::io::{self, IsTerminal};

use tracing_subscriber::{EnvFilter, fmt::format::FmtSpan};

/// Lasts as long as the command.
pub struct Telemetry;

pub fn start() -> Telemetry {
    if let Ok(filter) = EnvFilter::try_from_env("RUBRIUM_LOG") {
        let logger = tracing_subscriber::fmt().with_env_filter(filter).with_span_events(FmtSpan::CLOSE);
        _ = logger.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).try_init();
    }
    Telemetry
}
