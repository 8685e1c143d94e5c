use async_trait::async_trait;
use rubrium_actors::{Failure, Firing, Index, Kind, Outputs, Ports, Role, Rubric};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recall {
    store: String,
}

#[async_trait(?Send)]
impl Role for Recall {
    fn ports(&self) -> Ports {
        Ports { store: Some(self.store.clone()), ..Ports::default() }.output("rubrics", Kind::Rubrics, Index::Single)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let pool = firing.episode.pools.get(&self.store).cloned().unwrap_or_default();
        firing.metrics().mean("criteria", [pool.0.len() as f64]);
        Ok(vec![Rubric::given(pool.0).into()])
    }
}
