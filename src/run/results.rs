//! An evaluation's figures, with bootstrap intervals over its tasks, as a whole and by tag.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::Result;
use indexmap::IndexMap;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rubrium_actors::{
    Figure,
    driver::SCORE,
    run_folder::{Breakdown, Estimate, RESULTS, Reader, Results},
    scenario::Scenario,
};
use rubrium_roles::classification::{FIGURES, Ranked};

use crate::terminal::excerpt;

const RESAMPLES: usize = 1000;
const TAGS_SHOWN: usize = 60;

/// Works out those of the run's last evaluation, if it had one, and leaves them in its folder.
pub fn record(scenario: &Scenario, folder: &Path) -> Result<Option<Results>> {
    let Some(source) = &scenario.eval_score else { return Ok(None) };
    let (mut step, mut dropped, mut tasks) = (0, 0, Vec::new());
    Reader::open(folder)?.for_each_episode(true, |record, _| {
        if record.step != step {
            (step, dropped, tasks) = (record.step, 0, Vec::new());
        }
        dropped += usize::from(record.dropped.is_some());
        tasks.push(record.figures);
    })?;
    let mut by_name: IndexMap<&str, Vec<&Figure>> = IndexMap::new();
    for (name, figure) in tasks.iter().flatten() {
        by_name.entry(name).or_default().push(figure);
    }
    // The score goes by its node's name, unless that node has named it already.
    if by_name.keys().any(|name| name.starts_with(&format!("{}.", source.node))) {
        by_name.shift_remove(SCORE);
    }
    let mut figures = IndexMap::new();
    for (name, tasks) in by_name {
        let name = if name == SCORE { &source.node } else { name };
        figures.extend(breakdown(&tasks).map(|breakdown| (name.to_owned(), breakdown)));
        let node = name.split('.').next().unwrap_or_default();
        figures.extend(
            classified(&tasks)
                .map(|(name, whole)| (format!("{node}.{name}"), Breakdown { whole, tags: BTreeMap::new() })),
        );
    }
    let results = Results { step, tasks: tasks.len(), dropped, figures };
    fs::write(folder.join(RESULTS), serde_json::to_string_pretty(&results)? + "\n")?;
    Ok(Some(results))
}

/// Every figure, then the first one's tags.
pub fn table(results: &Results) -> String {
    let mut rows: Vec<(String, &Estimate)> =
        results.figures.iter().map(|(name, figure)| (name.clone(), &figure.whole)).collect();
    let mut hidden = 0;
    if let Some((name, figure)) = results.figures.first() {
        rows.extend(
            figure.tags.iter().take(TAGS_SHOWN).map(|(tag, estimate)| (format!("{name} [{}]", excerpt(tag)), estimate)),
        );
        hidden = figure.tags.len().saturating_sub(TAGS_SHOWN);
    }
    let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0).max(6);
    let mut table = format!("{:width$}    value  95% interval      tasks\n", "figure");
    for (name, Estimate { value, interval, tasks }) in rows {
        let interval = interval.map_or(String::new(), |[low, high]| format!("{low:.4} to {high:.4}"));
        table += &format!("{name:width$}  {value:7.4}  {interval:17} {tasks:5}\n");
    }
    if hidden > 0 {
        table += &format!("and {hidden} more tags\n");
    }
    if results.dropped > 0 {
        table +=
            &format!("{} of the {} tasks could not be scored, and are in no figure\n", results.dropped, results.tasks);
    }
    table
}

fn breakdown(tasks: &[&Figure]) -> Option<Breakdown> {
    let clip = tasks.iter().find_map(|task| task.clip);
    let mut tags: BTreeMap<&String, Vec<[f64; 2]>> = BTreeMap::new();
    for (tag, share) in tasks.iter().flat_map(|task| &task.tags) {
        tags.entry(tag).or_default().push(*share);
    }
    Some(Breakdown {
        whole: estimate(tasks.iter().map(|task| [task.part, task.whole]).collect(), clip)?,
        tags: tags.into_iter().filter_map(|(tag, shares)| Some((tag.clone(), estimate(shares, clip)?))).collect(),
    })
}

/// Whole tasks are resampled, since one task's verdicts are not independent.
fn estimate(mut shares: Vec<[f64; 2]>, clip: Option<[f64; 2]>) -> Option<Estimate> {
    shares.retain(|[_, whole]| *whole > 0.0);
    let value = Figure::ratio(shares.iter().copied(), clip)?;
    let tasks = shares.len();
    let values = resamples(tasks).filter_map(|drawn| Figure::ratio(drawn.into_iter().map(|task| shares[task]), clip));
    Some(Estimate { value, interval: interval(values.collect()), tasks })
}

/// The figures of the labelled verdicts, where there are any and they are defined.
fn classified(tasks: &[&Figure]) -> impl Iterator<Item = (&'static str, Estimate)> {
    let labelled: Vec<_> = tasks.iter().map(|task| &task.labelled[..]).filter(|own| !own.is_empty()).collect();
    let (tasks, ranked) = (labelled.len(), Ranked::new(labelled));
    let resample = |drawn: Vec<usize>| {
        let mut counts = vec![0.0; tasks];
        drawn.into_iter().for_each(|task| counts[task] += 1.0);
        ranked.figures(&counts)
    };
    let resampled: Vec<_> = resamples(tasks).map(resample).collect();
    let named = FIGURES.into_iter().zip(ranked.figures(&vec![1.0; tasks])).enumerate();
    named.filter(|(_, (_, value))| !value.is_nan()).map(move |(n, (name, value))| {
        let values = resampled.iter().map(|figures| figures[n]).filter(|value| !value.is_nan());
        (name, Estimate { value, interval: interval(values.collect()), tasks })
    })
}

/// The tasks that each resample draws. One task has none.
fn resamples(tasks: usize) -> impl Iterator<Item = Vec<usize>> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    (0..if tasks > 1 { RESAMPLES } else { 0 }).map(move |_| (0..tasks).map(|_| random.random_range(0..tasks)).collect())
}

fn interval(mut values: Vec<f64>) -> Option<[f64; 2]> {
    values.sort_by(f64::total_cmp);
    let tail = values.len() / 40;
    Some([*values.get(tail)?, values[values.len() - 1 - tail]])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_of_a_share_is_near_the_normal_approximations() {
        let shares = (0..400).map(|n| [f64::from(n % 5 == 0), 1.0]).collect();
        let Estimate { value, interval, .. } = estimate(shares, None).unwrap();
        let (half, [low, high]) = (1.96 * (0.2 * 0.8 / 400.0_f64).sqrt(), interval.unwrap());
        assert_eq!(value, 0.2);
        assert!((low - (0.2 - half)).abs() < 0.006 && (high - (0.2 + half)).abs() < 0.006, "{low} {high}");
    }
}
