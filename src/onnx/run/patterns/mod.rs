//! Recognizes the fused ops that exporters spell out in several nodes.
//!
//! A pattern is matched backwards from its last node, once shapes and constants are known. It builds
//! the fused op from the pattern's inputs, so it is right whatever else reads the values between.

use std::collections::HashMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, PI};
use std::sync::Arc;

use crate::onnx::array::Type;
use crate::onnx::builder::Builder;
use crate::onnx::node::Node;
use crate::onnx::ops::log_sum_exp;
use crate::onnx::run::task::{Action, Task};
use crate::onnx::value::{Id, Value};
use crate::{Pairing, Tensor};

mod attention;
mod deformable;

/// How many nodes back a search goes on.
const MAX_DEPTH: usize = 16;

/// A stage's values, and the tasks that made them.
#[derive(Default)]
pub(super) struct History<'g> {
    pub values: HashMap<Id, Value<'g>>,
    pub producers: HashMap<Id, Arc<Task>>,
}

impl<'g> History<'g> {
    /// A fused form of the output of a task that has just been translated.
    pub fn recognize(
        &self,
        builder: &Builder<'g>,
        task: &Task,
        outputs: &[Value<'g>],
    ) -> Option<Value<'g>> {
        let [output] = outputs else { return None };
        if !output.kind.is_float() || output.shape.contains(&0) {
            return None;
        }
        let m = Matcher { history: self, builder };
        let scaled = |x, factor| m.norm(x, m.under_inverse_root(factor)?);
        let fused = match (task.node()?.op, &task.inputs[..]) {
            ("Div", &[Some(a), Some(b)]) => m.norm(a, m.unary(b, "Sqrt")?),
            ("Mul", &[Some(a), Some(b)]) => {
                scaled(a, b).or_else(|| scaled(b, a)).or_else(|| m.gelu([a, b]))
            }
            ("Add", &[Some(a), Some(b)]) => m.rope(a, b).or_else(|| m.rope(b, a)),
            ("MatMul", &[Some(a), Some(b)]) => m.attention(a, b, &output.shape),
            ("Where", &[Some(is_left), Some(turned), Some(angle)]) => {
                m.atan2(is_left, turned, angle)
            }
            ("Round", &[Some(x)]) => m.exact_quotient(x).map(Tensor::round_even),
            ("Floor", &[Some(x)]) => m.exact_quotient(x).map(Tensor::floor),
            ("Ceil", &[Some(x)]) => m.exact_quotient(x).map(Tensor::ceil),
            ("Log", &[Some(sum)]) => m.log_sum_exp(sum),
            ("ReduceSum", &[Some(x), Some(axis)]) if m.is_last_axis(x, axis) => {
                m.weighted_samples(x).map(|sums| sums.reshape(&output.shape))
            }
            _ => None,
        };
        fused.filter(|it| it.shape() == output.shape).map(|it| Value::traced(it, output.kind))
    }
}

struct Matcher<'a, 'g> {
    history: &'a History<'g>,
    builder: &'a Builder<'g>,
}

fn is_near(x: f64, expected: f64) -> bool {
    // An F16 file rounds its constants by this much.
    x == expected
        || crate::f16::from_f64(expected).to_f64() == x
        || (x / expected - 1.0).abs() < 1e-6
}

impl<'a, 'g> Matcher<'a, 'g> {
    fn value(&self, id: Id) -> &'a Value<'g> {
        &self.history.values[&id]
    }

