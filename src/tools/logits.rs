//! Writes a sequence's logits for NumPy.

use std::path::Path;

use crate::error::Result;
use crate::formats::AtomicFile;
use crate::llm::{Logits, Session};

/// Feeds `tokens`, `batch` at a time, and writes an f32 `(tokens, vocabulary)` `.npy` file.
pub fn write_npy(session: &mut Session, tokens: &[u32], batch: usize, path: &Path) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.write(&npy_header(tokens.len(), session.model().vocabulary()))?;
    session.expect_length(0, session.tokens(0)?.len() + tokens.len())?;
    for step in tokens.chunks(batch) {
        file.write(bytemuck::cast_slice(session.feed(step, Logits::All)?))?;
    }
    file.commit()
}

fn npy_header(rows: usize, columns: usize) -> Vec<u8> {
    // With the magic, the version and this length, the data starts at byte 128.
    const LEN: u16 = 118;
    let fields =
        format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns})}}");
    let padded = format!("{fields:<width$}\n", width = usize::from(LEN) - 1);
    [b"\x93NUMPY\x01\x00", &LEN.to_le_bytes()[..], padded.as_bytes()].concat()
}
