//! The decoder that Llama, Qwen2 and Qwen3 share. It holds no KV cache: the caller brings the attention.

use std::{ops::Range, rc::Rc};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{
    Activations, Config, FrozenWeights, Heads, ModelFiles, Rotation, Trainable,
    layer::Layer,
    loader::Loader,
    operators::{RmsNorm, Weight},
    weights::TensorSpecs,
};
use crate::torch::{
    device::Compute,
    kernels::{self, Kernels},
};

pub struct Transformer {
    pub config: Config,
    pub kind: Kind,
    pub device: Device,
    pub kernels: &'static dyn Kernels,
    /// The weights that training changes. The embedding and the LM head, if they are among them, come first.
    pub parameters: Vec<(TensorSpecs, Rc<Weight>)>,
    /// Which parameters each stage uses. The stages are the layers, and then the last norm.
    pub stages: Vec<Range<usize>>,
    pub embed_tokens: Rc<Weight>,
    pub layers: Vec<Layer>,
    pub norm: RmsNorm,
    pub lm_head: Rc<Weight>,
    frequencies: Tensor,
}

impl Transformer {
    pub fn load(
        files: &ModelFiles,
        compute: Compute,
        trainable: Trainable,
        frozen: &mut FrozenWeights,
    ) -> Result<Self> {
        let (mut loader, config) = (Loader::new(files, compute, trainable, frozen)?, files.source.config.clone());
        let [embed_tokens, lm_head] = config.tables();
        // Tied tables may be stored under either name.
        let is_swapped = config.tie_word_embeddings && !loader.is_stored(&embed_tokens) && loader.is_stored(&lm_head);
        let embed_tokens = loader.base(if is_swapped { lm_head.clone() } else { embed_tokens })?;
        let lm_head = if config.tie_word_embeddings { embed_tokens.clone() } else { loader.base(lm_head)? };
        let (mut layers, mut starts) = (Vec::new(), vec![loader.parameters.len()]);
        for layer in 0..config.num_hidden_layers {
            layers.push(Layer::load(&mut loader, layer)?);
            starts.push(loader.parameters.len());
        }
        let norm = loader.norm("model.norm", config.hidden_size)?;
        starts.push(loader.parameters.len());
        layers.iter().for_each(Layer::refresh);
        Ok(Self {
            kind: compute.kind,
            device: compute.device,
            kernels: lm_head.kernels,
            stages: starts.windows(2).map(|pair| pair[0]..pair[1]).collect(),
            frequencies: config.rope.frequencies(config.head_dim).to(compute.device),
            parameters: loader.parameters,
            config,
            embed_tokens,
            layers,
            norm,
            lm_head,
        })
    }

    /// Layers keep some small weights a second time, laid out for fewer launches. This must follow any change to them.
    pub fn refresh(&self) {
        self.layers.iter().for_each(Layer::refresh);
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.parameters.iter().map(|(_, weight)| &weight.tensor)
    }

    pub fn indices(&self, indices: impl IntoIterator<Item = usize>) -> Tensor {
        kernels::indices(indices, self.device)
    }

    pub fn rotation(&self, positions: &Tensor) -> Rotation {
        self.config.rope.rotation(&self.frequencies, positions, self.kind, self.kernels)
    }

    /// Takes tokens to the output of the last layer. `attend` and `keep` are called for each layer, with its number.
    pub fn forward(
        &self,
        tokens: &Tensor,
        mut attend: impl FnMut(usize, &Heads, &Tensor) -> [Tensor; 2],
        mut keep: impl FnMut(usize, Activations),
    ) -> Tensor {
        self.layers.iter().enumerate().fold(self.embed_tokens.tensor.index_select(0, tokens), |x, (n, layer)| {
            let activations = layer.forward_until_down_proj(&x, |heads, projected| attend(n, heads, projected));
            let output = layer.forward_down_proj(&activations);
            keep(n, activations);
            output
        })
    }

    /// From the output of the last layer.
    pub fn logits(&self, last: &Tensor) -> Tensor {
        self.lm_head.linear(&self.norm.forward(last))
    }
}
