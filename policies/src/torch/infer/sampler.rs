//! Samples tokens by temperature, top-k and top-p.

use rubrium_actors::Sampling;
use tch::{Kind, Tensor};

const NEARLY_ALL: f64 = 1.0 - 2.0 * f32::EPSILON as f64;

#[derive(Clone, Copy, PartialEq)]
pub struct SamplingParams {
    temperature: f64,
    top_k: Option<i64>,
    top_p: f64,
}

impl From<Sampling> for SamplingParams {
    fn from(sampling: Sampling) -> Self {
        Self {
            temperature: sampling.temperature.unwrap_or(1.0),
            top_k: sampling.top_k.filter(|&k| k > 0).map(|k| k as i64),
            top_p: sampling.top_p.unwrap_or(1.0),
        }
    }
}

impl SamplingParams {
    pub fn scale(&self) -> f64 {
        crate::text::scoring_temperature(Some(self.temperature))
    }

    /// A column of tokens. Each row's number from `uniform`, in [0, 1), picks from its cumulative distribution.
    pub fn sample_tokens(&self, probabilities: &Tensor, uniform: &Tensor) -> Tensor {
        if self.temperature == 0.0 {
            return probabilities.argmax(1, true);
        }
        // Kept clear of 1, where rounding could step past the last token that has any probability.
        let uniform = uniform.view([-1, 1]).clamp_max(NEARLY_ALL);
        let Some((cumulative, tokens)) = self.likeliest(probabilities) else {
            return pick_by_blocks(probabilities, &uniform);
        };
        let mut mass = total(&cumulative);
        if self.top_p < 1.0 {
            // Top-p is a share of what top-k leaves. It keeps the token that crosses that share.
            let share = if self.top_k.is_some() { &mass * self.top_p } else { mass.clamp_max(self.top_p) };
            mass = cumulative.gather(1, &search(&cumulative, &share, false), false);
        }
        tokens.gather(1, &search(&cumulative, &(uniform * mass), true), false)
    }

    /// Cumulative probabilities from the likeliest token down, and those tokens, unless any token may be chosen.
    fn likeliest(&self, probabilities: &Tensor) -> Option<(Tensor, Tensor)> {
        let top = |count: i64| {
            let (probabilities, tokens) = probabilities.topk(count.min(probabilities.size()[1]), 1, true, true);
            (probabilities.cumsum(1, Kind::Float), tokens)
        };
        match self.top_k {
            Some(k) => Some(top(k)),
            None if self.top_p >= 1.0 => None,
            // Sorting the whole vocabulary is slow, and a few hundred tokens nearly always hold top-p.
            None => Some(top(512))
                .filter(|(cumulative, _)| total(cumulative).min().double_value(&[]) >= self.top_p)
                .or_else(|| Some(top(i64::MAX))),
        }
    }
}

/// Picks a block of the vocabulary and then a token in it, since a running sum over all of it is slow.
fn pick_by_blocks(probabilities: &Tensor, uniform: &Tensor) -> Tensor {
    let size = 1 << probabilities.size()[1].trailing_zeros().min(8);
    let blocks = probabilities.unflatten(1, [-1, size]);
    let ends = blocks.sum_dim_intlist(2, false, None).cumsum(1, Kind::Float);
    let wanted = uniform * total(&ends);
    let block = search(&ends, &wanted, true);
    let within = blocks.gather(1, &block.unsqueeze(2).expand([-1, 1, size], false), false).squeeze_dim(1);
    let cumulative = within.cumsum(1, Kind::Float);
    let rest = wanted - ends.constant_pad_nd([1, 0]).gather(1, &block, false);
    block * size + search(&cumulative, &rest.minimum(&(total(&cumulative) * NEARLY_ALL)), true)
}

fn total(cumulative: &Tensor) -> Tensor {
    cumulative.slice(1, -1, None, 1)
}

/// The first place in each row that reaches its value or, with `beyond`, passes it.
fn search(cumulative: &Tensor, values: &Tensor, beyond: bool) -> Tensor {
    let side = if beyond { "right" } else { "left" };
    values
        .contiguous()
        .searchsorted(cumulative, false, beyond, side, None::<Tensor>)
        .clamp_max(cumulative.size()[1] - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of evenly spread uniform numbers that picks each token.
    fn shares(probabilities: &[f32], top_k: Option<i64>, top_p: f64) -> Vec<f64> {
        let draws = 1000;
        let uniform: Vec<f32> = (0..draws).map(|n| (n as f32 + 0.5) / draws as f32).collect();
        let rows = Tensor::from_slice(probabilities).repeat([draws, 1]);
        let tokens = SamplingParams { temperature: 1.0, top_k, top_p }
            .sample_tokens(&rows, &Tensor::from_slice(&uniform))
            .view(-1);
        let counts = Vec::<i64>::try_from(tokens.bincount(None::<Tensor>, probabilities.len() as i64)).unwrap();
        counts.into_iter().map(|count| count as f64 / draws as f64).collect()
    }

    #[test]
    fn top_k_and_top_p_renormalise_what_they_keep() {
        let probabilities = [0.2, 0.0, 0.5, 0.3, 0.0];
        assert_eq!(shares(&probabilities, None, 1.0), [0.2, 0.0, 0.5, 0.3, 0.0]);
        assert_eq!(shares(&probabilities, Some(2), 1.0), [0.0, 0.0, 0.625, 0.375, 0.0]);
        assert_eq!(shares(&probabilities, None, 0.6), [0.0, 0.0, 0.625, 0.375, 0.0]);
        assert_eq!(shares(&probabilities, Some(2), 0.6), [0.0, 0.0, 1.0, 0.0, 0.0]);
        assert_eq!(shares(&probabilities, Some(9), 1.0), [0.2, 0.0, 0.5, 0.3, 0.0]);
    }

    #[test]
    fn blocks_of_the_vocabulary_give_each_token_its_share() {
        for size in [1024, 1000, 999] {
            let thousandths = |token: usize| if token < 600 && token % 3 == 1 { [1, 9][token % 2] } else { 0 };
            let expected: Vec<f64> = (0..size).map(|token| f64::from(thousandths(token)) / 1000.0).collect();
            assert_eq!(shares(&expected.iter().map(|&share| share as f32).collect::<Vec<_>>(), None, 1.0), expected);
        }
    }

    #[test]
    fn top_p_reaches_past_the_likeliest_few_hundred() {
        let picked = shares(&[0.001; 1000], None, 0.7995).into_iter().filter(|&share| share > 0.0).count();
        assert_eq!(picked, 800);
    }

    #[test]
    fn the_extreme_uniform_numbers_never_pick_a_masked_token() {
        let rows = Tensor::from_slice(&[0.0_f32, 0.3, 0.7, 0.0]).repeat([2, 1]);
        let tokens = SamplingParams::from(Sampling::default())
            .sample_tokens(&rows, &Tensor::from_slice(&[0.0, 1.0_f32.next_down()]));
        assert_eq!(Vec::<i64>::try_from(tokens.view(-1)).unwrap(), [1, 2]);
    }
}
