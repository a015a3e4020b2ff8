//! A model's graphs, with names resolved to numbers and functions inlined.

use std::ops::Range;
use std::sync::Arc;

use super::array::{Array, Type};
use crate::Shape;

/// Numbers a value of the file. No two scopes share one.
pub(super) type Slot = usize;

/// The main graph, or a branch or the body of a loop.
#[derive(Debug)]
pub(super) struct Body {
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    /// Each output's declared type and shape, with 0 for what is not fixed.
    pub declared: Vec<Option<(Type, Shape)>>,
    /// Each comes after those that it reads.
    pub nodes: Vec<Arc<Node>>,
    /// Those that it defines. It reads lower ones from the graphs around it.
    pub slots: Range<Slot>,
}

#[derive(Debug)]
pub(super) struct Node {
    /// Distinct within the model.
    pub number: usize,
    /// What errors call it.
    pub label: String,
    /// Its operator's name, and position in the table of operators.
    pub op: &'static str,
    pub row: usize,
    pub opset: i64,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    /// What its subgraphs read from outside.
    pub captures: Vec<Slot>,
    /// With the operator's defaults filled in.
    pub attributes: Vec<(&'static str, Attribute)>,
}

#[derive(Clone, Debug)]
pub(super) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Array),
    Graph(Arc<Body>),
}

macro_rules! getters {
    ($($getter:ident: $variant:ident($x:ident) -> $result:ty = $value:expr;)*) => {$(
        pub fn $getter(&self, name: &str) -> crate::Result<$result> {
            match self.attribute(name) {
                Some(Attribute::$variant($x)) => Ok($value),
                _ => Err(crate::Error::Invalid(format!("the attribute {name} is missing"))),
            }
        }
    )*};
}

impl Node {
    fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// Whether it uses this output.
    pub fn wants(&self, output: usize) -> bool {
        self.outputs.get(output).is_some_and(Option::is_some)
    }

    getters! {
        int: Int(x) -> i64 = *x;
        flag: Int(x) -> bool = *x != 0;
        float: Float(x) -> f32 = *x;
        text: Text(x) -> &str = x;
        int_list: Ints(x) -> &[i64] = x;
        float_list: Floats(x) -> &[f32] = x;
        text_list: Texts(x) -> &[String] = x;
        tensor: Tensor(x) -> &Array = x;
        graph: Graph(x) -> &Body = x;
    }
}
