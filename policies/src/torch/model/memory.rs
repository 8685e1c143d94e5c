//! Estimates a model's memory, and sizes its KV cache, its passes and its gradient checkpointing to fit a budget.

use rubrium_actors::Footprint;
use tch::{Device, Kind};

use super::{
    Config, ModelSource, Trainable,
    blocks::{Cost, LayerConfig},
};
use crate::torch::device::Compute;

/// Sequences no longer than this are not worth shortening.
const SHORT: usize = 4096;
/// A logit with its probabilities.
const LOGIT_BYTES: usize = 12;

/// The activation cache holds a whole step or nothing, so it may be larger than a pass needs.
const ACTIVATION_CACHE_BYTES: usize = 12 << 30;

/// Sizes past which a device is no faster.
struct Caps {
    pass_tokens: usize,
    head_logits: usize,
    cache_bytes: usize,
    activation_bytes: usize,
}

const CPU: Caps = Caps { pass_tokens: 4096, head_logits: 1 << 25, cache_bytes: 4 << 30, activation_bytes: 6 << 30 };
const GPU: Caps = Caps { pass_tokens: 16_384, head_logits: 1 << 27, cache_bytes: 1 << 40, activation_bytes: 1 << 40 };

/// What the scenario sets, in place of the sizes that would be chosen.
pub struct Overrides {
    pub cache_tokens: Option<usize>,
    pub pass_tokens: Option<usize>,
    pub recompute: Option<bool>,
    /// The most tokens in a prompt and its output together.
    pub max_seq_len: usize,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// The size of the KV cache.
    pub cache_tokens: usize,
    /// Prompts and groups are packed into passes of this many distinct tokens.
    pub pass_tokens: usize,
    /// A group with more is cut. One sequence never is.
    pub group_tokens: usize,
    /// The most logits that exist at once in training.
    pub head_logits: usize,
    /// The most tokens whose activations sampling keeps for training.
    pub activation_cache_tokens: usize,
    pub caches_logits: bool,
    /// How many layers keep their activations in a pass. If absent, as many as fit.
    pub kept_layers: Option<usize>,
    /// Both in units of one layer's activations of one token: a pass's budget, and what each token needs of it.
    budget: usize,
    min_per_token: usize,
    layers: usize,
}

impl Limits {
    /// How many layers' activations a pass may keep, while the activation cache holds `cached` tokens. The others use
    /// gradient checkpointing.
    pub fn kept_layers(self, tokens: usize, cached: usize) -> usize {
        let fitting =
            (self.budget.saturating_sub(cached * self.layers) / tokens.max(1)).saturating_sub(self.min_per_token);
        self.kept_layers.unwrap_or(fitting)
    }
}

/// In bytes.
pub struct MemoryEstimate {
    pub compute: Compute,
    overrides: Overrides,
    caps: Caps,
    trainable: Trainable,
    layers: usize,
    context_length: usize,
    weights: usize,
    /// Adapters, master weights, gradients and moments.
    state: usize,
    /// A chunk of logits with its probabilities, and in training the largest gradients.
    overhead: usize,
    head_logits: usize,
    /// For each token: its keys and values, its input to a layer, one layer's activations, and its logits.
    cached: usize,
    input: usize,
    activations: usize,
    logits: usize,
}

