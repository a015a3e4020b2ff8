//! The data that a template is given, and the forms of it that different templates read.
//!
//! Templates disagree on whether content may be a list or null, and on whether arguments are an
//! object or its text. Given the wrong form, one fails, another prints Python's notation, and a
//! third leaves the message out.

use std::collections::HashSet;

use serde_json::{Map, Value as Json, json};

use super::message::{Message, ToolCall};
use crate::{Error, Result};

/// The types of listed content that are not text. In a tool's result, only the first three
/// cannot be its own data.
const MEDIA: [&str; 5] = ["image", "audio", "video", "file", "document"];
/// Letters, which no filter of a template escapes.
pub(super) const TAG: &str = "zqjx";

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
    /// Llama 3 and gpt-oss take one call in a message, and the latter takes reasoning or content
    /// beside it, but not both.
    OneCallEach,
    /// Granite 3 has calls as a list in the content, after this marker.
    CallsInContent(&'static str),
}

impl Form {
    pub const COMMON: [Self; 5] =
        [Self::Given, Self::Plain, Self::NullContent, Self::TextArguments, Self::OneCallEach];
}

impl Conversation {
    pub fn new(messages: &[Message], tools: &[Json], reasoning_key: &str) -> Self {
        let messages = messages.iter().map(|message| message.to_json(reasoning_key).into());
        Self { messages: messages.collect(), tools: tools.to_vec() }
    }

    /// A template would put a placeholder for such a part, which nothing fills.
    pub fn check_is_text(&self) -> Result<()> {
        for message in &self.messages {
            let media = if message["role"] == "tool" { &MEDIA[..3] } else { &MEDIA };
            let parts = message["content"].as_array().into_iter().flatten();
            let mut kinds = parts.filter_map(|part| part["type"].as_str());
            if let Some(kind) = kinds.find(|kind| media.iter().any(|one| kind.contains(one))) {
                return Err(Error::Unsupported(format!(
                    "a message has content of the type {kind:?}, but only text and images in data URLs \
                     can be encoded"
                )));
            }
        }
        Ok(())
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
        if form == Form::OneCallEach {
            self.messages = one_call_each(self.messages);
        }
        self
    }

    /// Checks that each part which a template might not know has reached the prompt.
    pub fn check_is_in(
        &self,
        prompt: &str,
        render: impl Fn(&Self) -> Option<String>,
    ) -> Result<()> {
        let lacks_tools = || {
            let without = Self { messages: self.messages.clone(), tools: Vec::new() };
            !self.tools.is_empty() && render(&without).is_some_and(|other| other == prompt)
        };
        let lost = lacks_tools().then_some("tools").or_else(|| self.dropped_part(&render));
        match lost.or_else(|| self.misprinted_part(prompt)) {
            Some(part) => Err(Error::Unsupported(format!(
                "the chat template has no place for {part}, so the model would not see them"
            ))),
            None => Ok(()),
        }
    }

    /// Adds a numbered tag to each call, result and listed text, and sees which does not come out.
    fn dropped_part(&self, render: impl Fn(&Self) -> Option<String>) -> Option<&'static str> {
        let (mut tagged, mut parts) = (self.clone(), Vec::new());
        let mut tag = |part: &'static str, text: Option<&mut Json>| {
            if let Some(Json::String(text)) = text {
                *text += &format!("{TAG}{}{TAG}", parts.len());
                parts.push(part);
            }
        };
        for message in &mut tagged.messages {
            let calls = message.get_mut("tool_calls").and_then(Json::as_array_mut);
            for call in calls.into_iter().flatten() {
                let path = if call["function"].is_object() { "/function/name" } else { "/name" };
                tag("tool calls", call.pointer_mut(path));
            }
            let is_result = message["role"] == "tool";
            match message.get_mut("content") {
                Some(Json::Array(items)) => {
                    let is_said = |item: &&mut Json| {
                        item.get("thinking").is_none() && item["type"] != "image"
                    };
                    for item in items.iter_mut().filter(is_said) {
                        tag(
                            "listed texts",
                            if item["text"].is_string() {
                                item.get_mut("text")
                            } else {
                                some_text(item)
                            },
                        );
                    }
                }
                Some(content) if is_result => tag("the results of tools", some_text(content)),
                _ => {}
            }
        }
        let prompt = (!parts.is_empty()).then(|| render(&tagged))??;
        let found: HashSet<_> = prompt.split(TAG).flat_map(str::parse::<usize>).collect();
        parts.into_iter().enumerate().find(|(index, _)| !found.contains(index)).map(|lost| lost.1)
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
            return Some("listed texts");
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
            Form::OneCallEach if !reasoning.is_empty() && !content.is_empty() => {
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

/// The last string in a value, since a `type` usually comes first.
fn some_text(json: &mut Json) -> Option<&mut Json> {
    match json {
        Json::String(_) => Some(json),
        Json::Array(items) => items.iter_mut().rev().find_map(some_text),
        Json::Object(object) => object.values_mut().rev().find_map(some_text),
        _ => None,
    }
}

/// Gives each call a message of its own, with its result after it.
fn one_call_each(messages: Vec<Json>) -> Vec<Json> {
    let (mut done, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let calls = message["tool_calls"].as_array().filter(|calls| calls.len() > 1).cloned();
        let Some(calls) = calls else {
            done.push(message);
            continue;
        };
        let mut results =
            Vec::from_iter(std::iter::from_fn(|| messages.next_if(|m| m["role"] == "tool")));
        for call in calls {
            let answers =
                |result: &Json| result.get("tool_call_id").is_none_or(|id| *id == call["id"]);
            let result = results.iter().position(answers).map(|at| results.remove(at));
            message["tool_calls"] = json!([call]);
            let next = json!({"role": message["role"], "content": ""});
            done.push(std::mem::replace(&mut message, next));
            done.extend(result);
        }
        done.extend(results);
    }
    done
}
