//! Reads a request's JSON. Each key is taken out as it is read, so what is left was not obeyed.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::body::{MAX_TEXT_BYTES, too_large};
use super::error::{ApiError, ApiResult};

const MAX_DEPTH: usize = 64;

/// An object, and where it is in the request. A null counts as left out.
pub struct Fields {
    path: String,
    object: Map<String, Json>,
    /// The length of the whole request.
    pub body_len: usize,
}

impl Fields {
    pub fn parse(body: &[u8]) -> ApiResult<Self> {
        // A value takes far more memory than its text, so images must not make room for more values.
        let values = || body.iter().filter(|byte| b",[{".contains(byte)).count();
        if body.len() > MAX_TEXT_BYTES && values() > MAX_TEXT_BYTES / 2 {
            return Err(too_large("the body without its images", MAX_TEXT_BYTES));
        }
        let json: Json = serde_json::from_slice(body)
            .map_err(|cause| ApiError::invalid(format!("the body is not valid JSON: {cause}")))?;
        if depth(&json) > MAX_DEPTH {
            return Err(ApiError::invalid(format!(
                "the body is nested more than {MAX_DEPTH} deep"
            )));
        }
        match json {
            Json::Object(object) => Ok(Self { path: String::new(), object, body_len: body.len() }),
            _ => Err(ApiError::invalid("the body is not a JSON object")),
        }
    }

    pub fn error(&self, key: &str, complaint: impl Display) -> ApiError {
        ApiError::of_parameter(&self.path_of(key), complaint)
    }

    pub fn path_of(&self, key: &str) -> String {
        format!("{}{key}", self.path)
    }

    pub fn peek(&self, key: &str) -> &Json {
        self.object.get(key).unwrap_or(&Json::Null)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> ApiResult<Option<T>> {
        let value = self.object.swap_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| self.error(key, format!("is wrong: {cause}")))
    }

    pub fn required<T: DeserializeOwned>(&mut self, key: &str) -> ApiResult<T> {
        self.optional(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    pub fn or_default<T: DeserializeOwned + Default>(&mut self, key: &str) -> ApiResult<T> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    pub fn within<T>(&mut self, key: &str, range: RangeInclusive<T>) -> ApiResult<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.optional(key)? {
            Some(value) if !range.contains(&value) => {
                Err(self.error(key, format!("must be from {} to {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// The object at `key`, which is empty if it is left out.
    pub fn object(&mut self, key: &str) -> ApiResult<Self> {
        Ok(Self { object: self.or_default(key)?, path: format!("{}{key}.", self.path), ..*self })
    }

    /// The objects that are listed at `key`.
    pub fn objects(&mut self, key: &str) -> ApiResult<Vec<Self>> {
        let objects = self.or_default::<Vec<_>>(key)?.into_iter().enumerate();
        let path = |index| format!("{}{key}[{index}].", self.path);
        Ok(objects.map(|(index, object)| Self { path: path(index), object, ..*self }).collect())
    }

    /// A string, or a list of parts that are all text.
    pub fn text(&mut self, key: &str) -> ApiResult<String> {
        if !self.peek(key).is_array() {
            return self.or_default(key);
        }
        let parts = self.objects(key)?.into_iter().map(|mut part| part.text_part());
        Ok(parts.collect::<ApiResult<Vec<_>>>()?.join("\n"))
    }

    pub fn text_part(&mut self) -> ApiResult<String> {
        match self.required::<String>("type")?.as_str() {
            "refusal" => self.required("refusal"),
            // What an agent's search for tools found. Tools are never deferred here.
            "tool_reference" => {
                Ok(format!("The tool {} is available.", self.required::<String>("tool_name")?))
            }
            kind if kind.ends_with("text") => self.required("text"),
            kind => Err(self.error("type", format!("is {kind:?}, which is not supported here"))),
        }
    }

    /// Takes keys that have no bearing on the answer.
    pub fn skip(&mut self, keys: &[&str]) {
        keys.iter().for_each(|key| drop(self.object.swap_remove(*key)));
    }

    /// Takes a key of which one value alone is supported.
    pub fn only(&mut self, key: &str, supported: impl Into<Json>) -> ApiResult<()> {
        let supported = supported.into();
        match self.optional::<Json>(key)? {
            Some(value) if value != supported => {
                Err(self.error(key, format!("is supported only as {supported}")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses any key that nothing has read.
    pub fn finish(self) -> ApiResult<()> {
        match self.object.iter().find(|(_, value)| !value.is_null()) {
            None => Ok(()),
            Some((key, _)) => Err(ApiError {
                code: Some("unsupported_parameter"),
                ..self.error(key, "is not supported")
            }),
        }
    }
}

/// The parser's own limit of 128 bounds the recursion.
fn depth(json: &Json) -> usize {
    match json {
        Json::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Json::Object(object) => 1 + object.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
