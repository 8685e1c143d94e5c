//! What a build without the feature `torch` says where libtorch is needed. The other modules test what it still does.

use std::process::Command;

use crate::{
    released::releases,
    support::{Lab, assert_mentions, tasks},
};

const CAUSE_AND_REMEDIES: [&str; 4] = ["built without libtorch", "make build", "type=openai", "+simulated"];

#[test]
fn the_binary_links_no_torch() {
    let output = Command::new("ldd").arg(env!("CARGO_BIN_EXE_rubrium")).output().unwrap();
    let libraries = String::from_utf8(output.stdout).unwrap();
    assert_mentions(&libraries, &["libc.so"]);
    assert!(!libraries.contains("libtorch") && !libraries.contains("libc10"), "{libraries}");
}

#[test]
fn a_torch_model_that_is_used_is_refused_with_the_cause_and_the_remedies() {
    let lab = Lab::new(&tasks(1));
    lab.write("responses.jsonl", r#"{ "id": "0", "response": "Yes." }"#);
    for (arguments, model) in [
        ("run demo", "`policy`"),
        ("run demo --dry-run", "`policy`"),
        ("run simulate --set models.judge.type=torch --set models.judge.weights=./judge", "`judge`"),
        ("validate grpo --gpu-memory 80 --gpus 8", "`policy`"),
        ("grade --data tasks.jsonl --responses responses.jsonl --judge ./judge", "`judge`"),
    ] {
        let error = lab.rubrium_fails(arguments);
        assert_mentions(&error, &[model]);
        assert_mentions(&error, &CAUSE_AND_REMEDIES);
    }
}

#[test]
fn a_later_phases_torch_model_is_refused_before_the_first_phase_runs() {
    let lab = Lab::new(&[]);
    let phases = "phases.first.extends = 'simulate'\nphases.second.extends = 'demo'";
    lab.write("scenario.toml", phases);
    assert_mentions(&lab.rubrium_fails("run scenario.toml --out run"), &["phase `second`", "built without libtorch"]);
    assert!(!lab.path("run").exists());
}

#[test]
fn validate_notes_a_torch_model_only_if_it_is_used() {
    let lab = Lab::new(&[]);
    assert_mentions(&lab.rubrium("validate demo"), &["is valid", "unchecked", "built without libtorch"]);
    let unused = "--set models.spare={type='torch',weights='./absent'}";
    assert!(!lab.rubrium(&format!("validate grpo+simulated {unused}")).contains("torch"));
    lab.rubrium(&format!("run grpo+simulated {unused} --set run={{steps=1,batch=2}}"));
}

#[test]
fn doctor_and_list_say_that_libtorch_is_absent() {
    let lab = Lab::new(&[]);
    assert_mentions(&lab.rubrium("doctor"), &["libtorch  none: built without", "Python    3.", "All is well"]);
    assert_mentions(&lab.rubrium("list"), &["Not in this build"]);
}

#[test]
fn several_ranks_are_refused_and_one_runs() {
    let lab = Lab::new(&[]);
    for variable in ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let run = |size| lab.command("run grpo+simulated --set run={steps=1,batch=2}").env(variable, size).output();
        let refused = run("2").unwrap();
        assert!(!refused.status.success());
        assert_mentions(&String::from_utf8_lossy(&refused.stderr), &[&format!("{variable} is 2"), "single process"]);
        assert!(run("1").unwrap().status.success());
    }
}

#[test]
fn export_copies_adapters_but_cannot_merge_them() {
    for lab in releases() {
        lab.rubrium("export lora --out adapters");
        assert!(lab.path("adapters/adapter_model.safetensors").exists());
        assert_mentions(&lab.rubrium_fails("export lora --merge --out merged"), &["needs libtorch", "peft"]);
        assert!(!lab.path("merged").exists());
    }
}
