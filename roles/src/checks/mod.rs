//! Checks: named, parameterised tests of an answer, run as code. A call looks like `max_words(12)`.

mod catalogue;
mod instruction;
mod keyword;
mod measure;
pub(crate) mod sentence;

use std::{ops::RangeInclusive, str::FromStr};

use anyhow::{Context, Error, Result, anyhow, bail};
use rubrium_actors::{Criterion, Turn, suggestion};
use serde_json::Value as Json;

pub use self::catalogue::{CATALOGUE, Entry};
use self::{catalogue::Form, instruction::Arguments, measure::Measure};

pub fn find(name: &str) -> Result<&'static Entry> {
    let unknown = || format!("no check is named `{name}`; {}", suggestion(name, CATALOGUE.iter().map(|e| e.name)));
    CATALOGUE.iter().find(|entry| entry.name == name).with_context(unknown)
}

pub struct Check {
    pub entry: &'static Entry,
    /// The arguments, as JSON. Empty where the check takes none.
    number: String,
    text: String,
    /// The arguments of a check that takes them by name.
    named: Option<Arguments>,
    measure: Measure,
    range: RangeInclusive<usize>,
}

impl FromStr for Check {
    type Err = Error;

    fn from_str(call: &str) -> Result<Self> {
        let (name, arguments) = call.trim().split_once('(').unwrap_or((call.trim(), ")"));
        let entry = find(name.trim_end())?;
        if let Form::Named(parameters, test) = entry.form {
            let parse = || {
                let named = Arguments::parse(arguments.strip_suffix(')').context("it has no `)`")?, parameters)?;
                let (measure, range) = test(&named)?;
                Ok(Self { entry, number: String::new(), text: String::new(), named: Some(named), measure, range })
            };
            return parse().map_err(|error: Error| anyhow!("`{call}` should read `{}`: {error:#}", entry.signature()));
        }
        let arguments = arguments.strip_suffix(')').and_then(|list| serde_json::from_str(&format!("[{list}]")).ok());
        let arguments: Option<Vec<Json>> = arguments;
        let given = || arguments.iter().flatten();
        let number = given().last().and_then(Json::as_u64).filter(|n| (1..=1_000_000).contains(n)).map(|n| n as usize);
        let text = given().next().and_then(Json::as_str).filter(|text| !text.trim().is_empty());
        let (measure, range) = match (entry.form, arguments.as_ref().map(Vec::len), text, number) {
            (Form::Plain(test), Some(0), ..) => test(),
            (Form::Number(test), Some(1), _, Some(number)) => test(number),
            (Form::Text(test), Some(1), Some(text), _) => test(text.into()),
            (Form::TextAndNumber(test), Some(2), Some(text), Some(number)) => test(text.into(), number),
            _ => bail!(
                "`{call}` should read `{}`, where N is from 1 to a million and TEXT is in double quotes",
                entry.signature()
            ),
        };
        let number = number.map(|number| number.to_string()).unwrap_or_default();
        Ok(Self {
            entry,
            number,
            text: text.map(|text| Json::from(text).to_string()).unwrap_or_default(),
            named: None,
            measure,
            range,
        })
    }
}

/// Why two criteria don't belong in one rubric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clash {
    Repeats,
    Contradicts,
}

impl Check {
    /// A blank answer meets no check but a fault: saying nothing is no way to avoid commas.
    pub fn is_met(&self, answer: &str, question: &str) -> bool {
        (self.entry.is_fault || !answer.trim().is_empty()) && self.range.contains(&self.measure.count(answer, question))
    }

    /// Absent for a check of the text.
    pub fn is_met_by_turns(&self, turns: &[Turn]) -> Option<bool> {
        Some(self.range.contains(&self.measure.count_in_turns(turns)?))
    }

    /// The same criterion however the call was spaced.
    pub fn criterion(&self, weight: f64) -> Criterion {
        let (call, about) = match (&self.named, self.entry.form) {
            (Some(named), Form::Named([_, ..], _)) => {
                (format!("{}({named})", self.entry.name), named.fill(self.entry.about))
            }
            _ => (self.entry.call(&self.number, &self.text), self.about()),
        };
        Criterion { check: Some(call), ..Criterion::new(format!("The answer {about}."), weight) }
    }

    fn about(&self) -> String {
        let about = match self.entry.about.split_once(" N ") {
            // The first plural after the number is what it counts.
            Some((before, after)) if self.number == "1" => {
                format!("{before} 1 {}", format!("{after} ").replacen("s ", " ", 1).trim_end())
            }
            Some((before, after)) => format!("{before} {} {after}", self.number),
            None => self.entry.about.into(),
        };
        about.replace("TEXT", &self.text)
    }

    /// The counts that a criterion of this weight rewards. Every range is open at one end, so its complement is a range.
    fn desired(&self, weight: f64) -> RangeInclusive<usize> {
        match (weight > 0.0, *self.range.start()) {
            (true, _) => self.range.clone(),
            (false, 0) => self.range.end().saturating_add(1)..=usize::MAX,
            (false, start) => 0..=start - 1,
        }
    }

    /// Two criteria repeat each other if they bound one count from the same side, and contradict each other if no
    /// answer could satisfy both.
    pub fn clash(&self, weight: f64, other: &Self, other_weight: f64) -> Option<Clash> {
        let (own, others) = (self.desired(weight), other.desired(other_weight));
        if self.measure == other.measure && (*own.start() == 0) == (*others.start() == 0) {
            return Some(Clash::Repeats);
        }
        let (own, others) = ((&self.measure, &own), (&other.measure, &others));
        (rules_out(own, others) || rules_out(others, own)).then_some(Clash::Contradicts)
    }
}

type Demand<'a> = (&'a Measure, &'a RangeInclusive<usize>);

fn rules_out((measure, range): Demand, (other, allowed): Demand) -> bool {
    use Measure::*;
    let (least, most) = (*range.start(), *allowed.end());
    let both_needed = least > 0 && *allowed.start() > 0;
    match (measure, other) {
        _ if measure == other => least > most,
        (Capitals, SmallLetters) => *range.end() == 0 && most == 0,
        (StartsWith(a), StartsWith(b)) => both_needed && !a.starts_with(b) && !b.starts_with(a),
        (EndsWith(a), EndsWith(b)) => both_needed && !a.ends_with(b) && !b.ends_with(a),
        (EndsWith(end), Finished) => both_needed && Finished.count(&format!(".{end}"), "") == 0,
        (StartsWith(start), Quoted) => both_needed && !start.starts_with(['"', '“']),
        (EndsWith(end), Quoted) => both_needed && !end.ends_with(['"', '”']),
        (Mentions(_), Repeats(1)) => least > most,
        // Each of the former takes at least one of the latter.
        (Words | Sentences, Characters) | (Sentences, Words) | (Paragraphs | Bullets, Lines) => least > most,
        _ => measure
            .required_text()
            .is_some_and(|text| other.only_grows() && other.count(text, "").saturating_mul(least) > most),
    }
}

#[cfg(test)]
mod tests;
