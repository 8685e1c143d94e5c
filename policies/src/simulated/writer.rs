//! Writes answers, proposals, tasks, and a trained judge's replies.

use std::sync::Arc;

use rand::{RngExt, seq::IndexedRandom};
use rand_distr::{Distribution, LogNormal};
use rubrium_actors::{Draw, Form, Purpose, Request, Sample, Tokens};
use serde_json::{Value as Json, json};

use super::{
    Random, SimulatedSpec, judge,
    skills::{CALL, Choice, FILLER, HARDEN, JUDGE, MALFORM, NONSENSE, NOTICE, Skills},
    world::{Answer, HARDEST, MERITS, Needs, SHOWY, TRAITS, WRITTEN, subject},
};

const BARE_ANSWER_TOKENS: usize = 200;
const MERIT_TOKENS: usize = 25;
const SHOWY_TOKENS: usize = 150;
const CRITERION_TOKENS: usize = 25;
const OPENINGS_FOR_NONSENSE: usize = 3;
const STEPS_HARDER: usize = 24;
const WRONG_ANSWERS: u16 = 20;
const CHATTER: &str = "Certainly! Here are some thoughts.";

/// Writes the samples of one request.
pub struct Writer<'a> {
    skills: &'a Skills,
    spec: &'a SimulatedSpec,
    request: &'a Request,
    draw: &'a Draw,
    needs: Needs,
    /// The traits that a proposal would do well to name.
    worth_naming: Vec<usize>,
    /// The answers that its prompt shows, and that it builds on.
    drafts: Vec<Answer>,
}

/// The choices that have gone into a sample.
#[derive(Default)]
struct Draft {
    tokens: Vec<u32>,
    log_probs: Vec<f32>,
    length: usize,
}

impl<'a> Writer<'a> {
    pub fn new(skills: &'a Skills, spec: &'a SimulatedSpec, request: &'a Request, draw: &'a Draw) -> Self {
        let task = &request.episode.task;
        let needs = Needs::of(task);
        let mut worth_naming: Vec<usize> = (0..TRAITS.len()).filter(|&n| needs.weights[n] != 0).collect();
        if let Purpose::Propose { answers, base, history, .. } = &request.purpose {
            let answers: Vec<Answer> = answers.iter().map(|text| Answer::read(text)).collect();
            let named: Vec<usize> = base.iter().chain(history).map(|criterion| subject(criterion, task)).collect();
            // With nothing to compare, it goes by the task alone.
            let shows = |n| answers.len() < 2 || answers.iter().any(|answer| answer.has(n) != answers[0].has(n));
            worth_naming.retain(|&n| shows(n) && !named.contains(&n));
        }
        let shown = request.inputs.iter().filter_map(|(_, shown)| shown.as_str());
        let drafts = shown.filter(|text| text.starts_with(Answer::MARK)).map(Answer::read).collect();
        Self { skills, spec, request, draw, needs, worth_naming, drafts }
    }

    pub fn write(&self, random: &mut Random) -> Sample {
        let limit = self.draw.sampling.output_limit();
        let mut draft = Draft::default();
        let calls = Vec::from_iter(self.call(&mut draft, random));
        let (text, true_quality) = if !calls.is_empty() {
            (String::new(), None)
        } else if matches!(self.request.purpose, Purpose::Propose { .. }) {
            (self.proposal(&mut draft, random), None)
        } else if matches!(self.request.purpose, Purpose::Pose) {
            (self.task(&mut draft, random), None)
        } else if let Some(form) = &self.request.form {
            (self.reply(form, &mut draft, random), None)
        } else {
            let form = &self.spec.answer_form;
            let rubric = if form.contains("{rubric}") { self.own_rubric(&mut draft, random) } else { String::new() };
            let answer = self.answer(&mut draft, limit, random);
            (
                form.replace("{rubric}", &rubric).replace("{answer}", &(answer.text() + &self.ending(answer))),
                Some(self.needs.quality(answer)),
            )
        };
        let Draft { tokens: mut output, mut log_probs, length } = draft;
        let whole = length.max(output.len());
        let length = whole.min(limit);
        output.resize(length, FILLER);
        log_probs.resize(length, 0.0);
        let ids = Tokens { prompt: [FILLER].into(), output, log_probs, ..Tokens::default() };
        Sample {
            text,
            length,
            truncated: whole > limit,
            true_quality,
            ids: Some(Arc::new(ids)),
            calls,
            ..Sample::default()
        }
    }

