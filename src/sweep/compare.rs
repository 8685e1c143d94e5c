//! Reads each finished run at the same point, and estimates each variant's mean there.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use indexmap::{IndexMap, IndexSet};
use rubrium_actors::{run_folder::Reader, suggestion};
use serde::{Deserialize, Serialize};

use super::{Manifest, interval::Estimate, manifest::Listed};

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum At {
    /// The last step at which every run measured the metric
    Steps,
    /// The most tokens that every run reached, counting all nodes' prompts and outputs but no evaluation's
    Tokens,
    /// Each run's own last measurement
    End,
}

/// One metric's table.
#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub metric: String,
    /// Where the runs were read, in words.
    pub at: String,
    pub note: Option<String>,
    /// One for each variant.
    pub rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub label: String,
    pub seeds: usize,
    pub value: Option<Estimate>,
    /// From the first row, seed by seed.
    pub difference: Option<Estimate>,
    /// Means over the seeds.
    pub step: Option<f64>,
    pub tokens: Option<f64>,
}

#[derive(Clone, Copy)]
struct Point {
    step: f64,
    tokens: f64,
    value: f64,
}

/// One metric's curve in each finished run that has it, by variant and seed.
type Curves = IndexMap<(usize, u64), Vec<Point>>;

/// What a sweep's finished runs logged.
pub struct Measured<'a> {
    /// Each variant's runs.
    variants: Vec<&'a [Listed]>,
    metrics: IndexMap<String, Curves>,
    known: IndexSet<String>,
}

impl<'a> Measured<'a> {
    /// If none is `wanted`, the metrics are the held-out scores.
    pub fn read(sweep: &Path, manifest: &'a Manifest, wanted: &[String]) -> Result<Self> {
        let is_default = |key: &str| key == "eval/score" || (key.starts_with("eval/") && key.ends_with("true_quality"));
        let mut metrics: IndexMap<_, _> = wanted.iter().map(|key| (key.clone(), Curves::new())).collect();
        let (variants, mut known) = (Vec::from_iter(manifest.variants()), IndexSet::new());
        for (n, runs) in variants.iter().enumerate() {
            for run in runs.iter().filter(|run| run.is_done(sweep)) {
                // Tokens add up over the phases, and a metric is that of the last phase to log it.
                let mut tokens = 0.0;
                for folder in run.log_folders(sweep) {
                    let (before, mut curves) = (tokens, IndexMap::<String, Vec<Point>>::new());
                    Reader::open(&folder)?.for_each_step(|step| {
                        tokens = before + step.tokens;
                        for (key, value) in step.metrics {
                            if wanted.contains(&key) || (wanted.is_empty() && is_default(&key)) {
                                let point = Point { step: step.number as f64, tokens, value };
                                curves.entry(key.clone()).or_default().push(point);
                            }
                            known.insert(key);
                        }
                    })?;
                    for (key, curve) in curves {
                        metrics.entry(key).or_default().insert((n, run.seed), curve);
                    }
                }
            }
        }
        Ok(Self { variants, metrics, known })
    }

    /// Fails unless there is a table for all that was asked.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.metrics.is_empty(), "no run has a held-out score; choose a --metric");
        for (metric, curves) in &self.metrics {
            let hint = || suggestion(metric, &self.known);
            ensure!(!curves.is_empty(), "the runs are done, but none logged `{metric}`; {}", hint());
        }
        Ok(())
    }

    /// A table for each metric that some run logged.
    pub fn compare(&self, at: At) -> Vec<Comparison> {
        let logged = self.metrics.iter().filter(|(_, curves)| !curves.is_empty());
        logged.map(|(metric, curves)| tabulate(metric.clone(), curves, &self.variants, at)).collect()
    }
}

fn tabulate(metric: String, curves: &Curves, variants: &[&[Listed]], at: At) -> Comparison {
    let reading = match at {
        At::Steps => at_equal_steps(curves),
        At::Tokens => at_equal_tokens(curves),
        At::End => Reading::of(curves, "each run's end".into(), |curve| curve.last().copied()),
    };
    let row = |(n, runs): (usize, &&[Listed])| {
        let points = || runs.iter().filter_map(|run| Some((run.seed, reading.points.get(&(n, run.seed))?)));
        let estimate = |of: fn(&Point) -> f64| Estimate::of(&points().map(|(_, point)| of(point)).collect::<Vec<_>>());
        let paired = points().filter_map(|(seed, point)| Some(point.value - reading.points.get(&(0, seed))?.value));
        Row {
            label: runs[0].label.clone(),
            seeds: points().count(),
            value: estimate(|point| point.value),
            difference: Estimate::of(&paired.collect::<Vec<_>>()).filter(|_| n > 0),
            step: estimate(|point| point.step).map(|step| step.mean),
            tokens: estimate(|point| point.tokens).map(|tokens| tokens.mean),
        }
    };
    Comparison { metric, rows: variants.iter().enumerate().map(row).collect(), at: reading.at, note: reading.note }
}

struct Reading {
    at: String,
    note: Option<String>,
    points: IndexMap<(usize, u64), Point>,
}

impl Reading {
    fn of(curves: &Curves, at: String, read: impl Fn(&[Point]) -> Option<Point>) -> Self {
        let points = curves.iter().filter_map(|(run, curve)| Some((*run, read(curve)?))).collect();
        Self { at, note: None, points }
    }
}

fn at_equal_steps(curves: &Curves) -> Reading {
    let find = |curve: &[Point], step: f64| {
        curve.binary_search_by(|point| point.step.total_cmp(&step)).ok().map(|found| curve[found])
    };
    let mut steps = curves[0].iter().rev().map(|point| point.step);
    let step = steps.find(|&step| curves.values().all(|curve| find(curve, step).is_some()));
    let at = step.map_or("no step that all the runs share".into(), |step| format!("step {step}"));
    let is_early = curves.values().any(|curve| curve.last().map(|point| point.step) != step);
    let note = "Some runs went further, but share no later measurement: see eval.every, --at tokens and --at end.";
    Reading { note: is_early.then(|| note.into()), ..Reading::of(curves, at, |curve| find(curve, step?)) }
}

fn at_equal_tokens(curves: &Curves) -> Reading {
    let tokens = curves.values().filter_map(|curve| Some(curve.last()?.tokens)).fold(f64::INFINITY, f64::min);
    // The last measurement within the count and, unless that is right at it, the next.
    let around = |curve: &[Point]| {
        let within = curve.partition_point(|point| point.tokens <= tokens);
        let before = curve[within.checked_sub(1)?];
        Some((before, if before.tokens == tokens { before } else { curve[within] }))
    };
    let interpolate = |(a, b): (Point, Point)| {
        let share = if b.tokens > a.tokens { (tokens - a.tokens) / (b.tokens - a.tokens) } else { 0.0 };
        Point { step: a.step + share * (b.step - a.step), tokens, value: a.value + share * (b.value - a.value) }
    };
    let gap = curves.values().filter_map(|curve| around(curve)).map(|(a, b)| b.step - a.step).fold(0.0, f64::max);
    let note = (gap > 1.0).then(|| format!("Interpolated between measurements up to {gap} steps apart."));
    Reading { note, ..Reading::of(curves, format!("{tokens} tokens"), |curve| around(curve).map(interpolate)) }
}
