//! An evaluation's figures, with bootstrap intervals over its tasks, as a whole and by tag.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use anyhow::Result;
use indexmap::IndexMap;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rubrium_actors::{Figure, driver::SCORE, scenario::Scenario};
use serde::{Deserialize, Serialize};

use crate::summary::excerpt;

const RESAMPLES: usize = 1000;
const TAGS_SHOWN: usize = 60;

#[derive(Serialize)]
pub struct Results {
    step: u64,
    tasks: usize,
    /// These are in no figure.
    dropped: usize,
    figures: IndexMap<String, Breakdown>,
}

#[derive(Serialize)]
struct Breakdown {
    #[serde(flatten)]
    whole: Estimate,
    tags: BTreeMap<String, Estimate>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
struct Estimate {
    value: f64,
    /// The 95% interval. One task gives none.
    interval: Option<[f64; 2]>,
    tasks: usize,
}

#[derive(Deserialize)]
struct Record {
    step: u64,
    dropped: Option<serde::de::IgnoredAny>,
    #[serde(default)]
    figures: IndexMap<String, Figure>,
}

impl Results {
    /// Those of the run's last evaluation, if it had one.
    pub fn read(scenario: &Scenario, folder: &Path) -> Result<Option<Self>> {
        let Some(source) = &scenario.eval_score else { return Ok(None) };
        let mut records: Vec<Record> = Vec::new();
        for line in BufReader::new(File::open(folder.join("eval.jsonl"))?).lines() {
            let record: Record = serde_json::from_str(&line?)?;
            if records.last().is_some_and(|last| last.step != record.step) {
                records.clear();
            }
            records.push(record);
        }
        let mut by_name: IndexMap<&str, Vec<&Figure>> = IndexMap::new();
        for (name, figure) in records.iter().flat_map(|record| &record.figures) {
            by_name.entry(name).or_default().push(figure);
        }
        // The score goes by its node's name, unless that node has named it already.
        if by_name.keys().any(|name| name.starts_with(&format!("{}.", source.node))) {
            by_name.shift_remove(SCORE);
        }
        let named = |(name, tasks): (&str, Vec<&Figure>)| {
            Some((if name == SCORE { source.node.clone() } else { name.into() }, Breakdown::new(&tasks)?))
        };
        Ok(Some(Self {
            step: records.last().map_or(0, |record| record.step),
            tasks: records.len(),
            dropped: records.iter().filter(|record| record.dropped.is_some()).count(),
            figures: by_name.into_iter().filter_map(named).collect(),
        }))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        Ok(std::fs::write(folder.join("results.json"), serde_json::to_string_pretty(self)? + "\n")?)
    }

    pub fn figure_count(&self) -> usize {
        self.figures.len()
    }

    /// Every figure, then the first one's tags.
    pub fn table(&self) -> String {
        let mut rows: Vec<(String, &Estimate)> =
            self.figures.iter().map(|(name, figure)| (name.clone(), &figure.whole)).collect();
        let mut hidden = 0;
        if let Some((name, figure)) = self.figures.first() {
            rows.extend(
                figure
                    .tags
                    .iter()
                    .take(TAGS_SHOWN)
                    .map(|(tag, estimate)| (format!("{name} [{}]", excerpt(tag)), estimate)),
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
        if self.dropped > 0 {
            table +=
                &format!("{} of the {} tasks could not be scored, and are in no figure\n", self.dropped, self.tasks);
        }
        table
    }
}

impl Breakdown {
    fn new(tasks: &[&Figure]) -> Option<Self> {
        let clip = tasks.iter().find_map(|task| task.clip);
        let mut tags: BTreeMap<&String, Vec<[f64; 2]>> = BTreeMap::new();
        for (tag, share) in tasks.iter().flat_map(|task| &task.tags) {
            tags.entry(tag).or_default().push(*share);
        }
        Some(Self {
            whole: Estimate::new(tasks.iter().map(|task| [task.part, task.whole]).collect(), clip)?,
            tags: tags
                .into_iter()
                .filter_map(|(tag, shares)| Some((tag.clone(), Estimate::new(shares, clip)?)))
                .collect(),
        })
    }
}

impl Estimate {
    /// Whole tasks are resampled, since one task's verdicts are not independent.
    fn new(mut shares: Vec<[f64; 2]>, clip: Option<[f64; 2]>) -> Option<Self> {
        shares.retain(|[_, whole]| *whole > 0.0);
        let value = Figure::ratio(shares.iter().copied(), clip)?;
        let (tasks, mut random) = (shares.len(), ChaCha8Rng::seed_from_u64(0));
        let interval = (tasks > 1).then(|| {
            let resample = |_| Figure::ratio((0..tasks).map(|_| shares[random.random_range(0..tasks)]), clip);
            let mut values: Vec<f64> = (0..RESAMPLES).filter_map(resample).collect();
            values.sort_by(f64::total_cmp);
            [values[RESAMPLES / 40], values[RESAMPLES - 1 - RESAMPLES / 40]]
        });
        Some(Self { value, interval, tasks })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_of_a_share_is_near_the_normal_approximations() {
        let shares = (0..400).map(|n| [f64::from(n % 5 == 0), 1.0]).collect();
        let Estimate { value, interval, .. } = Estimate::new(shares, None).unwrap();
        let (half, [low, high]) = (1.96 * (0.2 * 0.8 / 400.0_f64).sqrt(), interval.unwrap());
        assert_eq!(value, 0.2);
        assert!((low - (0.2 - half)).abs() < 0.006 && (high - (0.2 + half)).abs() < 0.006, "{low} {high}");
    }
}
