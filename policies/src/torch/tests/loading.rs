use std::fs;

use futures::executor::block_on;

use super::*;
use crate::torch::{
    device::{Compute, DeviceChoice, KernelChoice},
    doctor,
    model::ModelSource,
};

fn assert_logits_match(subject: &Subject, weights: &str, tokens: &[u32]) {
    let difference = largest_difference(&subject.logits(tokens), &reference_logits(weights, tokens));
    println!("{weights}: logits differ by at most {difference:.1e}");
    assert!(difference < 1e-4, "{weights}: {difference}");
}

fn arbitrary_tokens() -> Vec<u32> {
    (0..300).map(|n| (n * n * 7 + n) % 352).collect()
}

/// A copy of a fixture with its config changed.
pub fn edited(name: &str, changes: Json) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(fixture(name)).unwrap().flatten() {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let path = copy.path().join("config.json");
    let mut config: Json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(path, config.to_string()).unwrap();
    copy
}

#[test]
fn logits_match_transformers_in_every_architecture_and_layout() {
    for (name, subject) in Subject::each() {
        assert!(Path::new(&subject.weights).join("model.safetensors.index.json").exists(), "{name} is not sharded");
        assert_logits_match(&subject, &subject.weights, &arbitrary_tokens());
    }
}

#[test]
fn a_real_model_from_the_hub_matches_transformers() {
    let subject = Subject::load(SMOLLM, json!({}), None).unwrap();
    let messages = [ChatMessage::new("user", "What is 12 + 30?  Réponds en un mot.\n")];
    let prompt = subject.policy.chat.prompt_after(&messages, &[], Opening::Open(None), None).unwrap().ids;
    assert_eq!(*prompt, ask::<Vec<u32>>("prompt", json!({ "model": SMOLLM, "messages": messages, "thinking": null })));

    // Thirty trained layers, with logits up to 40, put transformers' own single precision nearly 1e-4 from the truth.
    // So both are measured against its double precision.
    let exact: String = ask("exact_logits", json!({ "model": SMOLLM, "tokens": prompt }));
    let exact = Tensor::read_safetensors(exact).unwrap().remove(0).1;
    let ours = largest_difference(&subject.logits(&prompt), &exact);
    let theirs = largest_difference(&reference_logits(SMOLLM, &prompt), &exact);
    println!("from double precision, our logits differ by {ours:.1e} and transformers' by {theirs:.1e}");
    assert!(ours < theirs + 1e-4, "{ours} against {theirs}");
}

#[test]
fn transformers_loads_a_trained_model_and_agrees_with_it() {
    for name in ARCHITECTURES {
        let (subject, folder) = (Subject::new(name), tempfile::tempdir().unwrap());
        let before = subject.logits(&arbitrary_tokens());
        subject.learn(&subject.rollout(), OPTIMISER);
        subject.wait(subject.policy.save(folder.path())).unwrap();
        assert!(largest_difference(&before, &subject.logits(&arbitrary_tokens())) > 0.01);
        assert_logits_match(&subject, folder.path().join("model").to_str().unwrap(), &arbitrary_tokens());
    }
}

#[test]
fn a_model_that_cannot_be_run_is_refused_by_name() {
    let cases = [
        (json!({ "model_type": "gemma3" }), "gemma3"),
        (json!({ "num_hidden_layers": 3 }), "`model.layers.2.input_layernorm.weight` is missing"),
        (json!({ "tie_word_embeddings": false }), "`lm_head.weight` is missing"),
        (json!({ "intermediate_size": 81 }), "`model.layers.0.mlp.gate_proj.weight` has the shape [80, 48]"),
        (json!({ "rope_parameters": { "rope_type": "longrope" } }), "longrope"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial rotation"),
        (json!({ "num_hidden_layers": 1_000_000 }), "at most 2048"),
        (json!({ "quantization_config": {} }), "quantised"),
    ];
    for (changes, expected) in cases {
        let folder = edited("llama", changes);
        let error = Subject::load(folder.path().to_str().unwrap(), json!({}), None).err().unwrap();
        assert!(format!("{error:#}").contains(expected), "{error:#}");
    }
}

#[test]
fn the_check_before_a_run_on_a_gpu_passes_for_each_kind_of_block() {
    let granite = json!({
        "embedding_multiplier": 12, "attention_multiplier": 0.015625, "residual_multiplier": 0.22, "logits_scaling": 6,
        "head_dim": 64, "tie_word_embeddings": true,
    });
    let gemma = json!({ "head_dim": 256, "query_pre_attn_scalar": 256 });
    let wide = json!({ "head_dim": 128 });
    let cases = [
        ("smollm3", &wide),
        ("olmo3", &wide),
        ("qwen3-moe", &wide),
        ("phi4-mini", &json!({})),
        ("granitemoe", &granite),
        ("gemma3", &gemma),
    ];
    let compute = Compute {
        int8: false,
        device: DeviceChoice::Auto.resolve(0).unwrap(),
        kind: Kind::BFloat16,
        kernels: KernelChoice::Libtorch,
    };
    let refusal = |(name, published): (&str, &Json)| {
        let source = block_on(ModelSource::in_folder(edited(name, published.clone()).path(), None)).unwrap();
        doctor::check(&source, compute).err().map(|error| format!("{name}: {error:#}"))
    };
    assert_eq!(Vec::from_iter(cases.into_iter().filter_map(refusal)), [""; 0]);
}

#[test]
fn asking_for_a_gpu_that_is_not_there_is_an_error() {
    let error = Subject::load(&fixture("llama"), json!({ "device": "cuda:99" }), None).err().unwrap();
    assert!(error.to_string().contains("cuda:99"), "{error}");
}

#[test]
fn a_stored_head_is_tied_only_if_it_equals_the_embedding_as_in_transformers() {
    for (scale, keep_embedding, is_tied) in [(0.5, true, false), (1.0, true, true), (0.5, false, true)] {
        let (folder, saved) = (edited("llama", json!({})), tempfile::tempdir().unwrap());
        let model = folder.path().to_str().unwrap();
        ask::<()>("store_head", json!({ "model": model, "scale": scale, "keep_embedding": keep_embedding }));
        let subject = Subject::load(model, json!({}), None).unwrap();
        assert_logits_match(&subject, model, &arbitrary_tokens());

        subject.wait(subject.policy.save(saved.path())).unwrap();
        assert_logits_match(&subject, saved.path().join("model").to_str().unwrap(), &arbitrary_tokens());
        let config: Json = serde_json::from_slice(&fs::read(saved.path().join("model/config.json")).unwrap()).unwrap();
        assert_eq!(config["tie_word_embeddings"], is_tied);
    }
}
