//! A recorded plan: its memory, and the running of it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ash::vk;

use super::choice::Usage;
use super::commands::Commands;
use super::context::{Context, Owned};
use super::instance::{failure, lock};
use super::memory::{Buffer, Mapped};
use super::pipelines::Pipelines;
use super::record::{Linked, Memory, POISON};
use super::tensors::Region;
use super::transfer::{self, Upload};
use crate::dtype::{DType, planar};
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::plan::{BufferKind, Plan, Port};

/// Inputs up to this size are written straight into device memory, which saves a copy in each run.
const DIRECT_INPUT_BYTES: u64 = 64 << 10;

/// How many segments a run that can be cancelled keeps queued, so that the device never idles.
const SEGMENTS_AHEAD: usize = 2;

/// Scratch memory for programs that take turns.
#[derive(Default)]
pub(crate) struct Arena(Mutex<Vec<Option<Region>>>);

impl Arena {
    /// Its buffer number `index`. One that is too small is replaced, and stays with its programs.
    fn region(
        &self,
        context: &Arc<Context>,
        index: usize,
        bytes: u64,
        limits: &Limits,
    ) -> Result<Region> {
        let mut regions = lock(&self.0);
        if regions.len() <= index {
            regions.resize(index + 1, None);
        }
        let region = match regions[index].take().filter(|region| region.bytes >= bytes) {
            Some(region) => region,
            None => {
                let _charge = Arc::new(context.reserve("the arena", bytes, limits)?);
                Region { buffer: Arc::new(Buffer::new(context, bytes)?), offset: 0, bytes, _charge }
            }
        };
        Ok(Region { bytes, ..regions[index].insert(region).clone() })
    }
}

/// The memory that a plan does not bring itself.
pub(crate) struct Operands<'a> {
    /// One for each of the plan's weights.
    pub weights: Vec<Region>,
    /// One for each of the plan's state tensors.
    pub state: Vec<Region>,
    /// The caller keeps the runs of its programs from being submitted at the same time.
    pub arena: &'a Arena,
}

/// The commands come first, because they must drop before what they use.
pub(crate) struct Program {
    commands: Commands,
    timed: Option<Timed>,
    linked: Linked,
    /// Whether work may be in flight.
    is_busy: bool,
}

struct Timed {
    commands: Commands,
    queries: Owned<vk::QueryPool>,
}

impl Program {
    pub fn new(
        context: &Arc<Context>,
        pipelines: &Pipelines,
        plan: Plan,
        operands: Operands,
        limits: &Limits,
    ) -> Result<Self> {
        let memory = allocate(context, &plan, operands, limits)?;
        let pipelines = pipelines.build(&plan, limits)?;
        let linked = Linked::new(context, plan, pipelines, memory)?;
        let commands = linked.record(None)?;
        context.check()?;
        Ok(Self { commands, timed: None, linked, is_busy: false })
    }

    pub fn plan(&self) -> &Plan {
        &self.linked.plan
    }

