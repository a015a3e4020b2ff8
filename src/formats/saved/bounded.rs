//! Names and lists with a limit, at which parsing stops.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

const MAX_NAME_BYTES: usize = 1 << 10;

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