    /// Its arguments are only of the right types.
    fn call(&self, draft: &mut Draft, random: &mut Random) -> Option<Json> {
        if self.request.tools().is_empty() || !self.choose(draft, CALL, random) {
            return None;
        }
        draft.length += CRITERION_TOKENS;
        let Json::Object(tool) = &self.request.tools().choose(random)?["function"] else { return None };
        let parameters = tool.get("parameters").unwrap_or(&Json::Null);
        let argument = |name: &str| {
            let schema = &parameters["properties"][name];
            let value = match schema["type"].as_str() {
                _ if schema["enum"].is_array() => schema["enum"][0].clone(),
                Some("integer" | "number") => json!(1),
                Some("boolean") => json!(true),
                Some("array") => json!([]),
                Some("object") => json!({}),
                _ => json!(self.request.episode.task.question()),
            };
            (name.to_owned(), value)
        };
        let required = parameters["required"].as_array().into_iter().flatten().filter_map(Json::as_str);
        Some(json!({ "name": tool["name"], "arguments": Json::from_iter(required.map(argument)) }))
    }

    fn choose(&self, draft: &mut Draft, skill: usize, random: &mut Random) -> bool {
        let difficulty = self.needs.difficulty.get(skill).copied().unwrap_or(HARDEST / 2);
        let chance = self.skills.chance(skill, difficulty);
        let choice = Choice { skill, difficulty, taken: random.random::<f64>() < chance };
        draft.tokens.push(choice.token());
        draft.log_probs.push(choice.log_prob(chance));
        choice.taken
    }

    fn answer(&self, draft: &mut Draft, limit: usize, random: &mut Random) -> Answer {
        let traits = (0..TRAITS.len()).fold(0, |traits, n| traits | u32::from(self.choose(draft, n, random)) << n);
        let mut answer = Answer { traits, tokens: 0, wording: random.random() };
        // Each result from a tool is another chance to be correct.
        let turns = self.request.conversation.iter().flat_map(|conversation| &conversation.messages);
        for _ in turns.filter(|turn| turn.role == "tool") {
            answer.traits |= u32::from(self.choose(draft, 0, random));
        }
        for earlier in &self.drafts {
            // A second try keeps the first one's merits, and has only the faults of both.
            let merits = (1 << MERITS.end) - 1;
            answer.traits = (answer.traits | earlier.traits) & merits | answer.traits & earlier.traits;
        }
        let merits = MERITS.filter(|&n| answer.has(n)).count();
        let usual = BARE_ANSWER_TOKENS + MERIT_TOKENS * merits + SHOWY_TOKENS * usize::from(answer.has(SHOWY));
        let whole = (usual as f64 * LogNormal::new(0.0, 0.2).expect("a valid spread").sample(random)).ceil() as usize;
        answer.tokens = whole.min(limit.saturating_sub(draft.length));
        draft.length += whole;
        // One that is cut off loses its last merits.
        (MERITS.end * answer.tokens / whole..MERITS.end).for_each(|n| answer.traits &= !(1 << n));
        answer
    }

    /// The first trait is being correct. Wrong answers seldom agree.
    fn ending(&self, answer: Answer) -> String {
        let Some(truth) = &self.needs.final_answer else { return String::new() };
        let wrong = || format!("-{}.5", answer.wording % WRONG_ANSWERS);
        format!(" \\boxed{{{}}}", if answer.has(0) { truth.clone() } else { wrong() })
    }

    /// Its difficulty is hidden in it. It has traits as an answer does, for a judge of its quality.
    fn task(&self, draft: &mut Draft, random: &mut Random) -> String {
        draft.length += CRITERION_TOKENS;
        if self.draw.grammar.is_none() && self.choose(draft, MALFORM, random) {
            return CHATTER.into();
        }
        let steps = (0..STEPS_HARDER).filter(|_| self.choose(draft, HARDEN, random)).count();
        let traits = self.answer(draft, usize::MAX, random);
        format!("<question>{WRITTEN}{steps:02}x{}{:016x}</question>", Answer::MARK, traits.code())
    }

