//! Values of arguments that are not written as JSON.
//!
//! Templates print them as Python does, or with marks of their own around strings, and so the
//! models write them in those ways too.

use serde_json::{Map, Value as Json};

use super::cursor::{Cursor, Match, Miss};
use super::text::{Origin, Text};

const MAX_DEPTH: usize = 64;
/// References may form a circle.
const MAX_REFERENCES: usize = 32;

/// The value of `text` as the type that its schema names, or else the text itself. References
/// are looked up in `root`.
pub(super) fn typed(text: &str, schema: &Json, root: &Json) -> Json {
    let mut types = Vec::new();
    add_types(schema, root, &mut types, &mut { MAX_REFERENCES });
    let fits = |value: &Json| {
        let is_whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
        let is_allowed = |name: &&str| type_of(value) == *name || *name == "integer" && is_whole;
        !value.is_string() && (!types.contains(&"string") || types.iter().any(is_allowed))
    };
    // With no schema to go by, `None` or `True` is as likely to be a word.
    let value = if schema.is_null() { text.parse().ok() } else { parse(text) };
    value.filter(fits).unwrap_or_else(|| text.into())
}

fn add_types<'a>(schema: &'a Json, root: &'a Json, types: &mut Vec<&'a str>, jumps: &mut usize) {
    let listed = |key| schema[key].as_array().into_iter().flatten();
    types.extend(listed("type").chain([&schema["type"]]).filter_map(Json::as_str));
    types.extend(listed("enum").chain(schema.get("const")).map(|one| -> &str { type_of(one) }));
    let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
    let target = target.filter(|_| *jumps > 0).inspect(|_| *jumps -= 1);
    for one in ["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed).chain(target) {
        add_types(one, root, types, jumps);
    }
}

fn type_of(value: &Json) -> &'static str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}

/// A whole text in JSON's notation or in Python's.
pub(super) fn parse(text: &str) -> Option<Json> {
    let text = Text::new(text.trim(), Origin::Unknown);
    let mut cursor = Cursor { text: &text, at: 0, is_whole: true, reserved: &[] };
    value(&mut cursor, None, 0).ok().filter(|_| cursor.rest().is_empty())
}

/// A value whose strings may also be between two of `quote`, and whose keys may be bare.
pub(super) fn read(cursor: &mut Cursor, quote: &str) -> Match<Json> {
    value(cursor, Some(quote), 0)
}

fn value(cursor: &mut Cursor, quote: Option<&str>, depth: usize) -> Match<Json> {
    if depth > MAX_DEPTH {
        return Err(Miss::Wrong);
    } else if let Some(text) = string(cursor, quote)? {
        return Ok(text.into());
    } else if cursor.eat("[")? {
        let mut items = Vec::new();
        separated(cursor, "]", |cursor| {
            value(cursor, quote, depth + 1).map(|item| items.push(item))
        })?;
        return Ok(items.into());
    } else if cursor.eat("{")? {
        let mut object = Map::new();
        separated(cursor, "}", |cursor| {
            let key = match string(cursor, quote)? {
                Some(key) => key,
                None => cursor.run(|c| !":,{}\n".contains(c))?.trim_end().to_owned(),
            };
            cursor.mark(":")?;
            value(cursor, quote, depth + 1).map(|item| drop(object.insert(key, item)))
        })?;
        return Ok(object.into());
    }
    match cursor.run(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))? {
        "True" => Ok(true.into()),
        "False" => Ok(false.into()),
        "None" => Ok(Json::Null),
        word => word.parse().map_err(|_| Miss::Wrong),
    }
}

fn separated(
    cursor: &mut Cursor,
    close: &str,
    mut item: impl FnMut(&mut Cursor) -> Match,
) -> Match {
    while !cursor.eat(close)? {
        item(cursor)?;
        if !cursor.eat(",")? {
            return cursor.mark(close);
        }
    }
    Ok(())
}

fn string(cursor: &mut Cursor, quote: Option<&str>) -> Match<Option<String>> {
    if let Some(quote) = quote
        && cursor.eat(quote)?
    {
        return Ok(Some(cursor.until(quote)?.to_owned()));
    }
    for quote in ['"', '\''] {
        if cursor.eat(&quote.to_string())? {
            return escaped(cursor, quote).map(Some);
        }
    }
    Ok(None)
}

/// The rest of a string with the escapes of JSON and of Python.
fn escaped(cursor: &mut Cursor, quote: char) -> Match<String> {
    let (mut chars, mut units, short) = (cursor.rest().chars(), Vec::new(), cursor.short());
    loop {
        let mut next = || chars.next().ok_or(short);
        let code = match next()? {
            c if c == quote => break,
            '\\' => match next()? {
                'b' => 8,
                'f' => 12,
                'n' => 10,
                'r' => 13,
                't' => 9,
                kind @ ('x' | 'u' | 'U') => {
                    let digits = if kind == 'x' {
                        2
                    } else if kind == 'u' {
                        4
                    } else {
                        8
                    };
                    let mut digit = || next()?.to_digit(16).ok_or(Miss::Wrong);
                    (0..digits).try_fold(0, |code, _| Ok(code << 4 | digit()?))?
                }
                c @ ('"' | '\'' | '\\' | '/') => c.into(),
                _ => return Err(Miss::Wrong),
            },
            c => c.into(),
        };
        // JSON writes a large character as two surrogates.
        match u16::try_from(code) {
            Ok(unit) => units.push(unit),
            Err(_) => {
                units.extend(&*char::from_u32(code).ok_or(Miss::Wrong)?.encode_utf16(&mut [0; 2]))
            }
        }
    }
    cursor.at += cursor.rest().len() - chars.as_str().len();
    String::from_utf16(&units).map_err(|_| Miss::Wrong)
}
