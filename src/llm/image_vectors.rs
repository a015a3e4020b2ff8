//! An image as a language model takes it.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// A projector's output for one run of consecutive image tokens.
#[derive(Clone, PartialEq)]
pub struct ImageVectors {
    pub(super) values: Vec<f32>,
    pub(super) grid: [usize; 2],
    /// What the prefix cache knows it by.
    pub(super) digest: u64,
}

impl ImageVectors {
    /// `values` has a vector for each token of a grid of these rows and columns, row by row. A
    /// vector has the model's width, or a multiple of it where the model takes deepstack features.
    pub fn new(values: Vec<f32>, grid: [usize; 2]) -> Self {
        // The key is secret, so nobody can make two images with one digest.
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let digest = HASHER.hash_one((grid, bytemuck::cast_slice::<_, u8>(&values)));
        Self { values, grid, digest }
    }

    /// The vectors, one after another.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// How many tokens of a prompt it stands for.
    pub fn tokens(&self) -> usize {
        self.grid[0].saturating_mul(self.grid[1])
    }
}

impl fmt::Debug for ImageVectors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageVectors").field("grid", &self.grid).finish_non_exhaustive()
    }
}
