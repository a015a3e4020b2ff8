//! Turns a file's graphs into [`Body`]s: numbers the values, inlines functions, orders the nodes,
//! and finds all that is not supported.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};
use std::path::Path;
use std::sync::Arc;

use super::port::{Dimension, Port};
use super::proto;
use super::tensors::Tensors;
use crate::onnx::array::{Array, Type};
use crate::onnx::node::{Attribute, Body, Node, Slot};
use crate::onnx::{ensure, ops, refuse};
use crate::{Error, Result};

/// A later one might change what an operator means.
const NEWEST_OPSET: i64 = 29;
/// With each call of a function counted by its nodes.
const MAX_NODES: usize = 1 << 20;
/// Of subgraphs and of functions in each other.
const MAX_DEPTH: usize = 32;

pub(super) struct Resolver<'a> {
    model: &'a proto::Model,
    functions: HashMap<[&'a str; 3], &'a proto::Function>,
    pub tensors: Tensors<'a>,
    pub constants: HashMap<Slot, Array>,
    unsupported: BTreeSet<String>,
    slots: usize,
    nodes: usize,
}

/// The names that a node sees. In a function, an input that the caller left out is `None`.
struct Scope<'a, 's> {
    names: HashMap<&'a str, Option<Slot>>,
    outer: Option<&'s Scope<'a, 's>>,
    depth: usize,
    opsets: &'a [proto::Opset],
    /// The attributes of the function that it is in.
    arguments: &'s [(&'a str, &'a proto::Attribute)],
}

impl<'a> Scope<'a, '_> {
    fn find(&self, name: &str) -> Result<Option<Slot>> {
        match (self.names.get(name), self.outer) {
            _ if name.is_empty() => Ok(None),
            (Some(&slot), _) => Ok(slot),
            (None, Some(outer)) => outer.find(name),
            (None, None) => Err(Error::Invalid(format!("nothing defines the value {name:?}"))),
        }
    }

    /// A node's attributes, with references to the function's replaced.
    fn attributes(&self, node: &'a proto::Node) -> Vec<(&'a str, &'a proto::Attribute)> {
        let value = |own: &'a proto::Attribute| match &*own.reference {
            "" => Some(own),
            name => self.arguments.iter().find(|it| it.0 == name).map(|it| it.1),
        };
        node.attributes.iter().filter_map(|own| Some((&*own.name, value(own)?))).collect()
    }
}

pub(super) fn opset(opsets: &[proto::Opset], domain: &str) -> Option<i64> {
    opsets.iter().find(|opset| short(&opset.domain) == domain).map(|opset| opset.version)
}

