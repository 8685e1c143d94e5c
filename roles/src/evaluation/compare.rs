use anyhow::{Context, anyhow};
use async_trait::async_trait;
use indexmap::IndexMap;
use rubrium_actors::{
    Failure, Figure, Firing, Form, Index, Input, Kind, Levels, Outputs, Ports, Prompt, Purpose, Role, Rubric, Template,
    Value, Verdict,
};
use serde::Deserialize;
use serde_json::json;

use super::report;

/// A side wins only if the judge prefers it in both orders. Figures are from `a`'s point of view.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Compare {
    model: String,
    #[serde(default = "default_prompt")]
    prompt: Template,
    #[serde(default)]
    reasoning: bool,
    /// Two texts are of matched length if the shorter has at least this share of the longer's characters.
    #[serde(default = "default_matched")]
    matched: f64,
}

fn default_prompt() -> Template {
    Template::new(include_str!("../../../scenarios/prompts/compare.j2")).expect("the built-in prompt compiles")
}

fn default_matched() -> f64 {
    0.8
}

#[async_trait(?Send)]
impl Role for Compare {
    fn ports(&self) -> Ports {
        let side = Input::any_of(&[Kind::Samples, Kind::Rubrics]);
        Ports { judges: true, ..Ports::prompting(Some(&self.model)).showing([&self.prompt]) }
            .input("a", side.clone())
            .input("b", side)
            .input("answers", Input::from(Kind::Samples).optional())
            .output("scores", Kind::Scores, Index::Single)
            .output("judgements", Kind::Json, Index::Single)
    }

    fn problems(&self, inputs: &IndexMap<String, Kind>) -> Vec<String> {
        let mut problems = self.prompt.unknown_variables(&["first", "second", "of_rubrics", "answers", "reply"]);
        problems.extend((inputs.get("a") != inputs.get("b")).then(|| "`a` and `b` must be of one kind".into()));
        problems.extend((!(0.0..=1.0).contains(&self.matched)).then(|| "`matched` must be from 0 to 1".into()));
        problems
    }

    async fn fire(&self, firing: &Firing) -> Result<Outputs, Failure> {
        let (a, b) = (texts(firing, "a").context("no `a`")?, texts(firing, "b").context("no `b`")?);
        if a.len() != b.len() {
            return Err(anyhow!("`a` has {} entries, but `b` has {}", a.len(), b.len()).into());
        }
        let form = Form { levels: Levels::named(&["A", "Tie", "B"]), items: None, reasoning: self.reasoning };
        let request = |(first, second): (&String, &String)| {
            let variables = json!({
                "first": first, "second": second, "of_rubrics": firing.rubrics("a").is_some(),
                "answers": texts(firing, "answers").unwrap_or_default(), "reply": form.instruction(),
            });
            firing.request(Purpose::Ask, &Prompt::new(&self.prompt, variables))
        };
        let requests = a.iter().zip(&b).flat_map(|(a, b)| [(a, b), (b, a)]).map(request).collect();
        let verdicts: Vec<Verdict> = firing.decide(requests, &form).await?.into_iter().collect::<Result<_, _>>()?;

        let names = ["win_rate", "win", "tie", "loss", "order_decided"];
        let mut figures = names.map(|name| (name, Figure::default()));
        let mut judgements = Vec::new();
        for ((a, b), orders) in a.iter().zip(&b).zip(verdicts.chunks(2)) {
            // How well `a` did in each order, from 0 to 1.
            let (as_first, as_second) = (1.0 - orders[0].values[0], orders[1].values[0]);
            let outcome = if as_first == as_second { as_first } else { 0.5 };
            let counts = [outcome == 1.0, outcome == 0.5, outcome == 0.0, as_first != as_second].map(f64::from);
            for ((_, figure), part) in figures.iter_mut().zip([outcome].into_iter().chain(counts)) {
                figure.add(part, 1.0, [self.length_tag(a, b)]);
            }
            let reasons = [&orders[0].reason, &orders[1].reason];
            judgements.push(json!({ "a_first": as_first, "a_second": as_second, "reasons": reasons }));
        }
        Ok(vec![report(firing, figures), Value::Json(json!(judgements).into())])
    }
}

impl Compare {
    fn length_tag(&self, a: &str, b: &str) -> &'static str {
        let (a, b) = (a.chars().count() as f64, b.chars().count() as f64);
        match a.min(b) >= self.matched * a.max(b) {
            true => "length:matched",
            false if a > b => "length:a_longer",
            false => "length:b_longer",
        }
    }
}

fn texts(firing: &Firing, port: &str) -> Option<Vec<String>> {
    let lines = |rubric: &Rubric| {
        rubric.criteria.iter().map(|criterion| format!("{:+}: {}\n", criterion.weight, criterion.text)).collect()
    };
    let rubrics = || Some(firing.rubrics(port)?.iter().map(lines).collect());
    firing.samples(port).map(|samples| samples.iter().map(|sample| sample.shown().into()).collect()).or_else(rubrics)
}
