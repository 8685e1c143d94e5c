//! What a prompt is shown of each kind of value.

use serde_json::{Value as Json, json};

use crate::types::{Value, Verdicts};

impl Value {
    /// How many samples it has an entry for. Verdicts have one for each answer.
    pub fn entries(&self) -> usize {
        match self {
            Self::Samples(all) => all.len(),
            Self::Rubrics(all) => all.len(),
            Self::Verdicts(all) => all.answers,
            Self::Scores(all) => all.len(),
            Self::Rewards(group) => group.rewards.len(),
            Self::Json(json) => json.as_array().map_or(0, Vec::len),
            Self::Tasks(all) => all.len(),
            Self::Each(each) => each.0.len(),
        }
    }

    pub fn shown(&self) -> Json {
        match self {
            Self::Json(json) => Json::clone(json),
            Self::Rubrics(all) => all.iter().flat_map(|rubric| &rubric.criteria).map(|one| json!(one)).collect(),
            Self::Tasks(all) => all.iter().filter_map(|one| Some(one.task.as_ref()?.question.as_str())).collect(),
            _ => (0..self.entries()).map(|n| self.shown_for(n)).collect(),
        }
    }

    /// Its entry for sample `n`.
    pub fn shown_for(&self, n: usize) -> Json {
        match self {
            Self::Samples(all) => json!(all[n].shown()),
            Self::Rubrics(all) => json!(all[n].criteria),
            Self::Verdicts(all) => on_answer(all, n),
            Self::Scores(all) => json!(all[n]),
            Self::Rewards(group) => json!(group.rewards[n]),
            Self::Json(json) => json[n].clone(),
            Self::Tasks(all) => json!(all[n].task.as_ref().map(|task| &task.question)),
            Self::Each(each) => each.0[n].as_ref().map_or(Json::Null, |(_, value)| value.shown()),
        }
    }
}

/// Each criterion that an answer was judged on, with its verdict.
fn on_answer(verdicts: &Verdicts, answer: usize) -> Json {
    let (rubrics, column) =
        if verdicts.paired { (&verdicts.rubrics[answer..=answer], 0) } else { (&verdicts.rubrics[..], answer) };
    let rows = rubrics.iter().flat_map(|graded| {
        graded.rubric.criteria.iter().enumerate().map(move |(row, criterion)| {
            let reason = graded.reasons.get(row).map_or("", |reasons| &reasons[column]);
            json!({ "text": criterion.text, "weight": criterion.weight, "met": graded.met[row][column], "reason": reason })
        })
    });
    rows.collect()
}