impl MemoryEstimate {
    /// `ranks` is how many train it. It is absent for a frozen model.
    pub fn new(source: &ModelSource, compute: Compute, ranks: Option<usize>, overrides: Overrides) -> Self {
        let Config { vocab_size, hidden_size, tie_word_embeddings, .. } = source.config;
        let [vocab_size, hidden_size] = [vocab_size, hidden_size].map(|size| size as usize);
        let costs = Vec::from_iter(source.config.layers.iter().map(LayerConfig::cost));
        let (layers, total) = (costs.len(), costs.iter().copied().sum::<Cost>());
        let largest = |of: fn(&Cost) -> usize| costs.iter().map(of).max().unwrap_or(0);
        let embeddings = vocab_size * hidden_size * if tie_word_embeddings { 1 } else { 2 };
        let adapters = total.adapters * source.lora.map_or(0, |lora| usize::from(lora.rank.get()));

        let (size, trainable) = (compute.kind.elt_size_in_bytes(), Trainable::of(ranks.is_some(), source.lora));
        let (all, ranks, is_cpu) = (total.parameters + embeddings, ranks.unwrap_or(1), compute.device == Device::Cpu);
        // In single precision, the master weights are the model's own.
        let state_per_parameter = if compute.kind == Kind::Float { 12 } else { 16 };
        let (state, gradients) = match trainable {
            Trainable::Nothing => (0, 0),
            Trainable::Adapters => (adapters * state_per_parameter / ranks + 4 * (adapters - adapters / ranks), 0),
            // A layer's gradient is made, sent and received while the one after it still travels.
            Trainable::Full => (
                all * state_per_parameter / ranks + 4 * (embeddings - embeddings / ranks),
                (3 * largest(|layer| layer.parameters)).max(vocab_size * hidden_size),
            ),
        };
        let caps = if is_cpu { CPU } else { GPU };
        let head_logits = caps.head_logits.min(caps.pass_tokens * vocab_size);
        Self {
            weights: total.parameters * if compute.int8 { 1 } else { size } + embeddings * size,
            state: state + adapters * size,
            overhead: LOGIT_BYTES * head_logits + gradients * size,
            cached: total.cached * size,
            input: hidden_size * size,
            logits: vocab_size * size,
            activations: (largest(|layer| layer.activations) * size).max(1),
            context_length: source.config.context_length,
            compute,
            overrides,
            caps,
            trainable,
            layers,
            head_logits,
        }
    }

    /// For each token of a pass that keeps nothing: a layer's activations, and as much again for what it makes of them.
    fn forward(&self) -> usize {
        2 * self.activations
    }

    /// For each token of a pass that trains, and recomputes all that it may.
    fn backward(&self) -> usize {
        let kept = if self.overrides.recompute == Some(false) { self.activations } else { self.input };
        self.layers * kept + 2 * self.forward()
    }

    fn is_trained(&self) -> bool {
        self.trainable != Trainable::Nothing
    }

    fn max_seq_len(&self) -> usize {
        self.overrides.max_seq_len.min(self.context_length)
    }

    /// One sequence is never cut, so a pass may be as long as the longest.
    fn min_pass_tokens(&self) -> usize {
        self.max_seq_len().max(self.overrides.pass_tokens.unwrap_or(0))
    }

    /// What the KV cache always leaves for a pass. A CPU's sampling keeps its activations, so there it lends nothing.
    fn scratch(&self) -> usize {
        let pass = self.min_pass_tokens().saturating_mul(self.forward()).saturating_add(LOGIT_BYTES * self.head_logits);
        if self.compute.device.is_cuda() { pass } else { 0 }
    }

    /// The KV cache is freed for an update, so the two take turns in the same memory.
    fn min_working_memory(&self) -> usize {
        let pass = self.min_pass_tokens();
        let cache = self.overrides.cache_tokens.unwrap_or(self.max_seq_len()).saturating_mul(self.cached);
        let sampling = cache.saturating_add(pass.saturating_mul(self.forward()));
        let training = if self.is_trained() { pass.saturating_mul(self.backward()) } else { 0 };
        self.overhead.saturating_add(sampling.max(training))
    }

