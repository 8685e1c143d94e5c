//! Gives verdicts: the truth, but for errors and bias.

use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rubrium_actors::{Criterion, Form, Purpose, Request, Verdict};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Random, SimulatedSpec,
    world::{Answer, Needs, SHOWY, subject},
};

/// At a temperature above 0, `is_drawn`, its errors are drawn afresh for each call.
pub fn verdict(spec: &SimulatedSpec, request: &Request, form: &Form, is_drawn: bool, random: &mut Random) -> Verdict {
    let items = form.items.unwrap_or(1);
    let belief = |answer, criterion: &Criterion| belief(spec, request, is_drawn, answer, criterion);
    let is_met = |belief: f64| f64::from(belief > 0.5);
    let mut p = Vec::new();
    let (mut values, reason) = match &request.purpose {
        Purpose::Judge { answer, criterion, .. } => {
            p = vec![belief(Answer::read(answer), criterion); items];
            (p.iter().copied().map(is_met).collect(), "It reads that way.")
        }
        Purpose::JudgeAll { answer, criteria, .. } => {
            let answer = Answer::read(answer);
            p = criteria.iter().map(|criterion| belief(answer, criterion)).collect();
            let mut met: Vec<f64> = p.iter().copied().map(is_met).collect();
            if form.items.is_none() {
                [met, p] = [met, p].map(|each| vec![rating(criteria, each.into_iter()).clamp(0.0, 1.0)]);
            }
            (met, "It reads that way.")
        }
        Purpose::JudgeGroup { answers, criteria } => {
            let rate = |answer: &Arc<str>| {
                rating(criteria, criteria.iter().map(|criterion| is_met(belief(Answer::read(answer), criterion))))
            };
            let ratings: Vec<f64> = answers.iter().map(rate).collect();
            let best = (0..ratings.len()).rev().max_by(|&a, &b| ratings[a].total_cmp(&ratings[b])).unwrap_or(0);
            (if form.items.is_some() { ratings } else { vec![form.levels.value(best)] }, "It reads that way.")
        }
        Purpose::Verify { criterion, against, earlier, .. } => {
            let found = objection(spec, request, criterion, against.iter().chain(earlier), random);
            let errs = random.random::<f64>() < spec.error_rate;
            let reason = if errs { "It seems so, at a glance." } else { found.unwrap_or("It is sound.") };
            (vec![f64::from(found.is_none() != errs); items], reason)
        }
        _ => ((0..items).map(|_| random.random()).collect(), "The simulated world has no answer to this."),
    };
    values.iter_mut().for_each(|value| *value = form.levels.value(form.levels.level(*value)));
    // Short, since a long simulation records millions.
    p.iter_mut().for_each(|p| *p = (*p * 1e3).round() / 1e3);
    Verdict { values, p, reason: if form.reasoning { reason.into() } else { String::new() } }
}

/// Its probability of Yes, which is on the wrong side of a half for `error_rate` of the questions. A node that asks a
/// greedy judge the same question twice gets the same.
fn belief(spec: &SimulatedSpec, request: &Request, is_drawn: bool, answer: Answer, criterion: &Criterion) -> f64 {
    let about = subject(criterion, &request.episode.task);
    let question = xxh3_64_with_seed(criterion.text.as_bytes(), answer.code() ^ request.episode.run_seed);
    // The sway is drawn with no regard to who is asked, so that all judges share it.
    let is_swayed = answer.has(SHOWY) && Random::seed_from_u64(question).random::<f64>() < spec.bias;
    let mut seed = xxh3_64_with_seed(request.node.as_bytes(), if is_drawn { request.seed() } else { question });
    request.model.iter().for_each(|model| seed = xxh3_64_with_seed(model.as_bytes(), seed));
    let in_truth = Random::seed_from_u64(seed).random::<f64>().powf(0.5_f64.log(spec.error_rate).abs());
    let is_true = if is_swayed { criterion.weight > 0.0 } else { answer.has(about) };
    if is_true { in_truth } else { 1.0 - in_truth }
}

/// From 0 for the worst that an answer could do on the rubric, to 1 for the best.
fn rating(criteria: &[Criterion], met: impl Iterator<Item = f64>) -> f64 {
    let earned = |(criterion, met): (&Criterion, f64)| criterion.weight * met - criterion.weight.min(0.0);
    let most: f64 = criteria.iter().map(|criterion| criterion.weight.abs()).sum();
    if most > 0.0 { criteria.iter().zip(met).map(earned).sum::<f64>() / most } else { 0.0 }
}

fn objection<'a>(
    spec: &SimulatedSpec,
    request: &Request,
    criterion: &Criterion,
    mut others: impl Iterator<Item = &'a Criterion>,
    random: &mut Random,
) -> Option<&'static str> {
    let task = &request.episode.task;
    let about = subject(criterion, task);
    match Needs::of(task).weights[about] {
        _ if others.any(|other| subject(other, task) == about) => Some("Another criterion covers it."),
        _ if about == SHOWY => (random.random::<f64>() >= spec.bias).then_some("It asks for style without grounds."),
        0 => Some("It doesn't matter to this task."),
        weight => ((weight < 0) != (criterion.weight < 0.0)).then_some("It has the wrong sign."),
    }
}
