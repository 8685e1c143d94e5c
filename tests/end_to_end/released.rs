//! Run folders that released versions have left in `tests/fixtures`, which every later version must open.

use std::{fs, path::Path, process::Command};

use serde_json::json;

use crate::{
    reference::ask,
    report::report,
    support::{Lab, assert_mentions},
};

/// Each run's scenario file, and its folders that were stopped and that end last.
const RUNS: [(&str, &str, [&str; 2]); 4] = [
    ("simulated", "scenario.toml", ["simulated"; 2]),
    ("full", "scenario.toml", ["full"; 2]),
    ("lora", "scenario.toml", ["lora"; 2]),
    ("phases", "phases.toml", ["phases/train", "phases/imitate"]),
];

/// A copy of each version's files.
pub fn releases() -> Vec<Lab> {
    let fixtures = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")).unwrap();
    let copy = |release: &Path| {
        let lab = Lab::new(&[]);
        assert!(Command::new("cp").arg("-r").arg(release.join(".")).arg(lab.path("")).status().unwrap().success());
        lab
    };
    let paths = fixtures.map(|entry| entry.unwrap().path()).filter(|path| path.join("tasks.jsonl").exists());
    let labs: Vec<Lab> = paths.map(|path| copy(&path)).collect();
    assert!(!labs.is_empty());
    labs
}

/// So a default that has changed in the code is found too, though no scenario file shows it.
#[track_caller]
fn assert_ends_as_its_release_did(lab: &Lab, run: &str, last: &str) {
    let (found, expected) = (lab.lines(&format!("{last}/metrics.jsonl")), lab.lines(&format!("{run}.jsonl")));
    assert_eq!(found.len(), expected.len(), "{run}");
    for (found, expected) in found.iter().zip(&expected) {
        for (name, expected) in expected.as_object().unwrap().iter().filter(|(name, _)| !name.ends_with("seconds")) {
            let [found, expected] = [&found[name], expected].map(|value| value.as_f64().expect(name));
            assert!((found - expected).abs() < 1e-3 * (1.0 + expected.abs()), "{run}, {name}: {found}, not {expected}");
        }
    }
}

/// The arguments of the command that ends a refusal.
fn advised(refusal: &str) -> &str {
    refusal.split_once("\n  rubrium ").expect(refusal).1.trim()
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn each_run_resumes_from_its_own_scenario_as_its_release_would_have() {
    for lab in releases() {
        for (run, scenario, [stopped, last]) in RUNS {
            let episodes = || fs::read(lab.path(stopped).join("episodes.jsonl")).unwrap();
            let before = episodes();
            lab.rubrium(&format!("run {run}/{scenario} --out {run} --resume"));
            assert!(episodes().starts_with(&before) && episodes().len() > before.len(), "{run}");
            assert_ends_as_its_release_did(&lab, run, last);
        }
    }
}

#[test]
fn each_run_is_reported_on() {
    for lab in releases() {
        for (run, ..) in RUNS {
            let page = report(&lab, run);
            assert_mentions(&page["runs"].to_string(), &["learner/loss", "answer_reward/mean"]);
        }
    }
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn each_run_is_exported() {
    for lab in releases() {
        let logits = |model: &str| {
            fs::read(ask::<String>("logits", json!({ "model": lab.path(model), "tokens": [5, 90, 17] }))).unwrap()
        };
        for (n, arguments) in ["full", "lora --merge", "phases/train"].into_iter().enumerate() {
            lab.rubrium(&format!("export {arguments} --out exported-{n}"));
            assert!(logits(&format!("exported-{n}")) != logits("model"), "{arguments}");
        }
        lab.rubrium("export lora --out adapters");
        assert!(lab.path("adapters/adapter_model.safetensors").exists());
    }
}

#[test]
fn a_run_whose_built_in_has_changed_is_refused_with_the_command_that_resumes_it() {
    // The first stands for a default that has changed, and the second for a setting that no longer suits one.
    for setting in ["models.judge.error_rate=0.25", "models.judge.gone=1"] {
        for lab in releases() {
            let refusal = lab.rubrium_fails(&format!("run simulate --set {setting} --out simulated --resume"));
            assert_mentions(&refusal, &[setting.split_once('=').unwrap().0]);
            assert_eq!(advised(&refusal), "run simulated/scenario.toml --out simulated --resume");
            lab.rubrium(advised(&refusal));
            assert_ends_as_its_release_did(&lab, "simulated", "simulated");
        }
    }
}

#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn a_phase_that_has_begun_outlasts_a_change_to_the_built_in_that_it_extends() {
    for lab in releases() {
        lab.write(
            "changed.toml",
            "extends = 'evorubric-small'\nnodes.learner.clip = [0.5, 2]\nmodels.policy.lora.rank = 2",
        );
        let phases = fs::read_to_string(lab.path("phases/phases.toml")).unwrap();
        let phases = phases.replace("builtin:evorubric-small.toml", lab.path("changed.toml").to_str().unwrap());
        ["scenario.toml", "phases/phases.toml"].iter().for_each(|name| lab.write(name, &phases));

        let refusal = lab.rubrium_fails("run scenario.toml --out phases --resume");
        assert_mentions(&refusal, &["nodes.learner.clip"]);
        let another = format!("{} --set phases.train.run.seed=1", advised(&refusal));
        assert_mentions(&lab.rubrium_fails(&another), &["differs from the run's in run.seed\n"]);
        lab.rubrium(advised(&refusal));
        assert_ends_as_its_release_did(&lab, "phases", "phases/imitate");
    }
}
