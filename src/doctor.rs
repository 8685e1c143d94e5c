//! `rubrium doctor`: what this machine has, and whether each of its devices computes rightly.

use std::{env, process::Command};

use anyhow::{Context, Result, ensure};
use rubrium_policies::torch::doctor::{examine_devices, facts};
use rubrium_roles::default_interpreter;

/// The variables that change which devices and libraries are found. None holds a secret.
const VARIABLES: [&str; 5] = ["CUDA_", "NCCL_", "TORCH_", "PYTORCH_", "LD_LIBRARY_PATH"];

/// It prints as it goes, so that a crash in a library leaves the lines before it.
pub fn run() -> Result<String> {
    let mut failures = 0;
    println!("{:9} {}", "Rubrium", env!("CARGO_PKG_VERSION"));
    for (name, fact) in facts() {
        failures += usize::from(fact.is_err());
        println!("{name:9} {}", fact.unwrap_or_else(|error| format!("UNUSABLE: {error:#}")));
    }
    println!(
        "{:9} {}",
        "Python",
        python().unwrap_or_else(|error| format!("none, so Python roles can't run: {error:#}"))
    );
    for (name, value) in
        env::vars_os().filter(|(name, _)| VARIABLES.iter().any(|start| name.to_string_lossy().starts_with(start)))
    {
        println!("{:9} {}={value:?}", "set", name.display());
    }
    for (device, findings) in examine_devices() {
        println!("\nA tiny model on {device}");
        match findings {
            Ok(findings) => {
                findings.iter().for_each(|finding| println!("  {finding}"));
                failures += findings.iter().filter(|finding| !finding.passes()).count();
            }
            Err(error) => {
                println!("  UNUSABLE: {error:#}");
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} of these failed. A bug report needs all that is printed above");
    Ok("\nAll is well.\n".into())
}

fn python() -> Result<String> {
    let interpreter = default_interpreter();
    let script = "import platform, sys; print(platform.python_version(), sys.executable, sep=', in ')";
    let output = Command::new(&interpreter)
        .args(["-c", script])
        .output()
        .with_context(|| format!("can't start {interpreter}"))?;
    ensure!(output.status.success(), "{interpreter} fails: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}
