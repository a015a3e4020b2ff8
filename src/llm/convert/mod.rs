//! Converts a Hugging Face checkpoint to a GGUF file that vkgraph and llama.cpp both run.
//!
//! ```no_run
//! use vkgraph::convert::{FileType, convert};
//!
//! convert("SmolLM2-135M-Instruct", "smollm2.gguf", FileType::Q8_0, |done, total| {
//!     eprint!("\r{done} of {total} bytes");
//! })?;
//! # Ok::<(), vkgraph::Error>(())
//! ```

mod architectures;
mod cache;
mod checkpoint;
mod config;
mod file_type;
mod generation;
mod model;
mod nested;
mod pooling;
mod pre_tokenizer;
mod projector;
mod ranking;
mod recipe;
mod rope;
mod tokenizer;

pub use cache::{convert_cached, convert_projector_cached};
pub use checkpoint::{check_config, convert, convert_projector, has_projector};
pub use file_type::FileType;
