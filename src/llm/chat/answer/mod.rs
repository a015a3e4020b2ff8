//! Splits an answer into reasoning, content and tool calls while it arrives.
//!
//! Tokens become text, which passes the stop strings and then the patterns of the model's format.
//! Text is held back only while it may still turn out to be one of those.

mod cursor;
mod format;
mod grammar;
mod literal;
mod parser;
mod splitter;
mod stop;
mod structured;
mod text;

pub(super) use format::Format;
pub use parser::AnswerParser;
pub use structured::AnswerConstraint;
