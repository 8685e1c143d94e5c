//! When each node fired, in a few of the steps that `trace.json` has.

use std::collections::BTreeMap;

use anyhow::Result;
use rubrium_actors::run_folder::{Reader, TraceEvent};
use serde::Serialize;

use super::sample::Spaced;

const MOST_STEPS: usize = 12;
/// About what a span takes in the page.
const SPAN_BYTES: usize = 40;

/// Times are a start and an end, in microseconds.
#[derive(Default, Serialize)]
pub struct Timeline {
    step: u64,
    held_out: bool,
    /// Each with its node and its slot.
    firings: Vec<(String, usize, u64, u64)>,
    commit: Option<(u64, u64)>,
    firings_left_out: usize,
}

pub fn read(run: Reader, bytes: usize) -> Result<Vec<Timeline>> {
    let mut sizes = BTreeMap::new();
    for_each_event(run, |event| *sizes.entry((event.args.held_out, event.args.step)).or_insert(0) += SPAN_BYTES)?;
    // Of the steps and of the evaluations.
    let mut chosen = [Spaced::new(bytes), Spaced::new(bytes / 4)];
    for ((held_out, step), size) in sizes {
        chosen[usize::from(held_out)].push((held_out, step), size.max(bytes / MOST_STEPS));
    }
    let empty = |(held_out, step)| ((held_out, step), Timeline { step, held_out, ..Timeline::default() });
    let mut timelines: BTreeMap<_, _> = chosen.into_iter().flat_map(Spaced::into_items).map(empty).collect();
    for_each_event(run, |TraceEvent { cat, name, ts, dur, args, .. }| {
        match timelines.get_mut(&(args.held_out, args.step)) {
            Some(timeline) if cat == "commit" => timeline.commit = Some((ts, ts + dur)),
            Some(timeline) if timeline.firings.len() * SPAN_BYTES > bytes => timeline.firings_left_out += 1,
            Some(timeline) => timeline.firings.push((name.into(), args.slot, ts, ts + dur)),
            None => {}
        }
    })?;
    Ok(timelines.into_values().filter(|timeline| !timeline.firings.is_empty()).collect())
}

/// The firings and the commits.
fn for_each_event(run: Reader, mut read: impl FnMut(TraceEvent)) -> Result<()> {
    run.for_each_trace_event(|event| {
        if event.ph == "X" && matches!(&*event.cat, "firing" | "commit") {
            read(event);
        }
    })
}
