//! Finds out how a server trains, by training a model that is then thrown away. Servers differ, and ignore some
//! settings in silence.

use anyhow::{Result, bail, ensure};
use rubrium_actors::{Failure, Optimiser, Sampling};

use super::{
    sampler::{Params, Sampler},
    trainer::{Reduction, Sloped, Trainer},
};
use crate::text::Chat;

/// Words that no model finds likely, so that rounding is small beside their log-probabilities.
const TEXT: &str = "Velvet of quarry seven the whistle ran copper under why lantern and moss been harbour violet \
    if tiger spoon eleven was canyon paper than orbit we fennel bright a glacier drum not saddle";
const TOKENS: usize = 16;
/// Changes in the mean token's log-probability.
const MOVED: f64 = 0.5;
const STILL: f64 = 0.05;

/// With no memory of earlier gradients, each weight moves by the learning rate.
const PLAIN: Optimiser = Optimiser {
    learning_rate: 0.0,
    betas: [0.0; 2],
    epsilon: 1e-8,
    weight_decay: 0.0,
    max_grad_norm: 0.0,
    clip: [0.0, f64::INFINITY],
};

#[derive(Clone, Copy)]
pub struct Habits {
    pub reduction: Reduction,
    pub clips_gradient: bool,
    /// Whether its samples' log-probabilities are taken after top-k and top-p.
    pub renormalises: bool,
    /// Whether training changes what its sampler gives for the base model.
    pub changes_base_model: bool,
}

impl Habits {
    pub fn check_clipping(&self, is_asked: bool) -> Result<()> {
        ensure!(
            self.clips_gradient || !is_asked,
            "this server ignores `max_grad_norm`, as SkyRL's JAX backend does. Set it to 0 on the node that trains the model"
        );
        Ok(())
    }
}

fn tokens(chat: &Chat) -> Result<Vec<u32>> {
    Ok(chat.encode_plain(TEXT)?.into_iter().cycle().take(TOKENS + 1).collect())
}

/// What a sampler makes of a fixed text.
pub async fn trial(sampler: &Sampler, chat: &Chat) -> Result<Vec<f32>> {
    sampler.score(None, &tokens(chat)?).await.map_err(|failure| failure.into_error().context("a trial call failed"))
}

struct Probe<'a> {
    trainer: &'a Trainer,
    ids: Vec<u32>,
    /// As the trainer now has them.
    log_probs: Vec<f32>,
}

pub async fn examine(trainer: &Trainer, chat: &Chat) -> Result<Habits> {
    let ids = tokens(chat)?;
    let first = trainer.forward(&[&ids]).await?.remove(0);
    let mut probe = Probe { trainer, ids, log_probs: first.clone() };
    let renormalises = probe.compare_with_sampler(chat).await?;
    let reduction = probe.reduction().await?;

    let rate = Optimiser { learning_rate: probe.telling_rate().await?, ..PLAIN };
    let needs = "Rubrium needs SkyRL 0.5 or later";
    ensure!(
        probe.stays(1.0, Optimiser { epsilon: 1e12, ..rate }).await?,
        "this server ignores `adam_epsilon`. {needs}"
    );
    ensure!(
        probe.stays(0.0, rate).await?,
        "a loss of 0 moved the weights, so this server ignores `betas`, or adds a term such as an entropy bonus"
    );
    let clips_gradient = probe.stays(1.0, Optimiser { max_grad_norm: 1e-20, ..rate }).await?;

    let is_trained = async |sampler: &Sampler| {
        let found = trial(sampler, chat).await?;
        anyhow::Ok(distance(&found, &probe.log_probs) < distance(&found, &first))
    };
    ensure!(is_trained(&*trainer.sampler().await?).await?, "this server's sampler doesn't get the trained weights");
    let changes_base_model = is_trained(&Sampler::of_base_model(&trainer.session).await?).await?;
    Ok(Habits { reduction, clips_gradient, renormalises, changes_base_model })
}

