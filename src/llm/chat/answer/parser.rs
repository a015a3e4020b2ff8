//! The public parser, which joins the decoder, the stop strings and the splitter.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::format::Format;
use super::splitter::Splitter;
use super::stop::StopFilter;
use super::text::{Origin, Text};
use crate::Result;
use crate::llm::chat::message::{Message, Part};
use crate::llm::chat::options::ChatOptions;
use crate::llm::tokenizer::{Decoder, Kind, Tokenizer};

/// Enough of a prompt's end for any marker that opens the reasoning.
const PROMPT_TAIL_TOKENS: usize = 64;

/// Turns one answer's tokens, or its text, into [`Part`]s. Where the stream is cut makes no
/// difference to what they add up to.
#[derive(Clone, Debug)]
pub struct AnswerParser<'a> {
    tokenizer: &'a Tokenizer,
    decoder: Decoder<'a>,
    stops: StopFilter,
    splitter: Splitter,
}

impl Tokenizer {
    /// A parser for the answer to `prompt`, which was encoded with `options`. It finds calls only
    /// if those offer tools; otherwise a call is content.
    pub fn answer_parser(&self, prompt: &[u32], options: &ChatOptions) -> AnswerParser<'_> {
        let (splitter, _) = self.answer_splitter(prompt, options);
        let decoder = self.decoder();
        let decoder = if options.prefill.is_empty() { decoder } else { decoder.continuing() };
        AnswerParser { tokenizer: self, decoder, stops: StopFilter::new(&[]), splitter }
    }

    /// The splitter for an answer, and the end of its prompt as text.
    pub(super) fn answer_splitter(
        &self,
        prompt: &[u32],
        options: &ChatOptions,
    ) -> (Splitter, String) {
        let has_tools = !options.offered_tools().is_empty();
        let format = Format::of(self, &self.template_source(has_tools).unwrap_or_default());
        let mut decoder = self.decoder().showing_control();
        let mut tail = String::new();
        for &id in &prompt[prompt.len().saturating_sub(PROMPT_TAIL_TOKENS)..] {
            tail += decoder.push(id).unwrap_or_default();
        }
        // Calls in different turns should have different ids.
        let mut hasher = DefaultHasher::new();
        prompt.hash(&mut hasher);
        (Splitter::for_answer(format, options, &tail, hasher.finish()), tail)
    }

    /// A parser for text that goes on from its prompt. All of it is content, with the markers of
    /// reasoning and calls left in.
    pub fn completion_parser(&self) -> AnswerParser<'_> {
        let format = Format::of(self, &self.template_source(false).unwrap_or_default());
        let (decoder, splitter) = (self.decoder().continuing(), Splitter::for_completion(format));
        AnswerParser { tokenizer: self, decoder, stops: StopFilter::new(&[]), splitter }
    }
}

impl AnswerParser<'_> {
    /// Ends the answer just before the first of these texts. They are looked for in all that the
    /// model writes, control tokens included.
    pub fn stop_at(self, stops: &[String]) -> Self {
        Self { stops: StopFilter::new(stops), ..self }
    }

    /// What a token completes.
    ///
    /// Where a marker is a control token, ordinary tokens that spell it stay text. A control token
    /// that is no marker of the model's format is left out.
    ///
    /// # Errors
    /// [`Error::UnknownToken`](crate::Error::UnknownToken).
    pub fn push(&mut self, id: u32) -> Result<Vec<Part>> {
        let mut text = Text::new(self.decoder.push(id)?, Origin::Ordinary);
        let vocab = &self.tokenizer.vocab;
        if vocab.kind(id) == Kind::Control {
            text.push(self.decoder.finish(), Origin::Ordinary);
            let is_marker = self.splitter.format().has_token(vocab.text(id));
            text.push(vocab.text(id), if is_marker { Origin::Marker } else { Origin::Control });
        }
        Ok(self.pass(text, false))
    }

    /// What a piece of text completes. Markers are found by their spelling.
    pub fn push_text(&mut self, text: &str) -> Vec<Part> {
        self.pass(Text::new(text, Origin::Unknown), false)
    }

    /// Ends the answer, and gives what was held back. An unfinished call is content.
    pub fn finish(&mut self) -> Vec<Part> {
        let text = Text::new(self.decoder.finish(), Origin::Ordinary);
        self.pass(text, true)
    }

    /// Whether a stop string has come. Anything after it is ignored.
    pub fn is_stopped(&self) -> bool {
        self.stops.is_stopped()
    }

    /// Whether the model is now inside its reasoning.
    pub fn is_reasoning(&self) -> bool {
        self.splitter.is_reasoning()
    }

    /// The parts so far, as the assistant's message.
    pub fn message(&self) -> &Message {
        self.splitter.message()
    }

    fn pass(&mut self, text: Text, is_last: bool) -> Vec<Part> {
        let text = self.stops.push(text, is_last).without(Origin::Control);
        self.splitter.push(text, is_last || self.stops.is_stopped())
    }
}
