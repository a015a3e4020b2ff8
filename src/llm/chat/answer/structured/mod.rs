//! Structured output: limits an answer's tokens to those that its format and its tools allow.
//!
//! The rules by which an answer is parsed are turned into a Lark grammar of the whole answer, and
//! `llguidance` gives the mask for each token.

mod answer;
mod budget;
mod calls;
mod constraint;
mod lark;
mod schema;

pub use constraint::AnswerConstraint;
