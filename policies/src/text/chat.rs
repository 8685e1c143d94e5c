//! Conversations to tokens and back, by the model's own tokenizer and chat template.

use std::sync::{Arc, OnceLock};

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Context, Result, anyhow, ensure};
use minijinja::Environment;
use rubrium_actors::{ChatMessage, Tokens, escape_all, split_thinking};
use serde_json::{Map, Value as Json, json};
use tokenizers::{AddedToken, Tokenizer};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{TextFiles, ToolFormat, ToolTemplate, chat_template};

/// Stands on both sides of the number of a literal while a template renders. Unicode reserves it for such use.
const MARK: char = '\u{fdd0}';

pub struct Chat {
    pub tokenizer: Tokenizer,
    /// Every token that the model's files declare to end an output.
    pub end_tokens: Vec<u32>,
    /// The same tokenizer, but reading a control token as the text that spells it.
    plain_tokenizer: Tokenizer,
    /// What must not be taken for markup where a message holds it: the control tokens, and the mark.
    literals: Vec<String>,
    literal_finder: AhoCorasick,
    template: ToolTemplate,
    pub(super) vocab_size: i64,
    context_length: usize,
    vocabulary: OnceLock<u64>,
}

pub struct Prompt {
    pub ids: Arc<[u32]>,
    /// Whether the template ended it with `<think>`.
    pub opens_thinking: bool,
}

/// How a prompt ends.
#[derive(Clone, Copy)]
pub enum Opening {
    /// As the template writes it, given `enable_thinking`.
    Open(Option<bool>),
    /// So that the answer itself comes next, even from a model whose template always has it think.
    Direct,
}

