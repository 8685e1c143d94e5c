use std::{num::NonZeroUsize, sync::Arc};

use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Draw, Failure, Firing, Index, Kind, Outputs, Ports, Prompt, Purpose, Role, Sampling, Template, Value,
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reasoner {
    model: String,
    n: NonZeroUsize,
    #[serde(default)]
    sampling: Sampling,
    /// Replaces the task's last turn.
    prompt: Option<Template>,
    system: Option<Template>,
    grammar: Option<Arc<str>>,
}

#[async_trait(?Send)]
impl Role for Reasoner {
    fn ports(&self) -> Ports {
        Ports::prompting(Some(&self.model)).output("samples", Kind::Samples, Index::Own)
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let templates = self.prompt.iter().chain(&self.system);
        templates.flat_map(|template| template.unknown_variables(&[])).chain(self.sampling.problems()).collect()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let prompt = Prompt { system: self.system.clone(), user: self.prompt.clone(), ..Prompt::default() };
        let draw = Draw { n: self.n.get(), sampling: self.sampling, grammar: self.grammar.clone() };
        Ok(vec![Value::Samples(firing.sample(firing.request(Purpose::Answer, &prompt), draw).await?)])
    }
}
