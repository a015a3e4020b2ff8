//! MiniJinja, set up to render as Jinja2 does under transformers.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::{io, thread};

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error as JinjaError, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::{Message, python, source};
use crate::error::{Error, Result};

/// MiniJinja recurses without a limit along a chain of `elif`s, and when it drops nested values.
/// This holds what the other limits allow, and only the pages that are used cost memory.
const STACK_BYTES: usize = 256 << 20;
/// A real template takes a few hundred steps a message.
const BASE_STEPS: u64 = 1_000_000;
const STEPS_PER_MESSAGE: u64 = 20_000;
/// What a template may write beyond four copies of the messages.
const MAX_OWN_OUTPUT_BYTES: usize = 16 << 20;

pub(super) fn render(
    source: &str,
    variables: &BTreeMap<&str, Value>,
    messages: &[Message],
) -> Result<String> {
    let source = &source::prepare(source).map_err(|cause| failure(&cause))?;
    thread::scope(|scope| {
        let renderer = thread::Builder::new().stack_size(STACK_BYTES);
        (renderer.spawn_scoped(scope, || render_on_this_thread(source, variables, messages)))
            .map_err(|error| failure(&format!("no thread could be started for it ({error})")))?
            .join()
            .map_err(|_| failure("the template engine panicked"))?
    })
}

fn render_on_this_thread(
    source: &str,
    variables: &BTreeMap<&str, Value>,
    messages: &[Message],
) -> Result<String> {
    let steps = BASE_STEPS + STEPS_PER_MESSAGE * messages.len() as u64;
    let message_bytes: usize = messages.iter().map(|m| m.role.len() + m.content.len()).sum();
    let mut output = Bounded { bytes: Vec::new(), limit: MAX_OWN_OUTPUT_BYTES + 4 * message_bytes };

    let mut environment = environment();
    environment.set_fuel(Some(steps));
    let rendered = (environment.template_from_named_str("template", source))
        .and_then(|template| template.render_captured_to(variables, &mut output).map(drop));
    match rendered {
        Ok(()) => Ok(String::from_utf8_lossy(&output.bytes).into_owned()),
        Err(error) => Err(failure(&match error.kind() {
            ErrorKind::OutOfFuel => format!("it takes more than {steps} steps"),
            ErrorKind::WriteFailure => format!("it writes more than {} bytes", output.limit),
            _ => error.to_string(),
        })),
    }
}

fn failure(cause: &str) -> Error {
    // The cause may quote the file, and ends up in a terminal.
    Error::Invalid(format!("the chat template failed: {}", cause.replace(char::is_control, " ")))
}

fn environment<'a>() -> Environment<'a> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(python_method);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&python::str(value)?)?));
    environment.add_filter("string", python::str);
    environment.add_filter("tojson", python::tojson);
    environment
        .add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format))
            .map_err(|_| invalid(format!("{format:?} is not a time format")))?;
        Ok(text)
    });

    // Where MiniJinja's answers are not Python's.
    let is_collection = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
    };
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| {
            if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
        });
    }
    environment
}

pub(super) fn invalid(message: String) -> JinjaError {
    JinjaError::new(ErrorKind::InvalidOperation, message)
}

/// The methods of Python's strings, lists and dicts.
fn python_method(
    state: &State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, JinjaError> {
    let other = || pycompat::unknown_method_callback(state, value, method, args);
    let Some(text) = value.as_str() else { return other() };
    let part = || from_args::<(&str,)>(args).map(|(part,)| part);
    // Python counts characters, where pycompat counts bytes.
    let index = |offset: Option<usize>| offset.map_or(-1, |n| text[..n].chars().count() as i64);
    Ok(match method {
        "find" => index(text.find(part()?)).into(),
        "rfind" => index(text.rfind(part()?)).into(),
        "removeprefix" => text.strip_prefix(part()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part()?).unwrap_or(text).into(),
        "rsplit" => {
            let (separator, cuts): (&str, Option<i64>) = from_args(args)?;
            let count = cuts.and_then(|n| usize::try_from(n).ok()).map_or(usize::MAX, |n| n + 1);
            let parts: Vec<_> = text.rsplitn(count, separator).collect();
            parts.into_iter().rev().collect()
        }
        _ => other()?,
    })
}

struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
