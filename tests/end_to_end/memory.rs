//! The memory plan for stated GPUs, from the models' configs alone.

use serde_json::json;

use crate::support::{Lab, assert_mentions};

/// Puts the config of each model that the papers' scenarios name in the lab's cache of the Hub, and no weights.
pub fn cache_configs(lab: &Lab) {
    let models = [
        ("Qwen3-1.7B", "qwen3", [151_936, 2048, 6144, 28, 16, 40_960]),
        ("Qwen3-8B", "qwen3", [151_936, 4096, 12_288, 36, 32, 40_960]),
        ("Qwen3-8B-Base", "qwen3", [151_936, 4096, 12_288, 36, 32, 32_768]),
        ("Qwen3-14B", "qwen3", [151_936, 5120, 17_408, 40, 40, 40_960]),
        ("Qwen2.5-14B-Instruct", "qwen2", [152_064, 5120, 13_824, 48, 40, 32_768]),
    ];
    for (name, architecture, [vocabulary, width, mlp_width, layers, heads, context]) in models {
        let config = json!({
            "model_type": architecture, "vocab_size": vocabulary, "hidden_size": width, "intermediate_size": mlp_width,
            "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": 8,
            "max_position_embeddings": context, "tie_word_embeddings": name == "Qwen3-1.7B",
        });
        let (folder, commit) = (format!("hub/models--Qwen--{name}"), "0".repeat(40));
        lab.write(&format!("{folder}/refs/main"), &commit);
        lab.write(&format!("{folder}/snapshots/{commit}/config.json"), &config.to_string());
    }
}

fn lab() -> Lab {
    let lab = Lab::new(&[]);
    cache_configs(&lab);
    lab
}

/// What `validate` prints: the plan, or else why it fails.
fn validate(lab: &Lab, arguments: &str) -> Result<String, String> {
    let output = lab.command(&format!("validate {arguments}")).env("HF_HUB_CACHE", lab.path("hub")).output().unwrap();
    let [plan, error] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    if output.status.success() { Ok(plan) } else { Err(error) }
}

