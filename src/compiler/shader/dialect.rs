//! Rewrites the kernels' dialect into plain WGSL, line for line.

/// Calls of these empty functions stand for `@unroll` and `@precise`.
pub(super) const UNROLL_MARKER: &str = "unroll_next_loop";
pub(super) const PRECISE_MARKER: &str = "compute_as_written";

const MARKERS: [(&str, &str); 2] = [("@unroll", UNROLL_MARKER), ("@precise", PRECISE_MARKER)];

pub(super) struct Source<'a> {
    pub wgsl: String,
    /// These are private variables in `wgsl`, so that naga folds no expression of them.
    pub overrides: Vec<&'a str>,
}

impl<'a> Source<'a> {
    pub fn new(dialect: &'a str) -> Self {
        let mut source = Self { wgsl: String::with_capacity(dialect.len()), overrides: Vec::new() };
        for line in dialect.split_inclusive('\n') {
            let declaration = line.trim_start().strip_prefix("override ");
            if let Some((name, rest)) = declaration.and_then(|text| text.split_once(':')) {
                source.overrides.push(name.trim());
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
