//! Rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;
use tch::{Device, Kind, Tensor};

use crate::torch::kernels::Kernels;

#[derive(Clone)]
pub struct Rope {
    theta: f64,
    scaling: Scaling,
}

#[derive(Clone, Copy)]
enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, original: f64, low: f64, high: f64 },
    Yarn { factor: f64, original: f64, fast: f64, slow: f64, amplitude: f64 },
}

impl Rope {
    pub fn parse(config: &Json) -> Result<Self> {
        let table =
            if config["rope_scaling"].is_object() { &config["rope_scaling"] } else { &config["rope_parameters"] };
        let optional = |key: &str| table[key].as_f64().or(config[key].as_f64());
        let number = |key: &str| optional(key).with_context(|| format!("config.json: the rope scaling needs `{key}`"));
        let original = || number("original_max_position_embeddings").or(number("max_position_embeddings"));
        ensure!(
            optional("partial_rotary_factor").is_none_or(|share| share == 1.0),
            "partial rotation is not supported"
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
                amplitude: optional("attention_factor").unwrap_or(1.0 + 0.1 * number("factor")?.max(1.0).ln()),
            },
            _ => bail!("the rope scaling {table} is not supported"),
        };
        Ok(Self { theta: optional("rope_theta").unwrap_or(10_000.0), scaling })
    }

    /// YaRN is often switched on without raising `max_position_embeddings`.
    pub fn stretched_context(&self) -> usize {
        match self.scaling {
            Scaling::Yarn { factor, original, .. } => (factor * original) as usize,
            _ => 0,
        }
    }

    /// In single precision, as models are trained: rounding here is multiplied by the position.
    pub fn frequencies(&self, head_dim: i64) -> Tensor {
        let pairs = Tensor::arange(head_dim / 2, (Kind::Float, Device::Cpu));
        let plain = Tensor::pow_scalar(self.theta, &(&pairs * 2.0 / head_dim as f64)).reciprocal();
        // Fast rotations are kept and slow ones stretched, with a ramp between.
        let blend = |factor: f64, kept: Tensor| (&plain / factor).lerp_tensor(&plain, &kept.clamp(0.0, 1.0));
        match self.scaling {
            Scaling::None => plain,
            Scaling::Linear { factor } => plain / factor,
            Scaling::Llama3 { factor, original, low, high } => {
                blend(factor, (&plain * (original / TAU) - low) / (high - low))
            }
            Scaling::Yarn { factor, original, fast, slow, .. } => {
                let pair_with =
                    |turns: f64| head_dim as f64 * (original / (turns * TAU)).ln() / (2.0 * self.theta.ln());
                let (first, last) =
                    (pair_with(fast).floor().max(0.0), pair_with(slow).ceil().min(head_dim as f64 - 1.0));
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
        let amplitude = if let Scaling::Yarn { amplitude, .. } = self.scaling { amplitude } else { 1.0 };
        let angles = positions.view([-1, 1, 1]) * frequencies;
        let (cos, sin) = ((angles.cos() * amplitude).to_kind(kind), (angles.sin() * amplitude).to_kind(kind));
        Rotation { cos: Tensor::cat(&[&cos, &cos], -1), signed_sin: Tensor::cat(&[-&sin, sin], -1), kernels }
    }
}

/// The rotation of each token in a batch.
pub struct Rotation {
    cos: Tensor,
    signed_sin: Tensor,
    kernels: &'static dyn Kernels,
}

impl Rotation {
    /// `heads` is `[tokens, heads, head_dim]`.
    pub fn apply(&self, heads: &Tensor) -> Tensor {
        self.kernels.rope(heads, &self.cos, &self.signed_sin)
    }

    /// `[tokens, head_dim, head_dim]`: multiplying a token's heads by its matrix rotates them.
    pub fn matrices(&self) -> Tensor {
        let (tokens, _, head_dim) = self.cos.size3().expect("has three dimensions");
        self.apply(&Tensor::eye(head_dim, (self.cos.kind(), self.cos.device())).repeat([tokens, 1, 1]))
    }

    /// The transpose, which takes a gradient back through `apply`.
    pub fn backward(&self, heads: &Tensor) -> Tensor {
        self.kernels.rope(heads, &self.cos, &-&self.signed_sin)
    }
}
