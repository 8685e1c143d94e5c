//! `--watch`: writes the page again whenever its runs change.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use rubrium_actors::run_folder::{EPISODES, EVAL, METRICS, SCENARIO, TRACE, WARNINGS};
use serde::Serialize;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

use super::{
    Args, Page, file, html, page,
    sources::{self, Sources},
};
use crate::terminal::{inert_lines, print};

const LEAST_REST: Duration = Duration::from_secs(2);
/// It rests this many times as long as it worked, to leave the machine to the run.
const REST_PER_WORK: u32 = 4;

/// A page on disk may not read its own file, but it may measure an image. So an empty one lies beside the page, whose
/// width is the page's latest edition. Unlike a script it can't act, and unlike a port only the file's readers have it.
#[derive(Serialize)]
pub struct Beacon {
    name: String,
    edition: u128,
}

pub fn run(args: &Args, out: &Path) -> Result<()> {
    ensure!(out.is_file() || !out.exists(), "--watch needs a plain file, which {} is not", out.display());
    let stop = Arc::new(AtomicBool::new(false));
    // A second Ctrl-C doesn't wait for the last page.
    flag::register_conditional_default(SIGINT, stop.clone())?;
    for signal in [SIGINT, SIGTERM] {
        flag::register(signal, stop.clone())?;
    }
    let mut watcher =
        Watcher { args, out, beacon: out.with_added_extension("live.svg"), read: None, page: None, problem: None };
    loop {
        let began = Instant::now();
        watcher.refresh()?;
        if stop.load(Ordering::Relaxed) {
            return watcher.finish();
        }
        let next = Instant::now() + LEAST_REST.max(began.elapsed() * REST_PER_WORK);
        while Instant::now() < next && !stop.load(Ordering::Relaxed) {
            thread::sleep(Duration::from_millis(50));
        }
    }
}

struct Watcher<'a> {
    args: &'a Args,
    out: &'a Path,
    beacon: PathBuf,
    /// How the files stood just before they were last read.
    read: Option<Stamp>,
    page: Option<Page>,
    /// Told once, however long it lasts.
    problem: Option<String>,
}

/// The files' lengths and times, since a resume may cut a log back and fill it to the same length. With them, how far
/// each sweep has come.
#[derive(PartialEq)]
struct Stamp {
    logs: Vec<(PathBuf, u64, Option<SystemTime>)>,
    sweeps: Vec<(String, usize)>,
}

impl Stamp {
    fn of(Sources { runs, sweeps, .. }: &Sources) -> Result<Self> {
        let names = [SCENARIO, METRICS, EPISODES, EVAL, TRACE, WARNINGS];
        let paths = runs.iter().flat_map(|run| names.map(|name| run.folder.join(name)));
        let logs = paths.filter_map(|path| fs::metadata(&path).ok().map(|log| (path, log.len(), log.modified().ok())));
        let sweeps = sweeps.iter().map(|sweep| {
            let done = sweep.manifest.runs.iter().filter(|run| run.is_done(&sweep.folder)).count();
            Ok((serde_json::to_string(&sweep.manifest)?, done))
        });
        Ok(Self { logs: logs.collect(), sweeps: sweeps.collect::<Result<_>>()? })
    }
}

impl Watcher<'_> {
    /// What can't be read may be a run that is yet to begin, or one in the middle of a resume, so it is waited for.
    /// Nothing is written meanwhile: a run refuses a folder that is not empty.
    fn refresh(&mut self) -> Result<()> {
        match self.read_if_changed() {
            Ok(None) => {}
            Ok(Some(page)) => self.publish(page)?,
            Err(error) => {
                let problem = inert_lines(&format!("{error:#}"));
                if self.problem.as_ref() != Some(&problem) {
                    eprintln!("waiting: {problem}");
                }
                self.problem = Some(problem);
            }
        }
        Ok(())
    }

    fn read_if_changed(&mut self) -> Result<Option<Page>> {
        let sources = sources::find(&self.args.folders)?;
        let stamp = Some(Stamp::of(&sources)?);
        if stamp == self.read {
            return Ok(None);
        }
        self.read = stamp;
        page(self.args, sources).map(Some)
    }

    fn publish(&mut self, mut page: Page) -> Result<()> {
        // By the clock, so that a page left open follows the next watcher too.
        let edition = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() % 1_000_000 + 1;
        page.beacon = Some(Beacon { name: self.beacon.file_name().unwrap_or_default().display().to_string(), edition });
        file::replace(self.out, &html::render(&page)?)?;
        let image = format!(r#"<svg xmlns="http://www.w3.org/2000/svg" width="{edition}" height="1"/>"#);
        file::replace(&self.beacon, &image)?;
        self.problem = None;
        if self.page.replace(page).is_none() {
            print(&format!("{}\n", self.out.display()))?;
            eprintln!("keeping the page current; Ctrl-C ends it");
        }
        Ok(())
    }

    /// Leaves an ordinary report, unless its folder has been deleted.
    fn finish(self) -> Result<()> {
        let page = self.page.with_context(|| format!("no page was written: {}", self.problem.unwrap_or_default()))?;
        if self.out.exists() {
            file::replace(self.out, &html::render(&Page { beacon: None, ..page })?)?;
        }
        _ = fs::remove_file(self.beacon);
        Ok(())
    }
}
