//! Graphs as JSON. `format` and `ops` spell the file, apart from the IR so that the IR can change.

mod bounded;
mod format;
mod ops;
mod upgrade;
mod values;

use serde::Deserialize;

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::ir::{
    IndexCheck, Ir, Node, NodeId, Operand, Origin, Role, Value, ValueType, no_result, not_earlier,
};
use crate::graph::layout::Layout;
use crate::graph::prim::Leaf;
use crate::graph::{Checked, Graph, require};
use bounded::{List, Name};
use format::{Check, File, Inputs, Output, Reference, SavedNode, Type, View};
use ops::SavedOp;

const FORMAT: &str = "vkgraph";
const VERSION: u64 = 2;

/// The other limits are those of the lists in `format`.
pub(crate) const MAX_BYTES: usize = 64 << 20;

impl Graph {
    /// The graph as JSON, for [`from_json`](Self::from_json) of this or any later version.
    ///
    /// It holds constants, but only the names of weights and state. A graph with a
    /// [`CustomOp`](crate::CustomOp) cannot be saved. `docs/saved-graphs.md` has the format.
    ///
    /// # Errors
    ///
    /// The graph's building error, or [`Error::Unsupported`] if it has a custom op or is over a
    /// limit of the format.
    pub fn to_json(&self) -> Result<String> {
        write(&self.to_ir()?)
            .map_err(|message| Error::Unsupported(format!("the graph cannot be saved: {message}")))
    }

    /// Reads what [`to_json`](Self::to_json) wrote.
    ///
    /// The text need not be trusted. It cannot hold code, and every node is checked against its
    /// op's rule, so that no kernel can be made to leave its buffers.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`], with the node and the rule that it breaks, or the place in the text.
    pub fn from_json(json: &str) -> Result<Self> {
        let ir = read(json).and_then(|ir| ir.verify().map(|()| ir));
        Ok(Self::resumed(
            ir.map_err(|message| Error::Invalid(format!("the saved graph is refused: {message}")))?,
        ))
    }
}

/// One node on each line.
fn write(ir: &Ir) -> Checked<String> {
    fn lines<T: serde::Serialize>(items: &[T]) -> Checked<String> {
        let line = |item| Ok(format!("\n    {}", values::harmless_json(item)?));
        Ok(items.iter().map(line).collect::<Checked<Vec<_>>>()?.join(","))
    }

    let storage = ir.storage();
    let save = |(id, node): (NodeId, &Node)| {
        save_node(id, node, |value| ir.value_type(Value { node: storage[value.node], ..value }))
            .map_err(|message| format!("{} at {}: {message}", node.op.name(), node.location))
    };
    let nodes = ir.nodes().map(save).collect::<Checked<Vec<_>>>()?;
    let output = |(name, value): &(String, Value)| Output {
        name: Name(name.clone()),
        node: value.node,
        result: value.output,
    };
    let outputs: Vec<_> = ir.own_outputs().iter().map(output).collect();
    let parameters: Vec<_> = ir.parameters.iter().map(|name| Name(name.to_string())).collect();
    let mut json = format!("{{\n  \"format\": \"{FORMAT}\",\n  \"version\": {VERSION}");
    for (key, lines, is_optional) in [
        ("nodes", lines(&nodes)?, false),
        ("outputs", lines(&outputs)?, false),
        ("checks", lines(&save_checks(ir))?, true),
        ("parameters", lines(&parameters)?, true),
    ] {
        if !(is_optional && lines.is_empty()) {
            json += &format!(",\n  \"{key}\": [{lines}\n  ]");
        }
    }
    json += "\n}\n";
    // No file is written that would be refused.
    read(&json)?.verify()?;
    Ok(json)
}

fn save_checks(ir: &Ir) -> Vec<Check> {
    let mut computed = ir.outputs[ir.own_outputs().len()..].iter().map(|(_, value)| *value);
    let save = |check: &IndexCheck| {
        let input = Leaf::Input(check.port.clone());
        let value = match check.is_input {
            true => Value::first(ir.nodes().find(|(_, node)| node.leaf() == Some(&input))?.0),
            false => computed.next()?,
        };
        let ids = Operand { value, dtype: check.dtype, layout: check.layout.clone() };
        let ids = reference(&ids, ir.value_type(value));
        Some(Check { op: Name(check.op.to_string()), len: check.len, ids })
    };
    ir.checks.iter().filter_map(save).collect()
}

fn reference(operand: &Operand, stored: &ValueType) -> Reference {
    let Operand { value, dtype, layout } = operand;
    let view = (*operand != Operand::whole(*value, stored)).then(|| View {
        shape: List(layout.shape.to_vec()),
        strides: List(layout.strides.to_vec()),
        offset: layout.offset,
        words: *dtype != stored.dtype,
    });
    Reference { node: value.node, result: value.output, view }
}

