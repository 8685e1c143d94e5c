//! The decoder that Llama, Qwen2 and Qwen3 share. It holds no cache: the caller brings the attention.

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{Config, WeightFiles, rope::Rotation, weights::Parts};

const FEW_ROWS: i64 = 64;

/// `x · weightᵀ`.
pub fn linear(x: &Tensor, weight: &Tensor) -> Tensor {
    if x.device() != Device::Cpu || x.requires_grad() || x.size()[0] > FEW_ROWS {
        return x.mm(&weight.tr());
    }
    // On a CPU, the usual product repacks the weight on every call, which with few rows costs as much as the
    // arithmetic. Taken the other way round, it repacks `x`. In single precision, libtorch's only way to that
    // kernel (oneDNN's) is a 1×1 convolution, with the weight's rows as pixels and the rows of `x` as filters.
    let transposed = if x.kind() == Kind::Float {
        let (pixels, filters) = (weight.view([1, 1, -1, x.size()[1]]), x.reshape([-1, 1, 1, x.size()[1]]));
        let [pixels, filters] = [pixels, filters].map(|tensor| tensor.permute([0, 3, 1, 2]));
        pixels.conv2d(&filters, None::<Tensor>, [1, 1], [0, 0], [1, 1], 1).view([x.size()[0], -1])
    } else {
        weight.mm(&x.tr()).tr()
    };
    // A copy between three-dimensional views runs on all threads; between matrices, on one.
    transposed.unsqueeze(0).contiguous().squeeze_dim(0)
}

struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.bias.iter().fold(linear(x, &self.weight), |product, bias| product + bias)
    }
}

struct Norm {
    weight: Tensor,
    epsilon: f64,
}

impl Norm {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.rms_norm(self.weight.size(), Some(&self.weight), self.epsilon)
    }
}

struct Layer {
    attention_norm: Norm,
    qkv: Linear,
    qk_norms: Option<(Norm, Norm)>,
    output: Linear,
    mlp_norm: Norm,
    gate_up: Linear,
    down: Linear,
}

impl Layer {
    fn load(loader: &mut Loader, layer: i64) -> Result<Self> {
        let Config { width, mlp_width, heads, kv_heads, head_width, qkv_bias, output_bias, mlp_bias, qk_norm, .. } =
            *loader.config;
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let qkv = [("q", heads), ("k", kv_heads), ("v", kv_heads)];
        let qkv = qkv.map(|(part, heads)| (name(&format!("self_attn.{part}_proj")), heads * head_width));
        let gate_up = ["mlp.gate_proj", "mlp.up_proj"].map(|part| (name(part), mlp_width));
        let mut head_norm = |part| loader.norm(&name(part), head_width);
        Ok(Self {
            qk_norms: if qk_norm {
                Some((head_norm("self_attn.q_norm")?, head_norm("self_attn.k_norm")?))
            } else {
                None
            },
            attention_norm: loader.norm(&name("input_layernorm"), width)?,
            qkv: loader.linear(&qkv, width, qkv_bias)?,
            output: loader.linear(&[(name("self_attn.o_proj"), width)], heads * head_width, output_bias)?,
            mlp_norm: loader.norm(&name("post_attention_layernorm"), width)?,
            gate_up: loader.linear(&gate_up, width, mlp_bias)?,
            down: loader.linear(&[(name("mlp.down_proj"), width)], mlp_width, mlp_bias)?,
        })
    }

    fn forward(
        &self,
        x: &Tensor,
        config: &Config,
        rotation: &Rotation,
        attend: impl FnOnce(&Tensor, &Tensor, &Tensor) -> Tensor,
    ) -> Tensor {
        let qkv = self.qkv.forward(&self.attention_norm.forward(x)).unflatten(1, [-1, config.head_width]);
        let qkv = qkv.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], 1);
        let (queries, keys) = match &self.qk_norms {
            Some((q_norm, k_norm)) => {
                (rotation.apply(&q_norm.forward(&qkv[0])), rotation.apply(&k_norm.forward(&qkv[1])))
            }
            None => (rotation.apply(&qkv[0]), rotation.apply(&qkv[1])),
        };
        let x = x + self.output.forward(&attend(&queries, &keys, &qkv[2]).flatten(1, 2));
        let gate_up = self.gate_up.forward(&self.mlp_norm.forward(&x)).split(config.mlp_width, 1);
        x + self.down.forward(&(gate_up[0].silu() * &gate_up[1]))
    }
}

pub struct Transformer {
    pub config: Config,
    pub kind: Kind,
    pub device: Device,
    /// Every weight. The embedding is first, and the output head, unless it is tied to that, second.
    pub parameters: Vec<(Parts, Tensor)>,
    /// Which parameters each stage uses. The stages are the layers, and then the last norm.
    pub stages: Vec<Range<usize>>,
    layers: Vec<Layer>,
    norm: Norm,
    frequencies: Tensor,
}

