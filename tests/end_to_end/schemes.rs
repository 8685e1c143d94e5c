//! Every built-in scheme, end to end with scripted models, against rewards worked out by hand.

mod evorubric;
mod grounded;
mod others;
mod phases;
mod self_play;
mod think_with_rubrics;

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Value as Json, json};

fn rubric(criteria: &[(i32, &str)]) -> Json {
    criteria.iter().map(|(weight, text)| json!({ "text": text, "weight": weight })).collect()
}

fn files(path: &Path) -> Vec<(String, String)> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![(path.display().to_string(), fs::read_to_string(path).unwrap_or_default())],
    }
}

#[test]
fn no_scheme_is_named_in_the_source() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let sources =
        ["src", "actors/src", "roles/src", "policies/src"].iter().flat_map(|folder| files(&root.join(folder)));
    for (path, text) in sources.filter(|(path, _)| path.ends_with(".rs") && !path.contains("tests")) {
        let code = text
            .split("#[cfg(test)]\nmod tests {")
            .next()
            .unwrap()
            .lines()
            .filter(|line| !line.trim().starts_with("//"));
        let letters: String = code.flat_map(str::chars).filter(char::is_ascii_alphabetic).collect();
        for scheme in [
            "evorubric",
            "thinkwithrubrics",
            "groundedrubrics",
            "drtulu",
            "rlcer",
            "ruscarl",
            "multiagentevolve",
            "selfrewarding",
            "rubricarm",
            "critiquerevise",
        ] {
            assert!(!letters.to_lowercase().contains(scheme), "{path} names {scheme}");
        }
    }
}

#[test]
fn every_built_in_is_run_by_some_test() {
    let tests: String =
        files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests")).into_iter().map(|(_, text)| text).collect();
    let words: BTreeSet<&str> = tests.split(|c: char| !c.is_alphanumeric() && c != '-').collect();
    let registry = rubrium::registry();
    let names = registry.scenarios().into_iter().chain(registry.overlays()).map(|(name, _)| name);
    assert_eq!(names.filter(|name| !words.contains(name)).collect::<Vec<_>>(), [""; 0]);
}
