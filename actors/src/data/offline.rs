//! Whether the Hugging Face Hub may be asked.

use std::env;

/// Reads the variables as `huggingface_hub` does.
pub fn hub_is_offline() -> bool {
    let value = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .iter()
        .find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()));
    value.is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}
