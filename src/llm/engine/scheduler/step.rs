//! What one pass through a model computes.

use std::ops::Range;

use super::cache::Rules;
use super::sequence::Sequence;
use crate::llm::engine::images::ImagePart;
use crate::llm::step::{Output, PADDING, PAGE, Slot};

/// The tokens of one sequence in a step.
#[derive(Clone, Copy, Debug)]
pub(in crate::llm::engine) struct Chunk {
    /// Its sequence's place among the running ones.
    pub index: usize,
    pub start: usize,
    pub len: usize,
    /// How many of its tokens, counted from the last, are wanted.
    pub rows: usize,
    /// How many, counted likewise, are drafts.
    pub drafts: usize,
}

impl Chunk {
    pub fn tokens(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// A copy of the recurrent state from one row to another.
#[derive(Clone, Copy, Debug)]
pub(in crate::llm::engine) struct StateCopy {
    pub from: usize,
    pub to: usize,
}

pub(in crate::llm::engine) struct Step {
    pub output: Output,
    /// In the order of the slots. Those of one token come first.
    pub chunks: Vec<Chunk>,
    pub slots: Vec<Slot>,
    /// The pages of the chunks' sequences, end to end.
    pub table: Vec<i32>,
    /// The same in the window's pool, if there is one, and each slot's cell there.
    pub window_table: Vec<i32>,
    pub window_cells: Vec<i32>,
    pub images: Vec<ImagePart>,
    /// For an MTP layer: see [`port::PREVIOUS`](crate::llm::step::port::PREVIOUS).
    pub previous: Vec<f32>,
    /// The snapshots that sequences start from, which are copied before the step.
    pub restores: Vec<StateCopy>,
    /// The copies that come after those, for the case that a draft is rejected.
    pub backups: Vec<StateCopy>,
}

impl Step {
    pub fn new(output: Output) -> Self {
        let (chunks, slots, table, window_table, window_cells) = Default::default();
        let (images, previous, restores, backups) = Default::default();
        Self {
            output,
            chunks,
            slots,
            table,
            window_table,
            window_cells,
            images,
            previous,
            restores,
            backups,
        }
    }

    /// Appends a chunk of a sequence. With no pool, its cells are the step's own. Each slot gets
    /// the token that lies `shift` places after it.
    pub fn push<J>(&mut self, chunk: Chunk, sequence: &Sequence<J>, rules: &Rules, shift: usize) {
        let Sequence { ref tokens, ref images, ref pages, seat, .. } = *sequence;
        let (is_paged, end) = (rules.pages.is_some(), chunk.tokens().end);
        let first = if is_paged { self.table.len() * PAGE } else { self.slots.len() };
        let cell_in = |page: usize, index: usize| page * PAGE + index % PAGE;
        self.chunks.push(chunk);
        self.images.extend(images.parts(chunk.tokens(), self.slots.len()));
        self.table.extend(pages[..rules.pages_for(end)].iter().map(|&page| page as i32));
        if rules.window.is_some() {
            let or_padding = |found: Option<usize>| found.map_or(PADDING, |it| it as i32);
            let cell = |index| Some(cell_in(sequence.window_page(index / PAGE)?, index));
            let pages = (0..rules.pages_for(end)).map(|at| sequence.window_page(at));
            self.window_table.extend(pages.map(or_padding));
            self.window_cells.extend(chunk.tokens().map(cell).map(or_padding));
        }
        self.slots.extend(chunk.tokens().map(|index| {
            let (cell, seen) = match is_paged {
                true => (cell_in(pages[index / PAGE], index), index + 1),
                false => (first + index, end),
            };
            Slot {
                token: sequence.token(index + shift) as i32,
                position: if rules.has_grid { images.grid_position(index) } else { index } as i32,
                sequence: seat as i32,
                cell: cell as i32,
                sees: [first as i32, (first + seen) as i32],
                length: tokens.len() as i32,
                is_wanted: index + chunk.rows >= end,
            }
        }));
    }

    /// Each chunk with its rows of the output, which has either all tokens or the wanted ones.
    pub fn rows(&self, has_all: bool) -> impl Iterator<Item = (Chunk, Range<usize>)> {
        self.chunks.iter().scan(0, move |end, &chunk| {
            *end += if has_all { chunk.len } else { chunk.rows };
            Some((chunk, *end - chunk.rows..*end))
        })
    }
}
