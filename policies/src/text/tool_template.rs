//! Renders tools, calls and results: by the chat template where it can, and as plain turns where it would lose them.

use anyhow::Result;
use minijinja::Environment;
use rubrium_actors::ChatMessage;
use serde_json::{Map, Value as Json, json};

use super::{ToolFormat, chat_template};

pub struct ToolTemplate {
    template: Environment<'static>,
    /// `bos_token` and the like.
    pub named_tokens: Map<String, Json>,
    pub format: ToolFormat,
    /// What the template writes out itself.
    shows: Shows,
    /// Phi-4-mini's takes the tools as a field of the system message.
    takes_tools_in_system: bool,
}

#[derive(Clone, Copy, Default)]
struct Shows {
    tools: bool,
    calls: bool,
    results: bool,
}

impl ToolTemplate {
    pub fn new(template: Environment<'static>, named_tokens: Map<String, Json>) -> Result<Self> {
        let source = template.get_template("chat")?.source().to_owned();
        let (format, takes_tools_in_system) = (ToolFormat::of_template(&source), source.contains("<|tool|>"));
        let mut own = Self { template, named_tokens, format, shows: Shows::default(), takes_tools_in_system };

        let parameters = json!({ "type": "object", "properties": { "key": { "type": "string", "description": "?" } } });
        let function = json!({ "name": "probe", "description": "(the tool)", "parameters": parameters });
        let tools = [json!({ "type": "function", "function": function })];
        let call =
            ChatMessage::tool_call("call00001", json!({ "name": "probe", "arguments": { "key": "(the call)" } }));
        let result = ChatMessage::tool_result(&call, "(the result)");
        let call = ChatMessage { tool_calls: vec![call], ..ChatMessage::new("assistant", "") };
        let turns = [ChatMessage::new("user", "?"), call, result];
        let has = |turns, text| {
            let all = Shows { tools: true, calls: true, results: true };
            own.render_showing(all, turns, &tools, None).is_ok_and(|rendered| rendered.contains(text))
        };
        let (calls, results) = (has(&turns, "(the call)"), has(&turns, "(the result)"));
        own.shows = Shows { tools: has(&turns[..1], "(the tool)"), calls, results };
        Ok(own)
    }

    /// Every text must have been escaped.
    pub fn render(&self, turns: &[ChatMessage], tools: &[Json], thinking: Option<bool>) -> Result<String> {
        let rendered = self.render_showing(self.shows, turns, tools, thinking);
        if rendered.is_ok() || turns.iter().all(|turn| turn.tool_calls.is_empty() && turn.role != "tool") {
            return rendered;
        }
        // Some take only one call at a time, or only ids of their own kind.
        self.render_showing(Shows { tools: self.shows.tools, ..Shows::default() }, turns, tools, thinking)
    }

    fn render_showing(
        &self,
        shows: Shows,
        turns: &[ChatMessage],
        tools: &[Json],
        thinking: Option<bool>,
    ) -> Result<String> {
        let mut plain: Vec<ChatMessage> = Vec::new();
        for turn in turns.iter().cloned() {
            match turn.role == "tool" {
                true => add_result(&mut plain, turn, shows.results),
                false => plain.push(self.own_words(turn, shows.calls)),
            }
        }
        let is_told = !tools.is_empty() && (!shows.tools || self.takes_tools_in_system);
        if is_told && plain[0].role != "system" {
            plain.insert(0, ChatMessage::new("system", ""));
        }
        let mut messages = json!(plain);
        if is_told && self.takes_tools_in_system {
            messages[0]["tools"] =
                Json::from_iter(tools.iter().map(|tool| tool["function"].clone())).to_string().into();
        } else if is_told {
            messages[0]["content"] = format!("{}\n\n{}", plain[0].content, instructions(tools)).trim_start().into();
        }
        let tools = if is_told || tools.is_empty() { Json::Null } else { json!(tools) };
        chat_template::render(&self.template, &self.named_tokens, messages, tools, thinking)
    }

    fn own_words(&self, mut turn: ChatMessage, shows_calls: bool) -> ChatMessage {
        if !shows_calls && !turn.tool_calls.is_empty() {
            let calls = Vec::from_iter(turn.tool_calls.drain(..).map(|call| call["function"].clone()));
            turn.content = format!("{}\n{}", turn.content, self.format.write(&calls)).trim_start().into();
        }
        // Each template has its own rule for which thinking it keeps.
        if !turn.thinking.is_empty() {
            turn.content = format!("<think>\n{}\n</think>\n\n{}", turn.thinking, turn.content);
        }
        turn
    }
}

/// Where a template knows no tool's turn, results that follow each other are one turn of the user's.
fn add_result(turns: &mut Vec<ChatMessage>, result: ChatMessage, is_shown: bool) {
    let content = result.content.replace("</tool_response>", "&lt;/tool_response>");
    let tagged = format!("<tool_response>\n{content}\n</tool_response>");
    match turns.last_mut().filter(|last| last.role == "user") {
        _ if is_shown => turns.push(ChatMessage { content, ..result }),
        Some(last) => last.content += &format!("\n{tagged}"),
        None => turns.push(ChatMessage::new("user", tagged)),
    }
}

fn instructions(tools: &[Json]) -> String {
    let listed: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let example = ToolFormat::Hermes.write(&[json!({ "name": "NAME", "arguments": {} })]);
    format!("You have these tools:\n{listed}To use one, write:\n{example}")
}
