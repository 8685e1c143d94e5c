//! One decoder layer, forward and backward: attention and an MLP, each on a branch of the residual stream.

use anyhow::Result;
use tch::Tensor;

use super::{
    AttentionConfig, Cost, Gradients, Heads, Linear, LinearConfig, MlpConfig, NormConfig, PassAttention, RmsNorm,
    mlp::{Mlp, MlpActivations},
    scaled,
};
use crate::torch::model::{TensorSpecs, loader::Loader};

/// `x + scale · post_norm(block(pre_norm(x)))`
#[derive(Clone)]
pub struct Residual<Block, Norm = NormConfig> {
    pub pre_norm: Option<Norm>,
    pub block: Block,
    pub post_norm: Option<Norm>,
    pub scale: f64,
}

#[derive(Clone)]
pub struct LayerConfig {
    pub attention: Residual<AttentionConfig>,
    pub mlp: Residual<MlpConfig>,
}

impl<Block> Residual<Block> {
    pub fn pre_norm(norm: NormConfig, block: Block) -> Self {
        Self { pre_norm: Some(norm), block, post_norm: None, scale: 1.0 }
    }

    pub fn post_norm(block: Block, norm: NormConfig) -> Self {
        Self { pre_norm: None, block, post_norm: Some(norm), scale: 1.0 }
    }

    pub fn sandwich(before: NormConfig, block: Block, after: NormConfig) -> Self {
        Self { post_norm: Some(after), ..Self::pre_norm(before, block) }
    }

    fn norms(&self) -> impl Iterator<Item = &NormConfig> {
        self.pre_norm.iter().chain(&self.post_norm)
    }

    /// It keeps its input, and the block's output if a norm follows.
    fn cost(&self, hidden_size: i64) -> Cost {
        Cost::of_activations(hidden_size * (1 + i64::from(self.post_norm.is_some())))
    }

    fn load<Loaded>(
        &self,
        loader: &mut Loader,
        block: impl FnOnce(&mut Loader, &Block) -> Result<Loaded>,
    ) -> Result<Residual<Loaded, RmsNorm>> {
        Ok(Residual {
            pre_norm: self.pre_norm.as_ref().map(|norm| loader.norm(norm)).transpose()?,
            block: block(loader, &self.block)?,
            post_norm: self.post_norm.as_ref().map(|norm| loader.norm(norm)).transpose()?,
            scale: self.scale,
        })
    }
}

impl LayerConfig {
    pub fn linears(&self) -> impl Iterator<Item = &LinearConfig> {
        [&self.attention.block.qkv_proj, &self.attention.block.o_proj].into_iter().chain(self.mlp.block.linears())
    }

    pub fn norms(&self) -> impl Iterator<Item = &NormConfig> {
        self.attention.norms().chain(self.attention.block.qk_norms.iter().flatten()).chain(self.mlp.norms())
    }

    /// All that it reads but for its norms' weights.
    pub fn projections(&self) -> TensorSpecs {
        let mut all = TensorSpecs::from_iter(
            self.linears().flat_map(|linear| [linear.weights(), linear.biases().unwrap_or_default()]).flatten(),
        );
        if let MlpConfig::Experts(experts) = &self.mlp.block {
            all.extend([&experts.router, &experts.gate_up_proj, &experts.down_proj].into_iter().flatten().cloned());
        }
        all
    }

    pub fn cost(&self) -> Cost {
        let (Self { attention, mlp }, hidden_size) = (self, self.attention.block.qkv_proj.input);
        attention.cost(hidden_size) + attention.block.cost() + mlp.cost(hidden_size) + mlp.block.cost()
    }
}

impl<Block> Residual<Block, RmsNorm> {
    /// The block's input.
    fn enter(&self, x: &Tensor) -> Tensor {
        self.pre_norm.as_ref().map_or_else(|| x.shallow_clone(), |norm| norm.forward(x))
    }

