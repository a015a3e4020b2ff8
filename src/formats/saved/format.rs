//! The structure of a file. Every list has a limit, at which parsing stops.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::ops::SavedOp;
use crate::dtype::{DType, Shape};
use crate::graph::ir::Role;

const MAX_NODES: usize = 1 << 18;
const MAX_OUTPUTS: usize = 1 << 16;
const MAX_CHECKS: usize = 1 << 14;
const MAX_INPUTS: usize = 1 << 13;
const MAX_NAME_BYTES: usize = 1 << 10;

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

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.len() > MAX_NAME_BYTES {
            Err(format!("a name is longer than the limit of {MAX_NAME_BYTES} bytes"))
        } else if name.contains('\0') {
            // Such names are those of the tensors that vkgraph adds to a graph.
            Err(format!("the name {name:?} holds a NUL"))
        } else {
            Ok(Self(name))
        }
    }
}

#[derive(Serialize)]
#[serde(transparent)]
pub(super) struct List<T, const MAX: usize>(pub Vec<T>);

impl<'de, T: Deserialize<'de>, const MAX: usize> Deserialize<'de> for List<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_seq(ListVisitor(PhantomData))
    }
}

struct ListVisitor<T, const MAX: usize>(PhantomData<T>);

impl<'de, T: Deserialize<'de>, const MAX: usize> Visitor<'de> for ListVisitor<T, MAX> {
    type Value = List<T, MAX>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element()? {
            if list.len() == MAX {
                return Err(Error::custom(format!("a list is longer than its limit of {MAX}")));
            }
            list.push(item);
        }
        Ok(List(list))
    }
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
