//! The scenarios, commands and links in the README and the manual.

mod recipes;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::json;

use crate::{
    memory::cache_configs,
    support::{Lab, assert_mentions},
};

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let paths = files_under(&root.join("docs")).into_iter().chain([root.join("README.md")]);
    let paths = paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// Any other block is a part of a scenario, and need only be TOML.
fn is_whole(block: &str) -> bool {
    (block.contains("extends = ") || block.starts_with("[run]")) && !block.contains("{ file = ")
}

#[test]
fn every_scenario_is_valid() {
    let (lab, pages) = (Lab::new(&[]), pages());
    let all: Vec<&str> = pages.iter().flat_map(|(_, page)| blocks(page, "toml")).collect();
    assert!(all.iter().filter(|block| is_whole(block)).count() >= 10);
    lab.write("library/owls.txt", "Owls hoot.");
    for block in all {
        block.parse::<toml::Table>().unwrap();
        if is_whole(block) {
            lab.write("example.toml", block);
            assert_mentions(&lab.rubrium("validate example.toml"), &["is valid"]);
        }
    }
}

/// As a shell would split them, without the command's own name.
fn words(line: &str) -> Vec<String> {
    let arguments = line.strip_prefix("rubrium").unwrap();
    let split = Command::new("bash").arg("-c").arg(format!("printf '%s\\n' {arguments}")).output().unwrap();
    String::from_utf8(split.stdout)
        .unwrap()
        .lines()
        .map(|word| word.replace("=URL", "=http://localhost:1/v1"))
        .collect()
}

/// A command that would train is checked as far as it can be without its models, on stand-ins for the reader's files.
/// The recipes' commands are really run.
#[test]
#[cfg_attr(not(feature = "torch"), ignore = "needs libtorch")]
fn every_command_is_accepted() {
    let rubric = json!([{ "text": "It is short.", "check": "max_words(9)", "weight": 1 }]);
    let task = |n| json!({ "prompt": format!("Why {n}?"), "rubric": rubric, "passages": ["So."], "ground_truth": "1" });
    let (lab, mut checked) = (Lab::new(&(0..40).map(task).collect::<Vec<_>>()), 0);
    cache_configs(&lab);
    for (_, page) in pages().into_iter().filter(|(path, _)| !recipes::PAGES.iter().any(|name| path.ends_with(name))) {
        let scenario = blocks(&page, "toml").filter(|block| is_whole(block)).last().unwrap_or("extends = 'simulate'");
        let script = blocks(&page, "sh").collect::<String>().replace("\\\n", "");
        for line in script.lines().filter(|line| line.starts_with("rubrium ")) {
            let mut words = words(line);
            let succeeds = |words: &[String], more: &[&str]| {
                let output = lab
                    .command("")
                    .env("HF_HUB_CACHE", lab.path("hub"))
                    .env("HF_HUB_OFFLINE", "1")
                    .args(words)
                    .args(more)
                    .output()
                    .unwrap();
                assert!(output.status.success(), "{line}\n{}", String::from_utf8_lossy(&output.stderr));
            };
            // Help is given only once all before it has been parsed.
            succeeds(&words, &["--help"]);
            for n in 1..words.len() {
                if words[n - 1] == "--data" {
                    words[n] = "tasks.jsonl".into();
                } else if let Some((name, _)) = words[n].split_once(".toml") {
                    lab.write(&format!("{name}.toml"), &format!("{scenario}\n# {name}"));
                }
            }
            match words[0].as_str() {
                "run" => {
                    words.iter().position(|word| word == "--out").map(|n| words.drain(n..n + 2).count());
                    words.retain(|word| word != "--dry-run" && word != "--resume");
                    words[0] = "validate".into();
                    succeeds(&words, &[]);
                }
                "sweep" => succeeds(&words, &["--dry-run"]),
                "list" | "graph" | "validate" => succeeds(&words, &[]),
                _ => {}
            }
            checked += 1;
        }
    }
    assert!(checked >= 30, "{checked}");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches(['#', ' ']).chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    for (path, page) in pages() {
        let links = page.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            let is_there =
                if heading.is_empty() { target.exists() } else { fs::read_to_string(target).is_ok_and(has_heading) };
            assert!(is_there, "{}: {link}", path.display());
        }
    }
}

#[test]
fn the_readme_links_to_every_page() {
    let (root, mut pages) = (Path::new(env!("CARGO_MANIFEST_DIR")), pages());
    let (_, readme) = pages.pop().unwrap();
    for (path, _) in pages {
        assert_mentions(&readme, &[&format!("]({})", path.strip_prefix(root).unwrap().display())]);
    }
}
