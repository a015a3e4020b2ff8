//! Writes, copies and reads of any bytes, of which many share a submission.

use std::ops::Range;
use std::sync::Arc;

use super::choice::Usage;
use super::commands::{BarrierScope, Commands};
use super::context::Context;
use super::memory::{Buffer, Mapped, Region};
use super::transfers::BATCH_BYTES;
use crate::error::Result;

/// The most that passes through staging memory at a time, unless one piece is larger.
pub(crate) const STAGING_BYTES: usize = if cfg!(test) { 64 << 10 } else { 8 << 20 };

/// Bounds the search for conflicts.
const MAX_MOVES: usize = 1024;

/// Moves take effect in the order of the calls. The host fills one batch while the other runs.
pub(crate) struct Mover {
    /// Declared first, because its command buffers must drop before what they use.
    commands: Commands,
    batches: [Batch; 2],
    open: usize,
    context: Arc<Context>,
}

struct Batch {
    staging: Mapped,
    staged_bytes: u64,
    moved_bytes: u64,
    /// They keep their buffers alive until the batch has run.
    moves: Vec<Move>,
}

struct Move {
    from: Source,
    to: Span,
    /// Whether it conflicts with a move since the last barrier.
    waits: bool,
}

enum Source {
    Copy(Span),
    Fill(u8),
}

struct Span(Arc<Buffer>, Range<u64>);

impl Span {
    fn of(region: &Region, offset: u64, bytes: u64) -> Self {
        Self(region.buffer.clone(), region.offset + offset..region.offset + offset + bytes)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.0.raw == other.0.raw && self.1.start < other.1.end && other.1.start < self.1.end
    }
}

impl Move {
    fn touches(&self, span: &Span) -> bool {
        self.to.overlaps(span) || matches!(&self.from, Source::Copy(from) if from.overlaps(span))
    }
}

impl Mover {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let batch = || -> Result<_> {
            let staging = Mapped::new(context, STAGING_BYTES as u64, Usage::Host)?;
            Ok(Batch { staging, staged_bytes: 0, moved_bytes: 0, moves: Vec::new() })
        };
        let (commands, batches) = (Commands::new(context, 2)?, [batch()?, batch()?]);
        Ok(Self { commands, batches, open: 0, context: context.clone() })
    }

    /// Writes the `bytes` that `produce` fills in.
    pub fn write(
        &mut self,
        to: &Region,
        offset: u64,
        bytes: u64,
        produce: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let from = self.stage(bytes)?;
        self.batches[self.open].staging.write(from.1.clone(), produce)?;
        self.push(Source::Copy(from), Span::of(to, offset, bytes));
        Ok(())
    }

    /// Submits all moves and this one, waits, and shows the bytes to `consume`.
    pub fn read(
        &mut self,
        from: &Region,
        offset: u64,
        bytes: u64,
        consume: impl FnOnce(&[u8]),
    ) -> Result<()> {
        let to = self.stage(bytes)?;
        let (batch, range) = (self.open, to.1.clone());
        self.push(Source::Copy(Span::of(from, offset, bytes)), to);
        self.wait()?;
        self.batches[batch].staging.read(range).map(consume)
    }

    /// The two ranges do not overlap.
    pub fn copy(&mut self, from: (&Region, u64), to: (&Region, u64), bytes: u64) -> Result<()> {
        self.in_pieces(bytes, |start, bytes| {
            let from = Span::of(from.0, from.1 + start, bytes);
            (Source::Copy(from), Span::of(to.0, to.1 + start, bytes))
        })
    }

    /// `offset` and `bytes` are multiples of 4.
    pub fn fill(&mut self, to: &Region, offset: u64, bytes: u64, byte: u8) -> Result<()> {
        self.in_pieces(bytes, |start, bytes| {
            (Source::Fill(byte), Span::of(to, offset + start, bytes))
        })
    }

    /// Queues the open batch, and opens the other once that has run.
    pub fn submit(&mut self) -> Result<()> {
        let moves = &self.batches[self.open].moves;
        if moves.is_empty() {
            return Ok(());
        }
        self.commands.record(self.open, "transfers".to_owned(), |recorder| {
            for Move { from, to: Span(to, range), waits } in moves {
                if *waits {
                    recorder.barrier(BarrierScope::device(), BarrierScope::COPIES);
                }
                let (offset, bytes) = (range.start, range.end - range.start);
                match from {
                    Source::Copy(from) => recorder.copy(&from.0, from.1.start, to, offset, bytes),
                    Source::Fill(byte) => recorder.fill(to, offset, bytes, *byte),
                }
            }
            recorder.barrier(BarrierScope::COPIES, BarrierScope::HOST);
        })?;
        self.commands.submit(self.open)?;
        self.commands.wait(1 - self.open, self.context.queue.polling_deadline())?;
        self.open = 1 - self.open;
        let batch = &mut self.batches[self.open];
        batch.moves.clear();
        (batch.staged_bytes, batch.moved_bytes) = (0, 0);
        Ok(())
    }

    /// Submits all moves, waits for them, and lets go of their buffers.
    pub fn wait(&mut self) -> Result<()> {
        self.submit()?;
        self.commands.wait_for_all()?;
        self.batches.iter_mut().for_each(|batch| batch.moves.clear());
        Ok(())
    }

    fn in_pieces(&mut self, bytes: u64, piece: impl Fn(u64, u64) -> (Source, Span)) -> Result<()> {
        for start in (0..bytes).step_by(BATCH_BYTES as usize) {
            let bytes = BATCH_BYTES.min(bytes - start);
            self.make_room(bytes, 0)?;
            let (from, to) = piece(start, bytes);
            self.push(from, to);
        }
        Ok(())
    }

    fn make_room(&mut self, moved: u64, staged: u64) -> Result<()> {
        let batch = &self.batches[self.open];
        let has_room = batch.moves.len() < MAX_MOVES
            && batch.moved_bytes + moved <= BATCH_BYTES
            && batch.staged_bytes + staged <= batch.staging.buffer.bytes;
        if has_room { Ok(()) } else { self.submit() }
    }

    /// Staging memory in a batch that has room for one more move.
    fn stage(&mut self, bytes: u64) -> Result<Span> {
        self.make_room(bytes, bytes)?;
        let batch = &mut self.batches[self.open];
        if bytes > batch.staging.buffer.bytes {
            batch.staging = Mapped::new(&self.context, bytes, Usage::Host)?;
        }
        let start = batch.staged_bytes;
        batch.staged_bytes = (start + bytes).next_multiple_of(16);
        Ok(Span(batch.staging.buffer.clone(), start..start + bytes))
    }

    fn push(&mut self, from: Source, to: Span) {
        let batch = &mut self.batches[self.open];
        let mut new = Move { from, to, waits: true };
        if let Some(barrier) = batch.moves.iter().rposition(|it| it.waits) {
            let conflicts = |old: &Move| old.touches(&new.to) || new.touches(&old.to);
            new.waits = batch.moves[barrier..].iter().any(conflicts);
        }
        batch.moved_bytes += new.to.1.end - new.to.1.start;
        batch.moves.push(new);
    }
}
