//! The public constraint, which joins a grammar and a budget for reasoning.

use std::fmt::{self, Display};

use llguidance::Matcher;
use llguidance::api::TopLevelGrammar;

use super::answer;
use super::budget::Budget;
use crate::llm::chat::options::{ChatOptions, OutputFormat};
use crate::llm::constraint::Constraint;
use crate::llm::tokenizer::Tokenizer;
use crate::{Error, Result};

/// Compiling recurses along chains of `$ref`, so its stack grows with the grammar.
const STACK_BYTES_PER_BYTE: usize = 1 << 10;
const MIN_STACK_BYTES: usize = 16 << 20;
const MAX_STACK_BYTES: usize = 1 << 30;

/// Keeps one answer to its format, its tools and its budget for reasoning. Clone it before its
/// first token to use it for several.
#[derive(Clone)]
pub struct AnswerConstraint {
    grammar: Option<Matcher>,
    budget: Option<Budget>,
    mask: Vec<u32>,
}

impl Tokenizer {
    /// The constraint for the answer to `prompt`, which was encoded with `options`. It is `None`
    /// if they have no [format](ChatOptions::output_format), [forced call](ChatOptions::tool_choice),
    /// strict tool or [budget](ChatOptions::reasoning_budget).
    ///
    /// It compiles a grammar, and the first call indexes the vocabulary, so it may take a while.
    ///
    /// # Errors
    /// [`Error::Invalid`] or [`Error::Unsupported`] for a schema or regex that is malformed, too
    /// large or cannot be enforced, and for a call that cannot be forced.
    pub fn answer_constraint(
        &self,
        prompt: &[u32],
        options: &ChatOptions,
    ) -> Result<Option<AnswerConstraint>> {
        let (splitter, prompt_end) = self.answer_splitter(prompt, options);
        let grammar = answer::of_answer(self, splitter.format(), &prompt_end, options)?;
        let grammar = grammar.map(|lark| self.compile(lark)).transpose()?;
        let reasoning = splitter.format().reasonings().next();
        let budget = match options.reasoning_budget.zip(reasoning) {
            Some((tokens, reasoning)) => {
                let vocabulary = self.parser_factory()?.tok_env().clone();
                Some(Budget::new(self, vocabulary, splitter, reasoning, tokens))
            }
            None => None,
        };
        let is_needed = grammar.is_some() || budget.is_some();
        Ok(is_needed.then(|| AnswerConstraint { grammar, budget, mask: Vec::new() }))
    }

    /// The constraint for text that goes on from its prompt, with no reasoning and no calls.
    ///
    /// # Errors
    /// Those of [`Self::answer_constraint`].
    pub fn completion_constraint(&self, format: &OutputFormat) -> Result<AnswerConstraint> {
        let grammar = self.compile(answer::of_completion(self, format)?)?;
        Ok(AnswerConstraint { grammar: Some(grammar), budget: None, mask: Vec::new() })
    }

    fn compile(&self, lark: String) -> Result<Matcher> {
        let factory = self.parser_factory()?;
        let stack = lark.len().saturating_mul(STACK_BYTES_PER_BYTE);
        let compile = || {
            let parser =
                factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(refusal)?;
            let mut matcher = Matcher::new(Ok(parser));
            // A grammar that nothing matches fails here, before the model runs.
            matcher.compute_mask_or_eos().map_err(refusal)?;
            Ok(matcher)
        };
        std::thread::scope(|scope| {
            let builder = std::thread::Builder::new();
            let builder = builder.stack_size(stack.clamp(MIN_STACK_BYTES, MAX_STACK_BYTES));
            let thread = builder.spawn_scoped(scope, compile).map_err(refusal)?;
            thread.join().unwrap_or_else(|_| Err(refusal("it cannot be compiled")))
        })
    }
}

impl Constraint for AnswerConstraint {
    fn allowed(&mut self) -> Result<Option<&[u32]>> {
        self.mask.clear();
        if let Some(token) = self.budget.as_mut().and_then(Budget::forced) {
            self.mask.resize(token as usize / 32, 0);
            self.mask.push(1 << (token % 32));
        } else if let Some(grammar) = &mut self.grammar {
            self.mask.extend(grammar.compute_mask_or_eos().map_err(refusal)?.as_slice());
        } else {
            return Ok(None);
        }
        Ok(Some(&self.mask))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.budget.iter_mut().for_each(|budget| budget.accept(token));
        match &mut self.grammar {
            Some(grammar) if !grammar.is_stopped() => grammar.consume_token(token).map_err(refusal),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for AnswerConstraint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("AnswerConstraint").finish_non_exhaustive()
    }
}

/// The messages of `llguidance` quote the grammar, which the caller did not write.
fn refusal(cause: impl Display) -> Error {
    let cause = cause.to_string();
    let is_quote = |line: &str| {
        let line = line.trim_start().trim_start_matches(|c: char| c.is_ascii_digit()).trim_start();
        line.is_empty() || line.starts_with(['|', '^']) || line == "<non-verbose/>"
    };
    let lines = cause.lines().filter(|line| !is_quote(line)).map(|line| {
        let place = line.strip_prefix("at ").and_then(|line| line.split_once("): "));
        let line = place.map_or(line, |(_, rest)| rest).trim();
        let line = line.split(". Enable '").next().unwrap_or(line);
        &line[..line.floor_char_boundary(300)]
    });
    let cause = Vec::from_iter(lines.take(6)).join(" ");
    Error::Invalid(format!("the schema or regex cannot be enforced: {cause}"))
}
