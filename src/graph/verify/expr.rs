//! The rules of a `Map`'s expression.

use crate::dtype::DType;
use crate::graph::expr::{Expr, Step, StepId};
use crate::graph::{Checked, require};

/// Whether the value is an integer, given that of each argument.
///
/// Fusion relies on more than types: each argument is read by one step, and each step but the last
/// by a later one.
pub(super) fn check(expr: &Expr, args_are_ints: &[bool]) -> Checked<bool> {
    let mut unread: Vec<Option<bool>> = args_are_ints.iter().copied().map(Some).collect();
    let mut is_used = vec![false; expr.steps.len()];
    let mut is_int: Vec<bool> = Vec::new();
    for (id, step) in expr.steps.iter().enumerate() {
        let mut read = |&earlier: &StepId| {
            let earlier = usize::from(earlier);
            require!(earlier < id, "there is no step {earlier} before step {id}");
            is_used[earlier] = true;
            Ok(is_int[earlier])
        };
        let gives_int = match step {
            Step::Result(_) => return Err("a map has no result of its own".to_owned()),
            Step::Lookup { .. } | Step::Total { .. } | Step::Store { .. } => {
                return Err("it is fused".to_owned());
            }
            Step::Arg(arg) => (unread.get_mut(usize::from(*arg)).and_then(Option::take))
                .ok_or_else(|| format!("step {id}: arg{arg} is missing, or was read before"))?,
            Step::Float(_) => false,
            Step::Int(_) => true,
            Step::Cast(to, x) => {
                require!(to.is_float() || *to == DType::I32, "step {id} casts to {to}");
                read(x)?;
                *to == DType::I32
            }
            Step::Apply(func, operands) => {
                let (name, arity) = (func.name(), func.arity());
                require!(operands.len() == arity, "step {id}: {name} takes {arity} operands");
                let ints = operands.iter().map(read).collect::<Checked<Vec<bool>>>()?;
                require!(ints.iter().all(|x| *x == ints[0]), "step {id} mixes integers and floats");
                require!(!ints[0] || func.on_ints().is_some(), "step {id}: {name} takes floats");
                ints[0]
            }
        };
        is_int.push(gives_int);
    }
    is_used.pop();
    if let Some(id) = is_used.iter().position(|is_used| !is_used) {
        return Err(format!("step {id} is not used"));
    }
    if let Some(arg) = unread.iter().position(Option::is_some) {
        return Err(format!("arg{arg} is not used"));
    }
    is_int.pop().ok_or_else(|| "it has no steps".to_owned())
}
