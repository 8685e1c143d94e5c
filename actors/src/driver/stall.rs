//! Says who waits for what, when nothing has finished for a long time.

use indexmap::IndexMap;

use super::network::InFlight;
use crate::scenario::Scenario;

pub(super) fn describe<'a>(scenario: &Scenario, in_flight: impl Iterator<Item = &'a InFlight>) -> String {
    // Each line, with the tasks that it is true of.
    let mut lines: IndexMap<String, Vec<&str>> = IndexMap::new();
    for InFlight { episode, reports, .. } in in_flight {
        let is_done = |node: &str| reports.iter().any(|report| *report.node == *node);
        for (name, node) in scenario.nodes.iter().filter(|(name, node)| node.fires(episode.held_out) && !is_done(name))
        {
            let empty = node.inputs.iter().filter(|(_, source)| !is_done(&source.node));
            let ports: Vec<String> = empty.map(|(port, source)| format!("`{port}` (from `{}`)", source.node)).collect();
            let line = match &node.ports.model {
                _ if !ports.is_empty() => format!("`{name}` waits on its port {}", ports.join(" and ")),
                Some(model) => format!("`{name}` is at work, with the model `{model}`"),
                None => format!("`{name}` is at work"),
            };
            lines.entry(line).or_default().push(&episode.task.id);
        }
    }
    let line = |(line, tasks): (String, Vec<&str>)| match tasks[..] {
        [only] => format!("\n  {line}, for task {only:?}"),
        _ => format!("\n  {line}, for {} tasks such as {:?}", tasks.len(), tasks[0]),
    };
    let lines: String = lines.into_iter().map(line).collect();
    format!("no node has finished anything for {} s; still waiting:{lines}", scenario.run.stall_after)
}
