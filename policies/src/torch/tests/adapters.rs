//! LoRA against `peft`.

use std::{fs, rc::Rc};

use super::{training::*, *};
use crate::torch::merge_adapters;

const TOKENS: [u32; 8] = [5, 90, 17, 300, 41, 41, 8, 250];
const FAST: Optimiser = Optimiser { learning_rate: 2e-2, ..OPTIMISER };

fn options(kernels: &str) -> Json {
    json!({ "lora": { "rank": 4, "alpha": 6 }, "kernels": kernels })
}

/// After two updates, so that neither factor is 0. Its folder has the adapters in `model`.
fn trained(name: &str, kernels: &str) -> (Subject, tempfile::TempDir) {
    let (mut subject, folder) =
        (Subject::load(&fixture(name), options(kernels), None).unwrap(), tempfile::tempdir().unwrap());
    assert!(largest_difference(&subject.logits(&TOKENS), &reference_logits(&subject.weights, &TOKENS)) < 1e-4);
    (0..2).for_each(|_| _ = subject.learn(&subject.rollout(), FAST));
    subject.wait(subject.policy.save(folder.path())).unwrap();
    subject.weights = folder.path().join("model").to_str().unwrap().into();
    (subject, folder)
}

#[test]
fn peft_loads_the_adapters_and_finds_the_same_logits_and_gradients() {
    for (name, kernels) in ARCHITECTURES.into_iter().zip(KERNELS.into_iter().cycle()) {
        let (subject, _folder) = trained(name, kernels);
        let logits = subject.logits(&TOKENS);
        assert!(largest_difference(&logits, &reference_logits(&fixture(name), &TOKENS)) > 0.1);
        assert!(largest_difference(&logits, &reference_logits(&subject.weights, &TOKENS)) < 1e-4, "{name}");

        let groups = subject.rollout();
        let (found, metrics) = gradient_of(&subject, Update::new(groups.clone(), OPTIMISER), true, 4096, 17);
        let error = relative_error(&found, &reference_gradient(&subject, &groups).0);
        println!("{name}: the adapters' gradient differs from peft's by {error:.1e}");
        assert!(error < 1e-4 && metrics.get("sampler_gap_max").unwrap() < 1e-4, "{name}");
    }
}

#[test]
fn merged_adapters_are_a_whole_model_with_the_same_logits() {
    for name in ["llama-old", "qwen3"] {
        let (subject, _folder) = trained(name, "auto");
        let (expected, folder) = (subject.logits(&TOKENS), Path::new(&subject.weights));
        assert!(Subject::load(&subject.weights, json!({}), None).unwrap().logits(&TOKENS).equal(&expected));
        assert!(subject.wait(merge_adapters(folder)).unwrap());
        assert!(!folder.join("adapter_config.json").exists());
        assert!(largest_difference(&reference_logits(&subject.weights, &TOKENS), &expected) < 1e-4, "{name}");
    }
}

#[test]
fn adapters_go_on_from_a_checkpoint_as_if_never_stopped() {
    let (subject, folder) = trained("qwen3", "auto");
    let resumed = Subject::load("", options("auto"), Some(folder.path())).unwrap();
    for subject in [&subject, &resumed] {
        subject.learn(&subject.rollout(), FAST);
    }
    assert!(subject.master_weights().equal(&resumed.master_weights()));
}

#[test]
fn a_frozen_model_shares_the_base_of_one_with_adapters_but_not_of_one_trained_whole() {
    let (subject, _folder) = trained("qwen3", "auto");
    let whole = Subject::new("qwen3");
    let spec =
        TorchSpec::deserialize(json!({ "weights": whole.weights, "device": "cpu", "dtype": "float32" })).unwrap();
    let policy = whole.wait(spec.load_among(Load::default(), ProcessGroup::current())).unwrap();
    let frozen = Subject { policy, ..Subject::new("qwen3") };
    let address = |subject: &Subject| subject.with(|engine| Rc::as_ptr(&engine.model.lm_head) as usize);
    assert!(address(&frozen) == address(&subject) && address(&frozen) != address(&whole));
    whole.learn(&whole.rollout(), FAST);
    assert!(largest_difference(&frozen.logits(&TOKENS), &reference_logits(&whole.weights, &TOKENS)) < 1e-4);
}

#[test]
fn adapters_that_would_be_misread_are_refused() {
    let (subject, _folder) = trained("qwen3", "auto");
    let refusal = |options| format!("{:#}", Subject::load(&subject.weights, options, None).err().unwrap());
    assert!(refusal(json!({ "lora": { "rank": 8 } })).contains("the rank 4 and the alpha 6"));
    let path = Path::new(&subject.weights).join("adapter_config.json");
    fs::write(&path, fs::read_to_string(&path).unwrap().replacen('{', r#"{"use_rslora": true,"#, 1)).unwrap();
    assert!(refusal(json!({})).contains("`use_rslora` is not supported"));
}

#[test]
fn adapters_whose_start_changed_the_base_are_refused() {
    let (subject, _folder) = trained("qwen3", "auto");
    let path = Path::new(&subject.weights).join("adapter_config.json");
    let mut config: Json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for start in ["pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga", "gaussian"] {
        config["init_lora_weights"] = start.into();
        fs::write(&path, config.to_string()).unwrap();
        let refusal = Subject::load(&subject.weights, json!({}), None).err().map(|error| format!("{error:#}"));
        assert_eq!(refusal.is_some_and(|why| why.contains("`init_lora_weights`")), start != "gaussian", "{start}");
    }
}
