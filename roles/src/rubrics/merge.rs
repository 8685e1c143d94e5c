use std::iter::repeat;

use async_trait::async_trait;
use rubrium_actors::{Failure, Firing, Index, Kind, Outputs, Ports, Role, Rubric};
use serde::Deserialize;

/// Makes one rubric of all that are wired to it, less exact duplicates. Each criterion is tagged with its port's name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Merge {}

#[async_trait(?Send)]
impl Role for Merge {
    fn ports(&self) -> Ports {
        Ports::default().other_inputs(Kind::Rubrics).output("rubrics", Kind::Rubrics, Index::Single)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let mut merged = Rubric::default();
        for port in firing.inputs.keys() {
            let rubrics = firing.rubrics(port).into_iter().flat_map(|rubrics| rubrics.iter());
            for (rubric, criterion) in rubrics.flat_map(|rubric| repeat(rubric).zip(&rubric.criteria)) {
                let mut criterion = criterion.clone();
                // A criterion that comes back from a pool still has the tag of the port that it first came by.
                criterion.tags.retain(|tag| !firing.inputs.contains_key(tag));
                criterion.tags.push(port.clone());
                if !merged.criteria.iter().any(|held| held.duplicates(&criterion)) {
                    merged.proposals.extend(rubric.is_proposal(&criterion).then(|| criterion.clone()));
                    merged.criteria.push(criterion);
                }
            }
        }
        Ok(vec![merged.into()])
    }
}
