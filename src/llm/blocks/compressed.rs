//! DeepSeek-V4's attention: over a short window, and over one vector for each earlier block.

use super::cache::{Reach, WindowKind};
use super::rope::Rotation;
use super::scope::Scope;
use super::sparse::Blocks;
use crate::{Attention, Result, Tensor};

const RATIOS: &str = "attention.compress_ratios";
/// Blocks this short overlap with the one before, and an indexer chooses among them.
const SHORT_BLOCK: usize = 4;

impl<'g> Scope<'g> {
    /// One vector is both the key and the value of all heads. Only the layers with blocks take the
    /// second rotation.
    pub fn compressed_attention(self, x: Tensor<'g>, ropes: [&Rotation; 2]) -> Result<Tensor<'g>> {
        let (graph, tokens, positions) = (x.graph(), x.extent(0), self.builder.inputs.positions);
        let (heads, len) = (self.heads()?.count, self.heads()?.key_len);
        let (window, ratio) =
            (self.count("attention.sliding_window")?, self.optional_count(RATIOS)?);
        let rope = ropes[usize::from(ratio.is_some())];
        // All layers share one pool, which must also keep the tokens of an unfinished block.
        let longest = self.settings().optional::<Vec<usize>>(RATIOS)?.into_iter().flatten().max();
        let kept = window.max(longest.unwrap_or(0)).max(2 * SHORT_BLOCK);
        let reach = self.window_reach(kept, WindowKind::Sliding);

        let latent = self.linear("attn_q_a", x, self.count("attention.q_lora_rank")?)?;
        let latent = self.rms_norm("attn_q_a_norm", latent)?;
        let queries = self.linear("attn_q_b", latent, heads * len)?.reshape([tokens, heads, len]);
        let queries = rope.turn_tail(self.plain_rms_norm(queries)?, positions);
        let own = self.rms_norm("attn_kv_a_norm", self.linear("attn_kv", x, len)?)?;
        let own = rope.turn_tail(own.unsqueeze(1), positions).squeeze(1);
        let (mut keys, mut seen) =
            (self.recent("cache_k", own, window, reach)?, self.last_places(window));
        if let Some(ratio) = ratio {
            let blocks = self.compress("attn_compressor", x, [ratio, len], rope, reach)?;
            let best = (ratio == SHORT_BLOCK).then(|| self.indexed(x, latent, rope, reach));
            let numbers = best.transpose()?.flatten().unwrap_or(self.finished_blocks(ratio));
            keys = graph.concat(&[keys, self.block_vectors(blocks, numbers)], 1);
            seen = graph.concat(&[seen, numbers], 1);
        }
        self.note_width(len * keys.extent(1).max(heads) / 2);

        // Each token is a batch of its own.
        let sinks = self.weight("attn_sinks.weight", [heads])?;
        let scores = Attention::new().sinks(sinks).mask(seen.ge(0).unsqueeze(1).unsqueeze(1));
        let mixed = queries.unsqueeze(1).attention(keys.unsqueeze(2), keys.unsqueeze(2), scores);
        // The values were rotated too, so the result is turned back.
        self.grouped_output(rope.turn_tail(mixed.squeeze(1), positions * -1))
    }

    /// A block's vector is a softmax-weighted mean of its tokens' projections, in each channel.
    fn compress(
        self,
        name: &str,
        x: Tensor<'g>,
        [ratio, len]: [usize; 2],
        rope: &Rotation,
        reach: Reach<'g>,
    ) -> Result<Blocks<'g>> {
        // With overlap, a token has one projection for the next block and then one for its own.
        let copies = if ratio == SHORT_BLOCK { 2 } else { 1 };
        self.note_width(copies * ratio * copies * len);
        let biases = self.weight(&format!("{name}_ape.weight"), [ratio, copies * len])?;
        let biases = biases.get_rows(self.places().squeeze(1).remainder(ratio as i32));
        let members = |part: &str, bias: Option<Tensor<'g>>| -> Result<Tensor<'g>> {
            let own = self.linear(&format!("{name}_{part}"), x, copies * len)?;
            let own = bias.map_or(own, |bias| own + bias);
            let all = self.recent(&format!("cache_{name}_{part}"), own, copies * ratio, reach)?;
            let copy =
                |n| all.slice(1, n * ratio..(n + 1) * ratio).slice(2, n * len..(n + 1) * len);
            Ok(x.graph().concat(&Vec::from_iter((0..copies).map(copy)), 1))
        };
        let exists = self.last_places(copies * ratio).ge(0).unsqueeze(-1);
        let weights = exists.select(members("gate", Some(biases))?, -1e30).softmax_along(1);
        let mean =
            self.rms_norm(&format!("{name}_norm"), (members("kv", None)? * weights).sum(1))?;
        let first_positions = self.builder.inputs.positions - (ratio as i32 - 1);
        self.cached_blocks(
            &format!("cache_{name}"),
            rope.turn_tail(mean, first_positions).squeeze(1),
            ratio,
        )
    }

    fn indexed(
        self,
        x: Tensor<'g>,
        latent: Tensor<'g>,
        rope: &Rotation,
        reach: Reach<'g>,
    ) -> Result<Option<Tensor<'g>>> {
        let heads = self.count("attention.indexer.head_count")?;
        let len = self.count("attention.indexer.key_length")?;
        let keys = self.compress("indexer_compressor", x, [SHORT_BLOCK, len], rope, reach)?;
        let queries = self.linear("indexer.attn_q_b", latent, heads * len)?;
        let queries = rope
            .turn_tail(queries.reshape([x.extent(0), heads, len]), self.builder.inputs.positions);
        let weights = self.linear("indexer.proj", x, heads)?;
        Ok(self.best_blocks(queries, Some(weights), keys, self.count("attention.indexer.top_k")?))
    }

    /// Each group of heads has a matrix of its own, and one more joins their results.
    fn grouped_output(self, mixed: Tensor<'g>) -> Result<Tensor<'g>> {
        const GROUPS: &str = "attention.output_group_count";
        let (groups, rank) = (self.count(GROUPS)?, self.count("attention.output_lora_rank")?);
        let (tokens, heads) = (mixed.extent(0), mixed.extent(1));
        if !heads.is_multiple_of(groups) {
            let complaint = format!("is {groups}, which does not divide the {heads} heads");
            return Err(self.settings().error(GROUPS, complaint));
        }
        let grouped = mixed.reshape([tokens, groups, heads / groups * mixed.extent(2)]);
        let low = self.by_head("attn_output_a", grouped, rank)?.reshape([tokens, groups * rank]);
        self.linear("attn_output_b", low, self.sizes().width)
    }
}
