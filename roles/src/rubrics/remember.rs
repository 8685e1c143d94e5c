use async_trait::async_trait;
use rubrium_actors::{Effect, Failure, Firing, Input, Kind, Outputs, PoolEdit, Ports, Role};
use serde::Deserialize;

use crate::arithmetic::is_mastered;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Remember {
    store: String,
}

#[async_trait(?Send)]
impl Role for Remember {
    fn ports(&self) -> Ports {
        Ports { store: Some(self.store.clone()), sink: true, ..Ports::default() }
            .input("add", Kind::Rubrics)
            .input("drop", Input::from(Kind::Rubrics).optional())
            .input("retire", Input::from(Kind::Verdicts).optional())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let graded = firing.verdicts("retire").into_iter().flat_map(|verdicts| &verdicts.rubrics);
        let mastered = graded
            .flat_map(|graded| graded.rubric.criteria.iter().enumerate().filter(|(row, _)| is_mastered(graded, *row)));
        let retire = mastered.map(|(_, criterion)| criterion.clone()).chain(firing.criteria("drop")).collect();
        firing.stage(Effect::Edit(PoolEdit { retire, add: firing.criteria("add") }));
        Ok(Vec::new())
    }
}
