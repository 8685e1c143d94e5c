//! `rubrium serve`: a scenario's reward, for answers that another trainer writes.

mod http;
mod journal;
mod pipe;
mod service;
mod tasks;
mod trainers;

use std::{net::IpAddr, path::PathBuf, rc::Rc};

use anyhow::{Context, Result};
use rubrium_actors::{
    Registry,
    driver::Scorer,
    scenario::{Resolved, Reward},
};

use self::{journal::Journal, service::Service, tasks::TaskIndex};
use crate::grade::{judge_settings, leave_out_unchosen_judge, load_data, recognise};

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file, or the name of a built-in scenario [default: as for `grade`]
    scenario: Option<String>,
    /// The tasks that requests may name
    #[arg(long, value_name = "TASKS")]
    data: Option<String>,
    /// A server's address, or a local model, for every model that the reward asks
    #[arg(long, value_name = "URL|WEIGHTS")]
    judge: Option<String>,
    /// Which of the server's models, if it has several
    #[arg(long, value_name = "NAME", requires = "judge")]
    judge_model: Option<String>,
    /// Any address but this machine's own needs a key, in RUBRIUM_API_KEY
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: IpAddr,
    /// 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 8800)]
    port: u16,
    /// Where pools are kept, and read from at the start [default: runs/serve-NAME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Override a key of the scenario; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Serves the Python package, on standard input and output
    #[arg(long, hide = true)]
    pipe: bool,
}

pub fn run(args: Args, registry: &Registry) -> Result<String> {
    let listener = (!args.pipe).then(|| http::Listener::bind(args.host, args.port)).transpose()?;
    let (resolved, lacks_judge) = args.resolve(registry)?;
    let name = resolved.name.clone();
    let reward = Reward::of(resolved, registry).with_context(|| format!("{name} can't be a reward"))?;
    let data = load_data(&reward.scenario, registry, lacks_judge)?;
    let folder = (reward.evolves() && !args.pipe).then(|| args.out.unwrap_or(format!("runs/serve-{name}").into()));
    let journal = folder.map(|folder| Journal::open(&folder, &data)).transpose()?;
    let tasks = TaskIndex::new(data)?;
    Scorer::with(reward, async |scorer| {
        let service = Rc::new(Service::new(scorer, tasks, journal));
        match listener {
            Some(listener) => listener.serve(service).await,
            None => pipe::serve(service).await,
        }
    })?;
    Ok(String::new())
}

impl Args {
    /// Also says whether the judge was taken out, for want of one.
    fn resolve(&self, registry: &Registry) -> Result<(Resolved, bool)> {
        let scenario = match (&self.scenario, &self.data) {
            (Some(scenario), _) => scenario.clone(),
            (None, data) => data.as_deref().map_or(Ok("evaluate".into()), recognise)?,
        };
        let mut settings = Vec::from_iter(self.data.as_deref().map(Resolved::data_setting));
        if let Some(judge) = &self.judge {
            let table = Resolved::load(&scenario, &[], registry)?.table;
            let models = table["models"].as_object().into_iter().flat_map(|models| models.keys());
            settings.extend(models.flat_map(|model| judge_settings(model, judge, self.judge_model.as_deref())));
        }
        settings.extend(self.settings.clone());
        let mut resolved = Resolved::load(&scenario, &settings, registry)?;
        let lacks_judge = self.judge.is_none() && leave_out_unchosen_judge(&mut resolved, registry)?;
        Ok((resolved, lacks_judge))
    }
}