    /// The block's output, if the backward pass needs it.
    fn keep(&self, output: impl FnOnce() -> Tensor) -> Option<Tensor> {
        self.post_norm.is_some().then(output)
    }

    /// Adds the block's output to the stream. It overwrites an output that is not kept.
    fn leave(&self, x: &Tensor, output: Tensor) -> Tensor {
        let normed = self.post_norm.as_ref().map(|norm| norm.forward(&output));
        scaled(normed.unwrap_or(output), self.scale).g_add_(x)
    }

    /// From the gradient w.r.t. its output to that w.r.t. `x`. `block` does the same for the block, given its input.
    fn backward(
        &self,
        x: &Tensor,
        kept: Option<Tensor>,
        grad_output: &Tensor,
        gradients: &mut Gradients,
        block: impl FnOnce(&Tensor, &Tensor, &mut Gradients) -> Tensor,
    ) -> Tensor {
        let mut grad = scaled(grad_output.shallow_clone(), self.scale);
        if let Some((norm, output)) = self.post_norm.as_ref().zip(kept) {
            grad = norm.backward(&output, &grad, gradients);
        }
        grad = block(&self.enter(x), &grad, gradients);
        if let Some(norm) = &self.pre_norm {
            grad = norm.backward(x, &grad, gradients);
        }
        grad.g_add_(grad_output)
    }
}

/// What the backward pass needs and can't cheaply recompute. Each has a row for each token.
pub struct Activations {
    pub input: Tensor,
    /// The output of `qkv_proj`, before QK-norm and RoPE.
    qkv: Tensor,
    attn_output: Tensor,
    /// The log-sum-exp of each head's attention scores.
    lse: Tensor,
    /// The residual stream between attention and the MLP.
    residual: Tensor,
    mlp: MlpActivations,
    /// Of `o_proj` and of the MLP, where a norm follows.
    branch_outputs: [Option<Tensor>; 2],
}

impl Activations {
    /// Makes each of its tensors from the same tensor of each of `all`, which are of one layer.
    pub fn combine(all: &[&Self], make: impl Fn(Vec<&Tensor>) -> Tensor) -> Self {
        let optional =
            |field: fn(&Self) -> Option<&Tensor>| all.iter().map(|&one| field(one)).collect::<Option<_>>().map(&make);
        let each = |field: fn(&Self) -> &Tensor| make(all.iter().map(|&one| field(one)).collect());
        Self {
            input: each(|one| &one.input),
            qkv: each(|one| &one.qkv),
            attn_output: each(|one| &one.attn_output),
            lse: each(|one| &one.lse),
            residual: each(|one| &one.residual),
            mlp: MlpActivations {
                gate_up: each(|one| &one.mlp.gate_up),
                routing: optional(|one| one.mlp.routing.as_ref()),
            },
            branch_outputs: [
                optional(|one| one.branch_outputs[0].as_ref()),
                optional(|one| one.branch_outputs[1].as_ref()),
            ],
        }
    }
}

struct SelfAttention {
    heads: Heads,
    qkv_proj: Linear,
    o_proj: Linear,
}

pub struct Layer {
    attention: Residual<SelfAttention, RmsNorm>,
    mlp: Residual<Mlp, RmsNorm>,
}

impl Layer {
    pub fn load(loader: &mut Loader, config: &LayerConfig) -> Result<Self> {
        let attention = config.attention.load(loader, |loader, config| {
            let heads = Heads::load(loader, config)?;
            Ok(SelfAttention {
                heads,
                qkv_proj: loader.split_linear(&config.qkv_proj, &[config.o_proj.input])?,
                o_proj: loader.linear(&config.o_proj)?,
            })
        })?;
        Ok(Self { attention, mlp: config.mlp.load(loader, Mlp::load)? })
    }

