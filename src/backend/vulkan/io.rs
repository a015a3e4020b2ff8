//! A program's inputs and outputs: the host's access to them, and the transfers around each run.

use std::ops::Range;
use std::sync::{Arc, PoisonError};

use rayon::prelude::*;

use super::arena::HostBuffer;
use super::instance::lock;
use super::linked::Linked;
use super::memory::Region;
use super::program::Program;
use super::transfers::{Contents, Transfer};
use crate::compiler::plan::{BufferKind, PortShard, Shard};
use crate::dtype::planar;
use crate::error::{Error, Result};

/// One core takes milliseconds to copy the logits of a few dozen tokens, so several share that.
const COPY_TASK_BYTES: usize = 1 << 20;

impl Program {
    /// Fills an input from GGUF's layout. Waits for a run in flight first.
    pub fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        self.wait_until_idle()?;
        for port @ PortShard { shard, buffer, offset } in
            self.linked.plan.inputs[input].filled_shards()
        {
            let Shard { info, gguf, .. } = shard;
            let host = self.linked.memory.host[*buffer].as_ref().ok_or_else(|| unmapped(port))?;
            lock(&host.mapped).write(*offset..offset + shard.bytes(), |to| {
                // Kernels may load the padding after an input.
                let (to, padding) = to.split_at_mut((range(port).end - offset) as usize);
                padding.fill(0);
                planar::pack(info.dtype, info.shape.row_len(), &bytes[gguf.clone()], to);
            })?;
        }
        Ok(())
    }

    /// Reads an output into GGUF's layout. Waits for a run in flight first.
    pub fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        self.wait_until_idle()?;
        for port @ PortShard { shard, buffer, .. } in
            self.linked.plan.outputs[output].filled_shards()
        {
            let Shard { info, gguf, .. } = shard;
            let host = self.linked.memory.host[*buffer].as_ref().ok_or_else(|| unmapped(port))?;
            let mapped = lock(&host.mapped);
            let from = mapped.read(range(port))?;
            let to = &mut bytes[gguf.clone()];
            // A thread of the pool could take up other work that waits for this lock.
            let is_in_pool = || rayon::current_thread_index().is_some();
            if info.dtype.is_quantized() || to.len() < 4 * COPY_TASK_BYTES || is_in_pool() {
                planar::unpack(info.dtype, info.shape.row_len(), from, to);
            } else {
                let tasks =
                    to.par_chunks_mut(COPY_TASK_BYTES).zip(from.par_chunks(COPY_TASK_BYTES));
                tasks.for_each(|(to, from)| to.copy_from_slice(&from[..to.len()]));
            }
        }
        Ok(())
    }

    /// An output where it lies, if that is one piece of this program's own, in GGUF's layout.
    pub fn view(&mut self, output: usize) -> Result<Option<&[u8]>> {
        self.wait_until_idle()?;
        let Linked { plan, memory, .. } = &mut self.linked;
        let [port] = &plan.outputs[output].shards[..] else { return Ok(None) };
        if port.shard.gguf.is_empty() || port.shard.info.dtype.is_quantized() {
            return Ok(None);
        }
        let own = memory.host[port.buffer].as_mut().and_then(|host| Arc::get_mut(&mut host.mapped));
        let mapped = own.map(|mapped| mapped.get_mut().unwrap_or_else(PoisonError::into_inner));
        mapped.map(|mapped| mapped.read(range(port))).transpose()
    }
}

impl Linked {
    /// The transfers before a run's first dispatch.
    pub fn transfers_before(&self) -> Vec<Transfer<'_>> {
        let transfers = self.buffers().filter_map(|(kind, region, staging)| {
            let contents = match (kind, staging) {
                (BufferKind::Inputs, Some(staging)) => Contents::Copy(&staging.buffer, 0),
                (BufferKind::Counters, _) => Contents::Fill(0),
                _ => return None,
            };
            Some(Transfer::to(region, contents))
        });
        self.poison_fills().chain(transfers).collect()
    }

    /// The transfers after a run's last dispatch.
    pub fn transfers_after(&self) -> Vec<Transfer<'_>> {
        let transfers = self.buffers().filter_map(|(kind, region, staging)| {
            let to = &staging.filter(|_| *kind == BufferKind::Outputs)?.buffer;
            let contents = Contents::Copy(&region.buffer, 0);
            Some(Transfer { to, offset: 0, bytes: region.bytes, contents })
        });
        transfers.chain(self.guard_copies()).collect()
    }

    /// Each of the plan's buffers, with its staging buffer if it has one.
    fn buffers(&self) -> impl Iterator<Item = (&BufferKind, &Region, Option<&HostBuffer>)> {
        let memory = self.memory.buffers.iter().zip(&self.memory.host);
        self.plan.buffers.iter().zip(memory).map(|(buffer, (region, host))| {
            let staging = host.as_ref().filter(|host| !Arc::ptr_eq(&host.buffer, &region.buffer));
            (&buffer.kind, region, staging)
        })
    }
}

fn range(PortShard { shard: Shard { info, .. }, offset, .. }: &PortShard) -> Range<u64> {
    let row = planar::row_bytes(info.dtype, info.shape.row_len());
    *offset..offset + (info.shape.rows() * row) as u64
}

fn unmapped(port: &PortShard) -> Error {
    Error::Internal(format!("{} is in a buffer that the host cannot reach", port.shard.info))
}
