//! The two ends of a model: from token ids to vectors, and from vectors to logits.

use super::Scope;
use crate::error::Result;
use crate::gguf::Array;
use crate::graph::Tensor;
use crate::llm::step::Output;

const EMBEDDING: &str = "token_embd.weight";

impl<'g> Scope<'g> {
    pub fn token_vectors(self) -> Result<Tensor<'g>> {
        let table = self.table(EMBEDDING)?;
        let vocabulary = table.extent(0);
        let listed = self.builder.file.metadata().optional::<&Array>("tokenizer.ggml.tokens")?;
        let claims = [
            ("vocab_size", self.settings().optional::<usize>("vocab_size")?),
            ("the length of tokenizer.ggml.tokens", listed.map(Array::len)),
        ];
        for (source, claim) in claims {
            if let Some(claim) = claim.filter(|&claim| claim != vocabulary) {
                let complaint = format!("has {vocabulary} rows, but {source} is {claim}");
                return Err(self.error(EMBEDDING, complaint));
            }
        }
        self.builder.findings.borrow_mut().vocabulary = vocabulary;
        Ok(table.get_rows(self.builder.inputs.tokens))
    }

    /// Learned position embeddings.
    pub fn position_vectors(self) -> Result<Tensor<'g>> {
        let table = self.table("position_embd.weight")?;
        self.builder.findings.borrow_mut().max_context = Some(table.extent(0));
        Ok(table.get_rows(self.builder.inputs.positions))
    }

    /// BERT's vector for the first sentence of a pair, which a lone text counts as.
    pub fn first_sentence_vector(self) -> Result<Tensor<'g>> {
        Ok(self.table("token_types.weight")?.slice(0, ..1))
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
        let table = self.table(EMBEDDING)?;
        Ok(adjust(if self.has("output.weight") {
            self.linear("output", x, table.extent(0))?
        } else {
            x.linear(table)
        }))
    }
}
