//! Renders a conversation, and cuts the text into tokens.

use std::borrow::Cow;
use std::collections::BTreeMap;

use minijinja::Value;

use super::answer::Format;
use super::conversation::{Conversation, Form};
use super::disguise::Disguise;
use super::jinja;
use super::message::{Message, REASONING_KEYS};
use super::options::{ChatOptions, EFFORT, THINKING_SWITCHES};
use crate::error::{Error, Result};
use crate::llm::tokenizer::Tokenizer;
use crate::llm::tokenizer::markers::Piece;
use crate::llm::tokenizer::vocab::Kind;

/// A template with its options.
pub(super) struct Prompter<'a> {
    tokenizer: &'a Tokenizer,
    options: &'a ChatOptions,
    source: Cow<'a, str>,
    reasoning_key: &'static str,
}

impl<'a> Prompter<'a> {
    pub fn new(tokenizer: &'a Tokenizer, options: &'a ChatOptions) -> Result<Self> {
        let source = tokenizer.templates.source(!options.offered_tools().is_empty())?;
        if options.effort.is_some() && !source.contains(EFFORT) {
            return Err(Error::Unsupported(format!(
                "the chat template has no `{EFFORT}`, so the effort cannot be set for this model"
            )));
        }
        let reasoning_key = REASONING_KEYS.into_iter().find(|key| reads_key(&source, key));
        let reasoning_key = reasoning_key.unwrap_or(REASONING_KEYS[0]);
        Ok(Self { tokenizer, options, source, reasoning_key })
    }

    pub fn text(&self, messages: &[Message]) -> Result<String> {
        self.render(&Conversation::new(messages, &self.options.tools, self.reasoning_key))
    }

    pub fn tokens(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let tokenizer = self.tokenizer;
        let given = Conversation::new(messages, &self.options.tools, self.reasoning_key);
        given.check_is_text()?;
        // Reading arguments that are text can bring out a marker, so that comes before hiding.
        let plain = given.clone().in_form(Form::Plain, self.reasoning_key);
        let disguise = Disguise::new(tokenizer, [&given, &plain], &self.source)?;
        let in_form = |form, hide: &dyn Fn(&mut Conversation)| {
            let mut conversation = if form == Form::Given { &given } else { &plain }.clone();
            hide(&mut conversation);
            conversation.in_form(form, self.reasoning_key)
        };

        // Hiding only whole markers leaves the template free to look for, say, `</think>`.
        let (form, mut prompt) =
            self.first_complete(|form| in_form(form, &|c| disguise.hide_markers(c)))?;
        // But a template that joins or edits messages might assemble a marker from harmless parts.
        // It cannot once every first character is hidden, so the two prompts must agree.
        if !disguise.is_empty() {
            let cautious = self.render(&in_form(form, &|c| disguise.hide_all(c)))?;
            let ids = |text| tokenizer.control_tokens_in(text).map(|found| found.1);
            if !ids(&prompt).eq(ids(&cautious)) {
                prompt = cautious;
            }
        }

        let mut ids = Vec::new();
        for piece in tokenizer.markers.split(&tokenizer.vocab, &prompt, true) {
            match piece {
                Piece::Marker(id) => ids.push(id),
                Piece::Text(text) => tokenizer.encode_into(&disguise.reveal(text), false, &mut ids),
            }
        }
        tokenizer.open(&mut ids);
        Ok(ids)
    }

    /// The first form of a conversation that the template renders without a loss, and its prompt.
    fn first_complete(&self, in_form: impl Fn(Form) -> Conversation) -> Result<(Form, String)> {
        let (mut tried, mut error) = (Vec::new(), None);
        let marker = Format::of(self.tokenizer, &self.source).marker_of_calls_in_content();
        for form in Form::COMMON.into_iter().chain(marker.map(Form::CallsInContent)) {
            let conversation = in_form(form);
            if tried.contains(&conversation) {
                continue;
            }
            let outcome = self.render(&conversation).and_then(|prompt| {
                conversation.check_is_in(&prompt, |changed| self.render(changed).ok())?;
                Ok((form, prompt))
            });
            match outcome {
                Ok(found) => return Ok(found),
                // The plain form's error is the one that no other form would have avoided.
                Err(cause) if matches!(form, Form::Given | Form::Plain) => error = Some(cause),
                Err(_) => {}
            }
            tried.push(conversation);
        }
        Err(error.expect("the given form was tried"))
    }

    fn render(&self, conversation: &Conversation) -> Result<String> {
        let Self { tokenizer, options, source, .. } = self;
        let tools = Some(&conversation.tools).filter(|tools| !tools.is_empty());
        let mut variables = BTreeMap::from([
            ("add_generation_prompt", Value::from(true)),
            ("tools", Value::from_serialize(tools)),
            ("documents", Value::from(())),
        ]);
        let vocab = &tokenizer.vocab;
        for (name, id) in [
            ("bos_token", vocab.bos),
            ("eos_token", vocab.eos),
            ("unk_token", vocab.unknown),
            ("pad_token", vocab.padding),
        ] {
            variables.extend(id.map(|id| (name, vocab.text(id).into())));
        }
        for name in THINKING_SWITCHES {
            variables.extend(options.thinking.map(|thinks| (name, thinks.into())));
        }
        variables.extend(options.effort.as_deref().map(|level| (EFFORT, level.into())));
        variables.extend(options.variables.iter().map(|(name, value)| (&**name, value.clone())));
        variables.insert("messages", Value::from_serialize(&conversation.messages));

        let mut prompt = jinja::render(source, &variables, conversation.messages.len())?;
        if options.thinking == Some(false) && variables["add_generation_prompt"].is_true() {
            let has_switch = || {
                variables.extend(THINKING_SWITCHES.map(|name| (name, true.into())));
                let thinking = jinja::render(source, &variables, conversation.messages.len());
                thinking.is_ok_and(|thinking| thinking != prompt)
            };
            prompt += &Format::of(tokenizer, source).skip_reasoning(&prompt, has_switch);
        }
        Ok(prompt)
    }
}

/// Whether a template reads this key of some object, as `m.key`, `m['key']` or `m.get('key')`.
fn reads_key(source: &str, key: &str) -> bool {
    source.match_indices(key).any(|(at, _)| {
        let is_whole =
            !source[at + key.len()..].starts_with(|c: char| c == '_' || c.is_alphanumeric());
        is_whole && [".", "['", "[\"", "('", "(\""].iter().any(|lead| source[..at].ends_with(lead))
    })
}

impl Tokenizer {
    /// The offset and the id of each.
    pub(super) fn control_tokens_in(&self, text: &str) -> impl Iterator<Item = (usize, u32)> {
        self.markers.find(text).filter(|&(_, id)| self.vocab.kind(id) == Kind::Control)
    }
}
