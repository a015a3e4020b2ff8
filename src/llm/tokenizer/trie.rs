//! The vocabulary as the trie that grammars are matched against.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::encoder::Tokenizer;
use super::token::Kind;
use crate::{Error, Result};

/// Earley items at one place of an answer. Each tool that may be named there takes a few.
const MAX_ITEMS_IN_ROW: usize = 20_000;
/// Earley items, and steps of the lexer, for the mask of one token.
const MAX_STEP_ITEMS: usize = 200_000;
const MAX_STEP_FUEL: u64 = 500_000;
const MAX_LEXER_STATES: usize = 100_000;

impl Tokenizer {
    /// What compiles grammars for this vocabulary.
    pub(in crate::llm) fn parser_factory(&self) -> Result<&ParserFactory> {
        self.parser_factory.get_or_init(|| build(self)).as_ref().map_err(|cause| {
            Error::Unsupported(format!("this vocabulary cannot be constrained: {cause}"))
        })
    }
}

fn build(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    // No UTF-8 has this byte, so no text of a grammar matches a token that starts with it.
    const MARK: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
    let (vocab, ends) = (&tokenizer.vocab, tokenizer.end_tokens());
    let &end = ends.first().ok_or("it has no end token")?;
    let words = Vec::from_iter((0..vocab.len() as u32).map(|id| {
        if vocab.kind(id) == Kind::Control || ends.binary_search(&id).is_ok() {
            return [&[MARK], vocab.text(id).as_bytes()].concat();
        }
        let mut bytes = Vec::new();
        let is_text = tokenizer.append_bytes(id, false, &mut bytes).is_ok();
        // An empty token is never allowed.
        if is_text && !bytes.contains(&MARK) { bytes } else { Vec::new() }
    }));
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words);
    let env: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(ends)));
    let mut factory = ParserFactory::new_simple(&env).map_err(|cause| cause.to_string())?;
    let limits = factory.quiet().limits_mut();
    limits.max_items_in_row = MAX_ITEMS_IN_ROW;
    limits.step_max_items = MAX_STEP_ITEMS;
    limits.step_lexer_fuel = MAX_STEP_FUEL;
    limits.max_lexer_states = MAX_LEXER_STATES;
    limits.verbose_errors = false;
    Ok(factory)
}
