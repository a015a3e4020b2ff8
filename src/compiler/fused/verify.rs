//! What lowering takes for granted about a fused graph.

use super::node::{Fused, Node, Tail};
use crate::graph::expr::{Expr, Step};
use crate::graph::ir::{Operation, Role, Value};
use crate::graph::prim::{Fusion, Leaf, Op};
use crate::graph::{Checked, require};

impl Operation for Fused {
    fn name(&self) -> &'static str {
        self.name()
    }

    fn leaf(&self) -> Option<&Leaf> {
        if let Some(Op::Leaf(leaf)) = &self.core { Some(leaf) } else { None }
    }

    fn check(node: &Node) -> Checked<()> {
        if node.leaf().is_some() || node.output().shape.contains(&0) {
            return Ok(());
        }
        require!(!node.is_void(), "it reads an empty operand");
        check_stages(node)?;
        check_core(node)?;
        check_expressions(node)
    }
}

/// Each stage goes with a core whose kernel can do it.
fn check_stages(node: &Node) -> Checked<()> {
    let Fused { prologue, norm, core, tail, .. } = &node.op;
    require!(!matches!(core, Some(Op::Map(_))), "a map is an epilogue, not a core");
    let has_kernel = matches!(
        (core, norm, tail),
        (_, None, None)
            | (Some(Op::Matmul), _, None | Some(Tail::Rope(_)))
            | (Some(Op::Rope(_)), _, None)
            | (Some(Op::TopK(_)), None, Some(Tail::Routing(_)))
            | (Some(Op::Softmax), None, Some(Tail::Sinkhorn { .. }))
    );
    require!(has_kernel, "no kernel of it has the norm {norm:?} and the tail {tail:?}");
    let needed = match prologue {
        Some(_) => Fusion::PrologueAndEpilogue,
        None if node.op.epilogue != Expr::result() => Fusion::Epilogue,
        None => Fusion::None,
    };
    require!(needed <= node.op.fusion(), "its kernels cannot do that elementwise work");
    for (role, operand) in &node.inputs {
        let is_computed = *role == Role::X && prologue.is_some();
        require!((operand.value == Value::PROLOGUE) == is_computed, "{role} has the wrong source");
    }
    Ok(())
}

/// The core's shape rule holds for its own operands, and output 0 has its elements.
fn check_core(node: &Node) -> Checked<()> {
    // A fused norm leaves `X` its rows, but not the shape that the rule knows.
    let (Some(core), None) = (&node.op.core, node.op.norm) else { return Ok(()) };
    let is_own = |role: &Role| match role {
        Role::Cosines | Role::Sines => node.op.rope().is_none(),
        _ => *role < Role::Arg(0),
    };
    let own: Vec<_> = node.inputs.iter().filter(|(role, _)| is_own(role)).cloned().collect();
    let results = core.infer(&own, Some(node.output()))?;
    let slots = node.input(Role::Mix).map_or(1, |mix| mix.shape().row_len());
    let fits = results[0].shape.elements() == slots * node.output().shape.elements();
    require!(fits, "its core gives {}, not {}", results[0], node.output());
    require!(results[1..] == node.outputs[1..], "its later outputs are not its core's");
    Ok(())
}

fn check_expressions(node: &Node) -> Checked<()> {
    let output = node.output();
    let result_is_int = match &node.op.core {
        None => None,
        Some(Op::Concat(_)) => Some(node[Role::Part(0)].dtype.is_integer()),
        Some(Op::Custom(custom)) => Some(custom.dtype.is_integer()),
        Some(Op::Argsort(_) | Op::JoinWords) => Some(true),
        Some(Op::Blocks(_)) => Some(output.dtype.is_integer()),
        Some(Op::Philox(_)) => Some(false),
        Some(_) => Some(node.input(Role::X).is_some_and(|x| x.dtype.is_integer())),
    };
    let (epilogue, elements) = (&node.op.epilogue, output.shape.elements());
    let is_int = check_expr(node, epilogue, [Role::Arg, Role::Table], elements, result_is_int)?;
    require!(is_int == output.dtype.is_integer(), "its epilogue does not give {}", output.dtype);

    let Some(prologue) = &node.op.prologue else { return Ok(()) };
    let (x, roles) = (&node[Role::X], [Role::PrologueArg, Role::PrologueTable]);
    let is_int = check_expr(node, prologue, roles, x.shape().elements(), None)?;
    require!(is_int == x.dtype.is_integer(), "its prologue does not give {}", x.dtype);
    Ok(())
}

/// Returns whether the value is an integer.
fn check_expr(
    node: &Node,
    expr: &Expr,
    [arg, table]: [fn(u8) -> Role; 2],
    elements: usize,
    result_is_int: Option<bool>,
) -> Checked<bool> {
    let operand = |role| node.input(role).ok_or_else(|| format!("it has no input {role}"));
    expr.check(|leaf| match *leaf {
        Step::Arg(number) => {
            let operand = operand(arg(number))?;
            require!(operand.shape().elements() == elements, "an argument is {}", operand.shape());
            Ok(operand.dtype.is_integer())
        }
        Step::Lookup { table: number, .. } => Ok(operand(table(number))?.dtype.is_integer()),
        Step::Total { len, .. } => {
            require!(
                elements.is_multiple_of(len as usize),
                "{elements} elements are not rows of {len}"
            );
            Ok(false)
        }
        Step::Result(number) => {
            let exists = number <= u8::from(node.has(Role::SecondWeight));
            result_is_int.filter(|_| exists).ok_or_else(|| format!("there is no result {number}"))
        }
        _ => Err("only lowering joins writes".to_owned()),
    })
}
