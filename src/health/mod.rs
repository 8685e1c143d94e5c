//! A run watches its own metrics, and says when it is not learning, is losing work or is gaming its reward.
//!
//! All is derived from its logs, so a resumed run is judged whole, and a checkpoint needs nothing more.

mod hacking;
mod series;
mod signs;
mod updates;

use std::{collections::VecDeque, fs, path::Path};

use anyhow::{Context, Result};
use indexmap::IndexMap;
use rubrium_actors::{
    driver::Review,
    run_folder::{Reader, WARNINGS},
    scenario::Scenario,
};

use self::{hacking::Hacking, signs::Sign};

/// While a run goes, a share is not trusted on fewer episodes than this.
const FEWEST_EPISODES: f64 = 16.0;

/// A step's metrics, or their sums over the steps.
#[derive(Default)]
pub struct Figures(pub IndexMap<String, f64>);

impl Figures {
    fn get(&self, key: &str) -> Option<f64> {
        self.0.get(key).copied()
    }

    fn or_zero(&self, key: &str) -> f64 {
        self.get(key).unwrap_or(0.0)
    }
}

pub struct Health<'a> {
    scenario: &'a Scenario,
    folder: &'a Path,
    watches: Vec<Watch>,
    hacking: Hacking<'a>,
    sums: Figures,
    step: u64,
    has_updated: bool,
}

struct Watch {
    sign: Sign,
    all: Stretch,
    /// Just enough of the last steps to go by, so that a late collapse is not lost in a good start.
    recent: VecDeque<Stretch>,
    /// The step at which it was last told.
    told: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Stretch {
    from: u64,
    part: f64,
    whole: f64,
}

impl Stretch {
    fn and(self, later: Self) -> Self {
        let from = if self.whole > 0.0 { self.from } else { later.from };
        Self { from, part: self.part + later.part, whole: self.whole + later.whole }
    }
}

impl Watch {
    fn add(&mut self, step: u64, figures: &Figures) {
        let [part, whole] = (self.sign.measure)(figures);
        if whole > 0.0 {
            let stretch = Stretch { from: step, part, whole };
            self.all = self.all.and(stretch);
            self.recent.push_back(stretch);
            let enough = 2.0 * self.sign.least.max(FEWEST_EPISODES);
            while self.lately().whole - self.recent[0].whole >= enough {
                self.recent.pop_front();
            }
        }
    }

    fn lately(&self) -> Stretch {
        self.recent.iter().copied().fold(Stretch::default(), Stretch::and)
    }

    /// The whole run if the sign shows in it, or else its last steps.
    fn shown(&self, least: f64) -> Option<Stretch> {
        let shows = |Stretch { part, whole, .. }: &Stretch| {
            *part > 0.0 && *whole >= least && part / whole >= self.sign.bound - 1e-9
        };
        [self.all, self.lately()].into_iter().find(shows)
    }

    fn warning(&self, Stretch { from, part, whole }: Stretch, sums: &Figures) -> String {
        let percent = 100.0 * part / whole;
        let decimals = usize::from(percent < 1.0 || (99.0..99.95).contains(&percent));
        let since = if from > self.all.from { format!(" since step {from}") } else { String::new() };
        format!("warning: {percent:.decimals$}% of {}{since}. {}", self.sign.what, (self.sign.advice)(sums))
    }
}

impl<'a> Health<'a> {
    pub fn new(scenario: &'a Scenario, folder: &'a Path) -> Self {
        let watch = |sign| Watch { sign, all: Stretch::default(), recent: VecDeque::new(), told: None };
        let watches = signs::of(scenario).into_iter().map(watch).collect();
        let hacking = Hacking::new(scenario, folder);
        Self { scenario, folder, watches, hacking, sums: Figures::default(), step: 0, has_updated: false }
    }

    /// As of the last step in a run's folder.
    pub fn read(scenario: &'a Scenario, folder: &'a Path) -> Result<Self> {
        let mut health = Self::new(scenario, folder);
        Reader::open(folder)?.for_each_step(|step| health.add(step.number, &Figures(step.metrics)))?;
        Ok(health)
    }

    pub fn add(&mut self, step: u64, figures: &Figures) {
        self.step = step;
        self.has_updated = self.has_updated || updates::is_real(self.scenario, figures);
        self.watches.iter_mut().for_each(|watch| watch.add(step, figures));
        self.hacking.add(step, figures);
        figures.0.iter().for_each(|(key, value)| *self.sums.0.entry(key.clone()).or_default() += value);
    }

