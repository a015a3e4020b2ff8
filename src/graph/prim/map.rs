//! Elementwise work, which includes copies, conversions and writes of state.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::{DType, Shape, ShortVec};
use crate::graph::expr::{Expr, Real, Step, StepId};
use crate::graph::func::Func;
use crate::graph::grad::view::{self, Share};
use crate::graph::grad::{Backward, widened};
use crate::graph::ir::{Role, ValueType};
use crate::graph::layout::Layout;
use crate::graph::{Checked, Tensor, Term, require};

/// Computes an expression of the `Arg`s, which have the result's shape. It reads quantized ones
/// as floats. Only this primitive has a `Destination`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Map(pub Expr);

impl Map {
    /// Takes its argument from one type to another. Storing does the rounding.
    pub fn conversion(from: DType, to: DType) -> Self {
        let mut expr = Expr::copy();
        if to == DType::Bool {
            let literal = |bit| {
                if from.is_integer() { Step::Int(bit) } else { Step::Float(Real::new(bit as f32)) }
            };
            let [one, zero] = [1, 0].map(|bit| expr.push(literal(bit)));
            expr.apply(Func::Select, [0, one, zero]);
        }
        let value = expr.last();
        match (from.is_integer(), to.is_integer()) {
            (true, false) => expr.push(Step::Cast(DType::F32, value)),
            (false, true) => expr.push(Step::Cast(DType::I32, value)),
            _ => 0,
        };
        Self(expr)
    }

    /// From the low and the high word of an `I64` to the nearest `I32`.
    pub fn narrowing() -> Self {
        let mut expr = Expr::default();
        let [low, high] = [0, 1].map(|arg| expr.push(Step::Arg(arg)));
        let [zero, least, most] = [0, i32::MIN, i32::MAX].map(|value| expr.push(Step::Int(value)));
        let [low_sign, high_sign] = [low, high].map(|word| expr.apply(Func::Less, [word, zero]));
        let excess = expr.apply(Func::Add, [high, low_sign]);
        let bound = expr.apply(Func::Select, [high_sign, least, most]);
        expr.apply(Func::Select, [excess, bound, low]);
        Self(expr)
    }

    /// Whether the value is an integer. Fusion relies on more than types: each argument is read by
    /// one step, and each step but the last by a later one. It takes each argument's type out of `unread`.
    fn check_expr(&self, unread: &mut [Option<DType>]) -> Checked<bool> {
        let Self(expr) = self;
        let is_int = expr.check(|leaf| {
            let Step::Arg(arg) = *leaf else { return Err("it is fused".to_owned()) };
            let dtype = unread.get_mut(usize::from(arg)).and_then(Option::take);
            Ok(dtype
                .ok_or_else(|| format!("arg{arg} is missing, or was read before"))?
                .is_integer())
        })?;
        let mut is_used: ShortVec<bool, 16> = expr.steps[1..].iter().map(|_| false).collect();
        for step in &expr.steps {
            step.operands().iter().for_each(|&id| is_used[usize::from(id)] = true);
        }
        if let Some(id) = is_used.iter().position(|is_used| !is_used) {
            return Err(format!("step {id} is not used"));
        }
        match unread.iter().position(Option::is_some) {
            Some(arg) => Err(format!("arg{arg} is not used")),
            None => Ok(is_int),
        }
    }
}

impl Primitive for Map {
    fn name(&self) -> &'static str {
        "map"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let ValueType { dtype, shape } = operands.declared()?;
        let mut args = ShortVec::<Option<DType>, 4>::default();
        while let Some(role) = u8::try_from(args.len()).ok().map(Role::Arg)
            && operands.peek(role).is_some()
        {
            args.push(Some(operands.shaped(role, Kind::Any, shape)?.dtype));
        }
        require!(
            dtype.is_writable(),
            "{dtype} cannot be written; of the quantized types, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and \
             IQ4_NL can"
        );
        let is_int = self.check_expr(&mut args)?;
        require!(is_int == dtype.is_integer(), "its last step must be cast to give {dtype}");
        if operands.peek(Role::Destination).is_none() {
            return gives(*dtype, shape);
        }

