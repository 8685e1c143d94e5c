use async_trait::async_trait;
use rubrium_actors::{Criterion, Failure, Firing, Index, Kind, Outputs, Ports, Role, Rubric};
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
        let mut merged: Vec<Criterion> = Vec::new();
        for port in firing.inputs.keys() {
            for mut criterion in firing.criteria(port) {
                // A criterion that comes back from a pool still has the tag of the port that it first came by.
                criterion.tags.retain(|tag| !firing.inputs.contains_key(tag));
                criterion.tags.push(port.clone());
                if !merged.iter().any(|held| held.duplicates(&criterion)) {
                    merged.push(criterion);
                }
            }
        }
        Ok(vec![Rubric::given(merged).into()])
    }
}