fn save_node<'a>(
    id: NodeId,
    node: &Node,
    stored: impl Fn(Value) -> &'a ValueType,
) -> Checked<SavedNode> {
    let reference =
        |(role, operand): &(Role, Operand)| (*role, reference(operand, stored(operand.value)));
    let result = |of: &ValueType| Type { dtype: of.dtype, shape: List(of.shape.to_vec()) };
    Ok(SavedNode {
        id,
        op: SavedOp::of(node)?,
        inputs: Inputs::sorted(node.inputs.iter().map(reference).collect()),
        results: List(node.outputs.iter().map(result).collect()),
    })
}

/// The graph that the text describes, which is yet to be verified.
fn read(json: &str) -> Checked<Ir> {
    /// Read first, because a later version may mean anything by the rest.
    #[derive(Deserialize)]
    struct Header {
        format: Option<String>,
        version: Option<u64>,
    }

    require!(json.len() <= MAX_BYTES, "{} bytes are over the limit of {MAX_BYTES}", json.len());
    let json = json.strip_prefix('\u{feff}').unwrap_or(json);
    let Header { format, version } = values::parse(json)?;
    require!(format.as_deref() == Some(FORMAT), "its \"format\" is not {FORMAT:?}");
    let version = version.ok_or("it has no \"version\"")?;
    require!(
        (1..=VERSION).contains(&version),
        "it has version {version}, and this vkgraph reads 1 to {VERSION}"
    );

    let File { nodes, outputs, checks, parameters, .. } = values::parse(json)?;
    let mut ir = Ir::default();
    let mut storage: Vec<NodeId> = Vec::new();
    for (id, saved) in nodes.0.into_iter().enumerate() {
        require!(saved.id == id, "node {id} has the id {}; ids count from 0", saved.id);
        let stored = |Value { node, output }| {
            let outputs = &ir[*storage.get(node).ok_or_else(|| not_earlier(node))?].outputs;
            outputs.get(usize::from(output)).ok_or_else(|| no_result(node, output))
        };
        let node = load_node(saved, stored).map_err(|message| format!("node {id}: {message}"))?;
        storage.push(node.input(Role::Destination).map_or(id, |old| storage[old.value.node]));
        ir.add(node);
    }
    let output = |Output { name, node, result }| (name.0, Value { node, output: result });
    ir.outputs = outputs.0.into_iter().map(output).collect();
    if version == 1 {
        ir = upgrade::from_version_1(ir)?;
    }
    ir.parameters =
        parameters.iter().flat_map(|names| &names.0).map(|name| name.0.as_str().into()).collect();
    for (number, check) in checks.into_iter().flat_map(|checks| checks.0).enumerate() {
        load_check(check, &mut ir).map_err(|message| format!("check {number}: {message}"))?;
    }
    Ok(ir)
}

fn load_check(Check { op: Name(op), len, ids }: Check, ir: &mut Ir) -> Checked<()> {
    let stored = |Value { node, output }| {
        let outputs = &ir.get(node).ok_or_else(|| not_earlier(node))?.outputs;
        outputs.get(usize::from(output)).ok_or_else(|| no_result(node, output))
    };
    let ids = load_operand(ids, stored)?;
    ids.check_view(stored(ids.value)?)?;
    let are_ids = matches!(ids.dtype, DType::I32 | DType::I64 | DType::U8);
    require!(are_ids, "the ids must be I32, I64 or U8, not {}", ids.dtype);
    require!(!ids.layout.may_overlap(), "the view of the ids overlaps itself");
    require!(op.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'), "{op:?} is no op's name");
    ir.add_check(op.into(), Origin::Saved(ids.value.node), len, ids);
    Ok(())
}

fn load_operand<'a>(
    Reference { node, result, view }: Reference,
    stored: impl Fn(Value) -> Checked<&'a ValueType>,
) -> Checked<Operand> {
    let value = Value { node, output: result };
    let whole = Operand::whole(value, stored(value)?);
    let Some(View { shape: List(shape), strides: List(strides), offset, words }) = view else {
        return Ok(whole);
    };
    require!(shape.len() == strides.len(), "a view must have one stride for each axis");
    require!(!words || whole.dtype == DType::I64, "only I64 has words, not {}", whole.dtype);
    let dtype = if words { DType::I32 } else { whole.dtype };
    Ok(Operand { value, dtype, layout: Layout::from_axes(shape.into_iter().zip(strides), offset) })
}

fn load_node<'a>(
    SavedNode { id, op, inputs, results }: SavedNode,
    stored: impl Fn(Value) -> Checked<&'a ValueType>,
) -> Checked<Node> {
    let operand = |(role, reference)| Ok((role, load_operand(reference, &stored)?));
    let inputs = inputs.0.into_iter().map(operand).collect::<Checked<_>>()?;
    let result = |Type { dtype, shape }| ValueType { dtype, shape: shape.0.into() };
    let outputs: Vec<ValueType> = results.0.into_iter().map(result).collect();
    outputs.iter().try_for_each(ValueType::check)?;
    require!(!outputs.is_empty(), "it has no result");
    Ok(Node {
        op: op.load(&outputs)?,
        inputs,
        outputs: outputs.into(),
        location: Origin::Saved(id),
    })
}
