//! Whether a step taught a model anything.

use rubrium_actors::{
    Kind,
    scenario::{Node, Scenario},
};

use super::Figures;

/// A real update had something to learn from, and was applied. Weight decay and rounding alone make none.
pub fn is_real(scenario: &Scenario, step: &Figures) -> bool {
    let mut learners = scenario.nodes.iter().filter(|(_, node)| node.ports.trains.is_some());
    learners.any(|(name, node)| has_signal(scenario, name, node, step) && was_applied(name, step))
}

fn has_signal(scenario: &Scenario, name: &str, node: &Node, step: &Figures) -> bool {
    let figure = |port: &str, key: &str| step.get(&format!("{name}/{port}/{key}"));
    let kind = |port: &String| scenario.nodes[&node.inputs[port].node].ports.outputs[node.inputs[port].output].1;
    let groups: Vec<_> = (node.inputs.keys())
        .filter(|port| kind(port) == Kind::Rewards && figure(port, "constant_share").is_some())
        .collect();
    // It learns from examples, or in a way of its own.
    if groups.is_empty() {
        let is_idle = ["turn", "groups"].iter().any(|key| step.get(&format!("{name}/{key}")) == Some(0.0));
        return step.or_zero("episodes") > 0.0 && !is_idle;
    }
    let is_positive = |port: &str, key: &str| figure(port, key).is_some_and(|value| value > 0.0);
    let distils = distils(scenario, name, node);
    groups.iter().any(|port| is_positive(port, "tokens") && (distils || is_positive(port, "abs_advantage")))
}

/// A KL term teaches by itself, unless its model is the one that training began from.
fn distils(scenario: &Scenario, name: &str, node: &Node) -> bool {
    let table = &scenario.resolved.table;
    let weights = |model: Option<&str>| &table["models"][model.unwrap_or_default()]["weights"];
    let kl = &table["nodes"][name]["kl"];
    kl["weight"].as_f64() > Some(0.0) && weights(kl["model"].as_str()) != weights(node.ports.trains.as_deref())
}

/// A model need not report these figures.
fn was_applied(name: &str, step: &Figures) -> bool {
    let figure = |key: &str| step.get(&format!("{name}/{key}"));
    let has_gradient = figure("grad_norm").map_or(figure("skipped_updates").unwrap_or(0.0) == 0.0, |norm| norm > 0.0);
    has_gradient && figure("learning_rate") != Some(0.0)
}
