use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{Criterion, Failure, Firing, Index, Kind, Outputs, Ports, Role, Rubric};
use serde::Deserialize;

use crate::checks::Check;

/// The same criteria for every task.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FixedRubric {
    criteria: Vec<Criterion>,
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

    async fn fire(&self, _: &Firing) -> Result<Outputs, Failure> {
        Ok(vec![Rubric::given(self.criteria.clone()).into()])
    }
}
