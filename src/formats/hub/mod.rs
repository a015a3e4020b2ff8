//! Downloads models from the Hugging Face hub into the cache that Python's `huggingface_hub` uses.
//!
//! ```no_run
//! use vkgraph::hub::Hub;
//!
//! let name = "HuggingFaceTB/SmolLM2-135M-Instruct".parse()?;
//! let path = Hub::from_env()?.fetch(&name, |p| eprintln!("{}: {}/{}", p.file, p.done, p.total))?;
//! # Ok::<(), vkgraph::Error>(())
//! ```

mod cache;
mod client;
mod download;
mod environment;
mod fetch;
mod name;
mod progress;
mod proxy;
mod select;
mod verify;

pub use fetch::Hub;
pub use name::ModelName;
pub use progress::Progress;
