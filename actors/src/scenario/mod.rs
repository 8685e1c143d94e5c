//! A scenario: its settings, and the checked graph of its nodes.

mod copy;
mod dataset;
mod declarations;
mod defaults;
mod demands;
mod draw;
mod files;
mod layers;
mod lengths;
mod limits;
mod options;
mod paths;
mod phases;
mod registry;
mod reward;
mod settings;
mod trained;
mod wiring;

use std::{rc::Rc, sync::Arc};

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value as Json;

use self::registry::Entry;
pub use self::{
    copy::builtin_files,
    dataset::check_files,
    declarations::Declarations,
    files::{digest_of_file, imported_files},
    layers::Resolved,
    phases::Phase,
    registry::Registry,
    reward::Reward,
    settings::{Eval, Run, Scope, Store},
};
use crate::{
    model::PolicySpec,
    role::{Ports, Role},
    types::{Sampling, Task, ValidationErrors, suggestion},
};

pub struct Scenario {
    pub resolved: Resolved,
    pub declarations: Declarations,
    pub run: Run,
    /// Absent unless it names held-out tasks.
    pub eval: Option<Arc<Eval>>,
    /// The output that scores held-out answers.
    pub eval_score: Option<Source>,
    /// Only those that a node names.
    pub models: IndexMap<String, ModelSpec>,
    pub stores: IndexMap<String, Store>,
    /// Each after all that it reads from.
    pub nodes: IndexMap<String, Rc<Node>>,
    /// The nodes that feed no sink.
    pub pruned: Vec<String>,
}

pub struct ModelSpec {
    pub type_name: &'static str,
    pub policy: Rc<dyn PolicySpec>,
    pub sampling: Sampling,
    pub trainable: bool,
}

pub struct Node {
    pub role_name: &'static str,
    pub role: Rc<dyn Role>,
    pub ports: Ports,
    pub inputs: IndexMap<String, Source>,
    /// If it is nested, the node for each of whose tasks it fires.
    pub within: Option<String>,
    in_steps: bool,
    in_eval: bool,
    /// Whether the task's own criteria are wired straight to it.
    sees_rubric: bool,
}

/// An output of a node.
#[derive(Clone, Debug)]
pub struct Source {
    pub node: String,
    pub output: usize,
}