        let destination = operands.take(Role::Destination, Kind::Any)?;
        let (dtype, mut shape) = (destination.dtype, destination.shape().clone());
        require!(
            !destination.layout.may_overlap(),
            "a broadcast or overlapping view cannot be written"
        );
        // Splitting a write by rows goes by its first argument.
        require!(!args.is_empty(), "a write must have an arg0");
        if operands.peek(Role::Rows).is_some() {
            let has_rows = shape.len() > usize::from(dtype.is_quantized());
            require!(has_rows, "{} has no rows", destination.describe());
            [shape.0[0]] = operands.extents(Role::Rows, Kind::Ints)?;
        }
        require!(!shape.contains(&0), "a write cannot be empty");
        gives(dtype, shape)
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        use Role::{Destination, Rows};
        if !node.has(Rows) {
            return (0..node.rank).map(|axis| node.all_but(&[], axis)).collect();
        }
        let entries =
            [node.all_but(&[Destination], 0), Cut::along([(Destination, 0)]).indexed_by(Rows)];
        entries.into_iter().chain((1..node.rank).map(|axis| node.all_but(&[Rows], axis))).collect()
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        let node = step.node;
        require!(
            !node.output().dtype.is_quantized(),
            "quantizing at {} has no gradient",
            node.location
        );
        if node.writes_state() {
            gradient_of_write(step)
        } else {
            gradient_of_function(&self.0, step)
        }
    }
}

/// What was written gets the gradient of its place, and the previous version all the rest.
fn gradient_of_write(step: &mut Backward<'_, '_>) -> Checked<()> {
    let (node, graph, dy) = (step.node, step.graph(), step.dy());
    let place = &node[Role::Destination];
    let rows = node.has(Role::Rows).then(|| step.input(Role::Rows));
    step.give(Role::Arg(0), |_| {
        let at_place = view::seen_through(dy, &place.layout);
        Ok(rows.map_or(at_place, |rows| at_place.get_rows(rows)))
    })?;

    if step.wants(Role::Destination) {
        let one = graph.constant(&[1.0_f32], []);
        let is_written = rows.map_or(one, |rows| {
            let entries = place.shape()[0];
            let along_first = (0..place.shape().len()).map(|i| if i == 0 { entries } else { 1 });
            let counts = one.broadcast_to(rows.shape()).index_add(rows, entries);
            counts.reshape(along_first.collect::<Shape>())
        });
        let shape = step.forward.shape(place.value);
        let marks = vec![Share::new(place, is_written.broadcast_to(place.shape()))];
        let rest = view::total(graph, marks, shape)?.select(0.0, dy);
        step.add_share(&place.with_layout(Layout::contiguous(shape)), rest);
    }
    Ok(())
}

/// What the builder makes is a copy or one function of operands and numbers.
fn gradient_of_function(expr: &Expr, step: &mut Backward<'_, '_>) -> Checked<()> {
    let Step::Apply(func, args) = expr.step(expr.last()) else {
        return step.give(Role::Arg(0), |step| Ok(step.dy()));
    };
    for (position, &arg) in args.iter().enumerate() {
        let Step::Arg(arg) = *expr.step(arg) else { continue };
        let role = Role::Arg(arg);
        if step.wants(role) {
            let other = term(expr, step, args[if position == 0 { args.len() - 1 } else { 0 }]);
            let (x, y) = (widened(step.input(role)), widened(step.output(0)));
            if let Some(dx) = derivative(*func, position, x, other, y, step.dy()) {
                step.give(role, |_| Ok(dx))?;
            }
        }
    }
    Ok(())
}

fn term<'g>(expr: &Expr, step: &Backward<'_, 'g>, id: StepId) -> Term<'g> {
    match *expr.step(id) {
        Step::Arg(arg) => Term::Tensor(widened(step.input(Role::Arg(arg)))),
        Step::Cast(_, arg) => term(expr, step, arg),
        Step::Float(value) => Term::Float(value.get()),
        _ => unreachable!("the operands of a float function are tensors and floats"),
    }
}

