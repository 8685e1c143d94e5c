//! Checks the edges between nodes, orders the nodes, and prunes those that feed nothing.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use indexmap::IndexMap;

use super::{Eval, Node, Source};
use crate::{
    role::{Index, Input, Ports, Role},
    types::{FOR_EACH, Kind, ValidationErrors, suggestion},
};

/// A node as written. Its role is absent if it could not be built; that error is already reported.
pub(super) struct Draft {
    pub role: Option<(&'static str, Rc<dyn Role>)>,
    pub inputs: IndexMap<String, String>,
}

pub(super) struct Graph {
    pub nodes: IndexMap<String, Rc<Node>>,
    pub eval_score: Option<Source>,
}

/// Whose samples a value has an entry for.
#[derive(Clone, Copy, PartialEq)]
enum Axis<'a> {
    Single,
    Samples(&'a str),
    /// A judge's own.
    Replies(&'a str),
    /// Hidden by an error further up, so nothing more is said about it.
    Unknown,
}

#[derive(Clone, Copy)]
struct Shape<'a> {
    kind: Kind,
    index: Axis<'a>,
    /// For verdicts, the answers that were judged.
    answers: Axis<'a>,
    /// The outputs that first had the samples of `index` and of `answers`. A revision lines up with a draft that it didn't write.
    authors: [Option<(&'a str, usize)>; 2],
}

struct Checker<'a, 'f> {
    drafts: &'a IndexMap<String, Draft>,
    ports: HashMap<&'a str, Ports>,
    /// The outputs of the nodes checked so far.
    shapes: HashMap<&'a str, Vec<Shape<'a>>>,
    /// Those that are nested, each with the node for whose tasks it fires.
    within: HashMap<&'a str, &'a str>,
    errors: &'f mut ValidationErrors,
}

pub(super) fn connect(drafts: &IndexMap<String, Draft>, eval: Option<&Eval>, errors: &mut ValidationErrors) -> Graph {
    let order = sort(drafts, errors);
    let ports = drafts.iter().filter_map(|(name, draft)| Some((name.as_str(), draft.role.as_ref()?.1.ports())));
    let mut checker =
        Checker { drafts, ports: ports.collect(), shapes: HashMap::new(), within: HashMap::new(), errors };
    let edges: IndexMap<&str, _> = order.into_iter().map(|name| (name, checker.check_node(name))).collect();
    checker.check_one_learner_per_model();
    let eval_score = eval.and_then(|eval| checker.resolve(&eval.score, &[Kind::Scores, Kind::Rewards], "eval.score"));
    let eval_score = eval_score.map(|(source, _)| source);
    let also = eval.iter().flat_map(|eval| &eval.also).filter_map(|node| checker.find_node(node, "eval.also"));
    let mut scoring: HashSet<String> = also.map(str::to_owned).collect();
    scoring.extend(eval_score.iter().map(|source| source.node.clone()));
    for node in drafts.keys().filter(|node| scoring.contains(*node) && checker.within.contains_key(node.as_str())) {
        checker.errors.add("eval", format!("`{node}` is nested, so it doesn't score the held-out tasks themselves"));
    }

    let feeding = |mut needed: HashSet<String>| {
        for (name, inputs) in edges.iter().rev() {
            if needed.contains(*name) {
                needed.extend(inputs.values().map(|source| source.node.clone()));
            }
        }
        needed
    };
    let sinks = checker.ports.iter().filter(|(_, ports)| ports.sink).map(|(name, _)| name.to_string());
    let in_steps = feeding(sinks.collect());
    let in_eval = feeding(scoring);
    let node = |(name, inputs): (&str, IndexMap<String, Source>)| {
        let (role_name, role) = drafts[name].role.clone()?;
        let (in_steps, in_eval) = (in_steps.contains(name), in_eval.contains(name));
        let sends_rubric =
            |node: &str| drafts[node].role.as_ref().is_some_and(|(_, role)| role.ports().sends_task_rubric);
        let sees_rubric = inputs.values().any(|source| sends_rubric(&source.node));
        let within = checker.within.get(name).map(|source| source.to_string());
        let node = Node { role_name, ports: role.ports(), role, inputs, within, in_steps, in_eval, sees_rubric };
        (in_steps || in_eval).then(|| (name.to_owned(), Rc::new(node)))
    };
    Graph { nodes: edges.into_iter().filter_map(node).collect(), eval_score }
}

fn split_source(source: &str) -> (&str, Option<&str>) {
    source.split_once('.').map_or((source, None), |(node, port)| (node, Some(port)))
}

/// Puts each node after those that it reads from, and otherwise as written. Reports each edge that closes a cycle.
fn sort<'a>(drafts: &'a IndexMap<String, Draft>, errors: &mut ValidationErrors) -> Vec<&'a str> {
    let mut order = Vec::new();
    let mut seen = HashSet::new();
    for (root, draft) in drafts {
        let mut path = Vec::new();
        path.extend(seen.insert(root.as_str()).then(|| (root.as_str(), draft.inputs.iter())));
        while let Some((name, inputs)) = path.last_mut() {
            let name = *name;
            let Some((port, source)) = inputs.next() else {
                order.push(name);
                path.pop();
                continue;
            };
            let Some((next, draft)) = drafts.get_key_value(split_source(source).0) else { continue };
            if seen.insert(next) {
                path.push((next, draft.inputs.iter()));
            } else if let Some(start) = path.iter().position(|(name, _)| name == next) {
                let cycle: Vec<&str> = path[start..].iter().rev().map(|(name, _)| *name).collect();
                let problem = format!("closes a cycle: {next} -> {}", cycle.join(" -> "));
                errors.add(format!("nodes.{name}.inputs.{port}"), problem);
            }
        }
    }
    order
}

impl<'a> Checker<'a, '_> {
    fn check_node(&mut self, name: &'a str) -> IndexMap<String, Source> {
        let draft = &self.drafts[name];
        let place = |port: &str| format!("nodes.{name}.inputs.{port}");
        let (Some((_, role)), Some(ports)) = (&draft.role, self.ports.get(name).cloned()) else {
            draft.inputs.iter().for_each(|(port, source)| _ = self.find_node(split_source(source).0, &place(port)));
            return IndexMap::new();
        };
        let unwired = || ports.inputs.iter().filter(|(port, _)| !draft.inputs.contains_key(*port));
        for (port, input) in unwired().filter(|(_, input)| !input.optional) {
            self.errors.add(place(port), format!("is not wired; it needs {}", either(&input.kinds)));
        }
        if let Some(others) = ports.other_inputs.as_ref().filter(|others| !others.optional && draft.inputs.is_empty()) {
            self.errors.add(format!("nodes.{name}.inputs"), format!("is empty; it needs {}", either(&others.kinds)));
        }

        let (mut edges, mut wired) = (IndexMap::new(), Vec::new());
        for (port, source) in &draft.inputs {
            let Some(input) = self.find_input(&ports, port, source, &place(port)) else { continue };
            let resolved = self.resolve(source, &input.kinds, &place(port));
            wired.extend(resolved.map(|(edge, shape)| (port, source, input, edge, shape)));
        }
        let nesting = wired.iter().filter(|(_, _, input, ..)| !input.gathers);
        self.nest(name, &ports, nesting.map(|(port, _, _, edge, _)| (port.as_str(), edge)));

        let mut shapes: IndexMap<&str, Shape> = IndexMap::new();
        let mut aligned_with = None;
        for (port, source, input, edge, mut shape) in wired {
            if ports.paired.contains(port) && shape.kind == Kind::Verdicts {
                shape.index = shape.answers;
            }
            let gathered = self.gather(name, &input, &edge, &mut shape);
            if let Some(problem) =
                gathered.or_else(|| self.index_problem(&ports, &input, shape, port, &mut aligned_with))
            {
                shape.index = Axis::Unknown;
                self.errors.add(place(port), format!("`{source}` {problem}"));
            }
            if ports.reads_tokens.contains(port) && self.ports[edge.node.as_str()].lacks_tokens {
                let advice = format!("`nodes.{}.tokens` can name a field that has them", edge.node);
                self.errors.add(place(port), format!("nothing counts the tokens of `{source}`; {advice}"));
            }
            if self.within.contains_key(edge.node.as_str()) && !self.within.contains_key(name) {
                shape.kind = Kind::Results;
            }
            edges.insert(port.clone(), edge);
            shapes.insert(port, shape);
        }
        // With an input missing, a role would only repeat that error in other words.
        if shapes.len() == draft.inputs.len() {
            let kinds = shapes
                .iter()
                .filter(|(port, _)| **port != FOR_EACH)
                .map(|(port, shape)| (port.to_string(), shape.kind))
                .collect();
            role.problems(&kinds).iter().for_each(|problem| self.errors.add(format!("nodes.{name}"), problem));
        }

        let index_of = |port| shapes.get(port).map_or(Axis::Unknown, |shape| shape.index);
        let outputs = ports.outputs.iter().enumerate().map(|(output, &(_, kind, index))| {
            let answers_of = |port| shapes.get(port).map_or(Axis::Unknown, |shape| shape.answers);
            let author = |port, of: usize| shapes.get(port).and_then(|shape| shape.authors[of]);
            let paired = || aligned_with.map_or(Axis::Unknown, |(_, axis)| axis);
            let (index, answers, authors) = match index {
                Index::Single => (Axis::Single, Axis::Unknown, [None; 2]),
                Index::Own => (Axis::Samples(name), Axis::Unknown, [Some((name, output)), None]),
                Index::Paired => (paired(), Axis::Unknown, [Some((name, output)), None]),
                Index::Replies => (Axis::Replies(name), Axis::Unknown, [Some((name, output)), None]),
                Index::Like(port) => (index_of(port), answers_of(port), [author(port, 0), author(port, 1)]),
                Index::Crossed { rubrics, answers } => {
                    (index_of(rubrics), index_of(answers), [author(rubrics, 0), author(answers, 0)])
                }
                Index::SomeOf(port) => (Axis::Single, answers_of(port), [None, author(port, 1)]),
                Index::AnswersOf(port) => (answers_of(port), Axis::Unknown, [author(port, 1), None]),
            };
            Shape { kind, index, answers, authors }
        });
        self.shapes.insert(name, outputs.collect());
        edges
    }

