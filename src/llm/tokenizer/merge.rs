//! Byte-pair merging, as byte-level BPE and SentencePiece share it.
//!
//! A text starts as single characters. The adjacent pair of the lowest rank (the leftmost, among
//! equals) is joined, until no pair has a rank. A heap of pairs makes that O(n log n).

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The buffers of the algorithm, kept from one word to the next.
#[derive(Default)]
pub(super) struct Merger {
    symbols: Vec<Symbol>,
    pairs: BinaryHeap<Reverse<Pair>>,
}

/// A range of the text, in a linked list. One that was joined to its left neighbour is empty.
#[derive(Clone, Copy)]
struct Symbol {
    start: usize,
    end: usize,
    previous: Option<usize>,
    next: usize,
}

/// The symbol `left` and its right neighbour, which ended at `end` when the pair was ranked.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    rank: u32,
    left: usize,
    end: usize,
}

impl Merger {
    /// The parts of `text` after merging. `rank` gets a pair's text and the length of its left half.
    pub fn merge<'a>(
        &mut self,
        text: &'a str,
        mut rank: impl FnMut(&str, usize) -> Option<u32>,
    ) -> impl Iterator<Item = &'a str> {
        let Self { symbols, pairs } = self;
        symbols.clear();
        symbols.extend(text.char_indices().enumerate().map(|(index, (start, c))| Symbol {
            start,
            end: start + c.len_utf8(),
            previous: index.checked_sub(1),
            next: index + 1,
        }));
        let mut pair_at = |symbols: &[Symbol], left: usize| {
            let Symbol { start, end: middle, next, .. } = symbols[left];
            let end = symbols.get(next)?.end;
            Some(Reverse(Pair { rank: rank(&text[start..end], middle - start)?, left, end }))
        };

        pairs.extend((0..symbols.len()).filter_map(|left| pair_at(symbols, left)));
        while let Some(Reverse(Pair { left, end, .. })) = pairs.pop() {
            let Symbol { start, end: middle, previous, next: right } = symbols[left];
            let is_current = start < middle && symbols.get(right).is_some_and(|s| s.end == end);
            if !is_current {
                continue;
            }
            let after = symbols[right].next;
            symbols[left] = Symbol { start, end, previous, next: after };
            symbols[right].start = end;
            if let Some(after) = symbols.get_mut(after) {
                after.previous = Some(left);
            }
            pairs.extend(previous.and_then(|previous| pair_at(symbols, previous)));
            pairs.extend(pair_at(symbols, left));
        }
        symbols.iter().filter(|s| s.start < s.end).map(move |s| &text[s.start..s.end])
    }
}
