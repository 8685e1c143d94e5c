use async_trait::async_trait;
use indexmap::IndexMap;
use rand::{SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use rubrium_actors::{Criterion, Failure, Firing, Index, Kind, Outputs, Ports, Role, Rubric};
use serde::Deserialize;

use crate::checks::Check;

/// The same criteria for every task.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FixedRubric {
    criteria: Vec<Criterion>,
    /// Sends at most this many of them, drawn at random for each episode.
    sample: Option<usize>,
}

/// All of them, or `count` at random.
pub fn some_of(criteria: Vec<Criterion>, count: Option<usize>, seed: u64) -> Rubric {
    let draw = |count| criteria.sample(&mut ChaCha8Rng::seed_from_u64(seed), count).cloned().collect();
    Rubric::given(count.map(draw).unwrap_or(criteria))
}

#[async_trait(?Send)]
impl Role for FixedRubric {
    fn ports(&self) -> Ports {
        Ports::default().output("rubrics", Kind::Rubrics, Index::Single)
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let calls = self.criteria.iter().filter_map(|criterion| criterion.check.as_ref());
        calls.filter_map(|call| Some(call.parse::<Check>().err()?.to_string())).collect()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        Ok(vec![some_of(self.criteria.clone(), self.sample, firing.seed()).into()])
    }
}
