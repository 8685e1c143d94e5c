use anyhow::{Context, Result};
use async_trait::async_trait;
use indexmap::IndexMap;
use minijinja::Value as Variable;
use rubrium_actors::{Failure, Figure, Firing, Index, Input, Kind, Outputs, Ports, Role};
use serde::Deserialize;

use super::report;
use crate::formula::{Formula, variables};

/// Each input is a variable: a list of what a reward's formula would see.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Measure {
    figures: IndexMap<String, Formula>,
    /// What the figures are shares of. Both are summed over the tasks first. Without it, they are means.
    out_of: Option<Formula>,
}

#[async_trait(?Send)]
impl Role for Measure {
    fn ports(&self) -> Ports {
        Ports { reads: variables::reads(self.figures.values().chain(&self.out_of)), ..Ports::default() }
            .other_inputs(Input::any_of(&variables::KINDS).gathering())
            .output("scores", Kind::Scores, Index::Single)
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let known: Vec<&str> =
            variables::CONTEXT.iter().map(|(name, _)| *name).chain(inputs.keys().map(String::as_str)).collect();
        let unknown = self.figures.values().chain(&self.out_of).flat_map(|formula| formula.unknown_variables(&known));
        unknown.chain(self.figures.is_empty().then(|| "`figures` is empty".into())).collect()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let lists = firing.inputs.iter().map(|(name, value)| (name.as_str(), variables::entries(value)));
        let variables = Variable::from_pairs(variables::context(&firing.episode).into_iter().chain(lists));
        let whole = self
            .out_of
            .as_ref()
            .map_or(Ok(1.0), |whole| whole.evaluate(variables.clone()))
            .context("`out_of` failed")?;
        let mut figures = Vec::new();
        for (name, formula) in &self.figures {
            let part: Result<f64> =
                formula.evaluate(variables.clone()).with_context(|| format!("the figure `{name}` failed"));
            figures.push((name.as_str(), Figure::share(part?, whole)));
        }
        Ok(vec![report(firing, figures)])
    }
}
