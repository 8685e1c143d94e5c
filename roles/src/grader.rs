use anyhow::{Context, anyhow};
use async_trait::async_trait;
use futures::future::{join_all, try_join_all};
use indexmap::IndexMap;
use rubrium_actors::{
    Criterion, Failure, Firing, Graded, Index, Input, Kind, Origin, Outputs, Ports, Prompt, Purpose, Rejected, Role,
    Rubric, Sample, Skip, Template, Value, Verdicts,
};
use serde::Deserialize;

use crate::checks::Check;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grader {
    /// Asked about criteria that have no check.
    model: Option<String>,
    #[serde(default = "default_prompt")]
    prompt: Template,
    /// Judges answer i on rubric i alone.
    #[serde(default)]
    paired: bool,
}

fn default_prompt() -> Template {
    Template::new(include_str!("../../scenarios/prompts/judge.j2")).expect("the built-in prompt compiles")
}

#[async_trait(?Send)]
impl Role for Grader {
    fn ports(&self) -> Ports {
        let input = |kind| Input { aligned: self.paired, ..Input::from(kind) };
        Ports::prompting(self.model.as_ref())
            .input("answers", input(Kind::Samples))
            .input("rubrics", input(Kind::Rubrics))
            .output("verdicts", Kind::Verdicts, Index::Crossed { rubrics: "rubrics", answers: "answers" })
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        self.prompt.unknown_variables(&["answer", "criterion"])
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let answers = firing.samples("answers").context("no answers")?;
        let rubrics = firing.rubrics("rubrics").context("no rubrics")?.iter().enumerate();
        let graded =
            rubrics.map(|(n, rubric)| self.grade(firing, rubric, if self.paired { &answers[n..=n] } else { answers }));
        let rubrics = try_join_all(graded).await?;
        Ok(vec![Value::Verdicts(Verdicts { answers: answers.len(), paired: self.paired, rubrics }.into())])
    }
}

impl Grader {
    async fn grade(&self, firing: &Firing, rubric: &Rubric, answers: &[Sample]) -> Result<Graded, Failure> {
        let rows = join_all(rubric.criteria.iter().map(|criterion| self.judge(firing, criterion, answers))).await;
        let mut graded = Graded { rubric: Rubric { criteria: Vec::new(), ..rubric.clone() }, met: Vec::new() };
        for (criterion, row) in rubric.criteria.iter().cloned().zip(rows) {
            match row {
                Ok(met) => {
                    graded.rubric.criteria.push(criterion);
                    graded.met.push(met.into_iter().map(f64::from).collect());
                }
                // Or the policy could void its own episode with a criterion that can't be judged.
                Err(Failure::Skip(Skip { cause: Skip::UNREADABLE_VERDICT, detail }))
                    if rubric.origin == Origin::Proposed =>
                {
                    graded.rubric.rejected.push(Rejected { criterion, reason: detail });
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok(graded)
    }

    async fn judge(&self, firing: &Firing, criterion: &Criterion, answers: &[Sample]) -> Result<Vec<bool>, Failure> {
        if let Some(call) = &criterion.check {
            let check =
                call.parse::<Check>().map_err(|error| Failure::skip(Skip::UNREADABLE_VERDICT, error.to_string()))?;
            let question = firing.episode.task.question();
            return Ok(answers.iter().map(|answer| check.is_met(&answer.text, &question)).collect());
        }
        if self.model.is_none() {
            return Err(
                anyhow!("the criterion \"{}\" has no check, and this node has no `model`", criterion.text).into()
            );
        }
        let prompt = Prompt { user: Some(self.prompt.clone()), ..Prompt::default() };
        let purposes =
            answers.iter().map(|answer| Purpose::Judge { answer: answer.text.clone(), criterion: criterion.clone() });
        join_all(purposes.map(|purpose| firing.decide(firing.request(purpose, &prompt)))).await.into_iter().collect()
    }
}
