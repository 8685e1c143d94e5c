//! When each node fired, in a few of the steps that `trace.json` has.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    logs::{TRACE, for_each_line},
    sample::Spaced,
};

const MOST_STEPS: usize = 12;
/// About what a span takes in the page.
const SPAN_BYTES: usize = 40;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    ph: String,
    cat: String,
    name: String,
    ts: f64,
    dur: f64,
    args: Place,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Place {
    step: u64,
    slot: usize,
    held_out: bool,
}

/// Times are a start and an end, in microseconds.
#[derive(Default, Serialize)]
pub struct Timeline {
    step: u64,
    held_out: bool,
    /// Each with its node and its slot.
    firings: Vec<(String, usize, f64, f64)>,
    commit: Option<(f64, f64)>,
    firings_left_out: usize,
}

pub fn read(run: &Path, bytes: usize) -> Result<Vec<Timeline>> {
    let mut sizes = BTreeMap::new();
    for_each_event(run, |event| *sizes.entry((event.args.held_out, event.args.step)).or_insert(0) += SPAN_BYTES)?;
    // Of the steps and of the evaluations.
    let mut chosen = [Spaced::new(bytes), Spaced::new(bytes / 4)];
    for ((held_out, step), size) in sizes {
        chosen[usize::from(held_out)].push((held_out, step), size.max(bytes / MOST_STEPS));
    }
    let empty = |(held_out, step)| ((held_out, step), Timeline { step, held_out, ..Timeline::default() });
    let mut timelines: BTreeMap<_, _> = chosen.into_iter().flat_map(Spaced::into_items).map(empty).collect();
    for_each_event(run, |Event { cat, name, ts, dur, args, .. }| {
        match timelines.get_mut(&(args.held_out, args.step)) {
            Some(timeline) if cat == "commit" => timeline.commit = Some((ts, ts + dur)),
            Some(timeline) if timeline.firings.len() * SPAN_BYTES > bytes => timeline.firings_left_out += 1,
            Some(timeline) => timeline.firings.push((name, args.slot, ts, ts + dur)),
            None => {}
        }
    })?;
    Ok(timelines.into_values().filter(|timeline| !timeline.firings.is_empty()).collect())
}

/// The firings and the commits. The file is an array with an event on each line, and may never have been closed.
fn for_each_event(run: &Path, mut read: impl FnMut(Event)) -> Result<()> {
    for_each_line(&run.join(TRACE), |line| {
        let line = line.trim_matches(['[', ']', ',', ' ']);
        if !line.is_empty() {
            let event: Event = serde_json::from_str(line)?;
            if event.ph == "X" && matches!(event.cat.as_str(), "firing" | "commit") {
                read(event);
            }
        }
        Ok(())
    })
}
