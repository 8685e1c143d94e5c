use anyhow::Result;
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Effect, Failure, Firing, Input, Kind, Outputs, Ports, Prompt, Purpose, Role, Sample, Template, Value,
};
use serde::Deserialize;
use serde_json::{Value as Json, json};

/// Writes the task out again for a later phase, with what is wired to it: a row for each sample, or else one.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Write {
    /// The file's name, in the run's `data` folder.
    to: String,
    /// What a sample is written as. Its text, if absent.
    completion: Option<Template>,
}

#[async_trait(?Send)]
impl Role for Write {
    fn ports(&self) -> Ports {
        Ports { writes: Some(self.to.clone()), sink: true, ..Ports::prompting(None).showing(&self.completion) }
            .input("samples", Input::from(Kind::Samples).optional().aligned())
            .input("keep", Input::any_of(&[Kind::Scores, Kind::Rewards]).optional().aligned())
            .input("rubric", Input::from(Kind::Rubrics).optional())
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let unknown = self.completion.iter().flat_map(|template| template.unknown_variables(&["text", "thinking"]));
        let needs_samples =
            (self.completion.is_some() || inputs.contains_key("keep")) && !inputs.contains_key("samples");
        unknown.chain(needs_samples.then(|| "`completion` and `keep` need the input `samples`".into())).collect()
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let task = &firing.episode.task;
        let mut row = task.fields.clone();
        (row["id"], row["prompt"]) = (json!(task.id), json!(task.messages));
        for (port, value) in &firing.inputs {
            if let Value::Json(json) = value {
                row[port] = Json::clone(json);
            }
        }
        let has_rubric = firing.inputs.contains_key("rubric");
        row["rubric"] = if has_rubric { json!(firing.criteria("rubric")) } else { json!(task.rubric) };
        // In the plain form, so that the next phase needs no field mapping.
        (row["tags"], row["ground_truth"]) = (json!(task.tags), json!(task.ground_truth));
        let rows = match firing.samples("samples") {
            // The next phase would refuse it.
            _ if has_rubric && row["rubric"] == json!([]) => Vec::new(),
            Some(samples) => self.rows(firing, &row, samples)?,
            None => vec![row],
        };
        firing.metrics().mean("written_share", [!rows.is_empty()]);
        rows.into_iter().for_each(|row| firing.stage(Effect::Write(row)));
        Ok(Vec::new())
    }
}

impl Write {
    fn rows(&self, firing: &Firing, shared: &Json, samples: &[Sample]) -> Result<Vec<Json>> {
        let is_kept = |n: usize| firing.numbers("keep").is_none_or(|keep| keep[n] > 0.0);
        let mut rows = Vec::new();
        for (n, sample) in samples.iter().enumerate().filter(|(n, _)| is_kept(*n)) {
            let mut row = shared.clone();
            row["completion"] = match &self.completion {
                Some(template) => {
                    let prompt = Prompt::new(template, json!({ "text": sample.text, "thinking": sample.thinking }));
                    firing.request(Purpose::Ask, &prompt).messages()?.remove(0).content.into()
                }
                None => sample.text.clone().into(),
            };
            if samples.len() > 1 {
                row["id"] = format!("{}/{n}", firing.episode.task.id).into();
            }
            rows.push(row);
        }
        Ok(rows)
    }
}
