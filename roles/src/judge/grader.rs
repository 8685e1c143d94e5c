use std::{fmt, sync::Arc};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::future::try_join_all;
use indexmap::IndexMap;
use rubrium_actors::{
    Criterion, Declared, Effect, Failure, Firing, Form, Graded, Index, Input, Kind, Levels, OptionKind, Origin,
    Outputs, Ports, Prompt, Purpose, Rejected, Role, Rubric, Skip, Template, Value, Verdict, Verdicts,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{checks::Check, python};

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
    #[serde(default)]
    ask: Ask,
    #[serde(default)]
    levels: Levels,
    /// Has the model give its reasons before its verdict.
    #[serde(default)]
    reasoning: bool,
    /// Lets a check pass on the answer without its first line, its last line or its asterisks.
    #[serde(default)]
    loose: bool,
    /// Functions that a criterion's check may name, beside the catalogue's.
    python: Option<python::Checks>,
    /// A file in the run's `data` folder that keeps each call and its reply, for a smaller judge to learn from.
    write: Option<String>,
}

/// What one call to the model covers, of one answer.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Ask {
    /// One criterion.
    #[default]
    Each,
    /// A rubric, for a verdict on each criterion.
    Together,
    /// A rubric, for one rating.
    Overall,
}

/// One criterion's verdict on each answer, with the judge's reasons.
type Row = Result<Vec<(f64, String)>, Skip>;

fn default_prompt() -> Template {
    Template::new(include_str!("../../../scenarios/prompts/judge.j2")).expect("the built-in prompt compiles")
}

#[async_trait(?Send)]
impl Role for Grader {
    fn declared() -> Declared {
        &[("python.path", OptionKind::Path)]
    }

    fn ports(&self) -> Ports {
        let input = |kind| Input { aligned: self.paired, ..Input::from(kind) };
        Ports { writes: self.write.clone(), sink: self.write.is_some(), ..Ports::prompting(self.model.as_ref()) }
            .input("answers", input(Kind::Samples))
            .input("rubrics", input(Kind::Rubrics))
            .output("verdicts", Kind::Verdicts, Index::Crossed { rubrics: "rubrics", answers: "answers" })
    }

    fn problems(&self, _: &IndexMap<String, Kind>) -> Vec<String> {
        let mut problems =
            self.prompt.unknown_variables(&["answer", "criterion", "criteria", "ask", "levels", "binary", "reply"]);
        if (self.reasoning || self.ask == Ask::Together) && !self.prompt.uses("reply") {
            problems.push("the template must show `{{ reply }}`, which tells the model what JSON to write".into());
        }
        let (given, absent) = if self.ask == Ask::Each { ("criterion", "criteria") } else { ("criteria", "criterion") };
        if self.prompt.uses(absent) && !self.prompt.uses(given) {
            problems.push(format!("the template uses `{absent}`, but with this `ask` it is given `{given}`"));
        }
        if self.ask == Ask::Overall && self.model.is_none() {
            problems.push("an overall rating needs a `model`".into());
        }
        problems.extend(self.python.iter().flat_map(python::Checks::problems));
        problems
    }

    fn prepare(&self, _: &[&String]) -> Result<()> {
        self.python.iter().try_for_each(python::Checks::prepare)
    }

    fn check_criteria(&self, criteria: &[Criterion]) -> Result<()> {
        criteria.iter().try_for_each(|criterion| match &criterion.check {
            Some(call) => match self.python.as_ref().and_then(|own| own.parse(call)) {
                Some(own) => own.map(drop),
                None => call.parse::<Check>().map(drop),
            },
            None => self.needs_model(criterion),
        })
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let answers = firing.samples("answers").context("no answers")?;
        let answers: Vec<Arc<str>> = answers.iter().map(|answer| answer.text.as_str().into()).collect();
        let rubrics = firing.rubrics("rubrics").context("no rubrics")?.iter().enumerate();
        let graded =
            rubrics.map(|(n, rubric)| self.grade(firing, rubric, if self.paired { &answers[n..=n] } else { &answers }));
        let rubrics = try_join_all(graded).await?;
        Ok(vec![Value::Verdicts(Verdicts { answers: answers.len(), paired: self.paired, rubrics }.into())])
    }
}

/// The text of a criterion that only a model can judge.
#[derive(Debug)]
pub struct LacksJudge(String);

impl fmt::Display for LacksJudge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the criterion \"{}\" has no check, and the grader has no `model`", self.0)
    }
}

impl std::error::Error for LacksJudge {}

impl Grader {
    fn needs_model(&self, criterion: &Criterion) -> Result<()> {
        ensure!(self.model.is_some(), LacksJudge(criterion.text.clone()));
        Ok(())
    }

    async fn grade(&self, firing: &Firing, rubric: &Rubric, answers: &[Arc<str>]) -> Result<Graded, Failure> {
        let is_overall = self.ask == Ask::Overall && !rubric.criteria.is_empty();
        let asked = rubric.criteria.iter().filter(|criterion| is_overall || criterion.check.is_none());
        let mut judged = self.judge(firing, asked.cloned().collect(), answers).await?.into_iter();
        let overall = [Criterion::new("The answer's overall rating by the rubric.", 1.0)];

        let mut graded = Graded { rubric: Rubric { criteria: Vec::new(), ..rubric.clone() }, ..Graded::default() };
        for criterion in if is_overall { &overall[..] } else { &rubric.criteria }.iter().cloned() {
            let is_proposal = rubric.is_proposal(&criterion);
            let origin = if is_proposal { Origin::Proposed } else { Origin::Given };
            let row = match &criterion.check {
                Some(call) => match self.python.as_ref().and_then(|own| own.parse(call)) {
                    Some(Ok(own)) => self.check_in_python(firing, &own, answers, origin).await?,
                    Some(Err(error)) => Err(unreadable(error)),
                    None => self.check(firing, call, answers),
                },
                None => judged.next().context("a criterion was not judged")?,
            };
            if is_proposal && criterion.check.is_none() {
                firing.metrics().mean("unjudged_share", [row.as_ref().is_err_and(may_be_the_criterions_doing)]);
            }
            match row {
                Ok(row) => {
                    let (met, reasons) = row.into_iter().unzip();
                    graded.rubric.criteria.push(criterion);
                    graded.met.push(met);
                    graded.reasons.push(reasons);
                }
                // Or the policy could void its own episode with a criterion that can't be judged.
                Err(skip) if is_proposal && may_be_the_criterions_doing(&skip) => {
                    graded.rubric.rejected.push(Rejected { criterion, reason: skip.detail });
                }
                Err(skip) => return Err(skip.into()),
            }
        }
        if graded.reasons.iter().flatten().all(String::is_empty) {
            graded.reasons.clear();
        }
        Ok(graded)
    }

