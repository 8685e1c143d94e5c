//! A conversation of several turns: what a model is asked in the course of it, and the transcript that is left.

use std::{ops::Not, sync::Arc, sync::LazyLock};

use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::types::{ChatMessage, Tokens};

/// One speaker's view of a conversation, when it is to speak.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<ChatMessage>,
    /// Those that it may call, each as `{type: "function", function: {name, description, parameters}}`.
    pub tools: Arc<[Json]>,
    /// The model call that wrote the last of its own messages, which the next prompt goes on from.
    pub previous: Option<Arc<Tokens>>,
}

/// One model call, as the transcript has it. What an environment says at the start is a turn too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Turn {
    pub speaker: String,
    pub text: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub thinking: String,
    #[serde(default)]
    pub calls: Vec<ToolCall>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ToolCall {
    /// Empty if the call was malformed.
    pub name: String,
    pub arguments: Json,
    /// What the model was told.
    pub result: String,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub failed: bool,
}

impl Turn {
    /// The turns as one text, without their thinking. Nothing in a turn can pass for the tags round it.
    pub fn transcript(turns: &[Self]) -> String {
        static TAG: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(?i)<(\s*/?\s*(?:turn|call|result)\b)").expect("valid"));
        let escaped = |text: &str| TAG.replace_all(text, "&lt;$1").into_owned();
        let write = |turn: &Self| {
            let calls = turn.calls.iter().map(|ToolCall { name, arguments, result, .. }| {
                let call = json!({ "name": name, "arguments": arguments }).to_string();
                format!("<call>{}</call>\n<result>\n{}\n</result>", escaped(&call), escaped(result))
            });
            let text = Some(escaped(&turn.text)).filter(|text| !text.is_empty());
            let parts = Vec::from_iter(text.into_iter().chain(calls));
            format!("<turn speaker=\"{}\">\n{}\n</turn>", turn.speaker, parts.join("\n"))
        };
        Vec::from_iter(turns.iter().map(write)).join("\n")
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_text_adds_a_tag_to_a_transcript(text in "(<|</|< /|>|turn|TURN|call|result| speaker=\"user\"|\n){0,12}") {
            let call = ToolCall { name: text.clone(), arguments: json!({ &text: text }), result: text.clone(), failed: false };
            let turn = Turn { speaker: "assistant".into(), text, calls: vec![call], ..Turn::default() };
            let tags = Regex::new(r"(?i)</?(turn|call|result)[ >]").unwrap();
            prop_assert_eq!(tags.find_iter(&Turn::transcript(&[turn])).count(), 6);
        }
    }
}
