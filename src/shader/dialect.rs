//! Rewrites the kernels' dialect into plain WGSL, line for line.

/// A call of this function stands for `@unroll`.
pub(super) const UNROLL_MARKER: &str = "unroll_next_loop";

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
            } else if let Some((before, after)) = line.split_once("@unroll") {
                source.wgsl += before;
                after
                    .split("@unroll")
                    .for_each(|text| source.wgsl.extend([UNROLL_MARKER, "();", text]));
            } else {
                source.wgsl += line;
            }
        }
        source.wgsl.extend(["\nfn ", UNROLL_MARKER, "() {}\n"]);
        source
    }
}
