//! The two ends of a model: from token ids to vectors, and from vectors to logits.

use super::scope::Scope;
use crate::gguf::Array;
use crate::llm::step::Output;
use crate::{DType, Result, Tensor};

const EMBEDDING: &str = "token_embd.weight";

/// Keeps logits within `±cap`, if there is one.
pub(in crate::llm) fn soft_cap(logits: Tensor<'_>, cap: Option<f32>) -> Tensor<'_> {
    cap.map_or(logits, |cap| (logits / cap).tanh() * cap)
}

impl<'g> Scope<'g> {
    pub fn token_vectors(self) -> Result<Tensor<'g>> {
        self.mtp_input(self.with_images(self.embeddings()?))
    }

    /// The same where the embeddings of text, but not images, are multiplied.
    pub fn scaled_token_vectors(self, scale: f32) -> Result<Tensor<'g>> {
        self.mtp_input(self.with_images(self.embeddings()? * scale))
    }

    /// `(tokens, streams, width)`: a copy of each token's vector for each residual stream.
    pub fn token_streams(self) -> Result<Tensor<'g>> {
        let x = self.with_images(self.embeddings()?);
        let count = self.count("hyper_connection.count")?;
        self.note_width(count * x.extent(1));
        self.mtp_input(x.unsqueeze(1).broadcast_to([x.extent(0), count, x.extent(1)]))
    }

    fn embeddings(self) -> Result<Tensor<'g>> {
        let table = self.table(EMBEDDING)?;
        let vocabulary = table.extent(0);
        let listed = self.builder.file.metadata().optional::<&Array>("tokenizer.ggml.tokens")?;
        if let Some(listed) = listed.map(Array::len).filter(|&listed| listed != vocabulary) {
            let complaint =
                format!("has {vocabulary} rows, but tokenizer.ggml.tokens has {listed}");
            return Err(self.error(EMBEDDING, complaint));
        }
        self.builder.findings.borrow_mut().vocabulary = vocabulary;
        self.builder.hadamard.restore(EMBEDDING, table.get_rows(self.builder.inputs.tokens))
    }

    /// The tokens' rows of a further table. An image's tokens take the padding token's.
    pub fn further_embeddings(self, name: &str, len: usize) -> Result<Tensor<'g>> {
        let (vocabulary, tokens) = (self.vocabulary(), self.builder.inputs.tokens);
        let padding =
            self.builder.file.metadata().optional::<u32>("tokenizer.ggml.padding_token_id")?;
        let padding = padding.filter(|&id| (id as usize) < vocabulary).unwrap_or(0) as i32;
        let ids = self.is_image().map_or(tokens, |it| it.squeeze(1).select(padding, tokens));
        Ok(self.weight(name, [vocabulary, len])?.get_rows(ids))
    }

    /// Learned position embeddings.
    pub fn position_vectors(self) -> Result<Tensor<'g>> {
        let table = self.table("position_embd.weight")?;
        self.builder.findings.borrow_mut().max_context = Some(table.extent(0));
        Ok(table.get_rows(self.builder.inputs.positions))
    }

    /// Adds BERT's vector for each token's text. In a reranker, the second text of a pair starts
    /// after the first separator. Everything else counts as a first text.
    pub fn with_token_types(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        const TYPES: &str = "token_types.weight";
        if !self.has(TYPES) {
            return Ok(x);
        }
        let (table, builder) = (self.table(TYPES)?, self.builder);
        let metadata = builder.file.metadata();
        let reads_pairs = self.has("cls.output.weight")
            && metadata.optional("tokenizer.ggml.model")? == Some("bert");
        if !reads_pairs || table.extent(0) == 1 || builder.step.is_cached {
            return Ok(x + table.slice(0, ..1));
        }
        // The format spells "seperator" so.
        let separator: i32 = match metadata.optional("tokenizer.ggml.seperator_token_id")? {
            Some(id) => id,
            None => metadata.required("tokenizer.ggml.eos_token_id")?,
        };
        let is_separator = builder.inputs.tokens.equals(separator).cast(DType::I32);
        let earlier = (is_separator.cumsum(0) - is_separator).unsqueeze(1);
        let starts = builder.graph.arange(x.extent(0)) - builder.inputs.positions;
        let is_second = earlier.gt(earlier.get_rows(starts));
        Ok(x + is_second.select(table.slice(0, 1..2), table.slice(0, ..1)))
    }

    pub fn logits(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        self.adjusted_logits(x, |logits| logits)
    }

    /// Projects onto the vocabulary, with the embedding table if the file has no other matrix.
    /// A step that is to give embeddings gets `x` back.
    pub fn adjusted_logits(
        self,
        x: Tensor<'g>,
        adjust: impl FnOnce(Tensor<'g>) -> Tensor<'g>,
    ) -> Result<Tensor<'g>> {
        if self.builder.step.output == Output::Hidden {
            return Ok(x);
        }
        let (x, table) = (self.mtp_output(x), self.table(EMBEDDING)?);
        Ok(adjust(if self.has("output.weight") {
            self.linear("output", x, table.extent(0))?
        } else {
            let logits = self.builder.hadamard.input(EMBEDDING, x)?.linear(table);
            let bias = self.optional_weight("output.bias", [table.extent(0)])?;
            bias.map_or(logits, |bias| logits + bias)
        }))
    }
}
