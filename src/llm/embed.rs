//! A text's embedding and a pair's score. Both start by pooling the tokens' vectors.

use std::ops::Range;

use super::model::Model;
use super::session::{Logits, Session};
use crate::{Error, Result};

/// The values of `pooling_type`.
const MEAN: i64 = 1;
const FIRST: i64 = 2;
const LAST: i64 = 3;
const RANK: i64 = 4;

impl Session {
    /// A text's embedding, a unit vector. It replaces what sequence 0 held.
    ///
    /// The tokens' vectors are pooled as the file says: by their mean, or by taking the first or
    /// the last. If it does not say, that is the mean where tokens see their whole text, and
    /// otherwise the last. The file's dense layers follow, if it has any.
    ///
    /// # Errors
    /// For an empty text, an unknown token, a text that is longer than the context, a reranker, or
    /// a result that is not finite.
    pub fn embed(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        self.pool(tokens, false)
    }

    /// A reranker's score for a pair from `Query::pair`: the log-odds that the document answers the
    /// query. It replaces what sequence 0 held.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the model is no reranker, and otherwise as [`Self::embed`].
    pub fn rank(&mut self, pair: &[u32]) -> Result<f32> {
        Ok(self.pool(pair, true)?[0])
    }

    fn pool(&mut self, tokens: &[u32], ranks: bool) -> Result<Vec<f32>> {
        let model = self.model().clone();
        let mut mean = Mean::new(&model, tokens.len(), ranks)?;
        let first = mean.positions.start;
        let wanted = if first + 1 == tokens.len() { Logits::Last } else { Logits::All };
        for (position, vector) in
            (first..).zip(self.hidden(tokens, wanted)?.chunks(model.sizes.width))
        {
            mean.add(position, vector);
        }
        mean.result(&model).ok_or_else(|| self.not_finite_error(Some(false)))
    }
}

impl Model {
    /// Checks that it has a reranker's head.
    ///
    /// # Errors
    /// [`Error::Unsupported`], which says what it lacks.
    pub fn check_ranks(&self) -> Result<()> {
        let flaw = match &self.pooling.head {
            Some(head) => head.flaw(self.settings().architecture()),
            None => Some("it has no tensor \"cls.output.weight\"".to_owned()),
        };
        let path = self.file().path().display();
        flaw.map_or(Ok(()), |flaw| Err(Error::Unsupported(format!("{path} cannot rank: {flaw}"))))
    }
}

/// The mean of the vectors that a model pools, as they come in.
pub(super) struct Mean {
    positions: Range<usize>,
    values: Vec<f32>,
    /// Whether the result is a score.
    pub ranks: bool,
}

impl Mean {
    /// For a text of `len` tokens.
    pub fn new(model: &Model, len: usize, ranks: bool) -> Result<Self> {
        let settings = model.settings();
        let key = if ranks { "classifier.pooling_type" } else { "pooling_type" };
        let usual = match ranks {
            _ if model.is_causal => LAST,
            true if settings.architecture() != "modern-bert" => FIRST,
            _ => MEAN,
        };
        if ranks {
            model.check_ranks()?;
        }
        // llama.cpp saves "unspecified" as -1, signed or not.
        let given = settings.optional(key)?.filter(|kind| ![0, -1, 0xFFFF_FFFF].contains(kind));
        let positions = match given.unwrap_or(usual) {
            MEAN => 0..len,
            FIRST => 0..1,
            LAST => len.saturating_sub(1)..len,
            RANK if !ranks => {
                let complaint = "is 4: the model ranks pairs of texts, and gives no embedding";
                return Err(settings.error(key, complaint));
            }
            other => {
                let complaint = format!("is {other}, not 1 (mean), 2 (first) or 3 (last token)");
                return Err(settings.error(key, complaint));
            }
        };
        if len == 0 {
            return Err(Error::Invalid("there is no token to embed: the text is empty".to_owned()));
        }
        Ok(Self { positions, values: vec![0.0; model.sizes.width], ranks })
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

    /// The unit vector, or the score alone, unless it is not finite.
    pub fn result(&self, model: &Model) -> Option<Vec<f32>> {
        if self.ranks {
            let score = model.pooling.head.as_ref()?.score(&self.values);
            return score.is_finite().then(|| vec![score]);
        }
        let vector = model.pooling.apply(self.values.clone());
        let norm = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let unit = |&value| (f64::from(value) / norm.max(f64::MIN_POSITIVE)) as f32;
        norm.is_finite().then(|| vector.iter().map(unit).collect())
    }
}
