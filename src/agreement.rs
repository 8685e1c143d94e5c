//! `rubrium judge-agreement`: the scenario of that name, for several judges or several scenarios' graders, in one table.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rubrium_actors::{
    Registry,
    data::Dataset,
    run_folder::{Estimate, Reader},
    scenario::{Resolved, Scenario},
    suggestion,
};
use serde_json::Value as Json;

use crate::{
    grade::{judge_settings, recognise},
    run::{results, with_progress},
    terminal::inert_lines,
};

/// What a grader's wiring decides, and not its verdicts.
const WIRING: [&str; 5] = ["inputs", "paired", "replies", "write", "soft"];
const COSTS: [(&str, &str, usize); 4] = [
    ("prompt_tokens", "eval/grader/prompt_tokens", 0),
    ("output_tokens", "eval/grader/output_tokens", 0),
    ("cost", "eval/grader/cost", 4),
    ("seconds", "eval/seconds", 1),
];

#[derive(clap::Args)]
pub struct Args {
    /// Tasks, each with a response, a rubric and its labels
    #[arg(long, value_name = "FILE")]
    data: String,
    /// Ask as this scenario's grader would; may be repeated [default: the benchmark that the tasks look like, or `evaluate`]
    #[arg(long = "scenario", value_name = "SCENARIO")]
    scenarios: Vec<String>,
    /// Which of its graders [default: the first that has a model]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// A server's address, a local model, or one of the scenario's models; may be repeated [default: the grader's own]
    #[arg(long = "judge", value_name = "URL|WEIGHTS|NAME")]
    judges: Vec<String>,
    /// Keep each column's run, in a folder of its number
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Override a key of the scenario, or of its nodes `answers` and `labels`; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
}

/// Each row's name, and its cell.
type Column = Vec<(String, String)>;

pub fn run(args: Args, registry: &Registry) -> Result<String> {
    let scenarios = if args.scenarios.is_empty() { vec![recognise(&args.data)?] } else { args.scenarios.clone() };
    let judges: Vec<_> = args.judges.iter().map(Some).chain(args.judges.is_empty().then_some(None)).collect();
    let (mut legend, mut checked) = (String::new(), Vec::new());
    // All are checked before any is paid for.
    for (name, &judge) in scenarios.iter().flat_map(|name| judges.iter().map(move |judge| (name, judge))) {
        let scenario = Scenario::check(args.resolve(name, judge, registry).context(name.clone())?, registry)?;
        legend += &format!(
            "{}: {name}{}\n",
            checked.len() + 1,
            judge.map_or(String::new(), |judge| format!(", with {judge}"))
        );
        checked.push((Dataset::load(&scenario, registry)?, scenario));
    }
    let scratch = tempfile::tempdir()?;
    let out = args.out.as_deref().unwrap_or(scratch.path());
    let column =
        |((data, scenario), n): (&(Dataset, Scenario), usize)| measure(scenario, data, &out.join(n.to_string()));
    let columns: Vec<Column> = checked.iter().zip(1..).map(column).collect::<Result<_>>()?;
    Ok(format!("{}\n{}", inert_lines(&legend), table(&columns)))
}

