//! Scaled dot-product attention.

use super::expr::Real;
use super::ir::{Node, Op, Role, ValueType};
use super::{Tensor, require};
use crate::dtype::DType;

/// The options of [`Tensor::attention`]. By default every query sees every key.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention<'g> {
    scale: Option<f32>,
    soft_cap: Option<f32>,
    ranges: Option<Tensor<'g>>,
    mask: Option<Tensor<'g>>,
    sinks: Option<Tensor<'g>>,
}

impl<'g> Attention<'g> {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The factor on each dot product, instead of `1 / sqrt(D)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Turns each scaled score `s` into `cap * tanh(s / cap)`.
    pub fn soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// `I32` `(T, 2)`: query `t` sees the keys `ranges[t, 0]..ranges[t, 1]`, clamped to those
    /// that exist.
    ///
    /// This expresses causal masks, sliding windows, packed sequences and padding. Only the keys
    /// in range cost time, so one program serves a cache at any fill.
    pub fn ranges(self, ranges: Tensor<'g>) -> Self {
        Self { ranges: Some(ranges), ..self }
    }

    /// Added to the scores, and broadcast to `(T, H, S)`. `-inf` hides a key.
    pub fn mask(self, mask: Tensor<'g>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// `(H)`: for each head one more score, which takes part in the softmax but has no value.
    pub fn sinks(self, sinks: Tensor<'g>) -> Self {
        Self { sinks: Some(sinks), ..self }
    }
}

impl<'g> Tensor<'g> {
    /// Attention of queries `(T, H, D)` over `keys (S, G, D)` and `values (S, G, Dv)`, giving
    /// `(T, H, Dv)`. Each of the `G` key heads serves `H / G` consecutive query heads.
    ///
    /// Keys and values may be quantized. A query that sees no key gives zeros, and what is stored
    /// for a key that no query sees has no effect, even if it is NaN.
    #[track_caller]
    pub fn attention(self, keys: Self, values: Self, options: Attention<'g>) -> Self {
        let graph = self.graph;
        graph.build("attention", |at| {
            let query = self.operand()?.floats("the queries")?;
            let keys = graph.operand(keys)?.floats_or_blocks("the keys")?;
            let values = graph.operand(values)?.floats_or_blocks("the values")?;
            let [tokens, heads, depth] = query.extents("the queries")?;
            let [cells, groups, key_depth] = keys.extents("the keys")?;
            let [value_cells, value_groups, value_depth] = values.extents("the values")?;
            require!(
                key_depth == depth
                    && (value_cells, value_groups) == (cells, groups)
                    && heads.is_multiple_of(groups),
                "queries {}, keys {} and values {} do not fit (T, H, D), (S, G, D) and (S, G, Dv) \
                 with G dividing H",
                query.shape(),
                keys.shape(),
                values.shape()
            );
            let scale = options.scale.unwrap_or((depth as f32).sqrt().recip());
            require!(scale.is_finite(), "the scale is {scale}");
            if let Some(cap) = options.soft_cap {
                require!(cap.is_finite() && cap > 0.0, "the soft cap is {cap}");
            }

            let mut inputs = vec![(Role::Query, query), (Role::Keys, keys), (Role::Values, values)];
            if let Some(ranges) = options.ranges {
                let ranges = graph.operand(ranges)?.integers("the ranges")?;
                require!(ranges.shape().row_len() == 2, "the ranges are {}", ranges.shape());
                inputs.push((Role::Ranges, ranges.broadcast(&[tokens, 2].into())?));
            }
            if let Some(mask) = options.mask {
                let mask = graph.operand(mask)?.floats("the mask")?;
                inputs.push((Role::Mask, mask.broadcast(&[tokens, heads, cells].into())?));
            }
            if let Some(sinks) = options.sinks {
                let sinks = graph.operand(sinks)?.floats("the sinks")?;
                inputs.push((Role::Sinks, sinks.broadcast(&[heads].into())?));
            }
            let soft_cap = options.soft_cap.map(Real::new);
            let op = Op::Attention { scale: Real::new(scale), soft_cap, log_sums: false };
            let output =
                ValueType { dtype: DType::F32, shape: [tokens, heads, value_depth].into() };
            graph.push(Node::new(op, inputs, output, at))
        })
    }
}
