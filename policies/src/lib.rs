//! The models that can stand behind a model actor.

mod http;
#[cfg_attr(not(feature = "torch"), allow(dead_code, reason = "only the torch type fetches weights"))]
mod hub;
#[cfg_attr(not(feature = "torch"), allow(dead_code, reason = "only the torch trainer merges across ranks"))]
mod objective;
pub mod openai;
mod simulated;
#[cfg_attr(not(feature = "torch"), allow(dead_code, reason = "only the torch sampler sees whole distributions"))]
mod text;
pub mod tinker;
#[cfg(feature = "torch")]
pub mod torch;
#[cfg(not(feature = "torch"))]
#[path = "torch_stub.rs"]
pub mod torch;

use rubrium_actors::{
    Declared,
    OptionKind::{PathOrName, Resumable},
    Registry,
};

/// Adds every built-in policy.
pub fn register(registry: Registry) -> Registry {
    let about_torch = match unavailable("torch") {
        None => "A Hugging Face model, run and trained in this process",
        Some(_) => "Not in this build, which has no libtorch",
    };
    let registry = registry
        .policy::<torch::TorchSpec>("torch", about_torch)
        .policy::<openai::OpenAiSpec>("openai", "A frozen model behind an OpenAI-compatible server")
        .policy::<tinker::TinkerSpec>("tinker", "A model that a SkyRL or Tinker server samples and trains");
    simulated::register(registry)
}

/// Kept here, since a build without libtorch resolves and resumes the same scenarios.
const TORCH_OPTIONS: Declared = &[
    ("weights", PathOrName),
    ("kernels", Resumable),
    ("memory_gb", Resumable),
    ("cache_tokens", Resumable),
    ("pass_tokens", Resumable),
    ("recompute", Resumable),
];

const NO_GRAMMAR: &str = "is served, and so can't follow a grammar; remove `grammar` or `constrain_to`";

const NO_TORCH: &str = "its type is `torch`, but this Rubrium was built without libtorch (the Cargo feature `torch`). \
    Use a full build (`make build`), serve the model (--set models.NAME.type=openai --set models.NAME.url=URL), \
    or simulate it (as `grpo+simulated` does)";

/// Why this build can't load a model of this type, and what to do instead. `None` if it can.
pub fn unavailable(model_type: &str) -> Option<&'static str> {
    (model_type == "torch" && !cfg!(feature = "torch")).then_some(NO_TORCH)
}
