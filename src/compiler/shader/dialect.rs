//! Rewrites the kernels' dialect into plain WGSL, line for line.

/// Calls of these empty functions stand for `@unroll` and `@precise`.
pub(super) const UNROLL_MARKER: &str = "unroll_next_loop";
pub(super) const PRECISE_MARKER: &str = "compute_as_written";

const MARKERS: [(&str, &str); 2] = [("@unroll", UNROLL_MARKER), ("@precise", PRECISE_MARKER)];

pub(super) struct Plain {
    pub wgsl: String,
    /// These are private variables in `wgsl`, so that naga folds no expression of them.
    pub overrides: Vec<Override>,
}

/// A specialization constant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Override {
    pub name: String,
    /// Whether it may be a push constant instead, with the same results.
    pub may_vary: bool,
}

impl Plain {
    pub fn new(dialect: &str) -> Self {
        let mut source = Self { wgsl: String::with_capacity(dialect.len()), overrides: Vec::new() };
        for line in dialect.split_inclusive('\n') {
            let varying = line.trim_start().strip_prefix("@varying ");
            let declaration = varying.unwrap_or(line).trim_start().strip_prefix("override ");
            if let Some((name, rest)) = declaration.and_then(|text| text.split_once(':')) {
                source
                    .overrides
                    .push(Override { name: name.trim().to_owned(), may_vary: varying.is_some() });
                source.wgsl.extend(["var<private> ", name, ":", rest]);
            } else {
                source.wgsl += line;
            }
        }
        for (attribute, marker) in MARKERS {
            source.wgsl = source.wgsl.replace(attribute, &format!("{marker}();"));
            source.wgsl.extend(["\nfn ", marker, "() {}\n"]);
        }
        source
    }
}
