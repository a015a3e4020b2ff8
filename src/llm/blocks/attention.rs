//! Self-attention over the KV cache.

use super::rope::Rotation;
use super::scope::{Builder, Scope};
use crate::llm::settings::Heads;
use crate::llm::step::PAGE;
use crate::{Attention, DType, Error, Result, Tensor};

/// The least magnitude that rounds to infinity as `F16`.
const F16_OVERFLOW: f32 = 65520.0;

/// The ways in which architectures' attention differs.
#[derive(Clone, Copy, Default)]
pub(in crate::llm) struct SelfAttention<'a, 'g> {
    pub rope: Option<&'a Rotation>,
    /// Whether each query and key head has an RMS norm, before the rotation.
    pub head_norms: bool,
    /// Whether the query's projection also gives a sigmoid gate on each head's result.
    pub gated: bool,
    /// How many tokens a token sees, itself included, in the layers that [slide](Scope::slides).
    pub window: Option<usize>,
    /// Whether an image's tokens also see its later ones.
    pub sees_whole_images: bool,
    /// The soft cap, the sinks, and the scale unless the file gives one.
    pub scores: Attention<'g>,
}

impl<'a> SelfAttention<'a, '_> {
    pub fn rotary(rope: &'a Rotation) -> Self {
        Self { rope: Some(rope), ..Self::default() }
    }
}

/// The part of the cache that a layer works on.
#[derive(Clone, Copy)]
struct Reach<'g> {
    /// The cell that each token writes, and the range that it sees.
    cells: Tensor<'g>,
    ranges: Tensor<'g>,
    max_keys: usize,
    /// In a paged cache, the number of pages and their table.
    pool: Option<(usize, Tensor<'g>)>,
}

impl<'g> Scope<'g> {
    /// The length of the sliding window, if the file has one.
    pub fn window(self) -> Result<Option<usize>> {
        let len = self.settings().optional::<usize>("attention.sliding_window")?;
        Ok(len.filter(|&len| len > 0))
    }

    /// Whether a sliding window applies to this layer. The file says so for each layer, or gives
    /// the period of those that see everything, where 0 stands for none.
    pub fn slides(self, default_period: usize) -> Result<bool> {
        const KEY: &str = "attention.sliding_window_pattern";
        Ok(match self.flag(KEY)? {
            Some(slides) => slides,
            None => !self.ends_group_of(self.settings().optional(KEY)?.unwrap_or(default_period)),
        })
    }

    /// From the projections to queries, keys and values up to and including the output's.
    pub fn attention(self, x: Tensor<'g>, kind: SelfAttention<'_, 'g>) -> Result<Tensor<'g>> {
        let heads = self.heads()?;
        let [projected, mut keys, values] = self.queries_keys_values(x, kind.gated)?;
        let mut queries = projected.slice(2, ..heads.key_len);
        if kind.head_norms {
            queries = self.rms_norm("attn_q_norm", queries)?;
            keys = self.rms_norm("attn_k_norm", keys)?;
        }
        if let Some(rope) = kind.rope {
            queries = self.rotate(queries, rope);
            keys = self.rotate(keys, rope);
        }
        let reach = self.reach(kind.window)?;
        let reach = if kind.sees_whole_images { self.to_ends_of_images(reach) } else { reach };
        let keys = self.cached("cache_k", keys, reach)?;
        let values = self.cached("cache_v", values, reach)?;

        let scale = self.settings().optional_positive("attention.scale")?;
        let scores = scale.map_or(kind.scores, |scale| kind.scores.scale(scale));
        let mut mixed = self.attend([queries, keys, values], scores, reach);
        if kind.gated {
            mixed = mixed * projected.slice(2, heads.key_len..).sigmoid();
        }
        let mixed = mixed.reshape([x.extent(0), heads.count * heads.value_len]);
        self.linear("attn_output", mixed, self.sizes().width)
    }

    fn reach(self, window: Option<usize>) -> Result<Reach<'g>> {
        let Builder { inputs, cache, .. } = self.builder;
        let all = Reach {
            cells: inputs.cells,
            ranges: inputs.ranges,
            max_keys: cache.context.min(cache.cells()),
            pool: cache.pages.zip(inputs.pages),
        };
        let Some(window) = window else { return Ok(all) };
        if !self.slides(0)? {
            return Ok(all);
        }
        self.builder.findings.borrow_mut().window = Some(window);
        if window >= cache.context {
            return Ok(all);
        }
        // This moves each range's start up, and leaves its end alone.
        let ranges = all.ranges.maximum(all.ranges.slice(1, 1..) - window as i32);
        let sliding = Reach { ranges, max_keys: all.max_keys.min(window), ..all };
        Ok(match cache.window_pages.zip(inputs.window) {
            Some((pages, [cells, table])) => Reach { cells, pool: Some((pages, table)), ..sliding },
            None => sliding,
        })
    }

