//! Text embeddings: the tokens' vectors are pooled, projected and normalized.

use super::session::{Logits, Session};
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::formats::gguf::Gguf;

/// The projections that may follow the pooling, in order, with the keys of their activations.
const DENSE_STEPS: [(&str, &str); 2] =
    [("dense_2", "dense_2_activation"), ("dense_3", "dense_3_activation")];

/// The head of a reranker, which gives a score where there would be an embedding.
const CLASSIFIER: [&str; 4] = ["cls.weight", "cls.bias", "cls.output.weight", "cls.output.bias"];

/// What a file says is done to the pooled vector.
#[derive(Debug)]
pub(super) struct Pooling {
    steps: Vec<Dense>,
}

/// A `Dense` module of sentence-transformers. It is applied to one vector, so the host does that.
#[derive(Debug)]
struct Dense {
    name: &'static str,
    weight: Vec<f32>,
    bias: Vec<f32>,
    activation: fn(f32) -> f32,
}

impl Pooling {
    pub fn read(file: &Gguf, settings: &Settings, width: usize) -> Result<Self> {
        let (mut steps, mut len) = (Vec::new(), width);
        for (name, key) in DENSE_STEPS {
            let Ok(weight) = file.info(&format!("{name}.weight")) else { continue };
            let outputs = weight.shape.elements().div_ceil(len);
            let values = |part, shape: &[usize]| {
                let Ok(info) = file.info(&format!("{name}.{part}")) else { return Ok(None) };
                if !super::blocks::is_same_shape(&info.shape, shape) {
                    let message = format!("{info} does not fit an embedding of {len} values");
                    return Err(Error::format(file.path(), message));
                }
                info.dtype.decode(file.data(&info.name)?).map(Some)
            };
            let activation: fn(f32) -> f32 = match settings.optional(key)?.unwrap_or("identity") {
                "identity" => |value| value,
                "tanh" => f32::tanh,
                other => {
                    return Err(settings.error(key, format!("is {other:?}, not identity or tanh")));
                }
            };
            let weight = values("weight", &[outputs, len])?.unwrap_or_default();
            let bias = values("bias", &[outputs])?.unwrap_or_else(|| vec![0.0; outputs]);
            steps.push(Dense { name, weight, bias, activation });
            len = outputs;
        }
        let key = "embedding_length_out";
        match settings.optional_count(key)? {
            Some(claim) if claim != len && claim != width => {
                Err(settings.error(key, format!("is {claim}, but an embedding has {len} values")))
            }
            _ => Ok(Self { steps }),
        }
    }

    /// Whether a tensor comes after the pooling.
    pub fn owns(&self, tensor: &str) -> bool {
        let step = tensor.strip_suffix(".weight").or(tensor.strip_suffix(".bias"));
        CLASSIFIER.contains(&tensor) || self.steps.iter().any(|dense| Some(dense.name) == step)
    }
}

impl Dense {
    fn apply(&self, x: &[f32]) -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(x).map(|(weight, x)| weight * x).sum::<f32>();
        let rows = self.weight.chunks(x.len()).zip(&self.bias);
        rows.map(|(row, bias)| (self.activation)(dot(row) + bias)).collect()
    }
}

impl Session {
    /// A text's embedding, a unit vector. It replaces what sequence 0 held.
    ///
    /// The tokens' vectors are pooled as the file says: by their mean, or by taking the first or
    /// the last. If it does not say, that is the mean where tokens see their whole text, and
    /// otherwise the last. The file's dense layers follow, if it has any.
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
        let vector = model.pooling.steps.iter().fold(mean, |x, dense| dense.apply(&x));
        let norm = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        if !norm.is_finite() {
            return Err(self.fault(Some(false)));
        }
        let unit = |&value| (f64::from(value) / norm.max(f64::MIN_POSITIVE)) as f32;
        Ok(vector.iter().map(unit).collect())
    }
}
