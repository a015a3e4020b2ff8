//! Bookkeeping by byte range, which ordering, barriers and the verifier all do.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::ops::Range;

/// A value for every byte of a memory, stored as runs. Each entry holds until the next.
#[derive(Debug, Default)]
pub(super) struct RangeMap<T>(BTreeMap<u64, T>);

impl<T: Copy + Default + PartialEq> RangeMap<T> {
    fn at(&self, byte: u64) -> T {
        self.0.range(..=byte).next_back().map_or_else(T::default, |(_, value)| *value)
    }

    /// The start and value of each run within `range`.
    pub fn runs(&self, range: &Range<u64>) -> impl Iterator<Item = (u64, T)> + '_ {
        let later = self.0.range(range.start + 1..range.end).map(|(start, value)| (*start, *value));
        std::iter::once((range.start, self.at(range.start))).chain(later)
    }

    pub fn update(&mut self, range: &Range<u64>, change: impl Fn(T) -> T) {
        for edge in [range.end, range.start] {
            self.0.insert(edge, self.at(edge));
        }
        // Equal neighbours merge, which keeps the map as small as what it describes.
        let mut previous = None;
        let repeats = self.0.extract_if(range.clone(), |_, value| {
            *value = change(*value);
            previous.replace(*value) == Some(*value)
        });
        repeats.for_each(drop);
    }
}

/// The first wave in which a byte may be read, and written.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Free {
    read: usize,
    write: usize,
}

/// Tracks which accesses conflict: those to the same bytes, unless both only read. Accesses in
/// one wave run at the same time, and a barrier separates waves.
pub(super) struct Hazards<Memory>(HashMap<Memory, RangeMap<Free>>);

impl<Memory: Copy + Eq + Hash> Hazards<Memory> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// The first wave after all recorded accesses that these conflict with.
    pub fn first_free_wave(
        &self,
        accesses: impl Iterator<Item = (Memory, Range<u64>, bool)>,
    ) -> usize {
        let wave = |(memory, bytes, writes): (Memory, Range<u64>, bool)| {
            let runs = self.0.get(&memory)?.runs(&bytes);
            runs.map(|(_, free)| if writes { free.write } else { free.read }).max()
        };
        accesses.filter_map(wave).max().unwrap_or(0)
    }

    pub fn record(
        &mut self,
        accesses: impl Iterator<Item = (Memory, Range<u64>, bool)>,
        wave: usize,
    ) {
        for (memory, bytes, writes) in accesses {
            self.0.entry(memory).or_default().update(&bytes, |free| Free {
                read: if writes { free.read.max(wave + 1) } else { free.read },
                write: free.write.max(wave + 1),
            });
        }
    }
}
