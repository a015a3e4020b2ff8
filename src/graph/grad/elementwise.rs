//! The derivative of each elementwise function.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::{Backward, widened};
use crate::graph::expr::{Step, StepId};
use crate::graph::func::Func;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor, Term};

/// Before fusion, a `Map` is a copy or one function of operands and numbers.
pub(super) fn map(step: &mut Backward<'_, '_>) -> Checked<()> {
    let expr = &step.node.expr;
    let Step::Apply(func, args) = expr.step(expr.last()) else {
        return step.give(Role::Arg(0), |step| Ok(step.dy()));
    };
    for (position, &arg) in args.iter().enumerate() {
        let Step::Arg(arg) = *expr.step(arg) else { continue };
        let role = Role::Arg(arg);
        if step.wants(role) {
            let other = term(step, args[if position == 0 { args.len() - 1 } else { 0 }]);
            let (x, y) = (widened(step.input(role)), widened(step.output(0)));
            if let Some(dx) = derivative(*func, position, x, other, y, step.dy()) {
                step.give(role, |_| Ok(dx))?;
            }
        }
    }
    Ok(())
}

fn term<'g>(step: &Backward<'_, 'g>, id: StepId) -> Term<'g> {
    match *step.node.expr.step(id) {
        Step::Arg(arg) => Term::Tensor(widened(step.input(Role::Arg(arg)))),
        Step::Cast(_, arg) => term(step, arg),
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
    })
}

/// The derivative of `x × sigmoid(u)`, from that gate and `x × du/dx`.
fn gate_slope<'g>(gate: Tensor<'g>, growth: Tensor<'g>) -> Tensor<'g> {
    gate * (1.0 + growth * (1.0 - gate))
}
