//! Each recipe, followed as a reader would: its files are written and its commands are run, straight from its page.

use std::{env, fs, path::Path, process::Command};

use serde_json::{Value as Json, json};

use super::blocks;
use crate::{
    server::{Response, Server},
    support::{Lab, assert_mentions, column},
};

pub const PAGES: [&str; 5] = ["own-tasks.md", "no-rubrics.md", "check-a-judge.md", "not-learning.md", "own-scheme.md"];

/// The address that the pages give for the reader's server.
const URL: &str = "http://localhost:8000/v1";

struct Recipe {
    lab: Lab,
    page: String,
    /// Each command, with all that it printed.
    transcript: Vec<(String, String)>,
    failed: Vec<String>,
}

impl Recipe {
    /// A block is a file if the text before it ends with the file's name and a colon. `swaps` are all that differs from
    /// the page.
    fn follow(name: &str, swaps: &[(&str, &str)]) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/guides").join(name);
        let page = swaps.iter().fold(fs::read_to_string(path).unwrap(), |page, (written, used)| {
            assert_mentions(&page, &[written]);
            page.replace(written, used)
        });
        let binaries = Path::new(env!("CARGO_BIN_EXE_rubrium")).parent().unwrap();
        let search_path = format!("{}:{}", binaries.display(), env::var("PATH").unwrap());
        let (lab, mut transcript, mut failed) = (Lab::new(&[]), Vec::new(), Vec::new());
        for [text, block] in page.split("```").collect::<Vec<_>>().as_chunks().0 {
            let (language, body) = block.split_once('\n').unwrap();
            if language == "sh" {
                for line in body.lines() {
                    let mut shell = Command::new("bash");
                    shell.args(["-c", &format!("exec 2>&1; {line}")]).current_dir(lab.path(""));
                    let output =
                        shell.env("PATH", &search_path).env("XDG_CACHE_HOME", lab.path("cache")).output().unwrap();
                    failed.extend((!output.status.success()).then(|| line.to_owned()));
                    transcript.push((line.to_owned(), String::from_utf8(output.stdout).unwrap()));
                }
            } else if language != "text" {
                let before = text.trim_end().strip_suffix("`:").expect("the text before a file names it");
                lab.write(before.rsplit_once('`').unwrap().1, body);
            }
        }
        Self { lab, page, transcript, failed }
    }

    /// Only the `failing` commands failed, and all the output that the page shows was printed.
    #[track_caller]
    fn assert_as_shown(&self, failing: &[&str]) {
        let all: String = self.transcript.iter().map(|(line, printed)| format!("$ {line}\n{printed}")).collect();
        assert_eq!(self.failed, failing, "{all}");
        assert_mentions(&all, &blocks(&self.page, "text").collect::<Vec<_>>());
    }

    /// By the first command that has these words.
    fn printed(&self, words: &str) -> &str {
        &self.transcript.iter().find(|(line, _)| line.contains(words)).expect(words).1
    }

    fn json(&self, name: &str) -> Json {
        serde_json::from_str(&fs::read_to_string(self.lab.path(name)).unwrap()).unwrap()
    }

    fn metric(&self, run: &str, key: &str) -> Vec<f64> {
        self.lab.lines(&format!("{run}/metrics.jsonl")).iter().filter_map(|step| step[key].as_f64()).collect()
    }
}

#[test]
#[cfg(feature = "torch")]
fn training_on_my_own_tasks_saves_a_trained_model() {
    // Its verdicts differ among a random model's answers, so that there is something to learn.
    let judge = Server::start(|call| Response::verdict(call.prompt().len() % 2 == 0));
    let tiny = crate::reference::fixture("qwen3");
    let swaps = [(URL, judge.url.as_str()), ("Qwen/Qwen3-1.7B", &tiny), ("max_tokens = 512", "max_tokens = 16")];
    let recipe = Recipe::follow("own-tasks.md", &swaps);
    recipe.assert_as_shown(&[]);

    assert_mentions(recipe.printed("validate"), &["is valid", "cuda:0"]);
    assert_mentions(recipe.printed("--dry-run"), &["first prompt", "sample 8"]);
    assert_mentions(recipe.printed("--resume"), &["Held-out score:", "after 2 steps", "runs/mine/model"]);
    let norms = recipe.metric("runs/mine", "learner/grad_norm");
    assert!(norms.len() == 2 && norms.iter().all(|&norm| norm > 0.0), "{norms:?}");
    assert_eq!(recipe.json("runs/mine/results.json")["tasks"], 1);
    for file in ["runs/mine/report.html", "runs/mine/model/adapter_model.safetensors", "merged/model.safetensors"] {
        assert!(recipe.lab.path(file).is_file(), "{file}");
    }
}

