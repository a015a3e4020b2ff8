//! Copies of recurrent states. A state cannot go back, so a prefix is reused only up to one.

use std::ops::Range;

use super::pool::Prefix;

/// The rows of the state tensors that no running sequence uses.
pub(super) struct Snapshots {
    free: Vec<usize>,
    /// The text that each row has read, the least recently used first.
    kept: Vec<(Prefix, usize)>,
}

impl Snapshots {
    pub fn new(rows: Range<usize>) -> Self {
        Self { free: rows.collect(), kept: Vec::new() }
    }

    pub fn has(&self, prefix: Prefix) -> bool {
        self.kept.iter().any(|&(text, _)| text == prefix)
    }

    /// The row with the state after this text. It counts as a use.
    pub fn find(&mut self, prefix: Prefix) -> Option<usize> {
        let row = self.take(prefix)?;
        self.kept.push((prefix, row));
        Some(row)
    }

    /// The row to copy the state after this text to, unless one has it already.
    pub fn add(&mut self, prefix: Prefix) -> Option<usize> {
        if self.find(prefix).is_some() {
            return None;
        }
        let row = self.free.pop().or_else(|| self.take(self.kept.first()?.0))?;
        self.kept.push((prefix, row));
        Some(row)
    }

    pub fn forget(&mut self, prefix: Prefix) {
        let row = self.take(prefix);
        self.free.extend(row);
    }

    fn take(&mut self, prefix: Prefix) -> Option<usize> {
        let index = self.kept.iter().position(|&(text, _)| text == prefix)?;
        Some(self.kept.remove(index).1)
    }
}
