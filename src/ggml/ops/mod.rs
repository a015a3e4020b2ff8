//! ggml's ops in terms of vkgraph's. Every operand has four axes, outermost first.

mod attention;
mod call;
pub mod constants;
mod conv;
mod elementwise;
mod experts;
mod index;
mod matmul;
mod recurrent;
mod rope;
mod rows;
mod shape;
mod training;

use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

pub use call::Call;
use foldhash::HashMap;
pub use matmul::forbids_rounding;
use vkgraph::{Error, Result, Tensor};

pub struct Operation {
    /// As `ggml_op_desc` gives it.
    pub name: &'static str,
    /// The source of which only the shape counts.
    pub unread: Option<usize>,
    /// The sources that it changes beside its result.
    pub also_writes: &'static [usize],
    build: Build,
}

enum Build {
    /// Gives the result's elements, in any shape. They are converted to its type.
    Gives(for<'g> fn(&Call<'_, 'g>) -> Result<Tensor<'g>>),
    Writes(fn(&Call<'_, '_>) -> Result<()>),
}

const fn gives(
    name: &'static str,
    build: for<'g> fn(&Call<'_, 'g>) -> Result<Tensor<'g>>,
) -> Operation {
    Operation { name, unread: None, also_writes: &[], build: Build::Gives(build) }
}

const fn writes(name: &'static str, build: fn(&Call<'_, '_>) -> Result<()>) -> Operation {
    Operation { name, unread: None, also_writes: &[], build: Build::Writes(build) }
}

impl Operation {
    pub fn named(name: &str) -> Result<&'static Self> {
        static ALL: LazyLock<HashMap<&str, &Operation>> = LazyLock::new(|| {
            let tables = [
                attention::OPS,
                conv::OPS,
                elementwise::OPS,
                index::OPS,
                matmul::OPS,
                recurrent::OPS,
                rope::OPS,
                rows::OPS,
                shape::OPS,
                training::OPS,
            ];
            tables.into_iter().flatten().map(|op| (op.name, op)).collect()
        });
        ALL.get(name).copied().ok_or_else(|| Error::Unsupported("there is no such op".to_owned()))
    }

    const fn not_reading(mut self, source: usize) -> Self {
        self.unread = Some(source);
        self
    }

    const fn also_writing(mut self, sources: &'static [usize]) -> Self {
        self.also_writes = sources;
        self
    }
}

impl PartialEq for Operation {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Operation {}

impl Hash for Operation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// Whether an op computes nothing.
pub fn is_view(name: &str) -> bool {
    matches!(name, "NONE" | "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
}
