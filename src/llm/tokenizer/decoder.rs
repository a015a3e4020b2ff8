//! Token ids to text, one at a time.

use super::byte_level;
use super::encoder::{Algorithm, Tokenizer};
use super::sentencepiece::SPACE;
use super::token::{Kind, byte_value};
use crate::{Error, Result};

/// Turns a stream of tokens into text. A token may hold only a part of a character; its bytes wait
/// for the rest, so the pieces returned add up to what decoding all tokens at once gives.
#[derive(Clone, Debug)]
pub struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    /// The start of a character, between calls.
    pending: Vec<u8>,
    text: String,
    /// The space that encoding puts before a text is still to be dropped.
    drops_space: bool,
    shows_control: bool,
}

impl Tokenizer {
    /// The text of `ids`, without control tokens.
    ///
    /// # Errors
    /// [`Error::UnknownToken`].
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let mut decoder = self.decoder();
        let mut text = String::new();
        for &id in ids {
            text += decoder.push(id)?;
        }
        Ok(text + decoder.finish())
    }

    /// Appends what a token stands for, which may be only a part of a character.
    pub(crate) fn append_bytes(
        &self,
        id: u32,
        shows_control: bool,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        let Tokenizer { vocab, algorithm, .. } = self;
        let token = self.token(id).ok_or(Error::UnknownToken { id, vocabulary: vocab.len() })?;
        match (vocab.kind(id), algorithm) {
            (Kind::Control, _) if shows_control => bytes.extend(token.as_bytes()),
            (Kind::Control | Kind::Unused, _) => {}
            (Kind::Byte, Algorithm::SentencePiece(_)) => bytes.extend(byte_value(token)),
            (Kind::UserDefined, Algorithm::ByteLevel(_)) => bytes.extend(token.as_bytes()),
            (_, Algorithm::ByteLevel(_)) => byte_level::decode(token, bytes),
            _ => bytes.extend(token.replace(SPACE, " ").as_bytes()),
        }
        Ok(())
    }

    /// A decoder for tokens that arrive one at a time.
    pub fn decoder(&self) -> Decoder<'_> {
        let drops_space = match &self.algorithm {
            Algorithm::ByteLevel(_) => false,
            Algorithm::SentencePiece(model) => model.adds_space,
            Algorithm::Unigram(model) => model.adds_space,
            Algorithm::WordPiece(_) => true,
        };
        let (pending, text) = Default::default();
        Decoder { tokenizer: self, pending, text, drops_space, shows_control: false }
    }
}

impl Decoder<'_> {
    /// For tokens that continue a text, as a plain completion does: a first space is kept.
    pub fn continuing(self) -> Self {
        Self { drops_space: false, ..self }
    }

    /// Gives control tokens as their text, such as `<|im_end|>`, instead of leaving them out.
    pub fn showing_control(self) -> Self {
        Self { shows_control: true, ..self }
    }

    /// The characters that `id` completes, if any. Bytes that cannot be UTF-8 give U+FFFD.
    ///
    /// # Errors
    /// [`Error::UnknownToken`].
    pub fn push(&mut self, id: u32) -> Result<&str> {
        let bytes = &mut self.pending;
        self.tokenizer.append_bytes(id, self.shows_control, bytes)?;
        if self.drops_space && !bytes.is_empty() {
            self.drops_space = false;
            bytes.drain(..usize::from(bytes[0] == b' '));
        }

        self.text.clear();
        let mut done = 0;
        for chunk in bytes.utf8_chunks() {
            self.text += chunk.valid();
            done += chunk.valid().len();
            let is_unfinished = |error: std::str::Utf8Error| error.error_len().is_none();
            if !chunk.invalid().is_empty()
                && !str::from_utf8(&bytes[done..]).is_err_and(is_unfinished)
            {
                self.text.push(char::REPLACEMENT_CHARACTER);
                done += chunk.invalid().len();
            }
        }
        bytes.drain(..done);
        Ok(&self.text)
    }

    /// Ends the stream: U+FFFD if it stopped inside a character, or else nothing.
    pub fn finish(&mut self) -> &'static str {
        if std::mem::take(&mut self.pending).is_empty() { "" } else { "\u{FFFD}" }
    }
}
