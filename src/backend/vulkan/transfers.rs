//! Copies and fills, in batches that are short enough for one submission.

use super::commands::Recorder;
use super::memory::{Buffer, Region};

/// This takes about 100 ms over the slowest bus. In tests, small tensors need several batches.
pub(super) const BATCH_BYTES: u64 = if cfg!(test) { 64 << 10 } else { 64 << 20 };

#[derive(Clone, Copy)]
pub(super) enum Contents<'a> {
    /// What a buffer holds from this offset on.
    Copy(&'a Buffer, u64),
    Fill(u8),
}

/// Gives a range of a buffer new contents. Offsets and sizes are multiples of 4.
#[derive(Clone, Copy)]
pub(super) struct Transfer<'a> {
    pub to: &'a Buffer,
    pub offset: u64,
    pub bytes: u64,
    pub contents: Contents<'a>,
}

impl<'a> Transfer<'a> {
    /// Gives all of a region new contents.
    pub fn to(region: &'a Region, contents: Contents<'a>) -> Self {
        Self { to: &region.buffer, offset: region.offset, bytes: region.bytes, contents }
    }

    pub fn record(&self, recorder: &Recorder) {
        let Self { to, offset, bytes, contents } = *self;
        match contents {
            Contents::Copy(from, start) => recorder.copy(from, start, to, offset, bytes),
            Contents::Fill(byte) => recorder.fill(to, offset, bytes, byte),
        }
    }
}

/// Groups independent transfers into at least one batch, and divides those that are too large.
pub(super) fn batches<'a>(
    transfers: impl IntoIterator<Item = Transfer<'a>>,
) -> Vec<Vec<Transfer<'a>>> {
    let (mut batches, mut open, mut room) = (Vec::new(), Vec::new(), BATCH_BYTES);
    for mut rest in transfers {
        while rest.bytes > 0 {
            if room == 0 {
                batches.push(std::mem::take(&mut open));
                room = BATCH_BYTES;
            }
            let bytes = rest.bytes.min(room);
            open.push(Transfer { bytes, ..rest });
            (rest.offset, rest.bytes, room) =
                (rest.offset + bytes, rest.bytes - bytes, room - bytes);
            if let Contents::Copy(_, start) = &mut rest.contents {
                *start += bytes;
            }
        }
    }
    batches.push(open);
    batches
}
