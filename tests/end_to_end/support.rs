//! A scratch folder to run scenarios in.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
};

use anyhow::Result;
use rubrium::{
    Registry,
    checkpoint::State,
    data::Dataset,
    driver,
    scenario::{Resolved, Scenario},
};
use serde_json::{Value as Json, json};

use crate::scripted::Scripted;

/// Puts a scripted model behind every role of `evorubric`, and gives it four answers and one epoch.
pub const SCRIPTED: &str = r#"
extends = "evorubric"
run = { data = "tasks.jsonl", epochs = 1 }
models = { policy.type = "scripted", initial.type = "scripted", judge.type = "scripted" }
nodes.reasoner.n = 4
"#;

pub struct Lab {
    folder: tempfile::TempDir,
    pub registry: Registry,
}

impl Lab {
    pub fn new(tasks: &[Json]) -> Self {
        let registry = rubrium::registry().policy::<Scripted>("scripted", "");
        let lab = Self { folder: tempfile::tempdir().unwrap(), registry };
        lab.write("scenario.toml", SCRIPTED);
        lab.write_tasks("tasks.jsonl", tasks);
        lab
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn write_tasks(&self, name: &str, tasks: &[Json]) {
        self.write(name, &tasks.iter().map(|task| format!("{task}\n")).collect::<String>());
    }

    pub fn resolve(&self, settings: &[&str]) -> Result<Resolved> {
        let settings: Vec<String> = settings.iter().map(|setting| setting.to_string()).collect();
        Resolved::load(self.path("scenario.toml").to_str().unwrap(), &settings, &self.registry)
    }

    /// Loads `scenario.toml` and its data.
    pub fn load(&self, settings: &[&str]) -> Result<(Scenario, Dataset)> {
        let scenario = Scenario::check(self.resolve(settings)?, &self.registry)?;
        let data = Dataset::load(&scenario, &self.registry)?;
        Ok((scenario, data))
    }

    pub fn errors(&self, settings: &[&str]) -> String {
        format!("{:#}", self.load(settings).err().expect("no error was found"))
    }

    /// Runs, or resumes, in the folder `out`.
    pub fn run_in(&self, out: &str, settings: &[&str]) -> Result<State> {
        let (scenario, data) = self.load(settings)?;
        driver::run(&scenario, &data, &self.path(out), true, &|_| {})
    }

    pub fn run(&self, settings: &[&str]) -> State {
        self.run_in("run", settings).unwrap()
    }

    /// A lab whose scenario is `extends`, with a scripted model behind every name, and then `more`.
    pub fn of(extends: &str, tasks: &[Json], more: &str) -> Self {
        let lab = Self::new(tasks);
        let models = ["policy", "initial", "judge", "teacher", "verifier", "rival", "challenger"]
            .map(|name| format!("{name}.type = 'scripted'"));
        lab.write("scripted.toml", &format!("run.data = 'tasks.jsonl'\nmodels = {{ {} }}", models.join(", ")));
        lab.write("scenario.toml", &format!("extends = ['{extends}', 'scripted.toml']\n{more}"));
        lab
    }

    /// Runs in the folder `run` as the command would, with any phases. Returns what it prints.
    pub fn run_whole(&self, settings: &[&str]) -> Result<String> {
        rubrium::run(&self.resolve(settings)?, Some(self.path("run")), true, &self.registry)
    }

    pub fn lines(&self, name: &str) -> Vec<Json> {
        fs::read_to_string(self.path(name)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn episodes(&self) -> Vec<Json> {
        self.lines("run/episodes.jsonl")
    }

    pub fn metrics(&self) -> Vec<Json> {
        self.lines("run/metrics.jsonl")
    }

    /// The binary, to be run in this folder with arguments that have no spaces in them.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rubrium"));
        command.args(arguments.split_whitespace()).current_dir(self.folder.path());
        command.env("XDG_CACHE_HOME", self.path("cache"));
        command
    }

    /// Standard output, of a command that must succeed.
    pub fn rubrium(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    /// Standard error, of a command that must fail.
    pub fn rubrium_fails(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        assert_eq!((status.code(), stdout), (Some(1), Vec::new()));
        String::from_utf8(stderr).unwrap()
    }
}

/// A task whose answers differ in reward, and whose first two proposals agree at every step.
pub fn task(id: impl ToString) -> Json {
    let id = id.to_string();
    let proposals = (1..20).map(|step| vec![format!("+2: from step {step} 1100"); 2]);
    let proposals: Vec<_> = proposals.collect();
    json!({ "id": id, "prompt": format!("Question {id}"), "rubric": ["base 1000"], "proposals": proposals })
}

pub fn tasks(count: usize) -> Vec<Json> {
    (0..count).map(task).collect()
}

pub fn with(mut task: Json, key: &str, value: Json) -> Json {
    task[key] = value;
    task
}

/// One field of each entry.
pub fn column<'a>(entries: impl IntoIterator<Item = &'a Json>, key: &str) -> Json {
    entries.into_iter().map(|entry| entry[key].clone()).collect()
}

pub fn texts(criteria: &Json) -> Json {
    column(criteria.as_array().unwrap(), "text")
}

#[track_caller]
pub fn assert_mentions(text: &str, expected: &[&str]) {
    expected.iter().for_each(|expected| assert!(text.contains(expected), "no `{expected}` in:\n{text}"));
}

#[track_caller]
pub fn assert_to_four_decimals(found: &Json, expected: &[f64]) {
    let rounded: Vec<f64> =
        found.as_array().unwrap().iter().map(|value| (value.as_f64().unwrap() * 1e4).round() / 1e4).collect();
    assert_eq!(rounded, expected);
}

/// A file of public benchmark rows, which are kept outside the repository. A test that reads one is `#[ignore]`d and
/// has `public_data` in its name, by which `make test` runs it where the rows are.
pub fn shared_data(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("RUBRIUM_TEST_DATA").expect("RUBRIUM_TEST_DATA is not set")).join(name)
}
