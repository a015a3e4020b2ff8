//! Reorders the bits within blocks, in any way, at the speed of a few copies.

use std::collections::BTreeMap;

/// Each step is taken in this many blocks at once, which the compiler turns into SIMD.
const LANES: usize = 32;

/// The bits of word `from` that one rotation brings to their places `mask` in word `to`.
#[derive(Clone, Copy)]
struct Step {
    from: usize,
    to: usize,
    rotation: u32,
    mask: u32,
}

pub(super) struct Shuffle {
    block_bytes: usize,
    steps: Vec<Step>,
}

impl Shuffle {
    /// Bit `i` of a block becomes what bit `sources[i]` was.
    pub fn new(sources: &[usize]) -> Self {
        let mut masks = BTreeMap::new();
        for (to, from) in sources.iter().enumerate() {
            let rotation = (to.wrapping_sub(*from) % 32) as u32;
            *masks.entry((from / 32, to / 32, rotation)).or_insert(0) |= 1 << (to % 32);
        }
        let step = |((from, to, rotation), mask)| Step { from, to, rotation, mask };
        Self { block_bytes: sources.len() / 8, steps: masks.into_iter().map(step).collect() }
    }

    pub fn inverse(&self) -> Self {
        let back = |&Step { from, to, rotation, mask }: &Step| Step {
            from: to,
            to: from,
            rotation: (32 - rotation) % 32,
            mask: mask.rotate_right(rotation),
        };
        Self { block_bytes: self.block_bytes, steps: self.steps.iter().map(back).collect() }
    }

    pub fn apply(&self, blocks: &mut [u8]) {
        let mut old = vec![[0; LANES]; self.block_bytes.div_ceil(4)];
        let mut new = old.clone();
        for batch in blocks.chunks_mut(LANES * self.block_bytes) {
            for (lane, block) in (0..LANES).zip(batch.chunks_exact(self.block_bytes)) {
                let (words, rest) = block.as_chunks();
                for (old, word) in old.iter_mut().zip(words) {
                    old[lane] = u32::from_le_bytes(*word);
                }
                if let Some(old) = old.get_mut(words.len()) {
                    old[lane] = rest.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
                }
            }
            new.fill([0; LANES]);
            for &Step { from, to, rotation, mask } in &self.steps {
                for (new, old) in new[to].iter_mut().zip(old[from]) {
                    *new |= old.rotate_left(rotation) & mask;
                }
            }
            for (lane, block) in (0..LANES).zip(batch.chunks_exact_mut(self.block_bytes)) {
                let (words, rest) = block.as_chunks_mut();
                for (word, new) in words.iter_mut().zip(&new) {
                    *word = new[lane].to_le_bytes();
                }
                for (byte, new) in rest.iter_mut().zip(new[new.len() - 1][lane].to_le_bytes()) {
                    *byte = new;
                }
            }
        }
    }
}
