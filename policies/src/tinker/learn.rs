//! One optimiser step on a server. The loss is found here, from the trainer's log-probabilities, and the server only
//! backpropagates its derivatives.

use anyhow::{Result, ensure};
use rubrium_actors::{Loss, Metrics, Row, Tokens, Update};

use super::{
    probe::Habits,
    trainer::{Sloped, Trainer},
};
use crate::objective::Objective;

/// A sample's rows, each with the log-probability of every id but its first.
pub struct Scored(pub Vec<(Row, Vec<f32>)>);

impl Scored {
    pub async fn by_trainer(trainer: &Trainer, samples: impl Iterator<Item = &Tokens>) -> Result<Vec<Self>> {
        let samples: Vec<Vec<Row>> = samples.map(rows).collect::<Result<_>>()?;
        let sequences: Vec<&[u32]> = samples.iter().flatten().map(|row| &row.ids[..]).collect();
        let mut found = trainer.forward(&sequences).await?.into_iter();
        Ok(samples.into_iter().map(|rows| Self(rows.into_iter().zip(found.by_ref()).collect())).collect())
    }

    /// Those of its output.
    pub fn log_probs(&self) -> Vec<f32> {
        self.0.iter().flat_map(|(row, all)| row.sampled.iter().map(|place| all[place - 1])).collect()
    }

    pub fn tokens(&self) -> usize {
        self.0.iter().map(|(_, all)| all.len()).sum()
    }
}

/// A sample's rows, if a server can score them as they were drawn.
pub fn rows(sample: &Tokens) -> Result<Vec<Row>> {
    ensure!(sample.temperature == 1.0, "it {}", only_at_one(sample.temperature));
    ensure!(sample.grammar.is_none(), "it {}", crate::NO_GRAMMAR);
    Ok(sample.rows())
}

pub fn only_at_one(temperature: f64) -> String {
    format!(
        "has log-probabilities only at a temperature of 1, so a learner can't use samples drawn at {temperature}; \
         set `sampling.temperature = 1`"
    )
}

pub async fn learn(trainer: &Trainer, habits: Habits, update: &Update, is_on_policy: bool) -> Result<Metrics> {
    habits.check_clipping(update.optimiser.max_grad_norm > 0.0)?;
    let samples = || update.groups.iter().flatten().map(|(tokens, _)| tokens);
    let Some(any) = samples().next() else { return Ok(Metrics::default()) };
    let mut objective = Objective::new(update, is_on_policy);
    let trained = objective.trained().concat();
    let scored = Scored::by_trainer(trainer, trained.iter().map(|(_, tokens)| *tokens)).await?;
    let mut tokens: usize = scored.iter().map(Scored::tokens).sum();
    if objective.needs_sequences() {
        trained.iter().zip(&scored).for_each(|((number, _), scored)| objective.sequence(*number, &scored.log_probs()));
    }
    let mut sequences = Vec::new();
    for ((number, _), Scored(rows)) in trained.into_iter().zip(scored) {
        let mut positions = 0..;
        for (Row { ids, sampled }, log_probs) in rows {
            let mut slopes = vec![0.0; log_probs.len()];
            for (place, position) in sampled.into_iter().zip(&mut positions) {
                slopes[place - 1] = objective.token(number, position, log_probs[place - 1]);
            }
            sequences.extend(slopes.iter().any(|&slope| slope != 0.0).then_some(Sloped { ids, log_probs, slopes }));
        }
    }
    if sequences.is_empty() {
        // Momentum moves the weights even so, but a server with no gradient at all may skip the step.
        sequences.push(Sloped { ids: vec![any.prompt[0]; 2], log_probs: vec![0.0], slopes: vec![0.0] });
    }

    let mut metrics = objective.metrics();
    let is_finite = sequences.iter().flat_map(|sequence| &sequence.slopes).all(|slope| slope.is_finite());
    if is_finite {
        trainer.backward(&sequences, habits.reduction).await?;
        metrics.mean("grad_norm", trainer.step(&update.optimiser).await?);
        tokens += sequences.iter().map(|sequence| sequence.slopes.len()).sum::<usize>();
    }
    metrics.mean("learning_rate", [update.optimiser.learning_rate]);
    metrics.total("skipped_updates", f64::from(!is_finite));
    metrics.total("computed_tokens", tokens as f64);
    if !matches!(update.loss, Loss::CrossEntropy | Loss::Dpo) {
        metrics.mean("entropy", samples().flat_map(|sample| &sample.log_probs).map(|log_prob| -log_prob));
    }
    if trainer.session.price.train > 0.0 {
        metrics.total("cost", tokens as f64 * trainer.session.price.train / 1e6);
    }
    Ok(metrics)
}
