//! The data that a template is given, and the forms of it that different templates read.
//!
//! Templates disagree on whether content may be a list or null, and on whether arguments are an
//! object or its text. Given the wrong form, one fails, another prints Python's notation, and a
//! third leaves the message out.

use serde_json::{Map, Value as Json, json};

use super::message::{Message, ToolCall};
use crate::error::{Error, Result};

/// The types of listed content that are not text.
const MEDIA: [&str; 5] = ["image", "audio", "video", "file", "document"];

#[derive(Clone, PartialEq)]
pub(super) struct Conversation {
    pub messages: Vec<Json>,
    pub tools: Vec<Json>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Given,
    /// Content is a string, and arguments are an object. The forms below start from this one.
    Plain,
    /// DeepSeek's older templates show calls only beside null content.
    NullContent,
    /// Some of them also join the arguments to a string.
    TextArguments,
    /// gpt-oss takes reasoning or content beside a call, but not both.
    ContentInReasoning,
    /// Granite 3 has calls as a list in the content, after this marker.
    CallsInContent(&'static str),
}

impl Form {
    pub const ALTERNATIVES: [Self; 4] =
        [Self::Plain, Self::NullContent, Self::TextArguments, Self::ContentInReasoning];
}

impl Conversation {
    pub fn new(messages: &[Message], tools: &[Json], reasoning_key: &str) -> Self {
        let messages = messages.iter().map(|message| message.to_json(reasoning_key).into());
        Self { messages: messages.collect(), tools: tools.to_vec() }
    }

    /// A template would put a placeholder for a picture, which nothing here fills.
    pub fn check_is_text(&self) -> Result<()> {
        let parts = self.messages.iter().filter_map(|m| m["content"].as_array()).flatten();
        let mut kinds = parts.filter_map(|part| part["type"].as_str());
        match kinds.find(|kind| MEDIA.iter().any(|medium| kind.contains(medium))) {
            Some(kind) => Err(Error::Unsupported(format!(
                "a message has content of the type {kind:?}, but only text can be encoded"
            ))),
            None => Ok(()),
        }
    }

    pub fn in_form(mut self, form: Form, reasoning_key: &str) -> Self {
        for json in self.messages.iter_mut().filter_map(Json::as_object_mut) {
            let Ok(message) = Message::try_from(json.clone()) else { continue };
            if !message.reasoning.is_empty() {
                let is_listed = json.get("content").is_some_and(Json::is_array);
                if form != Form::Given || !is_listed {
                    json.insert(reasoning_key.into(), message.reasoning.as_str().into());
                }
            }
            if form != Form::Given {
                rewrite(json, message, form, reasoning_key);
            }
        }
        self
    }

    /// Checks that each part which a template might not know makes a difference to the prompt.
    pub fn check_is_in(
        &self,
        prompt: &str,
        render: impl Fn(&Self) -> Option<String>,
    ) -> Result<()> {
        type Change = fn(&mut Json);
        let changes: [(&str, Change); 3] = [
            ("tool calls", |m| m.get_mut("tool_calls").into_iter().for_each(mark_names)),
            ("the results of tools", |m| {
                if m["role"] == "tool" {
                    mark_content(m);
                }
            }),
            ("listed content", |m| {
                if m["content"].is_array() {
                    mark_content(m);
                }
            }),
        ];
        let mut changed: Vec<_> = (changes.into_iter())
            .map(|(part, change)| {
                let mut other = self.clone();
                other.messages.iter_mut().for_each(change);
                (part, other)
            })
            .collect();
        changed.insert(0, ("tools", Self { messages: self.messages.clone(), tools: Vec::new() }));
        let is_lost = |other: &Self| other != self && render(other).is_some_and(|p| p == prompt);
        let lost = changed.iter().find(|(_, other)| is_lost(other)).map(|(part, _)| *part);
        match lost.or_else(|| self.misprinted_part(prompt)) {
            Some(part) => Err(Error::Unsupported(format!(
                "the chat template has no place for {part}, so the model would not see them"
            ))),
            None => Ok(()),
        }
    }

    /// What the template printed as data, since it expected another form.
    fn misprinted_part(&self, prompt: &str) -> Option<&'static str> {
        let has_lists =
            self.messages.iter().any(|message| message["content"][0]["text"].is_string());
        let calls = self.messages.iter().filter_map(|m| m["tool_calls"].as_array()).flatten();
        let mut texts = calls.map(|call| &call["function"]["arguments"]).filter(|arguments| {
            arguments.as_str().is_some_and(|text| serde_json::from_str::<Map<_, _>>(text).is_ok())
        });
        if has_lists && prompt.contains("'type': 'text'") {
            return Some("listed content");
        }
        texts.any(|text| prompt.contains(&text.to_string())).then_some("arguments that are text")
    }
}

fn rewrite(json: &mut Map<String, Json>, message: Message, form: Form, reasoning_key: &str) {
    let Message { mut content, reasoning, mut tool_calls, .. } = message;
    if !tool_calls.is_empty() {
        match form {
            Form::TextArguments => tool_calls.iter_mut().for_each(|call| {
                if !call.arguments.is_string() {
                    call.arguments = call.arguments.to_string().into();
                }
            }),
            Form::ContentInReasoning if !reasoning.is_empty() && !content.is_empty() => {
                json.insert(reasoning_key.into(), format!("{reasoning}\n{content}").into());
                content.clear();
            }
            Form::CallsInContent(marker) => {
                let bare = |call: ToolCall| json!({"name": call.name, "arguments": call.arguments});
                content += &format!("{marker}{}", Json::from_iter(tool_calls.drain(..).map(bare)));
            }
            _ => {}
        }
    }
    let is_null = matches!(form, Form::NullContent | Form::TextArguments)
        && content.is_empty()
        && !tool_calls.is_empty();
    json.insert("content".into(), if is_null { Json::Null } else { content.into() });
    match tool_calls.is_empty() {
        true => json.shift_remove("tool_calls"),
        false => json.insert("tool_calls".into(), json!(tool_calls)),
    };
}

fn mark_names(calls: &mut Json) {
    for call in calls.as_array_mut().into_iter().flatten() {
        let path = if call["function"].is_object() { "/function/name" } else { "/name" };
        call.pointer_mut(path).into_iter().for_each(mark);
    }
}

fn mark_content(message: &mut Json) {
    match message.get_mut("content") {
        Some(Json::Array(parts)) => {
            parts.iter_mut().filter_map(|p| p.get_mut("text")).for_each(mark)
        }
        content => content.into_iter().for_each(mark),
    }
}

fn mark(text: &mut Json) {
    if let Json::String(text) = text {
        text.push('x');
    }
}
