//! The graph under construction, and looking up a model's weights for it.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt::Display;
use std::ops::Range;

use super::hadamard::Hadamard;
use crate::gguf::Gguf;
use crate::llm::lora::Lora;
use crate::llm::quirks::is_surplus;
use crate::llm::settings::{Heads, Settings, Sizes};
use crate::llm::step::{CacheShape, Inputs, Mtp, Output, Rows, StepShape, port};
use crate::{DType, Error, Graph, Result, Shape, Tensor, TensorInfo};

/// What building a graph finds out about a model.
#[derive(Clone, Debug, Default)]
pub(in crate::llm) struct Findings {
    /// The tensors that the graph names as weights.
    pub weights: HashSet<String>,
    /// The tensors that were folded into constants instead, or that the results do not need.
    pub folded: HashSet<String>,
    /// The matrices that have a LoRA update.
    pub adapted: HashSet<String>,
    pub state: Vec<TensorInfo>,
    pub unread_keys: Vec<String>,
    pub vocabulary: usize,
    /// How many values a token has in [`port::HIDDEN`].
    pub hidden_len: usize,
    /// The number of learned position vectors, beyond which no context can go.
    pub max_context: Option<usize>,
    /// The most values that a token has between two matrices of a layer.
    pub widest: usize,
    pub has_experts: bool,
    /// The length of the sliding window, if a layer has one.
    pub window: Option<usize>,
    pub rotates: bool,
    /// How many vectors of the model's width an image's token has.
    pub image_parts: usize,
    /// Whether an image's tokens are rotated by their rows and columns.
    pub has_grid: bool,
    /// Whether an image's tokens see all of it, so that it must be computed in one step.
    pub sees_whole_images: bool,
    /// With LongRoPE, the longest sequence that takes the short factors.
    pub short_rope_context: Option<usize>,
    /// The most values that one recurrence keeps for a sequence: 0 if there is none.
    pub largest_recurrent_state: usize,
    /// The state tensors that have a row for each sequence.
    pub recurrent_states: HashSet<String>,
}

/// The graph of one step, under construction.
pub(in crate::llm) struct Builder<'g> {
    pub(super) graph: &'g Graph,
    pub(super) file: &'g Gguf,
    settings: Settings<'g>,
    sizes: Sizes,
    pub(super) cache: CacheShape,
    pub(super) step: StepShape,
    pub(super) inputs: Inputs<'g>,
    pub(super) lora: &'g Lora<'g>,
    pub(super) hadamard: Hadamard<'g>,
    /// Whether the rows that nobody wants have been dropped yet.
    pub(super) picked: Cell<bool>,
    pub(super) findings: RefCell<Findings>,
}

impl<'g> Builder<'g> {
    pub fn new(
        inputs: Inputs<'g>,
        lora: &'g Lora<'g>,
        file: &'g Gguf,
        settings: Settings<'g>,
        cache: CacheShape,
        step: StepShape,
    ) -> Result<Self> {
        Ok(Self {
            sizes: Sizes::read(&settings)?,
            hadamard: Hadamard::read(file.metadata())?,
            picked: Cell::new(false),
            findings: RefCell::default(),
            graph: inputs.tokens.graph(),
            inputs,
            lora,
            file,
            settings,
            cache,
            step,
        })
    }

    pub fn root(&self) -> Scope<'_> {
        Scope { builder: self, layer: None }
    }

    pub fn finish(&self) -> Result<Findings> {
        // A step that gives no logits leaves the output matrix out.
        if self.step.output == Output::Logits && self.step.mtp != Mtp::Drafts {
            self.hadamard.check_all_are_applied()?;
        }
        Ok(Findings { unread_keys: self.settings.unread(), ..self.findings.take() })
    }

    pub(super) fn picked_rows(&self) -> Option<Tensor<'g>> {
        let Rows::Picked(rows) = self.step.rows else { return None };
        Some(self.graph.input(port::ROWS, DType::I32, [rows]))
    }
}

