//! The families of models. Each turns its `config.json` into layers of shared blocks, and nothing else knows it.

mod gemma3;
mod granite;
mod hf_config;
mod llama;
mod olmo;
mod phi3;
mod qwen;
mod smollm3;

use anyhow::{Result, bail, ensure};
use serde_json::Value as Json;

use self::hf_config::{HfConfig, HfLayer};
use super::Config;

type Family = fn(&Json) -> Result<Config>;

/// By `model_type`.
const FAMILIES: [(&str, Family); 12] = [
    ("gemma3_text", gemma3::gemma3),
    ("granite", granite::granite),
    ("granitemoe", granite::granite_moe),
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("olmo2", olmo::olmo2),
    ("olmo3", olmo::olmo3),
    ("phi3", phi3::phi3),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_moe", qwen::qwen3_moe),
    ("smollm3", smollm3::smollm3),
];

const SERVE_IT: &str =
    "As a judge or any other frozen model, it can be served, such as by vLLM, and given `type = \"openai\"`";

pub fn describe(json: &Json) -> Result<Config> {
    let find = |config: &Json| FAMILIES.into_iter().find(|(name, _)| config["model_type"] == *name);
    let Some((_, family)) = find(json) else {
        let (name, supported) = (&json["model_type"], FAMILIES.map(|(name, _)| name).join(", "));
        let to_train = match find(&json["text_config"]) {
            Some((inner, _)) => {
                format!("Its language model is a {inner}, which loads once transformers has saved it alone")
            }
            None => "To train, choose a model of one of those".into(),
        };
        bail!("the architecture {name} is not supported; these are: {supported}. {to_train}. {SERVE_IT}");
    };
    ensure!(
        json["quantization_config"].is_null(),
        "quantised weights are not supported; use the unquantised model. {SERVE_IT}"
    );
    family(json)
}
