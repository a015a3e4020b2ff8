//! An engine's programs, and the weights and the cache that they run on.

use std::collections::HashMap;
use std::thread;

use super::draw::{Draw, Drawn, Order};
use super::layout;
use super::options::EngineOptions;
use super::scheduler::{StateCopy, Step};
use super::tasks::{FROM, Purpose, TO, Task, Tasks, graph};
use crate::llm::placement::{Placement, on_threads};
use crate::llm::step::{CacheShape, Mtp, Output, PADDING, PAGE, StepShape, port, set_inputs};
use crate::{DeviceId, Program, Result, State, TensorInfo, Weights};

pub(super) struct Runner {
    /// With the cache at its largest.
    pub placement: Placement,
    /// The model's and its adapter's. An MTP layer may also have those of its model.
    weights: Vec<Weights>,
    state: State,
    /// The size that `state` has now.
    cache: CacheShape,
    tasks: Tasks,
    /// Those that are compiled before they are needed.
    ahead: Vec<Task>,
    programs: HashMap<Task, Program>,
    input: Vec<i32>,
}

impl Runner {
    /// `has_drafter` tells that steps with drafts are sure to come.
    pub fn of_target(
        placement: Placement,
        options: &EngineOptions,
        has_drafter: bool,
    ) -> Result<Self> {
        let mut purposes = vec![Purpose::Text, Purpose::Embedding, Purpose::UncachedEmbedding];
        purposes.extend(options.takes_images.then_some(Purpose::Images));
        let tasks = Tasks::new(&placement, &purposes, false);
        let decoded = if has_drafter { placement.cache.logit_rows } else { 1 };
        Self::new(placement, options, tasks, decoded, Vec::new())
    }

    pub fn of_drafter(
        placement: Placement,
        options: &EngineOptions,
        target: &Self,
    ) -> Result<Self> {
        let tasks = Tasks::new(&placement, &[Purpose::Text], true);
        let shared =
            if placement.model.shares_weights { target.weights.clone() } else { Vec::new() };
        Self::new(placement, options, tasks, target.cache.logit_rows, shared)
    }

    /// Uploads the weights while it builds pipelines.
    fn new(
        placement: Placement,
        options: &EngineOptions,
        tasks: Tasks,
        decoded: usize,
        mut weights: Vec<Weights>,
    ) -> Result<Self> {
        let first_len = options.first_prompt_len;
        let cache = size_for(&placement, (first_len + 1).div_ceil(PAGE));
        // The sizes need the same pipelines, unless one is too large for a binding.
        let (ahead, sizes) = match options.compiles_ahead {
            true => (tasks.all(), layout::pool_sizes(&placement)),
            false => (tasks.first(first_len, placement.buckets.batch, decoded), vec![cache]),
        };
        let prepare = || {
            sizes.iter().try_for_each(|&size| {
                let prepare =
                    |&task: &Task| placement.device.prepare(&graph(&placement, task, size)?);
                on_threads(&ahead, prepare).map(drop)
            })
        };
        let (own, prepared) = thread::scope(|scope| {
            let preparing = scope.spawn(prepare);
            (placement.load_weights(), preparing.join())
        });
        weights.extend(own?);
        prepared.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;

        // Tensors that are allocated together are freed together, so each gets its size by itself.
        let mut empty = placement.state.clone();
        for info in &mut empty {
            *info = TensorInfo::new(&info.name, info.dtype, [&[0], &info.shape[1..]].concat());
        }
        let state = placement.device.state(&empty)?;
        let (programs, input) = Default::default();
        let mut runner = Self { placement, weights, state, cache, tasks, ahead, programs, input };
        runner.resize(cache).map(|()| runner)
    }

    /// The pages that have memory.
    pub fn pages(&self) -> usize {
        self.cache.pages.unwrap_or(0)
    }

    /// Makes room for this many pages. If it fails, call it again with [`Self::pages`].
    pub fn grow(&mut self, pages: usize) -> Result<()> {
        self.resize(size_for(&self.placement, pages))
    }

    fn resize(&mut self, cache: CacheShape) -> Result<()> {
        let Placement { model, buckets, .. } = &self.placement;
        self.programs.clear();
        for info in model.build(cache, buckets.shape(1, 1, Output::Logits))?.1.state {
            if !self.state.tensors().contains(&info) {
                self.state.resize(&info.name, info.shape[0])?;
            }
        }
        // Programs share the scratch memory of a larger one that came before them.
        let is_largest =
            |task: &Task| matches!(task, Task::Step(shape) if shape.tokens == buckets.batch);
        let (first, rest): (Vec<_>, _) = self.ahead.iter().copied().partition(is_largest);
        for tasks in [first, rest] {
            let programs = on_threads(&tasks, self.compiler(cache))?;
            self.programs.extend(tasks.into_iter().zip(programs));
        }
        self.cache = cache;
        Ok(())
    }

    /// It borrows no program, so threads can share it.
    fn compiler(&self, cache: CacheShape) -> impl Fn(&Task) -> Result<Program> + Sync {
        let Self { placement, weights, state, .. } = self;
        move |&task| {
            let graph = graph(placement, task, cache)?;
            placement.device.compile_with(&graph, &Vec::from_iter(weights), state)
        }
    }