    /// Fills one of the plan's inputs from GGUF's layout.
    pub fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        self.settle()?;
        let port @ Port { info, buffer, .. } = &self.linked.plan.inputs[input];
        let mapped = self.linked.memory.mapped[*buffer].as_mut().ok_or_else(|| misplaced(port))?;
        mapped.write(range(port), |to| {
            planar::pack(info.dtype, info.shape.row_len(), bytes, to);
            Ok(())
        })
    }

    /// Reads one of the plan's outputs into GGUF's layout.
    pub fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        self.settle()?;
        let port @ Port { info, buffer, .. } = &self.linked.plan.outputs[output];
        let mapped = self.linked.memory.mapped[*buffer].as_ref().ok_or_else(|| misplaced(port))?;
        planar::unpack(info.dtype, info.shape.row_len(), mapped.read(range(port))?, bytes);
        Ok(())
    }

    /// Queues a run. Given `cancel`, it stays just ahead of the device, and stops and clears the
    /// flag if it finds it set.
    pub fn submit(&mut self, cancel: Option<&AtomicBool>) -> Result<()> {
        self.settle()?;
        self.is_busy = true;
        let poll_until = self.linked.context.queue.polling_deadline();
        for segment in 0..self.commands.len() {
            if let (Some(cancel), Some(old)) = (cancel, segment.checked_sub(SEGMENTS_AHEAD)) {
                self.commands.wait(old, poll_until)?;
                if cancel.swap(false, Ordering::Relaxed) {
                    return self.settle().and(Err(Error::Cancelled));
                }
            }
            self.commands.submit(segment)?;
        }
        Ok(())
    }

    /// Waits for the run that was submitted, and checks its guards.
    pub fn wait(&mut self) -> Result<()> {
        self.settle()?;
        let Some(copies) = &self.linked.memory.guards else { return Ok(()) };
        let mut rest = copies.read(0..copies.buffer.bytes)?;
        for guard in &self.plan().guards {
            let bytes;
            (bytes, rest) = rest.split_at((guard.bytes.end - guard.bytes.start) as usize);
            if let Some(at) = bytes.iter().position(|&byte| byte != POISON) {
                let (owner, range) = (&guard.owner, &guard.bytes);
                let message =
                    format!("byte {at} of the guard at {range:?}, beside {owner}, was overwritten");
                return Err(Error::Internal(message));
            }
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<()> {
        if self.is_busy {
            self.timed.as_mut().map_or(Ok(()), |timed| timed.commands.wait_for_all())?;
            self.commands.wait_for_all()?;
            self.is_busy = false;
        }
        Ok(())
    }

    /// Records the commands for `submit_timed`, the first time.
    pub fn prepare_timed(&mut self) -> Result<()> {
        self.timed().map(drop)
    }

    /// Queues a run in which each dispatch is alone and timed.
    pub fn submit_timed(&mut self) -> Result<()> {
        self.settle()?;
        self.is_busy = true;
        let commands = &mut self.timed()?.commands;
        (0..commands.len()).try_for_each(|segment| commands.submit(segment))
    }

    /// When each dispatch of the latest timed run began and ended.
    pub fn times(&self) -> Result<Vec<Range<Duration>>> {
        let context = &self.linked.context;
        let mut ticks = vec![0_u64; 2 * self.plan().dispatches.len()];
        let Some(timed) = self.timed.as_ref().filter(|_| !ticks.is_empty()) else {
            return Ok(Vec::new());
        };
        let flags = vk::QueryResultFlags::TYPE_64;
        // SAFETY: the pool has that many queries.
        unsafe { context.device.get_query_pool_results(timed.queries.raw, 0, &mut ticks, flags) }
            .map_err(|result| failure("read timestamps", result))?;
        let mask = u64::MAX >> (64 - context.adapter.timestamp_bits.min(64));
        let period = f64::from(context.adapter.properties.limits.timestamp_period);
        let time = |tick: u64| {
            Duration::from_nanos(((tick.wrapping_sub(ticks[0]) & mask) as f64 * period) as u64)
        };
        Ok(ticks.chunks(2).map(|pair| time(pair[0])..time(pair[1])).collect())
    }

    fn timed(&mut self) -> Result<&mut Timed> {
        let context = &self.linked.context;
        if context.adapter.timestamp_bits == 0 {
            return Err(Error::Unsupported(format!("{} has no timestamps", context.adapter.name)));
        }
        let timed = match self.timed.take() {
            Some(timed) => timed,
            None => {
                let count = 2 * self.plan().dispatches.len().max(1) as u32;
                let info = vk::QueryPoolCreateInfo::default()
                    .query_type(vk::QueryType::TIMESTAMP)
                    .query_count(count);
                // SAFETY: the count is not 0.
                let queries = context.create("create a query pool", |device| unsafe {
                    device.create_query_pool(&info, None)
                })?;
                Timed { commands: self.linked.record(Some(queries.raw))?, queries }
            }
        };
        Ok(self.timed.insert(timed))
    }
}

fn range(port: &Port) -> Range<u64> {
    let row = planar::row_bytes(port.info.dtype, port.info.shape.row_len());
    port.offset..port.offset + (port.info.shape.rows() * row) as u64
}

fn misplaced(port: &Port) -> Error {
    Error::Internal(format!("{} is in a buffer that the host cannot reach", port.info))
}

fn allocate(
    context: &Arc<Context>,
    plan: &Plan,
    operands: Operands,
    limits: &Limits,
) -> Result<Memory> {
    let own = plan.buffers.iter().filter(|buffer| buffer.kind != BufferKind::Arena);
    let own_bytes = own.map(|buffer| buffer.bytes).sum();
    let charge = Arc::new(context.reserve("inputs, outputs and constants", own_bytes, limits)?);
    let (mut buffers, mut mapped, mut arenas) = (Vec::new(), Vec::new(), 0);
    for &crate::plan::Buffer { ref kind, bytes } in &plan.buffers {
        let is_direct = *kind == BufferKind::Inputs
            && bytes <= DIRECT_INPUT_BYTES
            && context.allocator.has_direct_memory();
        let host = match kind {
            BufferKind::Inputs => {
                let mut host = Mapped::new(
                    context,
                    bytes,
                    if is_direct { Usage::Direct } else { Usage::Host },
                )?;
                // Kernels may load the padding between inputs.
                host.write(0..bytes, |all| {
                    all.fill(0);
                    Ok(())
                })?;
                Some(host)
            }
            BufferKind::Outputs => Some(Mapped::new(context, bytes, Usage::Host)?),
            _ => None,
        };
        let own = |buffer| Region { buffer, offset: 0, bytes, _charge: charge.clone() };
        buffers.push(match &host {
            Some(host) if is_direct => own(host.buffer.clone()),
            _ if *kind == BufferKind::Arena => {
                arenas += 1;
                operands.arena.region(context, arenas - 1, bytes, limits)?
            }
            _ => own(Arc::new(Buffer::new(context, bytes)?)),
        });
        mapped.push(host);
    }

    let constants =
        plan.buffers.iter().zip(&buffers).filter_map(|(buffer, to)| match &buffer.kind {
            BufferKind::Constants(bytes) => {
                Some(Upload { dtype: DType::I8, row_len: 1, bytes, to })
            }
            _ => None,
        });
    transfer::upload(context, &constants.collect::<Vec<_>>(), &|_| ())?;
    let guard_bytes: u64 =
        plan.guards.iter().map(|guard| guard.bytes.end - guard.bytes.start).sum();
    let guards =
        (guard_bytes > 0).then(|| Mapped::new(context, guard_bytes, Usage::Host)).transpose()?;
    Ok(Memory { buffers, weights: operands.weights, state: operands.state, mapped, guards })
}
