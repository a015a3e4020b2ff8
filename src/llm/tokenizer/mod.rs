//! Text to token ids and back, from what a GGUF file says about its tokenizer.
//!
//! ```no_run
//! use vkgraph::gguf::Gguf;
//! use vkgraph::tokenizer::{ChatOptions, EncodeOptions, Message, Tokenizer};
//!
//! let tokenizer = Tokenizer::from_gguf(&Gguf::open("model.gguf")?)?;
//! let ids = tokenizer.encode("Hello", EncodeOptions::default());
//! assert_eq!(tokenizer.decode(&ids)?, "Hello");
//! let prompt = tokenizer.encode_chat(&[Message::user("Hello")], &ChatOptions::default())?;
//! # Ok::<(), vkgraph::Error>(())
//! ```

mod byte_level;
mod chat;
mod decoder;
mod ends;
mod families;
mod markers;
mod merge;
mod normalizer;
mod pre_tokenizer;
mod sentencepiece;
mod vocab;
mod wordpiece;

use std::fmt;

use crate::error::Result;
use crate::formats::gguf::Gguf;
use byte_level::ByteLevel;
use chat::Templates;
pub use chat::{AnswerParser, ChatOptions, Message, Part, ToolCall};
pub use decoder::Decoder;
use markers::{Markers, Piece};
use sentencepiece::SentencePiece;
use vocab::Vocab;
use wordpiece::WordPiece;

/// How [`Tokenizer::encode`] treats special tokens. By default, both switches are on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EncodeOptions {
    /// Puts BOS before the text and EOS after it, where the model expects them. A text that starts
    /// with BOS does not get a second one.
    pub add_special: bool,
    /// Reads the text of a control token, such as `<|im_end|>`, as that token.
    pub parse_special: bool,
}

impl EncodeOptions {
    /// Adds no token, and reads everything as plain text.
    pub const PLAIN: Self = Self { add_special: false, parse_special: false };

    /// With [`add_special`](field@Self::add_special) set.
    pub const fn add_special(self, add_special: bool) -> Self {
        Self { add_special, ..self }
    }

    /// With [`parse_special`](field@Self::parse_special) set.
    pub const fn parse_special(self, parse_special: bool) -> Self {
        Self { parse_special, ..self }
    }
}

impl Default for EncodeOptions {
    fn default() -> Self {
        Self { add_special: true, parse_special: true }
    }
}

/// A model's tokenizer and chat template. It is `Send + Sync`, and does not keep the file open.
pub struct Tokenizer {
    vocab: Vocab,
    markers: Markers,
    model: Model,
    /// What `add_special` puts before and after a text.
    opening: Option<u32>,
    closing: Option<u32>,
    templates: Templates,
}

/// The way that plain text, between markers, becomes tokens.
enum Model {
    ByteLevel(ByteLevel),
    SentencePiece(SentencePiece),
    WordPiece(WordPiece),
}

impl Tokenizer {
    /// Builds the tokenizer that the file's `tokenizer.*` keys describe.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        const MODEL: &str = "tokenizer.ggml.model";
        let metadata = gguf.metadata();
        let kind: &str = metadata.required(MODEL)?;
        let vocab = Vocab::read(metadata)?;
        let model = match kind {
            "gpt2" => Model::ByteLevel(ByteLevel::read(metadata, &vocab)?),
            "llama" => Model::SentencePiece(SentencePiece::read(metadata, &vocab)?),
            "bert" => Model::WordPiece(WordPiece::read(metadata, &vocab)?),
            _ => {
                let complaint = format!("is {kind:?}; only gpt2, llama and bert are supported");
                return Err(metadata.error(MODEL, complaint));
            }
        };

        let added = |key, usually: bool, id: Option<u32>| match metadata.optional(key)? {
            Some(true) if id.is_none() => Err(metadata.error(key, "is true, but no id is given")),
            wanted => Ok(id.filter(|_| wanted.unwrap_or(usually))),
        };
        let bos = |usually| added("tokenizer.ggml.add_bos_token", usually, vocab.bos);
        let eos = || added("tokenizer.ggml.add_eos_token", false, vocab.eos);
        let (opening, closing) = match &model {
            Model::ByteLevel(model) => (bos(model.usually_adds_bos())?, eos()?),
            Model::SentencePiece(_) => (bos(true)?, eos()?),
            // BERT's [CLS] and [SEP] are always there, whatever the file says of BOS and EOS.
            Model::WordPiece(_) => (vocab.bos, vocab.eos),
        };

        // Phi-3's markers swallow the white space after them, and no key says so.
        let swallow_space = matches!(model, Model::SentencePiece(_))
            && metadata.optional("general.architecture")? == Some("phi3");
        Ok(Self {
            markers: Markers::new(&vocab, swallow_space)?,
            templates: Templates::read(metadata)?,
            vocab,
            model,
            opening,
            closing,
        })
    }

    /// The number of tokens. Every id is below it.
    pub fn vocab_size(&self) -> usize {
        self.vocab.len()
    }

    /// A token as the vocabulary spells it (`Ġthe`, `▁the`, `<0x0A>`). For its text, decode it.
    pub fn token(&self, id: u32) -> Option<&str> {
        ((id as usize) < self.vocab.len()).then(|| self.vocab.text(id))
    }

    /// The beginning-of-sequence token, if the model expects one before a text.
    pub fn added_bos(&self) -> Option<u32> {
        self.opening
    }

    /// The tokens that end an answer, in ascending order: EOS and every end-of-turn token.
    pub fn end_tokens(&self) -> &[u32] {
        &self.vocab.end_tokens
    }

    /// The ids of `text`.
    pub fn encode(&self, text: &str, options: EncodeOptions) -> Vec<u32> {
        let mut ids = Vec::new();
        self.encode_into(text, options.parse_special, &mut ids);
        if options.add_special {
            self.open(&mut ids);
            ids.extend(self.closing);
        }
        ids
    }

    /// The text of `ids`, without control tokens. It fails only on an id outside the vocabulary.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let mut decoder = self.decoder();
        let mut text = String::new();
        for &id in ids {
            text += decoder.push(id)?;
        }
        Ok(text + decoder.finish())
    }

    /// A decoder for tokens that arrive one at a time.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::new(self)
    }

    fn encode_into(&self, text: &str, parse_special: bool, ids: &mut Vec<u32>) {
        for piece in self.markers.split(&self.vocab, text, parse_special) {
            match (piece, &self.model) {
                (Piece::Marker(id), _) => ids.push(id),
                (Piece::Text(text), Model::ByteLevel(m)) => m.encode(&self.vocab, text, ids),
                (Piece::Text(text), Model::SentencePiece(m)) => m.encode(&self.vocab, text, ids),
                (Piece::Text(text), Model::WordPiece(m)) => m.encode(&self.vocab, text, ids),
            }
        }
    }

    /// Puts BOS first, if the model expects it and it is not there yet.
    fn open(&self, ids: &mut Vec<u32>) {
        if let Some(bos) = self.opening.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}
