//! What may and may not change when a run is resumed.

use std::path::Path;

use serde_json::Value as Json;

use crate::run_folder::SCENARIO;

/// Stands in for [`SCENARIO`] in the folder of a run with phases.
pub const PHASES: &str = "phases.toml";

/// Gives the command that resumes a run as it was begun. `folder` is the run's, or that of one of its phases.
pub fn resume_advice(folder: &Path) -> String {
    let phased = folder.ancestors().take(2).find(|folder| folder.join(PHASES).exists());
    let (out, file) = phased.map_or((folder, SCENARIO), |folder| (folder, PHASES));
    let [scenario, out] = [out.join(file).as_path(), out].map(shell_word);
    format!(
        "A built-in scenario may change between releases. To go on with the run's own, run:\n  \
         rubrium run {scenario} --out {out} --resume"
    )
}

fn shell_word(path: &Path) -> String {
    let text = if path.is_empty() { ".".into() } else { path.to_string_lossy() };
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-+".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// The keys in which two scenarios differ, but for those that a resumed run may change.
pub(crate) fn differences(then: &Json, now: &Json, path: &str) -> Vec<String> {
    // The data may move, since it is compared by its content.
    const MAY_CHANGE: [&str; 11] = [
        "run.stall_after",
        "run.peer_timeout",
        "run.lag",
        "run.steps",
        "run.epochs",
        "run.checkpoint_every",
        "run.max_dropped",
        "run.max_cost",
        "run.data",
        "eval.data",
        "eval.every",
    ];
    // How a served model is reached, what it costs, and how a local one uses memory change no more than rounding.
    const MODEL_MAY_CHANGE: [&str; 14] = [
        "kernels",
        "memory_gb",
        "cache_tokens",
        "pass_tokens",
        "recompute",
        "url",
        "key_env",
        "concurrency",
        "requests_per_minute",
        "tokens_per_minute",
        "timeout",
        "retries",
        "price",
        "cache",
    ];
    let keys: Vec<&str> = path.split('.').collect();
    let is_access = matches!(keys[..], ["models", _, key] if MODEL_MAY_CHANGE.contains(&key));
    if then == now || is_access || MAY_CHANGE.contains(&path) {
        return Vec::new();
    }
    let mut keys: Vec<&String> =
        [then, now].into_iter().filter_map(Json::as_object).flat_map(|table| table.keys()).collect();
    keys.sort();
    keys.dedup();
    if keys.is_empty() {
        return vec![path.into()];
    }
    keys.into_iter()
        .flat_map(|key| differences(&then[key], &now[key], format!("{path}.{key}").trim_start_matches('.')))
        .collect()
}
