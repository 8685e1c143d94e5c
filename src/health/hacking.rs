//! Signs that the policy is gaming its reward: an evaluation falls as the reward rises, or the answers collapse.

use std::{
    cell::OnceCell,
    collections::{HashMap, HashSet},
    path::Path,
};

use indexmap::{IndexMap, IndexSet};
use rubrium_actors::{checkpoint::Checkpoints, driver::SCORE, run_folder::Reader, scenario::Scenario};

use super::{Figures, series::Series};

/// A fall of an evaluation matters from this share of its best.
const LEAST_FALL: f64 = 0.1;
/// In standard errors. It is above the usual 2, since every evaluation is another chance to err.
const LEAST_EVIDENCE: f64 = 3.0;
/// Shares of what a measure of the answers was at first: it has collapsed, and it is still less than halfway there.
const COLLAPSED: f64 = 0.5;
const SOUND: f64 = 0.75;
/// Answers that begin with less variety than this have none to lose.
const LEAST_VARIETY: f64 = 0.25;

pub struct Hacking<'a> {
    folder: &'a Path,
    rewards: Vec<Series>,
    evaluations: Vec<Evaluation>,
    collapses: Vec<Collapse>,
    told: HashSet<String>,
}

struct Evaluation {
    figure: String,
    /// -1 if lower is better.
    sign: f64,
    /// The step and the value of the last of its best, and of its latest.
    span: Option<[(u64, f64); 2]>,
    /// How many tasks got worse and better over the span. It takes a reading of the log, so it waits to be needed.
    changed: OnceCell<[usize; 2]>,
}

struct Collapse {
    series: Series,
    what: String,
    least: f64,
    last_sound: u64,
}

impl Evaluation {
    fn add(&mut self, step: u64, figures: &Figures) {
        let Some(value) = figures.get(&format!("eval/{}", self.figure)) else { return };
        let better = self.span.map(|[best, _]| best).filter(|best| self.sign * (best.1 - value) > 0.0);
        (self.span, self.changed) = (Some([better.unwrap_or((step, value)), (step, value)]), OnceCell::new());
    }

    fn finding(&self, rewards: &[Series], folder: &Path) -> Option<String> {
        let [(from, best), (to, value)] = self.span?;
        if from == to || (best - value).abs() < LEAST_FALL * best.abs() {
            return None;
        }
        let spans = rewards.iter().filter_map(|reward| Some((&reward.metric, reward.at(from)?, reward.at(to)?)));
        let (reward, low, high) = spans.into_iter().find(|(_, before, after)| after - before > 1e-9)?;
        // A sign test, which assumes nothing of the figure's scale.
        let [worse, better] = *self.changed.get_or_init(|| self.count_changes(folder, from, to));
        let evidence = (worse as f64 - better as f64) / ((worse + better).max(1) as f64).sqrt();
        (evidence >= LEAST_EVIDENCE).then(|| {
            format!(
                "From step {from} to {to}, {reward} rose from {low:.2} to {high:.2} while eval/{} went from {best:.2} \
                 to {value:.2}: {worse} tasks got worse, and {better} better",
                self.figure
            )
        })
    }

    fn count_changes(&self, folder: &Path, from: u64, to: u64) -> [usize; 2] {
        let (mut before, mut counts) = (HashMap::new(), [0; 2]);
        // Damage to the log is named when the run ends.
        _ = Reader::open(folder).and_then(|run| {
            run.for_each_episode(true, |episode, _| {
                let Some(figure) = episode.figures.get(&self.figure).filter(|figure| figure.whole > 0.0) else {
                    return;
                };
                let value = self.sign * figure.part / figure.whole;
                if episode.step == from {
                    before.insert(episode.slot, value);
                } else if let Some(&old) = before.get(&episode.slot).filter(|old| episode.step == to && **old != value)
                {
                    counts[usize::from(value > old)] += 1;
                }
            })
        });
        counts
    }
}

impl Collapse {
    fn add(&mut self, step: u64, figures: &Figures) {
        self.series.add(step, figures);
        let is_low = |(first, now): (f64, f64)| first >= self.least && now < SOUND * first;
        if !self.series.at(0).zip(self.series.at(step)).is_some_and(is_low) && self.finding().is_none() {
            self.last_sound = step;
        }
    }

