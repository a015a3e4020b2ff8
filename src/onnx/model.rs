//! A model as its file describes it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::{self, File, Port};
use super::node::Attribute;
use super::run::Session;
use crate::{Device, Result};

/// An ONNX model that has been read and checked, and is on no device yet. Clones share it.
///
/// Its files stay mapped, so no other program may change them while it or a session of it lives.
#[derive(Clone)]
pub struct Model(Arc<File>);

impl Model {
    /// Reads a model, and the external data in its folder.
    ///
    /// # Errors
    /// - [`Error::Io`](crate::Error::Io) or [`Error::Format`](crate::Error::Format) if a file
    ///   cannot be read, or is damaged.
    /// - [`Error::Unsupported`](crate::Error::Unsupported), with all the operators that vkgraph
    ///   lacks.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(File::open(path.as_ref())?.into()))
    }

    /// The files that hold a model's external data, relative to its folder. They need not exist
    /// yet, so a program can download them.
    ///
    /// # Errors
    /// If the model cannot be read, or names a file outside its folder.
    pub fn external_files(path: impl AsRef<Path>) -> Result<Vec<String>> {
        Ok(Vec::from_iter(file::external_files(path.as_ref())?))
    }

    /// Makes a session on a device. Weights are uploaded when a run first needs them.
    ///
    /// # Errors
    /// If the device is out of memory or lost.
    pub fn load(&self, device: &Device) -> Result<Session> {
        Session::new(self.0.clone(), device)
    }

    /// What a run needs.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs
    }

    /// What a run gives.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    /// The model's file, and then those of its external data.
    pub fn paths(&self) -> &[PathBuf] {
        &self.0.paths
    }

    /// The version of the standard operators.
    pub fn opset(&self) -> i64 {
        self.0.opset
    }

    /// The program that wrote it.
    pub fn producer(&self) -> &str {
        &self.0.producer
    }

    /// The keys and values that its author added.
    pub fn metadata(&self) -> &[(String, String)] {
        &self.0.metadata
    }

    /// The size of its initializers and constants.
    pub fn constant_bytes(&self) -> usize {
        self.0.constants.values().map(|array| array.bytes.len()).sum()
    }

    /// How many nodes each operator has, with functions inlined.
    pub fn operator_counts(&self) -> BTreeMap<&'static str, usize> {
        let (mut counts, mut nodes) = (BTreeMap::new(), Vec::from_iter(&self.0.main.nodes));
        while let Some(node) = nodes.pop() {
            *counts.entry(node.op).or_default() += 1;
            for (_, attribute) in &node.attributes {
                if let Attribute::Graph(body) = attribute {
                    nodes.extend(&body.nodes);
                }
            }
        }
        counts
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("path", &self.0.paths[0]).finish_non_exhaustive()
    }
}
