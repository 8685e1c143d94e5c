//! `rubrium chat` and `rubrium generate`: a model's answers, to look at.

use std::{
    io::{self, IsTerminal},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use clap::ValueHint;
use rubrium_actors::{
    ChatMessage, Failure, Registry, Sample, Task,
    data::Dataset,
    driver::Sampler,
    run_folder::{PHASES, SCENARIO},
    scenario::{Resolved, Scenario},
};
use serde_json::{Value as Json, json};

use crate::{
    export::choose_checkpoint,
    terminal::{inert_lines, print},
};

const MODEL: &str = "policy";

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A model's folder or name on the Hub, a run's folder, or a server's address
    #[arg(value_name = "MODEL|RUN", value_hint = ValueHint::AnyPath)]
    model: String,
    /// Of a run: `last`, `best` or a step's number [default: last]
    #[arg(long)]
    checkpoint: Option<String>,
    /// 0 is greedy
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_tokens: u32,
    /// Set another of the model's keys, as in --set sampling.thinking=false; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
}

impl ModelArgs {
    fn scenario(&self, more: Vec<String>, registry: &Registry) -> Result<Scenario> {
        let mut keys =
            vec![format!("sampling={{ temperature = {:?}, max_tokens = {} }}", self.temperature, self.max_tokens)];
        let (folder, is_served) = (Path::new(&self.model), self.model.contains("://"));
        let is_run = [SCENARIO, PHASES].iter().any(|name| folder.join(name).is_file());
        ensure!(is_run || self.checkpoint.is_none(), "--checkpoint needs a run's folder, and {} is none", self.model);
        let place = if is_run { self.trained_weights(folder)? } else { self.model.clone() };
        keys.extend(is_served.then(|| "type=openai".into()));
        keys.push(Resolved::setting(if is_served { "url" } else { "weights" }, &place));
        let keys = keys.iter().chain(&self.settings).map(|key| format!("models.{MODEL}.{key}"));
        let settings = Vec::from_iter(keys.chain(more));
        Ok(Scenario::check(Resolved::load("write-answers", &settings, registry)?, registry)?)
    }

    /// Those of the run's `policy`, or else of the first model that it trained.
    fn trained_weights(&self, run: &Path) -> Result<String> {
        let (checkpoints, step, _) = choose_checkpoint(run, self.checkpoint.as_deref().unwrap_or("last"))?;
        let trained = checkpoints.read(step)?.versions;
        let mut folders =
            [MODEL].into_iter().chain(trained.keys().map(String::as_str)).map(|name| checkpoints.weights(step, name));
        let folder = folders.find(|folder| folder.is_dir()).context("the run trained no model that can be loaded")?;
        Ok(std::path::absolute(folder)?.to_string_lossy().into())
    }
}

/// A turn for each line of standard input, until it ends.
pub fn chat(model: &ModelArgs, system: Option<&str>, registry: &Registry) -> Result<String> {
    let mut messages = Vec::from_iter(system.map(|text| ChatMessage::new("system", text)));
    let invite = || io::stdin().is_terminal().then(|| eprint!("> "));
    Sampler::with(&model.scenario(Vec::new(), registry)?, MODEL, async |sampler| {
        invite();
        for line in io::stdin().lines() {
            let line = line.context("can't read standard input")?;
            if !line.trim().is_empty() {
                let turns = [messages.clone(), vec![ChatMessage::new("user", line)]].concat();
                let task = Arc::new(Task { messages: turns.clone(), ..Task::default() });
                let answer = sampler.answer(&[task], 1).await.remove(0).map_err(Failure::into_error)?.remove(0);
                if !answer.thinking.is_empty() {
                    eprintln!("(thinking: {})", inert_lines(&answer.thinking));
                }
                if !print(&(inert_lines(&answer.text) + "\n\n"))? {
                    break;
                }
                if answer.truncated {
                    eprintln!("(cut off; --max-tokens allows more)");
                }
                messages = [turns, vec![ChatMessage::new("assistant", answer.text)]].concat();
            }
            invite();
        }
        Ok(String::new())
    })
}

/// A JSON line for each task, in the file's order, as `rubrium grade` reads them. They are printed as they come.
pub fn generate(model: &ModelArgs, data: &str, n: usize, registry: &Registry) -> Result<String> {
    let scenario = model.scenario(vec![Resolved::data_setting(data), format!("nodes.reasoner.n={n}")], registry)?;
    let (tasks, batch) = (Dataset::load(&scenario, registry)?.train, scenario.run.batch.get());
    let mut unanswered = 0;
    Sampler::with(&scenario, MODEL, async |sampler| {
        for first in (0..tasks.len()).step_by(batch) {
            let some =
                (first..tasks.len().min(first + batch)).map(|task| tasks.get(task)).collect::<Result<Vec<_>>>()?;
            for (task, answers) in some.iter().zip(sampler.answer(&some, n).await) {
                let line = match answers {
                    Ok(answers) => line(task, &answers),
                    Err(Failure::Skip(skip)) => {
                        unanswered += 1;
                        json!({ "id": task.id, "error": skip.detail })
                    }
                    Err(Failure::Fatal(error)) => return Err(error.context(task.place.clone())),
                };
                if !print(&format!("{line}\n"))? {
                    return Ok(());
                }
            }
            eprintln!("{} of {} tasks", first + some.len(), tasks.len());
        }
        Ok(())
    })?;
    ensure!(unanswered == 0, "{unanswered} of the {} tasks got no answer; their lines have an `error`", tasks.len());
    Ok(String::new())
}

/// With several answers, each value is a list.
fn line(task: &Task, answers: &[Sample]) -> Json {
    let each = |field: fn(&Sample) -> Json| match answers {
        [only] => field(only),
        several => several.iter().map(field).collect(),
    };
    let mut line = json!({
        "id": task.id, "response": each(|answer| json!(answer.text)),
        "tokens": each(|answer| json!(answer.length)), "truncated": each(|answer| json!(answer.truncated)),
    });
    if answers.iter().any(|answer| !answer.thinking.is_empty()) {
        line["thinking"] = each(|answer| json!(answer.thinking));
    }
    line
}
