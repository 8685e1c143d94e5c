//! The decoder that every family shares. It holds no KV cache: the caller brings the attention.

use std::{ops::Range, rc::Rc};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{
    Activations, Config, FrozenWeights, Heads, ModelFiles, PassAttention, Rotation, Trainable,
    blocks::{Layer, RmsNorm, Rope, Weight, scaled},
    loader::Loader,
    weights::TensorSpecs,
    within_window,
};
use crate::torch::{
    device::Compute,
    kernels::{self, Kernels, Segment},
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
    /// The config's, found once, since every pass needs them. Each kind of RoPE has its frequencies.
    ropes: Vec<(Rope, Tensor)>,
    pub windows: Vec<Option<usize>>,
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
        for layer in &config.layers {
            layers.push(Layer::load(&mut loader, layer)?);
            starts.push(loader.parameters.len());
        }
        let norm = loader.norm(&config.norm)?;
        starts.push(loader.parameters.len());
        let model = Self {
            kind: compute.kind,
            device: compute.device,
            kernels: lm_head.kernels,
            stages: starts.windows(2).map(|pair| pair[0]..pair[1]).collect(),
            ropes: config
                .ropes()
                .into_iter()
                .map(|rope| (rope.clone(), rope.frequencies().to(compute.device)))
                .collect(),
            windows: config.windows(),
            parameters: loader.parameters,
            config,
            embed_tokens,
            layers,
            norm,
            lm_head,
        };
        model.refresh();
        Ok(model)
    }

    /// Layers keep some small weights a second time, laid out for fewer launches. This must follow any change to them.
    pub fn refresh(&self) {
        self.layers.iter().for_each(Layer::refresh);
        self.norm.refresh();
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.parameters.iter().map(|(_, weight)| &weight.tensor)
    }

    pub fn indices(&self, indices: impl IntoIterator<Item = usize>) -> Tensor {
        kernels::indices(indices, self.device)
    }

    pub fn rotations(&self, positions: &Tensor) -> Vec<Rotation> {
        self.ropes
            .iter()
            .map(|(rope, frequencies)| rope.rotation(frequencies, positions, self.kind, self.kernels))
            .collect()
    }

    /// `segments` are those of full attention, and `positions` their queries'.
    pub fn attention(&self, segments: &[Segment], positions: &[usize]) -> PassAttention {
        let mask =
            |window| self.kernels.attention(within_window(segments, positions, window), positions.len(), self.device);
        let rotations = self.rotations(&self.indices(positions.iter().copied()));
        PassAttention { rotations, masks: self.windows.iter().copied().map(mask).collect() }
    }

    /// Whether decoding keeps to the same shapes and never waits for the device, as a CUDA graph needs.
    pub fn decodes_by_graph(&self) -> bool {
        self.kernels.supports_cuda_graphs() && !self.config.has_experts()
    }

    /// Takes tokens to the output of the last layer. `attend` and `keep` are called for each layer, with its number.
    pub fn forward(
        &self,
        tokens: &Tensor,
        attend: impl FnMut(usize, &Heads, &Tensor) -> [Tensor; 2],
        keep: impl FnMut(usize, Activations),
    ) -> Tensor {
        self.through(&self.layers, tokens, attend, keep)
    }

    /// The output at `rows` alone. The other rows go through `depth` layers, and in the rest give only keys and values,
    /// from where they stopped. That is exact if one layer is left. There, `attend` is to answer only for `rows`.
    pub fn forward_at(
        &self,
        tokens: &Tensor,
        rows: &Tensor,
        depth: usize,
        mut attend: impl FnMut(usize, &Heads, &Tensor) -> [Tensor; 2],
    ) -> Tensor {
        let mut x = self.through(&self.layers[..depth], tokens, &mut attend, |_, _| ());
        for (n, layer) in self.layers.iter().enumerate().skip(depth) {
            _ = x.index_copy_(0, rows, &layer.output_at(&x, rows, |heads, projected| attend(n, heads, projected)));
        }
        x.index_select(0, rows)
    }

    fn through(
        &self,
        layers: &[Layer],
        tokens: &Tensor,
        mut attend: impl FnMut(usize, &Heads, &Tensor) -> [Tensor; 2],
        mut keep: impl FnMut(usize, Activations),
    ) -> Tensor {
        let embedded = scaled(self.embed_tokens.tensor.index_select(0, tokens), self.config.embedding_scale);
        layers.iter().enumerate().fold(embedded, |x, (n, layer)| {
            let activations = layer.activations(&x, |heads, projected| attend(n, heads, projected));
            let output = layer.output(&activations);
            keep(n, activations);
            output
        })
    }

    /// From the output of the last layer.
    pub fn logits(&self, last: &Tensor) -> Tensor {
        self.lm_head.linear(&self.norm.forward(last))
    }
}
