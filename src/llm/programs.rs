//! Compiled steps, over one set of weights and one cache.

use super::placement::Placement;
use super::step::{Buckets, Output, Slot, StepShape, port, set_inputs};
use crate::{Program, Result, State, TuningResult, Weights};

/// Each program keeps buffers of its own, so the least recently used one makes way.
const MAX_PROGRAMS: usize = 16;

pub(super) struct Programs {
    pub placement: Placement,
    /// The model's, and its adapter's.
    pub weights: [Weights; 2],
    state: State,
    /// The most recently used one last.
    compiled: Vec<(StepShape, Program)>,
    latest_slots: Vec<Slot>,
    input: Vec<i32>,
    /// It only grows, so that a step allocates and clears nothing.
    output: Vec<f32>,
    output_len: usize,
    /// Whether the rows were left in the latest program, and not copied to `output`.
    is_in_place: bool,
}

impl Programs {
    pub fn new(placement: Placement, weights: [Weights; 2]) -> Result<Self> {
        let state = placement.device.state(&placement.state)?;
        let (compiled, latest_slots, input, output) = Default::default();
        Ok(Self {
            placement,
            weights,
            state,
            compiled,
            latest_slots,
            input,
            output,
            output_len: 0,
            is_in_place: false,
        })
    }

    /// Runs as many steps as `slots` fill. A step with no wanted token is not waited for.
    pub fn run(&mut self, slots: &[Slot], output: Output, buckets: Buckets) -> Result<()> {
        (self.output_len, self.is_in_place) = (0, false);
        let mut steps = slots.chunks(buckets.batch).peekable();
        while let Some(step) = steps.next() {
            let shape = buckets.shape(step.len(), wanted(step), output);
            self.start(step, shape)?;
            self.finish(shape, wanted(step), steps.peek().is_none())?;
        }
        Ok(())
    }

    pub fn row_len(&self, output: Output) -> usize {
        match output {
            Output::Logits => self.placement.model.vocabulary(),
            Output::Hidden => self.placement.model.sizes.width,
        }
    }

    /// The wanted rows of the last run.
    pub fn output(&mut self) -> Result<&[f32]> {
        let in_place = match self.compiled.last_mut().filter(|_| self.is_in_place) {
            Some((_, program)) => program.view(port::OUTPUT)?,
            None => None,
        };
        Ok(&in_place.unwrap_or(&self.output)[..self.output_len])
    }

    /// Sets the logits of the model's suppressed tokens to -inf, in the row that starts here.
    pub fn suppress(&mut self, start: usize) {
        let tokens = self.placement.model.suppressed.iter();
        tokens.for_each(|&token| self.output[start + token] = f32::NEG_INFINITY);
    }

    /// The program of the most recent step, with its inputs still set.
    pub fn latest(&mut self) -> Option<&mut Program> {
        self.compiled.last_mut().map(|(_, program)| program)
    }

    /// Tries kernel variants on the most recent step, if there was one.
    pub fn tune_latest(&self, variants: usize) -> Option<Result<Vec<TuningResult>>> {
        let Self { placement, weights, state, latest_slots, .. } = self;
        let shape = self.compiled.last()?.0;
        Some(placement.device.tune(variants, |device| {
            let graph = placement.model.build(placement.cache, shape)?.0;
            let mut program = device.compile_with(&graph, &weights.each_ref(), state)?;
            set_inputs(&mut program, &shape, latest_slots, &mut Vec::new())?;
            Ok(program)
        }))
    }

    /// Makes the cache usable again after a failed run.
    pub fn reset(&mut self) -> Result<()> {
        self.compiled.clear();
        (self.output_len, self.is_in_place) = (0, false);
        self.state.reset()
    }

    fn compile(&self, shape: StepShape) -> Result<Program> {
        let Placement { model, device, cache, .. } = &self.placement;
        device.compile_with(&model.build(*cache, shape)?.0, &self.weights.each_ref(), &self.state)
    }

    /// Submits the step that was started, and appends its first `rows` rows to the output.
    fn finish(&mut self, shape: StepShape, rows: usize, is_last: bool) -> Result<()> {
        let row_len = self.row_len(shape.output);
        let (_, program) = self.compiled.last_mut().expect("`start` put it there");
        program.submit()?;
        if shape.output_rows() > 0 {
            // Copying the logits of 32 sequences takes a sixth of their step's time.
            let may_stay =
                is_last && self.output_len == 0 && self.placement.model.suppressed.is_empty();
            self.is_in_place = may_stay && program.view(port::OUTPUT)?.is_some();
            if !self.is_in_place {
                let end = self.output_len + shape.output_rows() * row_len;
                self.output.resize(end.max(self.output.len()), 0.0);
                program.get_into(port::OUTPUT, &mut self.output[self.output_len..end])?;
            }
            self.output_len += rows * row_len;
        }
        Ok(())
    }

    /// Makes the step's program the latest, and sets its inputs.
    fn start(&mut self, step: &[Slot], shape: StepShape) -> Result<()> {
        let mut program = match self.compiled.iter().position(|(known, _)| *known == shape) {
            Some(index) => self.compiled.remove(index).1,
            None => {
                if self.compiled.len() == MAX_PROGRAMS {
                    self.compiled.remove(0).1.wait()?;
                }
                self.compile(shape)?
            }
        };
        set_inputs(&mut program, &shape, step, &mut self.input)?;
        self.compiled.push((shape, program));
        step.clone_into(&mut self.latest_slots);
        Ok(())
    }
}

fn wanted(step: &[Slot]) -> usize {
    step.iter().filter(|slot| slot.is_wanted).count()
}
