//! Rewrites the kernels' dialect into plain WGSL, line for line.

use super::interface::Interface;
use super::intrinsics::{self, Intrinsic};

/// A call of this empty function stands for `@unroll`, and one of the next for `@precise`.
pub(super) const UNROLL_MARKER: &str = "unroll_next_loop";
pub(super) const PRECISE_MARKER: &str = "compute_as_written";
/// The name that every `@read_only` variable gets.
pub(super) const READ_ONLY_MARKER: &str = "read_only_table";

#[derive(Default)]
pub(super) struct Plain<'a> {
    pub wgsl: String,
    /// These are private variables in `wgsl`, so that naga folds no expression of them.
    pub overrides: Vec<Override>,
    /// These have stand-in bodies in `wgsl`.
    pub intrinsics: Vec<&'static Intrinsic>,
    pub interface: Interface<'a>,
}

/// A specialization constant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Override {
    pub name: String,
    pub pushed: Pushed,
}

/// When a constant is a push constant instead, with the same results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pushed {
    Never,
    IfShared,
    Always,
}

impl<'a> Plain<'a> {
    pub fn new(dialect: &'a str) -> Result<Self, String> {
        let mut plain = Self { wgsl: String::with_capacity(dialect.len()), ..Self::default() };
        for line in dialect.lines() {
            plain.rewrite(line).map_err(|reason| format!("`{}`: {reason}", line.trim()))?;
            plain.wgsl.push('\n');
        }
        for (attribute, marker) in [("@unroll", UNROLL_MARKER), ("@precise", PRECISE_MARKER)] {
            plain.wgsl = plain.wgsl.replace(attribute, &format!("{marker}();"));
            plain.wgsl.extend(["fn ", marker, "() {}\n"]);
        }
        Ok(plain)
    }

    fn rewrite(&mut self, line: &'a str) -> Result<(), String> {
        let (word, rest) = line.trim_start().split_once(' ').unwrap_or_default();
        match word {
            "override" => self.declare_override(rest, Pushed::Never)?,
            "@varying" | "@pushed" => {
                let rest = rest.strip_prefix("override ").ok_or("only an `override` can vary")?;
                let pushed = if word == "@pushed" { Pushed::Always } else { Pushed::IfShared };
                self.declare_override(rest, pushed)?;
            }
            "@intrinsic" => {
                let signature = rest.split_once(';').ok_or("an intrinsic has no body")?.0;
                let name = signature.strip_prefix("fn ").map(function_name);
                self.intrinsics.push(name.and_then(intrinsics::find).ok_or("no such intrinsic")?);
                match signature.split_once("->") {
                    Some((_, ty)) => {
                        self.wgsl.extend([signature, " { var none:", ty, "; return none; }"]);
                    }
                    None => self.wgsl.extend([signature, " {}"]),
                }
            }
            "fn" if intrinsics::find(function_name(rest)).is_some() => {
                return Err("that name is reserved for an `@intrinsic`".to_owned());
            }
            "@read_only" => {
                let declaration = rest.strip_prefix("var ").and_then(|rest| rest.split_once('='));
                let (name, value) = declaration.ok_or("expected `var NAME = CONSTANT;`")?;
                let value = value.split_once(';').map_or(value, |(value, _)| value);
                self.wgsl +=
                    &format!("var {READ_ONLY_MARKER} ={value}; let {name}= &{READ_ONLY_MARKER};");
            }
            "@file" => self.interface.begin_file(rest),
            "@uses" => self.interface.uses(rest),
            "@requires" => self.interface.requires(rest),
            _ => self.wgsl += line,
        }
        Ok(())
    }

    fn declare_override(&mut self, declaration: &str, pushed: Pushed) -> Result<(), String> {
        let (name, _) = declaration.split_once(':').ok_or("an `override` needs its type")?;
        self.overrides.push(Override { name: name.trim().to_owned(), pushed });
        self.wgsl.extend(["var<private> ", declaration]);
        Ok(())
    }
}

fn function_name(signature: &str) -> &str {
    signature.split_once('(').map_or(signature, |(name, _)| name).trim()
}
