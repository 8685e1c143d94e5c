use std::{cell::OnceCell, slice};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Criterion, Declared, Failure, Firing, Graded, Index, Input, Kind, OptionKind, Outputs, Ports, Role, Rubric, Sample,
    Value, Verdicts, broken,
};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::{
    loader::{Interpreter, Timeout},
    models::Answered,
    script::{Script, Setup},
    values,
};

/// Calls a function with the node's inputs and `options`, each under its own name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Python {
    path: String,
    function: String,
    #[serde(default)]
    returns: Returns,
    /// Those that the function may ask.
    #[serde(default)]
    models: Vec<String>,
    #[serde(default)]
    options: Map<String, Json>,
    #[serde(default)]
    interpreter: Interpreter,
    #[serde(default)]
    timeout: Timeout,
    #[serde(skip)]
    script: OnceCell<Script>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Returns {
    #[default]
    Scores,
    /// One for the episode.
    Rubric,
    /// One for each answer.
    Rubrics,
    Verdicts,
    /// Some of those that it drew from its first model.
    Samples,
    Json,
}

#[async_trait(?Send)]
impl Role for Python {
    fn declared() -> Declared {
        &[("path", OptionKind::Path), ("options.path", OptionKind::PathOrName)]
    }

    fn ports(&self) -> Ports {
        use Kind::*;
        let ports = Ports { more_models: self.models.clone(), ..Ports::default() }
            .other_inputs(Input::any_of(&[Samples, Rubrics, Verdicts, Scores, Rewards, Json]).optional());
        match self.returns {
            Returns::Scores => ports.input("answers", Samples).output("scores", Scores, Index::Like("answers")),
            Returns::Rubric => ports.output("rubrics", Rubrics, Index::Single),
            Returns::Rubrics => ports.input("answers", Samples).output("rubrics", Rubrics, Index::Like("answers")),
            Returns::Verdicts => {
                let crossed = Index::Crossed { rubrics: "rubrics", answers: "answers" };
                ports.input("answers", Samples).input("rubrics", Rubrics).output("verdicts", Verdicts, crossed)
            }
            Returns::Samples => {
                let (model, more_models) =
                    (self.models.first().cloned(), self.models.iter().skip(1).cloned().collect());
                Ports { model, more_models, ..ports }.output("samples", Samples, Index::Own)
            }
            Returns::Json => ports.output("json", Json, Index::Single),
        }
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let twice = inputs.keys().filter(|name| self.options.contains_key(*name));
        let reserved = inputs.keys().chain(self.options.keys()).filter(|name| *name == "episode");
        let has_model = !(matches!(self.returns, Returns::Samples) && self.models.is_empty());
        let twice = twice.chain(reserved).map(|name| format!("the function would be given `{name}` twice"));
        twice.chain(broken([(has_model, "it returns samples, so `models` must name one to draw them from")])).collect()
    }

    fn prepare(&self, inputs: &[&String]) -> Result<()> {
        let arguments = inputs.iter().copied().chain(self.options.keys()).collect();
        let setup = Setup { path: &self.path, style: "role", functions: slice::from_ref(&self.function), arguments };
        _ = self.script.set(Script::start(setup, &self.interpreter, self.timeout)?);
        Ok(())
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let inputs = firing.inputs.iter().map(|(name, value)| (name.clone(), values::input(value)));
        let options = self.options.iter().map(|(name, value)| (name.clone(), json!(["json", value])));
        let script = self.script.get().context("the role was not prepared")?;
        let returned = script.call(firing, &self.function, inputs.chain(options).collect()).await;
        let (returned, answered) = returned.map_err(|trouble| script.failure(&self.function, trouble))?;
        let output =
            self.read(firing, returned, &answered).with_context(|| format!("in what `{}` returned", self.function))?;
        Ok(vec![output])
    }
}

impl Python {
    fn read(&self, firing: &Firing, returned: Json, answered: &Answered) -> Result<Value> {
        let answers = firing.samples("answers").map_or(0, |answers| answers.len());
        let for_answers = |list| values::list(list, answers, "answer").map(<[Json]>::iter);
        Ok(match self.returns {
            Returns::Scores => {
                let scores: Vec<f64> = for_answers(&returned)?.map(values::number).collect::<Result<_>>()?;
                firing.metrics().mean("mean", scores.iter().copied());
                Value::Scores(scores.into())
            }
            Returns::Rubric => rubric(&returned)?.into(),
            Returns::Rubrics => Value::Rubrics(for_answers(&returned)?.map(rubric).collect::<Result<_>>()?),
            Returns::Verdicts => {
                let rubrics = firing.rubrics("rubrics").context("no rubrics")?;
                let mut graded = Vec::new();
                for (rubric, rows) in rubrics.iter().zip(values::list(&returned, rubrics.len(), "rubric")?) {
                    let rows = values::list(rows, rubric.criteria.len(), "criterion")?.iter();
                    let met =
                        rows.map(|row| for_answers(row)?.map(values::verdict).collect()).collect::<Result<_>>()?;
                    graded.push(Graded { rubric: rubric.clone(), met, ..Graded::default() });
                }
                Value::Verdicts(Verdicts { answers, paired: false, rubrics: graded }.into())
            }
            Returns::Samples => {
                let all = returned.as_array().filter(|all| !all.is_empty()).context("it is no list of samples")?;
                Value::Samples(all.iter().map(|one| self.drawn(one, answered)).collect::<Result<_>>()?)
            }
            Returns::Json => Value::Json(returned.into()),
        })
    }

    /// The function may change the text that other nodes see, but never the tokens that are trained on.
    fn drawn(&self, returned: &Json, answered: &Answered) -> Result<Sample> {
        let drawn = returned["number"].as_u64().and_then(|number| answered.samples.get(number as usize));
        let (model, sample) = drawn.context("only a sample that it drew in this call can be returned")?;
        let first = &self.models[0];
        ensure!(model.iter().all(|model| model == first), "a sample is not from `{first}`, the first of its `models`");
        let text = returned["text"].as_str().context("a sample's `text` is no text")?.into();
        Ok(Sample { text, is_answer: true, ..sample.clone() })
    }
}

/// From a `Rubric`, or a list of criteria in which bare text has a weight of 1.
fn rubric(returned: &Json) -> Result<Rubric> {
    let criterion = |item: &Json| {
        let criterion =
            item.as_str().map_or_else(|| Criterion::deserialize(item), |text| Ok(Criterion::new(text, 1.0)))?;
        ensure!(!criterion.text.trim().is_empty(), "a criterion is blank");
        Ok(criterion)
    };
    let items = returned.get("criteria").unwrap_or(returned).as_array().context("a rubric is a list of criteria")?;
    Ok(Rubric::given(items.iter().map(criterion).collect::<Result<_>>()?))
}