    fn program(&mut self, task: Task) -> Result<&mut Program> {
        if !self.programs.contains_key(&task) {
            let program = self.compiler(self.cache)(&task)?;
            self.programs.insert(task, program);
        }
        Ok(self.programs.get_mut(&task).expect("it was just put there"))
    }

    /// The smallest shape that takes this many tokens, if one does.
    pub fn shape(&self, tokens: usize, purpose: Purpose) -> Option<StepShape> {
        self.tasks.shape(tokens, purpose)
    }

    /// Whether [`Self::start`] has nothing to compile, and returns before the step is done.
    pub fn starts_at_once(&self, shape: StepShape) -> bool {
        matches!(self.placement.device.info().id, DeviceId::Vulkan(_))
            && shape.tokens <= self.cache.logit_rows
            && self.programs.contains_key(&Task::Step(shape))
    }

    /// Submits a step, and does not wait for it.
    pub fn start(&mut self, step: &Step, shape: StepShape) -> Result<()> {
        let (cache, mut input) = (self.cache, std::mem::take(&mut self.input));
        let model = &self.placement.model;
        let (width, image_parts) = (model.sizes.width, model.findings.image_parts);
        let hidden_len = model.findings.hidden_len;
        let program = self.program(Task::Step(shape))?;
        set_inputs(program, &shape, &step.slots, &mut input)?;
        let mut set = |name, values: &[i32], len| {
            values.clone_into(&mut input);
            input.resize(len, PADDING);
            program.set(name, &input)
        };
        if let Some(len) = cache.table_len(&shape) {
            set(port::PAGES, &step.table, len)?;
            if cache.window_pages.is_some() {
                set(port::WINDOW_PAGES, &step.window_table, len)?;
                set(port::WINDOW_CELLS, &step.window_cells, shape.tokens)?;
            }
        }
        if cache.may_mix(&shape) {
            set(port::DECODING, &[step.chunks.partition_point(|chunk| chunk.len == 1) as i32], 1)?;
        }
        if shape.has_images {
            set_images(program, step, [image_parts, shape.tokens, width])?;
        }
        if shape.mtp == Mtp::Drafts {
            let mut previous = step.previous.clone();
            previous.resize(shape.tokens * hidden_len, 0.0);
            program.set(port::PREVIOUS, &previous)?;
        }
        program.submit()?;
        self.input = input;
        Ok(())
    }

    /// Waits for a step of embeddings, or one with a part in MTP, and gives its hidden vectors.
    pub fn hidden(&mut self, shape: StepShape) -> Result<Vec<f32>> {
        let name = if shape.output == Output::Hidden { port::OUTPUT } else { port::HIDDEN };
        self.program(Task::Step(shape))?.get(name)
    }

    /// Queues the sampling of a step's rows behind it, and waits for both. A row without a result
    /// is left to the host.
    pub fn draw(
        &mut self,
        shape: StepShape,
        orders: &mut [Option<Order>],
    ) -> Result<Vec<Option<Drawn>>> {
        let Some(last) = orders.iter().rposition(Option::is_some) else {
            self.program(Task::Step(shape))?.wait()?;
            return Ok(vec![None; orders.len()]);
        };
        let vocabulary = self.placement.model.vocabulary();
        let is_full = orders.iter().flatten().any(|order| order.needs_full_draw(vocabulary));
        let rows = (last + 1).next_power_of_two().min(self.cache.logit_rows);
        let draw = Draw { rows, vocabulary, is_full };
        let program = self.program(Task::Draw(draw))?;
        draw.set(program, orders)?;
        program.submit()?;
        self.program(Task::Step(shape))?.wait()?;
        draw.get(self.program(Task::Draw(draw))?, orders)
    }

    /// One row of the latest step's logits.
    pub fn logits(&mut self, row: usize) -> Result<Vec<f32>> {
        let program = self.program(Task::ReadLogits)?;
        program.set(FROM, &[row as i32])?;
        program.submit()?;
        program.get(port::OUTPUT)
    }

    pub fn copy_states(&mut self, copies: &[StateCopy]) -> Result<()> {
        if !self.placement.model.is_recurrent() {
            return Ok(());
        }
        copies.iter().try_for_each(|copy| {
            let program = self.program(Task::CopyState)?;
            program.set(FROM, &[copy.from as i32])?;
            program.set(TO, &[copy.to as i32])?;
            program.compute()
        })
    }
}

/// The smallest size of the cache with this many pages, or else the largest.
fn size_for(placement: &Placement, pages: usize) -> CacheShape {
    let mut sizes = layout::pool_sizes(placement).into_iter();
    sizes.find(|size| size.pages >= Some(pages)).unwrap_or(placement.cache)
}

fn set_images(
    program: &mut Program,
    step: &Step,
    [parts, tokens, width]: [usize; 3],
) -> Result<()> {
    let mut places = vec![[-1, -1, 0]; tokens];
    let mut values = vec![vec![0.0; tokens * width]; parts];
    for (slot, place, vectors) in step.images.iter().flat_map(|part| part.tokens()) {
        places[slot] = place;
        for (part, vector) in values.iter_mut().zip(vectors.chunks(width)) {
            part[slot * width..][..width].copy_from_slice(vector);
        }
    }
    program.set(port::IMAGE_PLACES, places.as_flattened())?;
    (0..)
        .zip(&values)
        .try_for_each(|(part, values)| program.set(&port::image_vectors(part), values))
}
