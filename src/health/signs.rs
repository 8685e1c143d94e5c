//! The signs of trouble that a scenario's nodes can show, going by their ports and the names of their metrics.

use rubrium_actors::{
    Index, Kind, Skip,
    run_folder::{EPISODES, EVAL},
    scenario::{Node, Scenario, Source},
};

use super::Figures;

/// Bounds on a share: any at all; enough lost work to matter; and so much that nothing is left to learn from.
const ANY: f64 = 0.0;
const MUCH: f64 = 0.25;
const NEARLY_ALL: f64 = 0.9;

type Measure = dyn Fn(&Figures) -> [f64; 2];

pub struct Sign {
    /// A step's part and whole.
    pub measure: Box<Measure>,
    /// The least share that is a warning.
    pub bound: f64,
    /// The least whole that is evidence.
    pub least: f64,
    pub held_out: bool,
    /// It follows "N% of".
    pub what: String,
    /// The likely cause and the setting to change, given the sums of the metrics.
    pub advice: Box<dyn Fn(&Figures) -> String>,
}

pub fn of(scenario: &Scenario) -> Vec<Sign> {
    let mut signs = Vec::new();
    for held_out in [false, true] {
        let scope = Scope { scenario, held_out };
        signs.push(scope.dropped());
        for (name, node) in scope.nodes() {
            signs.extend(scope.of_samples(name, node));
            signs.extend(scope.of_proposals(name, node));
            signs.extend(scope.of_file(name, node));
            signs.extend(scope.of_learner(name, node));
        }
        signs.extend(scenario.models.keys().flat_map(|model| scope.of_judge(model)));
    }
    signs
}

fn sends(node: &Node, kind: Kind) -> bool {
    node.ports.outputs.iter().any(|output| output.1 == kind)
}

/// The episodes of the steps, or the held-out ones.
struct Scope<'a> {
    scenario: &'a Scenario,
    held_out: bool,
}