    fn check(&self, firing: &Firing, call: &str, answers: &[Arc<str>]) -> Row {
        let check: Check = call.parse().map_err(unreadable)?;
        let question = firing.episode.task.question();
        let is_met = |answer: &str| match self.loose {
            true => loose_forms(answer).iter().any(|form| check.is_met(form, &question)),
            false => check.is_met(answer, &question),
        };
        Ok(answers.iter().map(|answer| (f64::from(is_met(answer)), String::new())).collect())
    }

    async fn check_in_python(
        &self,
        firing: &Firing,
        call: &python::Call<'_>,
        answers: &[Arc<str>],
        origin: Origin,
    ) -> Result<Row, Failure> {
        let best = async |answer: &Arc<str>| {
            let forms = if self.loose { loose_forms(answer) } else { vec![answer.to_string()] };
            let verdicts = try_join_all(forms.iter().map(|form| call.verdict(firing, form, origin))).await?;
            Ok((verdicts.into_iter().fold(0.0, f64::max), String::new()))
        };
        match try_join_all(answers.iter().map(best)).await {
            Err(Failure::Skip(skip)) => Ok(Err(skip)),
            row => row.map(Ok),
        }
    }

    /// A row for each criterion, or the one row of an overall rating.
    async fn judge(
        &self,
        firing: &Firing,
        criteria: Vec<Criterion>,
        answers: &[Arc<str>],
    ) -> Result<Vec<Row>, Failure> {
        let Some(first) = criteria.first() else { return Ok(Vec::new()) };
        self.needs_model(first)?;
        let items = (self.ask == Ask::Together).then_some(criteria.len());
        let form = Form { levels: self.levels.clone(), items, reasoning: self.reasoning };
        let variables = json!({
            "ask": self.ask, "levels": form.levels.names(), "binary": form.levels.is_binary(), "reply": form.instruction(),
        });
        let prompt = Prompt::new(&self.prompt, variables);
        let purposes: Vec<Purpose> = if self.ask == Ask::Each {
            let of_each = |criterion: Arc<Criterion>| {
                answers.iter().cloned().map(move |answer| Purpose::Judge { answer, criterion: criterion.clone() })
            };
            criteria.into_iter().map(Arc::new).flat_map(of_each).collect()
        } else {
            let criteria: Arc<[Criterion]> = criteria.into();
            answers.iter().cloned().map(|answer| Purpose::JudgeAll { answer, criteria: criteria.clone() }).collect()
        };
        let requests: Vec<_> = purposes.into_iter().map(|purpose| firing.request(purpose, &prompt)).collect();
        let kept = if self.write.is_some() { requests.clone() } else { Vec::new() };
        let verdicts = firing.decide(requests, &form).await?;
        firing.metrics().mean("met_share", verdicts.iter().flatten().flat_map(|verdict| &verdict.values).copied());
        for (request, verdict) in kept.iter().zip(&verdicts) {
            let Ok(verdict) = verdict else { continue };
            firing.stage(Effect::Write(json!({ "prompt": request.messages()?, "completion": form.write(verdict) })));
        }

        let row = |verdicts: &[Result<Verdict, Skip>], item: usize| -> Row {
            let cell = |verdict: &Verdict| (verdict.values[item], verdict.reason.clone());
            verdicts.iter().map(|verdict| verdict.as_ref().map(cell).map_err(Skip::clone)).collect()
        };
        Ok(match items {
            Some(items) => (0..items).map(|item| row(&verdicts, item)).collect(),
            None => verdicts.chunks(answers.len()).map(|verdicts| row(verdicts, 0)).collect(),
        })
    }
}

/// Whether what was asked can have caused the failure. An outage or a spent budget must not reject a criterion.
pub(crate) fn may_be_the_criterions_doing(skip: &Skip) -> bool {
    matches!(skip.cause, Skip::UNREADABLE_VERDICT | Skip::PROMPT_TOO_LONG | "request_refused")
}

fn unreadable(error: anyhow::Error) -> Skip {
    Skip { cause: Skip::UNREADABLE_VERDICT, detail: error.to_string() }
}

/// IFEval's eight forms: whole, less the first line, the last or both, each with and without its asterisks.
fn loose_forms(answer: &str) -> Vec<String> {
    let less_first = |text: &str| text.split_once('\n').map_or("", |(_, rest)| rest).to_owned();
    let less_last = |text: &str| text.rsplit_once('\n').map_or("", |(rest, _)| rest).to_owned();
    let cut =
        [less_first(answer), less_last(answer), less_last(&less_first(answer))].map(|form| form.trim().to_owned());
    [answer.to_owned()].into_iter().chain(cut).flat_map(|form| [form.replace('*', ""), form]).collect()
}
