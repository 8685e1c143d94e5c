use async_trait::async_trait;
use futures::future::try_join_all;
use indexmap::IndexMap;
use rubrium_actors::{
    Criterion, Failure, Firing, Form, Index, Input, Kind, Outputs, Ports, Prompt, Purpose, Rejected, Role, Rubric,
    Skip, Template, Value,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::replies::{Asked, Questions, Replies};
use crate::checks::{Check, Clash};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MetaVerifier {
    /// Asked about criteria that have no check.
    model: Option<String>,
    #[serde(default)]
    domain: Domain,
    #[serde(default = "default_prompt")]
    prompt: Template,
    /// Has the model give its reasons before its verdict.
    #[serde(default)]
    reasoning: bool,
    replies: Option<Replies>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Domain {
    #[default]
    General,
    Medical,
    Writing,
    Science,
}

fn default_prompt() -> Template {
    Template::new(include_str!("../../../scenarios/prompts/verify.j2")).expect("the built-in prompt compiles")
}

#[async_trait(?Send)]
impl Role for MetaVerifier {
    fn ports(&self) -> Ports {
        let ports = Ports { judges: true, ..Ports::prompting(self.model.as_ref()).showing([&self.prompt]) }
            .input("rubrics", Kind::Rubrics)
            .input("against", Input::from(Kind::Rubrics).optional().single())
            .input("labels", Input::from(Kind::Rubrics).optional())
            .output("rubrics", Kind::Rubrics, Index::Like("rubrics"));
        self.replies.iter().fold(ports, |ports, replies| replies.ports(ports))
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let mut problems = self.prompt.unknown_variables(&["criterion", "against", "earlier", "domain", "reply"]);
        problems.extend(Replies::problems(self.replies.as_ref(), self.model.is_some(), inputs));
        problems
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let against = firing.criteria("against");
        let rubrics = firing.rubrics("rubrics").into_iter().flat_map(|rubrics| rubrics.iter());
        let questions = Questions::default();
        let verified =
            try_join_all(rubrics.enumerate().map(|(n, rubric)| self.verify(firing, rubric, &against, (n, &questions))))
                .await?;
        for rubric in &verified {
            firing.metrics().share("valid_share", rubric.criteria.len() as f64, rubric.proposed().count() as f64);
        }
        let mut outputs = vec![Value::Rubrics(verified.into())];
        if let Some(replies) = &self.replies {
            outputs.extend(replies.sample(firing, questions).await?);
        }
        Ok(outputs)
    }
}

impl MetaVerifier {
    /// The rules go first, in order, so that a criterion is compared only with earlier ones that passed them.
    async fn verify(
        &self,
        firing: &Firing,
        rubric: &Rubric,
        against: &[Criterion],
        (place, questions): (usize, &Questions),
    ) -> Result<Rubric, Failure> {
        let mut verified = Rubric { criteria: Vec::new(), ..rubric.clone() };
        let mut passed = Vec::new();
        for criterion in rubric.criteria.iter().cloned() {
            match broken_rule(&criterion, against.iter().chain(&passed)) {
                Some(reason) => verified.rejected.push(Rejected { criterion, reason }),
                None => passed.push(criterion),
            }
        }
        let asked = (0..passed.len())
            .map(|n| self.objection(firing, rubric, &passed[n], against, &passed[..n], ((place, n), questions)));
        let objections = try_join_all(asked).await?;
        for (criterion, objection) in passed.into_iter().zip(objections) {
            match objection {
                Some(reason) => verified.rejected.push(Rejected { criterion, reason }),
                None => verified.criteria.push(criterion),
            }
        }
        Ok(verified)
    }

    async fn objection(
        &self,
        firing: &Firing,
        rubric: &Rubric,
        criterion: &Criterion,
        against: &[Criterion],
        earlier: &[Criterion],
        (key, questions): ((usize, usize), &Questions),
    ) -> Result<Option<String>, Failure> {
        if criterion.check.is_some() {
            return Ok(None);
        }
        let form = Form { reasoning: self.reasoning, ..Form::default() };
        let prompt = Prompt::new(&self.prompt, json!({ "domain": self.domain, "reply": form.instruction() }));
        let purpose =
            Purpose::Verify { criterion: criterion.clone(), against: against.into(), earlier: earlier.into() };
        let request = firing.request(purpose, &prompt);
        let verdict = firing.decide_at(vec![request.clone()], &form, 0.0).await?.remove(0);
        if let (Some(_), Ok(verdict)) = (&self.replies, &verdict) {
            let is_valid = |_| f64::from(firing.criteria("labels").iter().any(|valid| valid.duplicates(criterion)));
            let label = firing.rubrics("labels").map_or(verdict.values[0], is_valid);
            questions.borrow_mut().push((key, Asked::labelled(request, &form, [label])));
        }
        firing.metrics().mean("unjudged_share", [verdict.as_ref().is_err_and(Skip::may_be_the_prompts_doing)]);
        match verdict {
            Ok(verdict) if verdict.values == [1.0] => Ok(None),
            Ok(verdict) if verdict.reason.is_empty() => Ok(Some("the model found it invalid".into())),
            Ok(verdict) => Ok(Some(verdict.reason)),
            // Or the policy could void its own episode with a criterion that no model can read.
            Err(Skip { cause: Skip::UNREADABLE_VERDICT, detail }) => Ok(Some(detail)),
            Err(skip) if rubric.is_proposal(criterion) && skip.may_be_the_prompts_doing() => Ok(Some(skip.detail)),
            Err(skip) => Err(skip.into()),
        }
    }
}

/// What code alone can find wrong with a criterion.
fn broken_rule<'a>(criterion: &Criterion, mut others: impl Iterator<Item = &'a Criterion>) -> Option<String> {
    let check = match criterion.check.as_deref().map(str::parse::<Check>).transpose() {
        Ok(check) => check,
        Err(error) => return Some(error.to_string()),
    };
    if let Some(check) = check.as_ref().filter(|check| check.entry.is_fault != (criterion.weight < 0.0)) {
        let (sort, sign) = if check.entry.is_fault { ("fault", "negative") } else { ("merit", "positive") };
        return Some(format!("it is a {sort}, so its weight must be {sign}"));
    }
    others.find_map(|other| {
        let clash = match (&check, other.check.as_deref().and_then(|call| call.parse().ok())) {
            (Some(check), Some(others)) => check.clash(criterion.weight, &others, other.weight)?,
            _ if !criterion.text.eq_ignore_ascii_case(&other.text) => return None,
            _ if (criterion.weight < 0.0) == (other.weight < 0.0) => Clash::Repeats,
            _ => Clash::Contradicts,
        };
        Some(format!("it {} \"{}\"", if clash == Clash::Repeats { "repeats" } else { "contradicts" }, other.text))
    })
}
