//! Writes a grammar in the Lark dialect of `llguidance`.
//!
//! Its lexer is greedy and never backs up. So free text and the mark that ends it are one terminal.

use std::collections::HashMap;

use serde_json::Value as Json;

use crate::llm::tokenizer::{Kind, Piece, Tokenizer};

pub const ANY: &str = "/(?s:.*)/";
/// White space is bounded, so that a model cannot fill an answer with it.
pub const SPACE: &str = r"/[ \t\n]{1,8}/";

pub const MAX_BYTES: usize = 4 << 20;
/// The work on definitions that were already there has a limit too.
const MAX_WRITTEN_BYTES: usize = 16 * MAX_BYTES;

pub struct Lark<'a> {
    pub tokenizer: &'a Tokenizer,
    definitions: String,
    names: HashMap<(char, String), String>,
    written: usize,
}

impl<'a> Lark<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, definitions: String::new(), names: HashMap::new(), written: 0 }
    }

    pub fn is_too_large(&self) -> bool {
        self.definitions.len() > MAX_BYTES || self.written > MAX_WRITTEN_BYTES
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.definitions)
    }

    /// The name of a rule for any one of `choices`.
    pub fn rule(&mut self, choices: &[String]) -> String {
        let choices = choices.iter().map(|it| if it.trim().is_empty() { "\"\"" } else { it });
        self.define('r', Vec::from_iter(choices).join(" | "))
    }

    pub fn terminal(&mut self, body: String) -> String {
        self.define('T', body)
    }

    pub fn json(&mut self, schema: &Json) -> String {
        self.define('r', format!("%json {schema}"))
    }

    fn define(&mut self, kind: char, body: String) -> String {
        self.written += body.len();
        let count = self.names.len();
        let define = |(_, body): &(char, String)| {
            self.definitions += &format!("{kind}{count}: {body}\n");
            format!("{kind}{count}")
        };
        self.names.entry((kind, body)).or_insert_with_key(define).clone()
    }

    /// A mark as literals and control tokens.
    fn pieces(&self, mark: &str) -> Vec<String> {
        let Tokenizer { vocab, markers, .. } = self.tokenizer;
        let (mut pieces, mut text) = (Vec::new(), String::new());
        for piece in markers.split(vocab, mark, true) {
            match piece {
                Piece::Text(more) => text += more,
                Piece::Marker(id) if vocab.kind(id) != Kind::Control => text += vocab.text(id),
                Piece::Marker(id) => {
                    pieces.extend((!text.is_empty()).then(|| literal(&std::mem::take(&mut text))));
                    pieces.push(format!("<[{id}]>"));
                }
            }
        }
        pieces.extend((!text.is_empty()).then(|| literal(&text)));
        pieces
    }

    pub fn mark(&self, mark: &str) -> String {
        self.pieces(mark).join(" ")
    }

    /// Whether ordinary tokens can write a mark.
    pub fn is_text(&self, mark: &str) -> bool {
        self.pieces(mark) == [literal(mark)]
    }

    /// The terminal `text`, which must not hold `mark`, and then that mark.
    pub fn up_to(&mut self, text: &str, mark: &str) -> String {
        let mut pieces = self.pieces(mark);
        let is_literal = pieces.first().is_some_and(|piece| piece.starts_with('"'));
        let first = if is_literal { pieces.remove(0) } else { String::new() };
        format!("{} {}", self.terminal(format!("({text}) {first}")), pieces.join(" "))
    }
}

pub fn literal(text: &str) -> String {
    Json::from(text).to_string().replace('\x7f', "\\u007f")
}

/// The texts of the terminal `text` that hold none of `marks`.
pub fn without<'m>(text: &str, marks: impl IntoIterator<Item = &'m str>) -> String {
    let excluded = marks.into_iter().map(|mark| format!(" & ~({ANY} {} {ANY})", literal(mark)));
    format!("({text}){}", String::from_iter(excluded))
}
