//! Judges each answer on each criterion, by its check or with a model.

mod ballots;
mod group;
mod questions;

use std::{cell::Cell, fmt, sync::Arc};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::future::try_join_all;
use indexmap::IndexMap;
use rubrium_actors::{
    Criterion, Declared, Effect, Failure, Firing, Form, Graded, Index, Input, Kind, Levels, OptionKind, Origin,
    Outputs, Ports, Rejected, Request, Role, Rubric, Sample, Skip, Template, Value, Verdict, Verdicts, broken,
};
use serde::Deserialize;
use serde_json::json;

use self::{
    ballots::{Judgement, soften, tally},
    questions::{Ask, Example, Layout},
};
use super::replies::{Asked, Questions, Replies};
use crate::{checks::Check, python};

const MOST_VOTES: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grader {
    /// Asked about criteria that have no check.
    model: Option<String>,
    /// More models, which vote beside it.
    #[serde(default)]
    panel: Vec<String>,
    /// How many times each is asked.
    #[serde(default = "one")]
    votes: usize,
    temperature: Option<f64>,
    /// A criterion is met if the probability of Yes is above this.
    threshold: Option<f64>,
    /// Scores are made of the probabilities.
    #[serde(default)]
    soft: bool,
    #[serde(default = "default_prompt")]
    prompt: Template,
    /// What the prompt tells the judge of how to apply a criterion.
    #[serde(default)]
    guidance: String,
    #[serde(default)]
    examples: Vec<Example>,
    #[serde(default)]
    layout: Layout,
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
    replies: Option<Replies>,
    #[serde(skip)]
    has_warned: Cell<bool>,
}

/// One criterion's verdict on each answer.
type Row = Result<Vec<Judgement>, Skip>;

/// The answers that one rubric is judged on.
#[derive(Clone, Copy)]
struct Group<'a> {
    /// Checks read only a conversation's last reply, so that no tool's or other speaker's words can meet them.
    samples: &'a [Sample],
    /// As a judge sees them.
    answers: &'a [Arc<str>],
    /// The number of the first of them, and that of the rubric.
    first: usize,
    rubric: usize,
    /// Where each question is noted, if the judge's replies are wanted.
    questions: &'a Questions,
}

fn one() -> usize {
    1
}

fn default_prompt() -> Template {
    Template::new(include_str!("../../../../scenarios/prompts/judge.j2")).expect("the built-in prompt compiles")
}

#[async_trait(?Send)]
impl Role for Grader {
    fn declared() -> Declared {
        &[("python.path", OptionKind::Path)]
    }

