//! The KV cache: the cells that a layer writes and sees, and attention over them.

use super::scope::{Builder, Scope};
use crate::llm::step::PAGE;
use crate::{Attention, DType, Error, Result, Tensor};

/// The least magnitude that rounds to infinity as `F16`.
const F16_OVERFLOW: f32 = 65520.0;

/// Where a window of `n` tokens lies.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::llm) enum WindowKind {
    /// It ends with the token itself.
    #[default]
    Sliding,
    /// The text is cut into chunks of `n`, and a token sees no earlier chunk.
    Chunked,
    /// An encoder's: a token sees `n / 2` others on each side.
    Symmetric,
}

/// The part of the cache that a layer works on.
#[derive(Clone, Copy)]
pub(super) struct Reach<'g> {
    /// The cell that each token writes, and the range that it sees.
    cells: Tensor<'g>,
    ranges: Tensor<'g>,
    max_keys: usize,
    /// In a paged cache, the number of pages and their table.
    pool: Option<(usize, Tensor<'g>)>,
}

impl<'g> Scope<'g> {
    pub(super) fn whole_reach(self) -> Reach<'g> {
        let Builder { inputs, cache, .. } = self.builder;
        Reach {
            cells: inputs.cells,
            ranges: inputs.ranges,
            max_keys: cache.context.min(cache.cells()),
            pool: cache.pages.zip(inputs.pages),
        }
    }

    pub(super) fn window_reach(self, len: usize, kind: WindowKind) -> Reach<'g> {
        let Builder { graph, inputs, cache, findings, .. } = self.builder;
        let (all, positions) = (self.whole_reach(), inputs.positions.unsqueeze(1));
        if kind == WindowKind::Symmetric {
            let half = (len / 2).min(cache.context) as i32;
            let own = all.ranges.slice(1, ..1) + positions;
            let ranges = (graph.arange(2))
                .select(all.ranges.minimum(own + (half + 1)), all.ranges.maximum(own - half));
            return Reach { ranges, max_keys: all.max_keys.min(2 * half as usize + 1), ..all };
        }
        findings.borrow_mut().window = Some(len);
        if len >= cache.context {
            return all;
        }
        let end = all.ranges.slice(1, 1..);
        let start = match kind {
            WindowKind::Chunked => end - 1 - positions.remainder(len as i32),
            _ => end - len as i32,
        };
        // This moves each range's start up, and leaves its end alone.
        let ranges = all.ranges.maximum(start);
        let narrow = Reach { ranges, max_keys: all.max_keys.min(len), ..all };
        match cache.window_pages.zip(inputs.window) {
            Some((pages, [cells, table])) => Reach { cells, pool: Some((pages, table)), ..narrow },
            None => narrow,
        }
    }

    pub(super) fn to_ends_of_images(self, reach: Reach<'g>) -> Reach<'g> {
        let Builder { graph, step, findings, .. } = self.builder;
        findings.borrow_mut().sees_whole_images = true;
        self.image_places().map_or(reach, |places| Reach {
            ranges: reach.ranges + places.slice(1, 2..) * graph.arange(2),
            max_keys: reach.max_keys + step.tokens,
            ..reach
        })
    }

    pub(super) fn attend(
        self,
        [queries, keys, values]: [Tensor<'g>; 3],
        scores: Attention<'g>,
        Reach { ranges, max_keys, pool, .. }: Reach<'g>,
    ) -> Tensor<'g> {
        let scores = pool.map_or(scores, |(_, table)| scores.pages(table)).max_keys(max_keys);
        let Some(decoding) = self.builder.inputs.decoding.filter(|_| !self.builder.picked.get())
        else {
            return queries.attention(keys, values, scores.ranges(self.wanted(ranges)));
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

    /// Writes this step's keys or values to their cells, and returns the whole cache.
    pub(super) fn cached(
        self,
        name: &str,
        heads: Tensor<'g>,
        reach: Reach<'g>,
    ) -> Result<Tensor<'g>> {
        let (shape, len) = (self.builder.cache, heads.extent(2));
        if !self.builder.step.is_cached {
            return Ok(heads.cast(shape.dtype));
        }
        let pages = reach.pool.map(|(pages, _)| pages);
        let cache = self.written(
            name,
            pages.map_or(shape.cells(), |pages| pages * PAGE),
            reach.cells,
            heads,
        )?;
        Ok(pages.map_or(cache, |pages| cache.reshape([pages, PAGE, heads.extent(1), len])))
    }

    /// A state of `count` rows in the cache's type, with `heads` written to `rows`.
    pub(super) fn written(
        self,
        name: &str,
        count: usize,
        rows: Tensor<'g>,
        heads: Tensor<'g>,
    ) -> Result<Tensor<'g>> {
        let (shape, len) = (self.builder.cache, heads.extent(-1));
        if !len.is_multiple_of(shape.dtype.block_len()) {
            return Err(Error::Invalid(format!(
                "a {} cache needs heads whose length is a multiple of {}, and this model's is \
                 {len}; use an F16 cache",
                shape.dtype,
                shape.dtype.block_len()
            )));
        }
        let extents =
            Vec::from_iter([count].into_iter().chain(heads.shape().iter().skip(1).copied()));
        let cache = self.state(name, shape.dtype, extents);
        // A softmax hides an infinite key, and some drivers round to the largest finite value.
        // NaN always reaches the logits, where it is noticed.
        let heads = match shape.dtype {
            DType::F16 => heads.abs().lt(F16_OVERFLOW).select(heads, f32::NAN),
            _ => heads,
        };
        cache.set_rows(rows, heads);
        Ok(cache)
    }

    /// The cells of the tokens with these `(T, n)` numbers in each token's sequence. -1 gives -1.
    pub(super) fn cells_at(self, places: Tensor<'g>, reach: Reach<'g>) -> Tensor<'g> {
        let exists = places.ge(0);
        let keys = exists.select(self.builder.inputs.ranges.slice(1, ..1) + places, -1);
        reach.pool.map_or(keys, |(_, table)| {
            let pages = table.get_rows(keys.floor_div(PAGE as i32));
            exists.select(pages * PAGE as i32 + keys.remainder(PAGE as i32), -1)
        })
    }

    /// Attention over the tokens with these `(T, n)` numbers alone.
    pub(super) fn attend_at(
        self,
        [queries, keys, values]: [Tensor<'g>; 3],
        scores: Attention<'g>,
        places: Tensor<'g>,
        reach: Reach<'g>,
    ) -> Tensor<'g> {
        let [keys, values] = [keys, values].map(|pool| {
            pool.reshape([pool.shape().rows() / pool.extent(-2), pool.extent(-2), pool.extent(-1)])
        });
        let (graph, shape) = (self.builder.graph, [queries.extent(0), keys.extent(0)]);
        self.note_width(keys.extent(0) / 2);
        let mask = graph.full(shape, f32::NEG_INFINITY).scatter(
            1,
            self.cells_at(places, reach),
            graph.full(places.shape(), 0.0),
        );
        queries.attention(keys, values, scores.mask(mask.unsqueeze(1)))
    }
}
