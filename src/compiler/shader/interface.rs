//! What each file of a module needs from the rest of it, and the check that it gets that.
//!
//! | A line at the top of a file | Says |
//! |---|---|
//! | `@uses rows/rows, rows/bursts;` | the module has these files, and this one may use their names |
//! | `@requires const A, B: u32;` | Rust or some file defines these. Also `override` and `var` |
//! | `@requires fn f, g(x: u32) -> f32;` | likewise |
//! | `@requires alias T;` | likewise, as an alias or a struct |
//!
//! Every file may use `common/entry` and `common/math`. Lowering starts each with a line `@file PATH`.

use std::fmt::Write;

use naga::proc::TypeResolution;
use naga::{Handle, Module, Type, TypeInner};

/// Starts the name of the struct whose members have a requirement's types.
const PROBE: &str = "required_types_";

#[derive(Default)]
pub(super) struct Interface<'a> {
    files: Vec<&'a str>,
    /// Each after the file that states it.
    pub uses: Vec<(&'a str, &'a str)>,
    pub requirements: Vec<Requirement<'a>>,
}

pub(super) struct Requirement<'a> {
    file: &'a str,
    /// Such as `fn f, g(x: u32) -> f32`.
    pub text: &'a str,
}

impl<'a> Requirement<'a> {
    /// The keyword, the names, and what follows them.
    pub fn parts(&self) -> (&'a str, impl Iterator<Item = &'a str> + use<'a>, &'a str) {
        let (keyword, rest) = self.text.split_once(' ').unwrap_or_default();
        let (names, types) = rest.split_at(rest.find([':', '(']).unwrap_or(rest.len()));
        (keyword, names.split(',').map(str::trim), types)
    }

    /// Those of a function are its parameters' and its result's.
    fn members(&self) -> String {
        match self.parts() {
            ("fn", _, types) => {
                let (parameters, result) = types.split_once("->").unwrap_or((types, ""));
                let parameters = parameters.trim().trim_start_matches('(').trim_end_matches(')');
                let comma = if parameters.is_empty() { "" } else { "," };
                let result = if result.is_empty() { result } else { &format!("result: {result}") };
                format!("{parameters}{comma} {result}")
            }
            ("alias", names, _) => names.map(|name| format!("{name}_value: {name}, ")).collect(),
            (_, _, ty) => format!("value{ty}"),
        }
    }
}

impl<'a> Interface<'a> {
    pub fn begin_file(&mut self, path: &'a str) {
        self.files.push(path.split(' ').next().unwrap_or(path));
    }

    pub fn uses(&mut self, paths: &'a str) {
        let file = self.file();
        self.uses.extend(statement(paths).split(',').map(|path| (file, path.trim())));
    }

    pub fn requires(&mut self, declaration: &'a str) {
        self.requirements.push(Requirement { file: self.file(), text: statement(declaration) });
    }

    fn file(&self) -> &'a str {
        self.files.last().unwrap_or(&"the kernel")
    }

    /// WGSL that has naga resolve the required types. `check` needs it in its module.
    pub fn probes(&self) -> String {
        let mut text = String::new();
        for (number, requirement) in self.requirements.iter().enumerate() {
            let (file, members) = (requirement.file, requirement.members());
            // A struct cannot be empty.
            let _ = writeln!(text, "struct {PROBE}{number} {{ filler: u32, {members} }} // {file}");
        }
        text
    }

    pub fn check(&self, module: &Module) -> Result<(), String> {
        if let Some((file, used)) = self.uses.iter().find(|(_, used)| !self.files.contains(used)) {
            return Err(format!("{file} uses {used}, which is not in the module"));
        }
        let probes = module.types.iter().filter_map(|(_, ty)| {
            let number: usize = ty.name.as_ref()?.strip_prefix(PROBE)?.parse().ok()?;
            let TypeInner::Struct { members, .. } = &ty.inner else { return None };
            Some((self.requirements.get(number)?, &members[1..]))
        });
        let mut checked = 0;
        for (requirement @ Requirement { file, text }, members) in probes {
            let (keyword, names, _) = requirement.parts();
            // That the probe compiled proves an alias.
            for name in names.filter(|_| keyword != "alias") {
                let types = types_of(module, keyword, name).ok_or_else(|| {
                    format!("{file} requires `{keyword} {name}`, which is missing")
                })?;
                let agrees = |(&given, wanted): (&Handle<Type>, &naga::StructMember)| {
                    let [given, wanted] = [given, wanted.ty].map(TypeResolution::Handle);
                    module.compare_types(&given, &wanted)
                };
                if types.len() != members.len() || !types.iter().zip(members).all(agrees) {
                    return Err(format!("{file} requires `{text}`, but `{name}` has other types"));
                }
            }
            checked += 1;
        }
        match checked == self.requirements.len() {
            true => Ok(()),
            false => Err("naga has dropped the types that the files require".to_owned()),
        }
    }
}

/// Without the semicolon, and the comment after that.
fn statement(text: &str) -> &str {
    text.split_once(';').map_or(text, |(statement, _)| statement)
}

/// In the order of `Requirement::members`.
fn types_of(module: &Module, keyword: &str, name: &str) -> Option<Vec<Handle<Type>>> {
    let is_it = |own: &Option<String>| own.as_deref() == Some(name);
    match keyword {
        "const" => {
            module.constants.iter().find(|(_, it)| is_it(&it.name)).map(|(_, it)| vec![it.ty])
        }
        "var" | "override" => {
            let mut variables = module.global_variables.iter();
            variables.find(|(_, it)| is_it(&it.name)).map(|(_, it)| vec![it.ty])
        }
        "fn" => {
            let (_, function) = module.functions.iter().find(|(_, it)| is_it(&it.name))?;
            let parameters = function.arguments.iter().map(|argument| argument.ty);
            Some(parameters.chain(function.result.as_ref().map(|result| result.ty)).collect())
        }
        _ => None,
    }
}
