//! Lets a user's WGSL into a module.
//!
//! It is first compiled alone, against an interface of empty functions. That gives errors with its
//! own lines, and proves that it names nothing else of ours, and so no buffer. Then its names get
//! a prefix, so that none can clash with ours or mean something in the dialect.

use std::collections::HashSet;

use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::dialect::READ_ONLY_MARKER;
use super::tokens::{Token, declared, tokens};

/// Of every name that a user's kernel declares or is offered, as the rest of its module sees them.
pub(crate) const USER_PREFIX: &str = "user_";

/// Drivers crash on variables that are far larger than their registers and shared memory.
const MAX_TYPE_BYTES: u32 = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UserKernel {
    pub wgsl: String,
    /// Declares all that `wgsl` may use, one on a line, and an entry point that calls its `run`.
    pub interface: String,
    /// Whether it may use cooperative matrices.
    pub has_matrices: bool,
}

impl UserKernel {
    /// The checked text with its names prefixed, line for line. Errors call it `path`.
    pub(super) fn admit(&self, path: &str) -> Result<String, String> {
        let (own, offered) = (tokens(&self.wgsl), tokens(&self.interface));
        if own.last().is_some_and(|last| last.depth > 0) {
            // With the interface after it, the error would be found there.
            parse(&self.wgsl, path)?;
        }
        if !declared(&own).any(|name| name == "run") {
            return Err("it must define `fn run`".to_owned());
        }
        check(&self.wgsl, &self.interface, path, self.has_matrices)?;

        // The finishing pass knows one local variable by its name.
        let names = declared(&own).chain(declared(&offered)).chain([READ_ONLY_MARKER]).collect();
        let [wgsl, interface] = [own, offered].map(|tokens| prefixed(&tokens, &names));
        // Safety rests on this second check, and not on the renaming.
        check(&wgsl, &interface, path, self.has_matrices)?;
        Ok(wgsl)
    }
}

fn check(wgsl: &str, interface: &str, path: &str, has_matrices: bool) -> Result<(), String> {
    let text = format!("{}\n// What vkgraph provides:\n{interface}", without_hints(wgsl));
    let module = parse(&text, path)?;
    let refusal = |span: naga::Span, reason: &str| {
        let line = span.location(&text).line_number;
        Err(format!("{path}:{line}: {reason}"))
    };
    for (handle, variable) in module.global_variables.iter() {
        use naga::AddressSpace::{Private, WorkGroup};
        if !matches!(variable.space, Private | WorkGroup) {
            let span = module.global_variables.get_span(handle);
            return refusal(span, "a kernel cannot bind anything; use `CustomOp::input`");
        }
    }
    let mut spans = module.overrides.iter().map(|(it, _)| module.overrides.get_span(it));
    if let Some(span) = spans.find(|span| span.to_range().is_none_or(|at| at.start < wgsl.len())) {
        return refusal(span, "a kernel cannot declare an `override`; use `CustomOp::constant`");
    }
    if module.entry_points.len() != 1 {
        return Err("a kernel has no entry point of its own; it defines `fn run`".to_owned());
    }

    let mut capabilities =
        Capabilities::SUBGROUP | Capabilities::SUBGROUP_BARRIER | Capabilities::SHADER_FLOAT16;
    capabilities.set(Capabilities::COOPERATIVE_MATRIX, has_matrices);
    Validator::new(ValidationFlags::all(), capabilities)
        .validate(&module)
        .map_err(|error| error.emit_to_string_with_path(&text, path))?;
    let mut layouter = naga::proc::Layouter::default();
    layouter.update(module.to_ctx()).map_err(|error| error.to_string())?;
    match module.types.iter().map(|(handle, _)| layouter[handle].size).max() {
        Some(bytes) if bytes > MAX_TYPE_BYTES => {
            Err(format!("it has a type of {bytes} bytes, and the limit is {MAX_TYPE_BYTES}"))
        }
        _ => Ok(()),
    }
}

fn parse(text: &str, path: &str) -> Result<naga::Module, String> {
    let text = without_hints(text);
    naga::front::wgsl::parse_str(&text).map_err(|error| error.emit_to_string_with_path(&text, path))
}

/// Every other character keeps its place.
fn without_hints(text: &str) -> String {
    text.replace("@unroll", "       ")
}

/// Members, components and attributes are names of other kinds, and stay. Comments go.
fn prefixed(tokens: &[Token<'_>], names: &HashSet<&str>) -> String {
    let mut text = String::new();
    let (mut previous, mut is_in_struct) = ("", false);
    for (index, token) in tokens.iter().enumerate() {
        if token.is_comment() {
            text.extend(std::iter::once(" ").chain(token.text.matches('\n')));
            continue;
        }
        is_in_struct = token.text == "struct" || is_in_struct && token.text != "}";
        let next = || tokens[index + 1..].iter().find(|next| !next.is_blank());
        let is_member = || is_in_struct && next().is_some_and(|next| next.text == ":");
        if names.contains(token.text) && !matches!(previous, "." | "@") && !is_member() {
            text += USER_PREFIX;
        }
        text += token.text;
        if !token.is_blank() {
            previous = token.text;
        }
    }
    text
}
