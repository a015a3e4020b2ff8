//! `vkgraph inspect`

use std::collections::BTreeMap;

use vkgraph::gguf::Gguf;
use vkgraph::llm::Model;

use crate::console::{Outcome, escape_name, note, print_line};
use crate::source::Source;

/// Lists a model's metadata and tensors
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        if let Some(model) = self.source.onnx()? {
            return print_line(crate::onnx::describe(&model));
        }
        let file = self.source.gguf()?;
        print_line(describe(&file))?;
        if let Err(reason) = Model::from_gguf(file) {
            note(format_args!("notice: this file cannot be run: {reason}"));
        }
        Ok(())
    }
}

/// The metadata, the tensors, and their totals by type.
fn describe(file: &Gguf) -> String {
    let mut lines = vec![format!("{} keys", file.metadata().iter().len())];
    for (key, value) in file.metadata().iter() {
        lines.push(format!("  {:48} {value}", escape_name(key)));
    }

    lines.push(format!("{} tensors", file.tensors().len()));
    let mut totals = BTreeMap::<_, [usize; 3]>::new();
    for tensor in file.tensors() {
        let name = escape_name(&tensor.name);
        lines.push(format!("  {name:48} {:8} {}", tensor.dtype, tensor.shape));
        let [count, values, bytes] = totals.entry(tensor.dtype).or_default();
        *count += 1;
        *values += tensor.shape.elements();
        *bytes += tensor.bytes();
    }

    lines.push("totals".to_owned());
    for (dtype, [count, values, bytes]) in totals {
        lines.push(format!("  {dtype:8} {count:5} tensors {values:14} values {bytes:14} bytes"));
    }
    lines.join("\n")
}