fn short(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

impl<'a> Resolver<'a> {
    pub fn new(path: &'a Path, model: &'a proto::Model) -> Self {
        let keyed = |it: &'a proto::Function| ([short(&it.domain), &it.name, &it.overload], it);
        let (functions, tensors) =
            (model.functions.iter().map(keyed).collect(), Tensors::new(path));
        let (constants, unsupported) = Default::default();
        Self { model, functions, tensors, constants, unsupported, slots: 0, nodes: 0 }
    }

    /// Also gives the inputs that have no initializer.
    pub fn main(&mut self, graph: &'a proto::Graph) -> Result<(Body, Vec<&'a proto::ValueInfo>)> {
        let opsets = &self.model.opsets[..];
        let scope = Scope { names: HashMap::new(), outer: None, depth: 0, opsets, arguments: &[] };
        let main = self.body(graph, &scope)?;
        if !self.unsupported.is_empty() {
            let list = Vec::from_iter(std::mem::take(&mut self.unsupported)).join(", ");
            return Err(Error::Unsupported(format!("vkgraph does not support: {list}")));
        }
        Ok((main, free_inputs(graph)))
    }

    fn body(&mut self, graph: &'a proto::Graph, outer: &Scope<'a, '_>) -> Result<Body> {
        let (first, depth) = (self.slots, outer.depth + 1);
        let mut scope = Scope { names: HashMap::new(), outer: Some(outer), depth, ..*outer };
        if !graph.sparse_initializers.is_empty() {
            self.unsupported.insert("sparse initializers".into());
        }
        for tensor in &graph.initializers {
            let (slot, array) = (self.define(&tensor.name, &mut scope)?, self.tensors.read(tensor));
            let array = self.noted(array)?;
            self.constants.extend(array.map(|array| (slot, array)));
        }
        let inputs = free_inputs(graph).into_iter().map(|it| self.define(&it.name, &mut scope));
        let inputs = inputs.collect::<Result<_>>()?;
        let mut nodes = Vec::new();
        self.add_nodes(&graph.nodes, &mut scope, &mut nodes)?;

        let output = |info: &proto::ValueInfo| {
            scope.find(&info.name)?.ok_or_else(|| Error::Invalid("an output has no value".into()))
        };
        let declared = |info| {
            let Port { kind, shape, .. } = Port::new(info).ok()?;
            let extent = |axis| if let Dimension::Fixed(extent) = axis { extent } else { 0 };
            Some((kind, shape?.into_iter().map(extent).collect()))
        };
        Ok(Body {
            inputs,
            outputs: graph.outputs.iter().map(output).collect::<Result<_>>()?,
            declared: graph.outputs.iter().map(declared).collect(),
            nodes: in_order(nodes)?,
            slots: first..self.slots,
        })
    }

    fn define(&mut self, name: &'a str, scope: &mut Scope<'a, '_>) -> Result<Slot> {
        let earlier = scope.names.insert(name, Some(self.slots));
        ensure!(earlier.is_none(), "the value {name:?} is defined twice");
        self.slots += 1;
        Ok(self.slots - 1)
    }

    /// Keeps what is not supported for the list at the end.
    fn noted<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        let Err(Error::Unsupported(what)) = outcome else { return outcome.map(Some) };
        self.unsupported.insert(what.trim_end_matches(" is not supported").to_owned());
        Ok(None)
    }

    fn add_nodes(
        &mut self,
        nodes: &'a [proto::Node],
        scope: &mut Scope<'a, '_>,
        out: &mut Vec<Node>,
    ) -> Result<()> {
        ensure!(scope.depth <= MAX_DEPTH, "graphs and functions nest more than {MAX_DEPTH} deep");
        // Tools that edit models leave nodes out of order, so all names come first.
        for name in nodes.iter().flat_map(|node| &node.outputs).filter(|name| !name.is_empty()) {
            self.define(name, scope)?;
        }
        for node in nodes {
            self.nodes += 1;
            ensure!(self.nodes <= MAX_NODES, "the model has more than {MAX_NODES} nodes");
            let added = self.add_node(node, scope, out);
            self.noted(added)?;
        }
        Ok(())
    }

    fn add_node(
        &mut self,
        node: &'a proto::Node,
        scope: &Scope<'a, '_>,
        out: &mut Vec<Node>,
    ) -> Result<()> {
        let slots = |names: &[String]| names.iter().map(|it| scope.find(it)).collect::<Result<_>>();
        let (inputs, outputs): (Vec<_>, Vec<_>) = (slots(&node.inputs)?, slots(&node.outputs)?);
        let (domain, given) = (short(&node.domain), scope.attributes(node));
        if let Some(function) = self.functions.get(&[domain, &node.op, &node.overload]) {
            return self.inline(function, [&inputs, &outputs], given, scope.depth + 1, out);
        }
        let name =
            if domain.is_empty() { node.op.clone() } else { format!("{domain}.{}", node.op) };
        let Some((row, op)) = ops::find(&name) else { refuse!("{}", name.escape_debug()) };
        let opset = opset(scope.opsets, domain).or(opset(&self.model.opsets, domain));
        let opset = opset.ok_or_else(|| Error::Invalid(format!("no opset is named for {name}")))?;
        if opset > NEWEST_OPSET {
            refuse!("opset {opset} (the newest is {NEWEST_OPSET})");
        }
        if let Some(extra) = inputs.iter().rposition(Option::is_some).filter(|&at| at >= op.inputs)
        {
            refuse!("input {} of {name}", extra + 1);
        }

        let mut attributes = Vec::new();
        for (key, value) in given {
            let value = self.attribute(value, scope)?;
            let Some(key) = op.attribute(key, value.as_ref()) else {
                refuse!("the attribute {} of {name}", key.escape_debug());
            };
            attributes.extend(value.map(|value| (key, value)));
        }
        if let ("Constant", &[Some(slot)]) = (op.name, &outputs[..]) {
            self.constants.insert(slot, constant(&attributes)?);
            return Ok(());
        }
        attributes.extend(op.defaults());

        let mut captures = BTreeSet::new();
        for (_, attribute) in &attributes {
            let Attribute::Graph(body) = attribute else { continue };
            let read = body.nodes.iter().flat_map(|node| reads(node)).chain(&body.outputs);
            captures.extend(read.filter(|&&slot| slot < body.slots.start));
        }
        let own_name = [&node.name].into_iter().chain(&node.outputs).find(|it| !it.is_empty());
        let label = format!("{name} {:?}", own_name.map_or("", |name| name));
        let (number, op, captures) = (self.nodes, op.name, Vec::from_iter(captures));
        out.push(Node { number, label, op, row, opset, inputs, outputs, captures, attributes });
        Ok(())
    }

    /// `None` for a kind that no operator here takes.
    fn attribute(
        &mut self,
        it: &'a proto::Attribute,
        scope: &Scope<'a, '_>,
    ) -> Result<Option<Attribute>> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok(Some(match (it.kind, &it.tensor, &it.graph) {
            (1, ..) => Attribute::Float(it.float),
            (2, ..) => Attribute::Int(it.int),
            (3, ..) => Attribute::Text(text(&it.text)),
            (4, Some(tensor), _) => Attribute::Tensor(self.tensors.read(tensor)?),
            (5, _, Some(graph)) => Attribute::Graph(self.body(graph, scope)?.into()),
            (6, ..) => Attribute::Floats(it.floats.clone()),
            (7, ..) => Attribute::Ints(it.ints.clone()),
            (8, ..) => Attribute::Texts(it.texts.iter().map(|bytes| text(bytes)).collect()),
            _ => return Ok(None),
        }))
    }

    fn inline(
        &mut self,
        function: &'a proto::Function,
        [inputs, outputs]: [&[Option<Slot>]; 2],
        mut arguments: Vec<(&'a str, &'a proto::Attribute)>,
        depth: usize,
        out: &mut Vec<Node>,
    ) -> Result<()> {
        let name = &function.name;
        ensure!(
            inputs.len() <= function.inputs.len() && outputs.len() <= function.outputs.len(),
            "a call of the function {name:?} has too many inputs or outputs"
        );
        arguments.extend(function.defaults.iter().map(|it| (&*it.name, it)));
        let given = inputs.iter().copied().chain(std::iter::repeat(None));
        let names = function.inputs.iter().map(String::as_str).zip(given).collect();
        let (opsets, arguments) = (&function.opsets[..], &arguments[..]);
        let mut scope = Scope { names, outer: None, depth, opsets, arguments };
        self.add_nodes(&function.nodes, &mut scope, out)?;

        let (row, op) = ops::find("Identity").expect("it is in the table");
        for (inner, &outer) in function.outputs.iter().zip(outputs) {
            self.nodes += 1;
            let (inputs, outputs) = (vec![scope.find(inner)?], vec![outer]);
            let (number, label, op) = (self.nodes, format!("the function {name:?}"), op.name);
            let (opset, captures, attributes) = (NEWEST_OPSET, Vec::new(), Vec::new());
            out.push(Node { number, label, op, row, opset, inputs, outputs, captures, attributes });
        }
        Ok(())
    }
}