impl Chat {
    pub fn load(files: &TextFiles, vocab_size: i64, context_length: usize) -> Result<Self> {
        let parse = |text: &str| Tokenizer::from_bytes(text).map_err(|e| anyhow!("tokenizer.json: {e}"));
        let mut tokenizer = parse(files.text("tokenizer.json")?)?;
        if tokenizer.get_vocab_size(true) as i64 > vocab_size {
            // A text-only model may come with control tokens for images, and no embeddings for them.
            let mut json = files.json("tokenizer.json")?;
            let is_usable = |token: &Json| token["special"] != true || token["id"].as_i64() < Some(vocab_size);
            json["added_tokens"].as_array_mut().into_iter().for_each(|added| added.retain(is_usable));
            tokenizer = parse(&json.to_string())?;
        }
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let tokens = tokenizer.get_vocab_size(true);
        ensure!(tokens as i64 <= vocab_size, "the tokenizer has {tokens} tokens, but the model only {vocab_size}");
        let settings = files.json_if_present("tokenizer_config.json")?;
        let older_settings = files.json_if_present("special_tokens_map.json")?;
        let named = [&older_settings, &settings].into_iter().filter_map(Json::as_object).flatten();
        let named_tokens: Map<String, Json> = named
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into())))
            .collect();

        let declared = [files.json_if_present("generation_config.json")?, files.json("config.json")?].map(|json| {
            let ids = &json["eos_token_id"];
            ids.as_array().cloned().unwrap_or_else(|| vec![ids.clone()])
        });
        let mut end_tokens: Vec<u32> =
            declared.iter().flatten().filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        end_tokens.extend(named_tokens.get("eos_token").and_then(|token| tokenizer.token_to_id(token.as_str()?)));
        end_tokens.sort_unstable();
        end_tokens.dedup();
        ensure!(!end_tokens.is_empty(), "the model's files declare no end token");

        let template = chat_template::compile(files, &settings)?;
        let controls = control_tokens(&tokenizer, &template, &named_tokens);
        let mut plain_tokenizer = tokenizer.clone();
        plain_tokenizer.add_special_tokens(&controls);
        plain_tokenizer.set_encode_special_tokens(true);
        let literals: Vec<String> = controls.into_iter().map(|token| token.content).chain([MARK.into()]).collect();

        Ok(Self {
            literal_finder: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&literals)?,
            template: ToolTemplate::new(template, named_tokens)?,
            vocab_size,
            context_length,
            tokenizer,
            end_tokens,
            plain_tokenizer,
            literals,
            vocabulary: OnceLock::new(),
        })
    }

    /// `previous` is the call that wrote the last assistant's turn. Where the template keeps that turn and all before
    /// it, the prompt goes on from the very ids of that call, which encoding their text again would often change.
    pub fn prompt_after(
        &self,
        messages: &[ChatMessage],
        tools: &[Json],
        opening: Opening,
        previous: Option<&Tokens>,
    ) -> Result<Prompt> {
        let rendered = self.render(messages, tools, opening)?;
        let own = messages.iter().rposition(|turn| turn.role == "assistant");
        if let Some((own, Tokens { prompt, output, .. })) = own.zip(previous)
            && let Some((reply, rest)) = self.reply_in(&rendered, &self.render(&messages[..own], tools, opening)?)
            && (reply.contains("</think>") || !self.decode(output)?.contains("</think>"))
        {
            // The template's end of the turn stands in only where a stop string left the model's own out.
            let has_end = output.last().is_some_and(|last| self.end_tokens.contains(last));
            let ids = [prompt, &output[..], &self.encode(rest)?.ids[usize::from(has_end)..]].concat();
            return Ok(Prompt { ids: ids.into(), opens_thinking: opens_thinking(&rendered) });
        }
        self.encode(&rendered)
    }

    /// If `rendered` goes on from `opening`: the model's turn there, and the rest from its end token on.
    fn reply_in<'a>(&self, rendered: &'a str, opening: &str) -> Option<(&'a str, &'a str)> {
        let after = rendered.strip_prefix(opening)?;
        let ends = self.end_tokens.iter().filter_map(|&id| self.tokenizer.id_to_token(id));
        // Only a control token is sure to be the template's own.
        let end = ends.filter(|end| self.literals.contains(end)).filter_map(|end| after.find(&end)).min()?;
        Some(after.split_at(end))
    }

    pub fn tool_format(&self) -> ToolFormat {
        self.template.format
    }

    /// As text, whatever control tokens it spells.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(encode(&self.plain_tokenizer, text)?.get_ids().into())
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.decode_keeping(ids, &[])
    }

    /// Control tokens are no part of an answer, but for `kept`.
    pub fn decode_keeping(&self, ids: &[u32], kept: &[&str]) -> Result<String> {
        // Some tokenizers count the think tags among them.
        let added = self.tokenizer.get_added_vocabulary();
        let is_control =
            |token: String| added.is_special_token(&token) && !token.ends_with("think>") && !kept.contains(&&*token);
        let shown: Vec<u32> =
            ids.iter().copied().filter(|&id| !added.simple_id_to_token(id).is_some_and(is_control)).collect();
        self.tokenizer.decode(&shown, false).map_err(anyhow::Error::from_boxed)
    }

    /// One token's text, which is empty for a token that ends an output.
    pub fn spell(&self, id: u32) -> Result<String> {
        if self.end_tokens.contains(&id) { Ok(String::new()) } else { self.decode(&[id]) }
    }

    /// The tokens with which a reply of yes, and one of no, can begin.
    pub fn verdict_tokens(&self) -> Result<[Vec<i64>; 2]> {
        let first_tokens = |word: &str| {
            let spellings = [word.to_owned(), word.to_lowercase(), word.to_uppercase()];
            let mut ids = Vec::new();
            for spelling in spellings.iter().flat_map(|spelling| [spelling.clone(), format!(" {spelling}")]) {
                let encoded = encode(&self.tokenizer, &spelling)?;
                // The first piece of a split spelling starts other words too, so it stands in only for the usual one.
                if encoded.len() == 1 || spelling == word {
                    ids.extend(encoded.get_ids().first().map(|&id| i64::from(id)).filter(|id| !ids.contains(id)));
                }
            }
            anyhow::Ok(ids)
        };
        Ok([first_tokens("Yes")?, first_tokens("No")?])
    }

    /// What a model would write after `opening` to give `completion`. Its think tags are markup, and nothing else is.
    fn render_reply(
        &self,
        messages: &[ChatMessage],
        tools: &[Json],
        opening: &str,
        completion: &str,
        thinking: Option<bool>,
    ) -> Result<String> {
        if let Some(reply) = self.render_calls(messages, tools, opening, completion, thinking)? {
            return Ok(reply);
        }
        let (_, answer) = split_thinking(completion, false);
        if answer.len() == completion.len() || thinking == Some(false) {
            // A model that could think first learns to close its thinking at once.
            let direct = self.render(messages, tools, Opening::Direct)?;
            return Ok(format!("{}{}", direct.strip_prefix(opening).unwrap_or_default(), self.hide_literals(answer)));
        }
        let inside = completion.trim_start().strip_prefix("<think>");
        let (tag, rest) = match (opens_thinking(opening), inside) {
            (true, _) => ("", inside.unwrap_or(completion).trim_start()),
            (false, Some(inside)) => ("<think>", inside),
            (false, None) => ("<think>\n", completion),
        };
        let parts: Vec<String> = rest.splitn(2, "</think>").map(|part| self.hide_literals(part)).collect();
        Ok(format!("{tag}{}", parts.join("</think>")))
    }

    /// A completion that calls tools, as only the template knows how to write it. Absent if it can stand as it is.
    fn render_calls(
        &self,
        messages: &[ChatMessage],
        tools: &[Json],
        opening: &str,
        completion: &str,
        thinking: Option<bool>,
    ) -> Result<Option<String>> {
        if tools.is_empty() {
            return Ok(None);
        }
        let (thought, answer) = split_thinking(completion, false);
        let (content, calls) = ToolFormat::Hermes.read(answer, tools).context("the completion's call is malformed")?;
        if calls.is_empty() {
            return Ok(None);
        }
        let call = |(n, call)| ChatMessage::tool_call(&format!("call{n:05}"), call);
        let tool_calls = Vec::from_iter(calls.into_iter().enumerate().map(call));
        let results = Vec::from_iter(tool_calls.iter().map(|call| ChatMessage::tool_result(call, "?")));
        let thought = if thinking == Some(false) { "" } else { thought };
        let turn = ChatMessage { tool_calls, thinking: thought.into(), ..ChatMessage::new("assistant", content) };
        // One template writes a turn as the model would only while it is the last, and another only once it is not.
        for after in [&[][..], &results] {
            let all = [messages, std::slice::from_ref(&turn), after].concat();
            if let Some((reply, _)) = self.reply_in(&self.render(&all, tools, Opening::Open(thinking))?, opening) {
                return Ok(Some(reply.into()));
            }
        }
        ensure!(self.tool_format() == ToolFormat::Hermes, "the chat template doesn't show how the model writes a call");
        Ok(None)
    }

    /// The token that the template ends the model's turn with or, if that wouldn't stop the model, its own end token.
    pub fn end_of_turn(&self) -> Result<u32> {
        const REPLY: &str = "(the reply)";
        let turns = [ChatMessage::new("user", "?"), ChatMessage::new("assistant", REPLY)];
        let rendered = self.render(&turns, &[], Opening::Open(None))?;
        let after = encode(&self.tokenizer, rendered.split_once(REPLY).map_or("", |(_, after)| after))?;
        let own =
            self.template.named_tokens.get("eos_token").and_then(|token| self.tokenizer.token_to_id(token.as_str()?));
        let templates = after.get_ids().iter().copied().find(|id| self.end_tokens.contains(id));
        Ok(templates.or(own).unwrap_or(self.end_tokens[0]))
    }

    fn hide_literals(&self, text: &str) -> String {
        let mut hidden = String::new();
        self.literal_finder.replace_all_with(text, &mut hidden, |found, _, hidden| {
            hidden.push_str(&format!("{MARK}{}{MARK}", found.pattern().as_usize()));
            true
        });
        hidden
    }

    fn render(&self, messages: &[ChatMessage], tools: &[Json], opening: Opening) -> Result<String> {
        let hide = |text: &str| self.hide_literals(text);
        let turns = Vec::from_iter(messages.iter().map(|turn| turn.escaped(&hide)));
        let tools = Vec::from_iter(tools.iter().map(|tool| escape_all(tool.clone(), &hide)));
        match opening {
            Opening::Open(thinking) => self.template.render(&turns, &tools, thinking),
            Opening::Direct => {
                let text = self.template.render(&turns, &tools, Some(false))?;
                Ok(if opens_thinking(&text) { text + "\n</think>\n\n" } else { text })
            }
        }
    }

    fn encode(&self, rendered: &str) -> Result<Prompt> {
        let mut ids = Vec::new();
        for (n, piece) in rendered.split(MARK).enumerate() {
            let literal = piece.parse().ok().filter(|_| n % 2 == 1).and_then(|number: usize| self.literals.get(number));
            let encoded =
                literal.map_or_else(|| encode(&self.tokenizer, piece), |text| encode(&self.plain_tokenizer, text));
            ids.extend_from_slice(encoded?.get_ids());
        }
        ensure!(!ids.is_empty(), "the model's chat template gave an empty prompt");
        Ok(Prompt { ids: ids.into(), opens_thinking: opens_thinking(rendered) })
    }
}

