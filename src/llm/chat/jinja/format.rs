//! Python's `%` and `str.format`.
//!
//! MiniJinja lays out each field. This file finds the field's value, and turns it into text first
//! wherever Python would, since MiniJinja writes lists and floats in its own way.

use minijinja::value::ValueKind;
use minijinja::{Error, FormatStyle, Value, format_filter};

use super::error::invalid;
use super::python;

/// `text % values`, where `values` is a tuple, a dict or a single value.
pub(super) fn percent(text: &str, values: &Value) -> Result<String, Error> {
    let listed =
        if python::is_tuple(values) { values.try_iter()?.collect() } else { vec![values.clone()] };
    let (mut listed, mut rest, mut done) = (listed.into_iter(), text, String::new());
    while let Some((before, field)) = rest.split_once('%') {
        done += before;
        let keyed = field.strip_prefix('(').and_then(|field| field.split_once(')'));
        let (key, field) = keyed.map_or((None, field), |(key, field)| (Some(key), field));
        let spec = field.len() - field.trim_start_matches(|c| "#0123456789-+ .".contains(c)).len();
        let kind = field[spec..]
            .chars()
            .next()
            .ok_or_else(|| invalid("a format ends in a field".into()))?;
        rest = &field[spec + kind.len_utf8()..];
        if kind == '%' {
            done.push('%');
            continue;
        }
        let value = given(key.map_or_else(
            || listed.next(),
            |key| values.get_attr(key).ok().filter(|v| !v.is_undefined()),
        ))?;
        let (value, kind) = match kind {
            's' => (python::str(&value)?.into(), 's'),
            'r' => (python::repr(&value)?.into(), 's'),
            'd' | 'i' if value.kind() == ValueKind::Number && !value.is_integer() => {
                (Value::from(f64::try_from(value)? as i128), 'd')
            }
            _ => (value, kind),
        };
        done +=
            &format_filter(FormatStyle::Printf, &format!("%{}{kind}", &field[..spec]), &[value])?;
    }
    if listed.next().is_some() && (python::is_tuple(values) || values.as_object().is_none()) {
        return Err(invalid("a format has fewer fields than values".into()));
    }
    Ok(done + rest)
}

/// `text.format(*arguments)`.
pub(super) fn braces(text: &str, arguments: &[Value]) -> Result<String, Error> {
    let named = arguments.last().filter(|last| last.is_kwargs());
    let listed = &arguments[..arguments.len() - usize::from(named.is_some())];
    let (mut unnumbered, mut rest, mut done) = (listed.iter(), text, String::new());
    while let Some(at) = rest.find(['{', '}']) {
        let (brace, after) = rest[at..].split_at(1);
        done += &rest[..at];
        if let Some(after) = after.strip_prefix(brace) {
            done += brace;
            rest = after;
            continue;
        }
        let field = after.split_once('}').filter(|_| brace == "{");
        let (field, after) =
            field.ok_or_else(|| invalid(format!("a format has a single `{brace}`")))?;
        rest = after;
        let (path, spec) = field.split_once(':').unwrap_or((field, ""));
        let (path, conversion) = path.split_once('!').unwrap_or((path, ""));

        let mut steps = path.split(['.', '[']).map(|step| step.trim_end_matches(']'));
        let first = steps.next().unwrap_or_default();
        let mut value = given(match first.parse::<usize>() {
            _ if first.is_empty() => unnumbered.next().cloned(),
            Ok(index) => listed.get(index).cloned(),
            Err(_) => named.and_then(|named| named.as_object()?.get_value(&first.into())),
        })?;
        for step in steps {
            value = value.get_item(&step.parse::<usize>().map_or(step.into(), Value::from))?;
        }
        let is_number = matches!(value.kind(), ValueKind::Number | ValueKind::Bool);
        let (value, spec) = match conversion {
            "r" => (python::repr(&value)?.into(), spec),
            "" if is_number && !spec.is_empty() => (value, spec),
            "" | "s" => (python::str(&value)?.into(), spec),
            _ => return Err(invalid(format!("the conversion `!{conversion}` is not supported"))),
        };
        done += &format_filter(FormatStyle::StrFormat, &format!("{{:{spec}}}"), &[value])?;
    }
    Ok(done + rest)
}

fn given(value: Option<Value>) -> Result<Value, Error> {
    value.ok_or_else(|| invalid("a field of a format has no value".into()))
}
