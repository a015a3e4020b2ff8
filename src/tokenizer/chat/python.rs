//! Values as Python writes them, since that is the text that a model was trained on.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::jinja::invalid;

const MAX_DEPTH: usize = 64;
/// Of an indent or a separator, each of which is written for every element.
const MAX_SPACING: usize = 16;

/// Python's `str`.
pub(super) fn str(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Map | ValueKind::Number | ValueKind::Seq => {
            let (comma, colon) = (", ".into(), ": ".into());
            Style { syntax: Syntax::Python, indent: None, comma, colon, sort_keys: false }
                .value(value, 0)
        }
        _ => Ok(value.to_string()),
    }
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
    fn value(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("values nest more than {MAX_DEPTH} deep")));
        }
        Ok(match value.kind() {
            ValueKind::None | ValueKind::Bool if self.syntax == Syntax::Python => value.to_string(),
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number => float(value.clone().try_into()?),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.value(&item, depth + 1));
                format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let item = self.value(&value.get_item(key)?, depth + 1)?;
                    Ok(self.string(&key.to_string()) + &self.colon + &item)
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
            _ if c.is_control() => literal += &format!("\\x{:02x}", u32::from(c)),
            _ => literal.push(c),
        }
    }
    literal.push(quote);
    literal
}

/// Rust changes to an exponent where Python does, but gives it no sign and no second digit.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, e)| Some((digits, e.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}
