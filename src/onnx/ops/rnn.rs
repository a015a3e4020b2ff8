//! `LSTM`, `GRU` and `RNN`. The usual cells run as one op, and any other is unrolled.

use super::shape::pad_axis;
use super::{Op, op};
use crate::onnx::call::{Call, Outputs, concat};
use crate::onnx::value::Value;
use crate::onnx::{ensure, refuse};
use crate::{Result, Tensor};

/// The most steps of a cell that is unrolled.
const MAX_UNROLLED_STEPS: usize = 1 << 14;

macro_rules! attributes {
    ($own:literal) => {
        concat!("activations:texts clip:float direction=forward hidden_size:int layout=0 ", $own)
    };
}

const LIMITS: &str = "activations but Sigmoid, Tanh and Relu";

pub(super) const OPS: &[Op] = &[
    op("LSTM", 8, attributes!("input_forget=0"), |c| layer(c, Cell::Lstm))
        .on_host(&[4])
        .refuses(LIMITS),
    op("GRU", 6, attributes!("linear_before_reset=0"), |c| layer(c, Cell::Gru))
        .on_host(&[4])
        .refuses(LIMITS),
    op("RNN", 6, attributes!(""), |c| layer(c, Cell::Plain)).on_host(&[4]).refuses(LIMITS),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cell {
    Lstm,
    Gru,
    Plain,
}

impl Cell {
    /// Where the file has each gate of PyTorch's order.
    fn order(self) -> &'static [usize] {
        match self {
            Self::Lstm => &[0, 2, 3, 1],
            Self::Gru => &[1, 0, 2],
            Self::Plain => &[0],
        }
    }

    fn activations(self) -> &'static [&'static str] {
        match self {
            Self::Lstm => &["Sigmoid", "Tanh", "Tanh"],
            Self::Gru => &["Sigmoid", "Tanh"],
            Self::Plain => &["Tanh"],
        }
    }

    /// Brings the gates along the first axis into PyTorch's order.
    pub fn reordered(self, gates: Tensor<'_>) -> Tensor<'_> {
        let len = gates.extent(0) / self.order().len();
        let parts = self.order().iter().map(|&gate| gates.slice(0, gate * len..(gate + 1) * len));
        gates.graph().concat(&Vec::from_iter(parts), 0)
    }
}

