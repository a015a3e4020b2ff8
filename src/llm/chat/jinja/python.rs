//! Values as Python writes them, since that is the text that a model was trained on.

use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, Value};

use super::error::invalid;

const MAX_DEPTH: usize = 64;
/// Of an indent or a separator, each of which is written for every element.
const MAX_SPACING: usize = 16;

/// A sequence that is not printed as a list.
#[derive(Debug)]
struct Sequence {
    /// `keys`, `values` or `items` for a view of a dict, and nothing for a tuple.
    view: Option<String>,
    items: Vec<Value>,
}

impl Object for Sequence {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.items.get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items.len())
    }
}

pub(super) fn tuple(items: Vec<Value>) -> Value {
    Value::from_object(Sequence { view: None, items })
}

pub(super) fn is_tuple(value: &Value) -> bool {
    value.downcast_object_ref::<Sequence>().is_some_and(|sequence| sequence.view.is_none())
}

/// Makes a tuple of each element.
pub(super) fn tuples(pairs: Value) -> Result<Vec<Value>, Error> {
    pairs.try_iter()?.map(|pair| Ok(tuple(pair.try_iter()?.collect()))).collect()
}

pub(super) fn dict_view(method: &str, items: Vec<Value>) -> Value {
    Value::from_object(Sequence { view: Some(method.to_owned()), items })
}

/// Python's `str`.
pub(super) fn str(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Map | ValueKind::Number | ValueKind::Seq | ValueKind::Iterable => repr(value),
        _ => Ok(value.to_string()),
    }
}

/// The same as a value. A string stays as it is.
pub(super) fn text(value: &Value) -> Result<Value, Error> {
    if value.as_str().is_some() { Ok(value.clone()) } else { str(value).map(Value::from) }
}

pub(super) fn repr(value: &Value) -> Result<String, Error> {
    Style::python(false).value(value, 0)
}

/// Python's `pformat`, for a value that fits its one line.
pub(super) fn pprint(value: &Value) -> Result<String, Error> {
    let text = Style::python(true).value(value, 0)?;
    match text.chars().count() {
        ..=80 => Ok(text),
        _ => Err(invalid("`pprint` of more than one line is not supported".into())),
    }
}

/// Jinja2's `escape`.
pub(super) fn escape(value: &Value) -> Result<Value, Error> {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ("\"", "&#34;")];
    let replace = |text: String, (sign, entity): (&str, &str)| text.replace(sign, entity);
    match value.is_safe() {
        true => Ok(value.clone()),
        false => Ok(Value::from_safe_string(entities.into_iter().fold(str(value)?, replace))),
    }
}

/// How a character is written within a string in ASCII JSON, and in Python.
pub(in crate::llm::chat) fn escapes(c: char) -> [String; 2] {
    [Syntax::AsciiJson, Syntax::Python].map(|syntax| {
        let quoted = Style { syntax, ..Style::python(false) }.string(&c.to_string());
        quoted[1..quoted.len() - 1].to_owned()
    })
}

/// The filter of transformers, which is `json.dumps`. Unlike Jinja's own, it escapes no HTML, keeps
/// the order of keys and puts a space after `,` and `:`.
pub(super) fn tojson(value: &Value, ascii: Option<Value>, named: Kwargs) -> Result<String, Error> {
    let ascii = ascii.or(named.get("ensure_ascii")?);
    let indent = named.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(MAX_SPACING + 1)),
        None => indent.to_string(),
    });
    let (comma, colon): (String, String) = match named.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.into(), pair.get_item_by_index(1)?.into()),
        None => (String::from(if indent.is_some() { "," } else { ", " }), String::from(": ")),
    };
    let sort_keys = named.get::<Option<Value>>("sort_keys")?.is_some_and(|flag| flag.is_true());
    named.assert_all_used()?;
    if indent.iter().chain([&comma, &colon]).any(|spacing| spacing.len() > MAX_SPACING) {
        return Err(invalid(format!("an indent or a separator is longer than {MAX_SPACING}")));
    }
    let syntax =
        if ascii.is_some_and(|flag| flag.is_true()) { Syntax::AsciiJson } else { Syntax::Json };
    Style { syntax, indent, comma, colon, sort_keys }.value(value, 0)
}

