//! One Python process. It talks on a socket, so nothing that it prints is in the way, and it ends when that closes.
//!
//! Plain threads do the reading and writing, since it is started before there is a runtime.

use std::{
    collections::HashMap,
    io::{self, BufReader, Write},
    net::Shutdown,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{self, Command},
    sync::{Arc, Mutex, MutexGuard, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value as Json, json};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::protocol::{self, Event, MOST_BYTES};

const START: &str = include_str!("../../../python/rubrium/_start.py");
/// Each after those that it imports.
const MODULES: [(&str, &str); 6] = [
    ("rubrium", include_str!("../../../python/rubrium/__init__.py")),
    ("rubrium._calls", include_str!("../../../python/rubrium/_calls.py")),
    ("rubrium._keeper", include_str!("../../../python/rubrium/_keeper.py")),
    ("rubrium._schema", include_str!("../../../python/rubrium/_schema.py")),
    ("rubrium._tools", include_str!("../../../python/rubrium/_tools.py")),
    ("rubrium._worker", include_str!("../../../python/rubrium/_worker.py")),
];
/// Its keeper ends it sooner than this.
const TIME_TO_END: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Calls {
    begun: u64,
    listeners: HashMap<u64, UnboundedSender<Event>>,
    is_over: bool,
    /// What was wrong with the last thing that it said.
    error: Option<String>,
}

pub struct Child {
    process: Mutex<process::Child>,
    socket: UnixStream,
    outbox: mpsc::Sender<String>,
    calls: Arc<Mutex<Calls>>,
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().expect("nothing panics with the lock held")
}

impl Child {
    /// Waits for it to load the file that `setup` names. Also returns what it says of that file.
    pub fn start(interpreter: &str, setup: &Json, patience: Duration) -> Result<(Self, Json)> {
        let (socket, theirs) = UnixStream::pair()?;
        // In a group of its own, so that Ctrl-C leaves it able to clear up.
        let process = Command::new(interpreter)
            .args(["-u", "-c", START])
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr())
            .process_group(0)
            .spawn()
            .with_context(|| format!("can't start the `interpreter`, {interpreter}"))?;
        let (mut reader, mut writer) = (BufReader::new(socket.try_clone()?), socket.try_clone()?);
        let (outbox, lines) = mpsc::channel::<String>();
        thread::spawn(move || lines.iter().try_for_each(|line| writer.write_all(line.as_bytes())));
        let child = Self { process: process.into(), socket, outbox, calls: Arc::default() };

        let (started, began) = (Instant::now(), json!([MODULES, setup]));
        child.send(&began);
        child.socket.set_read_timeout(Some(patience))?;
        let loaded = match protocol::read(&mut reader, MOST_BYTES)? {
            Some((_, Event::Returned { value, .. })) => value,
            Some((_, Event::Raised(text) | Event::Skipped(text))) => bail!("{text}"),
            _ if started.elapsed() >= patience => bail!("it was still loading after {patience:?}"),
            _ => return Err(child.end()),
        };
        child.socket.set_read_timeout(None)?;
        let calls = child.calls.clone();
        thread::spawn(move || listen(reader, &calls));
        Ok((child, loaded))
    }

    pub fn send(&self, message: &Json) {
        // If it has gone, its calls hear of that from `listen`.
        _ = self.outbox.send(format!("{message}\n"));
    }

    /// Numbers a call and sends it. Its events stop if the process does.
    pub fn call(&self, message: &mut Json) -> UnboundedReceiver<Event> {
        let (listener, events) = unbounded_channel();
        let mut calls = lock(&self.calls);
        if !calls.is_over {
            calls.begun += 1;
            let number = calls.begun;
            calls.listeners.insert(number, listener);
            message["call"] = number.into();
            self.send(message);
        }
        events
    }

    pub fn is_over(&self) -> bool {
        lock(&self.calls).is_over
    }

    /// Hangs up, waits for it to end, and says how it did.
    pub fn end(&self) -> anyhow::Error {
        lock(&self.calls).is_over = true;
        _ = self.socket.shutdown(Shutdown::Both);
        let (mut process, asked) = (lock(&self.process), Instant::now());
        while matches!(process.try_wait(), Ok(None)) && asked.elapsed() < TIME_TO_END {
            thread::sleep(Duration::from_millis(2));
        }
        _ = process.kill();
        match (&lock(&self.calls).error, process.wait().ok().and_then(|status| status.code())) {
            (Some(error), _) => anyhow!("{error}"),
            (_, Some(code @ 129..=192)) => anyhow!("the Python process was killed by signal {}", code - 128),
            (_, Some(code)) => anyhow!("the Python process exited with status {code}"),
            (_, None) => anyhow!("the Python process was killed"),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.end();
    }
}

fn listen(mut reader: BufReader<UnixStream>, calls: &Mutex<Calls>) {
    let error = loop {
        match protocol::read(&mut reader, MOST_BYTES) {
            Ok(Some((call, event))) => {
                let (mut calls, is_last) = (lock(calls), !matches!(event, Event::Asked { .. }));
                calls.listeners.get(&call).map(|listener| listener.send(event));
                if is_last {
                    calls.listeners.remove(&call);
                }
            }
            Ok(None) => break None,
            Err(error) => break Some(format!("{error:#}")),
        }
    };
    *lock(calls) = Calls { is_over: true, error, ..Calls::default() };
}
