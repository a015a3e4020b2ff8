//! The integration tests, as modules of one binary.

mod convert;
mod devices;
#[cfg(feature = "hub")]
mod hub;
mod runtime;
#[cfg(feature = "tokenizer")]
mod tokenizer;
#[cfg(feature = "cli")]
mod cli;
mod llm;
