//! The parts of a vision transformer, under llama.cpp's names for their weights.

use std::cell::RefCell;
use std::collections::HashSet;

use super::sizes::Sizes;
use crate::gguf::Gguf;
use crate::llm::blocks::is_same_shape;
use crate::{Attention, DType, Error, Graph, Result, Shape, Tensor};

pub(super) const INPUT: &str = "patches";

/// The graph of one view, under construction. Its tokens are patches, row by row.
pub(super) struct Tower<'g> {
    pub sizes: &'g Sizes,
    /// The rows and columns of patches.
    pub grid: [usize; 2],
    /// `(patches, 3 * patch * patch)`
    pub patches: Tensor<'g>,
    file: &'g Gguf,
    used: RefCell<HashSet<String>>,
}

impl<'g> Tower<'g> {
    pub fn new(graph: &'g Graph, file: &'g Gguf, sizes: &'g Sizes, size: [usize; 2]) -> Self {
        let grid = size.map(|side| side / sizes.patch);
        let patches = graph.input(INPUT, DType::F32, [grid[0] * grid[1], 3 * sizes.patch.pow(2)]);
        Self { sizes, grid, patches, file, used: RefCell::default() }
    }

    /// The names of the weights that the graph has.
    pub fn finish(&self) -> HashSet<String> {
        self.used.take()
    }

