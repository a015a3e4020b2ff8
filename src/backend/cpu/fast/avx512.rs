//! [`Wide`] on x86-64 processors with AVX-512 and its integer dot products (VNNI).

use std::arch::x86_64::*;

use super::avx2::{Avx2, intrinsics};
use super::simd::{Job, MAX_LANES, Wide};

/// Only `detect` makes one.
#[derive(Clone, Copy)]
pub(super) struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let is_present = is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl");
        is_present.then(Avx2::detect)?.map(Self)
    }

    pub fn run(self, job: impl Job) {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        fn enabled(wide: Avx512, job: impl Job) {
            job.run(wide);
        }

        // SAFETY: `self` exists, so the processor has these features.
        unsafe { enabled(self, job) }
    }
}

impl Wide for Avx512 {
    type Simd = Avx2;
    type Vector = __m512;

    const LANES: usize = 16;

    #[inline(always)]
    fn simd(self) -> Avx2 {
        self.0
    }

    intrinsics! {
        fn transpose(self, rows: &[__m256i; MAX_LANES]) -> [__m512; 8] {
            // Rows `i` and `8 + i` share a vector, and then go the way of AVX2's.
            let mut both = [_mm512_setzero_si512(); 8];
            for i in 0..8 {
                both[i] = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(rows[i]), rows[8 + i]);
            }
            let mut fours = [[both[0]; 4]; 2];
            for (four, &[a, b, c, d]) in fours.iter_mut().zip(both.as_chunks().0) {
                let (ab, cd) = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
                [four[0], four[1]] = [_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd)];
                let (ab, cd) = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
                [four[2], four[3]] = [_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd)];
            }
            let mut words = [_mm512_setzero_ps(); 8];
            for (i, word) in words.iter_mut().enumerate() {
                let even = _mm512_setr_epi64(0, 1, 8, 9, 4, 5, 12, 13);
                let quarters = _mm512_add_epi64(even, _mm512_set1_epi64(i as i64 / 4 * 2));
                let chosen = _mm512_permutex2var_epi64(fours[0][i % 4], quarters, fours[1][i % 4]);
                *word = _mm512_castsi512_ps(chosen);
            }
            words
        }
        fn fill(self, value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn times(self, x: __m512, y: __m512) -> __m512 { _mm512_mul_ps(x, y) }
        fn times_plus(self, x: __m512, y: __m512, z: __m512) -> __m512 { _mm512_fmadd_ps(x, y, z) }
        fn floats(self, x: __m512) -> [f32; MAX_LANES] {
            let high = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(x)));
            bytemuck::cast([_mm512_castps512_ps256(x), high])
        }
    }

    #[inline(always)]
    fn dots(self, bits: u32, words: &[__m512], y: &[[u8; 4]]) -> __m512 {
        // SAFETY: `self` exists, so the processor has these instructions.
        unsafe {
            let (mut sums, mut excess) = (_mm512_setzero_si512(), _mm512_setzero_si512());
            let sign = _mm512_set1_epi8(i8::MIN);
            for i in 0..words.len() {
                let x = _mm512_castps_si512(words[i]);
                let y = _mm512_set1_epi32(i32::from_le_bytes(y[i]));
                // The instruction takes its first factor as unsigned. So 128 is added to `y`, and
                // the excess, which is the same for every `y`, is taken off at the end.
                if bits == 8 {
                    sums = _mm512_dpbusd_epi32(sums, _mm512_xor_si512(y, sign), x);
                    excess = _mm512_dpbusd_epi32(excess, sign, x);
                } else {
                    sums = _mm512_dpbusd_epi32(sums, x, y);
                }
            }
            _mm512_cvtepi32_ps(_mm512_sub_epi32(sums, excess))
        }
    }
}
