//! File formats, and what they share: mapping a file, finding its tensors, and replacing it safely.

mod atomic;
pub mod gguf;
mod graph_file;
#[cfg(feature = "hub")]
pub mod hub;
mod identity;
mod mapping;
mod safetensors;
mod safetensors_writer;
pub(crate) mod saved;
mod tensor_map;
mod text;

pub use self::safetensors::Safetensors;
pub(crate) use atomic::remove_abandoned_parts;
pub use atomic::{AtomicFile, write_atomically};
pub use identity::check_output;
pub(crate) use identity::{checkpoint_files, stamp};
#[cfg(feature = "onnx")]
pub(crate) use mapping::{cut_short, map, mistaken_format};
pub use safetensors_writer::write_safetensors;
pub(crate) use text::read_json_within;
pub use text::{decode_text, read_json, read_text};
