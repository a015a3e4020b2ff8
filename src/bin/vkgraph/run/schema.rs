//! `--json-schema`

use std::path::Path;

use vkgraph::files::read_text;
use vkgraph::llm::OutputFormat;

use crate::console::{Failure, Outcome};

/// `value` is a schema if it starts with a brace, and otherwise a file that has one.
pub fn read(value: &str) -> Outcome<OutputFormat> {
    let (name, text) = match value.trim_start().starts_with('{') {
        true => ("--json-schema", value.to_owned()),
        false => (value, read_text(Path::new(value))?),
    };
    let schema = serde_json::from_str(&text);
    let schema = schema.map_err(|cause| Failure::Error(format!("{name} is not JSON: {cause}")))?;
    Ok(OutputFormat::JsonSchema(schema))
}
