//! What the command line does beyond [`llm`](crate::llm). This is not a stable interface.

pub mod bench;
pub mod conversions;
pub mod exec;
pub mod inspect;
pub mod logits;
pub mod perplexity;
pub mod profile;
pub mod terminal;
pub mod tune;

pub use crate::formats::{check_output, read_json, remove_parts_on_signals};
