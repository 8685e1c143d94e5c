//! Constrained decoding: which tokens a grammar allows next. The sampler and the trainer both take their masks from
//! here.

use std::{array::from_fn, collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use llguidance::{Matcher, ParserFactory, api::TopLevelGrammar, toktrie::SimpleVob};
use tch::{Kind, Tensor};
use toktrie_hf_tokenizers::ByteTokenizer;

use super::kernels::upload;
use crate::text::Chat;

pub struct Grammars {
    chat: Arc<Chat>,
    vocab_size: usize,
    /// Built on first use, since it indexes the whole vocabulary.
    factory: Option<ParserFactory>,
    compiled: HashMap<Arc<str>, Matcher>,
}

/// One output's place in its grammar.
pub struct Constraint(Matcher);

pub type Allowed = SimpleVob;

impl Grammars {
    pub fn new(chat: Arc<Chat>, vocab_size: usize) -> Self {
        Self { chat, vocab_size, factory: None, compiled: HashMap::new() }
    }

    pub fn start(&mut self, grammar: Option<&Arc<str>>) -> Result<Option<Constraint>> {
        let Some(grammar) = grammar else { return Ok(None) };
        if !self.compiled.contains_key(grammar) {
            let parser = self.factory()?.create_parser(TopLevelGrammar::from_lark(grammar.to_string()));
            self.compiled.insert(grammar.clone(), Matcher::new(Ok(parser.context("the grammar doesn't compile")?)));
        }
        Ok(Some(Constraint(self.compiled[grammar].deep_clone())))
    }

    fn factory(&mut self) -> Result<&ParserFactory> {
        if let Some(ref factory) = self.factory {
            return Ok(factory);
        }
        let mut tokenizer = ByteTokenizer::from_tokenizer(self.chat.tokenizer.clone())?;
        tokenizer.set_eos_tokens(&self.chat.end_tokens);
        let mut factory = ParserFactory::new_simple(&tokenizer.into_tok_env(Some(self.vocab_size))?)?;
        factory.quiet();
        Ok(self.factory.insert(factory))
    }
}

impl Constraint {
    /// What may follow `previous`, which is the output's last token so far.
    pub fn allowed_after(&mut self, previous: Option<u32>) -> Result<Allowed> {
        if let Some(token) = previous {
            self.0.consume_token(token).context("an output broke its grammar")?;
        }
        self.0.compute_mask_or_eos()
    }
}

/// Logits with those that a grammar forbids at -∞. `allowed` is empty, or has an entry for each row.
pub fn masked(logits: Tensor, allowed: &[Allowed]) -> Tensor {
    if allowed.is_empty() {
        return logits;
    }
    // The masks travel as bits, and a table spreads each byte of them over eight flags.
    let (vocab_size, device) = (logits.size()[1], logits.device());
    let words = allowed.iter().flat_map(|row| &row.as_slice()[..(vocab_size as usize).div_ceil(32)]);
    let bytes = upload(&words.flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>(), device);
    let flags: [i64; 256] = from_fn(|byte| i64::from_ne_bytes(from_fn(|bit| u8::from(byte >> bit & 1 == 0))));
    let forbidden = upload(&flags, device).take(&bytes.to_kind(Kind::Int64)).view_dtype(Kind::Bool);
    logits.masked_fill(&forbidden.view([allowed.len() as i64, -1]).narrow(1, 0, vocab_size), f64::NEG_INFINITY)
}
