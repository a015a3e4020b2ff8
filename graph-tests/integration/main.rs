//! The integration tests, as modules of one binary.

mod arithmetic;
mod buffers;
mod building;
#[cfg(feature = "tokenizer")]
mod chat;
#[cfg(feature = "cli")]
mod cli;
mod composites;
#[cfg(feature = "cli")]
mod conformance;
mod convert;
mod custom;
mod devices;
mod edges;
mod empty;
mod empty_ops;
mod errors;
mod faults;
mod fusions;
mod fuzz;
mod groups;
mod host_memory;
#[cfg(feature = "hub")]
mod hub;
mod integers;
#[cfg(all(target_os = "linux", feature = "tokenizer"))]
mod limits;
mod llm;
mod mistakes;
#[cfg(feature = "onnx")]
mod onnx;
mod pages;
mod process;
mod runtime;
mod saved;
#[cfg(feature = "cli")]
mod serve;
#[cfg(feature = "cli")]
mod small_devices;
mod spectral;
#[cfg(feature = "tokenizer")]
mod tokenizer;
mod training;
#[cfg(feature = "vision")]
mod vision;
