//! Between text and tokens: the tokenizer, the chat template, and grammars for constrained decoding.

mod chat;
pub mod chat_template;
mod grammar;
mod tool_format;
mod tool_template;

pub use self::{
    chat::{Chat, Opening, Prompt},
    grammar::{Allowed, Constraint, Grammars, masked},
    tool_format::ToolFormat,
    tool_template::ToolTemplate,
};
