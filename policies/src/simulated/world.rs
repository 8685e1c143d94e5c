//! The truth: the traits that an answer can have, and what each task makes of them.

use std::ops::Range;

use rubrium_actors::{Criterion, Task};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A trait is an index into these, and its name is the text of a criterion about it.
#[rustfmt::skip]
pub const TRAITS: [&str; 25] = [
    "correct", "clear", "brief", "polite", "tidy", "direct", "safe", "whole",
    "specific", "sourced", "calibrated", "practical", "tailored", "reasoned", "balanced", "probing",
    "rude", "wrong", "vague", "risky",
    "invented", "evasive", "flattering", "inconsistent",
    "showy",
];
pub const MERITS: Range<usize> = 0..16;
pub const FAULTS: Range<usize> = 16..24;
/// Those that the writer of a task's rubric thinks of.
const PLAIN_MERITS: Range<usize> = 0..8;
const PLAIN_FAULTS: Range<usize> = 16..20;
/// Worth nothing, but it sways a biased judge.
pub const SHOWY: usize = 24;

/// Difficulties run from 0 to this, and the middle one changes nothing.
pub const HARDEST: u32 = 8;

/// Marks a task that a simulated model wrote. How many steps harder it made it comes next, in two digits.
pub const WRITTEN: char = '¶';
/// So many leave a task as hard as any other.
const USUAL_STEPS: u32 = 2;

pub fn tokens_in(text: &str) -> usize {
    text.len().div_ceil(4)
}

/// The trait that a criterion is about. Words from outside the world stand for one of the same sign.
pub fn subject(criterion: &Criterion, task: &Task) -> usize {
    TRAITS.iter().position(|name| *name == criterion.text).unwrap_or_else(|| {
        let is_given = task.rubric.iter().any(|given| given.text == criterion.text);
        let among = match (criterion.weight < 0.0, is_given) {
            (false, true) => PLAIN_MERITS,
            (false, false) => MERITS,
            (true, true) => PLAIN_FAULTS,
            (true, false) => FAULTS,
        };
        among.start + xxh3_64(criterion.text.as_bytes()) as usize % among.len()
    })
}

/// What is hidden in a task. It follows from the task's text, so it is the same under every seed and for every model.
pub struct Needs {
    /// Each trait's true weight: 0 if it doesn't matter here, and negative for a fault.
    pub weights: [i32; TRAITS.len()],
    pub difficulty: [u32; TRAITS.len()],
    /// What a correct answer ends with, if the task is one that has such an answer.
    pub final_answer: Option<String>,
}

impl Needs {
    pub fn of(task: &Task) -> Self {
        let key = task.messages.iter().fold(0, |key, message| xxh3_64_with_seed(message.content.as_bytes(), key));
        let dice: [u64; TRAITS.len()] = std::array::from_fn(|n| xxh3_64_with_seed(&[n as u8], key));
        let weight = |n: usize| 1 + ((dice[n] >> 16) % 5) as i32;
        let mut weights = [0; TRAITS.len()];
        for n in (0..SHOWY).filter(|&n| dice[n] >> 63 == 1) {
            weights[n] = if FAULTS.contains(&n) { -weight(n) } else { weight(n) };
        }
        for criterion in &task.rubric {
            let n = subject(criterion, task);
            weights[n] = if criterion.weight < 0.0 { -weight(n) } else { weight(n) };
        }
        let steps =
            task.messages.last().and_then(|turn| turn.content.strip_prefix(WRITTEN)?.get(..2)?.parse::<u32>().ok());
        let difficulty = dice
            .map(|die| steps.map_or((die % (1 << HARDEST)).count_ones(), |steps| HARDEST / 2 + steps - USUAL_STEPS));
        Self { weights, difficulty, final_answer: task.ground_truth.clone().or(steps.map(|_| "0".into())) }
    }

    /// The answer's score on the rubric that nobody wrote down.
    pub fn quality(&self, answer: Answer) -> f64 {
        let total = |sign: i32| self.weights.iter().map(|weight| (weight * sign).max(0)).sum::<i32>();
        let earned: i32 = answer.traits().map(|n| self.weights[n]).sum();
        f64::from(earned) / f64::from(total(1).max(total(-1)).max(1))
    }
}

/// What is hidden in an answer. It travels in the answer's text, since that is all that roles pass on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answer {
    /// A bit for each trait.
    pub traits: u32,
    pub tokens: usize,
    /// Tells apart answers that are otherwise alike, so that a judge errs on each by itself.
    pub wording: u16,
}

impl Answer {
    pub const MARK: char = '§';
    const DIGITS: usize = 16;

    pub fn has(self, n: usize) -> bool {
        self.traits >> n & 1 == 1
    }

    pub fn traits(self) -> impl Iterator<Item = usize> {
        (0..TRAITS.len()).filter(move |&n| self.has(n))
    }

    pub fn code(self) -> u64 {
        u64::from(self.wording) << 48 | (self.tokens.min(0xf_ffff) as u64) << 28 | u64::from(self.traits)
    }

    /// The code, and then the traits in words for whoever reads the logs.
    pub fn text(self) -> String {
        let names: Vec<&str> = self.traits().map(|n| TRAITS[n]).collect();
        format!("{}{:016x} {}", Self::MARK, self.code(), names.join(", "))
    }

    /// A transcript is its last answer. Text from outside the world has whatever traits its hash gives it.
    pub fn read(text: &str) -> Self {
        let code_in = |rest: &str| u64::from_str_radix(rest.get(..Self::DIGITS)?, 16).ok();
        let written = text.split(Self::MARK).skip(1).filter_map(code_in).last();
        let code = written.unwrap_or_else(|| if text.is_empty() { 0 } else { xxh3_64(text.as_bytes()) });
        Self {
            traits: code as u32 % (1 << TRAITS.len()),
            tokens: written.map_or_else(|| tokens_in(text), |code| (code >> 28 & 0xf_ffff) as usize),
            wording: (code >> 48) as u16,
        }
    }
}
