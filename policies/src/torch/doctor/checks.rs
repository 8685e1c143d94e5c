//! Holds what one engine computes against what another does, with the same weights.

use std::{fmt, sync::Arc};

use anyhow::{Result, ensure};
use rubrium_actors::{Group, Optimiser, Sampling, Tokens, Update};
use tch::{Device, Kind, Tensor};

use super::tiny_model::END;
use crate::text::Completion;
use crate::torch::{
    engine::Engine,
    infer::{Generate, Job, SamplingParams},
    train::{self, RolloutState},
};

const GRAMMAR: &str = r#"start: "is " /[a-f]{4,9}/ ("." | "!")"#;
const TEMPERATURE: f64 = 0.8;
const OPTIMISER: Optimiser = Optimiser {
    learning_rate: 1e-2,
    betas: [0.9, 0.999],
    epsilon: 1e-8,
    weight_decay: 0.0,
    max_grad_norm: 0.01,
    // So wide that rounding can't carry a token across it.
    clip: [0.1, 10.0],
};

pub struct Finding {
    pub name: &'static str,
    /// How far off it is, and how far it may be.
    errors: Result<[f64; 2]>,
}

impl Finding {
    fn new(name: &'static str, error: f64, bound: f64) -> Self {
        Self { name, errors: Ok([error, bound]) }
    }

    /// Stands for them all.
    pub(super) fn worst(name: &'static str, all: Result<Vec<Self>>) -> Self {
        let worst =
            |all: Vec<Self>| all.into_iter().max_by(|a, b| a.share().total_cmp(&b.share())).expect("there are some");
        Self { name, errors: all.and_then(|all| worst(all).errors) }
    }

    /// Of its bound. NaN comes after every number.
    fn share(&self) -> f64 {
        self.errors.as_ref().map_or(f64::NAN, |[error, bound]| error / bound).abs()
    }

    pub fn passes(&self) -> bool {
        self.share() <= 1.0
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:13} {:6}", self.name, if self.passes() { "ok" } else { "WRONG" })?;
        match &self.errors {
            Ok([error, bound]) => write!(formatter, "off by {error:.1e}, of {bound:.0e} allowed"),
            Err(error) => write!(formatter, "{error:#}"),
        }
    }
}

/// `subject` samples, and `reference` says what the log-probabilities, the gradient and the update should have been.
pub fn compare(subject: &mut Engine, reference: &mut Engine) -> Result<Vec<Finding>> {
    let is_exact = subject.model.kind == Kind::Float;
    let finding = |name, error, in_bf16| Finding::new(name, error, if is_exact { 1e-3 } else { in_bf16 });
    let groups = sample(subject)?;
    let samples: Vec<Arc<Tokens>> = groups.iter().flatten().map(|(tokens, _)| tokens.clone()).collect();
    let limits = reference.trainer.as_ref().expect("tiny models are trained").limits;
    let expected = train::log_probs(&reference.model, &mut reference.grammars, &samples, limits)?;
    // The largest error among the tokens that `counts` picks by their sample and their position.
    let error = |counts: fn(&Tokens, usize) -> bool| {
        let each = samples.iter().zip(&expected).flat_map(|(sample, expected)| {
            let positions = (0..expected.len()).filter(move |&n| counts(sample, n));
            positions.map(|n| f64::from(sample.log_probs[n] - expected[n]).abs())
        });
        each.max_by(f64::total_cmp).unwrap_or(f64::NAN)
    };
    let decoding = if subject.model.device.is_cuda() { "graph replay" } else { "decoding" };
    let update = Update::new(groups, OPTIMISER);
    let [found, wanted] = [gradient(subject, &update)?, gradient(reference, &update)?];
    let worst = found.iter().zip(&wanted).map(|(found, wanted)| relative_error(found, wanted)).max_by(f64::total_cmp);
    // From one gradient, since AdamW would magnify the rounding of two.
    let [moved, wanted] = [step(subject, &wanted)?, step(reference, &wanted)?];
    Ok(vec![
        finding("prefill", error(|_, position| position == 0), 0.3),
        finding(decoding, error(|sample, position| position > 0 && sample.grammar.is_none()), 0.3),
        finding("grammar", error(|sample, _| sample.grammar.is_some()), 0.3),
        Finding::new("sampling", sampling_mismatch(subject.model.device), 0.01),
        finding("gradient", worst.unwrap_or(f64::NAN), 0.2),
        Finding::new("AdamW", relative_error(&moved, &wanted), 1e-3),
    ])
}

