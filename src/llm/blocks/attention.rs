//! Self-attention.

use super::cache::WindowKind;
use super::rope::Rotation;
use super::scope::Scope;
use super::temperature::Temperature;
use crate::llm::settings::Heads;
use crate::{Attention, Result, Tensor};

/// The ways in which architectures' attention differs.
#[derive(Clone, Copy, Default)]
pub(in crate::llm) struct SelfAttention<'a, 'g> {
    pub rope: Option<&'a Rotation>,
    pub norms: Norms,
    /// Where a sigmoid gate on each head's result comes from.
    pub gate: Option<Gate>,
    /// How many tokens a token sees, itself included, in the layers that [slide](Scope::slides).
    pub window: Option<usize>,
    pub window_kind: WindowKind,
    /// Whether an image's tokens also see its later ones.
    pub sees_whole_images: bool,
    pub temperature: Option<Temperature>,
    /// An earlier layer's keys and values, which this one reads in place of its own.
    pub shared_cache: Option<[Tensor<'g>; 2]>,
    /// `(T, n)`: the only tokens of its sequence that each token sees, by their numbers.
    pub places: Option<Tensor<'g>>,
    /// The soft cap, the sinks, and the scale unless the file gives one.
    pub scores: Attention<'g>,
}

/// The RMS norms of queries and keys.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::llm) enum Norms {
    #[default]
    None,
    /// Of each head, before the rotation.
    Heads,
    /// The same, and one without a gain for each head of the values. The keys' matrix may then
    /// serve for both.
    HeadsAndValues,
    /// Of all heads together, before the rotation.
    Whole,
    /// Of each head, after the rotation and without a gain.
    AfterRope,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::llm) enum Gate {
    /// In the queries' matrix, each head is followed by its gate.
    WithQueries,
    OwnMatrix,
}

enum KeysValues<'g> {
    /// The step's, which are not in the cache yet.
    Own([Tensor<'g>; 2]),
    Shared([Tensor<'g>; 2]),
}

impl<'a> SelfAttention<'a, '_> {
    pub fn rotary(rope: &'a Rotation) -> Self {
        Self { rope: Some(rope), ..Self::default() }
    }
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

    /// A hybrid's file gives its other layers no key heads.
    pub fn has_key_heads(self) -> Result<bool> {
        Ok(self.optional_count("attention.head_count_kv")?.is_some())
    }

    /// From the projections to queries, keys and values up to and including the output's.
    pub fn attention(self, x: Tensor<'g>, kind: SelfAttention<'_, 'g>) -> Result<Tensor<'g>> {
        Ok(self.attention_and_cache(x, kind)?.0)
    }

    /// The same, with the keys and values for later layers to share.
    pub fn attention_and_cache(
        self,
        x: Tensor<'g>,
        kind: SelfAttention<'_, 'g>,
    ) -> Result<(Tensor<'g>, [Tensor<'g>; 2])> {
        // An encoder picks the layers with a window itself: its periods may start with a global one.
        let is_picked = kind.window_kind == WindowKind::Symmetric;
        let slides = kind.window.is_some() && (is_picked || self.slides(0)?);
        let window = kind.window.filter(|_| slides);
        let heads = Heads::read(self.settings(), self.sizes().width, self.layer, window.is_some())?;
        let reach = window.map_or(self.whole_reach(), |it| self.window_reach(it, kind.window_kind));
        let reach = if kind.sees_whole_images { self.to_ends_of_images(reach) } else { reach };

        let (projected, own) = self.queries_keys_values(x, heads, kind)?;
        let queries = self.placed("attn_q_norm", projected.slice(2, ..heads.key_len), kind)?;
        let queries = kind.temperature.map_or(queries, |it| self.sharpen(queries, it));
        let [keys, values] = match own {
            KeysValues::Shared(cache) => cache,
            KeysValues::Own([keys, values]) => {
                let keys = self.placed("attn_k_norm", keys, kind)?;
                let is_normed = kind.norms == Norms::HeadsAndValues;
                let values = if is_normed { self.plain_rms_norm(values)? } else { values };
                [self.cached("cache_k", keys, reach)?, self.cached("cache_v", values, reach)?]
            }
        };

        let scale = self.settings().optional_positive("attention.scale")?;
        let scores = scale.map_or(kind.scores, |scale| kind.scores.scale(scale));
        let mixed = match kind.places {
            None => self.attend([queries, keys, values], scores, reach),
            Some(places) => self.attend_at([queries, keys, values], scores, places, reach),
        };
        let len = heads.count * heads.value_len;
        let gate = match kind.gate {
            None => None,
            Some(Gate::WithQueries) => Some(projected.slice(2, heads.key_len..)),
            Some(Gate::OwnMatrix) => Some(self.linear("attn_gate", x, len)?.reshape(mixed.shape())),
        };
        let mixed = gate.map_or(mixed, |gate| mixed * gate.sigmoid());
        let y =
            self.linear("attn_output", mixed.reshape([x.extent(0), len]), self.sizes().width)?;
        Ok((y, [keys, values]))
    }

    /// Each is `(tokens, heads, head length)`.
    fn queries_keys_values(
        self,
        x: Tensor<'g>,
        Heads { count, kv_count, key_len, value_len }: Heads,
        kind: SelfAttention<'_, 'g>,
    ) -> Result<(Tensor<'g>, KeysValues<'g>)> {
        let gate_len = if kind.gate == Some(Gate::WithQueries) { value_len } else { 0 };
        let [q, k, v] = [count * (key_len + gate_len), kv_count * key_len, kv_count * value_len];
        self.note_width(q + k + v);
        let split = |x: Tensor<'g>, heads| x.reshape([x.extent(0), heads, x.extent(1) / heads]);
        let [queries, keys, values] = if self.has("attn_qkv.weight") {
            self.stacked_linear("attn_qkv", x, [q, k, v])?
        } else if let Some(cache) = kind.shared_cache {
            // The first such checkpoints kept these weights all the same.
            ["attn_k", "attn_v", "attn_k_norm"].into_iter().for_each(|name| self.pass_over(name));
            return Ok((split(self.linear("attn_q", x, q)?, count), KeysValues::Shared(cache)));
        } else {
            let are_keys = kind.norms == Norms::HeadsAndValues && !self.has("attn_v.weight");
            [
                self.linear("attn_q", x, q)?,
                self.linear("attn_k", x, k)?,
                self.linear(if are_keys { "attn_k" } else { "attn_v" }, x, v)?,
            ]
        };
        let own = KeysValues::Own([keys, values].map(|x| split(x, kv_count)));
        Ok((split(queries, count), kind.shared_cache.map_or(own, KeysValues::Shared)))
    }

    /// Queries or keys with their norm and their rotation.
    fn placed(self, norm: &str, x: Tensor<'g>, kind: SelfAttention<'_, 'g>) -> Result<Tensor<'g>> {
        let x = match kind.norms {
            Norms::Heads | Norms::HeadsAndValues => self.rms_norm(norm, x)?,
            Norms::Whole => {
                let whole = x.reshape([x.extent(0), x.extent(1) * x.extent(2)]);
                self.rms_norm(norm, whole)?.reshape(x.shape())
            }
            Norms::None | Norms::AfterRope => x,
        };
        let x = kind.rope.map_or(x, |rope| self.rotate(x, rope));
        if kind.norms == Norms::AfterRope { self.plain_rms_norm(x) } else { Ok(x) }
    }
}
