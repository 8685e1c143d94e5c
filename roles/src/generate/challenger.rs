use std::sync::Arc;

use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Draw, Failure, Firing, Index, Kind, NestedTask, Outputs, Ports, Prompt, Purpose, Question, Role, Sample, Sampling,
    Template, Value,
};
use serde::Deserialize;

/// Writes tasks: each is what stands in `<question>…</question>`, with any `<answer>…</answer>` as its ground truth.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Challenger {
    model: String,
    n: usize,
    #[serde(default)]
    sampling: Sampling,
    #[serde(default = "default_prompt")]
    prompt: Template,
    grammar: Option<Arc<str>>,
}

fn default_prompt() -> Template {
    Template::new(include_str!("../../../scenarios/prompts/pose.j2")).expect("the built-in prompt compiles")
}

#[async_trait(?Send)]
impl Role for Challenger {
    fn ports(&self) -> Ports {
        Ports {
            sampling: self.sampling,
            has_grammar: self.grammar.is_some(),
            draws: Some(self.n),
            ..Ports::prompting(Some(&self.model)).showing([&self.prompt])
        }
        .output("samples", Kind::Samples, Index::Own)
        .output("tasks", Kind::Tasks, Index::Own)
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        [self.prompt.unknown_variables(&[]), self.sampling.problems(), NestedTask::fan_out_problems(self.n)].concat()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let request = firing.request(Purpose::Pose, &Prompt { user: Some(self.prompt.clone()), ..Prompt::default() });
        let samples =
            firing.sample(request, Draw { n: self.n, sampling: self.sampling, grammar: self.grammar.clone() }).await?;
        let tasks: Vec<Option<Question>> = samples.iter().map(read).collect();
        firing.metrics().mean("malformed_share", tasks.iter().map(Option::is_none));
        Ok(vec![Value::Samples(samples), firing.nest(tasks)])
    }
}

fn read(sample: &Sample) -> Option<Question> {
    let last = |tag: &str| {
        let (before, _) = sample.text.rsplit_once(&format!("</{tag}>"))?;
        Some(before.rsplit_once(&format!("<{tag}>"))?.1.trim().to_owned()).filter(|text| !text.is_empty())
    };
    Some(Question { question: last("question").filter(|_| !sample.truncated)?, ground_truth: last("answer") })
}
