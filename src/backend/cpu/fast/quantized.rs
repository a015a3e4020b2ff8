//! Products of quantized weights and rounded activations, in integer arithmetic.
#![expect(clippy::needless_range_loop, reason = "these loops unroll into registers")]

use super::blocks::{self, Format};
use super::panel::{MAX_INPUTS, Multiply, Panel, Product, store};
use super::rounded::{Rounded, SPAN};
use super::simd::{Job, MAX_LANES, Simd, Wide};
use crate::dtype::DType;

/// From this many inputs on, transposing the weights pays.
const MIN_INPUTS_TO_TRANSPOSE: usize = 3;

/// How many rows a single input meets at a time.
const ROWS: usize = 8;

impl Job for Multiply<'_, '_, Rounded> {
    #[inline(always)]
    fn run<W: Wide>(self, wide: W) {
        match self.panel.dtype {
            DType::Q4_0 => self.of::<W, blocks::Q4_0>(wide),
            DType::Q5_0 => self.of::<W, blocks::Q5_0>(wide),
            DType::Q8_0 => self.of::<W, blocks::Q8_0>(wide),
            DType::MXFP4 => self.of::<W, blocks::Mxfp4>(wide),
            DType::Q4_K => self.of::<W, blocks::Q4K>(wide),
            DType::Q5_K => self.of::<W, blocks::Q5K>(wide),
            DType::Q6_K => self.of::<W, blocks::Q6K>(wide),
            _ => self.of::<W, blocks::Unpacked>(wide),
        }
    }
}

impl Multiply<'_, '_, Rounded> {
    #[inline(always)]
    fn of<W: Wide, F: Format>(self, wide: W) {
        let Self { panel, products } = self;
        debug_assert_eq!(F::GROUP, blocks::group_len(panel.dtype));
        if products.len() >= MIN_INPUTS_TO_TRANSPOSE {
            for first in (0..panel.rows).step_by(W::LANES) {
                across_rows::<W, F>(wide, &panel, first, products);
            }
            return;
        }
        for first in (0..panel.rows).step_by(ROWS) {
            for product in &mut *products {
                along_rows::<W::Simd, F>(wide.simd(), &panel, first, product);
            }
        }
    }
}

/// The dot products of one input with the rows from `first` on, whose vectors run along the rows.
/// Each step is taken for all of them in turn, so that none waits for the step before it.
#[inline(always)]
fn along_rows<S: Simd, F: Format>(
    simd: S,
    panel: &Panel<'_>,
    first: usize,
    product: &mut Product<'_, Rounded>,
) {
    let (row_bytes, count) = (F::BYTES * panel.row_len / SPAN, ROWS.min(panel.rows - first));
    let mut sums = [simd.splat(0.0); ROWS];
    let (sums, bytes) = (&mut sums[..count], panel.row(first));
    for (start, x) in (0..row_bytes).step_by(F::BYTES).zip(product.input) {
        // A constant length unrolls the loops over whole spans.
        if start + F::BYTES <= row_bytes {
            add_spans::<S, F>(simd, &bytes[start..], [F::BYTES, panel.stride], x, sums);
        } else {
            add_spans::<S, F>(simd, &bytes[start..], [row_bytes - start, panel.stride], x, sums);
        }
    }
    for (out, &sum) in product.out[first..].iter_mut().zip(&*sums) {
        *out = simd.sum(sum);
    }
}