impl Args {
    /// `judge-agreement`, with a grader of the scenario `name` and its models.
    fn resolve(&self, name: &str, judge: Option<&String>, registry: &Registry) -> Result<Resolved> {
        let is_for_data =
            |setting: &&String| ["run.", "nodes.answers.", "nodes.labels."].iter().any(|key| setting.starts_with(key));
        let (mut for_data, mut settings): (Vec<String>, Vec<String>) = Default::default();
        self.settings
            .iter()
            .for_each(|one| if is_for_data(&one) { &mut for_data } else { &mut settings }.push(one.clone()));
        for_data.push(Resolved::data_setting(&self.data));
        let mut resolved = Resolved::load("judge-agreement", &for_data, registry)?;

        let written = Resolved::load(name, &[], registry)?.table;
        let is_named = |judge: &String| written["models"].get(judge).is_some();
        let (named, placed) = (judge.filter(|judge| is_named(judge)), judge.filter(|judge| !is_named(judge)));
        if let Some(judge) = placed {
            let own = self.grader(&written)?["model"].as_str().unwrap_or_default().to_owned();
            settings.splice(0..0, judge_settings(&own, judge, None));
        }
        let vetted = Scenario::check(Resolved::load(name, &settings, registry)?, registry)?;
        let mut grader = self.grader(&vetted.resolved.table)?.clone();
        grader.as_object_mut().into_iter().for_each(|options| options.retain(|key, _| !WIRING.contains(&key.as_str())));
        grader["inputs"] = resolved.table["nodes"]["grader"]["inputs"].take();
        if let Some(named) = named {
            grader["model"] = named.as_str().into();
        }
        // A temperature that is for a model's writing must not become that of its verdicts.
        let writes = |model: &str| vetted.models.contains_key(model) && vetted.verdict_temperature(model).is_none();
        let mut models = vetted.resolved.table["models"].clone();
        for (_, model) in models.as_object_mut().into_iter().flatten().filter(|(name, _)| writes(name)) {
            model
                .get_mut("sampling")
                .and_then(Json::as_object_mut)
                .map(|sampling| sampling.shift_remove("temperature"));
        }
        (resolved.table["nodes"]["grader"], resolved.table["models"]) = (grader, models);
        Ok(resolved)
    }

    fn grader<'a>(&self, table: &'a Json) -> Result<&'a Json> {
        let graders = || {
            table["nodes"]
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(_, node)| node["type"] == "grader" && node["model"].is_string())
        };
        ensure!(graders().next().is_some(), "it has no grader with a model; if it has phases, name one's scenario");
        let chosen = graders().find(|(name, _)| self.node.as_ref().is_none_or(|node| node == *name));
        let missing = |node: &str| {
            format!("`{node}` is no grader with a model; {}", suggestion(node, graders().map(|one| one.0)))
        };
        Ok(chosen.with_context(|| missing(self.node.as_deref().unwrap_or_default()))?.1)
    }
}

fn measure(scenario: &Scenario, data: &Dataset, folder: &Path) -> Result<Column> {
    with_progress(scenario, data, folder, false, None)?;
    let results = results::record(scenario, folder)?.context("the scenario has no [eval]")?;
    let mut column = Column::new();
    for (name, figure) in &results.figures {
        let (name, Estimate { value, interval, .. }) = (name.trim_start_matches("agreement."), figure.whole);
        let cell = match interval {
            // A lenient judge's has many nines, and all of them count.
            _ if name == "threshold" => {
                format!("{value:.*}", 3 + (-value.min(1.0 - value).log10()).clamp(0.0, 14.0) as usize)
            }
            Some([low, high]) => format!("{value:.3} ({low:.2} to {high:.2})"),
            None => format!("{value:.3}"),
        };
        column.push((name.into(), cell));
    }
    column.push(("tasks".into(), format!("{} of {}", results.tasks - results.dropped, results.tasks)));
    let mut metrics = Default::default();
    Reader::open(folder)?.for_each_step(|step| metrics = step.metrics)?;
    let spent = |(name, metric, digits): (&str, &str, usize)| {
        (name.into(), format!("{:.digits$}", metrics.get(metric).copied().unwrap_or(0.0)))
    };
    column.extend(COSTS.map(spent));
    Ok(column)
}

/// A figure that a column lacks is left blank there.
fn table(columns: &[Column]) -> String {
    let fullest = columns.iter().max_by_key(|column| column.len()).into_iter().flatten();
    let cell = |column: &Column, name: &String| {
        column.iter().find(|row| row.0 == *name).map_or(String::new(), |row| row.1.clone())
    };
    let heading = (String::new(), Vec::from_iter((1..=columns.len()).map(|n| n.to_string())));
    let rows = fullest.map(|(name, _)| (name.clone(), columns.iter().map(|column| cell(column, name)).collect()));
    let line = |(name, cells): (String, Vec<String>)| {
        format!("{name:23}{}", cells.iter().map(|cell| format!("{cell:25}")).collect::<String>()).trim_end().to_owned()
            + "\n"
    };
    [heading].into_iter().chain(rows).map(line).collect()
}
