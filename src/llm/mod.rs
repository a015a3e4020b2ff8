//! Runs GGUF language models. It is built on the crate's public API alone.
//!
//! A [`Model`] is a checked file, and a [`Session`] is that model on a device with a KV cache.
//! It turns tokens into logits, from which a [`Sampler`] draws; `Session::generate` does both and
//! streams text. A [`Placement`] says beforehand what a session will need. An [`Engine`] serves
//! many requests at once, on a thread of its own.
//!
//! ```no_run
//! use vkgraph::Device;
//! use vkgraph::llm::{Logits, Model, Session, SessionOptions};
//!
//! let model = Model::open("model.gguf")?;
//! let mut session = Session::new(&model, &Device::best()?, &SessionOptions::default())?;
//! let logits = session.feed(&[1, 504, 3575], Logits::Last)?;
//! assert_eq!(logits.len(), model.vocabulary());
//! # Ok::<(), vkgraph::Error>(())
//! ```

mod arch;
mod blocks;
#[cfg(feature = "tokenizer")]
pub(crate) mod chat;
mod constraint;
pub mod convert;
mod embed;
mod ending;
mod engine;
#[cfg(feature = "tokenizer")]
mod generation;
mod image_vectors;
mod lists;
mod lora;
mod model;
mod not_finite;
mod options;
mod placement;
mod pooling;
mod programs;
mod quirks;
mod sampler;
mod sampling;
mod session;
mod settings;
mod step;
#[cfg(feature = "tokenizer")]
pub(crate) mod tokenizer;
mod unread_keys;
#[cfg(feature = "vision")]
mod vision;

#[cfg(feature = "tokenizer")]
pub use chat::{AnswerConstraint, OutputFormat, ToolChoice};
pub use constraint::Constraint;
pub use ending::Ending;
pub use engine::{Engine, EngineOptions, EngineStats, Event, Request, Ticket};
#[cfg(feature = "tokenizer")]
pub use generation::{GenerateOptions, Generation};
pub use image_vectors::ImageVectors;
pub use lora::Lora;
pub use model::Model;
pub use options::SessionOptions;
pub use placement::{Memory, Placement};
pub use sampler::Sampler;
pub use sampling::{Sampling, Stage};
pub use session::{Feed, Logits, Session};
#[cfg(feature = "vision")]
pub use vision::{ImageEncoder, Projector, Prompt};