    /// A node is nested if it has `for_each`, or reads one that is.
    fn nest<'p>(&mut self, name: &'a str, ports: &Ports, edges: impl Iterator<Item = (&'p str, &'p Source)>) {
        for (port, edge) in edges {
            let from = self.drafts.get_key_value(&edge.node).expect("was resolved").0.as_str();
            let Some(tasks) = self.within.get(from).copied().or((port == FOR_EACH).then_some(from)) else { continue };
            let first = *self.within.entry(name).or_insert(tasks);
            if first != tasks {
                let problem = format!("is for the tasks of `{tasks}`, but an earlier input is for those of `{first}`");
                self.errors.add(format!("nodes.{name}.inputs.{port}"), problem);
            }
        }
        if let Some(tasks) =
            self.within.get(name).filter(|_| ports.outputs.iter().any(|output| output.1 == Kind::Tasks))
        {
            self.errors.add(
                format!("nodes.{name}"),
                format!("sends tasks within those of `{tasks}`, but episodes nest only one deep"),
            );
        }
    }

    /// Outside, what a nested node sends lines up with its tasks. Returns what is wrong with such an edge.
    fn gather(&self, name: &str, input: &Input, edge: &Source, shape: &mut Shape<'a>) -> Option<String> {
        let tasks = *self.within.get(edge.node.as_str())?;
        if let Some(own) = self.within.get(name) {
            return (input.gathers && *own != tasks)
                .then(|| format!("is for the tasks of `{tasks}`, but this node for those of `{own}`"));
        } else if !matches!(shape.kind, Kind::Scores | Kind::Rewards) {
            return Some(format!("is nested, and only scores and rewards come back from the tasks of `{tasks}`"));
        }
        if input.aligned {
            shape.index = self.shapes.get(tasks)?.iter().find(|output| output.kind == Kind::Tasks)?.index;
        }
        None
    }

    /// A role's inputs under free names take few kinds. Wired to anything else, such a name is taken for a slip.
    fn find_input(&mut self, ports: &Ports, port: &str, source: &str, place: &str) -> Option<Input> {
        if port == FOR_EACH {
            return Some(Kind::Tasks.into());
        }
        let named = || ports.inputs.iter().map(|(name, _)| *name);
        let outputs = self.ports.get(split_source(source).0).map(|from| &from.outputs);
        let fits = |input: &Input| outputs.is_none_or(|all| all.iter().any(|(_, kind, _)| input.kinds.contains(kind)));
        let is_free = !ports.inputs.is_empty() && named().all(|name| name != port);
        let mut input = ports.find_input(port).filter(|input| !is_free || fits(input));
        // Of several outputs, the JSON is the one that is meant for prompts.
        let is_shown = ports.shown.iter().any(|name| name == port) && named().all(|name| name != port);
        let means_json = !source.contains('.') && outputs.is_some_and(|all| all.iter().any(|one| one.1 == Kind::Json));
        if let Some(input) = input.as_mut().filter(|_| means_json && is_shown) {
            input.kinds = vec![Kind::Json];
        }
        let advice = suggestion(port, named());
        match (&input, &ports.other_inputs, outputs) {
            (Some(_), ..) => {}
            (None, Some(others), Some(outputs)) if !advice.starts_with("did you mean") => {
                let sent: Vec<Kind> = outputs.iter().map(|output| output.1).collect();
                let (taken, sent, named) = (either(&others.kinds), either(&sent), named().collect::<Vec<_>>());
                let reads = format!(", and no template of its reads `inputs.{port}`");
                let problem =
                    format!("an input under a name of your own takes only {taken}, but `{source}` sends {sent}");
                self.errors.add(place, format!("{problem}; the role's own inputs are {}{reads}", named.join(", ")));
            }
            (None, ..) => self.errors.add(place, format!("no such input; {advice}")),
        }
        input
    }

    fn find_node(&mut self, node: &str, place: &str) -> Option<&'a str> {
        let found = self.drafts.get_key_value(node).map(|(name, _)| name.as_str());
        if found.is_none() {
            self.errors.add(place, format!("no node is named `{node}`; {}", suggestion(node, self.drafts.keys())));
        }
        found
    }

    /// A bare node name stands for the node's one output of a wanted kind.
    fn resolve(&mut self, source: &str, wanted: &[Kind], place: &str) -> Option<(Source, Shape<'a>)> {
        let (node, port) = split_source(source);
        let node = self.find_node(node, place)?;
        let Ports { outputs, has_main_output, .. } = self.ports.get(node)?;
        let named: Vec<usize> = (0..outputs.len()).filter(|&n| port.is_none_or(|port| port == outputs[n].0)).collect();
        let mut fitting: Vec<usize> = named.iter().copied().filter(|&n| wanted.contains(&outputs[n].1)).collect();
        if *has_main_output && fitting.contains(&0) {
            fitting.truncate(1);
        }
        let problem = match (fitting.as_slice(), port) {
            (&[output], _) => {
                let unknown =
                    Shape { kind: outputs[output].1, index: Axis::Unknown, answers: Axis::Unknown, authors: [None; 2] };
                let shape = self.shapes.get(node).map_or(unknown, |shapes| shapes[output]);
                return Some((Source { node: node.into(), output }, shape));
            }
            (_, Some(port)) if named.is_empty() => {
                format!("`{node}` has no output `{port}`; {}", suggestion(port, outputs.iter().map(|output| output.0)))
            }
            ([], _) => {
                let sent: Vec<Kind> = named.iter().map(|&n| outputs[n].1).collect();
                format!("needs {}, but `{source}` sends {}", either(wanted), either(&sent))
            }
            (several, _) => {
                let choices: Vec<String> = several.iter().map(|&n| format!("`{node}.{}`", outputs[n].0)).collect();
                format!("`{node}` is ambiguous here; write {}", choices.join(" or "))
            }
        };
        self.errors.add(place, problem);
        None
    }

    /// `aligned_with` is the node's first aligned port, with the samples that index it.
    fn index_problem<'p>(
        &self,
        ports: &Ports,
        input: &Input,
        shape: Shape<'a>,
        port: &'p str,
        aligned_with: &mut Option<(&'p str, Axis<'a>)>,
    ) -> Option<String> {
        match shape.index {
            Axis::Single if input.aligned && shape.kind != Kind::Json => {
                Some("is one value for the episode, but this port needs one for each sample".into())
            }
            Axis::Samples(node) | Axis::Replies(node) if input.single => {
                Some(format!("has an entry for each sample of `{node}`, but this port takes one for the episode"))
            }
            // JSON lines up only where it is paired.
            Axis::Samples(_) if shape.kind == Kind::Json && !ports.paired.iter().any(|paired| paired == port) => None,
            Axis::Samples(node) | Axis::Replies(node) if input.aligned => {
                let (first_port, axis) = *aligned_with.get_or_insert((port, shape.index));
                let (Axis::Samples(first) | Axis::Replies(first)) = axis else { return None };
                (shape.index != axis).then(|| {
                    format!("is indexed by the samples of `{node}`, but the input `{first_port}` by those of `{first}`")
                })
            }
            Axis::Samples(node) | Axis::Replies(node) => {
                let (author, output) = shape.authors[0]?;
                let (trained, sampled) = (ports.trains.as_ref()?, self.ports[author].writer(output)?);
                if trained != sampled && shape.kind == Kind::Rewards {
                    return Some(format!("holds samples of the model `{sampled}`, which can't train `{trained}`"));
                }
                (shape.kind == Kind::Rewards && self.ports[node].draws == Some(1))
                    .then(|| format!("has groups of one, which never have an advantage; raise nodes.{node}.n"))
            }
            Axis::Single | Axis::Unknown => None,
        }
    }

    fn check_one_learner_per_model(&mut self) {
        let mut learners = HashMap::new();
        for name in self.drafts.keys() {
            let Some(model) = self.ports.get(name.as_str()).and_then(|ports| ports.trains.as_ref()) else { continue };
            if let Some(first) = learners.insert(model, name) {
                let problem = format!("`{first}` already trains `{model}`; wire all its rewards into one node");
                self.errors.add(format!("nodes.{name}.model"), problem);
            }
        }
    }
}

fn either(kinds: &[Kind]) -> String {
    let mut names: Vec<String> = kinds.iter().map(Kind::to_string).collect();
    names.dedup();
    if names.is_empty() { "nothing".into() } else { names.join(" or ") }
}
