//! What a run discovered for each task, read from its episodes.

use std::{collections::HashMap, mem, path::Path, sync::Arc};

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use rubrium_actors::{
    Criterion, Task,
    data::Tasks,
    run_folder::{EPISODES, EpisodeRecord, Reader},
    scenario::{Scenario, Scope},
};
use serde::Deserialize;

use crate::report::lives::Lives;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Which {
    /// Those in its pools now
    Current,
    /// Those that were ever in its pools
    Pooled,
    /// Those too that were proposed and not rejected
    Proposed,
}

#[derive(Clone)]
pub struct Found {
    pub criterion: Criterion,
    /// Steps, each with the stage that the criterion reached in it.
    pub history: Vec<(u64, String)>,
    pub events_left_out: usize,
    is_current: bool,
}

/// By pool, for each store. A run with no store has one entry, by task.
pub struct Discoveries(Vec<(Scope, HashMap<String, Vec<Found>>)>);

/// Follows the pools of one store.
struct Follower<'a> {
    scope: Scope,
    /// Those that change it.
    nodes: Vec<&'a String>,
    lives: Lives,
    pools: HashMap<String, Vec<Criterion>>,
}

/// A life as the report has it. Its `task` is a pool's key here.
#[derive(Deserialize)]
struct Life {
    task: String,
    text: String,
    weight: f64,
    events: Vec<(u64, String)>,
    events_left_out: usize,
}

/// A life has no check or tags, so they are looked up by its text and weight.
type Whole = HashMap<(String, u64), Criterion>;

impl Follower<'_> {
    fn add(&mut self, episode: &mut EpisodeRecord, key: &str) {
        let of_every_store = episode.pool_changes.clone();
        episode.task = key.into();
        episode.pool_changes.retain(|node, _| self.nodes.contains(&node));
        self.lives.add(episode);
        for change in mem::replace(&mut episode.pool_changes, of_every_store).into_values() {
            let pool = self.pools.entry(key.into()).or_default();
            pool.retain(|held| !change.retired.contains(held));
            pool.extend(change.added);
            pool.retain(|held| !change.evicted.contains(held));
        }
        episode.nested.iter_mut().for_each(|nested| self.add(nested, key));
    }

    fn finish(self, whole: &Whole) -> Result<(Scope, HashMap<String, Vec<Found>>)> {
        let mut found: HashMap<String, Vec<Found>> = HashMap::new();
        for life in Vec::<Life>::deserialize(&serde_json::to_value(self.lives.finish())?["lives"])? {
            let is_it = |held: &&Criterion| held.text == life.text && held.weight == life.weight;
            let held = self.pools.get(&life.task).and_then(|pool| pool.iter().find(is_it));
            // Only what was rejected is in no rubric.
            let Some(criterion) = held.or_else(|| whole.get(&(life.text.clone(), life.weight.to_bits()))) else {
                continue;
            };
            let Life { task, events: history, events_left_out, .. } = life;
            let one = Found { criterion: criterion.clone(), history, events_left_out, is_current: held.is_some() };
            found.entry(task).or_default().push(one);
        }
        Ok((self.scope, found))
    }
}

fn note_criteria(episode: &EpisodeRecord, whole: &mut Whole) {
    let graded = episode.verdicts.values().flat_map(|verdicts| &verdicts.rubrics).map(|graded| &graded.rubric);
    let rubrics = episode.rubrics.values().flat_map(|rubrics| rubrics.iter()).chain(graded);
    for criterion in rubrics.flat_map(|rubric| &rubric.criteria) {
        whole.entry((criterion.text.clone(), criterion.weight.to_bits())).or_insert_with(|| criterion.clone());
    }
    episode.nested.iter().for_each(|nested| note_criteria(nested, whole));
}

impl Discoveries {
    pub fn read(folder: &Path, scenario: &Scenario, tasks: &Tasks) -> Result<Self> {
        ensure!(folder.join(EPISODES).exists(), "{} has no {EPISODES}, which has the criteria", folder.display());
        let follow = |scope, nodes| Follower { scope, nodes, lives: Lives::new(usize::MAX), pools: HashMap::new() };
        let mut followers = Vec::new();
        for (name, store) in &scenario.stores {
            let nodes = scenario.nodes.iter().filter(|(_, node)| node.ports.store.as_ref() == Some(name));
            let nodes = Vec::from_iter(nodes.map(|(name, _)| name));
            followers.extend((!nodes.is_empty()).then(|| follow(store.scope.clone(), nodes)));
        }
        if followers.is_empty() {
            followers.push(follow(Scope::Task, Vec::new()));
        }
        let by_id = tasks.iter().map(|task| task.map(|task| (task.id.clone(), task)));
        let (by_id, mut whole, mut strange) = (by_id.collect::<Result<HashMap<_, Arc<Task>>>>()?, Whole::new(), None);
        Reader::open(folder)?.for_each_episode(false, |mut episode, _| {
            let Some(task) = by_id.get(&episode.task).filter(|task| task.question() == episode.question) else {
                strange.get_or_insert(episode.task);
                return;
            };
            note_criteria(&episode, &mut whole);
            for follower in &mut followers {
                follower.add(&mut episode, follower.scope.key(task).unwrap_or_default());
            }
        })?;
        if let Some(id) = strange {
            bail!("the run's task `{id}` is missing or has changed; --data may name the file that the run had");
        }
        followers.into_iter().map(|follower| follower.finish(&whole)).collect::<Result<_>>().map(Self)
    }

    /// None repeats another, or one of the task's own. Of several weights for one text, that of a pool counts.
    pub fn of(&self, task: &Task, which: Which) -> Vec<Found> {
        let all = self.0.iter().filter_map(|(scope, pools)| pools.get(scope.key(task)?)).flatten();
        let mut chosen: IndexMap<_, &Found> = IndexMap::new();
        for one in all.filter(|one| !task.rubric.iter().any(|own| own.duplicates(&one.criterion))) {
            if one.standing().is_some_and(|standing| standing <= which) {
                let held = chosen.entry((&one.criterion.text, &one.criterion.check)).or_insert(one);
                *held = std::cmp::min_by_key(one, *held, |one| one.standing());
            }
        }
        chosen.into_values().cloned().collect()
    }
}

impl Found {
    /// The narrowest choice that it is in.
    fn standing(&self) -> Option<Which> {
        let reached = |stages: &[&str]| self.history.iter().any(|(_, stage)| stages.contains(&stage.as_str()));
        match self.is_current {
            true => Some(Which::Current),
            false if reached(&["pooled", "retired", "evicted"]) => Some(Which::Pooled),
            false => (!reached(&["rejected"])).then_some(Which::Proposed),
        }
    }
}
