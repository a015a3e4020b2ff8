//! [`Simd`] on x86-64 processors with AVX2, FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::simd::{Job, Simd};

/// Only `detect` makes one.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let is_present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        is_present.then_some(Self(()))
    }

    pub fn run(self, job: impl Job) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled(simd: Avx2, job: impl Job) {
            job.run(simd);
        }

        // SAFETY: `self` exists, so the processor has these features.
        unsafe { enabled(self, job) }
    }
}

/// Implements methods of `Simd` with intrinsics that access no memory.
macro_rules! intrinsics {
    ($(fn $name:ident $parameters:tt $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name $parameters $(-> $result)? {
            // SAFETY: the method's `self` exists, so the processor has these instructions, and
            // none of them dereferences a pointer.
            unsafe { $body }
        }
    )*};
}

impl Simd for Avx2 {
    type Floats = __m256;
    type Bytes = __m256i;

    #[inline(always)]
    fn load_f32(self, bytes: &[u8; 32]) -> __m256 {
        cast(*bytes)
    }

    #[inline(always)]
    fn lanes(self, x: __m256) -> [f32; 8] {
        cast(x)
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 32]) -> __m256i {
        cast(*bytes)
    }

    intrinsics! {
        fn prefetch(self, bytes: &[u8], ahead: usize) {
            _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(ahead).cast());
        }
        fn splat(self, value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn splat_f16(self, bits: [u8; 2]) -> __m256 {
            _mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(bits)))
        }
        fn halves(self, low: __m256, high: __m256) -> __m256 { _mm256_blend_ps::<0xF0>(low, high) }
        fn load_f16(self, bytes: &[u8; 16]) -> __m256 { _mm256_cvtph_ps(cast(*bytes)) }
        fn load_bf16(self, bytes: &[u8; 16]) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(*bytes))))
        }
        fn load_i8(self, bytes: [u8; 8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(bytes))))
        }
        fn add(self, x: __m256, y: __m256) -> __m256 { _mm256_add_ps(x, y) }
        fn mul(self, x: __m256, y: __m256) -> __m256 { _mm256_mul_ps(x, y) }
        fn mul_add(self, x: __m256, y: __m256, z: __m256) -> __m256 { _mm256_fmadd_ps(x, y, z) }
        fn sum(self, x: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn load_nibbles(self, bytes: &[u8; 16]) -> __m256i {
            let both = _mm256_broadcastsi128_si256(cast(*bytes));
            let shifted = _mm256_srlv_epi64(both, _mm256_setr_epi64x(0, 0, 4, 4));
            _mm256_and_si256(shifted, _mm256_set1_epi8(15))
        }
        fn load_bits(self, bytes: [u8; 4]) -> __m256i {
            // Each source byte goes to eight lanes, each of which keeps a different bit of it.
            const EACH: i64 = 0x0101_0101_0101_0101;
            let sources = _mm256_setr_epi64x(0, EACH, 2 * EACH, 3 * EACH);
            let spread = _mm256_shuffle_epi8(_mm256_set1_epi32(i32::from_le_bytes(bytes)), sources);
            let bits = _mm256_set1_epi64x(i64::from_le_bytes([1, 2, 4, 8, 16, 32, 64, 128]));
            _mm256_min_epu8(_mm256_and_si256(spread, bits), _mm256_set1_epi8(1))
        }
        fn field(self, x: __m256i, shift: usize, mask: u8) -> __m256i {
            let shifted = _mm256_srl_epi16(x, _mm_cvtsi32_si128(shift as i32));
            _mm256_and_si256(shifted, _mm256_set1_epi8(mask.cast_signed()))
        }
        fn join(self, low: __m256i, high: __m256i) -> __m256i {
            _mm256_or_si256(low, _mm256_slli_epi16::<4>(high))
        }
        fn minus(self, x: __m256i, zero: u8) -> __m256i {
            _mm256_sub_epi8(x, _mm256_set1_epi8(zero.cast_signed()))
        }
        fn dot(self, x: __m256i, y: __m256i) -> __m256 {
            // The instruction takes its first factor as unsigned, so the sign moves to the second.
            self.dot_unsigned(_mm256_abs_epi8(x), _mm256_sign_epi8(y, x))
        }
        fn dot_unsigned(self, x: __m256i, y: __m256i) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_madd_epi16(_mm256_maddubs_epi16(x, y), _mm256_set1_epi16(1)))
        }
    }
}
