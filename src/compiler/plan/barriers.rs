//! Places the barriers between the dispatches of each segment.

use super::data::{Dispatch, Place, Segment};
use super::ranges::Hazards;

/// Puts a barrier before each dispatch that conflicts with one since the previous barrier.
/// It compares the final byte ranges, so it stays correct under fusion and memory reuse.
pub(super) fn place(dispatches: &mut [Dispatch], segments: &[Segment]) {
    let mut hazards = Hazards::default();
    for segment in segments {
        hazards.clear();
        for Dispatch { bindings, barrier, .. } in &mut dispatches[segment.dispatches.clone()] {
            let accesses = || {
                bindings.iter().filter_map(|binding| {
                    let memory = match binding.place {
                        Place::Weight(_) => return None,
                        Place::Buffer(index) => 2 * index,
                        Place::State(index) => 2 * index + 1,
                    };
                    Some((memory, binding.bytes.clone(), binding.writes))
                })
            };
            *barrier = hazards.first_free_wave(accesses()) > 0;
            if *barrier {
                hazards.clear();
            }
            hazards.record(accesses(), 0);
        }
    }
}