#[derive(PartialEq)]
enum Syntax {
    Python,
    Json,
    AsciiJson,
}

struct Style {
    syntax: Syntax,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

impl Style {
    fn python(sort_keys: bool) -> Self {
        let (comma, colon) = (", ".into(), ": ".into());
        Self { syntax: Syntax::Python, indent: None, comma, colon, sort_keys }
    }

    fn value(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("values nest more than {MAX_DEPTH} deep")));
        }
        let is_python = self.syntax == Syntax::Python;
        Ok(match value.kind() {
            ValueKind::None | ValueKind::Bool if is_python => value.to_string(),
            ValueKind::Undefined if is_python => "Undefined".into(),
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number if is_python => float(value.clone().try_into()?).to_lowercase(),
            ValueKind::Number => float(value.clone().try_into()?).replace("inf", "Infinity"),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.value(&item, depth + 1));
                let items = self.join(items.collect::<Result<_, _>>()?, depth);
                match value.downcast_object_ref().filter(|_| is_python) {
                    None => format!("[{items}]"),
                    Some(Sequence { view: Some(view), .. }) => format!("dict_{view}([{items}])"),
                    Some(_) if value.len() == Some(1) => format!("({items},)"),
                    Some(_) => format!("({items})"),
                }
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let item = self.value(&value.get_item(key)?, depth + 1)?;
                    let written = self.value(key, depth + 1)?;
                    // JSON has only strings for keys.
                    let is_ready = is_python || key.kind() == ValueKind::String;
                    Ok(if is_ready { written } else { self.string(&written) } + &self.colon + &item)
                };
                let entries = keys.iter().map(entry).collect::<Result<_, Error>>()?;
                format!("{{{}}}", self.join(entries, depth))
            }
            kind => return Err(invalid(format!("cannot write a value that is {kind}"))),
        })
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let line = |depth| format!("\n{}", indent.repeat(depth));
                line(depth + 1)
                    + &items.join(&(self.comma.clone() + &line(depth + 1)))
                    + &line(depth)
            }
            _ => items.join(&self.comma),
        }
    }

    fn string(&self, text: &str) -> String {
        if self.syntax == Syntax::Python {
            return quoted(text);
        }
        let json = serde_json::Value::from(text).to_string();
        if self.syntax == Syntax::Json {
            return json;
        }
        json.encode_utf16().fold(String::new(), |mut ascii, unit| {
            match u8::try_from(unit) {
                Ok(byte) if byte < 0x7F => ascii.push(byte.into()),
                _ => ascii += &format!("\\u{unit:04x}"),
            }
            ascii
        })
    }
}

/// A string as a Python literal.
fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut literal = String::from(quote);
    for c in text.chars() {
        match c {
            '\t' | '\n' | '\r' | '\\' => literal.extend(c.escape_default()),
            _ if c == quote => literal.extend(['\\', c]),
            _ if is_printable(c) => literal.push(c),
            ..='\u{ff}' => literal += &format!("\\x{:02x}", u32::from(c)),
            ..='\u{ffff}' => literal += &format!("\\u{:04x}", u32::from(c)),
            _ => literal += &format!("\\U{:08x}", u32::from(c)),
        }
    }
    literal.push(quote);
    literal
}

/// Rust escapes the same classes of characters as Python, and also marks that start a text.
fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~') || !c.is_ascii() && format!("a{c}").escape_debug().count() == 2
}

/// Rust changes to an exponent where Python does, but gives it no sign and no second digit.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, e)| Some((digits, e.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
