use std::{
    cell::{OnceCell, RefCell},
    collections::BTreeSet,
    slice,
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use rubrium_actors::{Declared, Failure, Firing, Index, Kind, OptionKind, Outputs, Ports, Role, Task, Value};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::{
    loader::{Interpreter, Timeout},
    script::{Script, Setup},
    values,
};

/// Calls a function as TRL's `GRPOTrainer` would, with one task's answers.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrlReward {
    path: String,
    function: String,
    #[serde(default)]
    options: Map<String, Json>,
    #[serde(default)]
    interpreter: Interpreter,
    #[serde(default)]
    timeout: Timeout,
    /// Of all the tasks. As in a `Dataset`, a row has `None` in a column that it lacks.
    #[serde(skip)]
    columns: RefCell<BTreeSet<String>>,
    #[serde(skip)]
    script: OnceCell<Script>,
}

#[async_trait(?Send)]
impl Role for TrlReward {
    fn declared() -> Declared {
        &[("path", OptionKind::Path), ("options.path", OptionKind::PathOrName)]
    }

    fn ports(&self) -> Ports {
        Ports::default().input("answers", Kind::Samples).output("scores", Kind::Scores, Index::Like("answers"))
    }

    fn prepare(&self, _: &[&String]) -> Result<()> {
        let (functions, arguments) = (slice::from_ref(&self.function), self.options.keys().collect());
        let setup = Setup { path: &self.path, style: "trl", functions, arguments };
        _ = self.script.set(Script::start(setup, &self.interpreter, self.timeout)?);
        Ok(())
    }

    fn observe(&self, task: &Task) {
        let columns = task.fields.as_object().into_iter().flat_map(Map::keys);
        self.columns.borrow_mut().extend(columns.filter(|name| *name != "prompt" && *name != "completion").cloned());
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let answers = firing.samples("answers").context("no answers")?;
        let arguments = json!({
            "answers": values::input(&firing.inputs["answers"]), "columns": self.columns, "options": self.options,
        });
        let script = self.script.get().context("the role was not prepared")?;
        let returned = script.call(firing, &self.function, arguments).await;
        let (returned, _) = returned.map_err(|trouble| script.failure(&self.function, trouble))?;
        let rewards = values::list(&returned, answers.len(), "answer");
        let rewards = rewards.with_context(|| format!("in what `{}` returned", self.function))?;
        firing.metrics().mean("mean", rewards.iter().filter_map(Json::as_f64));
        firing.metrics().mean("none_share", rewards.iter().map(Json::is_null));
        Ok(vec![Value::Scores(rewards.iter().map(|reward| reward.as_f64().unwrap_or(f64::NAN)).collect())])
    }
}
