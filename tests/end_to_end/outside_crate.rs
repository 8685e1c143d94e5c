//! Swapping roles in TOML, and in a crate outside this workspace.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value as Json, json};

use crate::{
    scripted::NOTES,
    support::{Lab, assert_mentions, column, task, texts, with},
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_toml_example_swaps_a_type_a_model_and_a_prompt() {
    let lab = Lab::new(&[with(task(0), "rubric", Json::Null)]);
    lab.write(
        "scenario.toml",
        &crate::support::SCRIPTED.replace("evorubric", &format!("{ROOT}/examples/toml/scenario.toml")),
    );
    lab.run(&["run.epochs=2"]);
    assert_eq!(texts(&lab.episodes()[1]["rubrics"]["base"][0]["criteria"]), json!(["from step 1 1100"]));
    assert_eq!(lab.load(&[]).unwrap().0.nodes["grade_new"].ports.model.as_deref(), Some("initial"));
    let (_, messages) = NOTES.take().prompts.into_iter().find(|(node, _)| node == "reasoner").unwrap();
    assert_eq!(messages[0].content, "Question 0\n\nAnswer in plain words.");
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn cargo(folder: impl AsRef<Path>, arguments: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(folder).args(arguments.split_whitespace()).arg("--offline");
    // What cargo tells a test about its package would make some build scripts run again.
    let is_ours = |name: &str| ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|start| name.starts_with(start));
    env::vars().filter(|(name, _)| is_ours(name)).for_each(|(name, _)| _ = cargo.env_remove(name));
    cargo
}

/// This workspace's. They turn on features of shared crates, which would otherwise all be compiled again.
fn dev_dependencies() -> String {
    let metadata: Json =
        serde_json::from_str(&output(&mut cargo(ROOT, "metadata --no-deps --format-version 1"))).unwrap();
    let all =
        metadata["packages"].as_array().unwrap().iter().flat_map(|package| package["dependencies"].as_array().unwrap());
    let mut merged = BTreeMap::<&str, (&Json, bool, Vec<&Json>)>::new();
    for dependency in all.filter(|dependency| dependency["kind"] == "dev" && dependency["path"].is_null()) {
        let entry =
            merged.entry(dependency["name"].as_str().unwrap()).or_insert((&dependency["req"], false, Vec::new()));
        entry.1 |= dependency["uses_default_features"] == true;
        entry.2.extend(dependency["features"].as_array().unwrap());
    }
    let line = |(name, (version, default, features))| {
        format!("{name} = {{ version = {version}, default-features = {default}, features = {} }}\n", json!(features))
    };
    merged.into_iter().map(line).collect()
}

/// Builds a copy of the example, with this workspace's lock file and in its target folder.
fn build_example() -> PathBuf {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let (example, copy) = (Path::new(ROOT).join("examples/rust"), scratch.join("outside_crate"));
    let write = |name: &str, text: String| {
        fs::create_dir_all(copy.join(name).parent().unwrap()).unwrap();
        if fs::read_to_string(copy.join(name)).ok().as_ref() != Some(&text) {
            fs::write(copy.join(name), text).unwrap();
        }
    };
    let read = |name: &str| fs::read_to_string(example.join(name)).unwrap();
    ["build.rs", "src/main.rs", "src/role.rs", "src/policy.rs"].into_iter().for_each(|name| write(name, read(name)));
    let manifest = read("Cargo.toml").replace("\"../..\"", &json!(ROOT).to_string());
    write("Cargo.toml", format!("{manifest}[dev-dependencies]\n{}", dev_dependencies()));
    write("Cargo.lock", read("../../Cargo.lock"));
    // A test target is what makes cargo count the dev-dependencies.
    write("tests/empty.rs", String::new());

    let mut build = cargo(&copy, "test --no-run --test empty --message-format json-render-diagnostics");
    // With this test's own profile and features, whose dependencies are already compiled.
    build.args((!cfg!(debug_assertions)).then_some("--release"));
    build.args((!cfg!(feature = "torch")).then_some("--no-default-features"));
    // Cargo compiles a path dependency anew for each workspace, so these are left unoptimised.
    for package in ["my-rubrium", "rubrium", "rubrium-actors", "rubrium-roles", "rubrium-policies"] {
        build.arg(format!("--config=profile.release.package.{package}.opt-level=0"));
    }
    let messages = output(build.env("CARGO_TARGET_DIR", scratch.parent().unwrap()));
    let messages: Vec<Json> = messages.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let compiled = messages.iter().filter(|message| message["fresh"] == false).map(|message| &message["package_id"]);
    let again: Vec<_> = compiled.filter(|id| !id.as_str().unwrap().starts_with("path+")).collect();
    assert!(again.is_empty(), "these were compiled a second time, which slows every cold build: {again:?}");
    let binary = messages.iter().find(|message| message["target"]["kind"] == json!(["bin"])).unwrap();
    binary["executable"].as_str().unwrap().into()
}

#[test]
fn an_outside_crate_gets_the_whole_command_line_with_its_own_role_and_policy() {
    let (binary, lab) = (build_example(), Lab::new(&[]));
    // Without the search path that cargo sets, it must find libtorch by itself.
    let run = |arguments: &[&str]| {
        output(Command::new(&binary).args(arguments).current_dir(lab.path("")).env_remove("LD_LIBRARY_PATH"))
    };
    assert_mentions(&run(&["list"]), &["brevity", "parrot", "torch", "evorubric"]);
    run(&["run", &format!("{ROOT}/examples/rust/scenario.toml"), "--out", "run"]);
    let episode = &lab.lines("run/eval.jsonl")[0];
    assert_eq!(column(episode["answers"].as_array().unwrap(), "text"), json!(["Why", "Why is", "Why is the"]));
    assert_eq!(lab.metrics()[0]["eval/score"], 0.75);
}
