//! The state machine that sorts text into reasoning and content, and takes the calls out.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value as Json;

use super::cursor::{Cursor, Match, Miss};
use super::format::{Effect, Format, Pattern, Place};
use super::grammar::Matcher;
use super::text::Text;
use crate::llm::chat::message::{Message, Part, ToolCall};
use crate::llm::chat::options::ChatOptions;

/// An undecided pattern is tried again once its text has grown by this fraction, which keeps the
/// work for a long call linear.
const GROWTH_DIVISOR: usize = 64;

#[derive(Clone, Debug)]
pub(super) struct Splitter {
    format: Format,
    patterns: Vec<&'static Pattern>,
    tools: Vec<Json>,
    /// It starts where a pattern is undecided.
    held: Text,
    /// The length from which that is worth another try.
    retry_len: usize,
    is_reasoning: bool,
    /// The white space after the last text. It is dropped if a marker follows.
    space: String,
    /// Whether a marker has come since the last text.
    follows_marker: bool,
    /// The content has a format, so it starts at its first character and holds no markers.
    is_formatted: bool,
    message: Message,
    id_seed: u64,
}

impl Splitter {
    pub fn for_completion(format: Format) -> Self {
        Self {
            format,
            patterns: Vec::new(),
            tools: Vec::new(),
            held: Text::default(),
            retry_len: 0,
            is_reasoning: false,
            space: String::new(),
            follows_marker: false,
            is_formatted: false,
            message: Message::assistant(""),
            id_seed: 0,
        }
    }

    pub fn for_answer(
        format: Format,
        options: &ChatOptions,
        prompt_end: &str,
        id_seed: u64,
    ) -> Self {
        let tools = options.offered_tools();
        let applies = |pattern: &&Pattern| pattern.effect != Effect::Call || !tools.is_empty();
        let patterns = format.patterns().filter(applies).collect();
        let is_reasoning = format.pending_closer(prompt_end).is_some();
        let follows_marker = is_reasoning || format.has_just_closed_reasoning(prompt_end);
        Self {
            patterns,
            tools,
            is_reasoning,
            follows_marker,
            is_formatted: options.output.is_some(),
            id_seed,
            ..Self::for_completion(format)
        }
    }

    pub fn format(&self) -> &Format {
        &self.format
    }

    pub fn is_reasoning(&self) -> bool {
        self.is_reasoning
    }

    pub fn message(&self) -> &Message {
        &self.message
    }

    pub fn push(&mut self, text: Text, is_last: bool) -> Vec<Part> {
        self.held.append(text);
        let mut parts = Vec::new();
        if self.held.as_str().len() < self.retry_len && !is_last {
            return parts;
        }
        let (mut held, mut at) = (std::mem::take(&mut self.held), 0);
        while let Some(c) = held.as_str()[at..].chars().next() {
            let cursor =
                Cursor { text: &held, at, is_whole: is_last, reserved: self.format.reserved() };
            // No pattern starts with white space.
            match if c.is_whitespace() { Err(Miss::Wrong) } else { self.pattern_at(cursor) } {
                Ok((effect, calls, end)) => {
                    (self.is_reasoning, self.follows_marker) = (effect == Effect::Think, true);
                    self.space.clear();
                    parts.extend(calls.into_iter().map(|call| self.add_call(call)));
                    at = end;
                }
                Err(Miss::Wrong) => {
                    self.write(c, &mut parts);
                    at += c.len_utf8();
                }
                Err(Miss::Undecided) => break,
            }
        }
        held.take(at);
        self.retry_len = held.as_str().len() + held.as_str().len() / GROWTH_DIVISOR;
        self.held = held;
        if is_last && !self.is_reasoning && !self.follows_marker {
            let space = std::mem::take(&mut self.space);
            self.emit(&space, &mut parts);
        }
        parts
    }

    /// The effect of the pattern that starts here, its calls, and its end.
    fn pattern_at(&self, cursor: Cursor) -> Match<(Effect, Vec<ToolCall>, usize)> {
        let is_here = |pattern: &&&Pattern| match pattern.place {
            Place::Start if pattern.effect == Effect::Call && self.is_reasoning => false,
            Place::Start => self.written().is_empty(),
            Place::Reasoning => self.is_reasoning,
            Place::Content => !self.is_reasoning,
            Place::Anywhere => true,
        };
        for pattern in self.patterns.iter().filter(is_here) {
            let mut matcher = Matcher::new(cursor, &self.tools);
            match matcher
                .cursor
                .exactly(pattern.opener)
                .and_then(|()| matcher.sequence(pattern.rest))
            {
                Ok(()) => {
                    let (end, calls) = (matcher.cursor.at, matcher.into_calls());
                    if pattern.effect != Effect::Call || !calls.is_empty() {
                        return Ok((pattern.effect, calls, end));
                    }
                }
                Err(Miss::Wrong) => {}
                Err(undecided) => return Err(undecided),
            }
        }
        Err(Miss::Wrong)
    }

    /// The reasoning or the content so far, whichever is being written.
    fn written(&self) -> &str {
        if self.is_reasoning { &self.message.reasoning } else { &self.message.content }
    }

    fn write(&mut self, c: char, parts: &mut Vec<Part>) {
        if self.is_formatted && !self.is_reasoning {
            if !self.message.content.is_empty() || !c.is_whitespace() {
                self.patterns.clear();
                self.emit(c.encode_utf8(&mut [0; 4]), parts);
            }
            return;
        }
        self.space.push(c);
        if c.is_whitespace() && !self.patterns.is_empty() {
            return;
        }
        let mut text = std::mem::take(&mut self.space);
        if std::mem::take(&mut self.follows_marker) {
            // Of the space after a marker, only the indent of a new line belongs to the text.
            let start = text.rfind('\n').map_or(text.len() - c.len_utf8(), |at| at + 1);
            text.replace_range(..start, if self.written().is_empty() { "" } else { "\n" });
        }
        self.emit(&text, parts);
    }

    fn emit(&mut self, text: &str, parts: &mut Vec<Part>) {
        let Message { reasoning, content, .. } = &mut self.message;
        *(if self.is_reasoning { reasoning } else { content }) += text;
        match (parts.last_mut(), self.is_reasoning) {
            _ if text.is_empty() => {}
            (Some(Part::Reasoning(last)), true) | (Some(Part::Content(last)), false) => {
                *last += text
            }
            (_, true) => parts.push(Part::Reasoning(text.into())),
            (_, false) => parts.push(Part::Content(text.into())),
        }
    }

    fn add_call(&mut self, mut call: ToolCall) -> Part {
        if call.id.is_empty() {
            // Mistral's templates take only ids of nine letters and digits.
            let mut hasher = DefaultHasher::new();
            (self.id_seed, self.message.tool_calls.len()).hash(&mut hasher);
            let digits = std::iter::successors(Some(hasher.finish()), |rest| Some(rest / 36));
            call.id = digits
                .take(9)
                .filter_map(|rest| char::from_digit((rest % 36) as u32, 36))
                .collect();
        }
        self.message.tool_calls.push(call.clone());
        Part::ToolCall(call)
    }
}
