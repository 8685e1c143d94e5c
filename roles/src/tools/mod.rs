//! Tools and environments that a model calls in the course of a conversation.

mod corpus;
mod host;
mod mcp;
mod openenv;
mod python;
mod search;
mod source;
mod toolbox;

pub use self::{
    corpus::Corpus,
    host::Trouble,
    toolbox::{Kit, Toolbox},
};
