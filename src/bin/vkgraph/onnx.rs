//! What `exec`, `inspect`, `plan` and `profile` share for ONNX models.

use std::path::PathBuf;

use vkgraph::files::Safetensors;
use vkgraph::onnx::{Dimension, Model, Port, Session};
use vkgraph::{DType, Device, Shape, TensorInfo};

use crate::console::{Failure, Outcome, escape_name};

/// Made-up inputs are refused above this size.
const MAX_MADE_UP_BYTES: usize = 1 << 32;

#[derive(clap::Args)]
pub struct InputFlags {
    /// An ONNX model's inputs. Those that it lacks are all ones
    #[arg(short, long, value_name = "IN.safetensors")]
    pub input: Option<PathBuf>,
    /// The extent of a symbolic dimension in those; may be repeated [default: 1]
    #[arg(long = "dim", value_name = "NAME=N", value_parser = dimension)]
    dimensions: Vec<(String, usize)>,
}

fn dimension(text: &str) -> Result<(String, usize), String> {
    let parsed = text.rsplit_once('=').and_then(|(name, n)| Some((name.into(), n.parse().ok()?)));
    parsed.ok_or_else(|| "it must be a name, = and a number".into())
}

impl InputFlags {
    /// For a model that is not ONNX.
    pub fn refuse(&self) -> Outcome {
        if self.input.is_none() && self.dimensions.is_empty() {
            return Ok(());
        }
        Err(Failure::Error("--input and --dim are for ONNX models".into()))
    }

    /// A session whose inputs are set.
    pub fn load(&self, model: &Model, device: &Device) -> Outcome<Session> {
        let axes = Vec::from_iter(model.inputs().iter().flat_map(|it| it.shape.iter().flatten()));
        let is_unknown = |name: &&String| !axes.contains(&&Dimension::Symbolic(name.to_string()));
        if let Some(name) = self.dimensions.iter().map(|it| &it.0).find(is_unknown) {
            return Err(Failure::Error(format!("no input has a dimension {name:?}; see inspect")));
        }
        let file = self.input.as_ref().map(Safetensors::open).transpose()?;
        let mut session = model.load(device)?;
        for port in model.inputs() {
            match file.as_ref().filter(|file| file.contains(&port.name)) {
                Some(file) => session.set_bytes(file.info(&port.name)?, file.data(&port.name)?)?,
                None => self.set_ones(&mut session, port)?,
            }
        }
        Ok(session)
    }

    fn set_ones(&self, session: &mut Session, port: &Port) -> Outcome {
        let extent = |axis: &Dimension| match axis {
            Dimension::Fixed(extent) => *extent,
            Dimension::Symbolic(name) => {
                self.dimensions.iter().rfind(|it| it.0 == *name).map_or(1, |it| it.1)
            }
        };
        let shape: Shape = port.shape.iter().flatten().map(extent).collect();
        let info = TensorInfo::new(&port.name, port.dtype, shape);
        if info.bytes() > MAX_MADE_UP_BYTES {
            return Err(Failure::Error(format!("the input {info} is too large to make up")));
        }
        let one = match port.dtype {
            DType::F32 | DType::F16 | DType::BF16 => port.dtype.encode(&[1.0])?,
            _ => 1_i64.to_le_bytes()[..port.dtype.block_bytes()].to_vec(),
        };
        Ok(session.set_bytes(&info, &one.repeat(info.shape.elements()))?)
    }
}

/// What `inspect` prints.
pub fn describe(model: &Model) -> String {
    let (opset, producer) = (model.opset(), model.producer());
    let mut lines = vec![format!("ONNX opset {opset}, written by {producer:?}")];
    let metadata = model.metadata().iter();
    lines.extend(metadata.map(|(key, value)| format!("  {:48} {value:.200?}", escape_name(key))));
    for (title, ports) in [("inputs", model.inputs()), ("outputs", model.outputs())] {
        lines.push(title.to_owned());
        lines.extend(ports.iter().map(|port| format!("  {port}")));
    }
    let counts = model.operator_counts();
    lines.push(format!("{} nodes", counts.values().sum::<usize>()));
    lines.extend(counts.iter().map(|(op, count)| format!("  {op:48} {count}")));
    lines.push(format!("{} bytes of constants", model.constant_bytes()));
    lines.join("\n")
}
