//! WGSL to SPIR-V.

/// A kernel's complete source. Its entry point is `main`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Module {
    /// The kernel's file, without folder or ending.
    pub name: &'static str,
    pub source: String,
}

/// A module with values for its specialization constants.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pipeline {
    /// An index into the plan's modules.
    pub module: usize,
    /// The bits of every `override` that the module declares, by name.
    pub constants: Vec<(String, u32)>,
    /// If set, subgroups must be full and of this size.
    pub subgroup_size: Option<u32>,
    /// The number of storage buffers, which are bindings `0..bindings` of set 0.
    pub bindings: u32,
}
