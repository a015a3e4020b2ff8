//! A node, as an op's translation sees it.

use vkgraph::{DType, Error, Graph, Result, Tensor};

use super::Build;
use crate::require;
use crate::split::{Node, View};
use crate::translate::{Translator, storage};

pub struct Call<'t, 'g> {
    pub translator: &'t Translator<'g>,
    pub graph: &'g Graph,
    pub node: &'g Node,
    /// Of the result.
    pub shape: [usize; 4],
    at: usize,
}

impl<'t, 'g> Call<'t, 'g> {
    pub fn new(translator: &'t Translator<'g>, at: usize) -> Self {
        let node = &translator.split.nodes[at];
        Self { translator, graph: translator.graph, node, shape: node.result.shape, at }
    }

    pub fn build(&self) -> Result<()> {
        match self.node.operation.build {
            Build::Gives(build) => self.give(&[build(self)?]),
            Build::Writes(build) => build(self),
        }
    }

    /// Makes the elements of these, one after another, the result.
    pub fn give(&self, parts: &[Tensor<'g>]) -> Result<()> {
        let roots = &self.translator.split.roots;
        // An op may hand its source on, which a later write to memory must not change.
        let changes = |view: &View| {
            !roots[view.root].is_computed() && roots[view.root].last_write > Some(self.at)
        };
        let needs_copy = self.node.sources.iter().flatten().any(changes);
        let stored = |&part: &Tensor<'g>| {
            let part = self.stored(part, self.shape)?;
            Ok(if needs_copy { part.contiguous() } else { part })
        };
        self.translator
            .write(&self.node.result, &parts.iter().map(stored).collect::<Result<Vec<_>>>()?)
    }

    /// Numbers in the result's storage type. If they are quantized, it is in rows of this shape.
    pub fn stored(&self, values: Tensor<'g>, shape: [usize; 4]) -> Result<Tensor<'g>> {
        let dtype = self.node.result.dtype;
        if values.dtype() == storage(dtype) {
            return Ok(values);
        }
        require!(storage(dtype) == dtype || dtype.is_quantized(), "it cannot give {dtype}");
        Ok(if dtype.is_quantized() {
            values.reshape(shape).cast(dtype).to_blocks()
        } else {
            values.cast(dtype)
        })
    }

    pub fn view(&self, source: usize) -> Result<View> {
        self.node
            .source(source)
            .ok_or_else(|| Error::Unsupported(format!("it lacks source {source}")))
    }

    pub fn shape_of(&self, source: usize) -> Result<[usize; 4]> {
        Ok(self.view(source)?.shape)
    }

    pub fn has(&self, source: usize) -> bool {
        self.node.source(source).is_some()
    }

    /// A source in its own type.
    pub fn tensor(&self, source: usize) -> Result<Tensor<'g>> {
        self.translator.read(&self.view(source)?)
    }

    /// A source of any type, for an op that only moves its elements.
    pub fn storage(&self, source: usize) -> Result<Tensor<'g>> {
        let view = self.view(source)?;
        require!(view.dtype == self.node.result.dtype, "it changes the type {}", view.dtype);
        self.translator.read_storage(&view)
    }

    /// A source as `F32`, since ggml rounds only an op's result.
    pub fn floats(&self, source: usize) -> Result<Tensor<'g>> {
        let (dtype, x) = (self.view(source)?.dtype, self.tensor(source)?);
        require!(dtype.is_float() || dtype.is_quantized(), "source {source} is {dtype}");
        Ok(if dtype == DType::F32 { x } else { x.cast(DType::F32) })
    }

    /// A source in any float type, for an op that computes in `f32` by itself.
    pub fn any_floats(&self, source: usize) -> Result<Tensor<'g>> {
        if self.view(source)?.dtype.is_float() { self.tensor(source) } else { self.floats(source) }
    }

    pub fn int(&self, parameter: usize) -> i32 {
        self.node.parameters[parameter]
    }

    pub fn float(&self, parameter: usize) -> f32 {
        self.node.float(parameter)
    }

    /// Consecutive parameters that must not be negative.
    pub fn sizes<const COUNT: usize>(&self, first: usize) -> Result<[usize; COUNT]> {
        let values = &self.node.parameters[first..first + COUNT];
        require!(values.iter().all(|&value| value >= 0), "the parameters {values:?} are negative");
        Ok(std::array::from_fn(|index| values[index] as usize))
    }
}

/// Repeats `x` until it broadcasts to `shape`, as ggml repeats a second operand.
pub fn tiled<'g>(x: Tensor<'g>, shape: [usize; 4]) -> Tensor<'g> {
    let count = |axis: usize| match x.extent(axis as isize) {
        0 | 1 => 1,
        extent => shape[axis] / extent,
    };
    let counts = [0, 1, 2, 3].map(count);
    if counts == [1; 4] { x } else { x.repeat(counts) }
}

/// `x * factor`, unless that changes nothing.
pub fn scaled(x: Tensor<'_>, factor: f32) -> Tensor<'_> {
    if factor == 1.0 { x } else { x * factor }
}