    fn finding(&self) -> Option<String> {
        let (first, now, metric) = (self.series.at(0)?, self.series.lately()?, &self.series.metric);
        (first >= self.least && now <= COLLAPSED * first)
            .then(|| format!("{}: {metric} fell from {first:.2} to {now:.2}", self.what))
    }
}

impl<'a> Hacking<'a> {
    pub fn new(scenario: &Scenario, folder: &'a Path) -> Self {
        let learners = scenario.nodes.values().filter(|node| node.ports.trains.is_some());
        let (mut rewards, mut writers) = (IndexSet::new(), IndexSet::new());
        for source in learners.flat_map(|learner| learner.inputs.values()) {
            if let Some(writer) = scenario.sampler(source).filter(|writer| scenario.nodes[*writer].ports.answers) {
                rewards.insert(format!("{}/mean", source.node));
                writers.insert(writer);
            }
        }
        let measures = [("answer_tokens", "length", 1.0), ("variety", "variety", LEAST_VARIETY)];
        let collapses = writers.iter().flat_map(|writer| {
            measures.map(|(metric, measure, least)| Collapse {
                series: Series::new(format!("{writer}/{metric}")),
                what: format!("The answers of `{writer}` have collapsed in {measure}"),
                least,
                last_sound: 0,
            })
        });
        // Of a node's named figures, only `best` tells which way is better.
        let mut signs = IndexMap::new();
        if let Some(eval) = scenario.eval.as_ref().filter(|_| !rewards.is_empty()) {
            signs.extend([SCORE].into_iter().chain(eval.also.iter().map(String::as_str)).map(|figure| (figure, 1.0)));
            let best = eval.best.metric.strip_prefix("eval/").filter(|figure| !figure.contains('/'));
            signs.extend(best.map(|figure| (figure, if eval.best.is_lowest { -1.0 } else { 1.0 })));
        }
        let evaluation = |(figure, sign): (&str, f64)| Evaluation {
            figure: figure.into(),
            sign,
            span: None,
            changed: OnceCell::new(),
        };
        Self {
            folder,
            evaluations: signs.into_iter().map(evaluation).collect(),
            collapses: collapses.collect(),
            rewards: rewards.into_iter().map(Series::new).collect(),
            told: HashSet::new(),
        }
    }

    pub fn add(&mut self, step: u64, figures: &Figures) {
        self.rewards.iter_mut().for_each(|reward| reward.add(step, figures));
        self.evaluations.iter_mut().for_each(|evaluation| evaluation.add(step, figures));
        self.collapses.iter_mut().for_each(|collapse| collapse.add(step, figures));
    }

    /// For each sign, the last trained step before it began. It has to be known before the sign shows, or that
    /// checkpoint would be gone by then.
    pub fn sound_steps(&self) -> Vec<u64> {
        let best = self.evaluations.iter().filter_map(|evaluation| Some(evaluation.span?[0].0));
        best.chain(self.collapses.iter().map(|collapse| collapse.last_sound)).filter(|&step| step > 0).collect()
    }

    /// Those that stand, each with the name of its sign.
    fn named_warnings(&self) -> impl Iterator<Item = (&String, String)> {
        let fallen = (self.evaluations.iter())
            .filter_map(|one| Some((&one.figure, one.finding(&self.rewards, self.folder)?, one.span?[0].0)));
        let collapsed =
            self.collapses.iter().filter_map(|one| Some((&one.series.metric, one.finding()?, one.last_sound)));
        fallen.chain(collapsed).map(|(name, finding, sound)| {
            let kept = match Checkpoints::of_run(self.folder).as_of(sound) {
                Some(step @ 1..) => format!("The checkpoint of step {step} is from before, and is kept"),
                _ => "Only the initial model is from before".into(),
            };
            let advice = "Read the latest answers, and add criteria against what they get away with";
            (name, format!("warning: possible reward hacking. {finding}. {advice}. {kept}"))
        })
    }

    pub fn warnings(&self) -> Vec<String> {
        self.named_warnings().map(|(_, warning)| warning).collect()
    }

    /// Those that have not been given yet.
    pub fn news(&mut self) -> Vec<String> {
        let new = self.named_warnings().filter(|(name, _)| !self.told.contains(*name));
        let (names, warnings): (Vec<_>, _) = new.map(|(name, warning)| (name.clone(), warning)).unzip();
        self.told.extend(names);
        warnings
    }
}