    /// `stated` is what the scenario says that the device has.
    pub fn footprint(&self, source: &ModelSource, free: usize, stated: Option<usize>) -> Footprint {
        let (Overrides { cache_tokens, pass_tokens, recompute, .. }, Compute { device, kind, int8, .. }) =
            (&self.overrides, self.compute);
        let is_full = self.trainable == Trainable::Full;
        let shorter =
            format!("lower `sampling.max_tokens` and `max_prompt_tokens`, which allow {} tokens", self.max_seq_len());
        let remedies = [
            (is_full, "train adapters, with `lora = { rank = 16 }`"),
            (is_full && device.is_cuda(), "share its optimiser among more GPUs, with torchrun"),
            (!self.is_trained(), "serve it, or give it another `device`"),
            (!is_full && kind == Kind::Float, "set `dtype = \"bfloat16\"`"),
            (cache_tokens.is_some(), "leave out `cache_tokens`"),
            (pass_tokens.is_some(), "leave out `pass_tokens`"),
            (self.is_trained() && *recompute == Some(false), "leave out `recompute`"),
            (self.max_seq_len() > SHORT, &shorter),
            (true, "choose a smaller model"),
        ];
        Footprint {
            device: if let Device::Cuda(gpu) = device { format!("cuda:{gpu}") } else { "the CPU".into() },
            free,
            stated,
            weights: self.weights,
            shared_as: (!is_full).then(|| format!("{} {kind:?} {int8} {:?}", source.base, self.compute.kernels)),
            state: self.state,
            min_budget: self.min_working_memory(),
            scratch: self.scratch(),
            remedies: remedies.into_iter().filter(|(applies, _)| *applies).map(|(_, remedy)| remedy.into()).collect(),
        }
    }

    /// With no `budget`, it takes what its device can put to use.
    pub fn limits(&self, budget: Option<usize>) -> Limits {
        let budget = budget.unwrap_or(1 << 40).max(self.min_working_memory()) - self.overhead;
        let for_activations = budget.min(self.caps.activation_bytes).max(self.max_seq_len() * self.backward());
        // Sizes that change with every byte that is free would change a run's rounding each time.
        let stable = |tokens: usize| 1 << tokens.max(1).ilog2();
        let fitting = if self.is_trained() { for_activations / self.backward() } else { budget / 2 / self.forward() };
        let group_tokens = self.overrides.pass_tokens.unwrap_or(stable(fitting));
        let pass_tokens = self.overrides.pass_tokens.unwrap_or(group_tokens.min(self.caps.pass_tokens));

        let beside_pass = budget.saturating_sub(pass_tokens.max(self.min_pass_tokens()).saturating_mul(self.forward()));
        let wanted = (self.caps.cache_bytes / self.cached.max(1)).max(self.context_length.min(32_768));
        let fitting = (beside_pass / self.cached.max(1)).max(self.max_seq_len());
        let cache_tokens = self.overrides.cache_tokens.unwrap_or(wanted.min(fitting));

        // Each token of the activation cache is in the KV cache too, and the backward pass works beside it.
        let caches_activations = self.is_trained()
            && self.overrides.recompute != Some(true)
            && self.compute.kernels.is_fused(self.compute.device);
        // The allocator may round each of its many small tensors up by a quarter.
        let for_activation_cache = for_activations
            .max(ACTIVATION_CACHE_BYTES)
            .min(budget / 5 * 4)
            .saturating_sub(pass_tokens.saturating_mul(2 * self.forward()));
        // Logits are kept only where they add little, or memory would follow tokens × vocabulary.
        let kept = self.layers * self.activations;
        let logits = if 2 * self.logits <= kept { self.logits } else { 0 };
        Limits {
            caches_logits: logits > 0,
            cache_tokens,
            pass_tokens,
            group_tokens,
            head_logits: self.head_logits,
            activation_cache_tokens: if caches_activations {
                for_activation_cache / (kept + self.cached + logits).max(1)
            } else {
                0
            },
            budget: for_activations / self.activations,
            min_per_token: self.backward().div_ceil(self.activations),
            layers: self.layers,
            kept_layers: self.overrides.recompute.map(|recompute| if recompute { 0 } else { self.layers }),
        }
    }
}