/// One direction of a layer.
struct Direction<'g> {
    cell: Cell,
    weights: [Tensor<'g>; 2],
    biases: Option<[Tensor<'g>; 2]>,
    peepholes: Option<[Tensor<'g>; 3]>,
    activations: Vec<fn(Tensor<'g>) -> Tensor<'g>>,
    clip: Option<f32>,
    /// An LSTM's `input_forget`, or the opposite of a GRU's `linear_before_reset`.
    is_variant: bool,
    is_usual: bool,
}

fn layer<'g>(c: &Call<'_, 'g>, cell: Cell) -> Outputs<'g> {
    layer_with(c, cell, |matrix, direction| {
        c.builder.packed(&format!("gates {direction}"), &[c.value(1 + matrix)?], |it| {
            cell.reordered(it[0].slice(0, direction..=direction).squeeze(0))
        })
    })
}

/// `weight` gives the input's matrix or the hidden state's, of a direction, with PyTorch's gates.
pub(super) fn layer_with<'g>(
    c: &Call<'_, 'g>,
    cell: Cell,
    weight: impl Fn(usize, usize) -> Result<Tensor<'g>>,
) -> Outputs<'g> {
    let is_batch_first = c.flag("layout").unwrap_or(false);
    let time_first = |x: Tensor<'g>| if is_batch_first { x.transpose(0, 1) } else { x };
    let reversals: &[bool] = match c.text("direction")? {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => refuse!("the direction {other:?}"),
    };
    let x = time_first(c.floats(0)?);
    let (steps, batch) = (x.extent(0), x.extent(1));
    let lens = if c.has(4) { c.array(4)?.ints() } else { vec![steps as i64; batch.min(1 << 20)] };
    let are_valid = lens.iter().all(|len| (0..=steps as i64).contains(len));
    ensure!(lens.len() == batch && batch > 0 && are_valid, "its lengths do not suit its input");

    let mut results = [Vec::new(), Vec::new(), Vec::new()];
    for (at, &is_reversed) in reversals.iter().enumerate() {
        let direction = Direction::new(c, cell, at, [weight(0, at)?, weight(1, at)?])?;
        let zeros = c.g.full([batch, direction.weights[1].extent(1)], 0.0);
        let initial = |input| {
            Ok(c.optional(input)?.map_or(zeros, |it| time_first(it).slice(0, at..=at).squeeze(0)))
        };
        let starts: [Result<_>; 2] = [initial(5), initial(6)];
        let [hidden, memory] = starts;
        let (starts, mut parts, mut first) =
            ([hidden?, memory?], [Vec::new(), Vec::new(), Vec::new()], 0);
        // Neighbouring sequences of one length run together.
        for run in lens.chunk_by(|a, b| a == b) {
            let (own, len) = (first..first + run.len(), run[0] as usize);
            let turned = |x: Tensor<'g>| if is_reversed { x.flip([0]) } else { x };
            let inputs = turned(x.slice(0, ..len).slice(1, own.clone()));
            let (states, [hidden, memory]) =
                direction.run(inputs, starts.map(|it| it.slice(0, own.clone())))?;
            parts[0].push(pad_axis(
                turned(states),
                0,
                [0, (steps - len) as i64],
                c.g.full([], 0.0),
            )?);
            parts[1].push(hidden.unsqueeze(0));
            parts[2].push(memory.unsqueeze(0));
            first = own.end;
        }
        results.iter_mut().zip(parts).for_each(|(all, parts)| all.push(concat(c.g, &parts, 1)));
    }
    let [states, hidden, memory] = results;
    let states = c.g.stack(&states, 1);
    let states = if is_batch_first { states.permute([2, 0, 1, 3]) } else { states };
    let lasts = [hidden, memory].map(|all| time_first(concat(c.g, &all, 0)));
    let kind = c.kind(0)?;
    Ok([states, lasts[0], lasts[1]].map(|it| Value::traced(it, kind)).into())
}

impl<'g> Direction<'g> {
    fn new(c: &Call<'_, 'g>, cell: Cell, at: usize, weights: [Tensor<'g>; 2]) -> Result<Self> {
        let count = cell.activations().len();
        let names = match c.text_list("activations") {
            Ok(all) => all.iter().skip(at * count).take(count).map(String::as_str).collect(),
            Err(_) => cell.activations().to_vec(),
        };
        ensure!(names.len() == count, "it has too few activations");
        let activation = |name: &&str| -> Result<fn(Tensor<'g>) -> Tensor<'g>> {
            match &*name.to_lowercase() {
                "sigmoid" => Ok(Tensor::sigmoid),
                "tanh" => Ok(Tensor::tanh),
                "relu" => Ok(Tensor::relu),
                _ => refuse!("the activation {name:?}"),
            }
        };
        let bias = |half: usize| {
            c.builder.packed(&format!("bias {at} {half}"), &[c.value(3)?], |it| {
                cell.reordered(it[0].slice(0, at..=at).squeeze(0).chunk::<2>(0)[half])
            })
        };
        let biases = if c.has(3) { Some([bias(0)?, bias(1)?]) } else { None };
        let peepholes = c.optional(7)?.map(|it| it.slice(0, at..=at).chunk(1));
        let is_variant =
            c.flag("input_forget").or(c.flag("linear_before_reset").map(|it| !it)).unwrap_or(true);
        let clip = c.float("clip").ok();
        let is_usual =
            names == cell.activations() && !is_variant && clip.is_none() && peepholes.is_none();
        let activations = names.iter().map(activation).collect::<Result<_>>()?;
        Ok(Self { cell, weights, biases, peepholes, activations, clip, is_variant, is_usual })
    }

    /// Every hidden state, and then the last one and the last memory.
    fn run(
        &self,
        x: Tensor<'g>,
        mut state: [Tensor<'g>; 2],
    ) -> Result<(Tensor<'g>, [Tensor<'g>; 2])> {
        let ([input_weight, hidden_weight], steps) = (self.weights, x.extent(0));
        if steps == 0 {
            return Ok((state[0].unsqueeze(0).slice(0, ..0), state));
        }
        if self.is_usual && self.cell == Cell::Lstm {
            let bias = self.biases.map(|[a, b]| a + b);
            let (states, hidden, memory) =
                x.lstm(input_weight, hidden_weight, bias, Some(state.into()));
            return Ok((states, [hidden, memory]));
        }
        if self.is_usual {
            let (states, last) =
                x.gru(input_weight, hidden_weight, self.biases.map(Into::into), Some(state[0]));
            return Ok((states, [last; 2]));
        }

        ensure!(
            steps <= MAX_UNROLLED_STEPS,
            "a cell of this kind takes at most {MAX_UNROLLED_STEPS} steps"
        );
        let inputs =
            self.biases.map_or(x.linear(input_weight), |[bias, _]| x.linear(input_weight) + bias);
        let mut states = Vec::new();
        for step in 0..steps {
            state = self.step(inputs.slice(0, step..=step).squeeze(0), state);
            states.push(state[0]);
        }
        Ok((x.graph().stack(&states, 0), state))
    }

    fn step(&self, input: Tensor<'g>, [hidden, memory]: [Tensor<'g>; 2]) -> [Tensor<'g>; 2] {
        let activate = |which: usize, x: Tensor<'g>| {
            self.activations[which](self.clip.map_or(x, |it| x.clamp(-it, it)))
        };
        let recurrent = |hidden: Tensor<'g>| {
            let products = hidden.linear(self.weights[1]);
            self.biases.map_or(products, |[_, bias]| products + bias)
        };
        match self.cell {
            Cell::Plain => [activate(0, input + recurrent(hidden)); 2],
            Cell::Gru => {
                let ([reset, update, new], [own_reset, own_update, own_new]) =
                    (input.chunk(-1), recurrent(hidden).chunk(-1));
                let (reset, update) =
                    (activate(0, reset + own_reset), activate(0, update + own_update));
                let own_new = if self.is_variant {
                    recurrent(reset * hidden).chunk::<3>(-1)[2]
                } else {
                    reset * own_new
                };
                [(1.0 - update) * activate(1, new + own_new) + update * hidden; 2]
            }
            Cell::Lstm => {
                let [admit, forget, new, output] = (input + recurrent(hidden)).chunk(-1);
                // The file has the peepholes of the input, the output and the forget gate.
                let gate = |x: Tensor<'g>, which: usize, memory| {
                    activate(0, self.peepholes.map_or(x, |it| x + it[which] * memory))
                };
                let admit = gate(admit, 0, memory);
                let forget = if self.is_variant { 1.0 - admit } else { gate(forget, 2, memory) };
                let memory = forget * memory + admit * activate(1, new);
                [gate(output, 1, memory) * self.activations[2](memory), memory]
            }
        }
    }
}
