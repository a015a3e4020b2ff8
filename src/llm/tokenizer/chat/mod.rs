//! Conversations to prompts, through the model's Jinja template, and answers back to messages.

mod answer;
mod conversation;
mod disguise;
mod jinja;
mod message;
mod options;
mod prompt;
mod templates;

use super::Tokenizer;
use crate::error::Result;
pub use answer::{AnswerParser, Part};
pub use message::{Message, ToolCall};
pub use options::ChatOptions;
use prompt::Prompter;
pub(super) use templates::Templates;

impl Tokenizer {
    /// The template for conversations without tools: its Jinja source, or only a name such as
    /// `chatml`. Base models have none.
    pub fn chat_template(&self) -> Option<&str> {
        self.templates.get(false)
    }

    /// Uses this template instead of the file's, with or without tools. It is Jinja source, the
    /// name of one of the file's templates, or a name such as `chatml`.
    pub fn set_chat_template(&mut self, source: impl Into<String>) {
        self.templates.choose(source.into());
    }

    /// The prompt as text, as transformers renders it, to be looked at. Encoding it would let a
    /// message forge control tokens; [`Self::encode_chat`] does not.
    pub fn render_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        Prompter::new(self, options)?.text(messages)
    }

    /// The prompt as tokens. Control tokens come from the template only: the text of one in a
    /// message stays text. If the model expects BOS and the template left it out, it is put first.
    ///
    /// Tool calls, results and listed content are put in a form that the template reads. If it
    /// would leave them or the tools out in any form, that is an error.
    pub fn encode_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        Prompter::new(self, options)?.tokens(messages)
    }
}
