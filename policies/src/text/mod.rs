//! Between text and tokens: a model's tokenizer and chat template. Nothing here needs libtorch.

mod chat;
pub mod chat_template;
mod files;
mod sample;
mod tool_format;
mod tool_template;

#[cfg(feature = "torch")]
pub use self::files::CONFIG;
pub use self::{
    chat::{Chat, Opening, Prompt},
    files::{TextFiles, inspected, read_config},
    sample::{Completion, scoring_temperature},
    tool_format::ToolFormat,
    tool_template::ToolTemplate,
};