/// The whole model or one of its layers: the place where weights are looked up.
#[derive(Clone, Copy)]
pub(in crate::llm) struct Scope<'g> {
    pub(super) builder: &'g Builder<'g>,
    pub(super) layer: Option<usize>,
}

impl<'g> Scope<'g> {
    pub fn settings(self) -> &'g Settings<'g> {
        &self.builder.settings
    }

    pub fn sizes(self) -> Sizes {
        self.builder.sizes
    }

    pub fn heads(self) -> Result<Heads> {
        Heads::read(self.settings(), self.sizes().width, self.layer, false)
    }

    /// A number of heads or channels, which the file may give for each layer.
    pub fn count(self, key: &'static str) -> Result<usize> {
        self.optional_count(key)?.ok_or_else(|| self.settings().error(key, "is missing or 0"))
    }

    pub fn optional_count(self, key: &'static str) -> Result<Option<usize>> {
        self.settings().count_of_layer(key, self.layer)
    }

    /// The layer's number.
    pub fn index(self) -> usize {
        self.layer.unwrap_or(0)
    }

    pub fn layers(self) -> impl Iterator<Item = Self> {
        self.layer_numbers().map(move |layer| Self { layer: Some(layer), ..self })
    }

    fn layer_numbers(self) -> Range<usize> {
        let count = self.sizes().layers;
        if self.is_mtp() { count..count + 1 } else { 0..count }
    }

    /// Whether this is the last of a group of `period` layers.
    pub fn ends_group_of(self, period: usize) -> bool {
        self.layer.is_some_and(|layer| (layer + 1).is_multiple_of(period))
    }

    /// This layer's element in a list of flags, unless the key holds no list.
    pub fn flag(self, key: &'static str) -> Result<Option<bool>> {
        self.settings().flag_of_layer(key, self.index())
    }

    /// In the last layer, drops the tokens whose results nobody wants. Call it after attention or
    /// a recurrence: the last place where one token has a bearing on another.
    pub fn keep_wanted(self, x: Tensor<'g>) -> Tensor<'g> {
        if self.layer == self.layer_numbers().last() { self.drop_unwanted(x) } else { x }
    }

    /// The same in any layer. Those after it can only read the caches of earlier ones.
    pub fn drop_unwanted(self, x: Tensor<'g>) -> Tensor<'g> {
        match self.builder.picked_rows() {
            // An MTP layer needs the vectors of all tokens.
            Some(rows) if self.builder.step.mtp != Mtp::Feeds => {
                self.builder.picked.set(true);
                x.get_rows(rows)
            }
            _ => x,
        }
    }

    /// The rows of `x` for the tokens that [`keep_wanted`](Self::keep_wanted) has left so far.
    pub fn wanted(self, x: Tensor<'g>) -> Tensor<'g> {
        let rows = self.builder.picked_rows().filter(|_| self.builder.picked.get());
        rows.map_or(x, |rows| x.get_rows(rows))
    }

    pub fn has(self, name: &str) -> bool {
        let (file, name) = (self.builder.file, self.full_name(name));
        file.info(&name).is_ok() && !is_surplus(file, self.settings().architecture(), &name)
    }

    /// Declares that the results do not need this matrix or norm, if the file has it.
    pub fn pass_over(self, name: &str) {
        let parts = ["weight", "bias", "scale", "input_scale"].map(|part| format!("{name}.{part}"));
        let found = parts.iter().filter(|part| self.has(part)).map(|part| self.full_name(part));
        self.builder.findings.borrow_mut().folded.extend(found);
    }

    pub fn weight(self, name: &str, shape: impl Into<Shape>) -> Result<Tensor<'g>> {
        let shape = shape.into();
        let info = self.checked_info(name, &shape)?;
        self.builder.findings.borrow_mut().weights.insert(info.name.clone());
        let weight = self.builder.graph.weight(info);
        Ok(if info.shape == shape { weight } else { weight.reshape(shape) })
    }

    /// A weight of which the file may have merged the first two axes.
    pub fn reshaped_weight(self, name: &str, shape: &[usize]) -> Result<Tensor<'g>> {
        let merged = [&[shape[0] * shape[1]], &shape[2..]].concat();
        let is_merged = is_same_shape(&self.info(name)?.shape, &merged);
        Ok(self.weight(name, if is_merged { &merged[..] } else { shape })?.reshape(shape))
    }

    /// A table of `I32`s.
    pub(super) fn ids(self, name: &str, shape: [usize; 2]) -> Result<Tensor<'g>> {
        let info = self.info(name)?;
        if info.dtype != DType::I32 || info.shape[..] != shape {
            return Err(self.error(name, format!("must be I32 with the shape {shape:?}")));
        }
        self.builder.findings.borrow_mut().weights.insert(info.name.clone());
        Ok(self.builder.graph.weight(info))
    }

