//! The part of a scenario that scores answers, for answers that are written elsewhere.

use std::{collections::HashSet, rc::Rc};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;

use super::{Node, Registry, Resolved, Scenario, Source};
use crate::{
    data::Shape,
    role::{Firing, Index, Outputs, Ports, Role},
    types::{Failure, Kind, Task, ValidationErrors, Value},
};

/// A scenario with no learner, whose answers come with each episode.
pub struct Reward {
    pub scenario: Scenario,
    /// What the learner would have been given for the answers, or else the evaluation's score.
    pub source: Source,
    /// How many answers the scenario itself would have drawn for a task.
    pub group_size: usize,
    /// A scenario that only evaluates treats every task as held out.
    pub(crate) held_out: bool,
}

struct GivenAnswers;

#[async_trait(?Send)]
impl Role for GivenAnswers {
    fn ports(&self) -> Ports {
        Ports::default().output("samples", Kind::Samples, Index::Own)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        Ok(vec![Value::Samples(firing.episode.given.as_ref().context("no answers were given")?.samples.clone())])
    }
}

impl Reward {
    pub fn of(resolved: Resolved, registry: &Registry) -> Result<Self> {
        ensure!(resolved.table.get("phases").is_none(), "it has phases; name a scenario with only the one to score by");
        let mut scenario = Scenario::wire(resolved, registry, false)?;
        // Any task may be asked about.
        scenario.run.max_tasks = None;
        let held_out = !scenario.has_steps();
        scenario.nodes.retain(|_, node| node.fires(held_out));
        let writes = |node: &Node| node.ports.answers || node.role_name == "stored";
        let writers = Vec::from_iter(scenario.nodes.iter().filter(|(_, node)| writes(node)));
        let [(writer, replaced)] = writers[..] else {
            bail!("a reward needs one node that answers, and it has {}", writers.len());
        };
        let (writer, group_size) = (writer.clone(), replaced.ports.draws.unwrap_or(1));
        ensure!(replaced.within.is_none(), "its answers are to tasks that a model writes");
        let mut read = scenario.nodes.values().flat_map(|node| node.inputs.values());
        ensure!(
            read.all(|source| source.node != writer || source.output == 0),
            "it reads more of `{writer}` than its answers, such as an environment's reward"
        );
        let learners = scenario.nodes.values().filter(|node| node.ports.trains.is_some());
        let mut trained = learners.flat_map(|node| node.inputs.values());
        let source = match trained.find(|source| scenario.sampler(source) == Some(&writer)) {
            None if !held_out => bail!("no learner is given a reward for the answers of `{writer}`"),
            source => source.or(scenario.eval_score.as_ref()).context("it has no [eval]")?.clone(),
        };

        let given = Node {
            role_name: "given",
            role: Rc::new(GivenAnswers),
            ports: GivenAnswers.ports(),
            inputs: Default::default(),
            within: None,
            in_steps: !held_out,
            in_eval: held_out,
            sees_rubric: false,
        };
        scenario.nodes[&writer] = given.into();
        let remembers = scenario.nodes.iter().filter(|(_, node)| node.ports.sink && node.ports.store.is_some());
        let mut needed: HashSet<String> = remembers.map(|(name, _)| name).chain([&source.node]).cloned().collect();
        for (name, node) in scenario.nodes.iter().rev() {
            if needed.contains(name) {
                needed.extend(node.inputs.values().map(|source| source.node.clone()));
            }
        }
        scenario.nodes.retain(|name, _| needed.contains(name));
        scenario.models.retain(|name, spec| {
            spec.trainable = false;
            scenario.nodes.values().any(|node| node.ports.models().any(|asked| asked == name))
        });
        scenario.check_demands()?;
        Ok(Self { scenario, source, group_size, held_out })
    }

    /// Whether scoring a group changes its pools.
    pub fn evolves(&self) -> bool {
        self.scenario.nodes.values().any(|node| node.ports.sink && node.ports.store.is_some())
    }

    /// Reads a row as the scenario reads those of its files. One with no id has the id `row-0`.
    pub fn task(&self, row: serde_json::Value) -> Result<Task> {
        let shape = Shape { fields: self.scenario.run.fields.clone(), pitfalls: self.scenario.run.pitfalls };
        Ok(Task { place: "the task".into(), ..shape.task(row, 0, [].into())? })
    }

    /// Lets the roles object to a task that was in no file.
    pub fn check(&self, task: &Task) -> Result<()> {
        let mut errors = ValidationErrors::default();
        self.scenario.observe(task, self.held_out);
        self.scenario.check_task(task, self.held_out, &mut errors);
        ensure!(errors.is_empty(), errors.messages.join("\n"));
        Ok(())
    }
}
