//! The structure of a file.

use std::fmt;

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::bounded::{List, Name};
use super::ops::SavedOp;
use super::values::is_default;
use crate::dtype::{DType, Shape};
use crate::graph::ir::Role;

const MAX_NODES: usize = 1 << 18;
const MAX_OUTPUTS: usize = 1 << 16;
const MAX_CHECKS: usize = 1 << 14;
const MAX_INPUTS: usize = 1 << 13;

type Axes = List<usize, { Shape::MAX_RANK }>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    #[serde(rename = "format")]
    _format: IgnoredAny,
    #[serde(rename = "version")]
    _version: IgnoredAny,
    pub nodes: List<SavedNode, MAX_NODES>,
    pub outputs: List<Output, MAX_OUTPUTS>,
    pub checks: Option<List<Check, MAX_CHECKS>>,
    pub parameters: Option<List<Name, MAX_NODES>>,
}

/// Indices that must be below `len` in every run.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Check {
    pub op: Name,
    pub len: usize,
    pub ids: Reference,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SavedNode {
    pub id: usize,
    pub op: SavedOp,
    #[serde(default, skip_serializing_if = "Inputs::is_empty")]
    pub inputs: Inputs,
    pub results: List<Type, 8>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Type {
    #[serde(rename = "type")]
    pub dtype: DType,
    pub shape: Axes,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Reference {
    pub node: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub result: u8,
    /// Without one, the whole value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub view: Option<View>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct View {
    pub shape: Axes,
    pub strides: Axes,
    #[serde(default, skip_serializing_if = "is_default")]
    pub offset: usize,
    /// Whether it shows an `I64` value as twice as many `I32`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub words: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Output {
    pub name: Name,
    pub node: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub result: u8,
}

/// An object from each role's name to its operand.
#[derive(Default)]
pub(super) struct Inputs(pub Vec<(Role, Reference)>);

impl Inputs {
    /// The order of an object's keys means nothing, but that of a node's parts does.
    pub fn sorted(mut inputs: Vec<(Role, Reference)>) -> Self {
        inputs.sort_by_key(|(role, _)| *role);
        Self(inputs)
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Serialize for Inputs {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.iter().map(|(role, operand)| (role.to_string(), operand)))
    }
}

impl<'de> Deserialize<'de> for Inputs {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(InputsVisitor)
    }
}

struct InputsVisitor;

impl<'de> Visitor<'de> for InputsVisitor {
    type Value = Inputs;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of inputs")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Inputs, A::Error> {
        let mut inputs = Vec::new();
        while let Some((Name(name), operand)) = entries.next_entry()? {
            if inputs.len() == MAX_INPUTS {
                return Err(Error::custom(format!("a node has more than {MAX_INPUTS} inputs")));
            }
            let unknown = || Error::custom(format!("no op has an input {name:?}"));
            inputs.push((Role::named(&name).ok_or_else(unknown)?, operand));
        }
        Ok(Inputs::sorted(inputs))
    }
}
