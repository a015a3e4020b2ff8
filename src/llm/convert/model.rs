//! The keys and tensors of the file to be written, as an architecture lists them.

use std::collections::HashSet;
use std::ops::Range;

use super::config::{Config, matches};
use super::nested::BODY_PREFIXES;
use super::recipe::{Change, Recipe, Source};
use crate::files::Safetensors;
use crate::gguf::{Metadata, Value};
use crate::{Error, Result, Shape};

/// The names that the first BERT checkpoints gave to a norm's parameters.
const OLD_NAMES: [(&str, &str); 2] =
    [("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")];

pub(super) struct Model<'a> {
    pub(super) config: &'a Config,
    pub(super) metadata: Metadata,
    pub(super) recipes: Vec<Recipe>,
    /// Whether the checkpoint is for embeddings, and so needs no output matrix.
    pub(super) pools: bool,
    architecture: &'static str,
    /// `None` if only the settings are being checked.
    weights: Option<&'a Safetensors>,
    /// What a checkpoint that was saved with a head puts before the names in the model's body.
    body_prefix: &'static str,
    /// The current layer's prefix for names in the file, and in the checkpoint.
    scope: (String, String),
    used: HashSet<String>,
}

impl<'a> Model<'a> {
    pub(super) fn new(
        architecture: &'static str,
        body_prefix: &'static str,
        config: &'a Config,
        weights: Option<&'a Safetensors>,
    ) -> Self {
        let (mut metadata, recipes, scope, used): (Metadata, _, _, _) = Default::default();
        metadata.insert("general.architecture", architecture);
        metadata.insert("general.type", "model");
        Self {
            config,
            metadata,
            recipes,
            pools: false,
            architecture,
            weights,
            body_prefix,
            scope,
            used,
        }
    }