/// The number that follows each `label`.
fn numbers(text: &str, label: &str) -> Vec<f64> {
    text.split(label).skip(1).map(|rest| rest.split([' ', ',', '\n']).next().unwrap().parse().unwrap()).collect()
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn every_papers_scenario_fits_one_card_with_adapters_and_eight_in_full() {
    let lab = lab();
    let papers = ["evorubric", "think-with-rubrics", "grounded-rubrics", "dr-tulu", "rar", "rlcer", "ruscarl", "grpo"];
    let (scenarios, mut planned) = (lab.registry.scenarios(), 0);
    for (name, _) in scenarios.iter().filter(|(name, _)| !name.contains("-small") && !name.ends_with("-lora")) {
        let Some(paper) = papers.iter().find(|paper| name.starts_with(*paper)) else { continue };
        let adapters = match *paper {
            "think-with-rubrics" => "think-with-rubrics-lora",
            "grounded-rubrics" => "grounded-rubrics-lora",
            _ => "lora",
        };
        // A GiB short of the cards, which leaves that for NCCL.
        for run in [format!("{name}+{adapters} --gpu-memory 79"), format!("{name} --gpu-memory 79 --gpus 8")] {
            let plan = validate(&lab, &run).unwrap_or_else(|error| panic!("{run}: {error}"));
            assert_mentions(&plan, &["on cuda:0", "`policy`"]);
        }
        planned += 1;
    }
    assert!(planned >= 25, "{planned}");
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn the_plan_gives_each_models_bytes_and_sizes() {
    let plan = validate(&lab(), "evorubric --gpu-memory 80 --gpus 8").unwrap();
    // 8.19 billion weights: 2 bytes each, and an eighth of 16 more, with the rest of the two ends' gradients.
    let models = ["`policy`: 16.4 GB of weights, 20.7 GB for", "`initial`: 16.4 GB of", "`judge`: 0.0 GB of weights"];
    assert_mentions(&plan, &models);
    assert_mentions(&plan, &["evorubric is valid", "may use 76.3 GB of the 84.8 GB"]);
    let parts: f64 = ["`: ", "weights, ", "them, and "].iter().flat_map(|label| numbers(&plan, label)).sum();
    assert!((parts - numbers(&plan, "need about ")[0]).abs() < 0.3, "{plan}");
    // The judge reads an answer of the full length.
    let cached = numbers(&plan, "cache_tokens = ");
    assert!(cached[0] >= 20_480.0 && cached[2] >= 1024.0 + 8192.0, "{plan}");
    assert_eq!(numbers(&plan, "pass_tokens = ")[0], 16_384.0);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn a_plan_that_does_not_fit_fails_as_a_run_does_and_names_every_phase() {
    let lab = lab();
    let refusal = validate(&lab, "think-with-rubrics --gpu-memory 80").unwrap_err();
    assert_mentions(&refusal, &["phase `warm-up`", "phase `rl`", "131.0 GB for training", "lora = ", "torchrun"]);
    assert!(!refusal.contains("phase `label`"), "{refusal}");

    let on_the_cpu = "grpo --set models.policy={device='cpu',memory_gb=40} \
                      --set remove=['nodes.grader.model'] --data builtin:data/demo-train.jsonl";
    let run = lab.command(&format!("run {on_the_cpu}")).env("HF_HUB_CACHE", lab.path("hub")).output().unwrap();
    let refusal = validate(&lab, &format!("{on_the_cpu} --gpu-memory 80")).unwrap_err();
    assert_mentions(&refusal, &["on the CPU"]);
    assert_mentions(&String::from_utf8(run.stderr).unwrap(), &[&refusal]);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn a_later_phase_is_planned_with_the_adapters_that_an_earlier_one_trains() {
    let adapters = "--set phases.warm-up.models.policy.lora.rank=16";
    let plan = validate(&lab(), &format!("think-with-rubrics {adapters} --gpu-memory 80")).unwrap();
    assert_mentions(plan.split("/rl is valid").nth(1).unwrap(), &["`policy`: 16.4 GB of weights, 0.8 GB for"]);
    assert_mentions(&plan, &["no model is local"]);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn a_model_keeps_the_device_and_the_type_that_it_names() {
    let judge = "--set models.judge={device='cuda:1',dtype='float32'}";
    let plan = validate(&lab(), &format!("evorubric+lora {judge} --gpu-memory 80")).unwrap();
    assert_mentions(plan.split("on cuda:1").nth(1).unwrap(), &["`judge`: 32.8 GB of weights"]);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn the_estimate_takes_the_longest_sequence_that_any_node_asks_for() {
    let lab = lab();
    // On a card this small each model is refused, with the length that it was counted at.
    let lengths = |settings: &str| {
        let settings: String = settings.split_whitespace().map(|setting| format!(" --set {setting}")).collect();
        numbers(&validate(&lab, &format!("evorubric --gpu-memory 2{settings}")).unwrap_err(), "which allow ")
    };
    let [policy, initial, judge] = [12_288.0 + 8192.0, 1024.0 + 8192.0, 1024.0 + 8192.0 + 1024.0];
    assert_eq!(lengths(""), [policy, initial, judge]);
    assert_eq!(lengths("nodes.reasoner.sampling.max_tokens=9192"), [policy + 1000.0, initial, judge + 1000.0]);
    assert_eq!(lengths("nodes.generator.sampling.max_prompt_tokens=13288"), [policy + 1000.0, initial, judge]);
    let shorter = "nodes.reasoner.sampling.max_tokens=7192 nodes.generator.sampling.max_tokens=6192";
    assert_eq!(lengths(shorter), [policy - 1000.0, initial, judge - 1000.0]);
    assert_eq!(lengths("nodes.reasoner.sampling.max_tokens=99999")[0], 40_960.0);

    // `[eval]` counts once it runs, and only for answers.
    assert_eq!(lengths("eval.sampling.max_tokens=9192"), [policy, initial, judge]);
    let evaluated = "eval={split=0.5,sampling.max_tokens=9192}";
    assert_eq!(lengths(evaluated), [policy + 1000.0, initial, judge + 1000.0]);
    // A reference scores the policy's sequences.
    assert_eq!(lengths("nodes.learner.kl={model='initial',weight=0.1}"), [policy, policy, judge]);
}

#[test]
fn gpus_that_cannot_be_are_refused() {
    let lab = lab();
    for size in ["0", "-80", "NaN", "inf", "80GB", "85000000000"] {
        assert_mentions(&validate(&lab, &format!("grpo --gpu-memory {size}")).unwrap_err(), &["a number of GiB"]);
    }
    for count in ["0", "-1", "1.5"] {
        let refusal = validate(&lab, &format!("grpo --gpu-memory 80 --gpus {count}")).unwrap_err();
        assert_mentions(&refusal, &["--gpus", "a whole number above 0"]);
    }
    assert_mentions(&validate(&lab, "grpo --gpus 8").unwrap_err(), &["required", "--gpu-memory"]);
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn without_a_stated_gpu_no_config_is_read() {
    let (lab, absent) = (lab(), "grpo --set models.policy.weights=./absent");
    assert_eq!(validate(&lab, absent).unwrap(), "grpo is valid: 6 nodes, no data given\n");
    assert_mentions(&validate(&lab, &format!("{absent} --gpu-memory 80")).unwrap_err(), &["`policy`", "not a folder"]);
}
