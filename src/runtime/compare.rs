//! Finds the first node on which a device disagrees with the CPU.
//!
//! The graph runs once on the device, with its values as outputs. The CPU then computes each from
//! the device's own earlier values, so that an error shows where it arises and never adds up.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::device::Device;
use super::info::DeviceId;
use super::program::Program;
use crate::compiler::passes::partition::port_name;
use crate::compiler::{fused, lower, passes};
use crate::dtype::{DType, Shape, TensorInfo};
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::graph::expr::Expr;
use crate::graph::ir::{Ir, Node, Operand, Role, Value, ValueType};
use crate::graph::layout::Layout;
use crate::graph::prim::{Leaf, Map, Op};
use crate::options::{Options, Precision};

/// The first element that [`Device::compare_with_cpu`] found to be wrong.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Divergence {
    /// The primitive that computed it, with the functions of an elementwise one.
    pub op: String,
    /// The line that built the node, or its `id` in a saved graph.
    pub location: String,
    /// Of the node's result.
    pub shape: Shape,
    /// Of the element, in row-major order.
    pub index: usize,
    /// What the device computed.
    pub device: f64,
    /// What the CPU computed from the same operands. If both are NaN, the graph is the cause.
    pub cpu: f64,
    /// Whether it shows only when the node is fused with those before it.
    pub needs_fusion: bool,
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, location, shape, index, device, cpu, needs_fusion } = self;
        let when = if *needs_fusion { ", only when fused" } else { "" };
        write!(f, "{op} at {location}{when}: element {index} of {shape} is {device}")?;
        match device.is_nan() && cpu.is_nan() {
            true => write!(f, ", as on the CPU"),
            false => write!(f, ", but {cpu} on the CPU"),
        }
    }
}

/// The contents of inputs, weights and state, by name.
pub(crate) type Tensors<'a, 'data> = &'a dyn Fn(&str) -> Option<&'data [u8]>;

impl Device {
    /// Runs a graph here and on the CPU reference, and returns the first node that differs or gives
    /// NaN. Nodes are compared one by one, and then once more as they are fused.
    ///
    /// `tensors` gives the bytes of each input and weight, laid out as in GGUF, and those of state
    /// that should not start as zeros. Floats may be off by `tolerance` times the largest magnitude
    /// in their tensor: 0.02 allows for the rounding of any [`Precision`]. Integers must be equal.
    ///
    /// All of the graph's values are in memory at once.
    pub fn compare_with_cpu<'a>(
        &self,
        graph: &Graph,
        tensors: impl Fn(&str) -> Option<&'a [u8]>,
        tolerance: f64,
    ) -> Result<Option<Divergence>> {
        if !(0.0..f64::INFINITY).contains(&tolerance) {
            return Err(Error::Invalid(format!("the tolerance is {tolerance}")));
        }
        let ir = passes::simplify(graph.to_ir()?);
        let comparison = Comparison { device: self, ir: &ir, tensors: &tensors, tolerance };
        let unfused = self.with_options(Options { fusion: false, ..self.options().clone() });
        let found = Comparison { device: &unfused, ..comparison }.run(&|_| true)?;
        if found.is_some() || !self.options().fusion || self.info().id == DeviceId::Cpu {
            return Ok(found);
        }

        let mut fused = fused::unfused(&ir);
        passes::fuse(&mut fused, &|node| lower::can_run(node, self.limits(), self.options()));
        let outputs: HashSet<Value> = ir.outputs.iter().map(|(_, value)| *value).collect();
        let is_stored = |Value { node, output }| {
            // Output 0 of a fused node with two may have become that of a later node.
            let has_moved = |it: &fused::Node| it.outputs.len() > 1 && !it.op.rules.is_empty();
            fused.get(node).is_some_and(|it| output > 0 || !has_moved(it))
        };
        let is_watched =
            |value| is_stored(value) || outputs.contains(&value) || !runs_on_cpu(&ir[value.node]);
        Ok(comparison.run(&is_watched)?.map(|found| Divergence { needs_fusion: true, ..found }))
    }

    /// Compiles a graph with tensors from the host, and computes it.
    pub(crate) fn compute_once(&self, ir: Ir, tensors: Tensors<'_, '_>) -> Result<Program> {
        let needed = |noun: &str, info: &TensorInfo| {
            let missing = || Error::Invalid(format!("{noun} {info} was not given"));
            tensors(&info.name).ok_or_else(missing)
        };
        let weights = ir.nodes().filter_map(|(_, node)| match node.leaf() {
            Some(Leaf::Weight(name)) => Some(node.info(name)),
            _ => None,
        });
        let weights = weights.map(|info| needed("weight", &info).map(|bytes| (info, bytes)));
        let weights = self.load_slices(weights.collect::<Result<Vec<_>>>()?)?;
        let mut program = self.compile(&Graph::from_ir(ir), &weights)?;
        for info in program.inputs().to_vec() {
            program.set_bytes(&info.name, needed("input", &info)?)?;
        }
        let state = program.state();
        for TensorInfo { name, .. } in state.tensors() {
            tensors(name).map_or(Ok(()), |bytes| state.set_bytes(name, bytes))?;
        }
        program.compute()?;
        Ok(program)
    }
}

#[derive(Clone, Copy)]
struct Comparison<'a, 'data> {
    device: &'a Device,
    ir: &'a Ir,
    tensors: Tensors<'a, 'data>,
    tolerance: f64,
}

