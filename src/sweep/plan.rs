//! Turns the command line into checked variants, each with a folder that only its own results can be in.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    ops::Range,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use rubrium_actors::{
    Registry,
    data::Dataset,
    scenario::{Resolved, Scenario},
};
use serde_json::Value as Json;
use xxhash_rust::xxh3::Xxh3;

use super::Args;

const MOST_RUNS: usize = 10_000;
const DONE: &str = "done";

/// These decide whether a run finishes, not what it finds. The tasks are known by their content.
const RUN_KEYS_IGNORED: [&str; 5] = ["seed", "data", "max_cost", "max_dropped", "checkpoint_every"];
const MODEL_KEYS_IGNORED: [&str; 4] = ["url", "key_env", "timeout", "retries"];

pub struct Plan {
    /// The keys that are varied.
    pub keys: Vec<String>,
    pub variants: Vec<Variant>,
}

/// A scenario with a value for each varied key.
pub struct Variant {
    pub scenario: String,
    pub values: Vec<String>,
    pub label: String,
    /// Within the sweep's.
    pub folder: String,
    pub toml: String,
    pub seeds: Range<u64>,
    pub is_simulated: bool,
    evaluates: bool,
    nodes: Vec<String>,
}

impl Plan {
    /// Reports the faults of all the variants at once.
    pub fn new(args: &Args, registry: &Registry) -> Result<Self> {
        let mut axes = IndexMap::new();
        for vary in &args.vary {
            let (key, values) = parse_axis(vary).with_context(|| format!("--vary {vary}"))?;
            ensure!(axes.insert(key.clone(), values).is_none(), "--vary names `{key}` twice");
        }
        check_distinct(&args.scenarios)?;
        let runs =
            axes.values().map(Vec::len).chain([args.scenarios.len()]).fold(args.seeds.get(), usize::saturating_mul);
        ensure!(runs <= MOST_RUNS, "that is {runs} runs, and a sweep may have at most {MOST_RUNS}");
        let combinations = axes.values().fold(vec![Vec::new()], |so_far, values| {
            let longer = |before: &Vec<String>| {
                values.iter().map(|value| [&before[..], std::slice::from_ref(value)].concat()).collect::<Vec<_>>()
            };
            so_far.iter().flat_map(longer).collect()
        });

        let keys: Vec<String> = axes.into_keys().collect();
        let mut variants = Vec::new();
        // Each fault, with the variants that have it.
        let mut faults: IndexMap<String, Vec<String>> = IndexMap::new();
        for (scenario, values) in args.scenarios.iter().flat_map(|name| combinations.iter().map(move |all| (name, all)))
        {
            let varied: Vec<String> = keys.iter().zip(values).map(|(key, value)| format!("{key}={value}")).collect();
            let named = (args.scenarios.len() > 1 || keys.is_empty()).then_some(scenario);
            let label = named.into_iter().chain(&varied).cloned().collect::<Vec<_>>().join(" ");
            match Variant::new(scenario, values, &varied, &label, args, registry) {
                Ok(variant) => variants.push(variant),
                Err(error) => faults.entry(format!("{error:#}")).or_default().push(label),
            }
        }
        let faults: Vec<_> = faults.iter().map(|(fault, labels)| format!("{}: {fault}", labels.join(", "))).collect();
        ensure!(faults.is_empty(), "no run was started\n{}", faults.join("\n"));
        let plan = Self { keys, variants };
        plan.check_metrics(&args.metrics)?;
        Ok(plan)
    }

    /// Seed by seed, so that a sweep that is cut short has some of every variant.
    pub fn runs(&self) -> Vec<(&Variant, u64)> {
        let mut runs: Vec<_> = self.variants.iter().flat_map(|all| all.seeds.clone().map(move |n| (all, n))).collect();
        runs.sort_by_key(|(variant, seed)| seed - variant.seeds.start);
        runs
    }

    /// Roles name their metrics only as they run, so this is all that can be known before.
    fn check_metrics(&self, metrics: &[String]) -> Result<()> {
        let evaluates = self.variants.iter().any(|variant| variant.evaluates);
        ensure!(
            evaluates || !metrics.is_empty(),
            "there are no held-out tasks to score: set eval.data or eval.split, or choose a --metric"
        );
        for metric in metrics {
            let inner = metric.strip_prefix("eval/");
            ensure!(
                evaluates || inner.is_none(),
                "--metric {metric} needs held-out tasks: set eval.data or eval.split"
            );
            let Some((node, _)) = inner.unwrap_or(metric).split_once('/') else { continue };
            let nodes: indexmap::IndexSet<_> = self.variants.iter().flat_map(|variant| &variant.nodes).collect();
            ensure!(
                node == "dropped" || nodes.iter().any(|known| *known == node),
                "--metric {metric}: no node or model is named `{node}`; {}",
                rubrium_actors::suggestion(node, nodes)
            );
        }
        Ok(())
    }
}

