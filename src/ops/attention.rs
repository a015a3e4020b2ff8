//! Scores that choose the keys of sparse attention.

use crate::graph::{Tensor, require};

impl Tensor<'_> {
    /// DeepSeek's indexer: queries `(B, T, H, D)`, float or quantized `keys (B, S, D)` and
    /// `weights (B, T, H)` give `(B, T, S)`, the weighted sum over heads of `relu(query · key)`.
    ///
    /// A mask is a following `+`.
    #[track_caller]
    pub fn lightning_indexer(self, keys: Self, weights: Self) -> Self {
        self.graph().composite("lightning_indexer", || {
            let [batch, tokens, heads, len] = self.dims("the queries")?;
            let [key_batch, cells, key_len] = keys.dims("the keys")?;
            require!(
                (key_batch, key_len) == (batch, len)
                    && weights.dims("the weights")? == [batch, tokens, heads],
                "{}, {} and {} do not fit (B, T, H, D), (B, S, D) and (B, T, H)",
                self.shape(),
                keys.shape(),
                weights.shape()
            );
            let products = self.reshape([batch, tokens * heads, len]).linear(keys);
            let scores = products.reshape([batch, tokens, heads, cells]).relu();
            Ok((scores * weights.unsqueeze(-1)).sum_away(2))
        })
    }
}