impl rubrium_actors::Tokenizer for Chat {
    fn prompt(&self, messages: &[ChatMessage], thinking: Option<bool>) -> Result<Vec<u32>> {
        Ok(self.prompt_after(messages, &[], Opening::Open(thinking), None)?.ids.to_vec())
    }

    fn direct_prompt(&self, messages: &[ChatMessage]) -> Result<Vec<u32>> {
        Ok(self.prompt_after(messages, &[], Opening::Direct, None)?.ids.to_vec())
    }

    fn token_ends(&self, text: &str) -> Result<Vec<usize>> {
        Ok(encode(&self.plain_tokenizer, text)?.get_offsets().iter().map(|&(_, end)| end).collect())
    }

    fn example(&self, messages: &[ChatMessage], completion: &str, thinking: Option<bool>) -> Result<[Vec<u32>; 2]> {
        self.example_with_tools(messages, &[], completion, thinking)
    }

    fn example_with_tools(
        &self,
        messages: &[ChatMessage],
        tools: &[Json],
        completion: &str,
        thinking: Option<bool>,
    ) -> Result<[Vec<u32>; 2]> {
        let opening = self.render(messages, tools, Opening::Open(thinking))?;
        let reply = self.render_reply(messages, tools, &opening, completion, thinking)?;
        let prompt = self.encode(&opening)?.ids.to_vec();
        // Alone, a reply may gain a space before it. After its prompt, it may merge with the prompt's last token.
        let mut output = match self.encode(&(opening + &reply))?.ids.strip_prefix(&*prompt) {
            Some(output) => output.to_vec(),
            None => self.encode(&reply)?.ids.to_vec(),
        };
        output.push(self.end_of_turn()?);
        Ok([prompt, output])
    }

