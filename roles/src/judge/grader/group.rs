//! Judging a whole group in one call, and the labels that a trained judge's replies are held against.

use anyhow::{Context, Result, anyhow};
use rand::{SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use rubrium_actors::{Criterion, Failure, Firing, Form, Levels, Purpose};
use serde_json::json;

use super::{Ask, Asked, Grader, Group, Judgement, Row};

impl Grader {
    /// The one row of its ratings, or with 1 for the best answer and 0 for the others.
    pub(super) async fn judge_group(
        &self,
        firing: &Firing,
        criteria: Vec<Criterion>,
        group: Group<'_>,
    ) -> Result<Row, Failure> {
        let (count, picks) = (group.answers.len(), self.ask == Ask::Best);
        let form = match picks {
            true if count < 2 => return Ok(Ok(vec![1.0.into(); count])),
            true => Form {
                levels: Levels::try_from(json!(count)).map_err(|_| anyhow!("it can't pick among {count} answers"))?,
                items: None,
                reasoning: self.reasoning,
            },
            false => Form { levels: self.levels.clone(), items: Some(count), reasoning: self.reasoning },
        };
        // Judges favour some places, and a labelled pair always comes with its winner first.
        let mut order = Vec::from_iter(0..count);
        order.shuffle(&mut ChaCha8Rng::seed_from_u64(firing.seed() ^ group.rubric as u64));
        let answers = order.iter().map(|&n| group.answers[n].clone()).collect();
        let request =
            firing.request(Purpose::JudgeGroup { answers, criteria: criteria.into() }, &self.worded(&form, &[], 0));
        let mut shown = match self.poll(firing, vec![request.clone()], &form).await?.remove(0) {
            Ok(said) => said,
            skip => return Ok(skip),
        };
        if picks {
            let Judgement { met, p, reason } = shown.remove(0);
            // An expected place is a probability only between two.
            let p =
                |place: usize| p.filter(|_| count == 2).map(|second| if place == 1 { second } else { 1.0 - second });
            let at = |place| Judgement {
                met: f64::from(place == form.levels.level(met)),
                p: p(place),
                reason: reason.clone(),
            };
            shown = (0..count).map(at).collect();
        }
        if self.replies.is_some() {
            let labels = order.iter().zip(&shown).map(|(&n, own)| Ok(group.label(firing, None, n)?.unwrap_or(own.met)));
            let labels: Vec<f64> = labels.collect::<Result<_>>()?;
            let asked = if picks {
                Asked { request, form, worth: vec![labels] }
            } else {
                Asked::labelled(request, &form, labels)
            };
            group.questions.borrow_mut().push(((group.rubric, 0), asked));
        }
        let mut row = Vec::from_iter(order.into_iter().zip(shown));
        row.sort_by_key(|(n, _)| *n);
        Ok(Ok(row.into_iter().map(|(_, judgement)| judgement).collect()))
    }
}

impl Group<'_> {
    /// What `labels` says of an answer: its score, or its verdict on the criterion. Absent if nothing is wired there.
    pub(super) fn label(&self, firing: &Firing, criterion: Option<&Criterion>, answer: usize) -> Result<Option<f64>> {
        let lacking = || {
            format!(
                "`labels` has nothing on {}",
                criterion.map_or("an answer".into(), |about| format!("{:?}", about.text))
            )
        };
        if let Some(scores) = firing.numbers("labels") {
            return scores.get(self.first + answer).map(|&score| Some(score)).with_context(lacking);
        }
        let Some(labels) = firing.verdicts("labels") else { return Ok(None) };
        let graded = labels.rubrics.get(self.rubric).or(labels.rubrics.first()).with_context(lacking)?;
        let row = graded.rubric.criteria.iter().position(|given| criterion.is_none_or(|about| about.duplicates(given)));
        let column = if labels.paired { 0 } else { self.first + answer };
        // The grader that labels may have rejected a proposed criterion, and then no reply is right or wrong.
        row.map_or(Ok(Some(f64::NAN)), |row| graded.met[row].get(column).map(|&met| Some(met)).with_context(lacking))
    }
}
