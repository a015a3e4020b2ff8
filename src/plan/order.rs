//! Sorts launches into waves. Those in one wave are independent, and need no barrier between them.

use super::memory::Tensors;
use super::ranges::Hazards;
use crate::lower::Launch;

/// Each launch's wave. There are as few as the longest chain of dependencies allows.
pub(super) fn waves(launches: &[Launch], tensors: &Tensors) -> Vec<usize> {
    let mut hazards = Hazards::new();
    let mut waves = Vec::with_capacity(launches.len());
    for launch in launches {
        let wave = hazards.first_free_wave(tensors.accesses(launch));
        hazards.record(tensors.accesses(launch), wave);
        waves.push(wave);
    }

    // A launch that makes more than it consumes waits until it is needed, or a wide graph would
    // hold all such results at once. This is the same walk, with time running backwards.
    let last = waves.iter().copied().max().unwrap_or(0);
    let mut hazards = Hazards::new();
    for (launch, wave) in launches.iter().zip(&mut waves).rev() {
        let arena_bytes = |writes: bool| -> u64 {
            let accesses = tensors.accesses(launch).filter(|access| access.2 == writes);
            accesses
                .filter(|access| tensors.is_transient(access.0))
                .map(|(_, bytes, _)| bytes.end - bytes.start)
                .sum()
        };
        if arena_bytes(true) > arena_bytes(false) {
            *wave = last - hazards.first_free_wave(tensors.accesses(launch));
        }
        hazards.record(tensors.accesses(launch), last - *wave);
    }
    waves
}
