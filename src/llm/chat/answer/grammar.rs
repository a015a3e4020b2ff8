//! Matches the rules of a format against text of which more may still come.

use serde_json::{Map, Value as Json};

use super::cursor::{Cursor, Match, Miss};
use super::literal;
use crate::llm::chat::message::ToolCall;

/// A step of a parsing expression grammar. White space may come before each but a value.
#[derive(Debug)]
pub(super) enum Rule {
    Mark(&'static str),
    /// A mark, or the end of the answer in its place.
    End(&'static str),
    /// The first of these sequences that matches.
    Any(&'static [&'static [Rule]]),
    Maybe(&'static [Rule]),
    /// A sequence, any number of times.
    Many(&'static [Rule]),
    /// A word that does not matter.
    Word,
    /// The tool's name, which starts a call.
    Name,
    Id,
    /// An argument's name, up to and with this mark.
    Key(&'static str),
    /// Its value, up to and with a mark that one of two others follows.
    Value(Typing, &'static str, [&'static str; 2]),
    /// All arguments, as a JSON object.
    Arguments,
    /// All arguments, as an object whose strings are between two of this mark.
    Quoted(&'static str),
    /// A call as a JSON object with its name and its arguments, or a list of those.
    Objects,
    /// Matches nothing, if every call so far is of a tool that was offered.
    Offered,
}

/// How the text of a value gets its type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Typing {
    Text,
    Json,
    /// From the tool's schema.
    Schema,
    /// The same, for a value that has its own lines.
    SchemaInLines,
}

impl Rule {
    /// The mark after an argument that is written as bare text, if it has such arguments.
    pub fn end_of_value(&self) -> Option<&'static str> {
        match *self {
            Self::Value(_, close, _) => Some(close),
            Self::Any(choices) => choices.iter().copied().flatten().find_map(Self::end_of_value),
            Self::Maybe(rules) | Self::Many(rules) => rules.iter().find_map(Self::end_of_value),
            _ => None,
        }
    }

    pub fn add_marks(&self, marks: &mut Vec<&'static str>) {
        match *self {
            Self::Mark(mark) | Self::End(mark) | Self::Key(mark) | Self::Quoted(mark) => {
                marks.push(mark)
            }
            Self::Value(_, close, _) => marks.push(close),
            Self::Any(choices) => {
                choices.iter().copied().flatten().for_each(|rule| rule.add_marks(marks))
            }
            Self::Maybe(rules) | Self::Many(rules) => {
                rules.iter().for_each(|rule| rule.add_marks(marks))
            }
            Self::Word
            | Self::Name
            | Self::Id
            | Self::Arguments
            | Self::Objects
            | Self::Offered => {}
        }
    }
}

pub(super) fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || "_-.:/".contains(c)
}

/// Follows rules, and gathers the calls that they find.
pub(super) struct Matcher<'a> {
    pub cursor: Cursor<'a>,
    tools: &'a [Json],
    /// A list, so that a choice which fails is undone by cutting it.
    found: Vec<Found<'a>>,
}

enum Found<'a> {
    Name(String),
    Id(String),
    Key(&'a str),
    Value(Json),
    Arguments(Map<String, Json>),
}

impl<'a> Matcher<'a> {
    pub fn new(cursor: Cursor<'a>, tools: &'a [Json]) -> Self {
        Self { cursor, tools, found: Vec::new() }
    }

    pub fn into_calls(self) -> Vec<ToolCall> {
        let (mut calls, mut key) = (Vec::<ToolCall>::new(), "");
        for found in self.found {
            match (found, calls.last_mut()) {
                (Found::Name(name), _) => calls.push(ToolCall::new("", name, Map::new().into())),
                (Found::Key(name), _) => key = name,
                (Found::Id(id), Some(call)) => call.id = id,
                (Found::Value(value), Some(call)) => call.arguments[key] = value,
                (Found::Arguments(all), Some(call)) => call.arguments = all.into(),
                (_, None) => {}
            }
        }
        calls
    }

    pub fn sequence(&mut self, rules: &[Rule]) -> Match {
        rules.iter().try_for_each(|rule| self.rule(rule))
    }

