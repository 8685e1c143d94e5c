//! Rotary position embeddings (RoPE), whole or partial, with linear, Llama 3, YaRN and LongRoPE scaling.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value as Json;
use tch::{Device, Kind, Tensor};

use crate::torch::kernels::Kernels;

#[derive(Clone, PartialEq)]
pub struct Rope {
    theta: f64,
    head_dim: i64,
    /// How much of a head is rotated, from its start.
    rotary_dim: i64,
    /// Multiplies what is rotated.
    amplitude: f64,
    scaling: Scaling,
}

#[derive(Clone, PartialEq)]
enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, original: f64, low: f64, high: f64 },
    Yarn { factor: f64, original: f64, fast: f64, slow: f64 },
    Long { short_factors: Vec<f32>, original: f64 },
}

impl Rope {
    /// `table` has the settings, but for those that are at the top of `config`.
    pub fn parse(config: &Json, table: &Json, head_dim: i64) -> Result<Self> {
        let optional = |key: &str| table[key].as_f64().or(config[key].as_f64());
        let number = |key: &str| optional(key).with_context(|| format!("config.json: the rope scaling needs `{key}`"));
        let original = || number("original_max_position_embeddings").or(number("max_position_embeddings"));
        let rotary_dim = (head_dim as f64 * optional("partial_rotary_factor").unwrap_or(1.0)) as i64;
        ensure!(
            (2..=head_dim).contains(&rotary_dim) && rotary_dim % 2 == 0,
            "config.json: RoPE can't rotate {rotary_dim} of a head's {head_dim} dimensions"
        );
        let scaling = match table["rope_type"].as_str().or(table["type"].as_str()).unwrap_or("default") {
            // Dynamic scaling starts only past the context length, which is never exceeded here.
            "default" | "dynamic" => Scaling::None,
            "linear" => Scaling::Linear { factor: number("factor")? },
            "llama3" => Scaling::Llama3 {
                factor: number("factor")?,
                original: original()?,
                low: number("low_freq_factor")?,
                high: number("high_freq_factor")?,
            },
            "yarn" if table["mscale"].is_null() && table["truncate"] != false => Scaling::Yarn {
                factor: number("factor")?,
                original: original()?,
                fast: optional("beta_fast").unwrap_or(32.0),
                slow: optional("beta_slow").unwrap_or(1.0),
            },
            "longrope" | "su" => {
                let factors = Vec::<f32>::deserialize(&table["short_factor"])
                    .ok()
                    .filter(|all| 2 * all.len() as i64 == rotary_dim);
                let short_factors =
                    factors.context("config.json: longrope needs a `short_factor` for each rotated pair")?;
                Scaling::Long { short_factors, original: original()? }
            }
            _ => bail!("the rope scaling {table} is not supported"),
        };
        let amplitude = match scaling {
            Scaling::Yarn { factor, .. } => optional("attention_factor").unwrap_or(1.0 + 0.1 * factor.max(1.0).ln()),
            Scaling::Long { original, .. } => {
                let factor = optional("factor").unwrap_or(number("max_position_embeddings")? / original);
                optional("attention_factor").unwrap_or((1.0 + factor.max(1.0).ln() / original.ln()).sqrt())
            }
            _ => 1.0,
        };
        Ok(Self { theta: optional("rope_theta").unwrap_or(10_000.0), head_dim, rotary_dim, amplitude, scaling })
    }

    pub fn is_partial(&self) -> bool {
        self.rotary_dim < self.head_dim
    }

    pub fn times(self, factor: f64) -> Self {
        Self { amplitude: self.amplitude * factor, ..self }
    }

    /// The longest sequence, given `max_position_embeddings`.
    pub fn context_length(&self, stated: usize) -> usize {
        match self.scaling {
            // It is often switched on without raising the stated length.
            Scaling::Yarn { factor, original, .. } => stated.max((factor * original) as usize),
            // Past this it changes every position's rotation, so no cached key would hold.
            Scaling::Long { original, .. } => stated.min(original as usize),
            _ => stated,
        }
    }

    /// In single precision, as models are trained: rounding here is multiplied by the position.
    pub fn frequencies(&self) -> Tensor {
        let rotary_dim = self.rotary_dim;
        let pairs = Tensor::arange(rotary_dim / 2, (Kind::Float, Device::Cpu));
        let plain = Tensor::pow_scalar(self.theta, &(&pairs * 2.0 / rotary_dim as f64)).reciprocal();
        // Fast rotations are kept and slow ones stretched, with a ramp between.
        let blend = |factor: f64, kept: Tensor| (&plain / factor).lerp_tensor(&plain, &kept.clamp(0.0, 1.0));
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Long { ref short_factors, .. } => plain / Tensor::from_slice(short_factors),
            Scaling::Llama3 { factor, original, low, high } => {
                blend(factor, (&plain * (original / TAU) - low) / (high - low))
            }
            Scaling::Yarn { factor, original, fast, slow } => {
                let pair_with =
                    |turns: f64| rotary_dim as f64 * (original / (turns * TAU)).ln() / (2.0 * self.theta.ln());
                let (first, last) =
                    (pair_with(fast).floor().max(0.0), pair_with(slow).ceil().min(rotary_dim as f64 - 1.0));
                blend(factor, 1.0 - (pairs - first) / (last - first).max(0.001))
            }
        }
    }

    pub fn rotation(
        &self,
        frequencies: &Tensor,
        positions: &Tensor,
        kind: Kind,
        kernels: &'static dyn Kernels,
    ) -> Rotation {
        let Self { head_dim, amplitude, .. } = *self;
        let angles = positions.view([-1, 1, 1]) * frequencies;
        let (cos, sin) = ((angles.cos() * amplitude).to_kind(kind), (angles.sin() * amplitude).to_kind(kind));
        Rotation { cos: Tensor::cat(&[&cos, &cos], -1), signed_sin: Tensor::cat(&[-&sin, sin], -1), head_dim, kernels }
    }
}

/// The rotation of each token in a batch.
pub struct Rotation {
    cos: Tensor,
    signed_sin: Tensor,
    head_dim: i64,
    kernels: &'static dyn Kernels,
}

impl Rotation {
    /// `heads` is `[tokens, heads, head_dim]`.
    pub fn apply(&self, heads: &Tensor) -> Tensor {
        self.rotate(heads, &self.signed_sin)
    }

    /// `[tokens, head_dim, head_dim]`: multiplying a token's heads by its matrix rotates them.
    pub fn matrices(&self) -> Tensor {
        let tokens = self.cos.size()[0];
        self.apply(&Tensor::eye(self.head_dim, (self.cos.kind(), self.cos.device())).repeat([tokens, 1, 1]))
    }

    /// The transpose, which takes a gradient back through `apply`.
    pub fn backward(&self, heads: &Tensor) -> Tensor {
        self.rotate(heads, &-&self.signed_sin)
    }

    fn rotate(&self, heads: &Tensor, signed_sin: &Tensor) -> Tensor {
        let rotary_dim = signed_sin.size()[2];
        if rotary_dim == self.head_dim {
            return self.kernels.rope(heads, &self.cos, signed_sin);
        }
        let rotated = self.kernels.rope(&heads.narrow(2, 0, rotary_dim).contiguous(), &self.cos, signed_sin);
        Tensor::cat(&[rotated, heads.slice(2, rotary_dim, None, 1)], 2)
    }
}
