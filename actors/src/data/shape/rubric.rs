//! A row's criteria.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value as Json;

use super::{
    Pitfalls, RATERS, Shape,
    field::{Field, as_number, as_text, at, find, labels, whole},
    line::{check_unweighed, split_weight, unlisted},
};
use crate::types::Criterion;

/// RubricHub has both `reward_model.rubrics` and `Rubrics`, and only the first has its rules' parameters.
pub(super) const RUBRICS: &[&str] = &[
    "rubric",
    "rubrics",
    "reward_model.rubrics",
    "Rubrics",
    "rubric_items",
    "checklist",
    "decomposed_questions",
    "ground_truth.rubrics",
    "ground_truth.rubric",
    "reward_model.ground_truth.rubrics",
];
const TEXTS: &[&str] = &["text", "criterion", "description", "rubric_item", "criteria_description", "requirement"];
/// What IFEval's ids start with, before a colon.
const RULE_FAMILIES: &[&str] = &[
    "change_case",
    "combination",
    "detectable_content",
    "detectable_format",
    "keywords",
    "language",
    "length_constraints",
    "punctuation",
    "startend",
];
/// Criteria with their text under these names come from benchmarks that have no weights.
const UNWEIGHTED: &[&str] = &["rubric_item", "criteria_description"];
const BANDS: &[&str] = &["1-2", "3-4", "5-6", "7-8", "9-10"];
/// Each is a tag, and starts a criterion as in "Essential Criteria:".
const CATEGORIES: &[&str] = &["essential", "important", "optional", "pitfall"];
/// How a line may end, with the tag and the weight that this gives.
const RANKS: &[(&str, &str, f64)] = &[("[hard rule]", "hard_rule", 2.0), ("[principle]", "principle", 1.0)];

impl Shape {
    pub(super) fn rubric(&self, row: &Json) -> Result<Vec<Criterion>> {
        let Some(found) = find(row, &self.fields.rubric, RUBRICS) else {
            return if self.fields.rubric.is_none() { instructions(row) } else { Ok(Vec::new()) };
        };
        let found = found.unpacked()?;
        let lines: Vec<Json>;
        let items = match &*found {
            Json::Array(items) => items,
            Json::String(text) if Self::has(row, RATERS) => return Ok(vec![Criterion::new(text, 1.0)]),
            Json::String(text) => {
                let written = text.split(['\n', '\r']).filter(|line| !line.trim().is_empty());
                let unlisted: Result<_> = written.map(|line| unlisted(line).map(Json::from)).collect();
                lines = unlisted.with_context(|| format!("`{}`", found.name))?;
                &lines
            }
            _ => bail!("`{}` must be a list of criteria, or text with one on each line", found.name),
        };
        let weights = beside(find(row, &self.fields.weight, &[]), items)?;
        let tags = beside(find(row, &self.fields.criterion_tags, &["question_label"]), items)?;
        let parse = |(n, item): (usize, &Json)| {
            let criterion = match item {
                Json::String(text) => {
                    self.line(text, weights.as_ref().map(|all| &all[n]), tags.as_ref().map(|all| &all[n]))
                }
                Json::Object(_) => self.object(item),
                _ => Err(anyhow::anyhow!("must be text or an object")),
            };
            criterion
                .and_then(|criterion| self.categorised(criterion))
                .with_context(|| format!("`{}[{n}]`", found.name))
        };
        items.iter().enumerate().map(parse).collect()
    }

    fn line(&self, text: &str, weight: Option<&Json>, tags: Option<&Json>) -> Result<Criterion> {
        let mut criterion = Criterion { tags: tags.map(labels).unwrap_or_default(), ..Criterion::new(text, 1.0) };
        for (mark, tag, weight) in RANKS {
            let text = text.trim_end().trim_end_matches('.');
            let split = text.len().checked_sub(mark.len()).and_then(|start| text.split_at_checked(start));
            if let Some((text, _)) = split.filter(|(_, end)| end.eq_ignore_ascii_case(mark)) {
                (criterion.text, criterion.weight) = (text.trim_end().into(), *weight);
                criterion.tags.push(tag.to_string());
            }
        }
        if let Some((weight, text)) = split_weight(&criterion.text) {
            (criterion.weight, criterion.text) = (self::weight(&weight.into())?, text.into());
        } else if weight.is_none() {
            check_unweighed(&criterion.text)?;
        }
        match (weight, self.weight_path()) {
            (Some(weight), _) => criterion.weight = self::weight(weight)?,
            (None, Some(path)) => bail!("is plain text, and the row has no list of weights under `{path}`"),
            (None, None) => {}
        }
        ensure!(!criterion.text.trim().is_empty(), "is blank");
        Ok(criterion)
    }