/// The gradient of `x`, the operand at `position`, or `None` if it is zero everywhere. `other` is
/// a binary function's other operand or `Select`'s condition, and `y` is the result.
fn derivative<'g>(
    func: Func,
    position: usize,
    x: Tensor<'g>,
    other: Term<'g>,
    y: Tensor<'g>,
    dy: Tensor<'g>,
) -> Option<Tensor<'g>> {
    let graph = x.graph();
    let other_tensor = || match other {
        Term::Tensor(tensor) => tensor,
        Term::Float(value) => graph.constant(&[value], []),
        Term::Int(value) => graph.constant(&[value], []),
    };
    // Equal tensors share the gradient. A number is a bound, and leaves all of it to `x`.
    let at_tie = || if matches!(other, Term::Tensor(_)) { dy * 0.5 } else { dy };
    Some(match (func, position) {
        (Func::Add, _) | (Func::Sub, 0) | (Func::RoundEven, _) => dy,
        (Func::Sub | Func::Neg, _) => -dy,
        (Func::Mul, _) => dy * other,
        (Func::Div, 0) => dy / other,
        (Func::Div, _) => -dy * (y / x),
        (Func::Fmod | Func::Remainder, 0) => dy,
        (Func::Fmod | Func::Remainder, _) => -dy * ((other_tensor() - y) / x + 0.5).floor(),
        // As in PyTorch, neither slope is NaN at a base of 0 where the function is constant.
        (Func::Pow, 0) => other_tensor().select(dy * other * x.pow(other_tensor() - 1.0), 0.0),
        (Func::Pow, _) => {
            let base = other_tensor();
            (base.equals(0) & x.ge(0)).select(0.0, dy * y * base.log())
        }
        (Func::Atan2, _) => {
            let square = x * x + other_tensor() * other;
            square.select(dy * other / if position == 0 { square } else { -square }, 0.0)
        }
        (Func::Min, _) => x.gt(other).select(0.0, x.equals(other).select(at_tie(), dy)),
        (Func::Max, _) => x.lt(other).select(0.0, x.equals(other).select(at_tie(), dy)),
        (Func::Select, 1) => other_tensor().select(dy, 0.0),
        (Func::Select, 2) => other_tensor().select(0.0, dy),
        (Func::Relu, _) => y.le(0.0).select(0.0, dy),
        (Func::Abs, _) => dy * (x.gt(0.0) - x.lt(0.0)),
        (Func::Sqrt, _) => dy * 0.5 / y,
        (Func::Rsqrt, _) => dy * -0.5 * y * y * y,
        (Func::Exp, _) => dy * y,
        (Func::Expm1, _) => dy * x.exp(),
        (Func::Log, _) => dy / x,
        (Func::Sin, _) => dy * x.cos(),
        (Func::Cos, _) => -dy * x.sin(),
        (Func::Tanh, _) => dy * (1.0 - y * y),
        (Func::Erf, _) => dy * FRAC_2_SQRT_PI * (-x * x).exp(),
        (Func::Sigmoid, _) => dy * y * (1.0 - y),
        (Func::Silu, _) => dy * gate_slope(x.sigmoid(), x),
        (Func::Gelu, _) => {
            // The gate is saturated out there, and the cube could overflow.
            let (x, scale) = (x.clamp(-20.0, 20.0), 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            let cubic = x * x * x * 0.044715;
            dy * gate_slope(((x + cubic) * scale).sigmoid(), (x + cubic * 3.0) * scale)
        }
        (Func::GeluErf, _) => {
            let density = (x * x * -0.5).exp() * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
            dy * ((x * FRAC_1_SQRT_2).erf() * 0.5 + 0.5 + x * density)
        }
        (Func::Softplus, _) => dy * x.sigmoid(),
        (Func::Less | Func::LessEqual | Func::Equal | Func::Select, _) => return None,
        (Func::Floor | Func::FloorDiv | Func::Detach, _) => return None,
        (Func::WideSumHigh | Func::WideDifferenceHigh | Func::WideProductHigh, _) => return None,
        (Func::WideQuotientLow | Func::WideQuotientHigh | Func::WideLess, _) => return None,
    })
}

/// The derivative of `x × sigmoid(u)`, from that gate and `x × du/dx`.
fn gate_slope<'g>(gate: Tensor<'g>, growth: Tensor<'g>) -> Tensor<'g> {
    gate * (1.0 + growth * (1.0 - gate))
}