    pub fn optional_weight(
        self,
        name: &str,
        shape: impl Into<Shape>,
    ) -> Result<Option<Tensor<'g>>> {
        self.has(name).then(|| self.weight(name, shape)).transpose()
    }

    /// The values of a small vector, for the host to compute with.
    pub(super) fn values(self, name: &str, len: usize) -> Result<Vec<f32>> {
        let info = self.checked_info(name, &[len].into())?;
        self.builder.findings.borrow_mut().folded.insert(info.name.clone());
        info.dtype.decode(self.builder.file.data(&info.name)?)
    }

    /// A table of vectors of the model's width, with as many rows as the file has.
    pub(super) fn table(self, name: &str) -> Result<Tensor<'g>> {
        self.rows(name, self.sizes().width)
    }

    pub(super) fn rows(self, name: &str, len: usize) -> Result<Tensor<'g>> {
        let rows = self.info(name)?.shape.iter().rev().nth(1).copied().unwrap_or(1);
        self.weight(name, [rows, len])
    }

    /// It is known once the tokens have been looked up.
    pub(super) fn vocabulary(self) -> usize {
        self.builder.findings.borrow().vocabulary
    }

    pub(super) fn state(self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor<'g> {
        let info = TensorInfo::new(self.full_name(name), dtype, shape);
        let state = self.builder.graph.state(&info.name, dtype, &info.shape);
        self.builder.findings.borrow_mut().state.push(info);
        state
    }

    pub(super) fn note_width(self, values: usize) {
        let widest = &mut self.builder.findings.borrow_mut().widest;
        *widest = values.max(*widest);
    }

    pub(super) fn full_name(self, name: &str) -> String {
        match self.layer {
            Some(layer) => format!("blk.{layer}.{name}"),
            None => self.mtp_end(name).unwrap_or_else(|| name.to_owned()),
        }
    }

    pub(super) fn info(self, name: &str) -> Result<&'g TensorInfo> {
        let found = self.builder.file.info(&self.full_name(name));
        found.map_err(|_| self.error(name, "is missing, but the hyperparameters call for it"))
    }

    fn checked_info(self, name: &str, shape: &Shape) -> Result<&'g TensorInfo> {
        let info = self.info(name)?;
        if !is_same_shape(&info.shape, shape) {
            let complaint =
                format!("has the shape {}, but the hyperparameters call for {shape}", info.shape);
            return Err(self.error(name, complaint));
        }
        if !info.dtype.is_float() && !info.dtype.is_quantized() {
            return Err(
                self.error(name, format!("has the type {}, which no weight has", info.dtype))
            );
        }
        Ok(info)
    }

    pub(super) fn error(self, tensor: &str, complaint: impl Display) -> Error {
        let (path, name) = (self.builder.file.path().display(), self.full_name(tensor));
        Error::Invalid(format!("{path}: tensor {name:?} {complaint}"))
    }
}

/// ggml does not tell `(1, n)` from `(n)`, so its tools drop leading axes of 1.
pub(in crate::llm) fn is_same_shape(a: &[usize], b: &[usize]) -> bool {
    let is_one = |extent: &&usize| **extent == 1;
    a.iter().skip_while(is_one).eq(b.iter().skip_while(is_one))
}
