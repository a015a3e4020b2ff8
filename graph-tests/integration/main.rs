//! The integration tests, as modules of one binary.

mod building;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod conformance;
mod convert;
mod custom;
mod devices;
mod faults;
mod groups;
#[cfg(feature = "hub")]
mod hub;
mod llm;
mod ops;
mod runtime;
mod saved;
#[cfg(feature = "cli")]
mod small_devices;
mod spectral;
#[cfg(feature = "tokenizer")]
mod tokenizer;
mod training;
