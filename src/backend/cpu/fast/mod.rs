//! The vectorized inner loops of matmul and attention, for `Precision::MatchWeights`.
//!
//! They are written once against [`Simd`], and compiled for AVX2 and for any other processor.
//! Sums are `f32`, in an order that does not depend on the number of threads.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod blocks;
mod floats;
mod simd;
#[cfg(test)]
mod tests;

use std::array::from_fn;

use crate::dtype::DType;
pub(super) use blocks::{Rounded, round};
use simd::{Portable, Simd};

/// How far ahead weights are requested. The processor's own prefetcher stops at each page.
const PREFETCH_BYTES: usize = 4096;

/// Evenly spaced rows, each unbroken in memory.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    pub dtype: DType,
    /// From the first row on.
    pub bytes: &'a [u8],
    /// The bytes from one row to the next.
    pub stride: usize,
    pub rows: usize,
    pub row_len: usize,
}

impl<'a> Panel<'a> {
    #[inline(always)]
    fn row(&self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.stride..]
    }
}

/// A vector, and the place for its dot product with each row of a panel.
pub(super) struct Product<'a, T> {
    pub input: &'a [T],
    pub out: &'a mut [f32],
}

/// Whether [`multiply_rounded`] takes this type.
pub(super) fn has_integer_kernel(dtype: DType) -> bool {
    use DType::{Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0};
    matches!(dtype, Q4_0 | Q5_0 | Q8_0 | Q4_K | Q5_K | Q6_K)
}

/// Multiplies a panel of floats by each input.
pub(super) fn multiply(panel: Panel<'_>, products: &mut [Product<'_, f32>]) {
    dispatch(Multiply { panel, products });
}

/// Multiplies a quantized panel by each input.
pub(super) fn multiply_rounded(panel: Panel<'_>, products: &mut [Product<'_, Rounded>]) {
    dispatch(Multiply { panel, products });
}

/// Adds to `sums` each row of a panel of floats times its weight. A row whose weight is negative
/// is left out, whatever it holds.
pub(super) fn add_rows(panel: Panel<'_>, weights: &[f32], sums: &mut [f32]) {
    dispatch(floats::AddRows { panel, weights, sums });
}

/// Work that is compiled once for each instruction set.
trait Job {
    /// It and all that it calls must be `#[inline(always)]`, to take on the caller's instructions.
    fn run<S: Simd>(self, simd: S);
}

fn dispatch(job: impl Job) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = avx2::Avx2::detect() {
        return avx2.run(job);
    }
    job.run(Portable);
}

/// Dot products with rows of one type.
trait Dots<Input> {
    /// Of each row with each input. A row may be followed by other bytes.
    fn dots<S: Simd, const ROWS: usize, const INPUTS: usize>(
        simd: S,
        rows: [&[u8]; ROWS],
        inputs: [&[Input]; INPUTS],
    ) -> [[f32; INPUTS]; ROWS];
}

struct Multiply<'a, 'b, T> {
    panel: Panel<'a>,
    products: &'a mut [Product<'b, T>],
}

impl<T> Multiply<'_, '_, T> {
    /// Each decoded weight serves up to four inputs.
    #[inline(always)]
    fn by<S: Simd, Kernel: Dots<T>>(self, simd: S) {
        for products in self.products.chunks_mut(4) {
            match products.len() {
                1 => sweep::<S, Kernel, T, 2, 1>(simd, &self.panel, products),
                _ => sweep::<S, Kernel, T, 2, 4>(simd, &self.panel, products),
            }
        }
    }
}

/// Where rows or inputs run out, the last one is repeated.
#[inline(always)]
fn sweep<S: Simd, Kernel: Dots<T>, T, const ROWS: usize, const INPUTS: usize>(
    simd: S,
    panel: &Panel<'_>,
    products: &mut [Product<'_, T>],
) {
    let inputs = from_fn(|i| products[i.min(products.len() - 1)].input);
    for first in (0..panel.rows).step_by(ROWS) {
        let rows = from_fn(|i| panel.row((first + i).min(panel.rows - 1)));
        let dots = Kernel::dots::<S, ROWS, INPUTS>(simd, rows, inputs);
        for (row, dots) in (first..panel.rows).zip(dots) {
            for (product, dot) in products.iter_mut().zip(dots) {
                product.out[row] = dot;
            }
        }
    }
}
