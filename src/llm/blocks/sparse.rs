//! Attention over a few chosen keys. An indexer chooses among blocks of consecutive tokens.
//!
//! A token's *place* is its number within its sequence. The place -1 stands for no token.

use super::cache::Reach;
use super::rope::Rotation;
use super::scope::Scope;
use crate::llm::step::PAGE;
use crate::{Pairing, Result, Tensor};

/// A cache with a vector for each finished block of tokens.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'g> {
    /// `(rows, length)`. A block's row follows from the cell of its last token.
    table: Tensor<'g>,
    cells_per_row: usize,
    /// How many tokens a block has.
    ratio: usize,
}

impl<'g> Scope<'g> {
    /// `(T, 1)`: each token's own place.
    pub(super) fn places(self) -> Tensor<'g> {
        let ranges = self.builder.inputs.ranges;
        ranges.slice(1, 1..) - ranges.slice(1, ..1) - 1
    }

    /// `(T, count)`: the places that end with each token's own.
    pub(super) fn last_places(self, count: usize) -> Tensor<'g> {
        (self.places() + self.builder.graph.arange(count) - (count as i32 - 1)).maximum(-1)
    }

    /// Caches the step's `(T, length)` vectors, and gives those of each token's last `count`.
    pub(super) fn recent(
        self,
        name: &str,
        x: Tensor<'g>,
        count: usize,
        reach: Reach<'g>,
    ) -> Result<Tensor<'g>> {
        let cache = self.cached(name, x.unsqueeze(1), reach)?;
        let cache = cache.reshape([cache.shape().rows(), x.extent(1)]);
        Ok(cache.get_rows(self.cells_at(self.last_places(count), reach)))
    }

    /// Keeps those of the `(T, length)` vectors whose token ends a block.
    pub(super) fn cached_blocks(
        self,
        name: &str,
        x: Tensor<'g>,
        ratio: usize,
    ) -> Result<Blocks<'g>> {
        if !self.builder.step.is_cached {
            return Ok(Blocks { table: x, cells_per_row: 1, ratio });
        }
        // A block may end in any page, so no row may stand for cells of two.
        let cells_per_row = (1 << ratio.trailing_zeros()).min(PAGE);
        let ends_block = (self.places().squeeze(1) + 1).remainder(ratio as i32).equals(0);
        let rows = self.builder.inputs.cells.floor_div(cells_per_row as i32);
        let count = self.builder.cache.cells().div_ceil(cells_per_row);
        let table = self.written(name, count, ends_block.select(rows, -1), x)?;
        Ok(Blocks { table, cells_per_row, ratio })
    }

    /// `(T, most blocks)`: the numbers of the finished blocks of each token's sequence, or -1.
    pub(super) fn finished_blocks(self, ratio: usize) -> Tensor<'g> {
        let cache = self.builder.cache;
        let numbers = self.builder.graph.arange(cache.context.min(cache.cells()).div_ceil(ratio));
        numbers.lt((self.places() + 1).floor_div(ratio as i32)).select(numbers, -1)
    }

    /// `(T, n, length)`: the vectors of the blocks `(T, n)`.
    pub(super) fn block_vectors(self, blocks: Blocks<'g>, numbers: Tensor<'g>) -> Tensor<'g> {
        blocks.table.get_rows(self.block_rows(blocks, numbers))
    }

    /// The `count` blocks with the highest sums over the heads of `relu(query · key) × weight`, or
    /// `None` if a sequence cannot have more than that.
    pub(super) fn best_blocks(
        self,
        queries: Tensor<'g>,
        weights: Option<Tensor<'g>>,
        keys: Blocks<'g>,
        count: usize,
    ) -> Option<Tensor<'g>> {
        let numbers = self.finished_blocks(keys.ratio);
        if numbers.extent(1) <= count {
            return None;
        }
        // One product over the whole cache serves all sequences of the step.
        self.note_width(queries.extent(1) * keys.table.extent(0) / 2);
        let scores = queries.linear(keys.table).relu();
        let scores = weights.map_or(scores, |weights| scores * weights.unsqueeze(-1));
        let own = scores.sum(1).squeeze(1).gather(1, self.block_rows(keys, numbers));
        let (_, best) = numbers.ge(0).select(own, f32::NEG_INFINITY).top_k(count);
        Some(numbers.gather(1, best))
    }

    /// Qwen's sparse attention: the places in each token's best blocks and in its unfinished one.
    /// A block's key is the mean of its tokens', rotated as its first token.
    pub fn sparse_places(self, x: Tensor<'g>, rope: &Rotation) -> Result<Option<Tensor<'g>>> {
        let Some(ratio) = self.optional_count("attention.compress_ratios")? else {
            return Ok(None);
        };
        let (graph, tokens, pairs) = (x.graph(), x.extent(0), rope.len() / 2);
        let heads = self.count("attention.indexer.head_count")?;
        let len = self.count("attention.indexer.key_length")?;
        let queries = self.linear("indexer.q_proj", x, heads * len)?.reshape([tokens, heads, len]);
        let queries = self.rotate(self.rms_norm("indexer.q_norm", queries)?, rope);

        // Rotating pairs of (1, 0) gives a token's cosines and sines, which are cached with its key.
        let units = graph.constant(&[vec![1.0_f32; pairs], vec![0.0; pairs]].concat(), [2 * pairs]);
        let turns = self.rotate(units.broadcast_to([tokens, 1, 2 * pairs]), rope).squeeze(1);
        let own = graph.concat(&[self.linear("indexer.k_proj", x, len)?, turns], 1);
        let members = self.recent("cache_index", own, ratio, self.whole_reach())?;
        let key = self.rms_norm("indexer.k_norm", members.slice(2, ..len).mean(1))?;
        let [cosines, sines] =
            [len, len + pairs].map(|at| members.slice(1, ..1).slice(2, at..at + pairs));
        let key = key.rotate_pairs(cosines, sines, Pairing::Halves).squeeze(1);
        let keys = self.cached_blocks("cache_index_blocks", key, ratio)?;

        let count = self.count("attention.indexer.top_k")?.div_ceil(ratio);
        Ok(self.best_blocks(queries, None, keys, count).map(|best| {
            let (own, members) = (self.places(), graph.arange(ratio));
            let unfinished = (own + 1).floor_div(ratio as i32);
            let places =
                graph.concat(&[best, unfinished], 1).unsqueeze(-1) * ratio as i32 + members;
            let places = places.reshape([tokens, (count + 1) * ratio]);
            places.le(own).select(places.maximum(-1), -1)
        }))
    }

    fn block_rows(self, blocks: Blocks<'g>, numbers: Tensor<'g>) -> Tensor<'g> {
        let last_places = (numbers + 1) * blocks.ratio as i32 - 1;
        self.cells_at(last_places, self.whole_reach()).floor_div(blocks.cells_per_row as i32)
    }
}
