//! Kernels for rows of `F32`, `F16` and `BF16`. The other factor stays `f32`.

use std::array::from_fn;

use super::panel::{MAX_INPUTS, Multiply, PREFETCH_BYTES, Panel, Product, store};
use super::simd::{Job, MAX_LANES, Simd, Wide};
use crate::dtype::DType;

/// From this many inputs on, transposing the weights pays.
const MIN_INPUTS_TO_TRANSPOSE: usize = 10;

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
        match self.panel.dtype {
            DType::F32 => self.by::<W, F32>(wide),
            DType::F16 => self.by::<W, F16>(wide),
            DType::BF16 => self.by::<W, BF16>(wide),
            other => unreachable!("{other} is not a float type"),
        }
    }
}

impl Multiply<'_, '_, f32> {
    #[inline(always)]
    fn by<W: Wide, F: Float>(self, wide: W) {
        if (MIN_INPUTS_TO_TRANSPOSE..=MAX_INPUTS).contains(&self.products.len())
            && self.panel.rows >= W::LANES
        {
            for first in (0..self.panel.rows).step_by(2 * W::LANES) {
                across_rows::<W, F>(wide, &self.panel, first, self.products);
            }
            return;
        }
        // Each loaded weight serves up to four inputs.
        let simd = wide.simd();
        for products in self.products.chunks_mut(4) {
            match products.len() {
                1 => sweep::<_, F, 4, 1>(simd, &self.panel, products),
                2 => sweep::<_, F, 4, 2>(simd, &self.panel, products),
                _ => sweep::<_, F, 2, 4>(simd, &self.panel, products),
            }
        }
    }
}

/// The products of two vectors of rows from `first` on, a row in each lane. The rows are transposed
/// a strip at a time, and six inputs at a time keep their sums in registers along that.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "these loops unroll into registers")]
fn across_rows<W: Wide, F: Float>(
    wide: W,
    panel: &Panel<'_>,
    first: usize,
    products: &mut [Product<'_, f32>],
) {
    const STRIP: usize = 128;
    const INPUTS: usize = 6;
    let simd = wide.simd();
    let mut totals = [[[wide.fill(0.0); 2]; INPUTS]; MAX_INPUTS.div_ceil(INPUTS)];
    let mut strip = [[wide.fill(0.0); 2]; STRIP];
    for start in (0..panel.row_len).step_by(STRIP) {
        let len = STRIP.min(panel.row_len - start);
        for half in 0..2 {
            let mut rows = [&panel.bytes[..0]; MAX_LANES];
            for lane in 0..W::LANES {
                let row = panel.row((first + half * W::LANES + lane).min(panel.rows - 1));
                rows[lane] = &row[start * F::BYTES..][..len * F::BYTES];
            }
            for (eight, columns) in strip.chunks_mut(8).take(len.div_ceil(8)).enumerate() {
                let mut loaded = [simd.load_bytes(&[0; 32]); MAX_LANES];
                for lane in 0..W::LANES {
                    let bytes = &rows[lane][8 * eight * F::BYTES..];
                    simd.prefetch(bytes, STRIP * F::BYTES);
                    let is_whole = 8 * eight + 8 <= len;
                    let values =
                        if is_whole { F::load(simd, bytes) } else { F::load_rest(simd, bytes) };
                    loaded[lane] = simd.load_bytes(&bytemuck::cast(simd.lanes(values)));
                }
                let transposed = wide.transpose(&loaded);
                for i in 0..8 {
                    columns[i][half] = transposed[i];
                }
            }
        }
        for (group, totals) in products.chunks(INPUTS).zip(&mut totals) {
            let mut inputs = [&group[0].input[..0]; INPUTS];
            for i in 0..INPUTS {
                inputs[i] = &group[i.min(group.len() - 1)].input[start..][..len];
            }
            let mut sums = *totals;
            for column in 0..len {
                for i in 0..INPUTS {
                    let x = wide.fill(inputs[i][column]);
                    sums[i][0] = wide.times_plus(strip[column][0], x, sums[i][0]);
                    sums[i][1] = wide.times_plus(strip[column][1], x, sums[i][1]);
                }
            }
            *totals = sums;
        }
    }
    for (product, totals) in products.iter_mut().zip(totals.as_flattened()) {
        for (out, &total) in product.out[first..panel.rows].chunks_mut(W::LANES).zip(totals) {
            store(wide, total, out);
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
        if column + 32 <= len {
            self.strip::<S, F, 4>(simd, column, 32);
            column += 32;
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
