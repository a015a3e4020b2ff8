//! Text to token ids and back, from what a GGUF file says about its tokenizer.

mod byte_level;
mod character_map;
mod decoder;
mod encoder;
mod ends;
mod families;
mod markers;
mod merge;
mod normalizer;
mod pre_tokenizer;
mod query;
mod sentencepiece;
mod templates;
mod token;
mod trie;
mod unigram;
mod vocab;
mod wordpiece;

pub use decoder::Decoder;
pub use encoder::{EncodeOptions, Tokenizer};
pub(super) use markers::Piece;
pub use query::Query;
pub(super) use token::Kind;
