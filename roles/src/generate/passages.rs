use anyhow::Result;
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Declared, Failure, Firing, Index, Input, Kind, OptionKind, Outputs, Ports, Role, Task, Value, broken,
};
use serde::Deserialize;
use serde_json::json;

use crate::tools::Corpus;

/// Sends a list of texts: those that came with the task or, given a folder, those that match it best by BM25. With
/// `queries`, it sends a list for each.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Passages(Corpus);

#[async_trait(?Send)]
impl Role for Passages {
    fn declared() -> Declared {
        &[("path", OptionKind::Path)]
    }

    fn ports(&self) -> Ports {
        let queries = Input::from(Kind::Samples).optional();
        Ports::default().input("queries", queries).output("passages", Kind::Json, Index::Like("queries"))
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        broken([(
            self.0.has_folder() || !inputs.contains_key("queries"),
            "`queries` need the `path` of a folder to search",
        )])
    }

    fn prepare(&self, _: &[&String]) -> Result<()> {
        self.0.prepare()
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        self.0.check_task(task)
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let (corpus, task) = (&self.0, &firing.episode.task);
        let find = |query: &str| {
            let mut passages = if corpus.has_folder() { corpus.search(task, query) } else { corpus.of_task(task) }?;
            passages.truncate(corpus.most.get());
            firing.metrics().mean("passages", [passages.len() as f64]);
            anyhow::Ok(json!(passages))
        };
        let found = match firing.samples("queries") {
            Some(queries) => queries.iter().map(|query| find(&query.text)).collect(),
            None => find(&task.question()),
        };
        Ok(vec![Value::Json(found?.into())])
    }
}
