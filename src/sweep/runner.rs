//! Runs what is not yet done, each run as a child process, so that one's failure or memory is its own.

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Command, Stdio},
    sync::Mutex,
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rubrium_actors::run_folder::{CHECKPOINTS, EPISODES, EVAL, Reader, TRACE};

use super::{Args, Keep, Plan, variant::Variant};

const THREADS: &str = "OMP_NUM_THREADS";

/// The scenario as it was checked. Runs read this, so an edit in mid-sweep reaches none of them.
const VARIANT: &str = "variant.toml";

/// Returns a line for each run that failed.
pub fn run_all(plan: &Plan, args: &Args) -> Result<Vec<String>> {
    for variant in &plan.variants {
        let folder = args.out.join(&variant.folder);
        let written = fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(VARIANT), &variant.toml));
        written.with_context(|| format!("can't write in {}", folder.display()))?;
    }
    let mut runs = plan.runs();
    let total = runs.len();
    runs.retain(|(variant, seed)| !variant.done_mark(&args.out, *seed).exists());
    let is_simulated = plan.variants.iter().all(|variant| variant.is_simulated);
    let cores = thread::available_parallelism()?;
    let jobs = args.jobs.or(is_simulated.then_some(cores)).map_or(1, usize::from);
    // Runs that each took every core would spin against each other.
    let threads = (jobs > 1 && env::var_os(THREADS).is_none()).then_some((cores.get() / jobs).max(1));
    eprintln!("{total} runs in {}: {} already done, {jobs} at a time", args.out.display(), total - runs.len());

    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {wide_msg}").expect("a valid template");
    let bar = ProgressBar::new(total as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.set_position((total - runs.len()) as u64);
    let (workers, waiting) = (jobs.min(runs.len()), Mutex::new(runs.into_iter()));
    let next = || waiting.lock().expect("taking a run never panics").next();
    let work = || {
        let mut failures = Vec::new();
        while let Some((variant, seed)) = next() {
            let (name, started) = (format!("{}, seed {seed}", variant.label), Instant::now());
            let outcome = run_one(variant, seed, args, threads, |line| bar.set_message(format!("{name}: {line}")));
            bar.inc(1);
            let word = if outcome.is_ok() { "done in" } else { "FAILED after" };
            let line = format!("{}/{total}  {name}: {word} {:.1} s", bar.position(), started.elapsed().as_secs_f64());
            bar.suspend(|| eprintln!("{line}"));
            for folder in variant.log_folders(&args.out, seed) {
                let warnings = Reader::open(&folder).and_then(Reader::warnings).unwrap_or_default();
                warnings.iter().for_each(|warning| bar.suspend(|| eprintln!("{warning} ({name})")));
            }
            failures.extend(outcome.err().map(|error| format!("  {name}: {error:#}")));
        }
        failures
    };
    Ok(thread::scope(|scope| {
        let workers: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a worker never panics")).collect()
    }))
}

fn run_one(variant: &Variant, seed: u64, args: &Args, threads: Option<usize>, show: impl Fn(&str)) -> Result<()> {
    // Absolute, or a folder whose name starts with a dash would be taken for an option.
    let folder = std::path::absolute(args.out.join(variant.run_folder(seed)))?;
    let log_path = folder.with_extension("log");
    let mut log = File::options().create(true).append(true).open(&log_path)?;
    let mut command = Command::new(env::current_exe()?);
    command.arg("run").arg(folder.with_file_name(VARIANT)).args(["--resume", "--set", &format!("run.seed={seed}")]);
    command.arg("--out").arg(&folder).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(Stdio::piped());
    command.envs(threads.map(|threads| (THREADS, threads.to_string())));
    let mut child = command.spawn().context("can't start the run")?;
    let mut error = None;
    for line in BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        // The run matters more than its log.
        _ = writeln!(log, "{line}");
        let line = line.replace(char::is_control, " ");
        show(&line);
        error = line.strip_prefix("error: ").map(str::to_owned).or(error);
    }
    let status = child.wait()?;
    ensure!(status.success(), "{} (see {})", error.unwrap_or(status.to_string()), log_path.display());
    File::create(variant.done_mark(&args.out, seed))?;

    let keep = args.keep.unwrap_or(if variant.is_simulated { Keep::FirstSeed } else { Keep::All });
    if keep == Keep::None || (keep == Keep::FirstSeed && seed != variant.seeds.start) {
        variant.log_folders(&args.out, seed).iter().for_each(|folder| slim(folder));
    }
    Ok(())
}

/// Leaves the scenario, the metrics, and what the run was for: its model and its data.
fn slim(run: &Path) {
    [EPISODES, EVAL, TRACE].into_iter().for_each(|log| _ = fs::remove_file(run.join(log)));
    _ = fs::remove_dir_all(run.join(CHECKPOINTS));
}
