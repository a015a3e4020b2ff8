//! The parts of a module's text.

use std::collections::BTreeSet;

use crate::compiler::shader::UserKernel;

/// A file of `kernels/`. Its path identifies it.
#[derive(Clone, Copy, Debug)]
pub(super) struct File {
    pub path: &'static str,
    pub text: &'static str,
}

impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path
    }
}

impl Eq for File {}

impl std::hash::Hash for File {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.path.hash(state);
    }
}

macro_rules! wgsl {
    ($path:literal) => {
        $crate::compiler::lower::recipe::File {
            path: $path,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $path, ".wgsl")),
        }
    };
}
pub(super) use wgsl;

/// In a template, what stands before this line is shared by all its instances.
const SHARED_PART_END: &str = "// For each operand:";

/// All that determines a module's text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Recipe {
    pub generated: String,
    /// Each with the name that replaces `SELF` in it, or an empty one.
    pub files: Vec<(File, String)>,
    /// The functions that are called before `run`.
    pub preparations: BTreeSet<String>,
    /// A driver fuses and reorders arithmetic by what it knows of the sizes. Where a pipeline may be
    /// shared, that is forbidden, so that it gives the same bits as a specialized one.
    pub may_share: bool,
    pub uses_coopmat: bool,
    /// A user's part, with the name of its op.
    pub user_kernel: Option<(&'static str, UserKernel)>,
}

impl Recipe {
    pub fn text(&self) -> String {
        let mut text = String::new();
        if self.uses_coopmat {
            text += "enable f16;\nenable wgpu_cooperative_matrix;\n";
        }
        for (index, (file, name)) in self.files.iter().enumerate() {
            let is_repeat = self.files[..index].iter().any(|(earlier, _)| earlier == file);
            let own_part = file.text.split_once(SHARED_PART_END).filter(|_| is_repeat);
            text.extend(["@file ", file.path, " ", name, "\n"]);
            text += &own_part.map_or(file.text, |(_, own)| own).replace("SELF", name);
        }
        let (may_share, precise) =
            if self.may_share { ("true", "@precise ") } else { ("false", "") };
        text.extend(["@file generated\nconst MAY_SHARE = ", may_share, ";\n"]);
        text.extend(["fn prepare_and_run(group: u32) {", precise]);
        text.extend(self.preparations.iter().flat_map(|function| [function, "();"]));
        text + "run(group);}\n" + &self.generated
    }
}
