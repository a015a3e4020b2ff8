//! A query and a document as the one sequence that a reranker reads.

use super::encoder::Tokenizer;
use super::markers::Piece;
use crate::{Error, Result};

/// A query that is ready to be joined with each document: see [`Tokenizer::query`].
#[derive(Clone, Debug)]
pub struct Query<'t> {
    tokenizer: &'t Tokenizer,
    before: Vec<u32>,
    /// The template's space before the document, which belongs to the document's first token.
    space: &'static str,
    after: Vec<u32>,
}

impl Tokenizer {
    /// Encodes a reranker's query. The text of a control token stays text, here and in documents.
    ///
    /// The file's template `rerank` lays the pair out, if there is one. Otherwise it is BERT's
    /// `[CLS] query [SEP] document [SEP]`, or RoBERTa's `<s> query </s></s> document </s>`.
    ///
    /// # Errors
    /// If the file has neither that template, with a `{document}` in it, nor a separator.
    pub fn query(&self, text: &str) -> Result<Query<'_>> {
        let mut before = Vec::from_iter(self.added_bos());
        if let Some(template) = self.templates.named("rerank") {
            let (head, tail) = template.split_once("{document}").ok_or_else(|| {
                Error::Template("the template \"rerank\" has no {document}".to_owned())
            })?;
            let (head, space) = head.strip_suffix(' ').map_or((head, ""), |head| (head, " "));
            let [mut before, after] = [head, tail].map(|part| self.filled(part, text));
            self.add_bos(&mut before);
            return Ok(Query { tokenizer: self, before, space, after });
        }
        let separator = self.closing.ok_or_else(|| {
            let lack = "it has neither a template \"rerank\" nor a token that ends each text";
            Error::Unsupported(format!("this tokenizer cannot join two texts: {lack}"))
        })?;
        self.encode_into(text, false, &mut before);
        before.push(separator);
        before.extend((self.vocab.text(separator) == "</s>").then_some(separator));
        Ok(Query { tokenizer: self, before, space: "", after: vec![separator] })
    }

    fn filled(&self, template: &str, query: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        for piece in self.markers.split(&self.vocab, template, true) {
            match piece {
                Piece::Marker(id) => ids.push(id),
                Piece::Text(text) => {
                    self.encode_into(&text.replace("{query}", query), false, &mut ids)
                }
            }
        }
        ids
    }
}

impl Query<'_> {
    /// The ids of the query with a document.
    pub fn pair(&self, document: &str) -> Vec<u32> {
        self.truncated_pair(document, usize::MAX)
    }

    /// The same, with only the first `document_tokens` tokens of the document.
    pub fn truncated_pair(&self, document: &str, document_tokens: usize) -> Vec<u32> {
        let mut ids = Vec::new();
        self.tokenizer.encode_into(&[self.space, document].concat(), false, &mut ids);
        ids.truncate(document_tokens);
        [&self.before[..], &ids, &self.after].concat()
    }

    /// How many tokens of a pair are not the document's.
    pub fn tokens(&self) -> usize {
        self.before.len() + self.after.len()
    }
}
