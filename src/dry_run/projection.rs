//! The whole run's calls, tokens, cost and time, if every episode were like the one that was tried.

use std::{rc::Rc, time::Duration};

use anyhow::Result;
use indexmap::IndexMap;
use indicatif::HumanDuration;
use rubrium_actors::{data::Dataset, run_folder::StepRecord, scenario::Scenario};
use rubrium_policies::openai::OpenAiSpec;
use serde::Deserialize;

use super::recorder::{Log, Work};

pub struct Plan {
    steps: u64,
    episodes: u64,
    evaluations: u64,
    held_out_episodes: u64,
}

impl Plan {
    pub fn of(scenario: &Scenario, data: &Dataset) -> Self {
        let (run, tasks) = (&scenario.run, if scenario.has_steps() { data.train.len() as u64 } else { 0 });
        let (batch, per_epoch) = (run.batch.get() as u64, tasks.div_ceil(run.batch.get() as u64));
        let steps = run.steps.filter(|_| tasks > 0).unwrap_or(per_epoch.saturating_mul(run.epochs));
        let episodes = (steps / per_epoch.max(1)).saturating_mul(tasks) + steps % per_epoch.max(1) * batch;
        let every = scenario.eval.as_ref().and_then(|eval| eval.every).map_or(u64::MAX, u64::from);
        let evaluations = 1 + steps.div_ceil(every);
        Self { steps, episodes, evaluations, held_out_episodes: evaluations * data.held_out.len() as u64 }
    }

    /// `metrics` has the first evaluation's line, if there is one, and the step's.
    pub fn project(
        &self,
        scenario: &Scenario,
        logs: &IndexMap<String, Rc<Log>>,
        metrics: &[StepRecord],
    ) -> Result<String> {
        let (episodes, held_out) = (self.episodes as f64, self.held_out_episodes as f64);
        let [evaluated, stepped] = [metrics.first(), metrics.last()];
        let figure =
            |step: Option<&StepRecord>, name: &str| *step.and_then(|step| step.metrics.get(name)).unwrap_or(&0.0);
        let total =
            |name: &str| episodes * figure(stepped, name) + held_out * figure(evaluated, &format!("eval/{name}"));

        let Self { steps, .. } = self;
        let mut shown = format!("The whole run: {steps} steps, {episodes} episodes and {held_out} held-out episodes\n");
        shown += &format!("  {:20} {:>14} {:>14} {:>10}\n", "node", "tokens in", "tokens out", "cost");
        for (name, _) in scenario.nodes.iter().filter(|(_, node)| node.ports.models().next().is_some()) {
            let [prompt, output, cost] =
                ["prompt_tokens", "output_tokens", "cost"].map(|key| total(&format!("{name}/{key}")));
            shown += &format!("  {name:20} {prompt:14.0} {output:14.0} {cost:10.2}\n");
        }
        let mut seconds = [episodes * (figure(stepped, "step_seconds") - figure(stepped, "rollout_seconds")); 2];
        shown += &format!("  {:20} {:>14}   busy for\n", "model", "calls");
        for (name, log) in logs {
            let mut table = scenario.resolved.table["models"][name].clone();
            let is_openai = table["type"] == "openai";
            table
                .as_object_mut()
                .into_iter()
                .for_each(|table| table.retain(|key, _| key != "type" && key != "sampling"));
            let server = is_openai.then(|| OpenAiSpec::deserialize(table)).transpose()?;
            // A server's slots, which one episode may leave idle, are all in use in a real step.
            let busy = |work: Work| {
                server.as_ref().map_or(work.seconds, |server| server.seconds_when_full(work.calls, work.seconds))
            };
            let (trained, scored) = (log.trained.get(), log.held_out.get());
            let calls = episodes * trained.calls as f64 + held_out * scored.calls as f64;
            let nodes = scenario.nodes.iter().filter(|(_, node)| node.ports.models().any(|model| model == name));
            let tokens: f64 = nodes
                .flat_map(|(node, _)| ["prompt", "output"].map(|side| total(&format!("{node}/{side}_tokens"))))
                .sum();
            let paced = server.as_ref().map_or(0.0, |server| server.seconds_at_its_rates(calls, tokens));
            let busy = (episodes * busy(trained) + held_out * busy(scored)).max(paced);
            // A local model batches a step's episodes, which at best then take no longer than one.
            let batched = *steps as f64 * trained.seconds + self.evaluations as f64 * scored.seconds;
            let busy = [if server.is_some() { busy } else { batched }, busy];
            shown += &format!("  {name:20} {calls:14.0}   {}\n", spoken(busy));
            seconds = [seconds[0] + busy[0], seconds[1] + busy[1]];
        }
        shown += &format!("Projected cost: {:.2}\nProjected time: {}\n", total("cost"), spoken(seconds));
        shown += "Both follow from this one episode. Pools that fill, refilled steps and longer answers add to them.\n";
        Ok(shown)
    }
}

fn spoken(range: [f64; 2]) -> String {
    let [least, most] =
        range.map(|seconds| HumanDuration(Duration::from_secs_f64(seconds.clamp(0.0, 1e12))).to_string());
    if least == most { most } else { format!("{least} to {most}") }
}
