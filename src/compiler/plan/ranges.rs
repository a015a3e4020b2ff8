//! Maps from byte ranges to values, for ordering, barriers and the verifier.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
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
    fn at(&self, byte: u64) -> T {
        match &self.only {
            Some((range, value)) => range.contains(&byte).then_some(*value),
            None => self.edges.range(..=byte).next_back().map(|(_, value)| *value),
        }
        .unwrap_or_default()
    }

    /// Visits each run within `range`, in order.
    pub fn for_each_run(&self, range: &Range<u64>, mut visit: impl FnMut(Range<u64>, T)) {
        let (mut start, mut value) = (range.start, self.at(range.start));
        let mut cross = |edge: u64, next: T| {
            if start < edge && edge < range.end {
                visit(start..edge, value);
                (start, value) = (edge, next);
            }
        };
        match &self.only {
            Some((only, value)) => {
                cross(only.start, *value);
                cross(only.end, T::default());
            }
            None => self.edges.range(range.clone()).for_each(|(edge, next)| cross(*edge, *next)),
        }
        visit(start..range.end, value);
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
        for edge in [range.end, range.start] {
            self.edges.insert(edge, self.at(edge));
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
pub(super) struct Hazards<Memory>(Map<Memory, RangeMap<FreeWaves>>);

impl<Memory: Copy + Eq + Hash> Hazards<Memory> {
    pub fn new() -> Self {
        Self(Map::default())
    }

    /// The first wave after all recorded accesses that these conflict with.
    pub fn first_free_wave(
        &self,
        accesses: impl Iterator<Item = (Memory, Range<u64>, bool)>,
    ) -> usize {
        let mut wave = 0;
        for (memory, bytes, writes) in accesses {
            if let Some(map) = self.0.get(&memory) {
                map.for_each_run(&bytes, |_, free| {
                    wave = wave.max(if writes { free.write } else { free.read });
                });
            }
        }
        wave
    }

    pub fn record(
        &mut self,
        accesses: impl Iterator<Item = (Memory, Range<u64>, bool)>,
        wave: usize,
    ) {
        for (memory, bytes, writes) in accesses {
            self.0.entry(memory).or_default().update(&bytes, |free| FreeWaves {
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
            map.for_each_run(&(start..start + len), |run, value| seen.extend(run.map(|i| (i, value))));
            let expected: Vec<_> = (start..start + len).map(|i| (i, array[i as usize])).collect();
            prop_assert_eq!(seen, expected);
        }
    }
}
