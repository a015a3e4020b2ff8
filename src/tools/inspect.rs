//! A GGUF file's contents, for people.

use std::collections::BTreeMap;

use super::terminal::harmless_name;
use crate::formats::gguf::Gguf;

/// The metadata, the tensors, and their totals by type.
pub fn describe(file: &Gguf) -> String {
    let mut lines = vec![format!("{} keys", file.metadata().iter().len())];
    for (key, value) in file.metadata().iter() {
        lines.push(format!("  {:48} {value}", harmless_name(key)));
    }

    lines.push(format!("{} tensors", file.tensors().len()));
    let mut totals = BTreeMap::<_, [usize; 3]>::new();
    for tensor in file.tensors() {
        let name = harmless_name(&tensor.name);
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
