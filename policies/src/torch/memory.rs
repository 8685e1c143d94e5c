//! What a model takes in memory, and how large its cache and its passes may be in the room that it is given.

use rubrium_actors::Footprint;
use tch::{Device, Kind};

use super::model::{Compute, Config, Source, Trained};

/// Sequences no longer than this are not worth shortening.
const SHORT: usize = 4096;
/// A logit with its probabilities.
const LOGIT_BYTES: usize = 12;

/// Past these, a device is no faster.
struct Plenty {
    pass_tokens: usize,
    head_logits: usize,
    cache_bytes: usize,
    activation_bytes: usize,
}

const CPU: Plenty = Plenty { pass_tokens: 4096, head_logits: 1 << 25, cache_bytes: 4 << 30, activation_bytes: 6 << 30 };
const GPU: Plenty =
    Plenty { pass_tokens: 16_384, head_logits: 1 << 27, cache_bytes: 1 << 40, activation_bytes: 1 << 40 };

/// What the scenario has said.
pub struct Wishes {
    pub cache_tokens: Option<usize>,
    pub pass_tokens: Option<usize>,
    pub recompute: Option<bool>,
    /// The most tokens in a prompt and its output together.
    pub longest: usize,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub cache_tokens: usize,
    /// Prompts and groups are packed into passes of this many distinct tokens.
    pub pass_tokens: usize,
    /// A group with more is cut. One sequence never is.
    pub group_tokens: usize,
    /// The most logits that exist at once in training.
    pub head_logits: usize,
    /// The most tokens whose activations sampling keeps for training.
    pub trail_tokens: usize,
    pub trail_has_logits: bool,
    /// How many layers keep their activations in a pass. If absent, as many as fit.
    pub kept_layers: Option<usize>,
    /// Both in units of one layer's activations of one token: the room for a pass, and what each token needs of it.
    room: usize,
    least_for_token: usize,
    layers: usize,
}

impl Limits {
    /// How many layers' activations a pass may keep, while the trail holds `trail` tokens. The others are recomputed.
    pub fn kept_layers(self, tokens: usize, trail: usize) -> usize {
        let fitting =
            (self.room.saturating_sub(trail * self.layers) / tokens.max(1)).saturating_sub(self.least_for_token);
        self.kept_layers.unwrap_or(fitting)
    }
}

