//! The smallest model that can be sampled and trained: one logit for each byte, whatever came before.

use rand::RngExt;
use serde_json::Value as Json;

pub const END: u32 = 256;
const SIZE: usize = 257;

/// The id of a printable ASCII character or a space, in a byte-level tokenizer with no merges.
pub fn id(character: char) -> u32 {
    if character == ' ' { 220 } else { character as u32 - '!' as u32 }
}

#[derive(Clone)]
pub struct Unigram {
    /// What training has added to each logit.
    pub adapter: Vec<f64>,
    pub moments: Vec<[f64; 2]>,
    pub steps: i32,
}

impl Default for Unigram {
    fn default() -> Self {
        Self { adapter: vec![0.0; SIZE], moments: vec![[0.0; 2]; SIZE], steps: 0 }
    }
}

impl Unigram {
    /// At first it writes a few short words of letters and digits.
    pub fn log_probs(&self, temperature: f64) -> Vec<f64> {
        let mut logits = vec![-9.0; SIZE];
        for (n, character) in ('a'..='z').chain('0'..='9').enumerate() {
            logits[id(character) as usize] = -(n as f64) / 12.0;
        }
        (logits[id(' ') as usize], logits[END as usize]) = (1.0, 0.0);
        normalised(logits.iter().zip(&self.adapter).map(|(logit, added)| (logit + added) / temperature).collect())
    }

    /// What a sampler draws from.
    pub fn narrowed(&self, params: &Json) -> Vec<f64> {
        let temperature = params["temperature"].as_f64().unwrap_or(1.0);
        let all = self.log_probs(if temperature > 0.0 { temperature } else { 1.0 });
        let kept = if temperature > 0.0 { params["top_k"].as_u64().map_or(SIZE, |k| k as usize) } else { 1 };
        let is_kept = |own: f64| all.iter().filter(|&&other| other > own).count() < kept;
        normalised(all.iter().map(|&own| if is_kept(own) { own } else { f64::NEG_INFINITY }).collect())
    }

    /// AdamW. Returns the gradient's norm.
    pub fn step(&mut self, gradient: &[f64], setting: impl Fn(&str) -> f64) -> f64 {
        let [rate, beta1, beta2, epsilon, decay, most] =
            ["learning_rate", "beta1", "beta2", "eps", "weight_decay", "grad_clip_norm"].map(setting);
        let norm = gradient.iter().map(|slope| slope * slope).sum::<f64>().sqrt();
        let scale = if most > 0.0 && norm > most { most / norm } else { 1.0 };
        self.steps += 1;
        for ((weight, [mean, square]), slope) in self.adapter.iter_mut().zip(&mut self.moments).zip(gradient) {
            *mean = beta1 * *mean + (1.0 - beta1) * slope * scale;
            *square = beta2 * *square + (1.0 - beta2) * (slope * scale).powi(2);
            let size = (*square / (1.0 - beta2.powi(self.steps))).sqrt() + epsilon;
            *weight -= rate * (*mean / (1.0 - beta1.powi(self.steps)) / size + decay * *weight);
        }
        norm
    }
}

fn normalised(logits: Vec<f64>) -> Vec<f64> {
    let total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
    logits.into_iter().map(|logit| logit - total).collect()
}

/// Draws from running totals of probabilities.
pub fn draw(cumulative: &[f64], random: &mut impl RngExt) -> u32 {
    let chosen = random.random_range(0.0..cumulative[SIZE - 1]);
    cumulative.partition_point(|&total| total <= chosen) as u32
}
