//! The values of metadata keys, and their bytes in a file.

use std::fmt;

use super::bytes::{Reader, Scalar, put_string};
use super::strings::Strings;
use crate::error::Result;

const STRING_ID: u32 = 8;
const ARRAY_ID: u32 = 9;

macro_rules! values {
    ($($name:ident($rust:ty) = $id:literal,)*) => {
        /// The value of a metadata key. It displays briefly, with control characters escaped.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("One `", stringify!($rust), "`.")] $name($rust),)*
            /// Text.
            String(String),
            /// Any number of values of one type.
            Array(Array),
        }

        /// The elements of an array. Arrays do not nest.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Array {
            $(#[doc = concat!("Of `", stringify!($rust), "`.")] $name(Vec<$rust>),)*
            /// Of text.
            String(Strings),
        }

        impl Value {
            /// Reads a type's number, and then a value of that type.
            pub(super) fn read(reader: &mut Reader) -> Result<Self> {
                Ok(match reader.scalar()? {
                    $($id => Self::$name(reader.scalar()?),)*
                    STRING_ID => Self::String(reader.text()?),
                    ARRAY_ID => Self::Array(match reader.scalar()? {
                        $($id => Array::$name(reader.scalars()?),)*
                        STRING_ID => Array::String(reader.texts()?),
                        ARRAY_ID => return Err(reader.error("nested arrays are not supported")),
                        id => return Err(reader.error(format!("unknown element type {id}"))),
                    }),
                    id => return Err(reader.error(format!("unknown value type {id}"))),
                })
            }

            /// The reverse of `read`.
            pub(super) fn put(&self, out: &mut Vec<u8>) {
                let mut start_array = |id: u32, len: usize| {
                    ARRAY_ID.put(out);
                    id.put(out);
                    (len as u64).put(out);
                };
                match self {
                    $(Self::$name(value) => {
                        u32::put($id, out);
                        value.put(out);
                    }
                    Self::Array(Array::$name(values)) => {
                        start_array($id, values.len());
                        values.iter().for_each(|value| value.put(out));
                    })*
                    Self::String(text) => {
                        STRING_ID.put(out);
                        put_string(text, out);
                    }
                    Self::Array(Array::String(texts)) => {
                        start_array(STRING_ID, texts.len());
                        texts.iter().for_each(|text| put_string(text, out));
                    }
                }
            }
        }

        impl Array {
            /// The number of elements.
            pub fn len(&self) -> usize {
                match self {
                    $(Self::$name(values) => values.len(),)*
                    Self::String(texts) => texts.len(),
                }
            }

            /// A copy of one element.
            pub fn get(&self, index: usize) -> Option<Value> {
                match self {
                    $(Self::$name(values) => values.get(index).copied().map(Value::$name),)*
                    Self::String(texts) => texts.get(index).map(Value::from),
                }
            }
        }

        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                const SHOWN_CHARS: usize = 60;
                match self {
                    $(Self::$name(value) => write!(f, "{value:?}"),)*
                    Self::String(text) => match text.char_indices().nth(SHOWN_CHARS) {
                        Some((end, _)) => write!(f, "{:?}... ({} bytes)", &text[..end], text.len()),
                        None => write!(f, "{text:?}"),
                    },
                    Self::Array(array) => array.fmt(f),
                }
            }
        }

        $(impl From<$rust> for Value {
            fn from(value: $rust) -> Self {
                Self::$name(value)
            }
        }

        impl From<Vec<$rust>> for Value {
            fn from(values: Vec<$rust>) -> Self {
                Self::Array(Array::$name(values))
            }
        })*
    };
}

values! {
    U8(u8) = 0,
    I8(i8) = 1,
    U16(u16) = 2,
    I16(i16) = 3,
    U32(u32) = 4,
    I32(i32) = 5,
    F32(f32) = 6,
    Bool(bool) = 7,
    U64(u64) = 10,
    I64(i64) = 11,
    F64(f64) = 12,
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text)
    }
}

impl From<Strings> for Value {
    fn from(texts: Strings) -> Self {
        Self::Array(Array::String(texts))
    }
}

impl From<Vec<&str>> for Value {
    fn from(texts: Vec<&str>) -> Self {
        Strings::from_iter(texts).into()
    }
}

impl From<Vec<String>> for Value {
    fn from(texts: Vec<String>) -> Self {
        Strings::from_iter(texts).into()
    }
}

impl Array {
    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies of the elements.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        (0..).map_while(|index| self.get(index))
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_ELEMENTS: usize = 6;
        let shown: Vec<_> = self.iter().take(SHOWN_ELEMENTS).map(|one| one.to_string()).collect();
        if shown.len() == self.len() {
            write!(f, "[{}]", shown.join(", "))
        } else {
            write!(f, "[{}, ...] ({} elements)", shown.join(", "), self.len())
        }
    }
}
