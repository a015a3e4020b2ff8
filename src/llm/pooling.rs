//! What follows the pooling: the dense layers of an embedding, or the head of a reranker. They are
//! applied to one vector, so the host does that.

use std::f32::consts::FRAC_1_SQRT_2;

use super::blocks::is_same_shape;
use super::settings::Settings;
use crate::gguf::{Gguf, Strings};
use crate::{Error, Result};

/// The projections that may follow the pooling, in order, with the keys of their activations.
const DENSE_STEPS: [(&str, &str); 2] =
    [("dense_2", "dense_2_activation"), ("dense_3", "dense_3_activation")];

/// The layers of a reranker's head, in order. Only the last is in every one.
const HEAD: [&str; 3] = ["cls", "cls.norm", "cls.output"];

/// What a file says is done to the pooled vector.
#[derive(Debug)]
pub(super) struct Pooling {
    steps: Vec<Dense>,
    pub head: Option<Head>,
}

#[derive(Debug)]
pub(super) struct Head {
    hidden: Option<Dense>,
    norm: Option<Norm>,
    output: Dense,
    /// Of two labels, the relevant one is the second, but Qwen3's are "yes" and "no".
    first_is_relevant: bool,
}

#[derive(Debug)]
struct Dense {
    name: &'static str,
    weight: Vec<f32>,
    bias: Vec<f32>,
    activation: fn(f32) -> f32,
}

#[derive(Debug)]
struct Norm {
    weight: Vec<f32>,
    bias: Vec<f32>,
    epsilon: f32,
}

impl Pooling {
    pub fn read(file: &Gguf, settings: &Settings, width: usize) -> Result<Self> {
        let (mut steps, mut len) = (Vec::new(), width);
        for (name, key) in DENSE_STEPS {
            let Some(dense) = Dense::read(file, name, len)? else { continue };
            len = dense.bias.len();
            steps.push(Dense { activation: activation(settings, key, "identity")?, ..dense });
        }
        // With several residual streams, the key gives the length of them all.
        let streams = settings.optional_count("hyper_connection.count")?.unwrap_or(1);
        let key = "embedding_length_out";
        match settings.optional_count(key)? {
            Some(claim) if claim != len && claim != streams * width => {
                Err(settings.error(key, format!("is {claim}, but an embedding has {len} values")))
            }
            _ => Ok(Self { steps, head: Head::read(file, settings, width)? }),
        }
    }

    pub fn apply(&self, pooled: Vec<f32>) -> Vec<f32> {
        self.steps.iter().fold(pooled, |x, dense| dense.apply(&x))
    }

    /// Whether a tensor comes after the pooling.
    pub fn owns(&self, tensor: &str) -> bool {
        let step = tensor.strip_suffix(".weight").or(tensor.strip_suffix(".bias"));
        self.steps.iter().map(|dense| dense.name).chain(HEAD).any(|name| Some(name) == step)
    }
}

impl Head {
    fn read(file: &Gguf, settings: &Settings, width: usize) -> Result<Option<Self>> {
        let [hidden, norm, output] = HEAD;
        if file.info(&format!("{output}.weight")).is_err() {
            return Ok(None);
        }
        let usual = if settings.architecture() == "modern-bert" { "gelu" } else { "tanh" };
        let activation = activation(settings, "classifier.activation", usual)?;
        let hidden = Dense::read(file, hidden, width)?.map(|dense| Dense { activation, ..dense });
        let len = hidden.as_ref().map_or(width, |dense| dense.bias.len());
        let norm = match values(file, norm, "weight", &[len])? {
            Some(weight) => Some(Norm {
                weight,
                bias: values(file, norm, "bias", &[len])?.unwrap_or_else(|| vec![0.0; len]),
                epsilon: settings.positive("attention.layer_norm_epsilon")?,
            }),
            None => None,
        };
        let labels: Option<&Strings> = settings.optional("classifier.output_labels")?;
        let first_is_relevant = labels.and_then(|labels| labels.get(0)) == Some("yes");
        let head = |output| Self { hidden, norm, output, first_is_relevant };
        Ok(Dense::read(file, output, len)?.map(head))
    }

    /// Why it gives no score, if it does not.
    pub fn flaw(&self, architecture: &str) -> Option<String> {
        match self.output.bias.len() {
            labels @ 3.. => Some(format!("it classifies texts, with {labels} labels")),
            _ if architecture == "bert" && self.hidden.is_none() => Some(
                "it lacks BERT's pooler, \"cls.weight\", which llama.cpp's converter leaves out; \
                 convert the checkpoint with `vkgraph convert`"
                    .to_owned(),
            ),
            _ => None,
        }
    }

    /// The log-odds that the document is relevant.
    pub fn score(&self, pooled: &[f32]) -> f32 {
        let mut x = self.hidden.as_ref().map_or_else(|| pooled.to_vec(), |it| it.apply(pooled));
        if let Some(norm) = &self.norm {
            norm.apply(&mut x);
        }
        let logits = self.output.apply(&x);
        match logits[..] {
            [yes, no] if self.first_is_relevant => yes - no,
            [no, yes] => yes - no,
            _ => logits[0],
        }
    }
}

impl Dense {
    /// With no activation.
    fn read(file: &Gguf, name: &'static str, inputs: usize) -> Result<Option<Self>> {
        let Ok(info) = file.info(&format!("{name}.weight")) else { return Ok(None) };
        let outputs = info.shape.elements().div_ceil(inputs);
        let weight = values(file, name, "weight", &[outputs, inputs])?.unwrap_or_default();
        let bias = values(file, name, "bias", &[outputs])?.unwrap_or_else(|| vec![0.0; outputs]);
        Ok(Some(Self { name, weight, bias, activation: |x| x }))
    }

    fn apply(&self, x: &[f32]) -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(x).map(|(weight, x)| weight * x).sum::<f32>();
        let rows = self.weight.chunks(x.len()).zip(&self.bias);
        rows.map(|(row, bias)| (self.activation)(dot(row) + bias)).collect()
    }
}

impl Norm {
    fn apply(&self, x: &mut [f32]) {
        let mean = x.iter().sum::<f32>() / x.len() as f32;
        let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / x.len() as f32;
        for (x, (weight, bias)) in x.iter_mut().zip(self.weight.iter().zip(&self.bias)) {
            *x = (*x - mean) / (variance + self.epsilon).sqrt() * weight + bias;
        }
    }
}

fn values(file: &Gguf, layer: &str, part: &str, shape: &[usize]) -> Result<Option<Vec<f32>>> {
    let Ok(info) = file.info(&format!("{layer}.{part}")) else { return Ok(None) };
    if !is_same_shape(&info.shape, shape) {
        let len = shape[shape.len() - 1];
        let message = format!("{info} does not fit an embedding of {len} values");
        return Err(Error::format(file.path(), message));
    }
    info.dtype.decode(file.data(&info.name)?).map(Some)
}

fn activation(settings: &Settings, key: &'static str, usual: &str) -> Result<fn(f32) -> f32> {
    Ok(match settings.optional(key)?.unwrap_or(usual) {
        "identity" => |x| x,
        "tanh" => f32::tanh,
        "gelu" => |x| x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)) / 2.0,
        "silu" => |x| x / (1.0 + (-x).exp()),
        other => {
            let complaint = format!("is {other:?}, not identity, tanh, gelu or silu");
            return Err(settings.error(key, complaint));
        }
    })
}
