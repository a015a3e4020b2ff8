//! Named parameters, which are trainable state or frozen weights.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::rc::Rc;

use super::init::{Init, Noise};
use crate::dtype::{DType, Shape, TensorInfo};
use crate::error::Result;
use crate::graph::{Graph, Tensor, require};
use crate::runtime::{State, Weights};

/// A place in a model's tree of names, at which layers find their parameters.
///
/// A layer declares its parameters when it is applied, and takes their sizes from its input. To
/// apply a layer at the same place again is to share them. Parameters are `F32` state, unless the
/// module is [`frozen`](Self::frozen).
///
/// ```
/// use vkgraph::nn::Module;
/// use vkgraph::{DType, Graph};
///
/// let g = Graph::new();
/// let net = Module::new(&g);
/// let y = net.at("layers").at(0).linear(g.input("x", DType::F32, [8, 32]), 10);
/// let names: Vec<_> = net.parameters().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["layers.0.bias", "layers.0.weight"]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Module<'g> {
    graph: &'g Graph,
    path: String,
    weights: Option<Weights>,
    pub(super) is_training: bool,
    pub(super) has_bias: bool,
    /// The state tensors of the whole tree, by their full names.
    declared: Rc<RefCell<BTreeMap<String, (TensorInfo, Kind)>>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Trainable(Init),
    /// Part of the model, but written by the forward pass.
    Statistic(Init),
    /// Belongs to the run and not to the model, and starts at zero.
    Progress,
    /// A key and a counter for random numbers.
    Seed,
}

impl<'g> Module<'g> {
    /// The root of a model that is being trained.
    pub fn new(graph: &'g Graph) -> Self {
        let (path, weights, declared) = Default::default();
        Self { graph, path, weights, is_training: true, has_bias: true, declared }
    }

    /// The module of this name or number within this one. Names are joined with dots.
    pub fn at(&self, name: impl Display) -> Self {
        Self { path: self.full_name(name), ..self.clone() }
    }

    /// The same place, with every parameter at and below it read from `weights`. Gradients flow
    /// through them, but they are not updated, and neither are the statistics of a batch norm.
    pub fn frozen(&self, weights: &Weights) -> Self {
        Self { weights: Some(weights.clone()), ..self.clone() }
    }

    /// The same place for inference: there is no dropout, and batch norms use their statistics.
    pub fn eval(&self) -> Self {
        Self { is_training: false, ..self.clone() }
    }

    /// The same place, where linear, convolution, attention and layer norm layers have no bias.
    pub fn without_bias(&self) -> Self {
        Self { has_bias: false, ..self.clone() }
    }

    /// The graph that it adds to.
    pub fn graph(&self) -> &'g Graph {
        self.graph
    }

    /// A parameter, for a layer of your own.
    #[track_caller]
    pub fn parameter(&self, name: &str, shape: impl Into<Shape>, init: Init) -> Tensor<'g> {
        self.model_tensor(name, shape.into(), Kind::Trainable(init))
    }

    /// The trainable parameters declared so far at and below this place, ordered by full name.
    pub fn parameters(&self) -> Vec<(String, Tensor<'g>)> {
        let trainable = self.below().into_iter().filter(|it| matches!(it.1, Kind::Trainable(_)));
        let with_tensor = |(TensorInfo { name, dtype, shape }, _)| {
            let tensor = self.graph.state(&name, dtype, shape);
            (name, tensor)
        };
        trainable.map(with_tensor).collect()
    }

    /// Gives everything declared at and below this place its first values: parameters, statistics,
    /// the seeds of dropout and the optimizer's state. They depend only on the seed and the names.
    ///
    /// # Errors
    /// [`NotFound`](crate::Error::NotFound) if `state` belongs to a program without this module.
    pub fn initialize(&self, state: &State, seed: u64) -> Result<()> {
        self.below().iter().try_for_each(|(info, kind)| {
            let mut noise = Noise::new(seed, &info.name);
            match kind {
                Kind::Trainable(init) | Kind::Statistic(init) => {
                    state.set(&info.name, &init.values(info.shape.elements(), noise))
                }
                Kind::Progress => state.set_bytes(&info.name, &vec![0; info.bytes()]),
                Kind::Seed => {
                    state.set(&info.name, &[noise.next() as i32, noise.next() as i32, 0, 0])
                }
            }
        })
    }

    pub(super) fn is_frozen(&self) -> bool {
        self.weights.is_some()
    }

    /// A tensor that a file of the model's weights would hold.
    #[track_caller]
    pub(super) fn model_tensor(&self, name: &str, shape: Shape, kind: Kind) -> Tensor<'g> {
        let name = self.full_name(name);
        self.graph.composite_view("parameter", || {
            let Some(weights) = &self.weights else {
                return Ok(self.declare(TensorInfo::new(name, DType::F32, shape), kind));
            };
            let info = weights.info(&name).map_err(|error| error.to_string())?;
            require!(info.shape == shape, "the weights have {info}, but the layer needs {shape}");
            require!(info.dtype != DType::I8, "{info} needs scales, which a layer does not have");
            Ok(self.graph.weight(info))
        })
    }

    pub(super) fn declare(&self, info: TensorInfo, kind: Kind) -> Tensor<'g> {
        let tensor = self.graph.state(&info.name, info.dtype, &info.shape);
        if !matches!(kind, Kind::Progress) {
            self.graph.require_values(&info.name);
        }
        if self.graph.check().is_ok() {
            self.declared.borrow_mut().entry(info.name.clone()).or_insert((info, kind));
        }
        tensor
    }

    pub(super) fn full_name(&self, name: impl Display) -> String {
        if self.path.is_empty() { name.to_string() } else { format!("{}.{name}", self.path) }
    }

    pub(super) fn below(&self) -> Vec<(TensorInfo, Kind)> {
        let (prefix, declared) = (self.full_name(""), self.declared.borrow());
        declared.values().filter(|(info, _)| info.name.starts_with(&prefix)).cloned().collect()
    }
}
