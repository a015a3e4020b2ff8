//! Text embeddings.

use super::session::{Feed, Logits, Session};
use super::step::Output;
use crate::error::{Error, Result};

impl Session {
    /// A text's embedding, a unit vector. It replaces what sequence 0 held.
    ///
    /// The tokens' vectors are pooled as the file says: by their mean, or by taking the first or
    /// the last. If it does not say, an encoder takes the mean and any other model the last.
    pub fn embed(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let model = self.model().clone();
        let (settings, width) = (model.settings(), model.sizes.width);
        let (wanted, rows) = match settings.optional::<u32>("pooling_type")?.unwrap_or(0) {
            0 if model.is_encoder() => (Logits::All, tokens.len()),
            1 => (Logits::All, tokens.len()),
            2 => (Logits::All, 1),
            0 | 3 => (Logits::Last, 1),
            other => {
                let complaint = format!("is {other}, not 1 (mean), 2 (first) or 3 (last token)");
                return Err(settings.error("pooling_type", complaint));
            }
        };
        if tokens.is_empty() {
            return Err(Error::Invalid("there is no token to embed: the text is empty".to_owned()));
        }
        self.truncate(0, 0)?;
        let vectors = self.run(&[Feed::new(0, tokens, wanted)], Output::Hidden)?;
        let mut sum = vec![0.0; width];
        for vector in vectors.chunks(width).take(rows) {
            sum.iter_mut().zip(vector).for_each(|(sum, value)| *sum += value);
        }
        let norm = sum.iter().map(|value| value * value).sum::<f32>().sqrt();
        Ok(sum.iter().map(|value| value / norm.max(f32::MIN_POSITIVE)).collect())
    }
}