    fn tensor(&self, id: Id) -> Option<Tensor<'g>> {
        self.builder.tensor(self.value(id)).ok()
    }

    /// Looks through the nodes that change nothing but the type of floats.
    fn source(&self, mut id: Id) -> Id {
        for _ in 0..MAX_DEPTH {
            let Some(task) = self.history.producers.get(&id) else { break };
            let (Action::Node(node), Some(&Some(input))) = (&task.action, task.inputs.first())
            else {
                break;
            };
            let is_copy = matches!(node.op, "Identity" | "Cast" | "CastLike" | "Dropout");
            if !is_copy || ![id, input].iter().all(|&it| self.value(it).kind.is_float()) {
                break;
            }
            id = input;
        }
        id
    }

    /// The node that computed a value, with its inputs.
    fn producer(&self, id: Id) -> Option<(&'a Node, Vec<Id>)> {
        let id = self.source(id);
        let task = self.history.producers.get(&id).filter(|task| task.outputs[0] == Some(id))?;
        Some((task.node()?, task.inputs.iter().map_while(|&id| id).collect()))
    }

    fn inputs<const COUNT: usize>(&self, id: Id, op: &str) -> Option<[Id; COUNT]> {
        self.producer(id).filter(|(node, _)| node.op == op)?.1.try_into().ok()
    }

    fn unary(&self, id: Id, op: &str) -> Option<Id> {
        self.producer(id).filter(|(node, _)| node.op == op)?.1.first().copied()
    }

    /// The operands of a commutative op, in both orders.
    fn orders(&self, id: Id, op: &str) -> impl Iterator<Item = [Id; 2]> + use<> {
        self.inputs(id, op).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
    }

    /// `(x, c)` for `x + c`.
    fn plus_scalar(&self, id: Id) -> Option<(Id, f64)> {
        self.orders(id, "Add").find_map(|[x, c]| Some((x, self.value(c).scalar()?)))
    }

    /// `(x, c)` for `x * c`, where the scalar does not change the shape.
    fn times_scalar(&self, id: Id) -> Option<(Id, f64)> {
        let product = self.orders(id, "Mul").find_map(|[x, c]| Some((x, self.value(c).scalar()?)));
        let quotient =
            || self.inputs(id, "Div").and_then(|[x, c]| Some((x, 1.0 / self.value(c).scalar()?)));
        product.or_else(quotient).filter(|&(x, _)| self.value(x).shape == self.value(id).shape)
    }

    fn power(&self, id: Id, exponent: f64) -> Option<Id> {
        self.inputs(id, "Pow")
            .filter(|&[_, y]| self.value(y).scalar() == Some(exponent))
            .map(|it| it[0])
    }

    /// `x` for `1 / sqrt(x)`.
    fn under_inverse_root(&self, id: Id) -> Option<Id> {
        let one_over =
            self.inputs(id, "Div").filter(|&[one, _]| self.value(one).scalar() == Some(1.0));
        match one_over.map(|it| it[1]).or_else(|| self.unary(id, "Reciprocal")) {
            Some(root) => self.unary(root, "Sqrt"),
            None => self.power(id, -0.5),
        }
    }

    /// The input of a reduction along one axis that it keeps, and that axis.
    fn reduced(&self, id: Id, op: &str) -> Option<(Id, usize)> {
        let x = self.unary(id, op)?;
        let (before, after) = (&self.value(x).shape, &self.value(id).shape);
        let mut axes = (0..before.len()).filter(|&axis| after.get(axis) != before.get(axis));
        let axis = axes.next().filter(|_| before.len() == after.len())?;
        axes.next().is_none().then_some((self.source(x), axis))
    }

    fn is_last_axis(&self, x: Id, axis: Id) -> bool {
        let last = self.value(x).shape.len() as f64 - 1.0;
        self.value(axis).scalar().is_some_and(|axis| axis == -1.0 || axis == last)
    }

    /// `x` for `x - mean(x)` along this axis.
    fn centered(&self, id: Id, axis: usize) -> Option<Id> {
        let [x, mean] = self.inputs(id, "Sub")?;
        (self.reduced(mean, "ReduceMean")? == (self.source(x), axis)).then(|| self.source(x))
    }

    /// `x / sqrt(spread)`, if the latter is the mean square of `x` plus a constant.
    fn norm(&self, x: Id, spread: Id) -> Option<Tensor<'g>> {
        let (variance, eps) = self.plus_scalar(spread).filter(|it| (0.0..1e9).contains(&it.1))?;
        let (squares, axis) = self.reduced(variance, "ReduceMean")?;
        let doubled = self.inputs(squares, "Mul").filter(|[a, b]| a == b).map(|it| it[0]);
        let squared = self.power(squares, 2.0).or(doubled)?;
        let rows = |id| Some(self.tensor(id)?.transpose(axis as isize, -1));
        let normalized = match self.centered(x, axis) {
            _ if self.value(squares).shape != self.value(x).shape => return None,
            Some(raw) if self.centered(squared, axis) == Some(raw) => {
                rows(raw)?.layer_norm(eps as f32)
            }
            _ if self.source(squared) == self.source(x) => {
                rows(self.source(x))?.rms_norm(eps as f32)
            }
            _ => return None,
        };
        Some(normalized.transpose(axis as isize, -1))
    }

    fn exact_quotient(&self, id: Id) -> Option<Tensor<'g>> {
        let [x, y] = self
            .inputs(id, "Div")
            .filter(|_| self.source(id) == id && self.value(id).kind == Type::F32)?;
        Some(self.builder.exact_quotient(self.tensor(x)?, self.tensor(y)?))
    }

    fn log_sum_exp(&self, sum: Id) -> Option<Tensor<'g>> {
        let (terms, axis) = self.reduced(sum, "ReduceSum")?;
        Some(log_sum_exp(self.tensor(self.unary(terms, "Exp")?)?, axis as isize))
    }

    /// PyTorch exports `atan2` as `atan(y / x)`, turned by π where `x < 0`. Where `y` is 0, as in the
    /// first bin of a spectrum, that form gives -π or NaN, and the model was trained with π or 0.
    fn atan2(&self, is_left: Id, turned: Id, angle: Id) -> Option<Tensor<'g>> {
        let [y, x] = self.inputs(self.unary(angle, "Atan")?, "Div")?;
        let [is_above, added, subtracted] = self.inputs(turned, "Where")?;
        let steps = [
            (is_left, "Less", x, 0.0),
            (is_above, "Greater", y, 0.0),
            (added, "Add", angle, PI),
            (subtracted, "Sub", angle, PI),
        ];
        let is_there = |(id, op, operand, number)| {
            let is_number = |id| self.value(id).scalar().is_some_and(|it| is_near(it, number));
            self.inputs(id, op).is_some_and(|[a, b]| a == operand && is_number(b))
        };
        let without_sign_of_zero = |id| self.tensor(id).map(|it| it.equals(0.0).select(0.0, it));
        steps.into_iter().all(is_there).then_some(())?;
        Some(without_sign_of_zero(y)?.atan2(without_sign_of_zero(x)?))
    }

    /// A product as one scalar and its other factors. It does not look into `whole`.
    fn factors(&self, ids: &[Id], whole: Option<Id>) -> Option<(f64, Vec<Id>)> {
        let (mut scale, mut factors, mut open) = (1.0, Vec::new(), ids.to_vec());
        for _ in 0..MAX_DEPTH {
            let Some(id) = open.pop().map(|id| self.source(id)) else {
                return Some((scale, factors));
            };
            if Some(id) == whole {
                factors.push(id);
            } else if let Some(scalar) = self.value(id).scalar() {
                scale *= scalar;
            } else if let Some((x, scalar)) = self.times_scalar(id) {
                scale *= scalar;
                open.push(x);
            } else if let Some(both) = self.inputs::<2>(id, "Mul") {
                open.extend(both);
            } else if let Some(x) = self.power(id, 3.0) {
                open.extend([x; 3]);
            } else {
                factors.push(id);
            }
        }
        None
    }

    /// `x / 2 * (1 + erf(x / √2))`, or the form with `tanh`.
    fn gelu(&self, operands: [Id; 2]) -> Option<Tensor<'g>> {
        let argument = |gate: Id| {
            let (curve, _) = self.plus_scalar(gate).filter(|it| it.1 == 1.0)?;
            if let Some((x, scale)) = self.unary(curve, "Erf").and_then(|it| self.times_scalar(it))
            {
                let is_right = is_near(scale, FRAC_1_SQRT_2) || is_near(1.0 / scale, 2_f64.sqrt());
                return is_right.then(|| (self.source(x), true));
            }
            let (sum, scale) = self.times_scalar(self.unary(curve, "Tanh")?)?;
            self.orders(sum, "Add").find_map(|[x, cubic]| {
                let x = self.source(x);
                let (weight, factors) = self.factors(&[cubic], Some(x))?;
                let is_right = is_near(scale, FRAC_2_PI.sqrt()) && is_near(weight, 0.044715);
                (is_right && factors == [x; 3]).then_some((x, false))
            })
        };
        let (_, all) = self.factors(&operands, None)?;
        let (gate, (x, is_erf)) = all.into_iter().find_map(|id| Some((id, argument(id)?)))?;
        let (scale, factors) = self.factors(&operands, Some(x))?;
        let x = (scale == 0.5 && (factors == [gate, x] || factors == [x, gate])).then_some(x)?;
        self.tensor(x).map(if is_erf { Tensor::gelu_erf } else { Tensor::gelu })
    }

    /// `x * cos + concat(-second half of x, first half of x) * sin`
    fn rope(&self, straight: Id, turned: Id) -> Option<Tensor<'g>> {
        let (x, sin) = self.orders(turned, "Mul").find_map(|[halves, sin]| {
            let [negated, first] = self.inputs(halves, "Concat")?;
            let x = self.half(first, 0)?;
            let is_turned = self.half(self.unary(negated, "Neg")?, 1)? == x;
            (is_turned && self.value(halves).shape == self.value(x).shape).then_some((x, sin))
        })?;
        let [_, cos] = self.orders(straight, "Mul").find(|it| self.source(it[0]) == x)?;
        let shape = &self.value(x).shape;
        let len = *shape.last()?;
        let angles = |id: Id| {
            let own = &self.value(id).shape;
            let mut pairs = own.iter().rev().zip(shape.iter().rev());
            let fits = own.len() <= shape.len() && pairs.all(|(&a, &b)| a == 1 || a == b);
            let is_doubled = fits && own.last() == Some(&len) && self.has_equal_halves(id, 0);
            is_doubled.then(|| self.tensor(id))?.map(|angles| angles.slice(-1, ..len / 2))
        };
        Some(self.tensor(x)?.rotate_pairs(angles(cos)?, angles(sin)?, Pairing::Halves))
    }

    /// The tensor of whose rows this is half number `which`.
    fn half(&self, id: Id, which: usize) -> Option<Id> {
        let (node, inputs) = self.producer(id).filter(|(node, _)| node.op == "Slice")?;
        let (x, half) = (*inputs.first().filter(|_| node.opset >= 10)?, &self.value(id).shape);
        let (&len, outer) = self.value(x).shape.split_last()?;
        let start = self.value(*inputs.get(1)?).scalar()?;
        let is_dense = inputs.get(4).is_none_or(|&step| self.value(step).scalar() == Some(1.0));
        let is_half = len.is_multiple_of(2) && half.split_last() == Some((&(len / 2), outer));
        (is_dense && is_half && start == (which * len / 2) as f64).then(|| self.source(x))
    }

    /// Whether each row is certain to be its first half twice.
    fn has_equal_halves(&self, id: Id, depth: usize) -> bool {
        let value = self.value(id);
        let Some(&len) = value.shape.last().filter(|_| depth < MAX_DEPTH) else { return false };
        if let Some(array) = value.array() {
            let mut rows = array.bytes.chunks(array.dtype.bytes(len).max(1));
            return rows.all(|row| row[..row.len() / 2] == row[row.len() / 2..]);
        }
        let Some((node, inputs)) = self.producer(id) else { return false };
        let rank = inputs.first().map_or(0, |&it| self.value(it).shape.len());
        let x = match (node.op, &inputs[..]) {
            ("Concat", &[a, b]) => return a == b && self.value(a).shape.last() == Some(&(len / 2)),
            ("Cos" | "Sin" | "Unsqueeze" | "Squeeze" | "Reshape" | "Expand", &[x, ..]) => Some(x),
            ("Gather", &[x, _]) if rank > 1 && node.int("axis").ok() == Some(0) => Some(x),
            _ => self.times_scalar(id).map(|it| it.0),
        };
        x.is_some_and(|x| {
            self.value(x).shape.last() == Some(&len) && self.has_equal_halves(x, depth + 1)
        })
    }
}
