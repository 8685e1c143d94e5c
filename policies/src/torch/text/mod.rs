//! Between text and tokens: the tokenizer, the chat template, and grammars for constrained decoding.

mod chat;
pub mod chat_template;
mod grammar;

pub use self::{
    chat::{Chat, Prompt},
    grammar::{Allowed, Constraint, Grammars, masked},
};
