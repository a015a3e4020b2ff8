//! Starting from the weights of a trained model.

use std::collections::HashSet;
use std::path::Path;

use super::module::{Kind, Module};
use crate::dtype::TensorInfo;
use crate::error::{Error, Result, nearest_names, suggestion};
use crate::formats::Safetensors;
use crate::runtime::State;

/// What [`Module::load_pretrained_except`] did, by the tensors' full names.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "`missing` lists the tensors that were expected in the file, but are random"]
#[non_exhaustive]
pub struct Pretrained {
    /// Read from the file.
    pub loaded: Vec<String>,
    /// Initialized, because the caller named them as new.
    pub new: Vec<String>,
    /// Initialized, because the file lacks them.
    pub missing: Vec<String>,
    /// In the file, and not read.
    pub unused: Vec<String>,
}

impl Module<'_> {
    /// Replaces the parameters and statistics at and below this place with the tensors of the same
    /// full names in a safetensors file or folder, such as a PyTorch model's. Call
    /// [`initialize`](Self::initialize) first.
    ///
    /// # Errors
    /// [`Error::Io`] or [`Error::Format`] if the file cannot be read, lacks a tensor or has it in
    /// another shape. No parameter changes then.
    pub fn load_pretrained(&self, state: &State, path: impl AsRef<Path>) -> Result<()> {
        let (file, wanted) = (Safetensors::open(path)?, self.model_tensors());
        wanted.iter().try_for_each(|info| check(&file, info))?;
        wanted.iter().try_for_each(|info| copy(&file, &info.name, state))
    }

    /// Starts a model that is only in part the file's, such as one with a new head. It loads what
    /// the file has, and [initializes](Self::initialize) the rest from `seed`.
    ///
    /// `new` names the modules or parameters within this module that are initialized whatever the
    /// file has under their names.
    ///
    /// ```no_run
    /// # use vkgraph::{DType, Device, Graph, Weights, nn::Module};
    /// # let g = Graph::new();
    /// let net = Module::new(&g);
    /// let features = net.at("body").linear(g.input("x", DType::F32, [8, 64]), 512);
    /// g.output("logits", net.at("head").linear(features, 3));
    /// let program = Device::best()?.compile(&g, &Weights::default())?;
    /// let report = net.load_pretrained_except(program.state(), "model.safetensors", &["head"], 1)?;
    /// assert_eq!(report.new, ["head.bias", "head.weight"]);
    /// assert!(report.missing.is_empty());
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NotFound`] if a name in `new` is not the model's. [`Error::Io`] or
    /// [`Error::Format`] if the file cannot be read, has none of the other tensors, or has one of
    /// them in another shape. No parameter changes then.
    pub fn load_pretrained_except(
        &self,
        state: &State,
        path: impl AsRef<Path>,
        new: &[&str],
        seed: u64,
    ) -> Result<Pretrained> {
        let (file, tensors) = (Safetensors::open(path)?, self.model_tensors());
        let places: Vec<String> = new.iter().map(|name| self.full_name(name)).collect();
        let lies_at = |info: &TensorInfo, place: &str| {
            info.name
                .strip_prefix(place)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        if let Some(place) = places.iter().find(|it| !tensors.iter().any(|info| lies_at(info, it)))
        {
            let known = tensors.iter().map(|info| info.name.as_str());
            return Err(Error::not_found("state tensor", place, known));
        }
        let (new, wanted): (Vec<_>, Vec<_>) =
            tensors.iter().partition(|info| places.iter().any(|place| lies_at(info, place)));
        let (loaded, missing): (Vec<_>, Vec<_>) =
            wanted.into_iter().partition(|info| file.contains(&info.name));
        // If nothing matches, the names are wrong, and the first one's error suggests others.
        let checked = if loaded.is_empty() { &missing } else { &loaded };
        checked.iter().try_for_each(|info| check(&file, info))?;

        self.initialize(state, seed)?;
        loaded.iter().try_for_each(|info| copy(&file, &info.name, state))?;
        let read: HashSet<_> = loaded.iter().map(|info| info.name.as_str()).collect();
        let unused = file.names().filter(|name| !read.contains(name)).map(str::to_owned).collect();
        let [loaded, new, missing] = [loaded, new, missing]
            .map(|infos| infos.into_iter().map(|info| info.name.clone()).collect());
        Ok(Pretrained { loaded, new, missing, unused })
    }

    /// The tensors at and below this place that a file of the model's weights would hold.
    fn model_tensors(&self) -> Vec<TensorInfo> {
        let is_stored = |kind| matches!(kind, Kind::Trainable(_) | Kind::Statistic(_));
        self.below().into_iter().filter(|it| is_stored(it.1)).map(|(info, _)| info).collect()
    }
}

/// Checks that the file has a float tensor of this name and shape.
fn check(file: &Safetensors, info: &TensorInfo) -> Result<()> {
    let name = &info.name;
    if !file.contains(name) {
        let hint = suggestion(&nearest_names(name, file.names()));
        return Err(Error::format(file.path(), format!("there is no tensor named {name:?}{hint}")));
    }
    let stored = file.info(name)?;
    if stored.shape != info.shape || !stored.dtype.is_float() {
        let remedy = "if that layer is new, name it in `load_pretrained_except`";
        let message = format!("it has {stored}, but the model has {info}; {remedy}");
        return Err(Error::format(file.path(), message));
    }
    Ok(())
}

fn copy(file: &Safetensors, name: &str, state: &State) -> Result<()> {
    state.set(name, &file.info(name)?.dtype.decode(file.data(name)?)?)
}
