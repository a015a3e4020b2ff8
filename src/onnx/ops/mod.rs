//! The operators, each a row that says what it takes and how it is translated.

mod activation;
mod arithmetic;
mod attention;
mod conv;
mod host;
mod index;
mod loss;
mod matmul;
mod microsoft;
mod microsoft_attention;
mod norm;
mod pool;
mod quantized;
mod reduce;
mod resize;
mod rnn;
mod sampling;
mod sequence;
mod shape;
mod signal;
mod source;

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::LazyLock;

use super::array::Array;
use super::call::{Call, Outputs};
use super::node::{Attribute, Node};
use crate::Result;
pub(super) use reduce::log_sum_exp;

pub(super) type Translate = for<'g> fn(&Call<'_, 'g>) -> Outputs<'g>;
type Compute = fn(&Node, &[Option<Array>]) -> Result<Vec<Array>>;

/// As a number of inputs.
const ANY: usize = usize::MAX;

#[derive(Clone, Copy)]
pub(super) enum Run {
    /// It adds ops to the graph. If all its inputs are known, the host folds those.
    Graph(Translate),
    /// Likewise, but it is never folded: it is random, or it only passes values on.
    Unfolded(Translate),
    /// The size of its result depends on the data, so the host computes it between two stages.
    Host(Compute),
    /// It has subgraphs.
    Control,
}

#[derive(Clone, Copy)]
pub(super) struct Op {
    /// With its domain, unless that is the standard one.
    pub name: &'static str,
    /// The most inputs that it takes.
    pub inputs: usize,
    /// Each is `name=default`, or `name:kind` if it has none. Any other attribute is refused.
    attributes: &'static str,
    /// The inputs whose values the host must know, since they decide sizes.
    pub on_host: &'static [usize],
    /// The inputs of which it uses only the type and the shape.
    pub unread: &'static [usize],
    pub run: Run,
    /// What of its definition is refused, for the manual.
    limits: &'static str,
}

const fn row(name: &'static str, inputs: usize, attributes: &'static str, run: Run) -> Op {
    Op { name, inputs, attributes, on_host: &[], unread: &[], run, limits: "" }
}

const fn op(name: &'static str, inputs: usize, attributes: &'static str, run: Translate) -> Op {
    row(name, inputs, attributes, Run::Graph(run))
}

const CONTROL: &[Op] = &[
    row("If", 1, "then_branch:graph else_branch:graph", Run::Control).on_host(&[0]),
    row("Loop", ANY, "body:graph", Run::Control).on_host(&[0, 1]),
    row(
        "Scan",
        ANY,
        "body:graph num_scan_inputs:int scan_input_axes:ints scan_input_directions:ints \
         scan_output_axes:ints scan_output_directions:ints",
        Run::Control,
    ),
];

const FAMILIES: &[(&str, &[Op])] = &[
    ("Arithmetic and logic", arithmetic::OPS),
    ("Activations", activation::OPS),
    ("Constants and random numbers", source::OPS),
    ("Shapes", shape::OPS),
    ("Indexing", index::OPS),
    ("Reductions", reduce::OPS),
    ("Norms", norm::OPS),
    ("Products", matmul::OPS),
    ("Attention", attention::OPS),
    ("Convolutions", conv::OPS),
    ("Pooling", pool::OPS),
    ("Resizing", resize::OPS),
    ("Sampling images", sampling::OPS),
    ("Recurrent layers", rnn::OPS),
    ("Signals", signal::OPS),
    ("Losses", loss::OPS),
    ("Quantization", quantized::OPS),
    ("Sequences", sequence::OPS),
    ("Control flow", CONTROL),
    ("Computed on the host", host::OPS),
    ("ONNX Runtime's own", microsoft::OPS),
    ("ONNX Runtime's attention", microsoft_attention::OPS),
];

static ALL: LazyLock<Vec<&Op>> = LazyLock::new(|| FAMILIES.iter().flat_map(|it| it.1).collect());

/// An operator and its position in the table.
pub(super) fn find(name: &str) -> Option<(usize, &'static Op)> {
    static ROWS: LazyLock<HashMap<&str, usize>> =
        LazyLock::new(|| ALL.iter().enumerate().map(|(row, op)| (op.name, row)).collect());
    ROWS.get(name).map(|&row| (row, at(row)))
}

pub(super) fn at(row: usize) -> &'static Op {
    ALL[row]
}

/// The supported operators and their limits, as the Markdown tables of the manual.
pub fn table() -> String {
    let mut text = "| Family | Operators |\n|---|---|\n".to_owned();
    for (family, ops) in FAMILIES {
        let mut names =
            Vec::from_iter(ops.iter().map(|op| op.name.trim_start_matches("com.microsoft.")));
        names.sort_unstable();
        writeln!(text, "| {family} | {} |", names.join(", ")).ok();
    }
    text += "\n| Operator | Refused |\n|---|---|\n";
    for op in ALL.iter().filter(|op| !op.limits.is_empty()) {
        writeln!(text, "| {} | {} |", op.name, op.limits).ok();
    }
    text
}

impl Op {
    const fn on_host(self, on_host: &'static [usize]) -> Self {
        Self { on_host, ..self }
    }

    const fn unread(self, unread: &'static [usize]) -> Self {
        Self { unread, ..self }
    }

    const fn refuses(self, limits: &'static str) -> Self {
        Self { limits, ..self }
    }

    pub fn defaults(&self) -> impl Iterator<Item = (&'static str, Attribute)> + use<> {
        let pairs = self.attributes.split_whitespace().filter_map(|it| it.split_once('='));
        pairs.map(|(name, text)| (name, parsed(text)))
    }

    /// The name of the attribute, if the operator takes it with such a value.
    pub fn attribute(&self, name: &str, value: Option<&Attribute>) -> Option<&'static str> {
        self.attributes.split_whitespace().find_map(|entry| {
            let (own, rest) = entry.split_once(['=', ':']).filter(|it| it.0 == name)?;
            let wanted = if entry.contains('=') { kind(&parsed(rest)) } else { rest };
            (kind(value?) == wanted).then_some(own)
        })
    }
}

fn parsed(default: &str) -> Attribute {
    (default.parse().map(Attribute::Int).ok())
        .or_else(|| default.parse().map(Attribute::Float).ok())
        .unwrap_or_else(|| Attribute::Text(default.to_owned()))
}

fn kind(attribute: &Attribute) -> &'static str {
    match attribute {
        Attribute::Int(_) => "int",
        Attribute::Float(_) => "float",
        Attribute::Text(_) => "text",
        Attribute::Ints(_) => "ints",
        Attribute::Floats(_) => "floats",
        Attribute::Texts(_) => "texts",
        Attribute::Tensor(_) => "tensor",
        Attribute::Graph(_) => "graph",
    }
}
