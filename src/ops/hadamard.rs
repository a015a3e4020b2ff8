//! The Walsh-Hadamard transform.

use crate::graph::{Tensor, require};

/// The most bits of a position that one pass transforms.
const MAX_BITS: u32 = 7;

impl Tensor<'_> {
    /// The orthonormal Walsh-Hadamard transform of each row, whose length is a power of two, in
    /// natural order. It is its own inverse.
    #[track_caller]
    pub fn fwht(self) -> Self {
        self.graph().composite("fwht", || {
            let (shape, len) = (self.checked_shape()?, self.extent(-1));
            require!(len.is_power_of_two(), "rows of {shape} are not a power of two long");
            // The matrix is a Kronecker product of small ones. Each pass transforms the leading
            // bits of a position and makes them the last, so in the end all are back in place.
            let passes = len.ilog2().div_ceil(MAX_BITS).max(1);
            let transformed = (0..passes).fold(self, |x, pass| {
                let order = 1_usize << ((len.ilog2() + pass) / passes);
                let size = (order as f64).sqrt().recip() as f32;
                let is_negative = |at: usize| ((at / order) & (at % order)).count_ones() % 2 == 1;
                let entry = |at| if is_negative(at) { -size } else { size };
                let matrix: Vec<f32> = (0..order * order).map(entry).collect();
                let columns = x.reshape([shape.rows(), order, len / order]).transpose(1, 2);
                columns.linear(self.graph().constant(&matrix, [order, order]))
            });
            Ok(transformed.reshape(shape))
        })
    }
}
