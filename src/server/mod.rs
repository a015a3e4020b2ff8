//! Serves an [`Engine`](crate::llm::Engine) over HTTP, in the APIs of OpenAI and Anthropic.
//!
//! Each file of `api` translates its requests into one kind of job, and the job's one stream of
//! updates back into its own JSON.

mod access;
mod answer;
mod api;
mod body;
mod connections;
mod content;
mod conversation;
mod error;
mod fields;
mod job;
mod lifecycle;
mod options;
mod page;
mod reply;
mod routes;

pub use lifecycle::Server;
pub use options::{ServedModel, ServerOptions};
