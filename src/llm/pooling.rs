//! The dense layers that follow the pooling of an embedding.

use super::blocks::is_same_shape;
use super::settings::Settings;
use crate::gguf::Gguf;
use crate::{Error, Result};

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
                if !is_same_shape(&info.shape, shape) {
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

    pub fn apply(&self, pooled: Vec<f32>) -> Vec<f32> {
        self.steps.iter().fold(pooled, |x, dense| dense.apply(&x))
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
