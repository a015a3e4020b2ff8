//! Tells from their scales alone whether blocks decode to numbers that f16 can hold.

use half::f16;
use rayon::prelude::*;

use crate::dtype::types::DType;

/// No format multiplies an f16 scale by more than 4096, so below this all values stay below 2^15.
/// The scales of trained weights are a hundred times smaller.
const LARGE: f16 = f16::from_f32_const(8.0);

/// The bytes at which a block's f16 scales start. `None` if there is one, but not in one piece.
pub(super) fn places(dtype: DType) -> Option<&'static [usize]> {
    use DType::*;
    match dtype {
        Q1_0 | Q2_0 | Q4_0 | Q5_0 | Q8_0 => Some(&[0]),
        IQ1_S | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS => Some(&[0]),
        Q4_1 | Q5_1 | Q4_K | Q5_K => Some(&[0, 2]),
        Q2_K => Some(&[80, 82]),
        Q3_K => Some(&[108]),
        Q6_K => Some(&[208]),
        TQ1_0 => Some(&[52]),
        TQ2_0 => Some(&[64]),
        // NVFP4's values end at 2688, and kernels bring MXFP4's rows into range.
        NVFP4 | MXFP4 => Some(&[]),
        _ => None,
    }
}

/// Whether [`has_large_scales`] can vouch for this type.
pub(crate) fn has_plain_scales(dtype: DType) -> bool {
    places(dtype).is_some()
}

/// Whether some of these blocks, in GGUF's layout, might decode to more than f16 can hold.
pub(crate) fn has_large_scales(dtype: DType, bytes: &[u8]) -> bool {
    const TASK_BLOCKS: usize = 1 << 13;
    let (size, Some(places)) = (dtype.block_bytes(), places(dtype)) else { return false };
    // Magnitudes compare as their bits do, with NaN on top.
    let magnitude = |block: &[u8], at: usize| u16::from_le_bytes([block[at], block[at + 1] & 0x7f]);
    bytes.par_chunks(TASK_BLOCKS * size).any(|task| {
        let is_large = |&at| task.chunks_exact(size).any(|it| magnitude(it, at) >= LARGE.to_bits());
        places.iter().any(is_large)
    })
}
