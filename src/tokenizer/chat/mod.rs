//! Conversations to prompts, through the model's Jinja template.

mod budget;
mod builtins;
mod disguise;
mod jinja;
mod metering;
mod python;
mod source;

use std::collections::BTreeMap;

use minijinja::Value;
use serde::{Deserialize, Serialize};

use super::Tokenizer;
use super::markers::Piece;
use super::vocab::Kind;
use crate::error::{Error, Result};
use disguise::Disguise;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, or another role that the template knows.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// What a chat template is given beside the messages.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    variables: BTreeMap<String, Value>,
}

impl ChatOptions {
    /// Whether the prompt ends by opening the assistant's turn, as it does by default.
    pub fn add_generation_prompt(self, add: bool) -> Self {
        self.variable("add_generation_prompt", add)
    }

    /// Sets a variable of the template, such as `enable_thinking` or `tools`. Like the template
    /// itself, and unlike a message, its text may yield control tokens.
    pub fn variable(mut self, name: impl Into<String>, value: impl Serialize) -> Self {
        self.variables.insert(name.into(), Value::from_serialize(value));
        self
    }
}

impl Tokenizer {
    /// The source of the Jinja template for conversations. Base models have none.
    pub fn chat_template(&self) -> Option<&str> {
        self.chat_template.as_deref()
    }

    /// Uses this template instead of the file's.
    pub fn set_chat_template(&mut self, source: impl Into<String>) {
        self.chat_template = Some(source.into());
    }

    /// The prompt as text, to be looked at. Encoding it would let a message forge control tokens;
    /// [`Self::encode_chat`] does not.
    pub fn render_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let source = self.chat_template().ok_or_else(|| {
            Error::Unsupported("the model has no chat template; use it for plain completion".into())
        })?;
        let mut variables = BTreeMap::from([
            ("add_generation_prompt", Value::from(true)),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
        ]);
        let vocab = &self.vocab;
        for (name, id) in [
            ("bos_token", vocab.bos),
            ("eos_token", vocab.eos),
            ("unk_token", vocab.unknown),
            ("pad_token", vocab.padding),
        ] {
            variables.extend(id.map(|id| (name, vocab.text(id).into())));
        }
        variables.extend(options.variables.iter().map(|(name, value)| (&**name, value.clone())));
        variables.insert("messages", Value::from_serialize(messages));
        jinja::render(source, &variables, messages)
    }

    /// The prompt as tokens. Control tokens come from the template only: the text of one in a
    /// message stays text. If the model expects BOS and the template left it out, it is put first.
    pub fn encode_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let disguise = Disguise::new(self, messages)?;
        let render = |hide: &dyn Fn(&str) -> String| {
            let hide = |m: &Message| Message::new(hide(&m.role), hide(&m.content));
            self.render_chat(&messages.iter().map(hide).collect::<Vec<_>>(), options)
        };

        // Hiding only whole markers leaves the template free to look for, say, `</think>`.
        let starts = |text: &str| self.control_tokens_in(text).map(|found| found.0).collect();
        let mut prompt = render(&|text| disguise.hide_at(text, starts(text)))?;
        // But a template that joins or edits messages might assemble a marker from harmless parts.
        // It cannot once every first character is hidden, so the two prompts must agree.
        if !disguise.is_empty() {
            let cautious = render(&|text| disguise.hide_all(text))?;
            let ids = |text| self.control_tokens_in(text).map(|found| found.1);
            if !ids(&prompt).eq(ids(&cautious)) {
                prompt = cautious;
            }
        }

        let mut ids = Vec::new();
        for piece in self.markers.split(&self.vocab, &prompt, true) {
            match piece {
                Piece::Marker(id) => ids.push(id),
                Piece::Text(text) => self.encode_into(&disguise.reveal(text), false, &mut ids),
            }
        }
        self.open(&mut ids);
        Ok(ids)
    }

    /// The offset and the id of each.
    fn control_tokens_in(&self, text: &str) -> impl Iterator<Item = (usize, u32)> {
        self.markers.find(text).filter(|&(_, id)| self.vocab.kind(id) == Kind::Control)
    }
}
