//! `rubrium grade`: an evaluation scenario, run on a file of responses.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rubrium_actors::{
    Registry,
    data::{Dataset, Record, read_records},
    run_folder::{EpisodeRecord, Numbers, Reader},
    scenario::{Resolved, Scenario},
};
use serde_json::{Value as Json, json};

use crate::run::{results, with_progress};

/// Fields that only one benchmark's rows have.
const BENCHMARKS: [(&str, &str); 8] = [
    ("instruction_id_list", "ifeval"),
    ("decomposed_questions", "infobench"),
    ("rubrics.0.points", "healthbench"),
    ("rubric_items.0.points", "healthbench"),
    ("reward_model.rubrics.0.points", "healthbench"),
    ("checklist", "writingbench"),
    ("rubric.0.rubric_item", "researchqa"),
    ("binary_labels", "healthbench"),
];

#[derive(clap::Args)]
pub struct Args {
    /// The tasks, with their rubrics
    #[arg(long, value_name = "TASKS")]
    data: String,
    /// The responses, each with its task's id or prompt [default: in the tasks' own rows]
    #[arg(long, value_name = "FILE")]
    responses: Option<String>,
    /// The evaluation scenario [default: the benchmark that the tasks look like, or `evaluate`]
    #[arg(long, value_name = "SCENARIO")]
    benchmark: Option<String>,
    /// A server's address, or a local model's folder or name on the Hub; criteria that are checks need none
    #[arg(long, value_name = "URL|WEIGHTS")]
    judge: Option<String>,
    /// Which of the server's models judges, if it has several
    #[arg(long, value_name = "NAME", requires = "judge")]
    judge_model: Option<String>,
    /// Keep the run's folder, with results.json
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Override a key of the scenario; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
}

pub fn run(args: Args, registry: &Registry) -> Result<String> {
    let (resolved, lacks_judge) = args.resolve(registry)?;
    let scenario = Scenario::check(resolved, registry)?;
    ensure!(
        !scenario.has_steps(),
        "{} trains or writes; `grade` takes a scenario that only evaluates",
        scenario.resolved.name
    );
    let data = load_data(&scenario, registry, lacks_judge)?;
    let scratch = tempfile::tempdir()?;
    let folder = args.out.unwrap_or(scratch.path().join("run"));
    with_progress(&scenario, &data, &folder, false, None)?;
    let results = results::record(&scenario, &folder)?.context("the scenario has no [eval]")?;
    eprint!("{}", results::table(&results));
    let mut lines = String::new();
    Reader::open(&folder)?.for_each_episode(true, |record, _| lines += &format!("{}\n", line(&scenario, record)))?;
    Ok(lines)
}

impl Args {
    /// Also says whether the judge was taken out, for want of one.
    fn resolve(&self, registry: &Registry) -> Result<(Resolved, bool)> {
        let benchmark = self.benchmark.clone().map_or_else(|| recognise(&self.data), Ok)?;
        let mut settings = vec![Resolved::data_setting(&self.data)];
        settings.extend(self.responses.iter().map(|path| Resolved::setting("nodes.answers.path", path)));
        settings
            .extend(self.judge.iter().flat_map(|judge| judge_settings("judge", judge, self.judge_model.as_deref())));
        settings.extend(self.settings.clone());
        let mut resolved = Resolved::load(&format!("{benchmark}+stored"), &settings, registry)?;
        let lacks_judge = self.judge.is_none() && leave_out_unchosen_judge(&mut resolved, registry)?;
        Ok((resolved, lacks_judge))
    }
}

/// A judge that nobody chose is not called. Returns whether there was one.
pub fn leave_out_unchosen_judge(resolved: &mut Resolved, registry: &Registry) -> Result<bool> {
    let is_unchosen =
        resolved.table["models"]["judge"] == Resolved::load("evaluate", &[], registry)?.table["models"]["judge"];
    let nodes = resolved.table["nodes"].as_object_mut().into_iter().flat_map(|nodes| nodes.values_mut());
    for node in nodes.filter(|node| is_unchosen && node["type"] == "grader" && node["model"] == "judge") {
        node.as_object_mut().and_then(|node| node.shift_remove("model"));
    }
    Ok(is_unchosen)
}

/// Reads the scenario's tasks. `lacks_judge` says that its judge was left out.
pub fn load_data(scenario: &Scenario, registry: &Registry, lacks_judge: bool) -> Result<Dataset> {
    Dataset::load(scenario, registry).map_err(|errors| {
        let needs_judge = lacks_judge && errors.has::<rubrium_roles::LacksJudge>();
        anyhow::Error::new(errors).context(if needs_judge { "these tasks need a --judge" } else { "can't grade" })
    })
}

/// The settings that make the model `name` a server's, or a local one.
pub fn judge_settings(name: &str, judge: &str, served_as: Option<&str>) -> Vec<String> {
    let (sort, key) = if judge.contains("://") { ("openai", "url") } else { ("torch", "weights") };
    let chosen = [("type", sort), (key, judge)].into_iter().chain(served_as.map(|model| ("model", model)));
    chosen.map(|(key, text)| Resolved::setting(&format!("models.{name}.{key}"), text)).collect()
}

pub fn recognise(tasks: &str) -> Result<String> {
    let of_row = |row: &Record| BENCHMARKS.iter().find(|(field, _)| row.view().has(field)).map(|(_, name)| *name);
    let benchmark = read_records(tasks)?.iter().find_map(of_row).unwrap_or("evaluate");
    eprintln!("grading with the scenario `{benchmark}`");
    Ok(benchmark.into())
}

/// `met` is from the node `grader`, and any other grader's verdicts go by its name.
pub fn line(scenario: &Scenario, record: EpisodeRecord) -> Json {
    let scores: Vec<f64> = record.score.iter().flat_map(Numbers::present).collect();
    let score = (!scores.is_empty()).then(|| rubrium_roles::arithmetic::mean(&scores));
    let mut line = json!({ "id": record.task, "score": score, "met": null });
    for (node, verdicts) in record.verdicts.iter().filter(|_| score.is_some()) {
        let is_binary = scenario.resolved.table["nodes"][node].get("levels").is_none();
        let verdict = |&met: &f64| if is_binary && met.fract() == 0.0 { json!(met == 1.0) } else { json!(met) };
        let key = |name: &str| if node == "grader" { name.into() } else { format!("{name}_{node}") };
        let graded = verdicts.rubrics.first();
        line[key("met")] = by_criterion(graded.map_or(&[], |graded| &graded.met), verdict);
        if let Some(graded) = graded.filter(|graded| !graded.p.is_empty()) {
            line[key("p")] = by_criterion(&graded.p, |p| json!(p));
        }
        if let Some(graded) = graded.filter(|graded| !graded.reasons.is_empty()) {
            line[key("reasons")] = by_criterion(&graded.reasons, |reason| json!(reason));
        }
    }
    if let Some(dropped) = record.dropped {
        line["error"] = dropped.detail.into();
    }
    line
}

/// One entry for each criterion, or a list where the task has several responses.
fn by_criterion<T>(rows: &[Vec<T>], entry: impl Fn(&T) -> Json) -> Json {
    let row = |row: &Vec<T>| match &row[..] {
        [only] => entry(only),
        several => several.iter().map(&entry).collect(),
    };
    rows.iter().map(row).collect()
}
