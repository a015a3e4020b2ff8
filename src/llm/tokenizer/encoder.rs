//! The tokenizer of a file, and text to token ids.

use std::fmt;
use std::sync::OnceLock;

use llguidance::ParserFactory;

use super::byte_level::ByteLevel;
use super::markers::{Markers, Piece};
use super::sentencepiece::SentencePiece;
use super::templates::Templates;
use super::unigram::Unigram;
use super::vocab::Vocab;
use super::wordpiece::WordPiece;
use crate::Result;
use crate::gguf::Gguf;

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
    pub(in crate::llm) vocab: Vocab,
    pub(in crate::llm) markers: Markers,
    pub(in crate::llm) templates: Templates,
    pub(super) algorithm: Algorithm,
    /// What `add_special` puts before and after a text.
    opening: Option<u32>,
    pub(super) closing: Option<u32>,
    /// It is built for the first grammar.
    pub(super) parser_factory: OnceLock<Result<ParserFactory, String>>,
}

/// The way that plain text, between markers, becomes tokens.
pub(super) enum Algorithm {
    ByteLevel(ByteLevel),
    SentencePiece(SentencePiece),
    Unigram(Unigram),
    WordPiece(WordPiece),
}

impl Tokenizer {
    /// Builds the tokenizer that the file's `tokenizer.*` keys describe.
    ///
    /// # Errors
    /// If a key is missing or damaged, or asks for something that is not supported.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        const MODEL: &str = "tokenizer.ggml.model";
        let metadata = gguf.metadata();
        let kind: &str = metadata.required(MODEL)?;
        let vocab = Vocab::read(metadata)?;
        let algorithm = match kind {
            "gpt2" => Algorithm::ByteLevel(ByteLevel::read(metadata, &vocab)?),
            "llama" | "gemma4" => Algorithm::SentencePiece(SentencePiece::read(metadata, &vocab)?),
            "t5" => Algorithm::Unigram(Unigram::read(metadata, &vocab)?),
            "bert" => Algorithm::WordPiece(WordPiece::read(metadata, &vocab)?),
            _ => {
                let complaint =
                    format!("is {kind:?}; only gemma4, gpt2, llama, t5 and bert are supported");
                return Err(metadata.error(MODEL, complaint));
            }
        };

        let added = |key, usually: bool, id: Option<u32>| match metadata.optional(key)? {
            Some(true) if id.is_none() => Err(metadata.error(key, "is true, but no id is given")),
            wanted => Ok(id.filter(|_| wanted.unwrap_or(usually))),
        };
        let bos = |usually| added("tokenizer.ggml.add_bos_token", usually, vocab.bos);
        let eos = |usually| added("tokenizer.ggml.add_eos_token", usually, vocab.eos);
        let (opening, closing) = match &algorithm {
            Algorithm::ByteLevel(model) => (bos(model.usually_adds_bos())?, eos(false)?),
            // The first Gemma 4 files wrongly say that there is no BOS.
            Algorithm::SentencePiece(_) if kind == "gemma4" => (vocab.bos, eos(false)?),
            Algorithm::SentencePiece(_) => (bos(true)?, eos(false)?),
            Algorithm::Unigram(_) => (bos(true)?, eos(true)?),
            // BERT's [CLS] and [SEP] are always there, whatever the file says of BOS and EOS.
            Algorithm::WordPiece(_) => (vocab.bos, vocab.eos),
        };

        // Phi-3's markers swallow the white space after them, and no key says so.
        let swallow_space = matches!(algorithm, Algorithm::SentencePiece(_))
            && metadata.optional("general.architecture")? == Some("phi3");
        Ok(Self {
            markers: Markers::new(&vocab, swallow_space)?,
            templates: Templates::read(metadata)?,
            vocab,
            algorithm,
            opening,
            closing,
            parser_factory: OnceLock::new(),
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
            self.add_bos(&mut ids);
            ids.extend(self.closing);
        }
        ids
    }

    /// Cuts the end off an encoded text, so that it has at most `len` tokens. The EOS that the model
    /// expects after a text stays.
    pub fn truncate(&self, ids: &mut Vec<u32>, len: usize) {
        if ids.len() > len {
            let closing = self.closing.filter(|id| len > 0 && ids.last() == Some(id));
            ids.truncate(len - usize::from(closing.is_some()));
            ids.extend(closing);
        }
    }

    pub(in crate::llm) fn encode_into(&self, text: &str, parse_special: bool, ids: &mut Vec<u32>) {
        for piece in self.markers.split(&self.vocab, text, parse_special) {
            match (piece, &self.algorithm) {
                (Piece::Marker(id), _) => ids.push(id),
                (Piece::Text(text), Algorithm::ByteLevel(m)) => m.encode(&self.vocab, text, ids),
                (Piece::Text(text), Algorithm::SentencePiece(m)) => {
                    m.encode(&self.vocab, text, ids)
                }
                (Piece::Text(text), Algorithm::Unigram(m)) => m.encode(&self.vocab, text, ids),
                (Piece::Text(text), Algorithm::WordPiece(m)) => m.encode(&self.vocab, text, ids),
            }
        }
    }

    /// Puts BOS first, if the model expects it and it is not there yet.
    pub(in crate::llm) fn add_bos(&self, ids: &mut Vec<u32>) {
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