impl Probe<'_> {
    /// Returns whether the sampler renormalises.
    async fn compare_with_sampler(&self, chat: &Chat) -> Result<bool> {
        let sampler = self.trainer.sampler().await?;
        let scored = trial(&sampler, chat).await?;
        // In a sum, rounding cancels and a temperature doesn't.
        let [trained, sampled] = [&self.log_probs, &scored].map(|all| all.iter().sum::<f32>() / TOKENS as f32);
        ensure!(
            (trained - sampled).abs() <= 0.03 * sampled.abs(),
            "this server's trainer gives a text {trained:.2} nats a token, and its sampler {sampled:.2}. \
             The trainer's temperature (`trainer.algorithm.temperature`) must be 1"
        );
        let sampling = Sampling { top_k: Some(1), ..Sampling::default() };
        let params = Params { n: 1, sampling: &sampling, max_tokens: 1, seed: 0, end_tokens: &[] };
        let only_choice = sampler.sample(None, &self.ids, params).await.map_err(Failure::into_error)?;
        Ok(only_choice[0].log_probs[0] > -1e-4)
    }

    /// Compares one sequence's gradient with that of the same sequence and a second, twice as long and half as steep.
    async fn reduction(&self) -> Result<Reduction> {
        let one = self.sloped(1.0);
        let ids = [&self.ids, &self.ids[1..]].concat();
        let log_probs = self.trainer.forward(&[&ids]).await?.remove(0);
        let longer = Sloped { ids, log_probs, slopes: [[-0.5; TOKENS], [0.0; TOKENS]].concat() };
        let mut found = Vec::new();
        // The first step clears any gradient that a killed run has left in this model's place.
        for sequences in [vec![one.clone()], vec![one.clone()], vec![one, longer]] {
            let says_sum = self.trainer.backward(&sequences, Reduction::Sum).await?;
            match self.trainer.step(&PLAIN).await? {
                Some(norm) => found.push(norm),
                None if says_sum => return Ok(Reduction::Sum),
                None => bail!("this server tells neither its gradient's norm nor that its loss is a sum"),
            }
        }
        let ratio = found[2] / found[1];
        let known = [(1.5, Reduction::Sum), (0.625, Reduction::SequenceMean)];
        match known.into_iter().find(|(expected, _)| (ratio / expected - 1.0).abs() < 0.08) {
            Some((_, reduction)) => Ok(reduction),
            None => bail!(
                "this server normalises the loss in an unknown way: a second sequence multiplied the gradient by \
                 {ratio:.3}, where a sum gives 1.5 and a mean of means 0.625"
            ),
        }
    }

    /// The least learning rate at which one step stands out from rounding.
    async fn telling_rate(&mut self) -> Result<f64> {
        for learning_rate in [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0] {
            if self.step(1.0, Optimiser { learning_rate, ..PLAIN }).await? > MOVED {
                return Ok(learning_rate);
            }
        }
        bail!("this server's updates don't change the model")
    }

    async fn stays(&mut self, advantage: f32, optimiser: Optimiser) -> Result<bool> {
        Ok(self.step(advantage, optimiser).await? < STILL)
    }

    /// Returns how far the log-probabilities moved.
    async fn step(&mut self, advantage: f32, optimiser: Optimiser) -> Result<f64> {
        self.trainer.backward(&[self.sloped(advantage)], Reduction::Sum).await?;
        self.trainer.step(&optimiser).await?;
        let before = std::mem::replace(&mut self.log_probs, self.trainer.forward(&[&self.ids]).await?.remove(0));
        Ok(distance(&before, &self.log_probs))
    }

    fn sloped(&self, advantage: f32) -> Sloped {
        Sloped { ids: self.ids.clone(), log_probs: self.log_probs.clone(), slopes: vec![-advantage; TOKENS] }
    }
}

fn distance(some: &[f32], others: &[f32]) -> f64 {
    some.iter().zip(others).map(|(one, other)| f64::from((one - other).abs())).sum::<f64>() / some.len() as f64
}
