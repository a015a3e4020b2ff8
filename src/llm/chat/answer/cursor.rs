//! Reads the text of an answer, of which more may still come.

use serde_json::Value as Json;

use super::text::{Origin, Text};

/// Of a tool's name, an argument's, or a word of a header.
const MAX_NAME_BYTES: usize = 256;

/// Why a rule did not match. No text that follows can change a match, or `Wrong`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Miss {
    Wrong,
    /// It depends on text that has not come yet.
    Undecided,
}

pub(super) type Match<T = ()> = Result<T, Miss>;

/// A place in the text of an answer.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub text: &'a Text,
    pub at: usize,
    /// Whether the answer ends with this text.
    pub is_whole: bool,
    /// Marks that ordinary tokens cannot spell.
    pub reserved: &'a [&'static str],
}

impl<'a> Cursor<'a> {
    pub fn rest(&self) -> &'a str {
        &self.text.as_str()[self.at..]
    }

    /// What it means that the text ran out.
    pub fn short(&self) -> Miss {
        if self.is_whole { Miss::Wrong } else { Miss::Undecided }
    }

    pub fn skip_space(&mut self) {
        self.at += self.rest().len() - self.rest().trim_start().len();
    }

    /// Passes `mark`, if it comes right here.
    pub fn exactly(&mut self, mark: &str) -> Match {
        let rest = self.rest();
        if !rest.starts_with(mark) && !mark.starts_with(rest)
            || !rest.is_empty()
                && self.text.origin(self.at) == Origin::Ordinary
                && self.reserved.contains(&mark)
        {
            return Err(Miss::Wrong);
        } else if rest.len() < mark.len() {
            return Err(self.short());
        }
        self.at += mark.len();
        Ok(())
    }

    /// Passes white space and `mark`, and says whether that came next.
    pub fn eat(&mut self, mark: &str) -> Match<bool> {
        let mut ahead = *self;
        ahead.skip_space();
        match ahead.exactly(mark) {
            Ok(()) => *self = ahead,
            Err(Miss::Wrong) => return Ok(false),
            Err(undecided) => return Err(undecided),
        }
        Ok(true)
    }

    pub fn mark(&mut self, mark: &str) -> Match {
        self.eat(mark)?.then_some(()).ok_or(Miss::Wrong)
    }

    /// The text up to `mark`, which is passed too.
    pub fn until(&mut self, mark: &str) -> Match<&'a str> {
        let rest = self.rest();
        let len = rest.find(mark).ok_or(self.short())?;
        self.at += len + mark.len();
        Ok(&rest[..len])
    }

    /// A short run of the characters that `accept` takes.
    pub fn run(&mut self, accept: impl Fn(char) -> bool) -> Match<&'a str> {
        self.skip_space();
        let rest = self.rest();
        let end = rest.char_indices().find(|&(at, c)| at > MAX_NAME_BYTES || !accept(c));
        let len = end.map_or(rest.len(), |(at, _)| at);
        if end.is_none() && !self.is_whole {
            return Err(Miss::Undecided);
        } else if len == 0 || len > MAX_NAME_BYTES {
            return Err(Miss::Wrong);
        }
        self.at += len;
        Ok(&rest[..len])
    }

    /// A JSON object, list or string, which starts with one of `openers`.
    pub fn json(&mut self, openers: &[char]) -> Match<Json> {
        self.skip_space();
        if !self.rest().is_empty() && !self.rest().starts_with(openers) {
            return Err(Miss::Wrong);
        }
        let mut values = serde_json::Deserializer::from_str(self.rest()).into_iter();
        let value = values.next().ok_or(self.short())?;
        self.at += values.byte_offset();
        // A number that is cut off may be reported as a bad one, so any error at the end can mend.
        let at_end = |error: &serde_json::Error| {
            let mut lines = self.rest().split('\n').skip(error.line().saturating_sub(1));
            lines.next().is_none_or(|line| error.column() >= line.len()) && lines.next().is_none()
        };
        value.map_err(
            |error| if error.is_eof() || at_end(&error) { self.short() } else { Miss::Wrong },
        )
    }
}