    /// What each layer's names start with.
    pub fn layers(&self) -> impl Iterator<Item = String> + use<> {
        (0..self.sizes.layers).map(|layer| format!("v.blk.{layer}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.file.info(name).is_ok()
    }

    /// The rows of a matrix or a table whose length no key states.
    pub fn rows(&self, name: &str) -> usize {
        let shape = self.file.info(name).map(|info| &info.shape);
        shape.ok().and_then(|shape| shape.iter().rev().nth(1).copied()).unwrap_or(1)
    }

    pub fn weight(&self, name: &str, shape: impl Into<Shape>) -> Result<Tensor<'g>> {
        let shape = shape.into();
        let complaint = match self.file.info(name) {
            Err(_) => "is missing".to_owned(),
            Ok(info) if !is_same_shape(&info.shape, &shape) || shape.contains(&0) => {
                format!("has the shape {}, but the hyperparameters call for {shape}", info.shape)
            }
            Ok(info) if !info.dtype.is_float() && !info.dtype.is_quantized() => {
                format!("has the type {}, which no weight has", info.dtype)
            }
            Ok(info) => {
                self.used.borrow_mut().insert(name.to_owned());
                return Ok(self.patches.graph().weight(info).reshape(shape));
            }
        };
        Err(Error::format(self.file.path(), format!("tensor {name:?} {complaint}")))
    }

    /// Adds `NAME.bias`, if the file has it.
    pub fn biased(&self, name: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let name = format!("{name}.bias");
        Ok(if self.has(&name) { x + self.weight(&name, [x.extent(-1)])? } else { x })
    }

    /// `NAME.weight`, with the bias and the bounds on its input and output that the file has.
    pub fn linear(&self, name: &str, x: Tensor<'g>, outputs: usize) -> Result<Tensor<'g>> {
        let bounded = |x: Tensor<'g>, side| -> Result<_> {
            let [low, high] = ["min", "max"].map(|end| format!("{name}.{side}_{end}"));
            match self.has(&low) {
                true => Ok(x.clamp(self.weight(&low, [1])?, self.weight(&high, [1])?)),
                false => Ok(x),
            }
        };
        let weight = self.weight(&format!("{name}.weight"), [outputs, x.extent(-1)])?;
        bounded(self.biased(name, bounded(x, "input")?.linear(weight))?, "output")
    }

    pub fn layer_norm(&self, name: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let gain = self.weight(&format!("{name}.weight"), [x.extent(-1)])?;
        self.biased(name, x.layer_norm(self.sizes.epsilon) * gain)
    }

    pub fn rms_norm(&self, name: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let gain = self.weight(&format!("{name}.weight"), [x.extent(-1)])?;
        Ok(x.rms_norm(self.sizes.epsilon) * gain)
    }

    /// A convolution whose stride is its size, which makes it a product with each patch.
    pub fn embed(&self, name: &str, patches: Tensor<'g>) -> Result<Tensor<'g>> {
        let &Sizes { width, patch, .. } = self.sizes;
        let filters = self.weight(name, [width, 3, patch, patch])?;
        Ok(patches.linear(filters.reshape([width, 3 * patch * patch])))
    }

    /// The row and the column of each patch.
    pub fn positions(&self) -> [Tensor<'g>; 2] {
        let (graph, [rows, columns]) = (self.patches.graph(), self.grid);
        [graph.arange(rows).unsqueeze(-1), graph.arange(columns)]
            .map(|along| along.broadcast_to([rows, columns]).reshape([rows * columns]))
    }

    /// `(patches, heads * len)` as `(patches, heads, len)`.
    pub fn heads(&self, x: Tensor<'g>, len: usize) -> Tensor<'g> {
        x.reshape([x.extent(0), x.extent(-1) / len.max(1), len])
    }

    /// Lets each patch attend to all, and projects the result.
    pub fn attend(
        &self,
        layer: &str,
        [queries, keys, values]: [Tensor<'g>; 3],
        options: Attention<'g>,
    ) -> Result<Tensor<'g>> {
        // Keys and values in f16 let a GPU use its matrix units, as a language model's cache does.
        let is_f32 = self.file.info(&format!("{layer}.attn_out.weight"))?.dtype == DType::F32;
        let [keys, values] = [keys, values].map(|x| if is_f32 { x } else { x.cast(DType::F16) });
        let mixed = queries.attention(keys, values, options);
        let mixed = mixed.reshape([queries.extent(0), queries.extent(1) * queries.extent(2)]);
        self.linear(&format!("{layer}.attn_out"), mixed, self.sizes.width)
    }

    /// A layer with a layer norm before attention and before a plain feed-forward network.
    pub fn layer(
        &self,
        layer: &str,
        x: Tensor<'g>,
        rotate: impl Fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Result<Tensor<'g>> {
        let &Sizes { width, inner, heads, .. } = self.sizes;
        let name = |part| format!("{layer}.{part}");
        let normed = self.layer_norm(&name("ln1"), x)?;
        let project = |part| self.linear(&name(part), normed, width);
        let projected = match self.has(&name("attn_qkv.weight")) {
            true => self.linear(&name("attn_qkv"), normed, 3 * width)?.chunk(-1),
            false => [project("attn_q")?, project("attn_k")?, project("attn_v")?],
        };
        let [queries, keys, values] = projected.map(|x| self.heads(x, width / heads));
        let x =
            x + self.attend(layer, [rotate(queries), rotate(keys), values], Attention::new())?;

        // The files of 2025 have these two names the other way round.
        let is_swapped = inner != width && self.rows(&name("ffn_down.weight")) == inner;
        let [up, down] = if is_swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
        let hidden = self.linear(&name(up), self.layer_norm(&name("ln2"), x)?, inner)?;
        Ok(x + self.linear(&name(down), hidden.gelu(), width)?)
    }

    /// SigLIP, with its learned position for each patch of a view of one size.
    pub fn siglip(&self) -> Result<Tensor<'g>> {
        let x = self.biased("v.patch_embd", self.embed("v.patch_embd.weight", self.patches)?)?;
        let shape = [self.grid[0] * self.grid[1], self.sizes.width];
        let mut x = x + self.weight("v.position_embd.weight", shape)?;
        for layer in self.layers() {
            x = self.layer(&layer, x, |x| x)?;
        }
        self.layer_norm("v.post_ln", x)
    }

    /// The patches of each token, as `(tokens, merge * merge, width)`.
    pub fn grouped(&self, x: Tensor<'g>) -> Tensor<'g> {
        let &Sizes { width, merge, .. } = self.sizes;
        let [rows, columns] = self.grid.map(|patches| patches / merge);
        let squares = x.reshape([rows, merge, columns, merge, width]).permute([0, 2, 1, 3, 4]);
        squares.reshape([rows * columns, merge * merge, width])
    }

    /// The patches of each token, one after another in a row.
    pub fn joined(&self, x: Tensor<'g>) -> Tensor<'g> {
        let grouped = self.grouped(x);
        grouped.reshape([grouped.extent(0), self.sizes.merge.pow(2) * self.sizes.width])
    }
}
