//! Reads each finished run at the same point, and estimates each variant's mean there.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use indexmap::{IndexMap, IndexSet};
use rubrium_actors::{run_folder::Reader, suggestion};
use serde::{Deserialize, Serialize};

use super::{Args, Plan, interval::Estimate, variant::Variant};

#[derive(Clone, Copy, ValueEnum)]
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

pub fn compare(plan: &Plan, args: &Args) -> Result<Vec<Comparison>> {
    let is_default = |key: &str| key == "eval/score" || (key.starts_with("eval/") && key.ends_with("true_quality"));
    let mut metrics: IndexMap<String, Curves> = args.metrics.iter().map(|key| (key.clone(), Curves::new())).collect();
    let mut known = IndexSet::new();
    for (n, variant) in plan.variants.iter().enumerate() {
        for seed in variant.finished_seeds(&args.out) {
            // Tokens add up over the phases, and a metric is that of the last phase to log it.
            let mut tokens = 0.0;
            for folder in variant.log_folders(&args.out, seed) {
                let (before, mut curves) = (tokens, IndexMap::<String, Vec<Point>>::new());
                Reader::open(&folder)?.for_each_step(|step| {
                    tokens = before + step.tokens;
                    for (key, value) in step.metrics {
                        if args.metrics.contains(&key) || (args.metrics.is_empty() && is_default(&key)) {
                            curves.entry(key.clone()).or_default().push(Point {
                                step: step.number as f64,
                                tokens,
                                value,
                            });
                        }
                        known.insert(key);
                    }
                })?;
                curves
                    .into_iter()
                    .for_each(|(key, curve)| _ = metrics.entry(key).or_default().insert((n, seed), curve));
            }
        }
    }
    ensure!(!metrics.is_empty(), "no run has a held-out score; choose a --metric");
    let table = |(metric, curves): (String, Curves)| {
        ensure!(!curves.is_empty(), "the runs are done, but none logged `{metric}`; {}", suggestion(&metric, &known));
        Ok(tabulate(metric, &curves, plan, args.at))
    };
    metrics.into_iter().map(table).collect()
}

fn tabulate(metric: String, curves: &Curves, plan: &Plan, at: At) -> Comparison {
    let reading = match at {
        At::Steps => at_equal_steps(curves),
        At::Tokens => at_equal_tokens(curves),
        At::End => Reading::of(curves, "each run's end".into(), |curve| curve.last().copied()),
    };
    let row = |(n, variant): (usize, &Variant)| {
        let points = || variant.seeds.clone().filter_map(|seed| Some((seed, reading.points.get(&(n, seed))?)));
        let estimate = |of: fn(&Point) -> f64| Estimate::of(&points().map(|(_, point)| of(point)).collect::<Vec<_>>());
        let paired = points().filter_map(|(seed, point)| Some(point.value - reading.points.get(&(0, seed))?.value));
        Row {
            label: variant.label.clone(),
            seeds: points().count(),
            value: estimate(|point| point.value),
            difference: Estimate::of(&paired.collect::<Vec<_>>()).filter(|_| n > 0),
            step: estimate(|point| point.step).map(|step| step.mean),
            tokens: estimate(|point| point.tokens).map(|tokens| tokens.mean),
        }
    };
    Comparison { metric, rows: plan.variants.iter().enumerate().map(row).collect(), at: reading.at, note: reading.note }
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