impl Transformer {
    pub const EMBEDDING: usize = 0;

    pub fn load(config: Config, files: &WeightFiles, kind: Kind, device: Device) -> Result<Self> {
        let mut loader = Loader { config: &config, files, kind, device, parameters: Vec::new() };
        for name in ["model.embed_tokens", "lm_head"].into_iter().take(if config.tied_embeddings { 1 } else { 2 }) {
            loader.linear(&[(name.into(), config.vocabulary)], config.width, false)?;
        }
        let (mut layers, mut starts) = (Vec::new(), vec![loader.parameters.len()]);
        for layer in 0..config.layers {
            layers.push(Layer::load(&mut loader, layer)?);
            starts.push(loader.parameters.len());
        }
        let norm = loader.norm("model.norm", config.width)?;
        starts.push(loader.parameters.len());
        let stages = starts.windows(2).map(|pair| pair[0]..pair[1]).collect();
        let frequencies = config.rope.frequencies(config.head_width).to(device);
        Ok(Self { parameters: loader.parameters, stages, config, kind, device, layers, norm, frequencies })
    }

    /// Where the output head is among the parameters. Those after it are the ones that `forward` uses.
    pub fn head_index(&self) -> usize {
        usize::from(!self.config.tied_embeddings)
    }

    pub fn head(&self) -> &Tensor {
        &self.parameters[self.head_index()].1
    }

    pub fn indices(&self, indices: impl IntoIterator<Item = usize>) -> Tensor {
        Tensor::from_slice(&indices.into_iter().map(|index| index as i64).collect::<Vec<_>>()).to(self.device)
    }

    pub fn embed(&self, tokens: &[i64]) -> Tensor {
        self.parameters[Self::EMBEDDING].1.index_select(0, &Tensor::from_slice(tokens).to(self.device))
    }

    /// Takes `[tokens, width]` from the embedding to the input of the output head. `attend` gets a layer's number
    /// and its queries, keys and values, each `[tokens, heads, head_width]`, and returns the shape of the queries.
    pub fn forward(
        &self,
        embedded: &Tensor,
        positions: &[i64],
        mut attend: impl FnMut(usize, &Tensor, &Tensor, &Tensor) -> Tensor,
    ) -> Tensor {
        let rotation = self.rotation(positions);
        (0..self.stages.len()).fold(embedded.shallow_clone(), |x, n| {
            self.stage(n, &x, &rotation, |queries, keys, values| attend(n, queries, keys, values))
        })
    }

    pub fn rotation(&self, positions: &[i64]) -> Rotation {
        self.config.rope.rotation(&self.frequencies, positions, self.kind)
    }

    pub fn stage(
        &self,
        stage: usize,
        x: &Tensor,
        rotation: &Rotation,
        attend: impl FnOnce(&Tensor, &Tensor, &Tensor) -> Tensor,
    ) -> Tensor {
        match self.layers.get(stage) {
            Some(layer) => layer.forward(x, &self.config, rotation, attend),
            None => self.norm.forward(x),
        }
    }

    /// Roughly what a backward pass needs kept for each token, in all the layers.
    pub fn activation_bytes(&self) -> usize {
        let Config { width, mlp_width, layers, heads, kv_heads, head_width, .. } = self.config;
        let values = 4 * width + 4 * (heads + kv_heads) * head_width + 4 * mlp_width;
        (layers * values) as usize * self.kind.elt_size_in_bytes()
    }

    /// In single precision.
    pub fn logits(&self, hidden: &Tensor) -> Tensor {
        linear(hidden, self.head()).to_kind(Kind::Float)
    }
}

struct Loader<'a> {
    config: &'a Config,
    files: &'a WeightFiles,
    kind: Kind,
    device: Device,
    parameters: Vec<(Parts, Tensor)>,
}

impl Loader<'_> {
    fn parameter(&mut self, parts: Parts) -> Result<Tensor> {
        let tensor = self.files.read(&parts, self.kind, self.device)?;
        self.parameters.push((parts, tensor.shallow_clone()));
        Ok(tensor)
    }

    fn norm(&mut self, name: &str, width: i64) -> Result<Norm> {
        Ok(Norm {
            weight: self.parameter(vec![(format!("{name}.weight"), vec![width])])?,
            epsilon: self.config.norm_epsilon,
        })
    }

    /// Projections of one input, each a name and an output width, are fused into one product.
    fn linear(&mut self, outputs: &[(String, i64)], input: i64, has_bias: bool) -> Result<Linear> {
        let weights = outputs.iter().map(|(name, output)| (format!("{name}.weight"), vec![*output, input]));
        let biases = outputs.iter().map(|(name, output)| (format!("{name}.bias"), vec![*output]));
        Ok(Linear {
            weight: self.parameter(weights.collect())?,
            bias: has_bias.then(|| self.parameter(biases.collect())).transpose()?,
        })
    }
}
