//! One file for each API.

pub mod chat;
mod choices;
pub mod completions;
pub mod embeddings;
pub mod messages;
pub mod rerank;
pub mod responses;
pub mod status;
pub mod tokenize;
