//! [`Simd`] and [`Wide`] on x86-64 processors with AVX2, FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::simd::{Job, MAX_LANES, Simd, Wide};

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

/// Implements methods with intrinsics that access no memory.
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
pub(super) use intrinsics;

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
        fn look_up(self, table: [u8; 16], x: __m256i) -> __m256i {
            _mm256_shuffle_epi8(cast([table; 2]), x)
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

impl Wide for Avx2 {
    type Simd = Self;
    type Vector = __m256;

    const LANES: usize = 8;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn floats(self, x: __m256) -> [f32; MAX_LANES] {
        cast([x; 2])
    }

    intrinsics! {
        fn transpose(self, rows: &[__m256i; MAX_LANES]) -> [__m256; 8] {
            // Four rows at a time are transposed within each half of their vectors.
            let mut fours = [[rows[0]; 4]; 2];
            for (four, &[a, b, c, d]) in fours.iter_mut().zip(rows.as_chunks().0) {
                let (ab, cd) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
                [four[0], four[1]] = [_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd)];
                let (ab, cd) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
                [four[2], four[3]] = [_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd)];
            }
            let mut words = [_mm256_setzero_ps(); 8];
            for i in 0..4 {
                words[i] = cast(_mm256_permute2x128_si256::<0x20>(fours[0][i], fours[1][i]));
                words[4 + i] = cast(_mm256_permute2x128_si256::<0x31>(fours[0][i], fours[1][i]));
            }
            words
        }
        fn fill(self, value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn times(self, x: __m256, y: __m256) -> __m256 { _mm256_mul_ps(x, y) }
        fn times_plus(self, x: __m256, y: __m256, z: __m256) -> __m256 { _mm256_fmadd_ps(x, y, z) }
    }

    #[inline(always)]
    fn dots(self, bits: u32, words: &[__m256], y: &[[u8; 4]]) -> __m256 {
        // This many sums of two products fit 16 bits, and are added before they are widened.
        let run = 128_usize.div_ceil(1 << bits);
        // SAFETY: `self` exists, so the processor has these instructions.
        unsafe {
            let (mut sums, mut pairs) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            for i in 0..words.len() {
                let (x, y) = (cast(words[i]), _mm256_set1_epi32(i32::from_le_bytes(y[i])));
                let (x, y) =
                    if bits == 8 { (_mm256_abs_epi8(x), _mm256_sign_epi8(y, x)) } else { (x, y) };
                pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(x, y));
                if (i + 1).is_multiple_of(run) || i + 1 == words.len() {
                    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                    pairs = _mm256_setzero_si256();
                }
            }
            _mm256_cvtepi32_ps(sums)
        }
    }
}
