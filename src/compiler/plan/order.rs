//! Sorts launches into waves. Those in one wave are independent, and need no barrier between them.

use super::memory::Tensors;
use super::ranges::Hazards;
use crate::compiler::lower::Launch;

/// How far a launch may run ahead of the program order, in bytes of results. A wide graph needs
/// about this much more memory than if it ran in order. The extra barrier costs little compared
/// with writing so many bytes.
pub(super) const MAX_LEAD_BYTES: u64 = 64 << 20;

/// Each launch's wave. There are as few as dependencies and [`MAX_LEAD_BYTES`] allow.
pub(super) fn waves(launches: &[Launch], tensors: &Tensors) -> Vec<usize> {
    let mut hazards = Hazards::default();
    let mut waves = earliest_waves(launches, tensors, &mut hazards);

    // A launch whose outputs are larger than its inputs runs in the latest wave it can, to shorten
    // their lifetime. That wave is found like the earliest, with the launches in reverse.
    let last = waves.iter().copied().max().unwrap_or(0);
    hazards.clear();
    for (launch, wave) in launches.iter().zip(&mut waves).rev() {
        if arena_bytes(launch, tensors, true) > arena_bytes(launch, tensors, false) {
            *wave = last - hazards.first_free_wave(tensors.mutable_accesses(launch));
        }
        hazards.record(tensors.mutable_accesses(launch), last - *wave);
    }
    waves
}

fn earliest_waves(launches: &[Launch], tensors: &Tensors, hazards: &mut Hazards) -> Vec<usize> {
    let mut waves: Vec<usize> = Vec::with_capacity(launches.len());
    // The launches from `oldest` on write `lead` bytes. All before it are done by wave `floor`.
    let (mut oldest, mut lead, mut floor) = (0, 0, 0);
    for launch in launches {
        lead += arena_bytes(launch, tensors, true);
        while lead > MAX_LEAD_BYTES && oldest < waves.len() {
            lead -= arena_bytes(&launches[oldest], tensors, true);
            floor = floor.max(waves[oldest] + 1);
            oldest += 1;
        }
        let wave = hazards.first_free_wave(tensors.mutable_accesses(launch)).max(floor);
        hazards.record(tensors.mutable_accesses(launch), wave);
        waves.push(wave);
    }
    waves
}

/// How many bytes of the arena a launch writes, or if not `writes`, reads.
fn arena_bytes(launch: &Launch, tensors: &Tensors, writes: bool) -> u64 {
    let counted = tensors.accesses(launch).filter(|x| x.2 == writes && tensors.is_transient(x.0));
    counted.map(|(_, bytes, _)| bytes.end - bytes.start).sum()
}
