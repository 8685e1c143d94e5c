use anyhow::Context;
use async_trait::async_trait;
use rubrium_actors::{Failure, Firing, Index, Input, Kind, Outputs, Ports, Role, Rubric, Value, Verdicts};
use serde::Deserialize;

use crate::arithmetic::{is_constant, peer_correlations, scores};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Consensus {
    /// A proposal is eligible if its scores vary and its ρ is above this.
    threshold: f64,
    #[serde(default)]
    best: Best,
}

/// Which eligible proposal is sent as `best`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Best {
    /// The first of those with the highest ρ.
    #[default]
    HighestRho,
    /// Proposals are drawn alike, so this is as good as one at random.
    First,
}

#[async_trait(?Send)]
impl Role for Consensus {
    fn ports(&self) -> Ports {
        Ports::default()
            .input("verdicts", Input::from(Kind::Verdicts).aligned())
            .output("rho", Kind::Scores, Index::Like("verdicts"))
            .output("eligible", Kind::Verdicts, Index::SomeOf("verdicts"))
            .output("best", Kind::Rubrics, Index::Single)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let verdicts = firing.verdicts("verdicts").filter(|verdicts| !verdicts.paired);
        let Verdicts { answers, rubrics, .. } =
            &**verdicts.context("paired verdicts have no answers in common to agree on")?;
        let vectors: Vec<Vec<f64>> = rubrics.iter().map(|graded| scores(graded.rows(), *answers)).collect();
        let rho = peer_correlations(&vectors);
        let eligible: Vec<usize> =
            (0..rho.len()).filter(|&n| !is_constant(&vectors[n]) && rho[n] > self.threshold).collect();
        firing.metrics().share("eligible_share", eligible.len() as f64, rho.len() as f64);

        let best = match self.best {
            Best::HighestRho => eligible.iter().copied().min_by(|&a, &b| rho[b].total_cmp(&rho[a])),
            Best::First => eligible.first().copied(),
        };
        let best = Rubric::given(best.map(|n| rubrics[n].rubric.criteria.clone()).unwrap_or_default());
        let rubrics = eligible.into_iter().map(|n| rubrics[n].clone()).collect();
        let eligible = Verdicts { answers: *answers, paired: false, rubrics };
        Ok(vec![Value::Scores(rho.into()), Value::Verdicts(eligible.into()), best.into()])
    }
}
