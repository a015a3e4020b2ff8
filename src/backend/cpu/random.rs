//! Philox4x32-10, from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3" (2011).

use rayon::slice::ParallelSliceMut;

use super::parallel;
use super::view::View;
use crate::error::Result;

const TILE: usize = 1024;

fn block(mut key: [u32; 2], mut words: [u32; 4]) -> [u32; 4] {
    for _ in 0..10 {
        let (a, b) = (0xD251_1F53 * u64::from(words[0]), 0xCD9E_8D57 * u64::from(words[2]));
        let (a_high, b_high) = ((a >> 32) as u32, (b >> 32) as u32);
        words = [b_high ^ words[1] ^ key[0], b as u32, a_high ^ words[3] ^ key[1], a as u32];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    words
}

pub(super) fn philox(seed: &View<'_>, word: u8, out: &mut [f32]) -> Result<()> {
    let [key @ .., low, high] = [0, 1, 2, 3].map(|i| seed.int(i).cast_unsigned());
    let first = u64::from(high) << 32 | u64::from(low);
    parallel::for_each(out.par_chunks_mut(TILE), 20 * TILE, 0, |tile, out, _: &mut [u8]| {
        for (i, value) in out.iter_mut().enumerate() {
            let counter = first.wrapping_add((tile * TILE + i) as u64);
            let words = block(key, [counter as u32, (counter >> 32) as u32, 0, 0]);
            *value = (words[usize::from(word)] >> 8) as f32 / 16_777_216.0;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    /// The authors' known answers.
    #[test]
    fn blocks_match_the_published_vectors() {
        assert_eq!(super::block([0; 2], [0; 4]), [0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8]);
        assert_eq!(
            super::block(
                [0xa4093822, 0x299f31d0],
                [0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344]
            ),
            [0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1]
        );
    }
}
