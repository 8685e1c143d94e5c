//! The run folder's trace, in Chrome's format. It keeps every nth step, and doubles n whenever it grows too large.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::visit::Visit;
use crate::{
    run_folder::{TRACE, TraceArgs, TraceEvent, replace_file},
    runtime::clock::Clock,
    telemetry::timing::Period,
};

const MOST_BYTES: usize = 16 << 20;
/// A step with more than this keeps only its first episodes, so that there is always room for several steps.
const MOST_STEP_BYTES: usize = 4 << 20;
const MOST_EVALUATION_BYTES: usize = 256 << 10;
/// Perfetto wants each thread's number to be unique among all processes.
const TRACKS_PER_SLOT: usize = 10_000;
const SEPARATOR: &str = ",\n";

pub(super) struct Trace {
    path: PathBuf,
    clock: Clock,
    /// What the file holds: steps, each with events that each follow a separator.
    kept: Vec<(u64, Vec<u8>)>,
    pub stride: u64,
}

impl Trace {
    /// Keeps the whole events that the file has, of the steps for which `is_done` holds.
    pub fn open(folder: &Path, clock: Clock, stride: u64, is_done: impl Fn(u64, bool) -> bool) -> Result<Self> {
        let mut trace = Self { path: folder.join(TRACE), clock, kept: Vec::new(), stride: stride.max(1) };
        for line in fs::read(&trace.path).unwrap_or_default().split(|&byte| byte == b'\n') {
            let line = line.strip_suffix(b",").unwrap_or(line);
            match serde_json::from_slice(line) {
                Ok(TraceEvent { args: TraceArgs { step, held_out, .. }, .. }) if is_done(step, held_out) => {
                    trace.keep(step, &[SEPARATOR.as_bytes(), line].concat());
                }
                _ => {}
            }
        }
        trace.rewrite()?;
        Ok(trace)
    }

    /// Adds a step's episodes with their commit or, with no commit, those of its evaluation.
    pub fn add(&mut self, step: u64, visits: &[Visit], commit: Option<Period>) -> Result<()> {
        if !step.is_multiple_of(self.stride) {
            return Ok(());
        }
        let most = if commit.is_some() { MOST_STEP_BYTES } else { MOST_EVALUATION_BYTES };
        let args = TraceArgs { step, held_out: commit.is_none(), ..TraceArgs::default() };
        let mut lines = Vec::new();
        for visit in visits {
            let before = lines.len();
            self.events(visit, args.clone()).iter().try_for_each(|event| write(&mut lines, event))?;
            if lines.len() > most {
                lines.truncate(before);
                break;
            }
        }
        if let Some(commit) = commit {
            write(&mut lines, &label(1, "commits", args.clone()))?;
            write(&mut lines, &TraceEvent { pid: 1, tid: 1, ..self.event("commit", "commit", commit, args) })?;
        }

        let was_empty = self.bytes() == 0;
        self.keep(step, &lines);
        if !was_empty && self.bytes() <= MOST_BYTES {
            return self.append(&lines);
        }
        while self.bytes() > MOST_BYTES {
            self.stride *= 2;
            self.kept.retain(|(step, _)| step.is_multiple_of(self.stride));
        }
        self.rewrite()
    }

    /// Closes the array. Perfetto does without that, but a JSON parser doesn't.
    pub fn finish(&self) -> Result<()> {
        self.append(b"\n]\n")
    }

