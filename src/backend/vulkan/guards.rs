//! `Options::guards`: poisons memory before a run, and checks the guard bytes after it.

use super::linked::Linked;
use super::transfers::{Contents, Transfer};
use crate::compiler::plan::{BufferKind, Guard};
use crate::error::{Error, Result};

/// A NaN in every float type.
const POISON: u8 = 0xff;

impl Linked {
    /// The fills that poison the arena and the outputs, if the plan has guards.
    pub fn poison_fills(&self) -> impl Iterator<Item = Transfer<'_>> {
        let buffers = self.plan.buffers.iter().zip(&self.memory.buffers);
        let is_poisoned = |kind: &BufferKind| {
            self.memory.guards.is_some() && matches!(kind, BufferKind::Arena | BufferKind::Outputs)
        };
        buffers
            .filter(move |(buffer, _)| is_poisoned(&buffer.kind))
            .map(|(_, region)| Transfer::to(region, Contents::Fill(POISON)))
    }

    /// The copies that bring the guards to the host, one after another.
    pub fn guard_copies(&self) -> Vec<Transfer<'_>> {
        let Some(host) = &self.memory.guards else { return Vec::new() };
        let mut end = 0;
        let copy = |Guard { buffer, bytes, .. }: &Guard| {
            let contents = Contents::Copy(&self.memory.buffers[*buffer].buffer, bytes.start);
            let (offset, bytes) = (end, bytes.end - bytes.start);
            end += bytes;
            Transfer { to: &host.buffer, offset, bytes, contents }
        };
        self.plan.guards.iter().map(copy).collect()
    }

    /// Fails if the latest run, which must be done, overwrote a guard.
    pub fn check_guards(&self) -> Result<()> {
        let Some(host) = &self.memory.guards else { return Ok(()) };
        let mut rest = host.read(0..host.buffer.bytes)?;
        for Guard { bytes: range, owner, .. } in &self.plan.guards {
            let bytes;
            (bytes, rest) = rest.split_at((range.end - range.start) as usize);
            if let Some(at) = bytes.iter().position(|&byte| byte != POISON) {
                let message =
                    format!("byte {at} of the guard at {range:?}, beside {owner}, was overwritten");
                return Err(Error::Internal(message));
            }
        }
        Ok(())
    }
}
