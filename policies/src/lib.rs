//! The models that can stand behind a model actor.

mod objective;
pub mod openai;
mod simulated;
pub mod torch;

use rubrium_actors::Registry;

/// Adds every built-in policy.
pub fn register(registry: Registry) -> Registry {
    let registry = registry
        .policy::<torch::TorchSpec>("torch", "A Llama, Qwen2 or Qwen3 model, run and trained in this process")
        .policy::<openai::OpenAiSpec>("openai", "A frozen model behind an OpenAI-compatible server");
    simulated::register(registry)
}
