//! The vectorized inner loops, for `Precision::MatchWeights`.
//!
//! They are written once against the traits in [`simd`], and compiled for AVX-512, for AVX2 and for
//! any other processor. Sums are `f32`, in an order that does not depend on the number of threads.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod blocks;
mod floats;
mod functions;
mod panel;
mod quantized;
mod rounded;
mod simd;
#[cfg(test)]
mod tests;

use crate::graph::func::Func;
pub(super) use blocks::{group_len, is_read_in_place};
use panel::Multiply;
pub(super) use panel::{MAX_INPUTS, Panel, Product};
pub(super) use rounded::{Rounded, SPAN};
use simd::{Job, Portable};

/// Multiplies a panel of floats by each input.
pub(super) fn multiply(panel: Panel<'_>, products: &mut [Product<'_, f32>]) {
    dispatch(Multiply { panel, products });
}

/// Multiplies a quantized panel by each of at most [`MAX_INPUTS`] inputs. Unless its type
/// [`is_read_in_place`], its bytes are unpacked chunks.
pub(super) fn multiply_rounded(panel: Panel<'_>, products: &mut [Product<'_, Rounded>]) {
    dispatch(Multiply { panel, products });
}

/// Rounds a row of activations to 8 bits, with a scale for each `group_len` of them.
pub(super) fn round(values: &[f32], group_len: usize, out: &mut [Rounded]) {
    dispatch(rounded::Round { values, group_len, out });
}

/// Adds to `sums` each row of a panel of floats times its weight. A row whose weight is negative
/// is left out, whatever it holds.
pub(super) fn add_rows(panel: Panel<'_>, weights: &[f32], sums: &mut [f32]) {
    dispatch(floats::AddRows { panel, weights, sums });
}

/// Whether [`apply`] takes this function.
pub(super) fn has_vector_form(func: Func) -> bool {
    functions::VECTORIZED.contains(&func)
}

/// Replaces each value by a function of it.
pub(super) fn apply(func: Func, values: &mut [f32]) {
    dispatch(functions::Apply { func, values });
}

fn dispatch(job: impl Job) {
    #[cfg(target_arch = "x86_64")]
    match (avx512::Avx512::detect(), avx2::Avx2::detect()) {
        (Some(avx512), _) => return avx512.run(job),
        (_, Some(avx2)) => return avx2.run(job),
        _ => {}
    }
    job.run(Portable);
}
