//! An engine's programs, and the weights and the cache that they run on.

use std::collections::HashMap;
use std::thread;

use super::draw::{Draw, Drawn, Order};
use super::layout;
use super::options::EngineOptions;
use super::scheduler::{StateCopy, Step};
use crate::llm::placement::{Placement, on_threads};
use crate::llm::step::{CacheShape, Output, PADDING, PAGE, StepShape, port, set_inputs};
use crate::{DType, DeviceId, Graph, Program, Result, State, TensorInfo, Weights};

/// The inputs of the programs that move one row of state.
const FROM: &str = "from";
const TO: &str = "to";

/// What a program does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Task {
    Step(StepShape),
    Draw(Draw),
    /// Gives the row `FROM` of the logits to the host.
    ReadLogits,
    /// Copies each recurrent state from the row `FROM` to the row `TO`.
    CopyState,
}

pub(super) struct Runner {
    /// With the cache at its largest.
    placement: Placement,
    /// The model's, and its adapter's.
    weights: [Weights; 2],
    state: State,
    /// The size that `state` has now.
    cache: CacheShape,
    /// Of each kind, the smaller first.
    tasks: Vec<Task>,
    programs: HashMap<Task, Program>,
    /// Those that are compiled before they are needed.
    ahead: Vec<Task>,
    input: Vec<i32>,
}

impl Runner {
    /// Uploads the weights while it builds pipelines.
    pub fn new(placement: Placement, options: &EngineOptions) -> Result<Self> {
        let tasks = tasks(&placement);
        let cache = size_for(&placement, (options.first_prompt_len + 1).div_ceil(PAGE));
        // The sizes need the same pipelines, unless one is too large for a binding.
        let (ahead, sizes) = match options.compiles_ahead {
            true => (tasks.clone(), layout::pool_sizes(&placement)),
            false => (first_tasks(&placement, &tasks, options.first_prompt_len), vec![cache]),
        };
        let prepare = || {
            sizes.iter().try_for_each(|&size| {
                let prepare =
                    |&task: &Task| placement.device.prepare(&graph(&placement, task, size)?);
                on_threads(&ahead, prepare).map(drop)
            })
        };
        let (weights, prepared) = thread::scope(|scope| {
            let preparing = scope.spawn(prepare);
            (placement.load_weights(), preparing.join())
        });
        let weights = weights?;
        prepared.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;

        // Tensors that are allocated together are freed together, so each gets its size by itself.
        let mut empty = placement.state.clone();
        for info in &mut empty {
            *info = TensorInfo::new(&info.name, info.dtype, [&[0], &info.shape[1..]].concat());
        }
        let state = placement.device.state(&empty)?;
        let (programs, input) = Default::default();
        let mut runner = Self { placement, weights, state, cache, tasks, programs, ahead, input };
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
            placement.device.compile_with(&graph, &weights.each_ref(), state)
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
    pub fn shape(&self, tokens: usize, output: Output, is_cached: bool) -> Option<StepShape> {
        step_shape(&self.tasks, tokens, output, is_cached)
    }

    /// Whether [`Self::start`] has nothing to compile, and returns before the step is done.
    pub fn starts_at_once(&self, shape: StepShape) -> bool {
        matches!(self.placement.device.info().id, DeviceId::Vulkan(_))
            && shape.tokens <= self.cache.sequences
            && self.programs.contains_key(&Task::Step(shape))
    }

    /// Submits a step, and does not wait for it.
    pub fn start(&mut self, step: &Step, shape: StepShape) -> Result<()> {
        let (cache, mut input) = (self.cache, std::mem::take(&mut self.input));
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
        program.submit()?;
        self.input = input;
        Ok(())
    }

    /// Waits for a step of embeddings, and gives its rows.
    pub fn hidden(&mut self, shape: StepShape) -> Result<Vec<f32>> {
        self.program(Task::Step(shape))?.get(port::OUTPUT)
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
        let rows = (last + 1).next_power_of_two().min(self.cache.sequences);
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

fn tasks(placement: &Placement) -> Vec<Task> {
    let Placement { model, cache, .. } = placement;
    let mut tasks: Vec<_> = layout::shapes(placement).into_iter().map(Task::Step).collect();
    if !model.is_encoder() {
        let powers =
            (0..usize::BITS).map(|bit| 1 << bit).take_while(|&rows| rows < cache.sequences);
        for rows in powers.chain([cache.sequences]) {
            let draw = |is_full| Task::Draw(Draw { rows, vocabulary: model.vocabulary(), is_full });
            tasks.extend([false, true].map(draw));
        }
        tasks.push(Task::ReadLogits);
    }
    tasks.extend(model.is_recurrent().then_some(Task::CopyState));
    tasks
}

/// What a first prompt of this length will need, for the most part.
fn first_tasks(
    Placement { model, buckets, .. }: &Placement,
    all: &[Task],
    len: usize,
) -> Vec<Task> {
    if len == 0 {
        return Vec::new();
    }
    let lens = [1, len.min(buckets.batch), (len - 1) % buckets.batch + 1];
    let steps = lens.map(|len| step_shape(all, len, Output::Logits, true));
    let draw = Draw { rows: 1, vocabulary: model.vocabulary(), is_full: false };
    let is_first = |task: &Task| match *task {
        Task::Step(shape) => steps.contains(&Some(shape)),
        _ => *task == Task::Draw(draw),
    };
    all.iter().copied().filter(is_first).collect()
}

fn step_shape(tasks: &[Task], tokens: usize, output: Output, is_cached: bool) -> Option<StepShape> {
    tasks.iter().find_map(|task| match *task {
        Task::Step(shape) if (shape.output, shape.is_cached) == (output, is_cached) => {
            (shape.tokens >= tokens).then_some(shape)
        }
        _ => None,
    })
}

fn graph(
    Placement { model, state, .. }: &Placement,
    task: Task,
    cache: CacheShape,
) -> Result<Graph> {
    let logits = || state.iter().find(|info| info.name == port::LOGITS).expect("it generates");
    let graph = Graph::new();
    let row = |name| graph.input(name, DType::I32, [1]);
    let declare = |info: &TensorInfo| graph.state(&info.name, info.dtype, &info.shape);
    match task {
        Task::Step(shape) => return Ok(model.build(cache, shape)?.0),
        Task::Draw(draw) => return Ok(draw.graph(logits())),
        Task::ReadLogits => graph.output(port::OUTPUT, declare(logits()).get_rows(row(FROM))),
        Task::CopyState => {
            let [from, to] = [FROM, TO].map(row);
            let is_recurrent =
                |info: &&TensorInfo| model.findings.recurrent_states.contains(&info.name);
            for states in state.iter().filter(is_recurrent).map(declare) {
                states.set_rows(to, states.get_rows(from));
            }
        }
    }
    Ok(graph)
}