    fn object(&self, item: &Json) -> Result<Criterion> {
        let fields = &self.fields;
        let found = find(item, &fields.criterion, TEXTS);
        let has_no_weights =
            fields.weight.as_deref() == Some("") || found.as_ref().is_some_and(|text| UNWEIGHTED.contains(&text.name));
        let weight = match find(item, &fields.weight, &["weight", "points"]) {
            Some(found) => weight(&found).with_context(|| format!("`{}`", found.name))?,
            None if has_no_weights && self.weight_path().is_none() => 1.0,
            // No default: a weight under a misspelt name would turn a fault into a merit.
            None => match self.weight_path() {
                Some(path) => bail!("needs `{path}`"),
                None => {
                    bail!("needs `weight` or `points`; `run.fields.weight` can name another field, or \"\" for none")
                }
            },
        };
        let string = |found: &Field| {
            let text = found.as_str().with_context(|| format!("`{}` must be text", found.name))?;
            anyhow::Ok((!text.trim().is_empty()).then(|| text.to_owned()))
        };
        let mut check = at(item, "check").as_ref().map(string).transpose()?.flatten();
        let text = found.as_ref().map(string).transpose()?.flatten().or_else(|| check.clone());
        let mut text = text.with_context(|| match &fields.criterion {
            Some(path) => format!("needs `{path}`"),
            None => "needs `text`, `criterion` or `check`; `run.fields.criterion` can name another field".into(),
        })?;
        if check.is_none()
            && let Some(call) = rule(item, &text)?
        {
            (text, check) = (call.clone(), Some(call));
        }
        if found.is_some_and(|found| found.name == "criteria_description") {
            text = at(item, "name").map(|name| format!("{}: {text}", as_text(&name))).unwrap_or(text);
            for band in BANDS.iter().filter_map(|band| at(item, band)) {
                text += &format!("\n{}: {}", band.name, as_text(&band));
            }
        }
        let tags = find(item, &fields.criterion_tags, &["tags", "type"]).map(|tags| labels(&tags));
        Ok(Criterion { text, weight, tags: tags.unwrap_or_default(), check })
    }

    fn weight_path(&self) -> Option<&str> {
        self.fields.weight.as_deref().filter(|path| !path.is_empty())
    }

    /// Turns a category at the start of the text into a tag.
    fn categorised(&self, mut criterion: Criterion) -> Result<Criterion> {
        const LABEL: &str = " criteria:";
        let text = &criterion.text;
        let has = |start: usize, word: &str| {
            text.get(start..start + word.len()).is_some_and(|found| found.eq_ignore_ascii_case(word))
        };
        let Some(&category) = CATEGORIES.iter().find(|name| has(0, name) && has(name.len(), LABEL)) else {
            return Ok(criterion);
        };
        criterion.text = text[category.len() + LABEL.len()..].trim_start().into();
        criterion.tags.push(category.into());
        criterion.weight = match (category, self.pitfalls) {
            ("pitfall", Some(Pitfalls::Faults)) => -criterion.weight.abs(),
            ("pitfall", Some(Pitfalls::Merits)) => criterion.weight.abs(),
            ("pitfall", None) => bail!(
                "pitfalls are worded both ways, so set `run.pitfalls`: \"faults\" if they describe the mistake, or \
                 \"merits\" if they describe avoiding it. This one is {:?}",
                criterion.text
            ),
            _ => criterion.weight,
        };
        Ok(criterion)
    }
}

fn weight(json: &Json) -> Result<f64> {
    Criterion::checked_weight(as_number(json).with_context(|| format!("the weight {json} is not a number"))?)
}

/// A list of the row's with an entry for each criterion, where criteria are plain text.
fn beside<'a>(found: Option<Field<'a>>, items: &[Json]) -> Result<Option<Vec<Json>>> {
    let Some(found) = found.filter(|_| items.iter().any(Json::is_string)) else { return Ok(None) };
    let list = found.as_array().cloned().or_else(|| serde_json::from_str(found.as_str()?).ok());
    let list = list.filter(|list: &Vec<Json>| list.len() == items.len());
    list.map(Some)
        .with_context(|| format!("`{}` must list {} entries, one for each criterion", found.name, items.len()))
}

/// The call that a criterion stands for, if it is one of RubricHub's rules: an id, with parameters beside it.
fn rule(item: &Json, text: &str) -> Result<Option<String>> {
    let is_marked = find(item, &None, &["tags.verifier", "verifier"]).is_some_and(|by| by.as_str() == Some("rule"));
    let is_id = text.split_once(':').is_some_and(|(family, name)| {
        RULE_FAMILIES.contains(&family) && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    });
    if !is_marked && !is_id {
        return Ok(None);
    }
    let parameters = find(item, &None, &["tags.parameters", "parameters"]).map(Field::unpacked).transpose()?;
    call(text, parameters.as_deref().unwrap_or(&Json::Null)).context("`parameters`").map(Some)
}

/// A call of the check that has `id` for its name. Tables pad the arguments with nulls.
fn call(id: &str, arguments: &Json) -> Result<String> {
    ensure!(arguments.is_object() || arguments.is_null(), "must be an object");
    let given = arguments.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let mut given: Vec<_> = given.map(|(name, value)| format!("{name}={}", whole(value))).collect();
    given.sort();
    Ok(if given.is_empty() { id.to_owned() } else { format!("{id}({})", given.join(", ")) })
}

/// Each instruction's id and arguments, as a call of the check that has the id for its name.
fn instructions(row: &Json) -> Result<Vec<Criterion>> {
    let Some(ids) = at(row, "instruction_id_list").map(Field::unpacked).transpose()? else { return Ok(Vec::new()) };
    let ids = ids.as_array().context("`instruction_id_list` must be a list")?;
    let all = at(row, "kwargs").map(Field::unpacked).transpose()?;
    let all = all.as_ref().and_then(|all| all.as_array()).filter(|all| all.len() == ids.len());
    let all = all.context("`kwargs` must be a list with an entry for each of `instruction_id_list`")?;
    let criterion = |(n, (id, arguments)): (usize, (&Json, &Json))| {
        let id = id.as_str().with_context(|| format!("`instruction_id_list[{n}]` must be text"))?;
        let call = call(id, arguments).with_context(|| format!("`kwargs[{n}]`"))?;
        Ok(Criterion { text: call.clone(), weight: 1.0, tags: vec![id.into()], check: Some(call) })
    };
    ids.iter().zip(all).enumerate().map(criterion).collect()
}
