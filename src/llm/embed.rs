//! Text embeddings: the tokens' vectors are pooled, projected and normalized.

use std::ops::Range;

use super::model::Model;
use super::session::{Logits, Session};
use crate::{Error, Result};

impl Session {
    /// A text's embedding, a unit vector. It replaces what sequence 0 held.
    ///
    /// The tokens' vectors are pooled as the file says: by their mean, or by taking the first or
    /// the last. If it does not say, that is the mean where tokens see their whole text, and
    /// otherwise the last. The file's dense layers follow, if it has any.
    ///
    /// # Errors
    /// For an empty text, an unknown token, a text that is longer than the context, a pooling that
    /// is not supported, or a result that is not finite.
    pub fn embed(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let model = self.model().clone();
        let mut mean = Mean::new(&model, tokens.len())?;
        let first = mean.positions.start;
        let wanted = if first + 1 == tokens.len() { Logits::Last } else { Logits::All };
        for (position, vector) in
            (first..).zip(self.hidden(tokens, wanted)?.chunks(model.sizes.width))
        {
            mean.add(position, vector);
        }
        mean.embedding(&model).ok_or_else(|| self.not_finite_error(Some(false)))
    }
}

/// The mean of the vectors that a model pools, as they come in.
pub(super) struct Mean {
    positions: Range<usize>,
    values: Vec<f32>,
}

impl Mean {
    /// For a text of `len` tokens.
    pub fn new(model: &Model, len: usize) -> Result<Self> {
        let (settings, last) = (model.settings(), len.saturating_sub(1)..len);
        let positions = match settings.optional::<i64>("pooling_type")?.unwrap_or(0) {
            1 => 0..len,
            2 => 0..1,
            3 => last,
            // llama.cpp saves "unspecified" as -1, signed or not.
            0 | -1 | 0xFFFF_FFFF if model.is_causal => last,
            0 | -1 | 0xFFFF_FFFF => 0..len,
            4 => {
                let complaint = "is 4: the model ranks pairs of texts, which is not supported";
                return Err(settings.error("pooling_type", complaint));
            }
            other => {
                let complaint = format!("is {other}, not 1 (mean), 2 (first) or 3 (last token)");
                return Err(settings.error("pooling_type", complaint));
            }
        };
        if len == 0 {
            return Err(Error::Invalid("there is no token to embed: the text is empty".to_owned()));
        }
        Ok(Self { positions, values: vec![0.0; model.sizes.width] })
    }

    /// Takes the vectors in order. A text that is computed again starts over.
    pub fn add(&mut self, position: usize, vector: &[f32]) {
        if position == self.positions.start {
            self.values.fill(0.0);
        }
        if self.positions.contains(&position) {
            let count = self.positions.len() as f32;
            self.values.iter_mut().zip(vector).for_each(|(mean, value)| *mean += value / count);
        }
    }

    /// The unit vector, unless it is not finite.
    pub fn embedding(&self, model: &Model) -> Option<Vec<f32>> {
        let vector = model.pooling.apply(self.values.clone());
        let norm = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let unit = |&value| (f64::from(value) / norm.max(f64::MIN_POSITIVE)) as f32;
        norm.is_finite().then(|| vector.iter().map(unit).collect())
    }
}