/// Prompts that share a prefix, outputs that end at different times, one that outgrows a page, and a grammar.
fn sample(engine: &mut Engine) -> Result<Vec<Group>> {
    let text = |tokens: std::ops::Range<u32>| tokens.map(|n| n * n % 251 + n % 5);
    let asked = [
        (text(0..300).collect::<Vec<_>>(), 3, 40, None),
        (text(0..280).chain(text(700..720)).collect(), 2, 12, None),
        (text(40..49).collect(), 1, 270, None),
        (text(0..20).collect(), 2, 20, Some(Arc::<str>::from(GRAMMAR))),
    ];
    let params = SamplingParams::from(Sampling { temperature: Some(TEMPERATURE), ..Sampling::default() });
    for ((prompt, n, max_tokens, grammar), job_id) in asked.iter().cloned().zip(0..) {
        let (prompt, end_tokens) = (prompt.into(), grammar.iter().map(|_| END).collect());
        let job = Generate {
            stop: &[],
            is_turn: false,
            prompt,
            samples: 0..n,
            seed: job_id,
            max_tokens,
            params,
            end_tokens,
            grammar,
            is_for_training: false,
            top_logprobs: 0,
        };
        engine.scheduler.submit(job_id, Job::Generate(job));
    }
    let mut done = Vec::new();
    while done.len() < asked.len() {
        done.extend(engine.step()?);
    }
    let groups = done.into_iter().map(|(job_id, done)| {
        let (prompt, _, _, grammar) = &asked[job_id as usize];
        let sample = |(Completion { tokens: output, log_probs, ended, .. }, advantage)| {
            ensure!(ended || grammar.is_none(), "an output under a grammar didn't end");
            let (prompt, grammar) = (prompt.as_slice().into(), grammar.clone());
            Ok((
                Arc::new(Tokens { prompt, output, log_probs, temperature: TEMPERATURE, grammar, later: Vec::new() }),
                advantage,
            ))
        };
        done.into_completions().into_iter().zip([1.0, -0.7, 0.4]).map(sample).collect()
    });
    groups.collect()
}

/// The share of draws in which the device picks another token than the one whose probability covers the number drawn.
fn sampling_mismatch(device: Device) -> f64 {
    const DRAWS: i64 = 500;
    // Every fourth token has a probability, and all of those differ.
    let weights = Tensor::arange(2048, tch::kind::DOUBLE_CPU);
    let weights = (&weights * 37_f64).remainder(2048).pow_tensor_scalar(8) * weights.remainder(4).eq(1);
    let uniform = (Tensor::arange(DRAWS, tch::kind::DOUBLE_CPU) + 0.5) / DRAWS as f64;
    let (sorted, tokens) = weights.sort(0, true);
    let covering = |weights: &Tensor| {
        (weights.cumsum(0, None) / weights.sum(None)).le_tensor(&uniform.unsqueeze(1)).sum_dim_intlist(1, false, None)
    };
    let nucleus = (sorted.cumsum(0, None) / sorted.sum(None)).lt(0.9).sum(None).int64_value(&[]) + 1;
    let likeliest = |count| tokens.index_select(0, &covering(&sorted.narrow(0, 0, count)));
    let cases =
        [(None, None, covering(&weights)), (Some(20), None, likeliest(20)), (None, Some(0.9), likeliest(nucleus))];
    let [probabilities, numbers] = [(&weights / weights.sum(None)).repeat([DRAWS, 1]), uniform.copy()]
        .map(|all| all.to_kind(Kind::Float).to(device));
    let others = cases.map(|(top_k, top_p, expected)| {
        let chosen = SamplingParams::from(Sampling { top_k, top_p, ..Sampling::default() })
            .sample_tokens(&probabilities, &numbers);
        chosen.view(-1).to(Device::Cpu).ne_tensor(&expected).mean(Kind::Double).double_value(&[])
    });
    others.into_iter().fold(0.0, f64::max)
}

/// Of each parameter.
fn gradient(Engine { model, trainer, grammars, scheduler, .. }: &mut Engine, update: &Update) -> Result<Vec<Tensor>> {
    let trainer = trainer.as_mut().expect("tiny models are trained");
    trainer.accumulate(
        &mut RolloutState { model, grammars, activation_cache: &scheduler.activation_cache, is_on_policy: false },
        update,
    )?;
    Ok(trainer.optimiser.gradients.iter().map(|gradient| gradient.to(Device::Cpu).copy()).collect())
}

/// How the master weights move.
fn step(Engine { model, trainer, .. }: &mut Engine, gradients: &[Tensor]) -> Result<Tensor> {
    let train::Trainer { optimiser, ranks, .. } = trainer.as_mut().expect("tiny models are trained");
    optimiser.gradients.iter_mut().zip(gradients).for_each(|(own, given)| own.copy_(given));
    let before = Tensor::cat(&optimiser.master_weights, 0);
    optimiser.step(model, ranks, &OPTIMISER)?;
    Ok((Tensor::cat(&optimiser.master_weights, 0) - before).to(Device::Cpu))
}

fn relative_error(found: &Tensor, expected: &Tensor) -> f64 {
    ((found - expected).norm() / expected.norm()).double_value(&[]).abs()
}
