//! The vectorized inner loops of matmul and attention, for `Precision::MatchWeights`.
//!
//! They are written once against [`simd::Simd`], and compiled for AVX2 and for any other processor.
//! Sums are `f32`, in an order that does not depend on the number of threads.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod blocks;
mod floats;
mod panel;
mod simd;
#[cfg(test)]
mod tests;

use crate::dtype::DType;
pub(super) use blocks::{Rounded, round};
use panel::Multiply;
pub(super) use panel::{Panel, Product};
use simd::{Job, Portable};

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

fn dispatch(job: impl Job) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = avx2::Avx2::detect() {
        return avx2.run(job);
    }
    job.run(Portable);
}
