//! `rubrium doctor`, and what a run says of its device.

use std::process::{Command, Output};

use crate::{reference::fixture, support::*};

/// Starts, but is older than torch's CUDA.
const OLD_DRIVER: &str = "
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = 12020; return 0; }
";
const TOO_OLD: &str = "the driver runs CUDA up to 12.2, but torch was built for 13.0";

fn lab() -> Lab {
    let lab = Lab::new(&tasks(1));
    let scenario = format!(
        "run = {{ data = 'tasks.jsonl', steps = 1 }}
        models.policy = {{ type = 'torch', weights = '{}', dtype = 'float32', sampling.max_tokens = 4 }}
        nodes.reasoner = {{ type = 'reasoner', model = 'policy', n = 2 }}
        nodes.reward = {{ type = 'reward', formula = 'samples.index', inputs.samples = 'reasoner' }}
        nodes.learner = {{ type = 'learner', model = 'policy', inputs.answers = 'reward' }}",
        fixture("qwen3")
    );
    lab.write("scenario.toml", &scenario);
    lab
}

/// Whether it succeeded, and all that it printed.
fn outcome(command: &mut Command) -> (bool, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[test]
fn doctor_passes_offline_and_names_what_it_found() {
    let (passed, report) = outcome(lab().command("doctor").env("HF_ENDPOINT", "http://127.0.0.1:9"));
    assert!(passed, "{report}");
    assert_mentions(&report, &["libtorch  2.11.0", "driver", "GPUs", "it compiles for sm_", "NCCL      2."]);
    assert_mentions(&report, &["Python    3.", "A tiny model on the CPU", "All is well"]);
    for check in ["prefill", "decoding", "grammar", "sampling", "gradient", "AdamW", "LoRA", "collectives"] {
        assert_mentions(&report, &[&format!("{check:13} ok")]);
    }
}

#[test]
fn a_gpu_that_cannot_be_used_stops_a_run_unless_it_asks_for_the_cpu() {
    let lab = lab();
    lab.write("driver.c", OLD_DRIVER);
    let compiled = Command::new("cc")
        .args(["-shared", "-fPIC", "driver.c", "-o", "libcuda.so"])
        .current_dir(lab.path(""))
        .status();
    assert!(compiled.unwrap().success());
    let with_driver = |arguments| outcome(lab.command(arguments).env("LD_LIBRARY_PATH", lab.path("")));
    for arguments in ["doctor", "run scenario.toml"] {
        let (passed, printed) = with_driver(arguments);
        assert!(!passed && printed.contains(TOO_OLD), "{printed}");
    }
    let (passed, printed) = with_driver("run scenario.toml --set models.policy.device=cpu");
    assert!(passed && printed.contains("runs on the CPU, in float32"), "{printed}");
}
