//! Multi-head latent attention (MLA): all heads' keys and values come from one short vector.

use super::rope::Rotation;
use super::scope::Scope;
use super::temperature::Temperature;
use crate::{Attention, Result, Tensor};

impl<'g> Scope<'g> {
    /// The cache holds only the latent vector and the rotated part of the key, which all heads
    /// share. The matrices that would expand them are applied to the queries and the results.
    pub fn latent_attention(
        self,
        x: Tensor<'g>,
        rope: &Rotation,
        temperature: Option<Temperature>,
    ) -> Result<Tensor<'g>> {
        let (tokens, heads) = (x.extent(0), self.count("attention.head_count")?);
        let (rank, rotated) = (self.count("attention.kv_lora_rank")?, rope.len());
        let len = |own, usual| self.optional_count(own)?.map_or_else(|| self.count(usual), Ok);
        let key_len = len("attention.key_length_mla", "attention.key_length")?;
        let value_len = len("attention.value_length_mla", "attention.value_length")?;
        let Some(plain) = key_len.checked_sub(rotated).filter(|&plain| plain > 0) else {
            let complaint = format!("is {rotated}, but must be below a key's {key_len}");
            return Err(self.settings().error("rope.dimension_count", complaint));
        };
        self.note_width(heads * (key_len + 2 * (rank + rotated)));

        let queries = self.latent_queries(x, heads * key_len)?.reshape([tokens, heads, key_len]);
        let queries = temperature.map_or(queries, |it| self.sharpen(queries, it));
        let query_turns = self.rotate(queries.slice(2, plain..), rope);
        let queries = queries.slice(2, ..plain);
        let [latent, key_turns] = self.stacked_linear("attn_kv_a_mqa", x, [rank, rotated])?;
        let latent = self.rms_norm("attn_kv_a_norm", latent)?.unsqueeze(1);
        let key_turns = self.rotate(key_turns.unsqueeze(1), rope);

        let scale = self.settings().optional_positive("attention.scale")?;
        let scale = scale.unwrap_or(rope.score_gain / (key_len as f32).sqrt());
        let (scores, reach) = (Attention::new().scale(scale), self.whole_reach());
        let join = |plain, turns| x.graph().concat(&[plain, turns], 2);
        let mixed = if self.has("attn_kv_b.weight") {
            // Older files have one matrix, whose quantized rows can only expand.
            let both = self.linear("attn_kv_b", latent, heads * (plain + value_len))?;
            let both = both.reshape([tokens, heads, plain + value_len]);
            let keys = join(both.slice(2, ..plain), key_turns.broadcast_to(query_turns.shape()));
            let keys = self.cached("cache_k", keys, reach)?;
            let values = self.cached("cache_v", both.slice(2, plain..), reach)?;
            self.attend([join(queries, query_turns), keys, values], scores, reach)
        } else {
            let queries = join(self.by_head("attn_k_b", queries, rank)?, query_turns);
            let cache = self.cached("cache_k", join(latent, key_turns), reach)?;
            let mixed = self.attend([queries, cache, cache.slice(-1, ..rank)], scores, reach);
            self.by_head("attn_v_b", mixed, value_len)?
        };
        self.linear("attn_output", mixed.reshape([tokens, heads * value_len]), self.sizes().width)
    }

    fn latent_queries(self, x: Tensor<'g>, len: usize) -> Result<Tensor<'g>> {
        let Some(rank) = self.optional_count("attention.q_lora_rank")? else {
            return self.linear("attn_q", x, len);
        };
        let latent = self.rms_norm("attn_q_a_norm", self.linear("attn_q_a", x, rank)?)?;
        self.linear("attn_q_b", latent, len)
    }

    /// Multiplies each head of `(tokens, heads, length)` by a matrix of its own.
    pub(super) fn by_head(self, name: &str, x: Tensor<'g>, outputs: usize) -> Result<Tensor<'g>> {
        let weight =
            self.reshaped_weight(&format!("{name}.weight"), &[x.extent(1), outputs, x.extent(2)])?;
        Ok(x.transpose(0, 1).linear(weight).transpose(0, 1))
    }
}
