use std::{cell::OnceCell, path::PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Declared, Failure, Firing, Index, Kind, OptionKind, Outputs, Pool, Ports, Role, checkpoint::Checkpoints,
    scenario::Scope,
};
use serde::Deserialize;

use crate::rubrics::fixed_rubric::some_of;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recall {
    store: String,
    /// Sends at most this many of the criteria, drawn at random.
    sample: Option<usize>,
    /// Another run's folder, whose last checkpoint has the store.
    path: Option<PathBuf>,
    #[serde(skip)]
    other_run: OnceCell<(Scope, IndexMap<String, Pool>)>,
}

#[async_trait(?Send)]
impl Role for Recall {
    fn declared() -> Declared {
        &[("path", OptionKind::Path)]
    }

    fn ports(&self) -> Ports {
        let store = self.path.is_none().then(|| self.store.clone());
        Ports { store, ..Ports::default() }.output("rubrics", Kind::Rubrics, Index::Single)
    }

    fn prepare(&self, _: &[&String]) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let mut state =
            Checkpoints::of_run(path).latest()?.with_context(|| format!("{} has no checkpoint", path.display()))?;
        let pools = state.stores.swap_remove(&self.store);
        let pools = pools.with_context(|| format!("{} has no store `{}`", path.display(), self.store))?;
        _ = self.other_run.set((state.scope_of(&self.store)?, pools));
        Ok(())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let episode = &firing.episode;
        let pool = self
            .other_run
            .get()
            .map_or(episode.pools.get(&self.store), |(scope, pools)| pools.get(scope.key(&episode.task)?));
        let criteria = pool.map(|pool| pool.0.clone()).unwrap_or_default();
        firing.metrics().mean("criteria", [criteria.len() as f64]);
        Ok(vec![some_of(criteria, self.sample, episode.seed(&self.store, 0)).into()])
    }
}
