//! Runs a saved graph on tensors from files.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::formats::gguf::Gguf;
use crate::formats::saved;
use crate::formats::{self, AtomicFile, Safetensors, check_output, without_bom, write_safetensors};
use crate::graph::Graph;
use crate::graph::ir::Op;
use crate::runtime::{Device, Divergence};

/// Whether a path names a saved graph rather than a model, by its name or its first bytes.
pub fn is_graph(path: &Path) -> bool {
    let starts_like_json = |file: &[u8]| {
        let head = without_bom(&file[..file.len().min(256)]);
        head.iter().filter(|byte| !byte.is_ascii_whitespace()).take(2).eq(b"{\"")
    };
    path.extension().is_some_and(|ending| ending == "json")
        || formats::map(path).is_ok_and(|file| starts_like_json(&file))
}

/// Reads a saved graph.
pub fn read_graph(path: &Path) -> Result<Graph> {
    let file = formats::map(path)?;
    if file.len() > saved::MAX_BYTES {
        let (len, limit) = (file.len(), saved::MAX_BYTES);
        return Err(Error::format(path, format!("{len} bytes are over a saved graph's {limit}")));
    }
    let found = formats::impostor(&file).or(file.starts_with(b"GGUF").then_some("GGUF"));
    match (found, str::from_utf8(&without_bom(&file))) {
        (None, Ok(json)) => {
            Graph::from_json(json).map_err(|why| Error::format(path, why.to_string()))
        }
        _ => {
            let found = found.unwrap_or("binary data");
            Err(Error::format(path, format!("this is not a saved graph but {found}")))
        }
    }
}

enum TensorFile {
    Gguf(Gguf),
    Safetensors(Safetensors),
}

impl TensorFile {
    fn open(path: &Path) -> Result<Self> {
        if !path.is_dir() && formats::map(path)?.starts_with(b"GGUF") {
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

    fn find(&self, name: &str) -> Result<Option<(&TensorInfo, &[u8])>> {
        Ok(match self {
            Self::Gguf(file) if file.info(name).is_ok() => {
                Some((file.info(name)?, file.data(name)?))
            }
            Self::Safetensors(file) if file.contains(name) => {
                Some((file.info(name)?, file.data(name)?))
            }
            _ => None,
        })
    }
}

/// A saved graph, with the files that hold its inputs, its weights and its first state.
pub struct Job {
    graph: Graph,
    graph_path: PathBuf,
    files: Vec<(PathBuf, TensorFile)>,
}

impl Job {
    /// Each tensor comes from the first of `tensor_files` that has its name.
    pub fn open(graph: &Path, tensor_files: &[PathBuf]) -> Result<Self> {
        let (graph_path, graph) = (graph.to_owned(), read_graph(graph)?);
        let open = |path: &PathBuf| Ok((path.clone(), TensorFile::open(path)?));
        let files = tensor_files.iter().map(open).collect::<Result<_>>()?;
        let job = Self { graph, graph_path, files };
        job.tensors()?;
        Ok(job)
    }

    /// Spreads the graph over a group's members. Any other device stays as it is.
    pub fn placed_on(&self, device: &Device) -> Result<Device> {
        const RESERVE: u64 = 256 << 20;
        device.placed_for(&self.graph, RESERVE)
    }

    /// See [`Device::compare_with_cpu`].
    pub fn compare(&self, device: &Device, tolerance: f64) -> Result<Option<Divergence>> {
        let tensors = self.tensors()?;
        device.compare_with_cpu(&self.graph, |name| tensors.get(name).copied(), tolerance)
    }

    /// Runs once, and writes the outputs and, if it has a path, the state.
    pub fn run(&self, device: &Device, outputs: &Path, state: Option<&Path>) -> Result<()> {
        self.check_outputs(outputs, state)?;
        let tensors = self.tensors()?;
        let mut program =
            device.compute_once(self.graph.to_ir()?, &|name| tensors.get(name).copied())?;
        if let Some(path) = state {
            let state = program.state();
            write_safetensors(path, &[], state.tensors(), |name| state.get_bytes(name))?;
        }
        let infos = program.outputs().to_vec();
        write_safetensors(outputs, &[], &infos, |name| program.get_bytes(name))
    }

    /// Refuses paths that cannot be written, and those whose writing would lose something.
    fn check_outputs(&self, outputs: &Path, state: Option<&Path>) -> Result<()> {
        let paths = || [outputs].into_iter().chain(state);
        paths().try_for_each(|path| check_output(path, [&self.graph_path]))?;
        let ir = self.graph.to_ir()?;
        let state_names: HashSet<&str> = (ir.nodes.iter())
            .filter_map(|node| if let Op::State(name) = &node.op { Some(&**name) } else { None })
            .collect();
        for (path, file) in &self.files {
            check_output(outputs, file.paths())?;
            // A run that goes on from a saved state may save the next in its place.
            let is_saved_state = matches!(file, TensorFile::Safetensors(file)
                if path.is_file() && file.names().all(|name| state_names.contains(name)));
            if let Some(state) = state.filter(|_| !is_saved_state) {
                check_output(state, file.paths())?;
            }
        }
        paths().try_for_each(|path| AtomicFile::create(path).map(drop))?;

        // Neither file need exist yet, but their folders do.
        let place = |path: &Path| {
            let path = std::path::absolute(path).ok()?;
            Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
        };
        match state.and_then(place) {
            Some(path) if Some(&path) == place(outputs).as_ref() => Err(Error::Invalid(format!(
                "the outputs and the state cannot both be written to {}",
                outputs.display()
            ))),
            _ => Ok(()),
        }
    }

    fn tensors(&self) -> Result<HashMap<String, &[u8]>> {
        let mut tensors = HashMap::new();
        for node in &self.graph.to_ir()?.nodes {
            let (Op::Input(name) | Op::Weight(name) | Op::State(name)) = &node.op else { continue };
            let (noun, declared) = (node.op.name(), node.info(name));
            let mut holders = self.files.iter().filter_map(|(path, file)| {
                file.find(name).transpose().map(|found| found.map(|found| (path, found)))
            });
            match holders.next().transpose()? {
                Some((_, (info, bytes))) if *info == declared => {
                    tensors.insert(declared.name, bytes);
                }
                Some((path, (TensorInfo { dtype, shape, .. }, _))) => {
                    let message = format!("the graph has {noun} {declared}, not {dtype} {shape}");
                    return Err(Error::format(path, message));
                }
                None if matches!(node.op, Op::State(_)) => {}
                None => {
                    return Err(Error::Invalid(format!(
                        "no file holds {noun} {declared}; give one with -i or --weights"
                    )));
                }
            }
        }
        Ok(tensors)
    }
}
