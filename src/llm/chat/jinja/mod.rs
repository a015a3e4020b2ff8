//! MiniJinja, set up to render as Jinja2 does under transformers.

mod budget;
mod builtins;
mod error;
mod format;
mod metering;
mod operators;
mod python;
mod source;

use std::collections::BTreeMap;
use std::{io, thread};

use minijinja::{ErrorKind, Value};

use crate::{Error, Result};
use budget::Budget;
pub(super) use python::escapes;

/// MiniJinja recurses without a limit along a chain of `elif`s, and when it drops nested values.
/// This holds what the other limits allow, and only the pages that are used cost memory.
const STACK_BYTES: usize = 256 << 20;
/// A real template takes a few hundred steps a message.
const BASE_STEPS: u64 = 1_000_000;
const STEPS_PER_MESSAGE: u64 = 20_000;
/// What a template may write beyond four copies of its variables.
const MAX_OWN_OUTPUT_BYTES: usize = 16 << 20;
const MAX_CAUSE_CHARS: usize = 1000;

pub(super) fn render(
    source: &str,
    variables: &BTreeMap<&str, Value>,
    messages: usize,
) -> Result<String> {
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
    messages: usize,
) -> Result<String> {
    let source = &source::prepare(source).map_err(|cause| failure(&cause))?;
    let steps = BASE_STEPS + STEPS_PER_MESSAGE * messages as u64;
    let (budget, input_bytes) =
        Budget::for_inputs(variables.values()).map_err(|error| failure(&error.to_string()))?;
    let mut output = Bounded { bytes: Vec::new(), limit: MAX_OWN_OUTPUT_BYTES + 4 * input_bytes };
    let mut environment = builtins::environment(&budget);
    environment.set_debug(false);
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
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
    let cause = format!("{cause:.MAX_CAUSE_CHARS$}").replace(char::is_control, " ");
    Error::Template(cause)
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
