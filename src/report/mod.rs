//! `rubrium report`: one offline HTML page for a run, or for several.

mod comparisons;
mod curves;
mod episodes;
mod file;
mod html;
pub mod lives;
mod sample;
mod sources;
mod timeline;
mod watch;

use std::path::PathBuf;

use anyhow::Result;
use rubrium_actors::{
    Registry,
    run_folder::{EPISODES, Reader},
};
use serde::Serialize;
use serde_json::Value as Json;

use self::{
    comparisons::Table,
    curves::Curves,
    episodes::Episodes,
    sources::{FoundRun, Sources},
    timeline::Timeline,
    watch::Beacon,
};

/// Past this many runs, only the first of each group is shown in detail, and only this many of those.
const MOST_DETAILED: usize = 12;
/// The points on a curve, summed over the runs.
const POINTS: usize = 6000;

#[derive(clap::Args)]
pub struct Args {
    /// A run's folder, a sweep's, or one that holds runs; several are compared
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// The page to write [default: DIR/report.html, or report.html for several]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// About how much of the episodes the page holds. Of more, it holds a sample
    #[arg(long, value_name = "N", default_value_t = 6, value_parser = clap::value_parser!(u8).range(1..=200))]
    megabytes: u8,
    /// Write the page again whenever the runs change, until Ctrl-C. An open page follows
    #[arg(long)]
    watch: bool,
}

/// All that the page's scripts are given.
#[derive(Serialize)]
struct Page {
    title: String,
    version: &'static str,
    /// While the page is being kept current.
    beacon: Option<Beacon>,
    comparisons: Vec<Table>,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Run {
    name: String,
    group: String,
    seed: u64,
    simulated: bool,
    warnings: Vec<String>,
    curves: Curves,
    detail: Option<Detail>,
}

#[derive(Serialize)]
struct Detail {
    scenario: Json,
    scenario_text: String,
    #[serde(flatten)]
    episodes: Episodes,
    timelines: Vec<Timeline>,
}

/// It needs no registry: a run's folder says all that is shown, whatever roles made it.
pub fn run(args: Args, _: &Registry) -> Result<String> {
    let out = args.out.clone().unwrap_or_else(|| match args.folders.as_slice() {
        [only] => only.join("report.html"),
        _ => "report.html".into(),
    });
    file::check_replaceable(&out)?;
    if args.watch {
        return watch::run(&args, &out).map(|()| String::new());
    }
    file::replace(&out, &html::render(&page(&args, sources::find(&args.folders)?)?)?)?;
    Ok(format!("{}\n", out.display()))
}

fn page(args: &Args, Sources { runs: sources, sweeps, .. }: Sources) -> Result<Page> {
    let detailed = detailed(&sources);
    // A sweep may have removed some runs' episodes.
    let sharing = detailed.iter().filter(|&&n| sources[n].folder.join(EPISODES).exists()).count();
    let bytes = usize::from(args.megabytes) * 1_000_000 / sharing.max(1);
    let points = (POINTS / sources.len()).clamp(50, 2000);
    let runs =
        sources.into_iter().enumerate().map(|(n, run)| read(run, points, detailed.contains(&n).then_some(bytes)));
    Ok(Page {
        title: args.folders.iter().map(|folder| sources::name(folder)).collect::<Vec<_>>().join(", "),
        version: env!("CARGO_PKG_VERSION"),
        beacon: None,
        runs: runs.collect::<Result<_>>()?,
        comparisons: comparisons::read(sweeps)?,
    })
}

fn detailed(sources: &[FoundRun]) -> Vec<usize> {
    let is_first = |n: usize| sources[..n].iter().all(|other| other.group != sources[n].group);
    (0..sources.len()).filter(|&n| sources.len() <= MOST_DETAILED || is_first(n)).take(MOST_DETAILED).collect()
}

fn read(source: FoundRun, points: usize, detail_bytes: Option<usize>) -> Result<Run> {
    let FoundRun { folder, name, group, scenario, scenario_text } = source;
    let run = Reader::open(&folder)?;
    let seed = scenario["run"]["seed"].as_u64().unwrap_or(0);
    let simulated = scenario["models"].as_object().into_iter().flatten().any(|(_, model)| model["type"] == "simulated");
    let detail = detail_bytes.map(|bytes| {
        let (episodes, timelines) = (episodes::read(&folder, bytes)?, timeline::read(run, bytes / 4)?);
        anyhow::Ok(Detail { scenario, scenario_text, episodes, timelines })
    });
    let (warnings, curves) = (run.warnings()?, curves::read(run, points)?);
    Ok(Run { name, group, seed, simulated, warnings, curves, detail: detail.transpose()? })
}
