//! A file's keys and values, and reading them as Rust types.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::strings::Strings;
use super::value::{Array, Value};
use crate::error::{Error, Result};

/// Keys and their values, in the file's order.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    /// The file to name in errors, if these came from one.
    path: Option<PathBuf>,
    entries: Vec<(String, Value)>,
    by_key: HashMap<String, usize>,
}

impl Metadata {
    /// No keys.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn of_file(path: &Path) -> Self {
        Self { path: Some(path.to_owned()), ..Self::default() }
    }

    /// A key's value as it is stored.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.by_key.get(key).map(|&index| &self.entries[index].1)
    }

    /// A key's value as a `T`.
    ///
    /// # Errors
    /// If it is missing or is no `T`. The error names the key and the file.
    pub fn required<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// Like [`Self::required`], but a missing key is `None`.
    ///
    /// # Errors
    /// If the value is no `T`.
    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let wrong = |value| self.error(key, format!("is {value}, but must be {}", T::expected()));
        self.get(key).map(|value| T::from_value(value).ok_or_else(|| wrong(value))).transpose()
    }

    /// An error that names the file and the key, and goes on with `complaint`: "is too large".
    pub fn error(&self, key: &str, complaint: impl Display) -> Error {
        let message = format!("key {key:?} {complaint}");
        match &self.path {
            Some(path) => Error::format(path, message),
            None => Error::Invalid(message),
        }
    }

    /// Sets a key, and returns the value that it had. A new key goes last.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        let (key, value) = (key.into(), value.into());
        if let Some(&index) = self.by_key.get(&key) {
            return Some(std::mem::replace(&mut self.entries[index].1, value));
        }
        self.by_key.insert(key.clone(), self.entries.len());
        self.entries.push((key, value));
        None
    }

    /// Removes a key, and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        let removed = self.by_key.remove(key)?;
        self.by_key.values_mut().filter(|index| **index > removed).for_each(|index| *index -= 1);
        Some(self.entries.remove(removed).1)
    }

    /// The keys and values in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }
}

/// A type that metadata can be read as.
///
/// Writers disagree on widths, so any integer that fits is read as any integer type, and any
/// number as a float. A `Vec` takes an array whose elements all convert.
pub trait FromValue<'a>: Sized {
    /// The value as this type, if it is one.
    fn from_value(value: &'a Value) -> Option<Self>;

    /// What is accepted, for errors: "a string".
    fn expected() -> String;
}

fn integer(value: &Value) -> Option<i128> {
    Some(match *value {
        Value::U8(n) => n.into(),
        Value::I8(n) => n.into(),
        Value::U16(n) => n.into(),
        Value::I16(n) => n.into(),
        Value::U32(n) => n.into(),
        Value::I32(n) => n.into(),
        Value::U64(n) => n.into(),
        Value::I64(n) => n.into(),
        _ => return None,
    })
}

fn number(value: &Value) -> Option<f64> {
    match *value {
        Value::F32(number) => Some(number.into()),
        Value::F64(number) => Some(number),
        _ => integer(value).map(|integer| integer as f64),
    }
}

macro_rules! from_value {
    ($rust:ty, $expected:expr, |$value:ident| $convert:expr) => {
        impl<'a> FromValue<'a> for $rust {
            fn from_value($value: &'a Value) -> Option<Self> {
                $convert
            }

            fn expected() -> String {
                $expected.into()
            }
        }
    };
}

/// For a type that borrows nothing: its conversion, and that of a `Vec` of it.
macro_rules! from_value_and_array {
    ($rust:ty, $expected:expr, |$value:ident| $convert:expr) => {
        from_value!($rust, $expected, |$value| $convert);
        from_value!(Vec<$rust>, format!("an array, each {}", <$rust>::expected()), |value| {
            <&Array>::from_value(value)?.iter().map(|one| <$rust>::from_value(&one)).collect()
        });
    };
}

macro_rules! integers {
    ($($rust:ty),*) => {$(
        from_value_and_array!(
            $rust,
            format!("an integer from {} to {}", <$rust>::MIN, <$rust>::MAX),
            |value| integer(value)?.try_into().ok()
        );
    )*};
}

integers!(u8, u16, u32, u64, usize, i32, i64);
from_value_and_array!(f32, "a number", |value| number(value).map(|number| number as f32));
from_value_and_array!(f64, "a number", |value| number(value));
from_value_and_array!(String, "a string", |value| <&str>::from_value(value).map(str::to_owned));
from_value_and_array!(bool, "true or false", |value| match value {
    Value::Bool(flag) => Some(*flag),
    _ => None,
});
from_value!(&'a str, "a string", |value| match value {
    Value::String(text) => Some(text),
    _ => None,
});
from_value!(&'a Array, "an array", |value| match value {
    Value::Array(array) => Some(array),
    _ => None,
});
from_value!(&'a Strings, "an array of strings", |value| match value {
    Value::Array(Array::String(texts)) => Some(texts),
    _ => None,
});
from_value!(Vec<&'a str>, "an array of strings", |value| {
    Some(<&Strings>::from_value(value)?.iter().collect())
});
