//! Turns Ctrl-C and SIGTERM into a checkpoint.

use std::{
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rubrium_actors::Stop;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
    low_level::emulate_default_handler,
};

/// A signal may come twice at once, from the terminal and from a launcher.
const ECHO: Duration = Duration::from_secs(1);

/// Process-wide, since a signal is sent to the process and not to a run.
pub static STOP: LazyLock<Stop> = LazyLock::new(Stop::default);

/// A signal ends the process at once if no run is under way, and so does a second Ctrl-C.
pub fn listen() -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let listen = move || {
        let mut first: Option<Instant> = None;
        for signal in signals.forever() {
            if !STOP.ask() || (signal == SIGINT && first.is_some_and(|first| first.elapsed() > ECHO)) {
                _ = emulate_default_handler(signal);
            } else if first.is_none() {
                first = Some(Instant::now());
                eprintln!("stopping, once a checkpoint is saved; Ctrl-C again stops at once");
            }
        }
    };
    thread::Builder::new().name("signals".into()).spawn(listen)?;
    Ok(())
}
