//! Maps from byte ranges to values, for ordering, barriers and the verifier.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use foldhash::fast::RandomState;

pub(super) type Map<Key, Value> = HashMap<Key, Value, RandomState>;

/// A value for every byte of a memory, stored as runs.
#[derive(Debug, Default)]
pub(super) struct RangeMap<T> {
    /// The range and its value, while only one range has been updated, as for most tensors.
    only: Option<(Range<u64>, T)>,
    /// Replaces `only` once a second range is updated. Each value holds up to the next key.
    edges: BTreeMap<u64, T>,
}

impl<T: Copy + Default + PartialEq> RangeMap<T> {
    /// Visits each run within `range`, from the last to the first.
    pub fn for_each_run(&self, range: &Range<u64>, mut visit: impl FnMut(Range<u64>, T)) {
        let mut end = range.end;
        // Returns whether the runs before this edge matter.
        let mut back_to = |edge: u64, value: T| {
            let start = edge.max(range.start);
            if start < end {
                visit(start..end, value);
                end = start;
            }
            end > range.start
        };
        let reaches_further = match &self.only {
            Some((only, value)) => back_to(only.end, T::default()) && back_to(only.start, *value),
            None => self.edges.range(..range.end).rev().all(|(edge, value)| back_to(*edge, *value)),
        };
        if reaches_further {
            back_to(0, T::default());
        }
    }

    pub fn update(&mut self, range: &Range<u64>, change: impl Fn(T) -> T) {
        if self.edges.is_empty() {
            let (only, value) = self.only.get_or_insert((range.clone(), T::default()));
            if only == range {
                *value = change(*value);
                return;
            }
            self.edges.extend([(only.start, *value), (only.end, T::default())]);
            self.only = None;
        }
        // One search finds the runs at both ends, which are cut there unless they start there.
        let mut runs = self.edges.range(..=range.end).rev().map(|(edge, value)| (*edge, *value));
        let last = runs.clone().next();
        let first = runs.find(|(edge, _)| *edge <= range.start);
        for (edge, run) in [(range.end, last), (range.start, first)] {
            if run.is_none_or(|(start, _)| start != edge) {
                self.edges.insert(edge, run.map_or_else(T::default, |(_, value)| value));
            }
        }
        // Equal neighbours merge, which keeps the map as small as what it describes.
        let mut previous = None;
        let repeats = self.edges.extract_if(range.clone(), |_, value| {
            *value = change(*value);
            previous.replace(*value) == Some(*value)
        });
        repeats.for_each(drop);
    }
}

/// The first wave in which a byte may be read, and the first in which it may be written.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct FreeWaves {
    read: usize,
    write: usize,
}

/// Tracks which accesses conflict: those to the same bytes, unless both only read. Accesses in
/// one wave run at the same time, and a barrier separates waves.
///
/// An access is the number of its memory, its bytes, and whether it writes.
#[derive(Default)]
pub(super) struct Hazards {
    /// For each memory, its position in `maps`.
    positions: Vec<Option<u32>>,
    maps: Vec<(usize, RangeMap<FreeWaves>)>,
}

impl Hazards {
    /// Forgets all accesses.
    pub fn clear(&mut self) {
        self.maps.drain(..).for_each(|(memory, _)| self.positions[memory] = None);
    }

    /// The first wave after all recorded accesses that these conflict with.
    pub fn first_free_wave(
        &self,
        accesses: impl Iterator<Item = (usize, Range<u64>, bool)>,
    ) -> usize {
        let mut wave = 0;
        for (memory, bytes, writes) in accesses {
            if let Some(&Some(position)) = self.positions.get(memory) {
                self.maps[position as usize].1.for_each_run(&bytes, |_, free| {
                    wave = wave.max(if writes { free.write } else { free.read });
                });
            }
        }
        wave
    }

    pub fn record(
        &mut self,
        accesses: impl Iterator<Item = (usize, Range<u64>, bool)>,
        wave: usize,
    ) {
        for (memory, bytes, writes) in accesses {
            if memory >= self.positions.len() {
                self.positions.resize(memory + 1, None);
            }
            let position = *self.positions[memory].get_or_insert_with(|| {
                self.maps.push((memory, RangeMap::default()));
                self.maps.len() as u32 - 1
            });
            self.maps[position as usize].1.update(&bytes, |free| FreeWaves {
                read: if writes { free.read.max(wave + 1) } else { free.read },
                write: free.write.max(wave + 1),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_range_map_is_like_an_array(
            updates in prop::collection::vec((0..6_u64, 1..4_u64, 0..3_u8), 0..6),
            (start, len) in (0..6_u64, 1..6_u64),
        ) {
            let (mut map, mut array) = (RangeMap::default(), [0_u8; 12]);
            for (start, len, least) in updates {
                map.update(&(start..start + len), |value: u8| value.max(least));
                (start..start + len).for_each(|i| array[i as usize] = array[i as usize].max(least));
            }
            let mut seen = Vec::new();
            map.for_each_run(&(start..start + len), |run, value| seen.extend(run.rev().map(|i| (i, value))));
            let expected: Vec<_> = (start..start + len).rev().map(|i| (i, array[i as usize])).collect();
            prop_assert_eq!(seen, expected);
        }
    }
}