    /// Follows a sequence if it matches, and says whether it did.
    fn attempt(&mut self, rules: &[Rule]) -> Match<bool> {
        let (cursor, count) = (self.cursor, self.found.len());
        match self.sequence(rules) {
            Err(Miss::Wrong) => {
                self.cursor = cursor;
                self.found.truncate(count);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    fn rule(&mut self, rule: &Rule) -> Match {
        let cursor = &mut self.cursor;
        match *rule {
            Rule::Mark(mark) => cursor.mark(mark)?,
            Rule::End(_) if cursor.is_whole && cursor.rest().trim_start().is_empty() => {
                cursor.skip_space()
            }
            Rule::End(mark) => cursor.mark(mark)?,
            Rule::Any(choices) => {
                for rules in choices {
                    if self.attempt(rules)? {
                        return Ok(());
                    }
                }
                return Err(Miss::Wrong);
            }
            Rule::Maybe(rules) => drop(self.attempt(rules)?),
            Rule::Many(rules) => while self.attempt(rules)? {},
            Rule::Word => drop(cursor.run(|c| c.is_ascii_alphabetic())?),
            Rule::Name => self.found.push(Found::Name(cursor.run(is_in_name)?.into())),
            Rule::Id => self.found.push(Found::Id(cursor.run(is_in_name)?.into())),
            Rule::Key(close) => {
                let key = cursor.run(|c| c != '\n' && !close.starts_with(c))?;
                cursor.mark(close)?;
                self.found.push(Found::Key(key.trim_end()));
            }
            Rule::Value(typing, close, followers) => self.value(typing, close, followers)?,
            Rule::Arguments => {
                let arguments = cursor.json(&['{'])?;
                self.arguments(arguments)?;
            }
            Rule::Quoted(quote) => {
                let arguments = literal::read(cursor, quote)?;
                self.arguments(arguments)?;
            }
            Rule::Objects => match cursor.json(&['{', '['])? {
                Json::Array(calls) if !calls.is_empty() => {
                    calls.into_iter().try_for_each(|call| self.object(call))?;
                }
                call => self.object(call)?,
            },
            Rule::Offered => {
                let is_unknown =
                    |found: &Found| matches!(found, Found::Name(name) if self.tool(name).is_none());
                if self.found.iter().any(is_unknown) {
                    return Err(Miss::Wrong);
                }
            }
        }
        Ok(())
    }

    fn arguments(&mut self, arguments: Json) -> Match {
        let Json::Object(arguments) = arguments else { return Err(Miss::Wrong) };
        self.found.push(Found::Arguments(arguments));
        Ok(())
    }

    fn object(&mut self, call: Json) -> Match {
        let Json::Object(mut call) = call else { return Err(Miss::Wrong) };
        if let Some(Json::Object(function)) = call.get("function").cloned() {
            call.shift_remove("function");
            call.extend(function);
        }
        let Some(Json::String(name)) = call.shift_remove("name") else { return Err(Miss::Wrong) };
        let arguments = call.shift_remove("arguments").or_else(|| call.shift_remove("parameters"));
        // Any other key would be lost, and may well be an argument in the wrong place.
        if name.is_empty() || call.keys().any(|key| key != "id" && key != "type") {
            return Err(Miss::Wrong);
        }
        let id = call.get("id").and_then(Json::as_str).unwrap_or_default();
        let call = ToolCall::new(
            id,
            name,
            arguments.filter(|a| !a.is_null()).unwrap_or(Map::new().into()),
        );
        self.found.extend([Found::Name(call.name), Found::Id(call.id)]);
        self.arguments(call.arguments)
    }

    fn value(&mut self, typing: Typing, close: &str, followers: [&str; 2]) -> Match {
        let (start, rest) = (self.cursor.at, self.cursor.rest());
        // A value is not escaped, so it may hold its own closing mark.
        loop {
            self.cursor.until(close)?;
            let mut ahead = self.cursor;
            if ahead.eat(followers[0])? || ahead.eat(followers[1])? {
                break;
            }
        }
        let mut text = &rest[..self.cursor.at - start - close.len()];
        // One that runs over the start of a later argument has lost its end.
        if text.split_once(followers[0]).is_some_and(|(_, after)| !after.contains(close)) {
            return Err(Miss::Wrong);
        }
        if typing == Typing::SchemaInLines {
            text = text.strip_prefix('\n').unwrap_or(text);
            text = text.strip_suffix('\n').unwrap_or(text);
        }
        let value = match typing {
            Typing::Text => text.into(),
            Typing::Json => literal::parse(text).ok_or(Miss::Wrong)?,
            Typing::Schema | Typing::SchemaInLines => {
                let (parameters, key) = self.last_argument();
                literal::typed(text, &parameters["properties"][key], parameters)
            }
        };
        self.found.push(Found::Value(value));
        Ok(())
    }

    fn tool(&self, name: &str) -> Option<&'a Json> {
        let functions = self.tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
        functions.into_iter().find(|function| function["name"] == name)
    }

    /// The parameters of the tool that was named last, and the last key.
    fn last_argument(&self) -> (&'a Json, &'a str) {
        let tool = self.found.iter().rev().find_map(|found| match found {
            Found::Name(name) => Some(self.tool(name)),
            _ => None,
        });
        match (tool.flatten(), self.found.last()) {
            (Some(tool), Some(Found::Key(key))) => (&tool["parameters"], key),
            _ => (&Json::Null, ""),
        }
    }
}