impl Node {
    pub fn fires(&self, held_out: bool) -> bool {
        if held_out { self.in_eval } else { self.in_steps }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Tables {
    run: Run,
    eval: Option<Eval>,
    models: IndexMap<String, Json>,
    stores: IndexMap<String, Json>,
    nodes: IndexMap<String, Json>,
}

impl Scenario {
    /// Finds every error that can be found without loading a model.
    pub fn check(resolved: Resolved, registry: &Registry) -> Result<Self, ValidationErrors> {
        let scenario = Self::wire(resolved, registry, true)?;
        scenario.check_demands().map(|()| scenario)
    }

    /// Unless it `will_train`, its learners only say which rewards count, and may name any model.
    fn wire(resolved: Resolved, registry: &Registry, will_train: bool) -> Result<Self, ValidationErrors> {
        let mut errors = ValidationErrors::default();
        let Tables { mut run, mut eval, models, stores, nodes } =
            options::parse(resolved.table.clone(), "", &mut errors).unwrap_or_default();
        let declarations = Declarations::of(&resolved.table, &Json::Null, registry);
        declarations.check_secrets(&resolved.table, &mut errors);
        run.check(&mut errors);
        eval.iter().for_each(|eval| eval.check(&mut errors));
        for (table, names) in [("models", models.keys()), ("nodes", nodes.keys())] {
            for name in names.filter(|name| !is_plain_name(name)) {
                errors.add(format!("{table}.{name}"), "a name may hold only letters, digits, `_` and `-`");
            }
        }

        let mut specs = IndexMap::new();
        for (name, table) in &models {
            let (mut table, place) = (table.clone(), format!("models.{name}"));
            let sampling: Sampling = take(&mut table, "sampling", &place, &mut errors);
            sampling.problems().iter().for_each(|problem| errors.add(&place, problem));
            if let Some((type_name, policy)) = build(&registry.policies, table, &place, &mut errors) {
                policy.problems().iter().for_each(|problem| errors.add(&place, problem));
                specs.insert(name.clone(), ModelSpec { type_name, policy, sampling, trainable: false });
            }
        }
        let mut drafts = IndexMap::new();
        for (name, mut table) in nodes {
            let place = format!("nodes.{name}");
            let inputs = take(&mut table, "inputs", &place, &mut errors);
            let role = build(&registry.roles, table, &place, &mut errors);
            if let Some(ports) = role.as_ref().map(|(_, role)| role.ports()) {
                check_resource("model", ports.models().chain(&ports.trains), &models, &place, &mut errors);
                check_resource("store", ports.store.iter(), &stores, &place, &mut errors);
                if ports.writes.is_some_and(|file| !file.split('.').all(is_plain_name)) {
                    errors.add(&place, "the file that it writes must have a plain name, such as rubrics.jsonl");
                }
                let trained = ports.trains.filter(|_| will_train).and_then(|model| specs.get(&model));
                if trained.is_some_and(|spec| !spec.policy.can_be_trained()) {
                    errors
                        .add(format!("{place}.model"), "a served model can't be trained, unless its type is `tinker`");
                }
            }
            drafts.insert(name, wiring::Draft { role, inputs });
        }

        let store = |(name, table): (String, Json)| {
            options::parse(table, &format!("stores.{name}"), &mut errors).map(|store| (name, store))
        };
        let stores: IndexMap<String, Store> = stores.into_iter().filter_map(store).collect();
        for (name, _) in
            stores.iter().filter(|(_, store)| store.similarity.is_some_and(|least| least <= 0.0 || least > 1.0))
        {
            errors.add(format!("stores.{name}.similarity"), "must be above 0 and at most 1");
        }

        let has_sink = drafts.values().any(|draft| draft.role.as_ref().is_some_and(|(_, role)| role.ports().sink));
        if let Some(eval) = eval.as_mut().filter(|eval| !has_sink && eval.split.is_none()) {
            // With nothing to train, the tasks are there to be scored.
            eval.data = run.data.take().or(eval.data.take());
            eval.max_tasks = run.max_tasks.or(eval.max_tasks);
        }
        let eval = eval.filter(|eval| eval.data.is_some() || eval.split.is_some() || !has_sink);
        let graph = wiring::connect(&drafts, eval.as_ref(), &mut errors);
        if graph.nodes.is_empty() && errors.is_empty() {
            errors.add(
                "nodes",
                "nothing would run: no node trains a model or writes to a store or a file, and there is no [eval]",
            );
        }
        specs.retain(|name, spec| {
            spec.trainable = graph.nodes.values().any(|node| node.ports.trains.as_ref() == Some(name));
            spec.trainable || graph.nodes.values().any(|node| node.ports.models().any(|asked| asked == name))
        });
        for (name, _) in specs.iter().filter(|(_, spec)| spec.policy.lacks_price() && run.max_cost.is_some()) {
            errors.add(format!("models.{name}"), "needs a `price` for run.max_cost to count; it may be 0");
        }
        if !errors.is_empty() {
            return Err(errors);
        }
        let wiring::Graph { nodes, eval_score } = graph;
        let pruned = drafts.into_keys().filter(|name| !nodes.contains_key(name)).collect();
        let eval = eval.map(Arc::new);
        Ok(Self { resolved, declarations, run, eval, eval_score, models: specs, stores, nodes, pruned })
    }

    /// Lets each role read or start what it needs.
    fn prepare(&self, errors: &mut ValidationErrors) {
        for (name, node) in &self.nodes {
            if let Err(error) = node.role.prepare(&Vec::from_iter(node.inputs.keys())) {
                errors.add(format!("nodes.{name}"), format!("{error:#}"));
            }
        }
    }

    /// Shows the task to each role that will fire on it.
    fn observe(&self, task: &Task, held_out: bool) {
        self.nodes
            .values()
            .filter(|node| node.fires(held_out) && node.within.is_none())
            .for_each(|node| node.role.observe(task));
    }

    /// Lets each role that will see the task object to it.
    pub fn check_task(&self, task: &Task, held_out: bool, errors: &mut ValidationErrors) {
        for (name, node) in self.nodes.iter().filter(|(_, node)| node.fires(held_out)) {
            let criteria = if node.sees_rubric { task.rubric.as_slice() } else { &[] };
            // A nested node is shown its own tasks as they come.
            let checked = if node.within.is_none() { node.role.check_task(task) } else { Ok(()) };
            if let Err(error) = checked.and_then(|()| node.role.check_criteria(criteria)) {
                errors.add(&task.place, format!("{error:#} (node `{name}`)"));
                errors.causes.push(error);
            }
        }
        for (name, store) in self.stores.iter().filter(|(_, store)| !held_out && store.scope.key(task).is_none()) {
            if let Scope::Tag(tag) = &store.scope {
                errors.add(&task.place, format!("has no tag `{tag}:...`, by which the store `{name}` is shared"));
            }
        }
    }

    /// The temperature that a model's table sets for its verdicts. That of one which also writes is for its writing.
    pub fn verdict_temperature(&self, model: &str) -> Option<f64> {
        let mut asking = self.nodes.values().filter(|node| node.ports.models().any(|asked| asked == model));
        self.models[model].sampling.temperature.filter(|_| asking.all(|node| node.ports.judges))
    }

    /// Whether it has steps to take, or only evaluates.
    pub fn has_steps(&self) -> bool {
        self.nodes.values().any(|node| node.in_steps)
    }

    /// `node`, or `node.port` where the node has several outputs.
    pub fn label(&self, node: &str, output: usize) -> String {
        match self.nodes[node].ports.outputs.as_slice() {
            [_] => node.into(),
            outputs => format!("{node}.{}", outputs[output].0),
        }
    }
}

/// Whether it has only letters, digits, `_` and `-`, and so can be part of a port's, a metric's or a file's name.
pub fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-')
}

/// Takes out and parses a key that every table of its sort may have.
fn take<T: Default + for<'a> Deserialize<'a>>(
    table: &mut Json,
    key: &str,
    place: &str,
    errors: &mut ValidationErrors,
) -> T {
    let value = options::remove(table, &[key]);
    value.and_then(|value| options::parse(value, &format!("{place}.{key}"), errors)).unwrap_or_default()
}

/// Builds what the table's `type` names from the rest of the table.
fn build<T: ?Sized>(
    entries: &IndexMap<&'static str, Entry<T>>,
    mut table: Json,
    place: &str,
    errors: &mut ValidationErrors,
) -> Option<(&'static str, Rc<T>)> {
    let Some(Json::String(name)) = options::remove(&mut table, &["type"]) else {
        errors.add(place, format!("needs a `type`; {}", suggestion("", entries.keys())));
        return None;
    };
    let Some((name, entry)) = entries.get_key_value(name.as_str()) else {
        errors.add(format!("{place}.type"), format!("unknown type `{name}`; {}", suggestion(&name, entries.keys())));
        return None;
    };
    Some((name, (entry.build)(table, place, errors)?))
}

fn check_resource<'a, T>(
    sort: &str,
    named: impl Iterator<Item = &'a String>,
    known: &IndexMap<String, T>,
    place: &str,
    errors: &mut ValidationErrors,
) {
    for name in named.filter(|name| !known.contains_key(*name)) {
        errors
            .add(format!("{place}.{sort}"), format!("no {sort} is named `{name}`; {}", suggestion(name, known.keys())));
    }
}
