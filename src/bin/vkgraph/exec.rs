//! `vkgraph exec`

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use vkgraph::files::{AtomicFile, Safetensors, check_output, write_safetensors};
use vkgraph::gguf::Gguf;
use vkgraph::{Graph, Result, TensorInfo, onnx};

use crate::console::{Failure, Outcome, note};
use crate::flags::{DeviceFlags, above_zero};
use crate::source::{Source, first_bytes};

/// What each member of a group of devices keeps free for intermediate results.
const RESERVED_BYTES: u64 = 256 << 20;

/// Runs a saved graph or an ONNX model once
#[derive(clap::Args)]
pub struct Arguments {
    /// A file that Graph::to_json wrote, or an ONNX file, which may be on the hub as
    /// owner/repo:PATH.onnx
    #[arg(value_name = "GRAPH.json|MODEL.onnx")]
    graph: PathBuf,
    /// The inputs. It may hold weights and state too
    #[arg(short, long, value_name = "IN.safetensors")]
    input: Option<PathBuf>,
    /// A safetensors or GGUF file with more tensors; may be repeated. State that no file holds
    /// starts as zeros
    #[arg(short, long, value_name = "FILE")]
    weights: Vec<PathBuf>,
    /// Where the outputs go
    #[arg(short, long, value_name = "OUT.safetensors", required_unless_present = "compare")]
    output: Option<PathBuf>,
    /// Where the state goes, as the run leaves it
    #[arg(long, value_name = "FILE", requires = "output")]
    save_state: Option<PathBuf>,
    /// First compares every node with the CPU, and fails at the first that differs or gives NaN
    #[arg(long)]
    compare: bool,
    /// How far an element may be off, as a share of the largest in its tensor
    #[arg(long, value_name = "X", requires = "compare", value_parser = above_zero,
        default_value_t = 0.02)]
    tolerance: f64,
    /// Seeds an ONNX model's random operators
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        if let Some(model) = (Source { model: self.graph.clone() }).onnx()? {
            return self.run_onnx(&model);
        }
        let graph = Graph::open(&self.graph)?;
        let files = self.input.iter().chain(&self.weights).map(|path| TensorFile::open(path));
        let files = files.collect::<Result<Vec<_>>>()?;
        let (inputs, weights, states) = (graph.inputs()?, graph.weights()?, graph.states()?);
        let mut tensors = HashMap::new();
        for (kind, infos) in [("input", &inputs), ("weight", &weights), ("state", &states)] {
            for info in infos {
                match find(&files, kind, info)? {
                    Some(bytes) => drop(tensors.insert(&*info.name, bytes)),
                    None if kind == "state" => {}
                    None => {
                        let advice = "give one with -i or --weights";
                        return Err(Failure::Error(format!(
                            "no file holds {kind} {info}; {advice}"
                        )));
                    }
                }
            }
        }
        self.check_outputs(&files, &states)?;

        let device = self.device.open()?.placed_for(&graph, RESERVED_BYTES)?;
        if self.compare {
            let given = |name: &str| tensors.get(name).copied();
            if let Some(divergence) = device.compare_with_cpu(&graph, given, self.tolerance)? {
                return Err(Failure::Error(divergence.to_string()));
            }
            note("every node agrees with the CPU");
        }
        let Some(output) = &self.output else { return Ok(()) };

        let weights = weights.iter().map(|info| (info.clone(), tensors[&*info.name]));
        let mut program = device.compile(&graph, &device.load_slices(weights)?)?;
        inputs.iter().try_for_each(|info| program.set_bytes(&info.name, tensors[&*info.name]))?;
        let state = program.state().clone();
        for (name, bytes) in states.iter().filter_map(|info| tensors.get_key_value(&*info.name)) {
            state.set_bytes(name, bytes)?;
        }
        program.compute()?;
        if let Some(path) = &self.save_state {
            write_safetensors(path, &[], state.tensors(), |name| state.get_bytes(name))?;
        }
        let outputs = program.outputs().to_vec();
        Ok(write_safetensors(output, &[], &outputs, |name| program.get_bytes(name))?)
    }

    fn run_onnx(&self, model: &onnx::Model) -> Outcome {
        let is_plain = self.weights.is_empty() && self.save_state.is_none() && !self.compare;
        let Some(output) = self.output.as_ref().filter(|_| is_plain) else {
            let flags = "--weights, --save-state and --compare";
            return Err(Failure::Error(format!("{flags} are for saved graphs")));
        };
        check_output(output, model.paths().iter().chain(&self.input))?;
        AtomicFile::create(output)?;
        let file = self.input.as_ref().map(Safetensors::open).transpose()?;

        let mut session = model.load(&self.device.open()?)?;
        for port in model.inputs() {
            let Some(file) = file.as_ref().filter(|file| file.contains(&port.name)) else {
                return Err(Failure::Error(format!(
                    "no file holds input {port}; give one with -i"
                )));
            };
            session.set_bytes(file.info(&port.name)?, file.data(&port.name)?)?;
        }
        session.seed(self.seed);
        session.compute()?;
        // A model may list one output twice.
        let names = BTreeSet::from_iter(model.outputs().iter().map(|port| &port.name));
        let outputs = names.iter().map(|name| session.output(name)).collect::<Result<Vec<_>>>()?;
        Ok(write_safetensors(output, &[], &outputs, |name| Ok(session.get_bytes(name)?.to_vec()))?)
    }

    /// Refuses paths that cannot be written, and those whose writing would lose something.
    fn check_outputs(&self, files: &[TensorFile], states: &[TensorInfo]) -> Outcome {
        let Some(output) = &self.output else { return Ok(()) };
        let is_state = |name: &str| states.iter().any(|info| info.name == name);
        for file in files {
            check_output(output, file.paths())?;
            // A run that goes on from a saved state may save the next in its place.
            let is_saved_state = matches!(file, TensorFile::Safetensors(file)
                if file.path().is_file() && file.names().all(is_state));
            if let Some(path) = self.save_state.as_ref().filter(|_| !is_saved_state) {
                check_output(path, file.paths())?;
            }
        }
        for path in self.save_state.iter().chain([output]) {
            check_output(path, [&self.graph])?;
            AtomicFile::create(path)?;
        }

        // Neither file need exist yet, but their folders do.
        let resolved = |path: &Path| {
            let path = std::path::absolute(path).ok()?;
            Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
        };
        match self.save_state.as_deref().and_then(resolved) {
            Some(path) if Some(&path) == resolved(output).as_ref() => Err(Failure::Error(format!(
                "the outputs and the state cannot both be written to {}",
                output.display()
            ))),
            _ => Ok(()),
        }
    }
}

