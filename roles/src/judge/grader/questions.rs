//! What a grader asks its models: the prompt's variables, its layout, and its few-shot examples.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Context, Result};
use rubrium_actors::{ChatMessage, Criterion, Episode, Firing, Form, Prompt, Purpose, Request, Task, Verdict, broken};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::{Grader, Group};

const VARIABLES: [&str; 14] = [
    "answer",
    "answers",
    "index",
    "criterion",
    "criteria",
    "ask",
    "levels",
    "binary",
    "reply",
    "guidance",
    "layout",
    "listed",
    "number",
    "opening",
];
/// A longer rubric is listed in parts, or its prompts would grow with its square.
const MOST_LISTED: usize = 32;
/// In bytes: about eight words, and two past any other criterion that begins alike.
const OPENING: usize = 44;
const PAST_ALIKE: usize = 8;

/// What one call to the model covers.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// One criterion.
    #[default]
    Each,
    /// A rubric, for a verdict on each criterion.
    Together,
    /// A rubric, for one rating.
    Overall,
    /// A rubric and all the answers, for a rating of each.
    Group,
    /// The same, for the best of them.
    Best,
}

impl Ask {
    pub fn is_of_group(self) -> bool {
        matches!(self, Self::Group | Self::Best)
    }

    /// Whether a rubric gives an answer one verdict.
    pub fn is_overall(self) -> bool {
        self == Self::Overall || self.is_of_group()
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// The criterion comes after the answer, and the form of the reply after that.
    #[default]
    ReplyLast,
    /// An answer's prompts share the form of the reply too.
    CriterionLast,
    /// A group's prompts share the task's criteria as well, and each ends with the number and the opening of one.
    RubricFirst,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Example {
    question: String,
    answer: String,
    criterion: String,
    /// True, false, or a level's name.
    verdict: Json,
    #[serde(default)]
    reason: String,
}

impl Grader {
    pub(super) fn prompt_problems(&self) -> Vec<String> {
        let (mut problems, uses) = (self.prompt.unknown_variables(&VARIABLES), |name| self.prompt.uses(name));
        let (given, absent) = if self.ask == Ask::Each { ("criterion", "criteria") } else { ("criteria", "criterion") };
        problems.extend(broken([
            (
                uses("reply") || !(self.reasoning || matches!(self.ask, Ask::Together | Ask::Group)),
                "the template must show `{{ reply }}`, which tells the model what JSON to write",
            ),
            (
                uses(given) || !uses(absent),
                &format!("the template uses `{absent}`, but with this `ask` it is given `{given}`"),
            ),
            (uses("answers") || !self.ask.is_of_group(), "with this `ask`, the template must show `answers`"),
            (self.ask == Ask::Each || self.examples.is_empty(), "`examples` need `ask = \"each\"`"),
        ]));
        if problems.is_empty() {
            let form = Form { levels: self.levels.clone(), items: None, reasoning: self.reasoning };
            problems.extend(self.example_turns(&form).err().map(|error| format!("{error:#}")));
        }
        problems
    }

    /// For each criterion in turn, one about each answer. Where a call covers them all, one about each answer.
    pub(super) fn requests(
        &self,
        firing: &Firing,
        criteria: Vec<Criterion>,
        Group { answers, first, .. }: Group,
        form: &Form,
    ) -> Result<Vec<Request>> {
        let is_numbered = self.prompt.uses("index");
        let request = |purpose, prompt: &Prompt, n: usize| {
            let mut request = firing.request(purpose, prompt);
            if is_numbered {
                Arc::make_mut(&mut request.prompt.variables).insert("index".into(), (first + n).into());
            }
            request
        };
        let examples: Arc<[ChatMessage]> = self.example_turns(form)?.into();
        let prompt = |listed: &[&Criterion], n| Prompt { examples: examples.clone(), ..self.worded(form, listed, n) };
        let unlisted = prompt(&[], 0);
        if self.ask != Ask::Each {
            let criteria: Arc<[Criterion]> = criteria.into();
            let purpose = |answer: &Arc<str>| Purpose::JudgeAll { answer: answer.clone(), criteria: criteria.clone() };
            return Ok(answers.iter().zip(0..).map(|(answer, n)| request(purpose(answer), &unlisted, n)).collect());
        }
        let mut prompts = vec![unlisted; criteria.len()];
        if self.layout == Layout::RubricFirst {
            // Only the task's own are listed, so that what a model wrote can't sway the verdict on another criterion.
            let own: HashSet<&String> = firing.episode.task.rubric.iter().map(|criterion| &criterion.text).collect();
            let places = Vec::from_iter((0..criteria.len()).filter(|&place| own.contains(&criteria[place].text)));
            for places in places.chunks(MOST_LISTED) {
                let listed: Vec<&Criterion> = places.iter().map(|&place| &criteria[place]).collect();
                if (0..listed.len()).any(|n| opening(&listed, n) != listed[n].text) {
                    places.iter().enumerate().for_each(|(n, &place)| prompts[place] = prompt(&listed, n));
                }
            }
        }
        let mut requests = Vec::new();
        for (criterion, prompt) in criteria.into_iter().map(Arc::new).zip(prompts) {
            let purpose = |answer: &Arc<str>| Purpose::Judge { answer: answer.clone(), criterion: criterion.clone() };
            requests.extend(answers.iter().zip(0..).map(|(answer, n)| request(purpose(answer), &prompt, n)));
        }
        Ok(requests)
    }

    /// Asks about the `n`th of `listed`, if there are any.
    pub(super) fn worded(&self, form: &Form, listed: &[&Criterion], n: usize) -> Prompt {
        let variables = json!({
            "ask": self.ask, "levels": form.levels.names(), "binary": form.levels.is_binary(), "reply": form.instruction(),
            "guidance": self.guidance.trim(), "layout": self.layout,
            "listed": listed, "number": n + 1, "opening": listed.get(n).map(|_| opening(listed, n)),
        });
        Prompt::new(&self.prompt, variables)
    }

    /// Each example as the judge would be asked it, and as it should reply.
    fn example_turns(&self, form: &Form) -> Result<Vec<ChatMessage>> {
        let turns = |Example { question, answer, criterion, verdict, reason }: &Example| {
            let said = verdict.as_bool().map_or_else(|| verdict.clone(), |yes| json!(if yes { "Yes" } else { "No" }));
            let Verdict { values, .. } = form.read(&json!({ "verdict": said }).to_string(), "")?;
            let task =
                Task { messages: vec![ChatMessage::new("user", question)], fields: json!({}), ..Task::default() };
            let request = Request {
                purpose: Purpose::Judge {
                    answer: answer.as_str().into(),
                    criterion: Criterion::new(criterion, 1.0).into(),
                },
                prompt: self.worded(form, &[], 0),
                ..Request::for_answer(Episode::outside_run(task.into(), 0, 0), "")
            };
            let reply = form.write(&Verdict { values, reason: reason.clone(), ..Verdict::default() });
            anyhow::Ok([request.messages()?, vec![ChatMessage::new("assistant", reply)]].concat())
        };
        let all = self
            .examples
            .iter()
            .enumerate()
            .map(|(n, example)| turns(example).with_context(|| format!("`examples[{n}]`")));
        Ok(all.collect::<Result<Vec<_>>>()?.concat())
    }
}

/// The first words of the `n`th criterion, and enough of them to tell it from the others.
fn opening(listed: &[&Criterion], n: usize) -> String {
    let text = &listed[n].text;
    let alike = |other: &&Criterion| text.bytes().zip(other.text.bytes()).take_while(|(a, b)| a == b).count();
    let alike = listed[..n].iter().chain(&listed[n + 1..]).map(alike).max().unwrap_or(0);
    let least = text.ceil_char_boundary(OPENING.max(alike + PAST_ALIKE));
    // A script that has no spaces is cut anywhere.
    let end = least + text[least..].find(|c: char| c.is_whitespace() || c.len_utf8() > 2).unwrap_or(text.len() - least);
    if end + PAST_ALIKE < text.len() { format!("{}...", &text[..end]) } else { text.clone() }
}

#[test]
fn an_opening_ends_with_a_word_and_differs_from_every_other() {
    let texts = [
        "Advises the user to seek emergency care at once if the pain spreads to the arm or the jaw.",
        "Advises the user to seek emergency care at once if they faint, or are short of breath at rest.",
        "Mentions that aspirin should not be given to children under sixteen years of age.",
        "It is brief.",
        "回答应当指出十六岁以下的儿童不应服用阿司匹林并且说明原因和替代药物",
    ];
    let criteria = texts.map(|text| Criterion::new(text, 1.0));
    let expected = [
        "Advises the user to seek emergency care at once if the pain spreads...",
        "Advises the user to seek emergency care at once if they faint,...",
        "Mentions that aspirin should not be given to...",
        "It is brief.",
        "回答应当指出十六岁以下的儿童不...",
    ];
    assert_eq!([0, 1, 2, 3, 4].map(|n| opening(&criteria.each_ref(), n)), expected);
}