    fn to_ends_of_images(self, reach: Reach<'g>) -> Reach<'g> {
        let Builder { graph, step, findings, .. } = self.builder;
        findings.borrow_mut().sees_whole_images = true;
        self.image_places().map_or(reach, |places| Reach {
            ranges: reach.ranges + places.slice(1, 2..) * graph.arange(2),
            max_keys: reach.max_keys + step.tokens,
            ..reach
        })
    }

    fn attend(
        self,
        [queries, keys, values]: [Tensor<'g>; 3],
        scores: Attention<'g>,
        Reach { ranges, max_keys, pool, .. }: Reach<'g>,
    ) -> Tensor<'g> {
        let scores = pool.map_or(scores, |(_, table)| scores.pages(table)).max_keys(max_keys);
        let Some(decoding) = self.builder.inputs.decoding else {
            return queries.attention(keys, values, scores.ranges(ranges));
        };
        // A tile would walk the sequences of tokens that decode one after another, so each of those
        // is a batch of its own. A query with an empty range costs nothing and gives zeros.
        let (tokens, seats) = (queries.extent(0), self.builder.cache.sequences);
        let order = self.builder.graph.arange(tokens);
        let decodes = order.lt(decoding);
        let [of_single, of_rest] = [decodes, !decodes].map(|it| it.unsqueeze(1).select(ranges, 0));
        let batches = |x: Tensor<'g>| x.slice(0, ..seats.min(tokens)).unsqueeze(1);
        let single = batches(queries).attention(keys, values, scores.ranges(batches(of_single)));
        queries.attention(keys, values, scores.ranges(of_rest))
            + single.squeeze(1).get_rows(decodes.select(order, -1))
    }

    /// Each is `(tokens, heads, head length)`. With `gated`, a query head is followed by its gate.
    fn queries_keys_values(self, x: Tensor<'g>, gated: bool) -> Result<[Tensor<'g>; 3]> {
        let Heads { count, kv_count, key_len, value_len } = self.heads()?;
        let counts = [count, kv_count, kv_count];
        let lens = [key_len + if gated { value_len } else { 0 }, key_len, value_len];
        let [q, k, v] = [0, 1, 2].map(|i| counts[i] * lens[i]);
        self.note_width(q + k + v);
        let projected = if self.has("attn_qkv.weight") {
            self.stacked_linear("attn_qkv", x, [q, k, v])?
        } else {
            [
                self.linear("attn_q", x, q)?,
                self.linear("attn_k", x, k)?,
                self.linear("attn_v", x, v)?,
            ]
        };
        Ok([0, 1, 2].map(|i| projected[i].reshape([x.extent(0), counts[i], lens[i]])))
    }

    /// Writes this step's keys or values to their cells, and returns the whole cache.
    fn cached(self, name: &str, heads: Tensor<'g>, reach: Reach<'g>) -> Result<Tensor<'g>> {
        let (shape, len) = (self.builder.cache, heads.extent(2));
        if !self.builder.step.is_cached {
            return Ok(heads.cast(shape.dtype));
        }
        if !len.is_multiple_of(shape.dtype.block_len()) {
            return Err(Error::Invalid(format!(
                "a {} cache needs heads whose length is a multiple of {}, and this model's is \
                 {len}; use an F16 cache",
                shape.dtype,
                shape.dtype.block_len()
            )));
        }
        let pages = reach.pool.map(|(pages, _)| pages);
        let cells = pages.map_or(shape.cells(), |pages| pages * PAGE);
        let cache = self.state(name, shape.dtype, [cells, heads.extent(1), len]);
        // A softmax hides an infinite key, and some drivers round to the largest finite value.
        // NaN always reaches the logits, where it is noticed.
        let heads = match shape.dtype {
            DType::F16 => heads.abs().lt(F16_OVERFLOW).select(heads, f32::NAN),
            _ => heads,
        };
        cache.set_rows(reach.cells, heads);
        Ok(pages.map_or(cache, |pages| cache.reshape([pages, PAGE, heads.extent(1), len])))
    }
}
