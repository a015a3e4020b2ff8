//! A best-fit allocator over a growing list of buffers.

use std::collections::{BTreeMap, BTreeSet};

/// A buffer's number in its allocator, and an offset in it.
pub(super) type Address = (usize, u64);

pub(super) struct Allocator {
    max_buffer_bytes: u64,
    /// How much of each buffer was ever in use.
    used: Vec<u64>,
    holes: BTreeMap<Address, u64>,
    holes_by_size: BTreeSet<(u64, Address)>,
}

impl Allocator {
    pub fn new(max_buffer_bytes: u64) -> Self {
        Self {
            max_buffer_bytes,
            used: Vec::new(),
            holes: BTreeMap::new(),
            holes_by_size: BTreeSet::new(),
        }
    }

    /// Returns `None` if `bytes` exceeds the largest buffer.
    pub fn allocate(&mut self, bytes: u64) -> Option<Address> {
        (bytes <= self.max_buffer_bytes).then_some(())?;
        let (buffer, offset) = match self.holes_by_size.range((bytes, (0, 0))..).next() {
            Some(&(_, address)) => address,
            None => {
                self.used.push(0);
                self.add_hole((self.used.len() - 1, 0), self.max_buffer_bytes);
                (self.used.len() - 1, 0)
            }
        };
        let hole = self.take_hole((buffer, offset));
        self.add_hole((buffer, offset + bytes), hole - bytes);
        self.used[buffer] = self.used[buffer].max(offset + bytes);
        Some((buffer, offset))
    }

    pub fn free(&mut self, (buffer, offset): Address, bytes: u64) {
        let end = offset + bytes + self.take_hole((buffer, offset + bytes));
        let start = match self.holes.range((buffer, 0)..(buffer, offset)).next_back() {
            Some((&(_, start), len)) if start + len == offset => start,
            _ => offset,
        };
        self.take_hole((buffer, start));
        self.add_hole((buffer, start), end - start);
    }

    /// The size that each buffer needs.
    pub fn sizes(&self) -> &[u64] {
        &self.used
    }

    fn add_hole(&mut self, address: Address, bytes: u64) {
        if bytes > 0 {
            self.holes.insert(address, bytes);
            self.holes_by_size.insert((bytes, address));
        }
    }

    /// Removes the hole that starts here, and returns its size: 0 if there is none.
    fn take_hole(&mut self, address: Address) -> u64 {
        let bytes = self.holes.remove(&address).unwrap_or(0);
        self.holes_by_size.remove(&(bytes, address));
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge_and_a_full_buffer_starts_another() {
        let mut arena = Allocator::new(1000);
        let [a, b, c] = [300, 300, 300].map(|bytes| arena.allocate(bytes).unwrap());
        assert_eq!(arena.allocate(200), Some((1, 0)));
        arena.free(a, 300);
        arena.free(c, 300);
        arena.free(b, 300);
        assert_eq!(arena.allocate(1000), Some((0, 0)));
        assert_eq!(arena.allocate(1001), None);
        assert_eq!(arena.sizes(), [1000, 200]);
    }
}
