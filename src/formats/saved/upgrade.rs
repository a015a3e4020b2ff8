//! Brings a graph of version 1 up to date.
//!
//! There, attention's second result was the logarithm of each softmax's denominator, and its
//! gradients took that. Both now have a shift and a total: see [`Attention`]. And a `Map` could
//! copy `I64` to `I32`, where it now reads the words.

use std::collections::HashMap;

use crate::dtype::{DType, Shape};
use crate::graph::expr::{Expr, Real, Step};
use crate::graph::func::Func;
use crate::graph::ir::{Ir, Node, Operand, Origin, Role, Value, ValueType};
use crate::graph::layout::Layout;
use crate::graph::prim::{Attention, Concat, Map, Op};
use crate::graph::{Checked, require};

#[derive(Default)]
struct Upgrade {
    ir: Ir,
    /// The new place of each old value.
    moved: HashMap<Value, Value>,
    /// For the logarithms that old readers get, the statistics that they are made of.
    statistics: HashMap<Value, Operand>,
}

/// `old` is not verified yet, but its nodes read only earlier ones.
pub(super) fn from_version_1(old: Ir) -> Checked<Ir> {
    let has_changed = |node: &Node| {
        narrows_i64(node)
            || matches!(
                node.op,
                Op::Attention(Attention { statistics: true, .. }) | Op::AttentionGradient(_)
            )
    };
    if !old.nodes().any(|(_, node)| has_changed(node)) {
        return Ok(old);
    }
    let mut upgrade = Upgrade::default();
    for (id, node) in old.nodes() {
        upgrade.add(id, node.clone()).map_err(|message| format!("node {id}: {message}"))?;
    }
    for (name, value) in old.outputs {
        let value =
            upgrade.moved.get(&value).ok_or_else(|| format!("output {name:?} has no value"))?;
        upgrade.ir.outputs.push((name, *value));
    }
    Ok(upgrade.ir)
}

fn narrows_i64(node: &Node) -> bool {
    matches!(&node.inputs[..], [(Role::Arg(0), x)] if x.dtype == DType::I64)
        && node.op == Op::Map(Map(Expr::copy()))
}

impl Upgrade {
    fn add(&mut self, id: usize, mut node: Node) -> Checked<()> {
        for (_, operand) in &mut node.inputs {
            operand.value = *self.moved.get(&operand.value).ok_or("it reads no value")?;
        }
        if narrows_i64(&node) {
            let x = &node[Role::Arg(0)];
            x.check_view(self.ir.value_type(x.value))?;
            node.inputs = (0..).map(Role::Arg).zip(x.words()).collect();
            node.op = Map::narrowing().into();
        }
        if let (Op::AttentionGradient(_), Some(old)) = (&node.op, node.input(Role::Statistics)) {
            let statistics = self.of_gradient(old, node.location)?;
            node.set_input(Role::Statistics, statistics);
        }
        let has_logarithms = matches!(node.op, Op::Attention(Attention { statistics: true, .. }));
        let rows = node.outputs.get_mut(1).filter(|_| has_logarithms).map(|second| {
            let rows = second.shape.clone();
            second.shape.0.push(2);
            rows
        });
        node.outputs.iter().try_for_each(ValueType::check)?;
        let (outputs, location) = (node.outputs.len() as u8, node.location);
        let new = self.push(node).value;
        let place = |output| (Value { node: id, output }, Value { output, ..new });
        self.moved.extend((0..outputs).map(place));

        let Some(rows) = rows else { return Ok(()) };
        let second = Value { output: 1, ..new };
        let statistics = Operand::whole(second, self.ir.value_type(second));
        let logarithms = self.push(logarithms(&statistics, rows, location)).value;
        self.moved.insert(Value { node: id, output: 1 }, logarithms);
        self.statistics.insert(logarithms, statistics);
        Ok(())
    }

    /// From a logarithm and an overlap for each row, to a shift, a total and the overlap.
    fn of_gradient(&mut self, old: &Operand, location: Origin) -> Checked<Operand> {
        old.check_view(self.ir.value_type(old.value))?;
        require!(old.shape().last() == Some(&2), "statistics must have rows of 2");
        let mut parts = match self.exact_statistics(old) {
            Some(statistics) => vec![statistics],
            // The logarithm is a shift whose total is 1.
            None => {
                let output = ValueType { dtype: old.dtype, shape: old.shape().with_row_len(1) };
                let ones =
                    Node::new(Map(Expr::fill(DType::F32, 1.0)), Vec::new(), output, location);
                vec![column(old, 0), self.push(ones)]
            }
        };
        parts.push(column(old, 1));
        let output = ValueType { dtype: old.dtype, shape: old.shape().with_row_len(3) };
        output.check()?;
        let op = Op::Concat(Concat { axis: old.shape().len() - 1 });
        Ok(self.push(Node::new(op, (0..).map(Role::Part).zip(parts).collect(), output, location)))
    }

    /// Attention's own statistics, if `old` joins their logarithms as `Graph::gradients` did.
    fn exact_statistics(&self, old: &Operand) -> Option<Operand> {
        let joining = &self.ir[old.value.node];
        let first = joining.input(Role::Part(0))?;
        let statistics = self.statistics.get(&first.value)?;
        let is_usual = *old == Operand::whole(old.value, joining.output())
            && joining.op == Op::Concat(Concat { axis: old.shape().len() - 1 })
            && statistics.shape() == old.shape()
            && first.layout == Layout::contiguous(&old.shape().with_row_len(1));
        is_usual.then(|| statistics.clone())
    }

    fn push(&mut self, node: Node) -> Operand {
        let value = Value::first(self.ir.add(node));
        Operand::whole(value, self.ir.value_type(value))
    }
}

fn column(rows: &Operand, at: usize) -> Operand {
    rows.with_layout(rows.layout.slice(rows.shape().len() - 1, at..at + 1, 1))
}

/// `shift + log(total)`, and the lowest finite number where the total is 0.
fn logarithms(statistics: &Operand, shape: Shape, location: Origin) -> Node {
    let mut expr = Expr::default();
    let [shift, total] = [0, 1].map(|arg| expr.push(Step::Arg(arg)));
    let log = expr.apply(Func::Log, [total]);
    let sum = expr.apply(Func::Add, [shift, log]);
    let lowest = expr.push(Step::Float(Real::new(f32::MIN)));
    expr.apply(Func::Max, [sum, lowest]);
    let arg = |at: u8| {
        let layout = column(statistics, at.into()).layout.row_starts();
        (Role::Arg(at), statistics.with_layout(layout))
    };
    let output = ValueType { dtype: DType::F32, shape };
    Node::new(Map(expr), vec![arg(0), arg(1)], output, location)
}
