//! Low-rank updates of a model's matrices: from an adapter file, or being trained.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use crate::gguf::Gguf;
use crate::{Error, Graph, Result, Tensor};

/// Updates that turn a model's matrices `W (M, K)` into `W + alpha / rank × B A`, for
/// [`Model::forward`](super::Model::forward). The default has none.
#[derive(Clone, Debug, Default)]
pub struct Lora<'g> {
    alpha: f32,
    pairs: BTreeMap<String, [Tensor<'g>; 2]>,
}

impl<'g> Lora<'g> {
    /// No updates yet. An `alpha` of 0 stands for the rank, as in an adapter file.
    pub fn new(alpha: f32) -> Self {
        Self { alpha, pairs: BTreeMap::new() }
    }

    /// Updates the matrix with this GGUF name by `a (rank, K)` and `b (M, rank)`.
    pub fn insert(&mut self, weight: &str, a: Tensor<'g>, b: Tensor<'g>) {
        self.pairs.insert(weight.to_owned(), [a, b]);
    }

    /// If `weight` has an update: the scaled `x Aᵀ`, and `B`.
    pub(super) fn factors(
        &self,
        weight: &str,
        x: Tensor<'g>,
        outputs: usize,
    ) -> Result<Option<[Tensor<'g>; 2]>> {
        let Some(&[a, b]) = self.pairs.get(weight) else { return Ok(None) };
        // Some writers drop the leading 1 of a matrix of rank 1.
        let a = if a.shape().len() == 1 { a.unsqueeze(0) } else { a };
        let (rank, inputs) = (a.shape().first().copied().unwrap_or(1), x.extent(-1));
        if rank == 0 || *a.shape() != [rank, inputs] || *b.shape() != [outputs, rank] {
            return Err(Error::Invalid(format!(
                "the LoRA matrices {} and {} do not fit {weight:?}, which is ({outputs}, {inputs}); \
                 they may be for another model",
                a.shape(),
                b.shape()
            )));
        }
        let scale = if self.alpha == 0.0 { 1.0 } else { self.alpha / rank as f32 };
        Ok(Some([x.linear(a) * scale, b]))
    }

    pub(super) fn check_all_are_used(&self, used: &HashSet<String>) -> Result<()> {
        match self.pairs.keys().find(|name| !used.contains(*name)) {
            None => Ok(()),
            Some(name) => Err(Error::Unsupported(format!(
                "LoRA is given for {name:?}, which is not a linear layer of this model; embeddings \
                 and experts cannot be adapted"
            ))),
        }
    }
}

/// A GGUF file of LoRA matrices, in llama.cpp's format.
#[derive(Clone, Debug)]
pub(super) struct Adapter {
    pub file: Gguf,
    alpha: f32,
}

impl Adapter {
    pub fn open(path: &Path, architecture: &str) -> Result<Self> {
        let file = Gguf::open(path)?;
        let metadata = file.metadata();
        for (key, expected) in [
            ("general.type", "adapter"),
            ("adapter.type", "lora"),
            ("general.architecture", architecture),
        ] {
            let found: &str = metadata.optional(key)?.unwrap_or_default();
            if found != expected {
                let complaint =
                    format!("is {found:?}, where a LoRA adapter of this model has {expected:?}");
                return Err(metadata.error(key, complaint));
            }
        }
        const INVOCATION: &str = "adapter.alora.invocation_tokens";
        if metadata.get(INVOCATION).is_some() {
            return Err(
                metadata.error(INVOCATION, "marks an activated LoRA, which is not supported")
            );
        }
        const ALPHA: &str = "adapter.lora.alpha";
        let alpha: f32 = metadata.optional(ALPHA)?.unwrap_or(0.0);
        if !alpha.is_finite() {
            return Err(metadata.error(ALPHA, format!("is {alpha}")));
        }
        Ok(Self { file, alpha })
    }

    /// Its matrices, as weights of the graph.
    pub fn declare<'g>(&self, graph: &'g Graph) -> Result<Lora<'g>> {
        let mut lora = Lora::new(self.alpha);
        for info in self.file.tensors() {
            let name = &info.name;
            let weight = name.strip_suffix(".lora_a").or(name.strip_suffix(".lora_b"));
            let Some(weight) =
                weight.filter(|_| info.dtype.is_float() || info.dtype.is_quantized())
            else {
                let path = self.file.path().display();
                return Err(Error::Invalid(format!("{path}: {info} is not a LoRA matrix")));
            };
            let half = |suffix| self.file.info(&format!("{weight}.lora_{suffix}"));
            lora.insert(weight, graph.weight(half("a")?), graph.weight(half("b")?));
        }
        Ok(lora)
    }
}
