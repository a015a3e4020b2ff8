//! Text embeddings: the tokens' vectors are pooled, projected and normalized.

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
        let (settings, width) = (model.settings(), model.sizes.width);
        let (wanted, rows) = match settings.optional::<i64>("pooling_type")?.unwrap_or(0) {
            1 => (Logits::All, tokens.len()),
            2 => (Logits::All, 1),
            3 => (Logits::Last, 1),
            // llama.cpp saves "unspecified" as -1, signed or not.
            0 | -1 | 0xFFFF_FFFF if model.is_causal => (Logits::Last, 1),
            0 | -1 | 0xFFFF_FFFF => (Logits::All, tokens.len()),
            4 => {
                let complaint = "is 4: the model ranks pairs of texts, which is not supported";
                return Err(settings.error("pooling_type", complaint));
            }
            other => {
                let complaint = format!("is {other}, not 1 (mean), 2 (first) or 3 (last token)");
                return Err(settings.error("pooling_type", complaint));
            }
        };
        if tokens.is_empty() {
            return Err(Error::Invalid("there is no token to embed: the text is empty".to_owned()));
        }
        let mut mean = vec![0.0; width];
        for vector in self.hidden(tokens, wanted)?.chunks(width).take(rows) {
            mean.iter_mut().zip(vector).for_each(|(mean, value)| *mean += value / rows as f32);
        }
        let vector = model.pooling.apply(mean);
        let norm = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        if !norm.is_finite() {
            return Err(self.not_finite_error(Some(false)));
        }
        let unit = |&value| (f64::from(value) / norm.max(f64::MIN_POSITIVE)) as f32;
        Ok(vector.iter().map(unit).collect())
    }
}