impl Scope<'_> {
    fn nodes(&self) -> impl Iterator<Item = (&str, &Node)> {
        let nodes = self.scenario.nodes.iter().map(|(name, node)| (name.as_str(), &**node));
        nodes.filter(|(_, node)| node.fires(self.held_out))
    }

    fn key(&self, key: &str) -> String {
        if self.held_out { format!("eval/{key}") } else { key.into() }
    }

    fn sign(&self, measure: impl Fn(&Figures) -> [f64; 2] + 'static, bound: f64, what: &str, advice: String) -> Sign {
        let what = if self.held_out { format!("{what} in evaluation") } else { what.into() };
        let advice = Box::new(move |_: &Figures| advice.clone());
        Sign { measure: Box::new(measure), bound, least: 1.0, held_out: self.held_out, what, advice }
    }

    /// A metric that is a share, or with `1 - ` before it the rest of one, weighed by its step's episodes.
    fn share(&self, metric: &str, bound: f64, what: &str, advice: String) -> Sign {
        let (is_rest, key) = metric.strip_prefix("1 - ").map_or((false, metric), |key| (true, key));
        let [key, kept, dropped] = [key, "episodes", "dropped"].map(|key| self.key(key));
        let measure = move |step: &Figures| {
            let (share, episodes) = (step.get(&key), step.or_zero(&kept) + step.or_zero(&dropped));
            share.map_or([0.0; 2], |share| [episodes * if is_rest { 1.0 - share } else { share }, episodes])
        };
        self.sign(measure, bound, what, advice)
    }

    fn dropped(&self) -> Sign {
        let [kept, dropped, causes] = ["episodes", "dropped", "dropped/"].map(|key| self.key(key));
        let measure = move |step: &Figures| [step.or_zero(&dropped), step.or_zero(&kept) + step.or_zero(&dropped)];
        let log = if self.held_out { EVAL } else { EPISODES };
        let advice = move |sums: &Figures| {
            let counts = sums.0.iter().filter_map(|(key, count)| Some((key.strip_prefix(&causes)?, count)));
            let cause = counts.max_by(|a, b| a.1.total_cmp(b.1)).map_or("", |(cause, _)| cause);
            format!("The commonest cause is {cause}, and {log} has each under `dropped`. {}", remedy(cause))
        };
        let (bound, what) = match self.nodes().any(|(_, node)| node.ports.writes.is_some()) {
            true => (ANY, "the episodes were dropped, and so wrote no rows"),
            false => (0.05, "the episodes were dropped"),
        };
        Sign { advice: Box::new(advice), ..self.sign(measure, bound, what, String::new()) }
    }

    /// The table that has a node's `n` and `sampling`.
    fn sampling_table(&self, name: &str) -> String {
        let outputs = self.scenario.nodes.get(name).into_iter().flat_map(|node| &node.ports.outputs);
        let is_judge = outputs.into_iter().any(|output| matches!(output.2, Index::Replies));
        format!("nodes.{name}{}", if is_judge { ".replies" } else { "" })
    }

    /// The setting that bounds the length of a node's samples.
    fn max_tokens(&self, name: &str) -> String {
        let node = &self.scenario.nodes[name];
        if self.held_out && node.ports.answers {
            "eval.sampling.max_tokens".into()
        } else if sends(node, Kind::Samples) {
            format!("{}.sampling.max_tokens", self.sampling_table(name))
        } else {
            "the `max_tokens` that it samples with".into()
        }
    }

    fn of_samples(&self, name: &str, node: &Node) -> Vec<Sign> {
        if node.ports.models().next().is_none() {
            return Vec::new();
        }
        let setting = self.max_tokens(name);
        vec![
            self.share(
                &format!("{name}/truncated_share"),
                0.75,
                &format!("the samples of `{name}` were cut off"),
                format!("The limit on their length is too low: raise {setting}"),
            ),
            self.share(
                &format!("{name}/unanswered_share"),
                MUCH,
                &format!("the samples of `{name}` were cut off before any answer"),
                format!("The model was still thinking: raise {setting}, or set `thinking = false` beside it"),
            ),
        ]
    }

    fn of_proposals(&self, name: &str, node: &Node) -> Vec<Sign> {
        let unjudged = self.share(
            &format!("{name}/unjudged_share"),
            MUCH,
            &format!("the proposed criteria got no verdict from `{name}`"),
            format!(
                "They overflow its model, or that refuses them or can't be read: see `rejected` in the episodes, and \
                 check nodes.{name}.model"
            ),
        );
        let mut signs = vec![unjudged];
        if !sends(node, Kind::Rubrics) {
            return signs;
        }
        let invalid = self.share(
            &format!("1 - {name}/valid_share"),
            0.95,
            &format!("the proposed criteria were rejected by `{name}`"),
            format!(
                "See why under `rejected` in the episodes, and change the proposer's `prompt` or nodes.{name}.model"
            ),
        );
        let ineligible = self.share(
            &format!("1 - {name}/eligible_share"),
            1.0,
            &format!("the proposals were found ineligible by `{name}`"),
            format!("They don't tell the answers apart, or are too few to agree: raise the proposer's `n`, or lower nodes.{name}.threshold"),
        );
        let unread = self.share(
            &format!("{name}/unread_share"),
            0.1,
            &format!("the criteria that `{name}` wrote could not be read"),
            format!("See them under `rejected` in the episodes, and check nodes.{name}.prompt against its `weights` and `tags`"),
        );
        signs.extend([Sign { least: 16.0, ..invalid }, Sign { least: 32.0, ..ineligible }, unread]);
        signs.extend(self.malformed(name));
        signs
    }

    fn malformed(&self, name: &str) -> Option<Sign> {
        let source = Source { node: name.into(), output: 0 };
        let writer = self.scenario.sampler(&source)?;
        // A trained writer learns its format from any that are right. A frozen one's are simply lost.
        let bound = if self.scenario.is_trained(writer) { NEARLY_ALL } else { MUCH };
        let metric = format!("{name}/malformed_share");
        let [malformed, truncated] = [&metric, &format!("{writer}/truncated_share")].map(|key| self.key(key));
        let too_long = format!("Most were cut off: raise {}", self.max_tokens(writer));
        let grammar = if writer == name { "constrain_to" } else { "grammar" };
        let unheeded = format!(
            "The model doesn't keep to the format: change nodes.{writer}.prompt, or set nodes.{writer}.{grammar}"
        );
        let advice = move |sums: &Figures| {
            if 2.0 * sums.or_zero(&truncated) > sums.or_zero(&malformed) { &too_long } else { &unheeded }.clone()
        };
        let what = format!("the rubrics that `{writer}` wrote were malformed");
        Some(Sign { advice: Box::new(advice), ..self.share(&metric, bound, &what, String::new()) })
    }

    fn of_file(&self, name: &str, node: &Node) -> Option<Sign> {
        let file = node.ports.writes.as_ref()?;
        // A filter is meant to leave some out.
        let (bound, advice) = match (node.inputs.get("keep"), node.inputs.get("rubric")) {
            (Some(Source { node, .. }), _) => (0.5, format!("`{node}` kept none of their samples: check nodes.{node}")),
            (None, rubric) => {
                let writer = &rubric?.node;
                let advice = format!(
                    "Their rubrics were empty, malformed or cut off, as episodes.jsonl shows: check `prompt` and \
                     `sampling.max_tokens` in nodes.{writer}"
                );
                (ANY, advice)
            }
        };
        let what = format!("the tasks are missing from data/{file}");
        Some(self.share(&format!("1 - {name}/written_share"), bound, &what, advice))
    }

    fn of_learner(&self, name: &str, node: &Node) -> Vec<Sign> {
        let Some(model) = &node.ports.trains else { return Vec::new() };
        let steps_with = |key: &str, is_bad: fn(f64) -> bool| {
            let key = format!("{name}/{key}");
            move |step: &Figures| step.get(&key).map_or([0.0; 2], |value| [is_bad(value).into(), 1.0])
        };
        let mut signs = vec![
            self.sign(
                steps_with("skipped_updates", |count| count > 0.0),
                ANY,
                &format!("the steps had an update of `{name}` skipped"),
                format!(
                    "Its gradient was not finite: lower nodes.{name}.learning_rate, check the rewards' scale, or set \
                     models.{model}.dtype = \"float32\""
                ),
            ),
            self.sign(
                steps_with("learning_rate", |rate| rate == 0.0),
                1.0,
                &format!("the steps of `{name}` had a learning rate of 0"),
                format!("Raise nodes.{name}.learning_rate"),
            ),
        ];
        for (port, source) in &node.inputs {
            let Some(sampler) = self.scenario.sampler(source) else { continue };
            let (reward, setting) = (&source.node, self.max_tokens(sampler));
            let filters = self.scenario.nodes[reward].ports.filters;
            signs.extend([
                self.share(
                    &format!("{name}/{port}/constant_share"),
                    NEARLY_ALL,
                    &format!("the groups of `{name}.{port}` had no advantage"),
                    format!(
                        "Their rewards were all equal, so the samples are alike or the reward can't tell them apart: \
                         check nodes.{reward}.formula and its inputs, or raise `n` or `sampling.temperature` in \
                         {}",
                        self.sampling_table(sampler)
                    ),
                ),
                self.share(
                    &format!("{name}/{port}/cut_off_share"),
                    MUCH,
                    &format!("the samples of `{name}.{port}` were cut off, and so not trained on"),
                    format!("Raise {setting}, or turn off nodes.{name}.drop_truncated"),
                ),
                self.share(
                    &format!("{name}/{port}/unscored_share"),
                    if filters { NEARLY_ALL } else { MUCH },
                    &format!("the samples of `{name}.{port}` had no reward, and so were not trained on"),
                    match filters {
                        true => format!("The formula gave them `none`: check nodes.{reward}.formula"),
                        false => format!("Every score was None: check the functions behind nodes.{reward}.inputs"),
                    },
                ),
            ]);
        }
        signs
    }

    /// Over all the nodes that ask it, since one rubric may well be met by every answer.
    fn of_judge(&self, model: &str) -> [Sign; 2] {
        let asks = |node: &Node| node.ports.model.as_deref() == Some(model) && sends(node, Kind::Verdicts);
        let graders: Vec<_> = self.nodes().filter(|(_, node)| asks(node)).map(|(name, _)| name).collect();
        [("met", 1.0), ("not met", 0.0)].map(|(verdict, value): (&str, f64)| {
            let keys = |name| ["met_share", "model_verdicts"].map(|key| self.key(&format!("{name}/{key}")));
            let keys: Vec<_> = graders.iter().map(keys).collect();
            let measure = move |step: &Figures| {
                let counted = keys.iter().filter_map(|[met, verdicts]| step.get(met).zip(step.get(verdicts)));
                counted.fold([0.0; 2], |[part, whole], (met, verdicts)| {
                    [part + verdicts * (1.0 - (met - value).abs()), whole + verdicts]
                })
            };
            let advice = format!(
                "It is too weak to judge, or the criteria are too {}: change models.{model}, or set \
                 nodes.{}.reasoning = true",
                if value > 0.0 { "easy" } else { "hard" },
                graders.first().unwrap_or(&"")
            );
            let what = format!("the verdicts of the model `{model}` were \"{verdict}\"");
            Sign { least: 30.0, ..self.sign(measure, 0.99, &what, advice) }
        })
    }
}

fn remedy(cause: &str) -> &'static str {
    match cause {
        Skip::PROMPT_TOO_LONG => "Raise that node's sampling.max_prompt_tokens, or give it a model with more context",
        Skip::UNREADABLE_VERDICT => "Change that node's `model` or `prompt`, or raise the model's sampling.max_tokens",
        "example_too_long" => "Raise that node's `max_length`",
        "python_timeout" => "Raise that node's `timeout`",
        "server_failed" => "Raise the model's `retries` or `timeout`, or lower its `concurrency`",
        _ => "Check the node that it names, or lower run.max_dropped to stop such a run",
    }
}
