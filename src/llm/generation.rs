//! Continuing a prompt, as a stream of text.

use std::borrow::Cow;

use super::chat::{AnswerConstraint, AnswerParser, ChatOptions, Message, Part};
use super::constraint::Constraint;
use super::ending::Ending;
use super::sampler::Sampler;
use super::sampling::Sampling;
use super::session::{Feed, Logits, Session};
use super::tokenizer::Tokenizer;
use crate::Result;

/// How [`Session::generate`] chooses tokens, and when it ends.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// How tokens are chosen. By default it [defers](Sampling::defers_to_model) to the model's
    /// file for each setting that is left at its default value.
    pub sampling: Sampling,
    /// The most tokens to generate. By default only the context sets a limit.
    pub max_tokens: Option<usize>,
    /// The text ends just before the first of these, which may be the text of a control token.
    pub stop: Vec<String>,
    /// Whether the text goes on from the prompt's, rather than being an answer of its own. Then
    /// it keeps a first space that the tokenizer would drop, and all of it is content.
    pub continues_text: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        let sampling = Sampling { defers_to_model: true, ..Sampling::default() };
        Self { sampling, max_tokens: None, stop: vec![], continues_text: false }
    }
}

/// An iterator that runs one step for each item, and gives the content which that step completes:
/// whole characters, and often none. [`Self::next_parts`] gives reasoning and tool calls too.
/// Dropping it early leaves the session usable.
#[derive(Debug)]
#[must_use = "nothing is generated until it is iterated"]
pub struct Generation<'a> {
    session: &'a mut Session,
    end_tokens: &'a [u32],
    parser: AnswerParser<'a>,
    constraint: Option<AnswerConstraint>,
    sampler: Sampler,
    max_tokens: usize,
    /// The prompt, and then what was generated.
    tokens: Vec<u32>,
    prompt_len: usize,
    ending: Option<Ending>,
    has_failed: bool,
}

impl Session {
    /// Answers a conversation in sequence 0, with calls of the tools that `chat` offers.
    ///
    /// # Errors
    /// Those of [`Tokenizer::encode_chat`] and [`Self::answer`].
    pub fn chat<'a>(
        &'a mut self,
        tokenizer: &'a Tokenizer,
        messages: &[Message],
        chat: &ChatOptions,
        options: &GenerateOptions,
    ) -> Result<Generation<'a>> {
        self.answer(tokenizer, &tokenizer.encode_chat(messages, chat)?, chat, options)
    }

    /// Continues `prompt` in sequence 0. What the sequence already shares with the prompt is not
    /// computed again, so a chat can pass the whole conversation at each turn.
    ///
    /// # Errors
    /// For an embedding model, a sampling setting that is out of its range, or a prompt that is
    /// empty, has an unknown token or is longer than the context. The iterator gives those of
    /// [`Self::feed`].
    pub fn generate<'a>(
        &'a mut self,
        tokenizer: &'a Tokenizer,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Generation<'a>> {
        self.answer(tokenizer, prompt, &ChatOptions::default(), options)
    }

    /// Like [`Self::chat`], for a prompt that was already encoded with these `chat` options.
    ///
    /// # Errors
    /// Those of [`Self::generate`] and [`Tokenizer::answer_constraint`].
    pub fn answer<'a>(
        &'a mut self,
        tokenizer: &'a Tokenizer,
        prompt: &[u32],
        chat: &ChatOptions,
        options: &GenerateOptions,
    ) -> Result<Generation<'a>> {
        let sampler = Sampler::for_file(&options.sampling, self.model().file().metadata())?;
        self.model().check_gives_logits()?;
        self.check(&Feed::new(0, prompt, Logits::Last), 0)?;
        let constraint = tokenizer.answer_constraint(prompt, chat)?;
        self.reuse_prefix(0, prompt)?;
        self.expect_length(0, prompt.len())?;
        let parser = match options.continues_text {
            true => tokenizer.completion_parser(),
            false => tokenizer.answer_parser(prompt, chat),
        };
        Ok(Generation {
            session: self,
            end_tokens: tokenizer.end_tokens(),
            parser: parser.stop_at(&options.stop),
            constraint,
            sampler,
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            tokens: prompt.to_vec(),
            prompt_len: prompt.len(),
            ending: (options.max_tokens == Some(0)).then_some(Ending::MaxTokens),
            has_failed: false,
        })
    }
}

impl Generation<'_> {
    /// The tokens generated so far, an end token included.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// Why it ended, once it has.
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    /// The answer so far, as the message to add to the conversation.
    pub fn message(&self) -> &Message {
        self.parser.message()
    }

    /// Runs one step, as `next` does, and gives all that it completes: often nothing.
    pub fn next_parts(&mut self) -> Option<Result<Vec<Part>>> {
        if self.ending.is_some() || self.has_failed {
            return None;
        }
        Some(self.step().inspect_err(|_| self.has_failed = true))
    }

    fn step(&mut self) -> Result<Vec<Part>> {
        let unfed = &self.tokens[self.session.tokens(0)?.len()..];
        if unfed.len() > self.session.batch() {
            self.session.feed(&unfed[..self.session.batch()], Logits::None)?;
            return Ok(Vec::new());
        }
        let mut logits = Cow::Borrowed(self.session.feed(unfed, Logits::Last)?);
        if let Some(mask) = self.constraint.as_mut().map(|it| it.allowed()).transpose()?.flatten() {
            for (token, logit) in logits.to_mut().iter_mut().enumerate() {
                if mask.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        let token = self.sampler.sample(&logits, &self.tokens)?;
        self.constraint.iter_mut().try_for_each(|it| it.accept(token))?;
        self.tokens.push(token);

        let is_end = self.end_tokens.contains(&token);
        let mut parts = if is_end { Vec::new() } else { self.parser.push(token)? };
        self.ending = [
            (is_end, Ending::EndToken),
            (self.parser.is_stopped(), Ending::StopString),
            (self.tokens().len() == self.max_tokens, Ending::MaxTokens),
            (self.tokens.len() > self.session.context(), Ending::ContextFull),
        ]
        .into_iter()
        .find_map(|(holds, ending)| holds.then_some(ending));
        if self.ending.is_some() {
            parts.extend(self.parser.finish());
        }
        Ok(parts)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let content = |part| if let Part::Content(text) = part { Some(text) } else { None };
        Some(self.next_parts()?.map(|parts| parts.into_iter().filter_map(content).collect()))
    }
}