/// A tensor's bytes, from the first file that has its name.
fn find<'f>(files: &'f [TensorFile], kind: &str, wanted: &TensorInfo) -> Outcome<Option<&'f [u8]>> {
    let name = &wanted.name;
    for file in files {
        let (path, info, bytes) = match file {
            TensorFile::Gguf(file) if file.info(name).is_ok() => {
                (file.path(), file.info(name)?, file.data(name)?)
            }
            TensorFile::Safetensors(file) if file.contains(name) => {
                (file.path(), file.info(name)?, file.data(name)?)
            }
            _ => continue,
        };
        if info != wanted {
            let (path, TensorInfo { dtype, shape, .. }) = (path.display(), info);
            let message = format!("{path}: the graph has {kind} {wanted}, not {dtype} {shape}");
            return Err(Failure::Error(message));
        }
        return Ok(Some(bytes));
    }
    Ok(None)
}

enum TensorFile {
    Gguf(Gguf),
    Safetensors(Safetensors),
}

impl TensorFile {
    fn open(path: &Path) -> Result<Self> {
        if first_bytes(path).starts_with(b"GGUF") {
            return Gguf::open(path).map(Self::Gguf);
        }
        Safetensors::open(path).map(Self::Safetensors)
    }

    fn paths(&self) -> Vec<PathBuf> {
        match self {
            Self::Gguf(file) => file.parts().map(Path::to_owned).collect(),
            Self::Safetensors(files) => files.paths().collect(),
        }
    }
}
