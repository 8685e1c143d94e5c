//! Turns the command line into checked variants.

use anyhow::{Context, Result, ensure};
use indexmap::{IndexMap, IndexSet};
use rubrium_actors::{Registry, suggestion};

use super::{
    Args,
    variant::{Variant, label},
};

const MOST_RUNS: usize = 10_000;

pub struct Plan {
    /// The keys that are varied.
    pub keys: Vec<String>,
    pub variants: Vec<Variant>,
}

impl Plan {
    /// Reports the errors of all the variants at once.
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
        let mut combinations = vec![Vec::new()];
        for (key, values) in &axes {
            let pairs = || values.iter().map(|value| (key.as_str(), value.as_str()));
            combinations =
                combinations.iter().flat_map(|before| pairs().map(|pair| [&before[..], &[pair]].concat())).collect();
        }

        let mut variants = Vec::new();
        // Each error, with the variants that have it.
        let mut errors: IndexMap<String, Vec<String>> = IndexMap::new();
        for scenario in &args.scenarios {
            for varied in &combinations {
                match Variant::new(scenario, varied, args, registry) {
                    Ok(variant) => variants.push(variant),
                    Err(error) => errors.entry(format!("{error:#}")).or_default().push(label(scenario, varied, args)),
                }
            }
        }
        let errors: Vec<_> = errors.iter().map(|(error, labels)| format!("{}: {error}", labels.join(", "))).collect();
        ensure!(errors.is_empty(), "no run was started\n{}", errors.join("\n"));
        let plan = Self { keys: axes.into_keys().collect(), variants };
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
            let nodes: IndexSet<_> = self.variants.iter().flat_map(|variant| &variant.names).collect();
            ensure!(
                node == "dropped" || nodes.iter().any(|known| *known == node),
                "--metric {metric}: no node or model is named `{node}`; {}",
                suggestion(node, nodes)
            );
        }
        Ok(())
    }
}

fn check_distinct(names: &[String]) -> Result<()> {
    let mut seen = IndexSet::new();
    names.iter().try_for_each(|name| {
        ensure!(seen.insert(name.trim_start_matches("./")), "`{name}` is there twice");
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
        for (axis, error) in [("a", "KEY="), ("a=1,", "empty"), ("a=[1,2", "whole"), ("a=1,1", "twice")] {
            assert!(parse_axis(axis).unwrap_err().to_string().contains(error), "{axis}");
        }
    }
}
