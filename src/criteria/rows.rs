//! A task as a row with the usual fields, whatever shape it came in.

use rubrium_actors::{ChatMessage, Criterion, Task};
use serde_json::{Map, Value as Json, json};

use super::found::Found;

pub struct Row {
    /// All but the rubric. Those that Rubrium doesn't read stay, for templates and formulas.
    pub fields: Map<String, Json>,
    pub own: Vec<Criterion>,
    pub found: Vec<Found>,
}

impl Row {
    /// `mapping` is the run's `run.fields`.
    pub fn new(task: &Task, found: Vec<Found>, mapping: &Json) -> Self {
        let prompt = match task.messages.as_slice() {
            [only] if *only == ChatMessage::new("user", &only.content) => json!(only.content),
            turns => json!(turns),
        };
        let mut fields = Map::from_iter([("id".into(), json!(task.id)), ("prompt".into(), prompt)]);
        let [chosen, rejected] = task.preference.clone().map_or([None, None], |pair| pair.map(Some));
        let answers = [("completion", task.completion.clone()), ("chosen", chosen), ("rejected", rejected)];
        fields.extend(answers.into_iter().filter_map(|(name, text)| Some((name.into(), text?.into()))));
        for (name, value) in [("ground_truth", json!(task.ground_truth)), ("tags", json!(task.tags))] {
            fields.extend((!mapping[name].is_null() && !value.is_null()).then(|| (name.into(), value)));
        }
        // If the old rubric stayed where the mapping finds it, a run could train on that without a word.
        let stale = mapping["rubric"].as_str().and_then(|path| path.split('.').next()).unwrap_or("rubric");
        for (name, value) in task.fields.as_object().into_iter().flatten() {
            if ![stale, "rubric"].iter().any(|stale| name.eq_ignore_ascii_case(stale)) {
                fields.entry(name).or_insert_with(|| value.clone());
            }
        }
        Self { fields, own: task.rubric.clone(), found }
    }

    pub fn into_line(mut self) -> String {
        let found = self.found.iter().map(|one| {
            let mut criterion = object(&one.criterion);
            criterion["history"] =
                one.history.iter().map(|(step, event)| json!({ "step": step, "event": event })).collect();
            if one.events_left_out > 0 {
                criterion["events_left_out"] = one.events_left_out.into();
            }
            criterion
        });
        self.fields.shift_insert(2, "rubric".into(), self.own.iter().map(object).chain(found).collect());
        format!("{}\n", Json::Object(self.fields))
    }
}

pub fn object(criterion: &Criterion) -> Json {
    let mut object = json!(criterion);
    object.as_object_mut().filter(|_| criterion.tags.is_empty()).map(|object| object.shift_remove("tags"));
    object
}