    pub fn refresh(&self) {
        let (Self { attention, mlp }, SelfAttention { heads, qkv_proj, o_proj }) = (self, &self.attention.block);
        [&attention.pre_norm, &attention.post_norm, &mlp.pre_norm, &mlp.post_norm]
            .into_iter()
            .flatten()
            .for_each(RmsNorm::refresh);
        heads.refresh();
        [qkv_proj, o_proj].into_iter().for_each(Linear::refresh);
        mlp.block.refresh();
    }

    /// As much of the forward pass as gradient checkpointing must recompute. `attend` takes the output of `qkv_proj`
    /// to attention's output and LSE.
    pub fn activations(&self, input: &Tensor, attend: impl FnOnce(&Heads, &Tensor) -> [Tensor; 2]) -> Activations {
        let qkv = self.attention.block.qkv_proj.forward(&self.attention.enter(input));
        let attended = attend(&self.attention.block.heads, &qkv);
        self.after_attention(input, qkv, attended)
    }

    /// The output for some rows alone. The others give only their keys and values.
    pub fn output_at(
        &self,
        input: &Tensor,
        rows: &Tensor,
        attend: impl FnOnce(&Heads, &Tensor) -> [Tensor; 2],
    ) -> Tensor {
        let (SelfAttention { heads, qkv_proj, o_proj }, x) = (&self.attention.block, self.attention.enter(input));
        let own = qkv_proj.forward(&x.index_select(0, rows));
        // The other rows' queries are left at 0. `o_proj` takes as many columns as they have.
        let qkv = qkv_proj.forward_from(&x, o_proj.input).constant_pad_nd([o_proj.input, 0]).index_copy_(0, rows, &own);
        self.output(&self.after_attention(&input.index_select(0, rows), own, attend(heads, &qkv)))
    }

    fn after_attention(&self, input: &Tensor, qkv: Tensor, [attn_output, lse]: [Tensor; 2]) -> Activations {
        let attended = self.attention.block.o_proj.forward(&attn_output.flatten(1, 2));
        let kept = self.attention.keep(|| attended.shallow_clone());
        let residual = self.attention.leave(input, attended);
        let mlp = self.mlp.block.forward_gate_up(&self.mlp.enter(&residual));
        let branch_outputs = [kept, self.mlp.keep(|| self.mlp.block.forward_down(&mlp))];
        Activations { input: input.shallow_clone(), qkv, attn_output, lse, residual, mlp, branch_outputs }
    }

    /// The rest of the forward pass.
    pub fn output(&self, Activations { residual, mlp, branch_outputs: [_, kept], .. }: &Activations) -> Tensor {
        self.mlp.leave(residual, kept.as_ref().map_or_else(|| self.mlp.block.forward_down(mlp), Tensor::shallow_clone))
    }

    /// From the gradient w.r.t. the layer's output to that w.r.t. its input.
    pub fn backward(
        &self,
        saved: Activations,
        pass: &PassAttention,
        grad_output: &Tensor,
        gradients: &mut Gradients,
    ) -> Tensor {
        let Activations { input, qkv, attn_output, lse, residual, mlp, branch_outputs: [attended, transformed] } =
            saved;
        let grad_residual = self.mlp.backward(&residual, transformed, grad_output, gradients, |x, grad, gradients| {
            self.mlp.block.backward(x, mlp, grad, gradients)
        });
        let SelfAttention { heads, qkv_proj, o_proj } = &self.attention.block;
        self.attention.backward(&input, attended, &grad_residual, gradients, |x, grad, gradients| {
            let grad_attn_output = o_proj.backward(&attn_output.flatten(1, 2), grad, gradients).view_as(&attn_output);
            let rotated = heads.forward(&qkv, &pass.rotations);
            let grad_heads =
                pass.masks[heads.mask].backward(rotated.each_ref(), [&attn_output, &lse], &grad_attn_output);
            qkv_proj.backward(x, &heads.backward(&qkv, &pass.rotations, grad_heads, gradients), gradients)
        })
    }
}