    /// The warnings to give now. One that still stands is given again when the run is ten times as old.
    pub fn news(&mut self) -> Vec<String> {
        let mut news = self.hacking.news();
        for watch in self.watches.iter_mut().filter(|watch| watch.told.is_none_or(|told| self.step >= 10 * told)) {
            let Sign { least, bound, held_out, .. } = watch.sign;
            // An evaluation is whole, and any loss is certain.
            let least = if held_out || bound == 0.0 { least } else { least.max(FEWEST_EPISODES) };
            if let Some(stretch) = watch.shown(least) {
                news.push(watch.warning(stretch, &self.sums));
                watch.told = Some(self.step.max(1));
            }
        }
        news
    }

    /// All that stand. Where nothing has come of the run, any hint of the cause is worth giving.
    pub fn warnings(&self) -> Vec<String> {
        let is_idle = self.failure().is_some();
        let warning =
            |watch: &Watch| Some(watch.warning(watch.shown(if is_idle { 0.0 } else { watch.sign.least })?, &self.sums));
        self.hacking.warnings().into_iter().chain(self.watches.iter().filter_map(warning)).collect()
    }

    /// What the driver is to do about reward hacking.
    pub fn review(&self) -> Review {
        let signs = if self.scenario.run.stop_on_hacking { self.hacking.warnings() } else { Vec::new() };
        let why = "stopped by run.stop_on_hacking. To go on all the same, add --resume --set run.stop_on_hacking=false";
        let stop = (!signs.is_empty()).then(|| format!("{why}\n{}", signs.join("\n")));
        Review { pinned: self.hacking.sound_steps(), stop }
    }

    /// Why the run has failed, if it ends here.
    pub fn failure(&self) -> Option<&'static str> {
        let nodes = || self.scenario.nodes.iter().filter(|_| self.step > 0);
        if nodes().any(|(_, node)| node.ports.trains.is_some()) {
            return (!self.has_updated).then_some("the run never made a real update, so its model has learned nothing");
        }
        let mut writers = nodes().filter(|(_, node)| node.ports.writes.is_some()).peekable();
        let is_empty =
            writers.peek().is_some() && writers.all(|(name, _)| self.sums.get(&format!("{name}/rows")).is_none());
        is_empty.then_some("the run wrote no rows")
    }

    /// Leaves the warnings that stand in the run's folder, for its report.
    pub fn record(&self) -> Result<()> {
        let (path, warnings) = (self.folder.join(WARNINGS), self.warnings());
        let written = match warnings.is_empty() {
            true if path.exists() => fs::remove_file(&path),
            true => Ok(()),
            false => fs::write(&path, warnings.join("\n") + "\n"),
        };
        written.with_context(|| format!("can't write {}", path.display()))
    }
}

/// What a scenario shows before it runs. None is an error, since a benchmark may mean it.
pub fn foreseen(scenario: &Scenario) -> Vec<String> {
    let mut warnings = Vec::new();
    let options = |node: &str| &scenario.resolved.table["nodes"][node];
    for (name, learner) in scenario.nodes.iter().filter(|(_, node)| node.ports.trains.is_some()) {
        if options(name)["learning_rate"].as_f64() == Some(0.0) {
            warnings.push(format!("warning: no update will change the model. Raise nodes.{name}.learning_rate"));
        }
        for (port, source) in &learner.inputs {
            let groups = format!("warning: no group of `{name}.{port}` will have an advantage");
            let formula = &options(&source.node)["formula"];
            if formula.is_number() || formula.as_str().is_some_and(|text| text.trim().parse::<f64>().is_ok()) {
                warnings.push(format!("{groups}, as its reward is constant. Change nodes.{}.formula", source.node));
            } else if let Some(sampler) = scenario.sampler(source).filter(|node| is_greedy(scenario, node)) {
                let setting = format!("nodes.{sampler}.sampling");
                warnings.push(format!(
                    "{groups}, as greedy samples are alike. Raise `temperature` or `top_k` in {setting}"
                ));
            }
        }
    }
    warnings
}

fn is_greedy(scenario: &Scenario, node: &str) -> bool {
    let ports = &scenario.nodes[node].ports;
    let sampling = ports.model.as_ref().map(|model| ports.sampling.or(scenario.models[model].sampling));
    sampling.is_some_and(|sampling| sampling.temperature == Some(0.0) || sampling.top_k == Some(1))
}
