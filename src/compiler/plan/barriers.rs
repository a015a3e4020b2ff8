//! Places the barriers between the dispatches of each segment.

use super::data::{Dispatch, Place, Segment};
use super::ranges::Hazards;

/// Puts a barrier before each dispatch that conflicts with one since the previous barrier.
/// It compares the final byte ranges, so it stays correct under fusion and memory reuse.
pub(super) fn place(dispatches: &mut [Dispatch], segments: &[Segment]) {
    for segment in segments {
        let mut hazards = Hazards::new();
        for Dispatch { bindings, barrier, .. } in &mut dispatches[segment.dispatches.clone()] {
            let accesses = || {
                bindings
                    .iter()
                    .filter(|binding| !matches!(binding.place, Place::Weight(_)))
                    .map(|binding| (binding.place, binding.bytes.clone(), binding.writes))
            };
            *barrier = hazards.first_free_wave(accesses()) > 0;
            if *barrier {
                hazards = Hazards::new();
            }
            hazards.record(accesses(), 0);
        }
    }
}
