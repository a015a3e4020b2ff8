//! The integration tests, as modules of one binary.

mod convert;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "tokenizer")]
mod tokenizer;
#[cfg(feature = "cli")]
mod cli;
mod llm;