/// In bytes.
pub struct Costs {
    pub compute: Compute,
    wishes: Wishes,
    plenty: Plenty,
    trained: Trained,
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

impl Costs {
    /// `ranks` is how many train it. It is absent for a frozen model.
    pub fn new(source: &Source, compute: Compute, ranks: Option<usize>, wishes: Wishes) -> Self {
        let Config { vocabulary, width, mlp_width, layers, heads, kv_heads, head_width, tied_embeddings, .. } =
            source.config;
        let [vocabulary, width, mlp_width, layers, queries, keys] =
            [vocabulary, width, mlp_width, layers, heads * head_width, kv_heads * head_width].map(|size| size as usize);
        let [q, k, o, up, down] =
            [[width, queries], [width, keys], [queries, width], [width, mlp_width], [mlp_width, width]];
        let projections = [q, k, k, o, up, up, down];
        let layer: usize = projections.iter().map(|[inputs, outputs]| inputs * outputs).sum();
        let ends = vocabulary * width * if tied_embeddings { 1 } else { 2 };
        let rank = source.lora.map_or(0, |lora| usize::from(lora.rank.get()));
        let adapters = layers * rank * projections.as_flattened().iter().sum::<usize>();

        let (size, trained) = (compute.kind.elt_size_in_bytes(), Trained::of(ranks.is_some(), source.lora));
        let (all, ranks, is_cpu) = (layers * layer + ends, ranks.unwrap_or(1), compute.device == Device::Cpu);
        // In single precision, the master weights are the model's own.
        let for_each = if compute.kind == Kind::Float { 12 } else { 16 };
        let (state, gradients) = match trained {
            Trained::Nothing => (0, 0),
            Trained::Adapters => (adapters * for_each / ranks + 4 * (adapters - adapters / ranks), 0),
            // A layer's gradient is made, sent and received while the one after it still travels.
            Trained::Everything => {
                (all * for_each / ranks + 4 * (ends - ends / ranks), (3 * layer).max(vocabulary * width))
            }
        };
        let plenty = if is_cpu { CPU } else { GPU };
        let head_logits = plenty.head_logits.min(plenty.pass_tokens * vocabulary);
        Self {
            weights: all * size,
            state: state + adapters * size,
            overhead: LOGIT_BYTES * head_logits + gradients * size,
            cached: 2 * layers * keys * size,
            input: width * size,
            logits: vocabulary * size,
            activations: (2 * (width + queries + keys + mlp_width) * size).max(1),
            context_length: source.config.context_length,
            compute,
            wishes,
            plenty,
            trained,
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
        let kept = if self.wishes.recompute == Some(false) { self.activations } else { self.input };
        self.layers * kept + 2 * self.forward()
    }

    fn is_trained(&self) -> bool {
        self.trained != Trained::Nothing
    }

    fn longest(&self) -> usize {
        self.wishes.longest.min(self.context_length)
    }

    /// One sequence is never cut, so a pass may be as long as the longest.
    fn least_pass(&self) -> usize {
        self.longest().max(self.wishes.pass_tokens.unwrap_or(0))
    }

    /// What the cache always leaves for a pass. A CPU's sampling keeps its activations, so there it lends nothing.
    fn scratch(&self) -> usize {
        let pass = self.least_pass().saturating_mul(self.forward()).saturating_add(LOGIT_BYTES * self.head_logits);
        if self.compute.device.is_cuda() { pass } else { 0 }
    }

    /// The cache is freed for an update, so the two take turns in the same room.
    fn least_room(&self) -> usize {
        let pass = self.least_pass();
        let cache = self.wishes.cache_tokens.unwrap_or(self.longest()).saturating_mul(self.cached);
        let sampling = cache.saturating_add(pass.saturating_mul(self.forward()));
        let training = if self.is_trained() { pass.saturating_mul(self.backward()) } else { 0 };
        self.overhead.saturating_add(sampling.max(training))
    }

    /// `stated` is what the scenario says that the device has.
    pub fn footprint(&self, source: &Source, free: usize, stated: Option<usize>) -> Footprint {
        let (Wishes { cache_tokens, pass_tokens, recompute, .. }, Compute { device, kind, .. }) =
            (&self.wishes, self.compute);
        let is_whole = self.trained == Trained::Everything;
        let shorter =
            format!("lower `sampling.max_tokens` and `max_prompt_tokens`, which allow {} tokens", self.longest());
        let remedies = [
            (is_whole, "train adapters, with `lora = { rank = 16 }`"),
            (is_whole && device.is_cuda(), "share its optimiser among more GPUs, with torchrun"),
            (!self.is_trained(), "serve it, or give it another `device`"),
            (!is_whole && kind == Kind::Float, "set `dtype = \"bfloat16\"`"),
            (cache_tokens.is_some(), "leave out `cache_tokens`"),
            (pass_tokens.is_some(), "leave out `pass_tokens`"),
            (self.is_trained() && *recompute == Some(false), "leave out `recompute`"),
            (self.longest() > SHORT, &shorter),
            (true, "choose a smaller model"),
        ];
        Footprint {
            device: if let Device::Cuda(gpu) = device { format!("cuda:{gpu}") } else { "the CPU".into() },
            free,
            stated,
            weights: self.weights,
            shared_as: (!is_whole).then(|| format!("{} {kind:?} {:?}", source.base, self.compute.kernels)),
            state: self.state,
            least_room: self.least_room(),
            scratch: self.scratch(),
            remedies: remedies.into_iter().filter(|(applies, _)| *applies).map(|(_, remedy)| remedy.into()).collect(),
        }
    }

    /// With no `room`, it takes what its device can put to use.
    pub fn limits(&self, room: Option<usize>) -> Limits {
        let room = room.unwrap_or(1 << 40).max(self.least_room()) - self.overhead;
        let for_activations = room.min(self.plenty.activation_bytes).max(self.longest() * self.backward());
        // Sizes that change with every byte that is free would change a run's rounding each time.
        let steady = |tokens: usize| 1 << tokens.max(1).ilog2();
        let fitting = if self.is_trained() { for_activations / self.backward() } else { room / 2 / self.forward() };
        let group_tokens = self.wishes.pass_tokens.unwrap_or(steady(fitting));
        let pass_tokens = self.wishes.pass_tokens.unwrap_or(group_tokens.min(self.plenty.pass_tokens));

        let beside_pass = room.saturating_sub(pass_tokens.max(self.least_pass()).saturating_mul(self.forward()));
        let wanted = (self.plenty.cache_bytes / self.cached.max(1)).max(self.context_length.min(32_768));
        let fitting = (beside_pass / self.cached.max(1)).max(self.longest());
        let cache_tokens = self.wishes.cache_tokens.unwrap_or(wanted.min(fitting));

        // Each token of the trail is cached too, and the backward pass works beside it.
        let has_trail = self.is_trained()
            && self.wishes.recompute != Some(true)
            && self.compute.kernels.is_fused(self.compute.device);
        // The allocator may round each of its many small tensors up by a quarter.
        let for_trail =
            for_activations.min(room / 5 * 4).saturating_sub(pass_tokens.saturating_mul(2 * self.forward()));
        // Logits are kept only where they add little, or memory would follow tokens × vocabulary.
        let kept = self.layers * self.activations;
        let logits = if 2 * self.logits <= kept { self.logits } else { 0 };
        Limits {
            trail_has_logits: logits > 0,
            cache_tokens,
            pass_tokens,
            group_tokens,
            head_logits: self.head_logits,
            trail_tokens: if has_trail { for_trail / (kept + self.cached + logits).max(1) } else { 0 },
            room: for_activations / self.activations,
            least_for_token: self.backward().div_ceil(self.activations),
            layers: self.layers,
            kept_layers: self.wishes.recompute.map(|recompute| if recompute { 0 } else { self.layers }),
        }
    }
}