    /// Sets a key under the architecture's name.
    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(format!("{}.{key}", self.architecture), value);
    }

    pub(super) fn set_size(&mut self, key: &str, size: usize) {
        self.set(key, u32::try_from(size).unwrap_or(u32::MAX));
    }

    /// A size that was set before, or 0.
    pub(super) fn size(&self, key: &str) -> usize {
        self.metadata.required(&format!("{}.{key}", self.architecture)).unwrap_or(0)
    }

    /// Sets a key to a size from the settings, and returns that.
    pub(super) fn copy_size(&mut self, key: &str, setting: &str) -> Result<usize> {
        let size = self.config.size(setting, None)?;
        self.set_size(key, size);
        Ok(size)
    }

    pub(super) fn copy_number(&mut self, key: &str, setting: &str, default: f32) -> Result<()> {
        self.set(key, self.config.number(setting, Some(default))?);
        Ok(())
    }

    /// Calls `describe` once for each block, with tensors' names relative to that block. The
    /// checkpoint calls the blocks `{list}.0`, `{list}.1` and so on.
    pub(super) fn layers(
        &mut self,
        list: &str,
        describe: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.layer_numbers()
            .try_for_each(|layer| self.in_layer(layer, &format!("{list}.{layer}"), &describe))
    }

    /// There are none if only the settings are being checked.
    pub(super) fn layer_numbers(&self) -> Range<usize> {
        0..if self.weights.is_some() { self.size("block_count") } else { 0 }
    }

    /// Calls `describe` with tensors' names relative to a block, which the checkpoint calls `source`.
    pub(super) fn in_layer(
        &mut self,
        layer: usize,
        source: &str,
        describe: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.scope = (format!("blk.{layer}."), format!("{source}."));
        let result = describe(self);
        self.scope = Default::default();
        result
    }

    /// Whether the checkpoint has this tensor.
    pub(super) fn has(&self, source: &str) -> bool {
        self.weights.is_some_and(|weights| weights.info(&self.locate(source)).is_ok())
    }

    /// Whether it has this tensor, in this shape.
    pub(super) fn has_shape(&self, source: &str, shape: &Shape) -> bool {
        let info = self.weights.and_then(|weights| weights.info(&self.locate(source)).ok());
        info.is_some_and(|info| info.shape == *shape)
    }

    /// Adds `{name}.weight`, a copy of `{source}.weight`.
    pub(super) fn weight(&mut self, name: &str, source: &str, shape: &[usize]) -> Result<()> {
        self.module(name, source, shape, Change::None, false)
    }

    /// Adds `{name}.weight` from `{source}.weight`, and the same for `.bias` if there is one.
    pub(super) fn module(
        &mut self,
        name: &str,
        source: &str,
        shape: &[usize],
        change: Change,
        has_bias: bool,
    ) -> Result<()> {
        self.tensor(&format!("{name}.weight"), &format!("{source}.weight"), shape, change)?;
        if has_bias {
            let change = if let Change::Transpose = change { Change::None } else { change };
            self.tensor(&format!("{name}.bias"), &format!("{source}.bias"), &shape[..1], change)?;
        }
        Ok(())
    }

    pub(super) fn tensor(
        &mut self,
        name: &str,
        source: &str,
        shape: &[usize],
        change: Change,
    ) -> Result<()> {
        self.reshaped(name, (source, &change.source_shape(shape)), shape, change)
    }

    /// The same for a source that has those elements in another shape.
    pub(super) fn reshaped(
        &mut self,
        name: &str,
        (source, source_shape): (&str, &[usize]),
        shape: &[usize],
        change: Change,
    ) -> Result<()> {
        let source = self.claim(source, &source_shape.into())?;
        self.push(name, shape, Source::Tensors(vec![source], change));
        Ok(())
    }

    /// Adds a tensor whose `n`th matrix is the checkpoint's `source(n)`.
    pub(super) fn stack(
        &mut self,
        name: &str,
        source: impl Fn(usize) -> String,
        shape: &[usize],
    ) -> Result<()> {
        let parts = (0..shape[0]).map(|n| self.claim(&source(n), &shape[1..].into()));
        let parts = parts.collect::<Result<_>>()?;
        self.push(name, shape, Source::Tensors(parts, Change::None));
        Ok(())
    }

    /// Adds a matrix whose rows and columns come from these places in a tensor of the checkpoint.
    pub(super) fn reordered(
        &mut self,
        name: &str,
        (source, source_shape): (&str, &[usize]),
        shape: [usize; 2],
        row: impl Fn(usize) -> usize,
        column: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let source = self.claim(source, &source_shape.into())?;
        let order = [(0..shape[0]).map(row).collect(), (0..shape[1]).map(column).collect()];
        self.push(name, &shape, Source::Reordered(source, order));
        Ok(())
    }

    /// The values of a small tensor that is to be rearranged.
    pub(super) fn read(&mut self, source: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let name = self.claim(source, &shape.into())?;
        let Some(weights) = self.weights else { return Ok(Vec::new()) };
        weights.info(&name)?.dtype.decode(weights.data(&name)?)
    }

    /// Adds a tensor that is not among the checkpoint's weights.
    pub(super) fn values(&mut self, name: &str, shape: &[usize], values: Vec<f32>) {
        self.push(name, shape, Source::Values(values));
    }

    /// A row of one of the checkpoint's matrices, which has been checked.
    pub(super) fn row(&self, source: &str, row: usize) -> Result<Vec<f32>> {
        let (Some(weights), name) = (self.weights, self.locate(source)) else { return Ok(vec![]) };
        let info = weights.info(&name)?;
        let mut rows = weights.data(&name)?.chunks(info.dtype.bytes(info.shape.row_len()));
        info.dtype.decode(rows.nth(row).unwrap_or_default())
    }

    /// Adds the matrix that makes the logits, unless it is the table `embeddings` again.
    pub(super) fn output(&mut self, embeddings: &str, shape: &[usize], tied: bool) -> Result<()> {
        const HEAD: &str = "lm_head.weight";
        let tied = self.config.flag("tie_word_embeddings", tied)?;
        if tied && (!self.has(HEAD) || self.are_equal(HEAD, embeddings)) {
            self.used.insert(self.locate(HEAD));
            return Ok(());
        }
        if self.pools && !self.has(HEAD) {
            self.set("embedding_only", true);
            return Ok(());
        }
        self.weight("output", "lm_head", shape)
    }

    /// Whether two tensors are there, with the same bytes.
    fn are_equal(&self, a: &str, b: &str) -> bool {
        let [a, b] = [a, b].map(|source| self.weights?.data(&self.locate(source)).ok());
        a.is_some() && a == b
    }

    /// Declares that the tensors which match, if any, are rightly left out.
    pub(super) fn leave_out(&mut self, pattern: &str) {
        self.leave_out_if(|name| matches(pattern, name));
    }

    pub(super) fn leave_out_if(&mut self, is_left_out: impl Fn(&str) -> bool) {
        let found = self.names().filter(|name| is_left_out(name));
        self.used.extend(found.map(str::to_owned));
    }

    /// The same for one tensor of the current block.
    pub(super) fn leave_out_own(&mut self, source: &str) {
        self.used.insert(self.locate(source));
    }

    /// Fails if the conversion would ignore a tensor.
    pub(super) fn check_all_used(&self) -> Result<()> {
        let unused = self.weights.zip(self.names().find(|name| !self.used.contains(*name)));
        unused.map_or(Ok(()), |(weights, name)| {
            let complaint = format!("has no place in a {} model of this config", self.architecture);
            Err(error(weights, name, &complaint))
        })
    }

    fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.weights.into_iter().flat_map(Safetensors::names)
    }

    /// The checkpoint's full name for a tensor, or the usual one if it has none.
    fn locate(&self, source: &str) -> String {
        let usual = format!("{}{source}", self.scope.1);
        let old = OLD_NAMES.iter().fold(usual.clone(), |name, (new, old)| name.replace(new, old));
        let prefixes = [self.body_prefix, ""].into_iter().chain(BODY_PREFIXES);
        let candidates =
            prefixes.map(|prefix| [&usual, &old].map(|name| format!("{prefix}{name}")));
        let is_there = |name: &String| self.weights.is_some_and(|weights| weights.contains(name));
        candidates.flatten().find(is_there).unwrap_or_else(|| usual.clone())
    }

    /// Finds a tensor, checks it against the settings, and notes that it is used.
    fn claim(&mut self, source: &str, shape: &Shape) -> Result<String> {
        let name = self.locate(source);
        if let Some(weights) = self.weights {
            check_tensor(weights, &name, shape)?;
        }
        self.used.insert(name.clone());
        Ok(name)
    }

    fn push(&mut self, name: &str, shape: &[usize], source: Source) {
        let name = format!("{}{name}", self.scope.0);
        self.recipes.push(Recipe { name, shape: shape.into(), source });
    }
}

/// Checks that a tensor is there, and holds floats in the shape that the settings imply.
pub(super) fn check_tensor(weights: &Safetensors, name: &str, shape: &Shape) -> Result<()> {
    let info = weights.info(name)?;
    if !info.dtype.is_float() {
        return Err(error(weights, name, &format!("is {}, not F32, F16 or BF16", info.dtype)));
    }
    if info.shape != *shape {
        let complaint = format!("has shape {}, but config.json implies {shape}", info.shape);
        return Err(error(weights, name, &complaint));
    }
    if shape.contains(&0) { Err(error(weights, name, "is empty")) } else { Ok(()) }
}

fn error(weights: &Safetensors, tensor: &str, complaint: &str) -> Error {
    Error::format(weights.path(), format!("tensor {tensor:?} {complaint}"))
}
