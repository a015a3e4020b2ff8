//! Kernels for rows of `F32`, `F16` and `BF16`. The other factor stays `f32`.

use std::array::from_fn;

use super::panel::{Multiply, PREFETCH_BYTES, Panel, Product};
use super::simd::{Job, Simd, Wide};
use crate::dtype::DType;

trait Float {
    const BYTES: usize;

    /// The first eight elements.
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats;

    /// Fewer than eight elements, then zeros.
    #[inline(always)]
    fn load_rest<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats {
        let mut padded = [0; 32];
        padded[..bytes.len()].copy_from_slice(bytes);
        Self::load(simd, &padded)
    }
}

macro_rules! floats {
    ($($name:ident: $bytes:literal, $load:ident;)*) => {$(
        struct $name;

        impl Float for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::Floats {
                simd.$load(&bytes.as_chunks().0[0])
            }
        }
    )*};
}

floats! {
    F32: 4, load_f32;
    F16: 2, load_f16;
    BF16: 2, load_bf16;
}

impl Job for Multiply<'_, '_, f32> {
    #[inline(always)]
    fn run<W: Wide>(self, wide: W) {
        let simd = wide.simd();
        match self.panel.dtype {
            DType::F32 => self.by::<_, F32>(simd),
            DType::F16 => self.by::<_, F16>(simd),
            DType::BF16 => self.by::<_, BF16>(simd),
            other => unreachable!("{other} is not a float type"),
        }
    }
}

impl Multiply<'_, '_, f32> {
    /// Each loaded weight serves up to four inputs.
    #[inline(always)]
    fn by<S: Simd, F: Float>(self, simd: S) {
        for products in self.products.chunks_mut(4) {
            match products.len() {
                1 => sweep::<S, F, 4, 1>(simd, &self.panel, products),
                2 => sweep::<S, F, 4, 2>(simd, &self.panel, products),
                _ => sweep::<S, F, 2, 4>(simd, &self.panel, products),
            }
        }
    }
}

/// Where rows or inputs run out, the last one is repeated.
#[inline(always)]
fn sweep<S: Simd, F: Float, const ROWS: usize, const INPUTS: usize>(
    simd: S,
    panel: &Panel<'_>,
    products: &mut [Product<'_, f32>],
) {
    let inputs = from_fn(|i| products[i.min(products.len() - 1)].input);
    for first in (0..panel.rows).step_by(ROWS) {
        let rows = from_fn(|i| panel.row((first + i).min(panel.rows - 1)));
        let dots = dots::<S, F, ROWS, INPUTS>(simd, rows, inputs);
        for (row, dots) in (first..panel.rows).zip(dots) {
            for (product, dot) in products.iter_mut().zip(dots) {
                product.out[row] = dot;
            }
        }
    }
}

/// Of each row with each input. A row may be followed by other bytes.
#[inline(always)]
fn dots<S: Simd, F: Float, const ROWS: usize, const INPUTS: usize>(
    simd: S,
    rows: [&[u8]; ROWS],
    inputs: [&[f32]; INPUTS],
) -> [[f32; INPUTS]; ROWS] {
    let len = inputs[0].len();
    let (vectors, size) = (len / 8, 8 * F::BYTES);
    let mut sums = [[simd.splat(0.0); INPUTS]; ROWS];
    for at in 0..vectors {
        for r in 0..ROWS {
            let bytes = &rows[r][..vectors * size][at * size..][..size];
            if INPUTS == 1 {
                simd.prefetch(bytes, PREFETCH_BYTES);
            }
            let weights = F::load(simd, bytes);
            for i in 0..INPUTS {
                let x = simd.load(&inputs[i].as_chunks().0[..vectors][at]);
                sums[r][i] = simd.mul_add(weights, x, sums[r][i]);
            }
        }
    }
    let mut dots = [[0.0; INPUTS]; ROWS];
    for r in 0..ROWS {
        for i in 0..INPUTS {
            dots[r][i] = simd.sum(sums[r][i]);
        }
    }
    if !len.is_multiple_of(8) {
        for r in 0..ROWS {
            let weights = F::load_rest(simd, &rows[r][vectors * size..len * F::BYTES]);
            for i in 0..INPUTS {
                let x = F32::load_rest(simd, bytemuck::cast_slice(&inputs[i][8 * vectors..]));
                dots[r][i] += simd.sum(simd.mul(weights, x));
            }
        }
    }
    dots
}

pub(super) struct AddRows<'a> {
    pub panel: Panel<'a>,
    pub weights: &'a [f32],
    pub sums: &'a mut [f32],
}

impl Job for AddRows<'_> {
    #[inline(always)]
    fn run<W: Wide>(self, wide: W) {
        let simd = wide.simd();
        match self.panel.dtype {
            DType::F32 => self.of::<_, F32>(simd),
            DType::F16 => self.of::<_, F16>(simd),
            DType::BF16 => self.of::<_, BF16>(simd),
            other => unreachable!("{other} is not a float type"),
        }
    }
}

impl AddRows<'_> {
    #[inline(always)]
    fn of<S: Simd, F: Float>(mut self, simd: S) {
        let (len, mut column) = (self.panel.row_len, 0);
        while column + 64 <= len {
            self.strip::<S, F, 8>(simd, column, 64);
            column += 64;
        }
        while column < len {
            self.strip::<S, F, 1>(simd, column, (len - column).min(8));
            column += 8;
        }
    }

    /// Keeps the sums of `width` columns in registers while it goes down the rows.
    #[inline(always)]
    fn strip<S: Simd, F: Float, const VECTORS: usize>(
        &mut self,
        simd: S,
        column: usize,
        width: usize,
    ) {
        let mut sums = [simd.splat(0.0); VECTORS];
        for (row, &weight) in self.weights.iter().enumerate() {
            if weight < 0.0 {
                continue;
            }
            let bytes = &self.panel.row(row)[column * F::BYTES..][..width * F::BYTES];
            for (i, sum) in sums.iter_mut().enumerate() {
                let values = match width {
                    8.. => F::load(simd, &bytes[8 * i * F::BYTES..]),
                    _ => F::load_rest(simd, bytes),
                };
                *sum = simd.mul_add(simd.splat(weight), values, *sum);
            }
        }
        for (totals, sum) in self.sums[column..][..width].chunks_mut(8).zip(sums) {
            totals.iter_mut().zip(simd.lanes(sum)).for_each(|(total, sum)| *total += sum);
        }
    }
}