    /// Each slot is a process, with its nested episodes. Events that overlap in time lie on different tracks.
    fn events<'a>(&self, visit: &'a Visit, args: TraceArgs<'a>) -> Vec<TraceEvent<'a>> {
        let args = TraceArgs { slot: visit.slot, ..args };
        let of_task = |visit: &'a Visit| TraceArgs { task: Some(visit.task.id.as_str().into()), ..args.clone() };
        let episode = |visit: &'a Visit| {
            let dropped = visit.dropped().map(|(_, skip)| skip.cause.into());
            self.event("episode", "episode", visit.period, TraceArgs { dropped, ..of_task(visit) })
        };
        let (mut firings, mut calls) = (Vec::new(), Vec::new());
        let nested = visit.nested.iter().flat_map(|nested| nested.timings().map(move |timing| (Some(nested), timing)));
        for (nested, (node, timing)) in visit.timings().map(|timing| (None, timing)).chain(nested) {
            let args = nested.map_or_else(|| args.clone(), of_task);
            let queue_seconds = (!timing.calls.is_empty()).then(|| timing.queued().as_secs_f64());
            firings.push(self.event("firing", node, timing.period, TraceArgs { queue_seconds, ..args.clone() }));
            for call in &timing.calls {
                let [whole, worked] = call.periods(timing.period.end);
                let queue_seconds = Some((worked.start - whole.start).as_secs_f64());
                calls.push(self.event(
                    "model",
                    &call.model,
                    whole,
                    TraceArgs { node: Some(node.into()), queue_seconds, ..args.clone() },
                ));
            }
        }

        let pid = visit.slot + 2;
        let mut events = vec![label(pid, "episodes", args.clone())];
        let mut first_track = pid * TRACKS_PER_SLOT;
        for mut layer in [vec![episode(visit)], visit.nested.iter().map(episode).collect(), firings, calls] {
            layer.sort_by_key(|event| (event.ts, event.dur));
            let mut free_at: Vec<u64> = Vec::new();
            for event in layer {
                let track = free_at.iter().position(|&free| free <= event.ts).unwrap_or(free_at.len());
                free_at.resize(free_at.len().max(track + 1), 0);
                free_at[track] = event.ts + event.dur;
                events.push(TraceEvent { pid, tid: first_track + track, ..event });
            }
            first_track += free_at.len();
        }
        events
    }

    fn event<'a>(&self, cat: &'static str, name: &'a str, period: Period, args: TraceArgs<'a>) -> TraceEvent<'a> {
        let [ts, end] = [period.start, period.end].map(|instant| self.clock.at(instant).as_micros() as u64);
        TraceEvent { name: name.into(), cat: cat.into(), ph: "X".into(), ts, dur: end - ts, pid: 0, tid: 0, args }
    }

    fn keep(&mut self, step: u64, lines: &[u8]) {
        match self.kept.last_mut() {
            Some((last, held)) if *last == step => held.extend(lines),
            _ => self.kept.push((step, lines.into())),
        }
    }

    fn bytes(&self) -> usize {
        self.kept.iter().map(|(_, lines)| lines.len()).sum()
    }

    fn append(&self, lines: &[u8]) -> Result<()> {
        let written =
            File::options().append(true).create(true).open(&self.path).and_then(|mut file| file.write_all(lines));
        written.with_context(|| format!("can't write {}", self.path.display()))
    }

    fn rewrite(&self) -> Result<()> {
        let mut text = self.kept.iter().map(|(_, lines)| lines.as_slice()).collect::<Vec<_>>().concat();
        // The bracket takes the place of the first comma.
        text.splice(..text.len().min(1), *b"[");
        replace_file(&self.path, &text).with_context(|| format!("can't write {}", self.path.display()))
    }
}

fn label<'a>(pid: usize, name: &'a str, args: TraceArgs<'a>) -> TraceEvent<'a> {
    let args = TraceArgs { name: Some(name.into()), ..args };
    TraceEvent {
        name: "process_name".into(),
        cat: "__metadata".into(),
        ph: "M".into(),
        ts: 0,
        dur: 0,
        pid,
        tid: 0,
        args,
    }
}

fn write(lines: &mut Vec<u8>, event: &TraceEvent) -> Result<()> {
    lines.extend(SEPARATOR.as_bytes());
    Ok(serde_json::to_writer(lines, event)?)
}