impl Comparison<'_, '_> {
    fn run(self, is_watched: &dyn Fn(Value) -> bool) -> Result<Option<Divergence>> {
        let (probed, watched) = with_probes(self.ir, is_watched, false);
        let mut program = self.device.compute_once(probed, self.tensors)?;
        let (infos, mut found) = (program.outputs().to_vec(), HashMap::new());
        for info in &infos {
            found.insert(info.name.as_str(), program.get_bytes(&info.name)?);
        }
        drop(program);

        let options = Options { precision: Precision::Exact, ..Options::default() };
        let cpu = Device::open(DeviceId::Cpu)?.with_options(options);
        let tensors =
            |name: &str| found.get(name).map(Vec::as_slice).or_else(|| (self.tensors)(name));
        let mut reference = cpu.compute_once(with_probes(self.ir, is_watched, true).0, &tensors)?;
        for (value, TensorInfo { name, dtype, .. }) in watched.into_iter().zip(&infos) {
            let node = &self.ir[value.node];
            let got = widened(*dtype, &found[name.as_str()])?;
            let wanted = match runs_on_cpu(node) {
                true => widened(*dtype, &reference.get_bytes(name)?)?,
                false => got.clone(),
            };
            let tolerance = match self.ir.value_type(value).dtype {
                dtype if dtype.is_integer() => 0.0,
                // The least error may tip the rounding to the next level.
                DType::Q8_0 => self.tolerance + 1.0 / 127.0,
                DType::Q4_0 => self.tolerance + 1.0 / 7.0,
                _ => self.tolerance,
            };
            if let Some(index) = first_difference(&got, &wanted, tolerance) {
                return Ok(Some(Divergence {
                    op: match &node.op {
                        Op::Map(Map(expr)) => format!("map {expr}").trim_end().to_owned(),
                        op => op.name().to_owned(),
                    },
                    location: node.location.to_string(),
                    shape: self.ir.value_type(value).shape.clone(),
                    index,
                    device: got[index],
                    cpu: wanted[index],
                    needs_fusion: false,
                }));
            }
        }
        Ok(None)
    }
}

fn runs_on_cpu(node: &Node) -> bool {
    !matches!(&node.op, Op::Custom(custom) if custom.cpu.is_none())
}

fn widened(dtype: DType, bytes: &[u8]) -> Result<Vec<f64>> {
    Ok(match dtype {
        DType::I32 => bytes.as_chunks().0.iter().map(|&x| i32::from_le_bytes(x).into()).collect(),
        DType::I64 => bytes.as_chunks().0.iter().map(|&x| i64::from_le_bytes(x) as f64).collect(),
        _ => dtype.decode(bytes)?.into_iter().map(f64::from).collect(),
    })
}

fn first_difference(got: &[f64], wanted: &[f64], tolerance: f64) -> Option<usize> {
    let largest = wanted.iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most));
    // Devices may flush subnormal numbers to zero.
    let allowed = tolerance * largest + f64::from(f32::MIN_POSITIVE);
    got.iter().zip(wanted).position(|(a, b)| !(a == b || (a - b).abs() <= allowed))
}

/// The graph whose outputs are its watched values, and those values in order. With `are_given`,
/// their readers take them from inputs of the same names instead.
fn with_probes(ir: &Ir, is_watched: &dyn Fn(Value) -> bool, are_given: bool) -> (Ir, Vec<Value>) {
    let (mut probed, mut watched) = (Ir::default(), Vec::new());
    let mut moved: HashMap<Value, Value> = HashMap::new();
    for (id, original) in ir.nodes() {
        let mut node = original.clone();
        node.inputs.iter_mut().for_each(|(_, operand)| operand.value = moved[&operand.value]);
        let copy = (!are_given || runs_on_cpu(&node)).then(|| probed.add(node.clone()));
        for (output, of) in (0..).zip(&node.outputs) {
            let (value, copy) =
                (Value { node: id, output }, copy.map(|node| Value { node, output }));
            moved.extend(copy.map(|copy| (value, copy)));
            if node.leaf().is_some() || !is_watched(value) {
                continue;
            }
            watched.push(value);
            let name = port_name(value);
            // Neither state nor blocks can be outputs, so the CPU goes on with its own.
            let is_read_back = node.writes_state() || of.dtype.is_quantized();
            if let Some(mut probe) = copy {
                if is_read_back {
                    probe = Value::first(probed.add(read_back(&node, probe)));
                }
                probed.outputs.push((name.clone(), probe));
            }
            if are_given && !is_read_back {
                let input =
                    Node::new(Leaf::Input(name.into()), Vec::new(), of.clone(), node.location);
                moved.insert(value, Value::first(probed.add(input)));
            }
        }
    }
    (probed, watched)
}

/// A node that reads what `write` has put in this version of its state, or in its own value.
fn read_back(write: &Node, version: Value) -> Node {
    let view = match write.input(Role::Destination) {
        Some(destination) => Operand { value: version, ..destination.clone() },
        None => Operand::whole(version, write.output()),
    };
    let dtype = view.dtype.number_type();
    let shape = &write.output().shape;
    let Some(rows) = write.input(Role::Rows) else {
        let output = ValueType { dtype, shape: shape.clone() };
        return Node::new(Map(Expr::copy()), vec![(Role::Arg(0), view)], output, write.location);
    };
    let batch_of_one = |x: &Operand| {
        x.with_layout(Layout::from_axes(
            [(1, 0)].into_iter().chain(x.layout.axes()),
            x.layout.offset,
        ))
    };
    let inputs = vec![(Role::X, batch_of_one(&view)), (Role::Ids, batch_of_one(rows))];
    let output = ValueType { dtype, shape: [&[1], &shape[..]].concat().into() };
    Node::new(Op::Gather, inputs, output, write.location)
}
