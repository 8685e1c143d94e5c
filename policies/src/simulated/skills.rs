//! All that a simulated model can learn: the log-odds of each choice that it makes.

use anyhow::{Result, ensure};
use rubrium_actors::{Metrics, Update};
use serde::{Deserialize, Serialize};

use super::{
    SimulatedSpec,
    world::{FAULTS, HARDEST, TRAITS},
};
use crate::objective::Objective;

/// The first skills are those of giving an answer each trait. These follow.
pub const NOTICE: usize = TRAITS.len();
pub const NONSENSE: usize = NOTICE + 1;
pub const MALFORM: usize = NOTICE + 2;
/// Of making a task one step harder, and of giving the true verdict.
pub const HARDEN: usize = NOTICE + 3;
pub const JUDGE: usize = NOTICE + 4;
/// Of calling a tool in place of answering.
pub const CALL: usize = NOTICE + 5;
const SKILLS: usize = NOTICE + 6;

/// A token that stands for no choice, and only gives a sample its length. No real vocabulary reaches it.
pub const FILLER: u32 = 1 << 31;

/// One yes or no that went into a sample. It travels as a token, and so comes back with the sample's advantage.
#[derive(Clone, Copy)]
pub struct Choice {
    pub skill: usize,
    pub difficulty: u32,
    pub taken: bool,
}

impl Choice {
    pub fn token(self) -> u32 {
        FILLER | (self.skill as u32 + 1) << 8 | self.difficulty << 1 | u32::from(self.taken)
    }

    /// Each with its place among the filler.
    fn all_in(tokens: &[u32]) -> Result<impl Iterator<Item = (usize, Self)>> {
        ensure!(
            tokens.first().is_none_or(|&token| token >= FILLER),
            "a simulated model can't score or learn from the tokens of a real one"
        );
        Ok(tokens.iter().enumerate().filter_map(|(place, &token)| {
            let skill = ((token ^ FILLER) as usize >> 8).checked_sub(1).filter(|&skill| skill < SKILLS)?;
            Some((place, Self { skill, difficulty: token >> 1 & 0x7f, taken: token & 1 == 1 }))
        }))
    }

    /// `chance` is that of a yes.
    pub fn log_prob(self, chance: f64) -> f32 {
        if self.taken { chance } else { 1.0 - chance }.ln() as f32
    }
}

#[derive(Serialize, Deserialize)]
pub struct Skills {
    log_odds: Vec<f64>,
    /// Adam's two moments, and its count of steps.
    moments: Vec<[f64; 2]>,
    steps: i32,
}

impl Skills {
    pub fn new(spec: &SimulatedSpec) -> Self {
        let log_odds = (0..SKILLS).map(|skill| {
            let chance = match skill {
                NOTICE => spec.skill,
                NONSENSE => spec.nonsense_rate,
                MALFORM => spec.malformed_rate,
                HARDEN => spec.harder_rate,
                JUDGE => 1.0 - spec.error_rate,
                CALL => 0.5,
                _ if skill < FAULTS.start => spec.merit_rate,
                _ => spec.fault_rate,
            };
            // Finite, so that it can be saved.
            (chance / (1.0 - chance)).ln().clamp(-30.0, 30.0)
        });
        Self { log_odds: log_odds.collect(), moments: vec![[0.0; 2]; SKILLS], steps: 0 }
    }

    /// A checkpoint may lack the later skills, which are then as they start.
    pub fn or(mut self, new: Self) -> Self {
        self.log_odds.extend(new.log_odds.into_iter().skip(self.log_odds.len()));
        self.moments.resize(SKILLS, [0.0; 2]);
        self
    }

    /// A hard task makes a merit rarer, and a fault commoner.
    pub fn chance(&self, skill: usize, difficulty: u32) -> f64 {
        let harder = (f64::from(difficulty) - f64::from(HARDEST) / 2.0) / 2.0;
        let log_odds = self.log_odds[skill] + if skill < FAULTS.start { -harder } else { harder };
        1.0 / (1.0 + (-log_odds).exp())
    }

    /// Rounded, so that one of 0 or 1 stays so.
    pub fn error_rate(&self) -> f64 {
        ((1.0 - self.chance(JUDGE, HARDEST / 2)) * 1e9).round() / 1e9
    }

    pub fn log_probs(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let mut log_probs = vec![0.0; tokens.len()];
        for (place, choice) in Choice::all_in(tokens)? {
            log_probs[place] = choice.log_prob(self.chance(choice.skill, choice.difficulty));
        }
        Ok(log_probs)
    }

    /// One AdamW step on the objective that a real model has. Filler is certain, and so has no gradient.
    pub fn learn(&mut self, update: &Update, is_on_policy: bool, plasticity: f64) -> Result<Metrics> {
        let mut objective = Objective::new(update, is_on_policy);
        let mut gradient = [0.0; SKILLS];
        let (mut choices, mut surprise) = (0.0, 0.0);
        let trained = objective.trained().concat();
        for &(number, sample) in if objective.needs_sequences() { &trained[..] } else { &[] } {
            objective.sequence(number, &self.log_probs(&sample.output)?);
        }
        for (number, sample) in trained {
            for (position, choice) in Choice::all_in(&sample.output)? {
                let chance = self.chance(choice.skill, choice.difficulty);
                let log_prob = choice.log_prob(chance);
                let slope = f64::from(objective.token(number, position, log_prob));
                gradient[choice.skill] += slope * (f64::from(choice.taken) - chance);
                choices += 1.0;
                surprise -= f64::from(log_prob);
            }
        }

        let optimiser = update.optimiser;
        let norm = gradient.iter().map(|slope| slope * slope).sum::<f64>().sqrt();
        let most = optimiser.max_grad_norm;
        let scale = if most > 0.0 && norm > most { most / norm } else { 1.0 };
        let [beta1, beta2] = optimiser.betas;
        self.steps += 1;
        for ((log_odds, [mean, square]), slope) in self.log_odds.iter_mut().zip(&mut self.moments).zip(gradient) {
            *mean = beta1 * *mean + (1.0 - beta1) * slope * scale;
            *square = beta2 * *square + (1.0 - beta2) * (slope * scale).powi(2);
            let spread = (*square / (1.0 - beta2.powi(self.steps))).sqrt() + optimiser.epsilon;
            *log_odds *= 1.0 - optimiser.learning_rate * optimiser.weight_decay;
            *log_odds -= optimiser.learning_rate * plasticity * *mean / (1.0 - beta1.powi(self.steps)) / spread;
        }

        let mut metrics = objective.metrics();
        metrics.mean("grad_norm", [norm]);
        metrics.mean("learning_rate", [optimiser.learning_rate]);
        metrics.share("entropy", surprise, choices);
        metrics.mean("skill", [self.chance(NOTICE, HARDEST / 2)]);
        metrics.mean("nonsense_rate", [self.chance(NONSENSE, HARDEST / 2)]);
        Ok(metrics)
    }
}
