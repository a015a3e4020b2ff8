//! Continuing a prompt, as a stream of text.

use super::sampler::{Sampler, Sampling};
use super::session::{Feed, Logits, Session};
use super::stop::StopFilter;
use crate::error::Result;
use crate::tokenizer::{Decoder, Tokenizer};

/// How [`Session::generate`] chooses tokens, and when it ends.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The most tokens to generate. By default only the context sets a limit.
    pub max_tokens: Option<usize>,
    /// The text ends just before the first of these.
    pub stop: Vec<String>,
    /// Whether the text goes on from the prompt's, rather than being an answer of its own. Then
    /// it keeps a first space that the tokenizer would drop.
    pub continues_text: bool,
}

/// Why a [`Generation`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The model ended its text or its turn.
    EndToken,
    /// The model wrote a stop string.
    StopString,
    /// [`GenerateOptions::max_tokens`] was reached.
    MaxTokens,
    /// The context has no room for another token.
    ContextFull,
}

/// An iterator that runs one step for each item, and gives the text which that step completes:
/// whole characters, and often none. Dropping it early leaves the session usable.
#[derive(Debug)]
#[must_use = "nothing is generated until it is iterated"]
pub struct Generation<'a> {
    session: &'a mut Session,
    end_tokens: &'a [u32],
    decoder: Decoder<'a>,
    sampler: Sampler,
    stops: StopFilter,
    max_tokens: usize,
    /// The prompt, and then what was generated.
    tokens: Vec<u32>,
    prompt_len: usize,
    ending: Option<Ending>,
    has_failed: bool,
}

impl Session {
    /// Continues `prompt` in sequence 0. What the sequence already shares with the prompt is not
    /// computed again, so a chat can pass the whole conversation at each turn.
    pub fn generate<'a>(
        &'a mut self,
        tokenizer: &'a Tokenizer,
        prompt: &[u32],
        options: &GenerateOptions,
    ) -> Result<Generation<'a>> {
        let sampler = Sampler::new(&options.sampling)?;
        self.model().check_gives_logits()?;
        self.check(&Feed::new(0, prompt, Logits::Last), 0)?;
        self.reuse_prefix(0, prompt)?;
        let decoder = tokenizer.decoder();
        Ok(Generation {
            session: self,
            end_tokens: tokenizer.end_tokens(),
            decoder: if options.continues_text { decoder.continuing() } else { decoder },
            sampler,
            stops: StopFilter::new(&options.stop),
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

    fn step(&mut self) -> Result<String> {
        let unfed = &self.tokens[self.session.tokens(0)?.len()..];
        if unfed.len() > self.session.batch() {
            self.session.feed(&unfed[..self.session.batch()], Logits::None)?;
            return Ok(String::new());
        }
        let token = self.sampler.sample(self.session.feed(unfed, Logits::Last)?, &self.tokens)?;
        self.tokens.push(token);

        let is_end = self.end_tokens.contains(&token);
        let (mut text, stopped) =
            self.stops.push(if is_end { "" } else { self.decoder.push(token)? });
        self.ending = [
            (is_end, Ending::EndToken),
            (stopped, Ending::StopString),
            (self.tokens().len() == self.max_tokens, Ending::MaxTokens),
            (self.tokens.len() > self.session.context(), Ending::ContextFull),
        ]
        .into_iter()
        .find_map(|(holds, ending)| holds.then_some(ending));
        if self.ending.is_some() && !stopped {
            text += &self.stops.flush();
            text += self.decoder.finish();
        }
        Ok(text)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ending.is_some() || self.has_failed {
            return None;
        }
        Some(self.step().inspect_err(|_| self.has_failed = true))
    }
}
