//! The built-in tool: a search of a folder, or of the task's own passages.

use std::{rc::Rc, sync::Arc};

use async_trait::async_trait;
use rubrium_actors::{Episode, Task};
use serde_json::{Value as Json, json};

use super::{
    Corpus,
    host::{Host, Reply, Session, Trouble, schema},
};

pub struct Search {
    pub name: String,
    pub corpus: Rc<Corpus>,
}

struct Searching(Rc<Corpus>, Arc<Task>);

#[async_trait(?Send)]
impl Host for Search {
    fn schemas(&self) -> Vec<Json> {
        let parameters =
            json!({ "type": "object", "properties": { "query": { "type": "string" } }, "required": ["query"] });
        vec![schema(&self.name, "Finds passages by their keywords.", parameters)]
    }

    async fn open(&self, episode: &Episode, _: u64) -> Result<(Box<dyn Session>, String), Trouble> {
        Ok((Box::new(Searching(self.corpus.clone(), episode.task.clone())), String::new()))
    }
}

#[async_trait(?Send)]
impl Session for Searching {
    async fn call(&mut self, _: &str, arguments: &Json) -> Result<Reply, Trouble> {
        let Some(query) = arguments["query"].as_str() else { return Ok(Reply::error("it needs a `query`, as text")) };
        let found = self.0.search(&self.1, query)?;
        Ok(Reply {
            text: if found.is_empty() { "Nothing was found.".into() } else { found.join("\n\n") },
            ..Reply::default()
        })
    }
}
