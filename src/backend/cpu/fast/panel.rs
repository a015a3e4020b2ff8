//! Panels of rows, and the loop that multiplies one by several inputs.

use std::array::from_fn;

use super::simd::Simd;
use crate::dtype::DType;

/// How far ahead weights are requested. The processor's own prefetcher stops at each page.
pub(super) const PREFETCH_BYTES: usize = 4096;

/// Evenly spaced rows, each unbroken in memory.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) struct Panel<'a> {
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
    pub fn row(&self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.stride..]
    }
}

/// A vector, and the place for its dot product with each row of a panel.
pub(in crate::backend::cpu) struct Product<'a, T> {
    pub input: &'a [T],
    pub out: &'a mut [f32],
}

/// Dot products with rows of one type.
pub(super) trait Dots<Input> {
    /// Of each row with each input. A row may be followed by other bytes.
    fn dots<S: Simd, const ROWS: usize, const INPUTS: usize>(
        simd: S,
        rows: [&[u8]; ROWS],
        inputs: [&[Input]; INPUTS],
    ) -> [[f32; INPUTS]; ROWS];
}

pub(super) struct Multiply<'a, 'b, T> {
    pub panel: Panel<'a>,
    pub products: &'a mut [Product<'b, T>],
}

impl<T> Multiply<'_, '_, T> {
    /// Each decoded weight serves up to four inputs.
    #[inline(always)]
    pub fn by<S: Simd, Kernel: Dots<T>>(self, simd: S) {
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
