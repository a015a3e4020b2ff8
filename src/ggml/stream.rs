//! Runs ggml's graphs one after another, and keeps their programs.

use std::hash::BuildHasher;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use vkgraph::memory::Buffer;
use vkgraph::{Device, Graph, Plan, Program, Result, State};

use crate::abi::Cgraph;
use crate::gpu::{Gpu, Opened};
use crate::lengths::Variables;
use crate::memory::Memory;
use crate::split::{Form, Split};
use crate::{describe, spills, translate};

/// Beyond either, the program that ran longest ago is dropped. A model whose experts are on the CPU
/// has two for each layer and each size of batch.
const MAX_PROGRAMS: usize = 1024;
const MAX_DISPATCHES: usize = 16_384;

pub struct Stream {
    /// The one that ran last comes last.
    programs: Vec<Compiled>,
    /// It has no tensors. Its scratch memory is that of all programs.
    scratch: State,
    scratch_bytes: u64,
    spill: Buffer,
    totals: Totals,
}

struct Compiled {
    split: Split,
    hash: u64,
    program: Program,
    /// For each root.
    spills: Vec<Option<u64>>,
    /// Of its latest run.
    variables: Variables,
    /// The `uid` of the graph that it last ran, and the memory's epoch then.
    seen: Option<(u64, u64)>,
}

#[derive(Default)]
struct Totals {
    graphs: usize,
    programs: usize,
    compiling: Duration,
    running: Duration,
    all: Duration,
    /// ggml's reads and writes between the graphs.
    copying: Duration,
}

impl Stream {
    pub fn new(device: &Device) -> Result<Self> {
        let (scratch, spill) = (device.state(&[])?, device.buffer(0)?);
        Ok(Self {
            programs: Vec::new(),
            scratch,
            scratch_bytes: 0,
            spill,
            totals: Totals::default(),
        })
    }

    pub fn compute(&mut self, gpu: &Gpu, graph: &Cgraph<'_>) -> Result<()> {
        let started = Instant::now();
        gpu.check()?;
        let (opened, all) = (gpu.open()?, graph.nodes());
        let mut nodes = &all[..];
        let copying = std::mem::take(&mut opened.memory().busy);
        if self.totals.graphs > 0 {
            self.totals.copying += copying;
        }
        while !nodes.is_empty() {
            // No other thread may change a tensor's layout until the run is queued.
            let mut memory = opened.memory();
            let seen = graph.uid().map(|uid| (uid, memory.epoch));
            if let Some(at) =
                seen.and_then(|_| self.programs.iter().rposition(|it| it.seen == seen))
            {
                self.run(opened, memory, at)?;
                break;
            }
            let (split, count) = describe::split(gpu, graph, nodes)?;
            nodes = &nodes[count..];
            if !split.nodes.is_empty() {
                let uid = graph.uid().filter(|_| count == all.len());
                let at = self.find(&opened.device, &mut memory, split, uid)?;
                self.run(opened, memory, at)?;
            }
        }
        self.totals.graphs += 1;
        self.totals.all += started.elapsed();
        Ok(())
    }

    /// Drops the programs that use a buffer.
    pub fn forget(&mut self, buffer: usize) {
        self.programs.retain(|it| it.split.roots.iter().all(|root| root.address.buffer != buffer));
    }

    /// The position of a split's program, which is compiled if there is none.
    fn find(
        &mut self,
        device: &Device,
        memory: &mut Memory,
        mut split: Split,
        uid: Option<u64>,
    ) -> Result<usize> {
        memory.prepare(&mut split)?;
        let seen = uid.map(|uid| (uid, memory.epoch));
        let variables = Variables::take_from(&mut split);
        let hash = FixedState::default().hash_one(&split);
        if let Some(at) = self.programs.iter().rposition(|it| it.hash == hash && it.split == split)
        {
            (self.programs[at].variables, self.programs[at].seen) = (variables, seen);
            return Ok(at);
        }
        let (program, spills) = self.compile(device, memory, &split, variables.integers.len())?;
        let dispatches = |it: &Compiled| it.program.plan().map_or(0, Plan::dispatches);
        while self.programs.len() >= MAX_PROGRAMS
            || self.programs.iter().map(dispatches).sum::<usize>() > MAX_DISPATCHES
        {
            self.programs.remove(0);
        }
        self.programs.push(Compiled { split, hash, program, spills, variables, seen });
        Ok(self.programs.len() - 1)
    }