/// Older files list their initializers among the inputs too.
fn free_inputs(graph: &proto::Graph) -> Vec<&proto::ValueInfo> {
    let initialized = BTreeSet::from_iter(graph.initializers.iter().map(|tensor| &tensor.name));
    graph.inputs.iter().filter(|input| !initialized.contains(&input.name)).collect()
}

fn constant(attributes: &[(&str, Attribute)]) -> Result<Array> {
    let floats = |values: &[f32]| Vec::from_iter(values.iter().map(|&x| f64::from(x)));
    let array = match attributes {
        [(_, Attribute::Tensor(array))] => array.clone(),
        [(_, Attribute::Int(x))] => Array::from_ints(Type::I64, [], &[*x]),
        [(_, Attribute::Ints(all))] => Array::from_ints(Type::I64, [all.len()], all),
        [(_, Attribute::Float(x))] => Array::from_floats(Type::F32, [], &floats(&[*x])),
        [(_, Attribute::Floats(all))] => Array::from_floats(Type::F32, [all.len()], &floats(all)),
        _ => return Err(Error::Invalid("a Constant does not have exactly one value".into())),
    };
    Ok(Array { is_constant: true, ..array })
}

fn reads(node: &Node) -> impl Iterator<Item = &Slot> {
    node.inputs.iter().flatten().chain(&node.captures)
}

/// Keeps the file's order where that is possible, since it tends to keep few values alive.
fn in_order(nodes: Vec<Node>) -> Result<Vec<Arc<Node>>> {
    let nodes = Vec::from_iter(nodes.into_iter().map(Arc::new));
    let mut writers = HashMap::new();
    for (at, node) in nodes.iter().enumerate() {
        writers.extend(node.outputs.iter().flatten().map(|slot| (slot, at)));
    }
    let (mut readers, mut waits) = (vec![Vec::new(); nodes.len()], vec![0_usize; nodes.len()]);
    for (at, node) in nodes.iter().enumerate() {
        for &writer in reads(node).filter_map(|slot| writers.get(slot)) {
            readers[writer].push(at);
            waits[at] += 1;
        }
    }
    let mut ready =
        BinaryHeap::from_iter((0..nodes.len()).filter(|&at| waits[at] == 0).map(Reverse));
    let mut ordered = Vec::new();
    while let Some(Reverse(at)) = ready.pop() {
        ordered.push(nodes[at].clone());
        for &reader in &readers[at] {
            waits[reader] -= 1;
            ready.extend((waits[reader] == 0).then_some(Reverse(reader)));
        }
    }
    match waits.iter().position(|&count| count > 0) {
        Some(at) => Err(Error::Invalid(format!("{} depends on a cycle of nodes", nodes[at].label))),
        None => Ok(ordered),
    }
}
