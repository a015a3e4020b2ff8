//! Conversations to prompts, through the model's Jinja template, and answers back to messages.

mod answer;
mod conversation;
mod disguise;
mod image;
mod image_markers;
mod jinja;
mod layouts;
mod message;
mod options;
mod prompt;

pub use answer::{AnswerConstraint, AnswerParser};
pub use image::Image;
#[cfg(feature = "vision")]
pub(in crate::llm) use image_markers::{ImageTokens, Segment};
pub use message::{Message, Part, ToolCall};
pub use options::{ChatOptions, OutputFormat, ToolChoice};
