//! Checks `eval.best` as far as can be done before a run. Only a run shows which metrics a node has.

use rubrium_actors::{ValidationErrors, scenario::Scenario, suggestion};

/// The metrics that are of no node: of a step, and of an evaluation.
const OF_STEPS: &[&str] =
    &["step", "step_seconds", "rollout_seconds", "episodes", "dropped", "declined", "staleness", "cost"];
const OF_EVALUATIONS: &[&str] = &["score", "seconds", "episodes", "dropped", "cost"];

pub fn check(scenario: Scenario) -> Result<Scenario, ValidationErrors> {
    let Some(metric) = scenario.eval.as_ref().map(|eval| &eval.best.metric) else { return Ok(scenario) };
    let (prefix, own) = if metric.starts_with("eval/") { ("eval/", OF_EVALUATIONS) } else { ("", OF_STEPS) };
    let nodes = scenario.nodes.iter().filter(|(_, node)| node.fires(!prefix.is_empty()));
    let known = Vec::from_iter(own.iter().copied().chain(nodes.map(|(name, _)| name.as_str())));
    let first = metric[prefix.len()..].split(['/', '.']).next().unwrap_or_default();
    if known.contains(&first) {
        return Ok(scenario);
    }
    let starts =
        known.iter().map(|name| format!("{prefix}{name}")).chain(prefix.is_empty().then(|| "eval/score".into()));
    let mut errors = ValidationErrors::default();
    let suggested = suggestion(&format!("{prefix}{first}"), starts);
    errors.add("eval.best", format!("the run will have no metric `{metric}`; {suggested}"));
    Err(errors)
}
