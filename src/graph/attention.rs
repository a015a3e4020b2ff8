//! Scaled dot-product attention as users call it: its options become the primitive's operands.

use super::builder::{Graph, Tensor};
use super::checked::{Checked, require};
use super::expr::Real;
use super::ir::{Operand, Role};
use super::prim::{self, Scoring, Slopes};
use crate::dtype::{DType, Shape};

/// The options of [`Tensor::attention`]. By default every query sees every key; each option that
/// hides keys narrows that further.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention<'g> {
    scale: Option<f32>,
    soft_cap: Option<f32>,
    ranges: Option<Tensor<'g>>,
    starts: Option<[Tensor<'g>; 2]>,
    /// How many keys a query sees before its own, and after.
    before: Option<usize>,
    after: Option<usize>,
    mask: Option<Tensor<'g>>,
    max_bias: f32,
    sinks: Option<Tensor<'g>>,
    pages: Option<Tensor<'g>>,
    max_keys: Option<usize>,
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

    /// `I32`, and broadcast to `(..., T, 2)`: query `t` sees the keys `ranges[t, 0]..ranges[t, 1]`,
    /// clamped to those that exist.
    ///
    /// This expresses causal masks, sliding windows, packed sequences and padding. Only the keys
    /// in range cost time, so one program serves a cache at any fill.
    pub fn ranges(self, ranges: Tensor<'g>) -> Self {
        Self { ranges: Some(ranges), ..self }
    }

    /// No query sees a key after its own. The queries are the last tokens: of `T` queries and `S`
    /// keys, query `t` has key `S - T + t`.
    pub fn causal(self) -> Self {
        Self { after: Some(0), ..self }
    }

    /// A query sees its own key, placed as in [`causal`](Self::causal), and at most this many
    /// before and after it. A causal window of `w` tokens is `window(w - 1, 0)`.
    pub fn window(self, before: usize, after: usize) -> Self {
        let after = self.after.map_or(after, |earlier| earlier.min(after));
        Self { before: Some(before), after: Some(after), ..self }
    }

    /// For `n` sequences that are packed end to end: where each one's queries and keys start, and
    /// then where the last ones end. Both are `I32` `(n + 1)`, and ascend from 0.
    ///
    /// A query sees only its own sequence. For [`causal`](Self::causal) and
    /// [`window`](Self::window), its own key is then the one at the same offset in the sequence.
    pub fn sequences(self, query_starts: Tensor<'g>, key_starts: Tensor<'g>) -> Self {
        Self { starts: Some([query_starts, key_starts]), ..self }
    }

    /// Broadcast to `(..., T, H, S)`. `Bool` is true where a key is visible. Floats are added to
    /// the scores, and `-inf` hides a key.
    pub fn mask(self, mask: Tensor<'g>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// ALiBi: multiplies the [`mask`](Self::mask), which then holds negated distances, by a slope
    /// for each head. With a power of two of heads, that of head `h` is
    /// `2^(-max_bias × (h + 1) / H)`. Models use 8, and 0 makes every slope 1.
    pub fn max_bias(self, max_bias: f32) -> Self {
        Self { max_bias, ..self }
    }

    /// `(H)`: for each head one more score, which takes part in the softmax but has no value.
    pub fn sinks(self, sinks: Tensor<'g>) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Makes the keys and values pools `(P, L, G, D)` of `P` pages of `L` cells, with `L` a multiple
    /// of 64. `table` is `(V)` integers, and the other options then speak of `S = V × L` keys: key
    /// `c` is cell `c % L` of page `table[c / L]`.
    ///
    /// A negative entry hides its keys, and one past the end fails the run. A page may be in the
    /// table more than once. All batches share the table. Paged attention has no gradient.
    pub fn pages(self, table: Tensor<'g>) -> Self {
        Self { pages: Some(table), ..self }
    }

    /// Says that no query's range is expected to be longer than this. The compiler then estimates
    /// the work by it rather than by all `S` keys. A longer range still gives the right result.
    pub fn max_keys(self, keys: usize) -> Self {
        Self { max_keys: Some(keys), ..self }
    }

    fn scoring(&self, heads: usize, depth: usize) -> Checked<Scoring> {
        let Self { soft_cap, max_bias, .. } = *self;
        let scale = self.scale.unwrap_or((depth.max(1) as f32).sqrt().recip());
        let has_distances = self.mask.is_some_and(|mask| mask.dtype() != DType::Bool);
        require!(max_bias == 0.0 || has_distances, "max_bias needs a mask of floats to multiply");
        let slopes = Slopes::new(max_bias, heads);
        Ok(Scoring { scale: Real::new(scale), soft_cap: soft_cap.map(Real::new), slopes })
    }

    /// The keys that the ranges, the sequences and the window all allow.
    fn visible(
        &self,
        graph: &'g Graph,
        tokens: usize,
        cells: usize,
    ) -> Checked<Option<Tensor<'g>>> {
        if let Some(ranges) = self.ranges {
            let ranges = graph.operand(ranges)?.integers("the ranges")?;
            require!(ranges.shape().row_len() == 2, "the ranges are {}", ranges.shape());
        }
        if self.starts.is_none() && self.after.is_none() {
            return Ok(self.ranges);
        }
        let reach = tokens.saturating_add(cells);
        require!(reach < 1 << 29, "{tokens} queries and {cells} keys are too many for I32 ranges");
        let (token, is_end) = (graph.arange(tokens).unsqueeze(-1), graph.arange(2));
        let (own_key, sequence) = match self.starts {
            None => (token + (cells as i32 - tokens as i32), None),
            Some([query_starts, key_starts]) => {
                let count = |starts| graph.operand(starts)?.integers("starts")?.extents("starts");
                let ([a], [b]) = (count(query_starts)?, count(key_starts)?);
                require!(a == b && a > 1, "there are {a} starts of queries and {b} of keys");
                let number = query_starts.slice(0, 1..).le(token).sum(-1);
                let keys = key_starts.get_rows(number + is_end);
                (token - query_starts.get_rows(number) + keys.slice(1, ..1), Some(keys))
            }
        };
        let window = self.after.map(|after| {
            let [before, after] =
                [self.before.unwrap_or(reach), after].map(|n| n.min(reach) as i32);
            own_key + is_end.select(after + 1, -before)
        });
        let limits = [self.ranges, sequence, window].into_iter().flatten();
        Ok(limits.reduce(|a, b| is_end.select(a.minimum(b), a.maximum(b))))
    }
}

impl Graph {
    fn additive_mask(&self, mask: Tensor<'_>) -> Checked<Operand> {
        let operand = self.operand(mask)?;
        if mask.dtype() != DType::Bool {
            return operand.floats("a mask that is not Bool");
        }
        let is_visible = self.handle(operand.with_layout(operand.layout.distinct()));
        is_visible
            .select(0.0, f32::NEG_INFINITY)
            .cast(DType::F16)
            .operand()?
            .broadcast(operand.shape())
    }
}

impl<'g> Tensor<'g> {
    /// Attention of queries `(..., T, H, D)` over `keys (..., S, G, D)` and
    /// `values (..., S, G, Dv)`, giving `(..., T, H, Dv)`. The leading axes broadcast, and each of
    /// the `G` key heads serves `H / G` consecutive query heads.
    ///
    /// Keys and values may be quantized. A query that sees no key gives zeros, and a key that it
    /// does not see has no effect on it, even if that holds Inf or NaN.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let q = g.input("q", DType::F32, [5, 8, 64]);
    /// let [k, v] = ["k", "v"].map(|name| g.input(name, DType::F16, [100, 2, 64]));
    /// assert_eq!(q.attention(k, v, vkgraph::Attention::new().causal()).shape()[..], [5, 8, 64]);
    /// ```
    #[track_caller]
    pub fn attention(self, keys: Self, values: Self, options: Attention<'g>) -> Self {
        let graph = self.graph;
        let table = options.pages.map(Tensor::to_ids);
        let attended = graph.composite("attention", || {
            let (query, keys, values) =
                (self.operand()?, graph.operand(keys)?, graph.operand(values)?);
            let shapes = [query.shape(), keys.shape(), values.shape()];
            let [[tokens, heads, depth], [mut cells, ..], _] = shapes.map(Shape::last_axes);
            let table = table.map(|it| graph.operand(it)?.integers("the pages")).transpose()?;
            // Pools have no batches.
            let batch = Shape::common_batch(&shapes[..if table.is_some() { 1 } else { 3 }], 3);
            let batch = batch.ok_or_else(|| prim::misfit(shapes, table.is_some()))?;
            let batched =
                |x: &Operand, axes: &[usize]| x.broadcast(&[&batch, axes].concat().into());

            let mut inputs = Vec::new();
            for (role, x) in [(Role::Query, &query), (Role::Keys, &keys), (Role::Values, &values)] {
                let x = match table {
                    Some(_) => x.clone(),
                    None => batched(x, &x.shape().last_axes::<3>())?,
                };
                inputs.push((role, x));
            }
            if let Some(table) = table {
                cells = prim::paged_cells(keys.shape(), table.shape())?;
                inputs.push((Role::Pages, table));
            }
            if let Some(ranges) = options.visible(graph, tokens, cells)? {
                inputs.push((Role::Ranges, batched(&ranges.operand()?, &[tokens, 2])?));
            }
            if let Some(mask) = options.mask {
                let mask = graph.additive_mask(mask)?;
                inputs.push((Role::Mask, batched(&mask, &[tokens, heads, cells])?));
            }
            if let Some(sinks) = options.sinks {
                inputs.push((Role::Sinks, graph.operand(sinks)?.broadcast(&[heads].into())?));
            }
            let scoring = options.scoring(heads, depth)?;
            let op = prim::Attention { scoring, statistics: false, max_keys: options.max_keys };
            Ok(graph.build("attention", |at| graph.add(op, inputs, at)))
        });
        if let Some(table) = options.pages {
            table.check_below("attention", keys.extent(0));
        }
        attended
    }
}
