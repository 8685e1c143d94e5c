//! The simulated policy: a stand-in for a language model, in a made-up world where the truth is known.

mod judge;
mod server;
mod skills;
#[cfg(test)]
mod tests;
mod world;
mod writer;

use std::{
    cell::{Cell, RefCell},
    fs,
    num::NonZeroUsize,
    path::Path,
    rc::Rc,
    sync::Arc,
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use rand::{SeedableRng, rngs::Xoshiro256PlusPlus as Random};
use rubrium_actors::{
    Draw, Failure, Form, Load, Metrics, Policy, PolicySpec, Purpose, Registry, Request, Sample, Sampling, Tokens,
    Update, Usage, Verdict, broken,
};
use serde::Deserialize;

use self::{
    server::Server,
    skills::Skills,
    world::{Answer, tokens_in},
    writer::Writer,
};

const SKILLS_FILE: &str = "skills.json";
/// What a role's own instructions add to a prompt.
const INSTRUCTION_TOKENS: usize = 200;
const REASON_TOKENS: usize = 100;

pub fn register(registry: Registry) -> Registry {
    registry.policy::<SimulatedSpec>("simulated", "A stand-in for a language model, to try a scheme in seconds")
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SimulatedSpec {
    /// The chance that an answer has a merit, on a task of middling difficulty.
    merit_rate: f64,
    fault_rate: f64,
    /// The chance of noticing a difference that matters.
    skill: f64,
    /// The chance of nonsense, at each of a proposal's openings for it.
    nonsense_rate: f64,
    malformed_rate: f64,
    /// The chance that a verdict is the opposite of what the model meant.
    error_rate: f64,
    /// The chance of each step by which a task that it writes could be harder.
    harder_rate: f64,
    /// The chance that showiness sways a verdict.
    bias: f64,
    /// What the learning rate is multiplied by, to give a step in log-odds.
    plasticity: f64,
    /// The text of an answer, with `{answer}` and perhaps `{rubric}` in it.
    answer_form: String,
    /// A line of that rubric, with `{criterion}` in it.
    rubric_line: String,
    /// Seconds before a call's first token.
    latency: f64,
    tokens_per_second: f64,
    trained_tokens_per_second: f64,
    /// The most sequences that it works on at once.
    concurrency: NonZeroUsize,
}

impl Default for SimulatedSpec {
    fn default() -> Self {
        Self {
            merit_rate: 0.4,
            fault_rate: 0.25,
            skill: 0.3,
            nonsense_rate: 0.2,
            malformed_rate: 0.05,
            error_rate: 0.05,
            harder_rate: 0.1,
            bias: 0.0,
            plasticity: 1e4,
            answer_form: "{answer}".into(),
            rubric_line: "- {criterion}".into(),
            latency: 0.5,
            tokens_per_second: 50.0,
            trained_tokens_per_second: 20_000.0,
            concurrency: NonZeroUsize::new(256).expect("not zero"),
        }
    }
}

#[async_trait(?Send)]
impl PolicySpec for SimulatedSpec {
    fn problems(&self) -> Vec<String> {
        let chances = [
            ("merit_rate", self.merit_rate),
            ("fault_rate", self.fault_rate),
            ("skill", self.skill),
            ("nonsense_rate", self.nonsense_rate),
            ("malformed_rate", self.malformed_rate),
            ("error_rate", self.error_rate),
            ("harder_rate", self.harder_rate),
            ("bias", self.bias),
        ];
        let rules = [
            (self.plasticity >= 0.0, "`plasticity` can't be negative"),
            ((0.0..=3600.0).contains(&self.latency), "`latency` must be from 0 to 3600 seconds"),
            (self.tokens_per_second >= 1.0, "`tokens_per_second` must be at least 1"),
            (self.trained_tokens_per_second >= 1.0, "`trained_tokens_per_second` must be at least 1"),
            (self.answer_form.contains("{answer}"), "`answer_form` must hold `{answer}`"),
            (self.rubric_line.contains("{criterion}"), "`rubric_line` must hold `{criterion}`"),
        ];
        let chances = chances.into_iter().filter(|(_, chance)| !(0.0..=1.0).contains(chance));
        chances.map(|(name, _)| format!("`{name}` must be a chance from 0 to 1")).chain(broken(rules)).collect()
    }

    fn is_simulated(&self) -> bool {
        true
    }

    async fn load(&self, load: Load<'_>) -> Result<Rc<dyn Policy>> {
        let skills = match load.checkpoint.map(|folder| folder.join(SKILLS_FILE)) {
            Some(path) => {
                let read = || anyhow::Ok(serde_json::from_slice::<Skills>(&fs::read(&path)?)?.or(Skills::new(self)));
                read().with_context(|| format!("can't read {}", path.display()))?
            }
            None => Skills::new(self),
        };
        Ok(Rc::new(Simulated {
            spec: self.clone(),
            skills: skills.into(),
            is_on_policy: true.into(),
            server: Server::new(self),
        }))
    }
}

struct Simulated {
    spec: SimulatedSpec,
    skills: RefCell<Skills>,
    /// Whether the skills are still those that sampled in this step.
    is_on_policy: Cell<bool>,
    server: Server,
}

/// How long the prompt would be, had it been written.
fn prompt_tokens(request: &Request) -> usize {
    let answer = |text: &str| Answer::read(text).tokens;
    let task: usize = request.episode.task.messages.iter().map(|message| tokens_in(&message.content)).sum();
    match &request.purpose {
        Purpose::Answer if let Some(conversation) = &request.conversation => {
            conversation.messages.iter().map(|message| answer(&message.content)).sum()
        }
        Purpose::Answer => task,
        Purpose::Chat { messages } => messages.iter().map(|message| tokens_in(&message.content)).sum(),
        Purpose::Propose { answers, .. } => {
            task + INSTRUCTION_TOKENS + answers.iter().map(|text| answer(text)).sum::<usize>()
        }
        Purpose::Judge { answer: text, .. } | Purpose::JudgeAll { answer: text, .. } => {
            task + INSTRUCTION_TOKENS + answer(text)
        }
        Purpose::JudgeGroup { answers, .. } => {
            task + INSTRUCTION_TOKENS + answers.iter().map(|text| answer(text)).sum::<usize>()
        }
        Purpose::Verify { .. } | Purpose::Pose | Purpose::Ask => task + INSTRUCTION_TOKENS,
    }
}

#[async_trait(?Send)]
impl Policy for Simulated {
    async fn sample(&self, request: &Request, draw: &Draw) -> Result<Vec<Sample>, Failure> {
        let mut random = Random::seed_from_u64(request.seed());
        let prompt_tokens = prompt_tokens(request);
        let samples: Vec<Sample> = {
            let skills = self.skills.borrow();
            let writer = Writer::new(&skills, &self.spec, request, draw);
            (0..draw.n).map(|_| Sample { prompt_tokens, ..writer.write(&mut random) }).collect()
        };
        let lengths = samples.iter().map(|sample| sample.length);
        let began = self.server.serve(lengths.clone(), &mut random).await;
        request.spend(Usage { began, ..Usage::tokens(prompt_tokens, lengths.sum()) });
        Ok(samples)
    }

    async fn decide(&self, request: &Request, form: &Form, sampling: &Sampling) -> Result<Verdict, Failure> {
        self.decide_all(std::slice::from_ref(request), form, sampling).await.remove(0)
    }

    async fn decide_all(
        &self,
        requests: &[Request],
        form: &Form,
        sampling: &Sampling,
    ) -> Vec<Result<Verdict, Failure>> {
        let Some(first) = requests.first() else { return Vec::new() };
        let length = form.items.unwrap_or(1) + if form.reasoning { REASON_TOKENS } else { 0 };
        let mut random = Random::seed_from_u64(first.seed());
        let is_drawn = sampling.temperature.is_some_and(|temperature| temperature > 0.0);
        let spec = SimulatedSpec { error_rate: self.skills.borrow().error_rate(), ..self.spec.clone() };
        let verdicts = requests.iter().map(|request| Ok(judge::verdict(&spec, request, form, is_drawn, &mut random)));
        let verdicts = verdicts.collect();
        let began = self.server.serve(requests.iter().map(|_| length), &mut random).await;
        first
            .spend(Usage { began, ..Usage::tokens(requests.iter().map(prompt_tokens).sum(), length * requests.len()) });
        verdicts
    }

    async fn log_probs(&self, request: &Request, samples: &[Arc<Tokens>]) -> Result<Vec<Vec<f32>>, Failure> {
        let began = self.server.serve(samples.iter().map(|_| 0), &mut Random::seed_from_u64(request.seed())).await;
        let scored: usize = samples.iter().map(|sample| sample.output.len()).sum();
        request.spend(Usage { began, ..Usage::tokens(prompt_tokens(request) + scored, 0) });
        Ok(samples.iter().map(|sample| self.skills.borrow().log_probs(&sample.output)).collect::<Result<_>>()?)
    }

    async fn learn(&self, update: Update) -> Result<Metrics> {
        let metrics = self.skills.borrow_mut().learn(&update, self.is_on_policy.take(), self.spec.plasticity)?;
        let tokens: usize = update.groups.iter().flatten().map(|(sample, _)| sample.output.len()).sum();
        server::take(tokens as f64 / self.spec.trained_tokens_per_second).await;
        Ok(metrics)
    }

    async fn forget(&self) -> Result<()> {
        self.is_on_policy.set(true);
        self.server.clear();
        Ok(())
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        Ok(fs::write(folder.join(SKILLS_FILE), serde_json::to_vec(&*self.skills.borrow())?)?)
    }
}
