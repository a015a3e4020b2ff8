//! Rotary position embedding.
//!
//! The angles are ordinary nodes, so a model's layers share one table of them in each step.

use crate::graph::{Pairing, Tensor, require};

/// The parameters of [`Tensor::rope`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Rope {
    pairing: Pairing,
    frequencies: Vec<f32>,
    magnitude: f32,
}

impl Rope {
    /// Rotates the first `dims` elements of each head, pair `i` at `base^(-2i / dims)` radians
    /// per position. `dims` is rounded down to whole pairs.
    pub fn new(pairing: Pairing, dims: usize, base: f32) -> Self {
        let frequency = |pair: usize| f64::from(base).powf(-2.0 * pair as f64 / dims as f64) as f32;
        Self::with_frequencies(pairing, (0..dims / 2).map(frequency).collect())
    }

    /// Rotates pair `i` at `frequencies[i]` radians per position. Linear, Llama 3 and YaRN
    /// scaling are all choices of these.
    pub fn with_frequencies(pairing: Pairing, frequencies: Vec<f32>) -> Self {
        Self { pairing, frequencies, magnitude: 1.0 }
    }

    /// Also multiplies the rotated pairs by `magnitude`, as YaRN does.
    pub fn magnitude(self, magnitude: f32) -> Self {
        Self { magnitude, ..self }
    }

    /// Each pair's radians per position.
    pub fn frequencies(&self) -> &[f32] {
        &self.frequencies
    }
}

impl Tensor<'_> {
    /// Rotary position embedding of `(..., T, H, D)` at `positions (..., T)`.
    #[track_caller]
    pub fn rope(self, positions: Self, rope: &Rope) -> Self {
        let Rope { pairing, frequencies, magnitude } = rope;
        let x = self.graph().build("rope", |_| {
            let (x, at) = (self.shape(), positions.shape());
            require!(
                x.len() >= 3 && x[..x.len() - 2].ends_with(&at),
                "{x} and the positions {at} do not fit (..., T, H, D) and (..., T)"
            );
            require!(!frequencies.is_empty(), "there is no pair to rotate");
            require!(frequencies.iter().all(|f| f.is_finite()), "a frequency is not finite");
            self.operand()
        });
        let frequencies = self.graph().constant(frequencies, [frequencies.len()]);
        // Cosines and sines are two planes of one table, which makes them one dispatch.
        let pairs = frequencies.extent(0);
        let angles = positions.unsqueeze(-1).unsqueeze(-1) * frequencies.broadcast_to([2, pairs]);
        let is_sine = self.graph().arange(2).unsqueeze(-1);
        let table = is_sine.select(angles.sin(), angles.cos()) * *magnitude;
        x.rotate_pairs(table.slice(-2, ..1), table.slice(-2, 1..), *pairing)
    }
}