#[test]
fn prompts_with_no_rubrics_get_some_and_are_trained_on() {
    let teacher = Server::start(|_| Response::says("+5: It is clear.\n+2: It gives an example.\n-3: It is rude."));
    let recipe = Recipe::follow("no-rubrics.md", &[(URL, &teacher.url), ("run grpo ", "run grpo+simulated ")]);
    recipe.assert_as_shown(&[]);

    let rows = recipe.lab.lines("runs/rubrics/data/rubrics.jsonl");
    assert_eq!(rows.len(), 3);
    assert!(rows.iter().all(|row| column(row["rubric"].as_array().unwrap(), "weight") == json!([5.0, 2.0, -3.0])));
    assert_mentions(recipe.printed("head"), &["It gives an example."]);
    assert_eq!(teacher.calls().iter().filter(|call| call.prompt().contains("an open lattice")).count(), 1);
    assert!(recipe.lab.path("mine/prompts/write-base.j2").is_file());
    assert_eq!(recipe.metric("runs/first", "episodes"), [3.0]);
    assert!(recipe.metric("runs/first", "learner/grad_norm")[0] > 0.0);
}

#[test]
fn a_judge_that_always_says_yes_is_found_out() {
    // It is right only when it is asked for its reasons.
    let judge = Server::start(|call| {
        if call.body["response_format"].is_null() {
            return Response::verdict(true);
        }
        let is_met = !["mentions scattering", "mentions the tilt"].iter().any(|unmet| call.prompt().contains(unmet));
        Response::says(json!({ "reasoning": "I looked.", "verdict": if is_met { "Yes" } else { "No" } }).to_string())
    });
    let recipe = Recipe::follow("check-a-judge.md", &[(URL, &judge.url)]);
    recipe.assert_as_shown(&[]);

    let figures = |run: &str| {
        let results = recipe.json(&format!("runs/{run}/results.json"));
        ["agreement", "on_met", "on_unmet"].map(|name| results["figures"][format!("agreement.{name}")]["value"].clone())
    };
    assert_eq!(figures("1"), [0.75, 1.0, 0.0]);
    assert_eq!(figures("2"), [1.0, 1.0, 1.0]);
    let verdicts = &recipe.lab.lines("runs/2/eval.jsonl")[0]["verdicts"];
    assert_eq!(verdicts["grader"]["rubrics"][0]["reasons"][0][0], "I looked.");
    assert_eq!(verdicts["labels"]["rubrics"][0]["met"], json!([[1.0], [1.0]]));
}

#[test]
fn a_run_that_is_not_learning_says_why_and_learns_once_it_is_fixed() {
    let recipe = Recipe::follow("not-learning.md", &[]);
    recipe.assert_as_shown(&["rubrium run stuck.toml --out runs/stuck"]);

    assert_mentions(recipe.printed("--out runs/stuck"), &["never made a real update"]);
    assert_mentions(recipe.printed("cat "), &["nodes.reasoner.sampling.max_tokens"]);
    let fixed = recipe.printed("--out runs/fixed");
    assert!(!fixed.contains("warning") && !recipe.lab.path("runs/fixed/warnings.txt").exists(), "{fixed}");
    let scores = recipe.metric("runs/fixed", "eval/score");
    assert!(scores[1] > scores[0] + 0.1, "{scores:?}");
    assert_mentions(recipe.printed("sweep"), &["eval/score", "±"]);

    // Every metric that the page's table sends the reader to is logged.
    let rows = recipe.page.lines().filter_map(|line| line.strip_prefix("| ")?.split(" | ").next());
    let keys: Vec<&str> = rows.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(keys.len() >= 6, "{keys:?}");
    keys.iter().for_each(|key| assert!(!recipe.metric("runs/fixed", key).is_empty(), "{key}"));
}

#[test]
fn a_scheme_of_my_own_pays_its_bonuses_and_shows_its_notes() {
    let recipe = Recipe::follow("own-scheme.md", &[]);
    recipe.assert_as_shown(&[]);

    assert_mentions(recipe.printed("--dry-run"), &["| Notes: Rivers carry salt.\n"]);
    assert_mentions(recipe.printed("sweep"), &["grpo+simulated", "rare.toml+simulated", "eval/score", "±"]);
    assert!(recipe.lab.path("runs/rare/report.html").is_file());
    let variants = fs::read_dir(recipe.lab.path("runs/rare")).unwrap().map(|entry| entry.unwrap().file_name());
    let rare = variants.map(|name| name.into_string().unwrap()).find(|name| name.starts_with("rare")).unwrap();
    let episodes = recipe.lab.lines(&format!("runs/rare/{rare}/seed-0/episodes.jsonl"));
    let mut paid = [false; 2];
    for (episode, answer) in episodes.iter().flat_map(|episode| (0..8).map(move |answer| (episode, answer))) {
        let [score, bonus, old] =
            ["score", "rare_score", "old_score"].map(|node| episode["scores"][node][answer].as_f64().unwrap());
        let reward = episode["rewards"]["reward"]["rewards"][answer].as_f64().unwrap();
        assert!((reward - (score + 0.5 * bonus + 0.25 * old)).abs() < 1e-9, "{episode}");
        paid = [paid[0] || bonus > 0.0, paid[1] || old > 0.0];
    }
    assert_eq!(paid, [true; 2]);
}