/// Adds to each sum the products of a span of `len` bytes. The spans are `stride` apart.
#[inline(always)]
fn add_spans<S: Simd, F: Format>(
    simd: S,
    bytes: &[u8],
    [len, stride]: [usize; 2],
    x: &Rounded,
    sums: &mut [S::Floats],
) {
    let mut factors = [[[0.0; 8]; 2]; ROWS];
    for (row, (sum, factors)) in sums.iter_mut().zip(&mut factors).enumerate() {
        let span = &bytes[row * stride..][..len];
        for eight in 0..32 / F::GROUP {
            let [scales, biases] = F::scales(simd, span, eight);
            factors[eight] = simd.lanes(simd.mul(scales, simd.load(&x.scales[eight])));
            *sum = simd.mul_add(biases, simd.load(&x.sums[eight]), *sum);
        }
    }
    for (row, (sum, factors)) in sums.iter_mut().zip(&factors).enumerate() {
        let (span, factors) = (&bytes[row * stride..][..len], factors.as_flattened());
        for line in 0..F::BYTES.div_ceil(64) {
            simd.prefetch(span, ROWS * stride + 64 * line);
        }
        let mut both = [*sum, simd.splat(0.0)];
        for chunk in 0..8 * len / F::BYTES {
            let (quants, y) = (F::quants(simd, span, chunk), simd.load_bytes(&x.quants[chunk]));
            let dot = if F::BITS == 8 { simd.dot(quants, y) } else { simd.dot_unsigned(quants, y) };
            let factor = match F::GROUP {
                16 => {
                    simd.halves(simd.splat(factors[2 * chunk]), simd.splat(factors[2 * chunk + 1]))
                }
                _ => simd.splat(factors[chunk]),
            };
            both[chunk % 2] = simd.mul_add(dot, factor, both[chunk % 2]);
        }
        *sum = simd.add(both[0], both[1]);
    }
}

/// The products of the rows from `first` on, one in each lane. Each chunk of them is decoded once,
/// and stays in registers for all inputs. Where rows run out, the last one is repeated.
#[inline(always)]
fn across_rows<W: Wide, F: Format>(
    wide: W,
    panel: &Panel<'_>,
    first: usize,
    products: &mut [Product<'_, Rounded>],
) {
    let (simd, count) = (wide.simd(), products.len());
    let row_bytes = F::BYTES * panel.row_len / SPAN;
    let mut totals = [wide.fill(0.0); MAX_INPUTS];
    let mut inputs = [&products[0].input[0]; MAX_INPUTS];
    for (number, start) in (0..row_bytes).step_by(F::BYTES).enumerate() {
        let len = F::BYTES.min(row_bytes - start);
        let mut spans = [&panel.bytes[..0]; MAX_LANES];
        for lane in 0..W::LANES {
            spans[lane] = &panel.row((first + lane).min(panel.rows - 1))[start..][..len];
            for line in 0..F::BYTES.div_ceil(64) {
                simd.prefetch(spans[lane], W::LANES * panel.stride + 64 * line);
            }
        }
        for (input, product) in inputs.iter_mut().zip(&*products) {
            *input = &product.input[number];
        }

        let mut rows = [[simd.load_bytes(&[0; 32]); MAX_LANES]; 2];
        let (mut scales, mut biases) = ([[wide.fill(0.0); 8]; 2], [[wide.fill(0.0); 8]; 2]);
        for eight in 0..32 / F::GROUP {
            for lane in 0..W::LANES {
                let both = F::scales(simd, &spans[lane][..len], eight);
                for i in 0..2 {
                    rows[i][lane] = simd.load_bytes(&bytemuck::cast(simd.lanes(both[i])));
                }
            }
            (scales[eight], biases[eight]) = (wide.transpose(&rows[0]), wide.transpose(&rows[1]));
        }

        for chunk in 0..(8 * len / F::BYTES).min(8) {
            for lane in 0..W::LANES {
                rows[0][lane] = F::quants(simd, &spans[lane][..len], chunk);
            }
            let words = wide.transpose(&rows[0]);
            for (total, x) in totals[..count].iter_mut().zip(&inputs) {
                for part in 0..32 / F::GROUP {
                    let (group, at) = (chunk * 32 / F::GROUP + part, part * 4);
                    let words = &words[at..at + F::GROUP / 4];
                    let y = &x.quants[chunk].as_chunks().0[at..];
                    let scale = wide.fill(x.scales.as_flattened()[group]);
                    let scale = wide.times(scales.as_flattened()[group], scale);
                    *total = wide.times_plus(wide.dots(F::BITS, words, y), scale, *total);
                    let sum = wide.fill(x.sums.as_flattened()[group]);
                    *total = wide.times_plus(biases.as_flattened()[group], sum, *total);
                }
            }
        }
    }
    let rows = W::LANES.min(panel.rows - first);
    for (product, &total) in products.iter_mut().zip(&totals) {
        store(wide, total, &mut product.out[first..first + rows]);
    }
}
