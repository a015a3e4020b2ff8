//! Reads an ONNX file.

mod port;
mod proto;
mod resolve;
mod tensors;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use prost::Message;

use super::array::Array;
use super::node::{Body, Slot};
use crate::formats::{map, mistaken_format};
use crate::{Error, Result};
pub use port::{Dimension, Port};
use resolve::Resolver;

pub(super) struct File {
    /// The model, and then its external data.
    pub paths: Vec<PathBuf>,
    pub producer: String,
    pub opset: i64,
    pub metadata: Vec<(String, String)>,
    /// One for each of the main graph's.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub main: Body,
    /// The initializers and the `Constant` nodes of all graphs.
    pub constants: HashMap<Slot, Array>,
}

impl File {
    pub fn open(path: &Path) -> Result<Self> {
        Self::resolve(path, &parse(path)?).map_err(|error| match error {
            Error::Invalid(message) => Error::format(path, message),
            Error::Unsupported(what) => Error::Unsupported(format!("{}: {what}", path.display())),
            other => other,
        })
    }

    fn resolve(path: &Path, (model, graph): &(proto::Model, proto::Graph)) -> Result<Self> {
        let mut resolver = Resolver::new(path, model);
        let (main, inputs) = resolver.main(graph)?;
        let ports = |infos: &[&proto::ValueInfo]| {
            infos.iter().map(|info| Port::new(info)).collect::<Result<Vec<_>>>()
        };
        let entries = model.metadata.iter().map(|entry| (entry.key.clone(), entry.value.clone()));
        Ok(Self {
            paths: [path.to_owned()]
                .into_iter()
                .chain(resolver.tensors.files.into_keys())
                .collect(),
            producer: model.producer.clone(),
            opset: resolve::opset(&model.opsets, "").unwrap_or(0),
            metadata: entries.collect(),
            inputs: ports(&inputs)?,
            outputs: ports(&Vec::from_iter(&graph.outputs))?,
            main,
            constants: resolver.constants,
        })
    }
}

/// The files that hold a model's external data, relative to its folder.
pub(super) fn external_files(path: &Path) -> Result<BTreeSet<String>> {
    let (model, main) = parse(path)?;
    let mut nodes = Vec::from_iter(model.functions.iter().flat_map(|it| &it.nodes));
    let (mut graphs, mut found) = (vec![&main], Vec::new());
    while let Some(graph) = graphs.pop() {
        found.extend(&graph.initializers);
        nodes.extend(&graph.nodes);
        for attribute in nodes.drain(..).flat_map(|node| &node.attributes) {
            found.extend(attribute.tensor.as_deref());
            graphs.extend(attribute.graph.as_deref());
        }
    }
    let external = found.into_iter().filter(|tensor| tensor.is_external);
    let locations = external.map(|tensor| tensors::location(tensor).map(str::to_owned));
    locations.collect::<Result<_>>().map_err(|error| Error::format(path, error.to_string()))
}

fn parse(path: &Path) -> Result<(proto::Model, proto::Graph)> {
    let bytes = Bytes::from_owner(map(path)?);
    if let Some(found) = mistaken_format(&bytes) {
        return Err(Error::format(path, format!("this is {found}")));
    }
    let refusal = |why: String| {
        Error::format(
            path,
            format!("this is not an ONNX model, or it is damaged or cut short: {why}"),
        )
    };
    let mut model = proto::Model::decode(bytes).map_err(|error| refusal(error.to_string()))?;
    let graph = model.graph.take().ok_or_else(|| refusal("it has no graph".into()))?;
    Ok((model, graph))
}
