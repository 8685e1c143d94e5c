//! A run's episodes: all of them if they fit, or else the visits to some of its tasks.

use std::{fs, path::Path};

use anyhow::Result;
use rubrium_actors::run_folder::{EPISODES, EVAL, EpisodeRecord, Reader};
use serde::Serialize;
use serde_json::value::RawValue;

use super::{
    lives::{Criteria, Lives},
    sample::{ByTask, Spaced},
};

/// A sample gives each task at most one part in this many, so that a long run of few tasks still shows several.
const TASK_SHARES: usize = 8;

#[derive(Serialize)]
pub struct Episodes {
    /// A sweep keeps them only for some of its runs.
    are_deleted: bool,
    training: Log,
    held_out: Log,
    criteria: Criteria,
}

#[derive(Serialize)]
struct Log {
    logged: usize,
    /// As they stand in the log.
    shown: Vec<Box<RawValue>>,
}

pub fn read(run: &Path, bytes: usize) -> Result<Episodes> {
    let size = |name| fs::metadata(run.join(name)).map_or(0, |file| file.len() as usize);
    let held_out_bytes = size(EVAL).min(bytes.saturating_sub(size(EPISODES)).max(bytes / 5));
    let mut lives = Lives::new(bytes / 4);
    let training = read_log(run, false, bytes - held_out_bytes, |episode| lives.add(episode))?;
    Ok(Episodes {
        are_deleted: !run.join(EPISODES).exists(),
        training,
        held_out: read_log(run, true, held_out_bytes, |_| {})?,
        criteria: lives.finish(),
    })
}

fn read_log(run: &Path, held_out: bool, bytes: usize, mut also: impl FnMut(&EpisodeRecord)) -> Result<Log> {
    // A log that fits gets room to grow while it is read.
    let fits =
        fs::metadata(run.join(if held_out { EVAL } else { EPISODES })).is_ok_and(|file| file.len() <= bytes as u64);
    let (bytes, share) = if fits { (2 * bytes, 2 * bytes) } else { (bytes, bytes / TASK_SHARES) };
    let (mut tasks, mut dropped, mut logged) = (ByTask::new(bytes), Spaced::new(share), 0);
    Reader::open(run)?.for_each_episode(held_out, |episode, line| {
        also(&episode);
        let keep = |visits: &mut Spaced<String>| {
            visits.push(line.to_owned(), line.len());
            visits.weight()
        };
        match episode.dropped {
            // They are rare and worth seeing, so they don't wait for their task to be drawn.
            Some(_) => _ = keep(&mut dropped),
            None => tasks.update(&episode.task, || Spaced::new(share), keep),
        }
        logged += 1;
    })?;
    let shown = tasks.into_entries().chain([dropped]).flat_map(Spaced::into_items).map(RawValue::from_string);
    Ok(Log { logged, shown: shown.collect::<Result<_, _>>()? })
}
