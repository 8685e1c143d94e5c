//! Chooses tokens by temperature, top-k and top-p.

use rubrium_actors::Sampling;
use tch::{Kind, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub struct Choice {
    temperature: f64,
    top_k: Option<i64>,
    top_p: f64,
}

impl From<Sampling> for Choice {
    fn from(sampling: Sampling) -> Self {
        Self {
            temperature: sampling.temperature.unwrap_or(1.0),
            top_k: sampling.top_k.filter(|&k| k > 0).map(|k| k as i64),
            top_p: sampling.top_p.unwrap_or(1.0),
        }
    }
}

impl Choice {
    /// The temperature that log-probabilities are taken at. A greedy choice has none, so it takes the model's own.
    pub fn scale(&self) -> f64 {
        if self.temperature > 0.0 { self.temperature } else { 1.0 }
    }

    /// A column of tokens. Each row's number from `uniform`, in [0, 1), picks from its cumulative distribution.
    pub fn choose(&self, probabilities: &Tensor, uniform: &Tensor) -> Tensor {
        if self.temperature == 0.0 {
            return probabilities.argmax(1, true);
        }
        let (cumulative, tokens) = self.candidates(probabilities);
        let mut mass = cumulative.slice(1, -1, None, 1);
        if self.top_p < 1.0 {
            // Top-p is a share of what top-k leaves. It keeps the token that crosses that share.
            let share = if self.top_k.is_some() { &mass * self.top_p } else { mass.clamp_max(self.top_p) };
            mass = cumulative.gather(1, &search(&cumulative, &share, false), false);
        }
        // Kept clear of 1, where rounding could step past the last token that has any probability.
        let uniform = uniform.view([-1, 1]).clamp_max(1.0 - 2.0 * f64::from(f32::EPSILON));
        let picked = search(&cumulative, &(uniform * mass), true);
        tokens.map_or(picked.shallow_clone(), |tokens| tokens.gather(1, &picked, false))
    }

    /// Cumulative probabilities, and their tokens unless those are the whole vocabulary in its own order.
    fn candidates(&self, probabilities: &Tensor) -> (Tensor, Option<Tensor>) {
        let likeliest = |count: i64| {
            let (probabilities, tokens) = probabilities.topk(count.min(probabilities.size()[1]), 1, true, true);
            (probabilities.cumsum(1, Kind::Float), Some(tokens))
        };
        match self.top_k {
            Some(k) => likeliest(k),
            None if self.top_p >= 1.0 => (probabilities.cumsum(1, Kind::Float), None),
            // Sorting the whole vocabulary is slow, and a few hundred tokens nearly always hold top-p.
            None => Some(likeliest(512))
                .filter(|(cumulative, _)| cumulative.select(1, -1).min().double_value(&[]) >= self.top_p)
                .unwrap_or_else(|| likeliest(i64::MAX)),
        }
    }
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
        let tokens = Choice { temperature: 1.0, top_k, top_p }.choose(&rows, &Tensor::from_slice(&uniform)).view(-1);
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
    fn top_p_reaches_past_the_likeliest_few_hundred() {
        let picked = shares(&[0.001; 1000], None, 0.7995).into_iter().filter(|&share| share > 0.0).count();
        assert_eq!(picked, 800);
    }

    #[test]
    fn the_extreme_uniform_numbers_never_pick_a_masked_token() {
        let rows = Tensor::from_slice(&[0.0_f32, 0.3, 0.7, 0.0]).repeat([2, 1]);
        let tokens = Choice::from(Sampling::default()).choose(&rows, &Tensor::from_slice(&[0.0, 1.0_f32.next_down()]));
        assert_eq!(Vec::<i64>::try_from(tokens.view(-1)).unwrap(), [1, 2]);
    }
}
