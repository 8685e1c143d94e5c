//! One episode as text: what each node asked, and what it sent.

use std::sync::Arc;

use indexmap::IndexMap;
use rubrium_actors::{
    ChatMessage, Criterion, Graded, Rejected, Rubric, Sample, Turn, run_folder::EpisodeRecord, scenario::Scenario,
};

use crate::terminal::{excerpt, inert};

fn numbers(all: &[f64]) -> String {
    all.iter().filter(|number| !number.is_nan()).map(|number| format!("{number:6.2}")).collect()
}

fn quoted(text: &str) -> String {
    text.lines().map(|line| format!("    | {}\n", inert(line))).collect()
}

pub fn show(scenario: &Scenario, prompts: &IndexMap<Arc<str>, Vec<ChatMessage>>, episode: &EpisodeRecord) -> String {
    let mut shown = format!("Task `{}`\n\n", excerpt(&episode.task));
    for (name, node) in &scenario.nodes {
        let mut body = String::new();
        // A nested node is shown on the first task that it fired on.
        let is_own = |nested: &&EpisodeRecord| nested.task.rsplit('/').nth(1) == node.within.as_deref();
        let episode = episode.nested.iter().find(is_own).unwrap_or(episode);
        for turn in prompts.get(name.as_str()).into_iter().flatten() {
            body += &format!("  first prompt, {}:\n{}", excerpt(&turn.role), quoted(&turn.text()));
        }
        let samples = episode.answers.iter().chain(&episode.proposals);
        for (n, sent) in samples.filter(|sent| sent.node == *name).enumerate() {
            let Sample { text, turns, .. } = &sent.sample;
            let text = if turns.is_empty() { text.clone() } else { Turn::transcript(turns) };
            body += &format!("  sample {}:\n{}", n + 1, quoted(&text));
        }
        for label in (0..node.ports.outputs.len()).map(|output| scenario.label(name, output)) {
            body.extend(episode.verdicts.get(&label).iter().flat_map(|all| &all.rubrics).map(verdicts));
            body.extend(episode.rubrics.get(&label).iter().flat_map(|all| all.iter()).map(rejections));
            let values = episode.scores.get(&label).or(episode.rewards.get(&label).map(|group| &group.rewards));
            body.extend(values.map(|values| format!("{}  {label}\n", numbers(values))));
        }
        if !body.is_empty() {
            shown += &format!("{name} ({})\n{body}\n", node.role_name);
        }
    }
    shown
}

/// A row for each criterion, and a column for each answer.
fn verdicts(graded: &Graded) -> String {
    let row = |(Criterion { weight, text, .. }, met): (&Criterion, _)| {
        format!("{}  {weight:+}: {}\n", numbers(met), excerpt(text))
    };
    graded.rows().map(row).collect()
}

fn rejections(rubric: &Rubric) -> String {
    let line = |one: &Rejected| format!("  rejected \"{}\": {}\n", excerpt(&one.criterion.text), excerpt(&one.reason));
    rubric.rejected.iter().map(line).collect()
}
