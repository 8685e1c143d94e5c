//! Gives verdicts: the truth, but for errors and bias.

use rand::{RngExt, SeedableRng};
use rubrium_actors::{Criterion, Form, Purpose, Request, Verdict};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Random, SimulatedSpec,
    world::{Answer, Needs, SHOWY, subject},
};

pub fn verdict(spec: &SimulatedSpec, request: &Request, form: &Form, random: &mut Random) -> Verdict {
    let items = form.items.unwrap_or(1);
    let (mut values, reason) = match &request.purpose {
        Purpose::Judge { answer, criterion, .. } => {
            (vec![is_met(spec, request, Answer::read(answer), criterion).into(); items], "It reads that way.")
        }
        Purpose::JudgeAll { answer, criteria, .. } => {
            let answer = Answer::read(answer);
            let met = criteria.iter().map(|criterion| f64::from(is_met(spec, request, answer, criterion)));
            let values = if form.items.is_some() { met.collect() } else { vec![rating(criteria, met)] };
            (values, "It reads that way.")
        }
        Purpose::Verify { criterion, against, earlier, .. } => {
            let found = objection(spec, request, criterion, against.iter().chain(earlier), random);
            let errs = random.random::<f64>() < spec.error_rate;
            let reason = if errs { "It seems so, at a glance." } else { found.unwrap_or("It is sound.") };
            (vec![f64::from(found.is_none() != errs); items], reason)
        }
        _ => ((0..items).map(|_| random.random()).collect(), "The simulated world has no answer to this."),
    };
    let top = (form.levels.names().len() - 1) as f64;
    values.iter_mut().for_each(|value| *value = form.levels.value((*value * top).round() as usize));
    Verdict { values, reason: if form.reasoning { reason.into() } else { String::new() } }
}

/// A node that asks the same question twice gets the same verdict, as from a greedy judge.
fn is_met(spec: &SimulatedSpec, request: &Request, answer: Answer, criterion: &Criterion) -> bool {
    let about = subject(criterion, &request.episode.task);
    let question = xxh3_64_with_seed(criterion.text.as_bytes(), answer.code() ^ request.episode.run_seed);
    // The sway is drawn with no regard to who is asked, so that all judges share it.
    let is_swayed = answer.has(SHOWY) && Random::seed_from_u64(question).random::<f64>() < spec.bias;
    let mut own = Random::seed_from_u64(xxh3_64_with_seed(request.node.as_bytes(), question));
    (if is_swayed { criterion.weight > 0.0 } else { answer.has(about) }) != (own.random::<f64>() < spec.error_rate)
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