    fn vocabulary(&self) -> Option<u64> {
        let hash = |(token, id): (String, u32)| xxh3_64_with_seed(token.as_bytes(), id.into());
        Some(
            *self
                .vocabulary
                .get_or_init(|| self.tokenizer.get_vocab(true).into_iter().map(hash).fold(0, u64::wrapping_add)),
        )
    }

    fn context_length(&self) -> usize {
        self.context_length
    }
}

fn opens_thinking(rendered: &str) -> bool {
    rendered.trim_end().ends_with("<think>")
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<tokenizers::Encoding> {
    tokenizer.encode(text, false).map_err(anyhow::Error::from_boxed)
}

/// The special tokens, and the markers of turns that some tokenizers, such as DeepSeek's, don't flag as special.
fn control_tokens(tokenizer: &Tokenizer, template: &Environment, named_tokens: &Map<String, Json>) -> Vec<AddedToken> {
    let written = |roles: &[&str]| {
        let messages = roles.iter().map(|role| json!(ChatMessage::new(role, "?"))).collect();
        chat_template::render(template, named_tokens, messages, Json::Null, None).unwrap_or_default()
    };
    // Some templates refuse a system message.
    let markup = written(&["user", "assistant", "user"]) + &written(&["system", "user"]);
    let is_marker = |text: &str| {
        let is_tag = text.starts_with(['<', '[']) && !text.ends_with("think>");
        text.starts_with("<|") || text.starts_with("<｜") || (is_tag && markup.contains(text))
    };
    let added = tokenizer.get_added_tokens_decoder().into_values();
    added.filter(|token| token.special || is_marker(&token.content)).map(|token| token.special(true)).collect()
}