    fn ports(&self) -> Ports {
        let input = |kind| Input { aligned: self.paired, ..Input::from(kind) };
        let ports = Ports {
            more_models: self.panel.clone(),
            judges: true,
            writes: self.write.clone(),
            sink: self.write.is_some(),
            ..Ports::prompting(self.model.as_ref()).showing([&self.prompt])
        }
        .input("answers", input(Kind::Samples))
        .input("rubrics", input(Kind::Rubrics))
        .input("labels", Input::any_of(&[Kind::Verdicts, Kind::Scores, Kind::Rewards]).optional())
        .output("verdicts", Kind::Verdicts, Index::Crossed { rubrics: "rubrics", answers: "answers" });
        self.replies.iter().fold(ports, |ports, replies| replies.ports(ports))
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let mut problems = self.prompt_problems();
        problems.extend(broken([
            (!self.ask.is_overall() || self.model.is_some(), "an overall rating needs a `model`"),
            (
                !(self.ask.is_of_group() && self.paired),
                "a whole group is judged on one rubric, so it can't be `paired`",
            ),
            (
                self.ask != Ask::Best || (self.levels.is_binary() && self.threshold.is_none()),
                "picking the best takes no `levels` or `threshold`",
            ),
            (self.panel.is_empty() || self.model.is_some(), "a `panel` votes beside a `model`, which is missing"),
            ((1..=MOST_VOTES).contains(&self.votes), &format!("`votes` must be from 1 to {MOST_VOTES}")),
            (self.temperature.is_none_or(|temperature| temperature >= 0.0), "`temperature` can't be negative"),
            (
                self.votes == 1 || self.temperature != Some(0.0),
                "at a `temperature` of 0, all `votes` would be the same",
            ),
            (self.threshold.is_none_or(|p| p > 0.0 && p < 1.0), "`threshold` must be above 0 and below 1"),
            (self.threshold.is_none() || self.levels.is_binary(), "a `threshold` is for Yes or No, not for `levels`"),
        ]));
        problems.extend(Replies::problems(self.replies.as_ref(), self.model.is_some(), inputs));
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
        let samples = firing.samples("answers").context("no answers")?;
        let answers: Vec<Arc<str>> = samples.iter().map(|sample| sample.shown().into()).collect();
        let rubrics = firing.rubrics("rubrics").context("no rubrics")?.iter().enumerate();
        let questions = Questions::default();
        let graded = rubrics.map(|(n, rubric)| {
            let own = if self.paired { n..n + 1 } else { 0..answers.len() };
            let (first, samples, answers) = (own.start, &samples[own.clone()], &answers[own]);
            self.grade(firing, rubric, Group { samples, answers, first, rubric: n, questions: &questions })
        });
        let rubrics = try_join_all(graded).await?;
        let mut outputs =
            vec![Value::Verdicts(Verdicts { answers: answers.len(), paired: self.paired, rubrics }.into())];
        if let Some(replies) = &self.replies {
            outputs.extend(replies.sample(firing, questions).await?);
        }
        Ok(outputs)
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

    async fn grade(&self, firing: &Firing, rubric: &Rubric, group: Group<'_>) -> Result<Graded, Failure> {
        let (answers, is_overall) = (group.samples, self.ask.is_overall() && !rubric.criteria.is_empty());
        let asked = rubric.criteria.iter().filter(|criterion| is_overall || criterion.check.is_none());
        let mut judged = self.judge(firing, asked.cloned().collect(), group).await?.into_iter();
        let overall = [Criterion::new("The answer's overall rating by the rubric.", 1.0)];

        // A run that trains is evaluated on the verdicts, so that its figures compare with any other's.
        let is_soft = self.soft && !(firing.episode.held_out && firing.has_steps);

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
                firing.metrics().mean("unjudged_share", [row.as_ref().is_err_and(Skip::may_be_the_prompts_doing)]);
            }
            match row {
                Ok(row) => {
                    graded.rubric.criteria.push(criterion);
                    graded.met.push(row.iter().map(|one| one.met).collect());
                    graded.p.push(row.iter().map(|one| one.p).collect());
                    graded.soft.extend(is_soft.then(|| soften(&row, self.threshold)));
                    graded.reasons.push(row.into_iter().map(|one| one.reason).collect());
                }
                // Or the policy could void its own episode with a criterion that can't be judged.
                Err(skip) if is_proposal && skip.may_be_the_prompts_doing() => {
                    graded.rubric.rejected.push(Rejected { criterion, reason: skip.detail });
                }
                Err(skip) => return Err(skip.into()),
            }
        }
        if graded.reasons.iter().flatten().all(String::is_empty) {
            graded.reasons.clear();
        }
        if graded.p.iter().flatten().all(Option::is_none) {
            graded.p.clear();
            graded.soft.clear();
        }
        Ok(graded)
    }

    fn check(&self, firing: &Firing, call: &str, answers: &[Sample]) -> Row {
        let check: Check = call.parse().map_err(unreadable)?;
        let question = firing.episode.task.question();
        let is_met = |answer: &Sample| match check.is_met_by_turns(&answer.turns) {
            Some(is_met) => is_met,
            None if self.loose => loose_forms(&answer.text).iter().any(|form| check.is_met(form, &question)),
            None => check.is_met(&answer.text, &question),
        };
        Ok(answers.iter().map(|answer| f64::from(is_met(answer)).into()).collect())
    }

    async fn check_in_python(
        &self,
        firing: &Firing,
        call: &python::Call<'_>,
        answers: &[Sample],
        origin: Origin,
    ) -> Result<Row, Failure> {
        let best = async |answer: &Sample| {
            let forms = if self.loose { loose_forms(&answer.text) } else { vec![answer.text.clone()] };
            let verdicts =
                try_join_all(forms.iter().map(|form| call.verdict(firing, form, &answer.turns, origin))).await?;
            Ok(verdicts.into_iter().fold(0.0, f64::max).into())
        };
        match try_join_all(answers.iter().map(best)).await {
            Err(Failure::Skip(skip)) => Ok(Err(skip)),
            row => row.map(Ok),
        }
    }

    /// A row for each criterion, or the one row of an overall rating.
    async fn judge(&self, firing: &Firing, criteria: Vec<Criterion>, group: Group<'_>) -> Result<Vec<Row>, Failure> {
        let Some(first) = criteria.first() else { return Ok(Vec::new()) };
        self.needs_model(first)?;
        if self.ask.is_of_group() {
            return Ok(vec![self.judge_group(firing, criteria, group).await?]);
        }
        let answers = group.answers;
        let items = (self.ask == Ask::Together).then_some(criteria.len());
        let form = Form { levels: self.levels.clone(), items, reasoning: self.reasoning };
        let requests = self.requests(firing, criteria.clone(), group, &form)?;
        let kept = if self.replies.is_some() { requests.clone() } else { Vec::new() };
        let calls = self.poll(firing, requests, &form).await?;
        for (n, (request, call)) in kept.into_iter().zip(&calls).enumerate() {
            let Ok(call) = call else { continue };
            let about = |item: usize| (!self.ask.is_overall()).then(|| &criteria[n / answers.len() + item]);
            let labels = call
                .iter()
                .enumerate()
                .map(|(item, own)| Ok(group.label(firing, about(item), n % answers.len())?.unwrap_or(own.met)));
            let asked = Asked::labelled(request, &form, labels.collect::<Result<Vec<_>>>()?);
            group.questions.borrow_mut().push(((group.rubric, n), asked));
        }
        let judged = || calls.iter().flatten().flatten();
        firing.metrics().mean("met_share", judged().map(|one| one.met));
        let lacks_p = judged().next().is_some() && judged().all(|one| one.p.is_none());
        if (self.soft || self.threshold.is_some()) && lacks_p && !self.has_warned.replace(true) {
            let model = self.model.as_deref().unwrap_or_default();
            eprintln!(
                "warning: `{model}` gives no probabilities, so `soft` and `threshold` do nothing; `votes` would stand in"
            );
        }

        let row = |calls: &[Row], item: usize| -> Row {
            calls.iter().map(|call| call.as_ref().map(|call| call[item].clone()).map_err(Skip::clone)).collect()
        };
        Ok(match items {
            Some(items) => (0..items).map(|item| row(&calls, item)).collect(),
            None => calls.chunks(answers.len()).map(|calls| row(calls, 0)).collect(),
        })
    }

    /// Puts each request to every voter, and returns what they come to on each of its items. If one fails, it does.
    async fn poll(&self, firing: &Firing, requests: Vec<Request>, form: &Form) -> Result<Vec<Row>, Failure> {
        let (count, kept) = (requests.len(), if self.write.is_some() { requests.clone() } else { Vec::new() });
        let ask = |model: Option<&str>, requests: Vec<Request>| {
            let least = if self.votes > 1 { 1.0 } else { 0.0 };
            let of_model = firing.verdict_temperature(model).filter(|&temperature| temperature > 0.0);
            firing.decide_at(requests, form, self.temperature.or(of_model).unwrap_or(least))
        };
        // Each has a number of its own, and so a seed of its own.
        let again = |model: Option<&str>| {
            let copy = |first: &Request| Request {
                model: model.map(Arc::from),
                ..firing.request(first.purpose.clone(), &first.prompt)
            };
            requests.iter().map(copy).collect()
        };
        let models = [None].into_iter().chain(self.panel.iter().map(|name| Some(name.as_str())));
        let voters = models.flat_map(|model| std::iter::repeat_n(model, self.votes));
        let others: Vec<_> = voters.skip(1).map(|model| ask(model, again(model))).collect();
        let voters = try_join_all([ask(None, requests)].into_iter().chain(others)).await?;
        let outcome = |call: usize| {
            let ballots: Result<Vec<&Verdict>, _> = voters.iter().map(|voter| voter[call].as_ref()).collect();
            let ballots = ballots.map_err(Skip::clone)?;
            Ok((0..form.items.unwrap_or(1)).map(|item| tally(&ballots, item, self.threshold)).collect())
        };
        let calls: Vec<Row> = (0..count).map(outcome).collect();
        for (request, call) in kept.iter().zip(&calls) {
            let Ok(call) = call else { continue };
            let values = call.iter().map(|one| one.met).collect();
            let completion = form.write(&Verdict { values, reason: call[0].reason.clone(), ..Verdict::default() });
            firing.stage(Effect::Write(json!({ "prompt": request.messages()?, "completion": completion })));
        }
        Ok(calls)
    }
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