    fn compile(
        &mut self,
        device: &Device,
        memory: &Memory,
        split: &Split,
        integers: usize,
    ) -> Result<(Program, Vec<Option<u64>>)> {
        let (started, built) = (Instant::now(), device.pipelines_built());
        let (spills, spill_bytes) = spills::choose(&split.roots)?;
        if spill_bytes > self.spill.bytes() {
            self.programs.clear();
            self.spill = device.buffer(spill_bytes.next_multiple_of(1 << 20))?;
        }

        let (mut weights, mut state) = (Vec::new(), Vec::new());
        for (root, spill) in split.roots.iter().zip(&spills) {
            let info = translate::binding(root);
            let placed = match (root.form, spill) {
                (Form::Packed(_), _) => {
                    memory.packed(root.address).map(|it| it.clone().named(&info.name))
                }
                (_, Some(offset)) => Some(self.spill.place(*offset, info)?),
                _ if root.is_bound() => {
                    Some(memory.buffer(root.address)?.place(root.address.offset, info)?)
                }
                _ => None,
            };
            if translate::is_weight(root) { &mut weights } else { &mut state }.extend(placed);
        }

        let graph = Graph::new();
        translate::split(&graph, split, integers)?;
        let device = device.with_options(translate::options(split, device.options()));
        let (weights, state) = (device.placed_weights(&weights)?, self.scratch.beside(&state)?);
        let program = device.compile_with(&graph, &[&weights], &state)?;

        if let Some(plan) = program.plan() {
            // The others would keep the smaller scratch memory alive.
            if plan.arena_bytes() > self.scratch_bytes {
                self.scratch_bytes = plan.arena_bytes();
                self.programs.clear();
            }
            tracing::debug!(
                "compiled {} nodes: {} dispatches, {} barriers, {} new pipelines, {:.1?}",
                split.nodes.len(),
                plan.dispatches(),
                plan.barriers(),
                device.pipelines_built() - built,
                started.elapsed()
            );
            tracing::trace!("{plan}");
        }
        self.totals.programs += 1;
        self.totals.compiling += started.elapsed();
        Ok((program, spills))
    }

    fn run(
        &mut self,
        opened: &Opened,
        mut memory: MutexGuard<'_, Memory>,
        at: usize,
    ) -> Result<()> {
        self.programs[at..].rotate_left(1);
        let last = self.programs.len() - 1;
        let compiled = &mut self.programs[last];
        compiled.fill_spills(&mut memory, &self.spill)?;
        if !compiled.variables.integers.is_empty() {
            compiled.program.set(translate::INTEGERS, &compiled.variables.integers)?;
        }
        let (started, queued) = (Instant::now(), compiled.program.submit());
        drop(memory);
        if let Err(error) = queued.and_then(|()| compiled.program.wait()) {
            // Its state counts as invalid from now on.
            self.programs.pop();
            return Err(error);
        }
        self.totals.running += started.elapsed();
        compiled.empty_spills(&mut opened.memory(), &self.spill)
    }
}

impl Compiled {
    /// Copies the spilled tensors that hold something, and sends all writes to the device.
    fn fill_spills(&self, memory: &mut Memory, spill: &Buffer) -> Result<()> {
        for (root, offset) in self.split.roots.iter().zip(&self.spills) {
            if let (Form::InMemory, Some(offset)) = (root.form, offset) {
                let from = memory.buffer(root.address)?;
                memory.transfers.copy(&from, root.address.range(root.bytes), spill, *offset)?;
            }
        }
        for (address, mask) in &self.variables.masks {
            if let Some(offset) = self.spills[mask.root] {
                let from = memory.buffer(*address)?;
                memory.transfers.copy(&from, address.range(mask.bytes()), spill, offset)?;
            }
        }
        memory.transfers.submit()
    }

    /// Copies those that were written back.
    fn empty_spills(&self, memory: &mut Memory, spill: &Buffer) -> Result<()> {
        for (root, offset) in self.split.roots.iter().zip(&self.spills) {
            if let Some(offset) = offset.filter(|_| root.is_written()) {
                let (from, to) = (offset..offset + root.bytes as u64, memory.buffer(root.address)?);
                memory.transfers.copy(spill, from, &to, root.address.offset)?;
            }
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Totals { graphs, programs, compiling, running, all, copying } = self.totals;
        tracing::debug!(
            "{graphs} graphs ran for {running:.1?}. The host took {compiling:.1?} to compile \
             {programs} programs, {copying:.1?} for ggml's reads and writes between graphs, and \
             {:.1?} for the rest. Scratch memory: {} KiB",
            all.saturating_sub(compiling + running),
            (self.scratch_bytes + self.spill.bytes()) >> 10
        );
    }
}