impl Variant {
    fn new(
        name: &str,
        values: &[String],
        varied: &[String],
        label: &str,
        args: &Args,
        registry: &Registry,
    ) -> Result<Self> {
        let data = args.data.as_deref().map(Resolved::data_setting);
        let settings: Vec<String> = args.settings.iter().chain(&data).chain(varied).cloned().collect();
        let resolved = Resolved::load(name, &settings, registry)?;
        let scenario = Scenario::check(resolved.clone(), registry)?;
        let data = Dataset::load(&scenario, registry)?;
        let has_tasks = !(if scenario.has_steps() { &data.train } else { &data.held_out }).is_empty();
        ensure!(has_tasks, "there are no tasks: give --data FILE, or set run.data");

        let mut hasher = Xxh3::new();
        hasher.update(format!("{:?}{varied:?}{}", resolved.name, data.fingerprint()).as_bytes());
        hash_scenario(&resolved.table, &mut Vec::new(), &mut hasher)?;
        let readable = [std::slice::from_ref(&resolved.name), values].concat().join("_");
        let readable = readable.chars().map(|c| if c.is_ascii_alphanumeric() || "+-._".contains(c) { c } else { '_' });
        let is_simulated = |model: &String| resolved.table["models"][model]["type"] == "simulated";
        Ok(Self {
            scenario: name.into(),
            values: values.into(),
            label: label.into(),
            folder: format!("{}-{:012x}", readable.take(80).collect::<String>(), hasher.digest() >> 16),
            toml: resolved.to_toml()?,
            seeds: scenario.run.seed..scenario.run.seed + args.seeds.get() as u64,
            is_simulated: !scenario.models.is_empty() && scenario.models.keys().all(is_simulated),
            evaluates: scenario.eval.is_some(),
            nodes: scenario.nodes.keys().chain(scenario.models.keys()).cloned().collect(),
        })
    }

    /// Within the sweep's folder.
    pub fn run_folder(&self, seed: u64) -> String {
        format!("{}/seed-{seed}", self.folder)
    }

    /// The file whose presence says that a run has finished.
    pub fn done_mark(&self, sweep: &Path, seed: u64) -> std::path::PathBuf {
        sweep.join(self.run_folder(seed)).join(DONE)
    }
}

fn check_distinct(names: &[String]) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    names.iter().try_for_each(|name| {
        ensure!(seen.insert(name), "`{name}` is there twice");
        Ok(())
    })
}

/// Commas within quotes, brackets or braces belong to a value.
fn parse_axis(axis: &str) -> Result<(String, Vec<String>)> {
    let (key, list) = axis.split_once('=').context("expected KEY=V1,V2")?;
    ensure!(key.trim() != "run.seed", "seeds are varied by --seeds");
    let mut values = Vec::new();
    let mut parts = list.split(',');
    while let Some(part) = parts.next() {
        let mut value = part.trim_start().to_owned();
        while value.starts_with(['"', '\'', '[', '{']) && value.trim_end().parse::<toml::Value>().is_err() {
            value =
                format!("{value},{}", parts.next().with_context(|| format!("`{value}` is not a whole TOML value"))?);
        }
        ensure!(!value.is_empty(), "a value is empty");
        values.push(value.trim_end().to_owned());
    }
    check_distinct(&values)?;
    Ok((key.trim().into(), values))
}

/// Takes in all that bears on a run's results, with the content of the files that its roles read.
fn hash_scenario<'a>(json: &'a Json, place: &mut Vec<&'a str>, hasher: &mut Xxh3) -> Result<()> {
    match (place.as_slice(), json) {
        (["eval", "data"], _) => {}
        (["run", key], _) if RUN_KEYS_IGNORED.contains(key) => {}
        (["models", _, key], _) if MODEL_KEYS_IGNORED.contains(key) => {}
        ([.., "path"], Json::String(path)) if Path::new(path).is_file() => {
            let lines = BufReader::new(File::open(path).with_context(|| format!("can't read {path}"))?).split(b'\n');
            for line in lines {
                hasher.update(&line?);
                hasher.update(b"\n");
            }
        }
        (_, Json::Object(table)) if !table.is_empty() => {
            // The order of keys is left out, since merely setting one may move it.
            let mut entries: Vec<_> = table.iter().collect();
            entries.sort_by_key(|(key, _)| *key);
            for (key, value) in entries {
                place.push(key);
                hash_scenario(value, place, hasher)?;
                place.pop();
            }
        }
        _ => hasher.update(format!("{place:?}{json}").as_bytes()),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::parse_axis;

    #[test]
    fn commas_part_values_except_inside_one() {
        let values = |axis| parse_axis(axis).unwrap().1;
        assert_eq!(values("a.b=1, 2.5,Qwen/Qwen3-8B"), ["1", "2.5", "Qwen/Qwen3-8B"]);
        assert_eq!(values("clip=[0.8, 1.2],[0.8,1.28]"), ["[0.8, 1.2]", "[0.8,1.28]"]);
        assert_eq!(
            values(r#"f="max(a, b) == 1",{ x = 1, y = [2, 3] }"#),
            [r#""max(a, b) == 1""#, "{ x = 1, y = [2, 3] }"]
        );
        for (axis, fault) in [("a", "KEY="), ("a=1,", "empty"), ("a=[1,2", "whole"), ("a=1,1", "twice")] {
            assert!(parse_axis(axis).unwrap_err().to_string().contains(fault), "{axis}");
        }
    }
}