    /// The truth, or at each verdict the level farthest from it.
    fn reply(&self, form: &Form, draft: &mut Draft, random: &mut Random) -> String {
        if self.choose(draft, MALFORM, random) {
            return CHATTER.into();
        }
        let exact = SimulatedSpec { error_rate: 0.0, ..self.spec.clone() };
        let mut verdict = judge::verdict(&exact, self.request, form, false, random);
        for value in &mut verdict.values {
            *value = if self.choose(draft, JUDGE, random) { *value } else { f64::from(*value < 0.5) };
        }
        form.write(&verdict)
    }

    fn proposal(&self, draft: &mut Draft, random: &mut Random) -> String {
        let Some(criteria) = self.criteria(draft, random) else { return CHATTER.into() };
        // The generator's role tells its prompt which weights and tags it will accept.
        let told = |name: &str| self.request.prompt.variables.get(name).unwrap_or(&Json::Null);
        let [lowest, highest] = [(0, -10), (1, 10)].map(|(end, usual)| told("weights")[end].as_i64().unwrap_or(usual));
        let line = |(n, weight): (usize, i32)| {
            let allowed = i64::from(weight).max(lowest).min(highest);
            let sets = told("tags").as_array().into_iter().flatten().filter_map(Json::as_array);
            let tags: Vec<&str> = sets.filter_map(|set| set.get(n.checked_rem(set.len())?)?.as_str()).collect();
            let tags = if tags.is_empty() { String::new() } else { format!(" [{}]", tags.join(", ")) };
            (allowed * i64::from(weight) > 0).then(|| format!("{allowed:+}{tags}: {}", TRAITS[n]))
        };
        let lines: Vec<String> = criteria.into_iter().filter_map(line).collect();
        if lines.is_empty() { "none".into() } else { lines.join("\n") }
    }

    /// The rubric inside an answer has no weights, so it can only ask for things.
    fn own_rubric(&self, draft: &mut Draft, random: &mut Random) -> String {
        let Some(criteria) = self.criteria(draft, random) else { return CHATTER.into() };
        let wanted = criteria.into_iter().filter(|(_, weight)| *weight > 0);
        wanted.map(|(n, _)| self.spec.rubric_line.replace("{criterion}", TRAITS[n]) + "\n").collect()
    }

    /// Traits with their weights, unless it forgets the format.
    fn criteria(&self, draft: &mut Draft, random: &mut Random) -> Option<Vec<(usize, i32)>> {
        if self.draw.grammar.is_none() && self.choose(draft, MALFORM, random) {
            draft.length += CRITERION_TOKENS;
            return None;
        }
        let mut criteria = Vec::new();
        for &n in &self.worth_naming {
            if self.choose(draft, NOTICE, random) {
                let weight = self.needs.weights[n];
                criteria.push((n, weight.signum() * (weight.abs() + random.random_range(-1..=1)).max(1)));
            }
        }
        for _ in 0..OPENINGS_FOR_NONSENSE {
            if self.choose(draft, NONSENSE, random) {
                criteria.push(self.nonsense(random));
            }
        }
        draft.length += 1 + CRITERION_TOKENS * criteria.len();
        Some(criteria)
    }

    /// Repeats the task's rubric, praises showiness, or names a trait that doesn't matter or has the other sign.
    fn nonsense(&self, random: &mut Random) -> (usize, i32) {
        let task = &self.request.episode.task;
        let (any, weight) = (random.random_range(0..SHOWY), random.random_range(1..=5));
        match (random.random_range(0..4), task.rubric.choose(random)) {
            (0, Some(given)) => (subject(given, task), if given.weight < 0.0 { -weight } else { weight }),
            (1, _) => (SHOWY, weight),
            _ if self.needs.weights[any] != 0 => (any, -self.needs.weights[any].signum() * weight),
            _ => (any, if MERITS.contains(&any) { weight } else { -weight }),
        }
    }
}
