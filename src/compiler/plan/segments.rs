//! Turns ordered launches into dispatches, and those into submissions with barriers.

use super::ranges::Hazards;
use super::{Binding, Cost, Dispatch, Place, Segment};
use crate::compiler::lower::Launch;
use crate::limits::Limits;
use crate::options::Options;

pub(super) fn estimated_ms(cost: Cost, limits: &Limits) -> f64 {
    1e3 * (cost.flops / limits.flops_per_second).max(cost.bytes / limits.bytes_per_second)
}

/// The dispatches of one launch: several if it would outlast a segment or overflow a grid.
pub(super) fn dispatches<'a>(
    launch: &'a Launch,
    bindings: Vec<Binding>,
    limits: &'a Limits,
    options: &Options,
) -> impl Iterator<Item = Dispatch> + 'a {
    let in_time =
        f64::from(launch.groups) * options.max_segment_ms / estimated_ms(launch.cost, limits);
    let most = (in_time as u32).clamp(1, limits.max_workgroups.saturating_pow(3));
    let each = launch.groups.div_ceil(launch.groups.div_ceil(most));
    (0..launch.groups).step_by(each as usize).map(move |start| {
        let count = each.min(launch.groups - start);
        let share = f64::from(count) / f64::from(launch.groups);
        Dispatch {
            label: launch.label.clone(),
            fusions: launch.fusions.clone(),
            pipeline: launch.pipeline,
            bindings: bindings.clone(),
            groups: start..start + count,
            grid: grid(count, limits.max_workgroups),
            barrier: false,
            cost: Cost { flops: launch.cost.flops * share, bytes: launch.cost.bytes * share },
            tunable: launch.tunable.clone(),
        }
    })
}

/// A grid of at least `count` workgroups, with few to spare.
pub(super) fn grid(count: u32, max_extent: u32) -> [u32; 3] {
    let z = count.div_ceil(max_extent).div_ceil(max_extent);
    let y = count.div_ceil(z).div_ceil(max_extent);
    [count.div_ceil(y * z), y, z]
}

/// Fills each segment until one of its bounds stops it.
pub(super) fn cut(dispatches: &[Dispatch], limits: &Limits, options: &Options) -> Vec<Segment> {
    let mut segments: Vec<Segment> = Vec::new();
    for (index, dispatch) in dispatches.iter().enumerate() {
        let ms = estimated_ms(dispatch.cost, limits);
        match segments.last_mut() {
            Some(open)
                if open.dispatches.len() < options.max_segment_dispatches
                    && open.estimated_ms + ms <= options.max_segment_ms =>
            {
                open.dispatches.end += 1;
                open.estimated_ms += ms;
            }
            _ => segments.push(Segment { dispatches: index..index + 1, estimated_ms: ms }),
        }
    }
    segments
}

/// Puts a barrier before each dispatch whose bytes conflict with those of one since the last.
/// It looks at real places only, so neither fusion nor the reuse of memory can mislead it.
pub(super) fn place_barriers(dispatches: &mut [Dispatch], segments: &[Segment]) {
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
