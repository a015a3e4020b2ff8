//! A graph under construction, with the weights and inputs that it will need.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};

use super::array::{Array, Type};
use super::value::{Id, Place, Value, held_as};
use super::{ensure, refuse};
use crate::{
    DType, Device, DeviceId, Error, Graph, Program, Result, Tensor, TensorInfo, Weights, bf16, f16,
};

/// The fed value that seeds a run's random numbers.
pub(super) const SEED: Id = Id::MAX;

/// An array with more elements is a weight, and not a constant in the graph.
const MAX_INLINED: usize = 256;

/// The weights that every plan shares, each under a name that says what it was made from.
#[derive(Default)]
pub(super) struct Uploaded {
    pub sets: Vec<Weights>,
    infos: HashMap<String, TensorInfo>,
}

impl Uploaded {
    fn add(&mut self, weights: Weights) {
        self.infos.extend(weights.tensors().iter().map(|info| (info.name.clone(), info.clone())));
        self.sets.extend((!weights.tensors().is_empty()).then_some(weights));
    }
}

pub(super) struct Builder<'g> {
    pub g: &'g Graph,
    /// The CPU, on which constants are folded.
    pub host: &'g Device,
    /// Where the graph will run.
    pub device: &'g Device,
    /// How many random numbers the run has drawn.
    pub draws: Cell<u64>,
    uploaded: &'g Uploaded,
    new_weights: RefCell<HashMap<String, Array>>,
    feeds: RefCell<BTreeSet<Id>>,
}

/// What a finished graph needs.
pub(super) struct Needs {
    weights: HashMap<String, Array>,
    /// Each is an input that is named by its number.
    pub feeds: Vec<Id>,
}

impl Needs {
    /// Uploads the weights. Gives those that belong to this graph alone.
    pub fn upload(&self, device: &Device, uploaded: &mut Uploaded) -> Result<Weights> {
        let load = |is_constant: bool| {
            let chosen = self.weights.iter().filter(|(_, array)| array.is_constant == is_constant);
            let slices = Vec::from_iter(chosen.map(|(name, it)| (info(name, it), &it.bytes[..])));
            if slices.is_empty() { Ok(Weights::default()) } else { device.load_slices(slices) }
        };
        uploaded.add(load(true)?);
        load(false)
    }
}

fn info(name: &str, array: &Array) -> TensorInfo {
    TensorInfo::new(name, array.dtype, &array.shape)
}

impl<'g> Builder<'g> {
    pub fn new(g: &'g Graph, [host, device]: [&'g Device; 2], uploaded: &'g Uploaded) -> Self {
        let (draws, new_weights, feeds) = Default::default();
        Self { g, host, device, draws, uploaded, new_weights, feeds }
    }

    pub fn finish(self) -> Needs {
        Needs { weights: self.new_weights.take(), feeds: Vec::from_iter(self.feeds.take()) }
    }

    /// A value in the type that holds it, which may be `U8` or `I8`.
    pub fn stored(&self, value: &Value<'g>) -> Result<Tensor<'g>> {
        match &value.place {
            _ if value.kind == Type::F64 => refuse!("arithmetic in the type DOUBLE"),
            Place::Traced(tensor) => Ok(*tensor),
            Place::Known(array) => self.constant(array),
            Place::Fed(id, array) => {
                self.feeds.borrow_mut().insert(*id);
                Ok(self.g.input(&id.to_string(), array.dtype, &array.shape))
            }
            Place::Sequence(_) => Err(Error::Invalid("a sequence is given for a tensor".into())),
            Place::Opaque => Err(Error::Internal("an input was declared as unread".into())),
        }
    }

    /// A value in the types that [`Value::traced`] keeps.
    pub fn tensor(&self, value: &Value<'g>) -> Result<Tensor<'g>> {
        let stored = self.stored(value)?;
        let is_byte = matches!(stored.dtype(), DType::U8 | DType::I8);
        Ok(if is_byte { stored.cast(DType::I32) } else { stored })
    }

    /// `x / y` of `F32`, rounded as IEEE 754 says. Vulkan's may be 2.5 ulp off, which changes what a
    /// later rounding makes of a tie.
    pub fn exact_quotient(&self, x: Tensor<'g>, y: Tensor<'g>) -> Tensor<'g> {
        let near = x / y;
        if self.device.info().id == DeviceId::Cpu {
            return near;
        }
        // In halves of 12 bits, whose products are exact.
        let [(a, b), (c, d)] = [near, y].map(|it| {
            let spread = it * 4097.0;
            let high = spread - (spread - it);
            (high, it - high)
        });
        let correction = (x - a * c - a * d - b * c - b * d) / y;
        (correction.is_finite() & !correction.equals(0.0)).select(near + correction, near)
    }

    /// The seed of `count` new random numbers.
    pub fn seed(&self, count: usize) -> Tensor<'g> {
        self.feeds.borrow_mut().insert(SEED);
        let drawn = self.draws.replace(self.draws.get().wrapping_add(count as u64));
        self.g.input(&SEED.to_string(), DType::I32, [4]).advance_seed(drawn)
    }

    fn constant(&self, array: &Array) -> Result<Tensor<'g>> {
        let (g, shape) = (self.g, &array.shape);
        if array.len() > MAX_INLINED || array.dtype.is_quantized() {
            return self.weight(format!("{}", array.id), || Ok(array.narrowed()));
        }
        // A literal becomes part of the kernel that reads it.
        let array = array.narrowed();
        Ok(match array.dtype {
            DType::F32 if array.len() == 1 => g.full(shape, array.floats()[0] as f32),
            DType::F32 => g.constant(&array.elements::<f32>()?, shape),
            DType::F16 => g.constant(&array.elements::<f16>()?, shape),
            DType::BF16 => g.constant(&array.elements::<bf16>()?, shape),
            DType::Bool => g.constant(&array.elements::<bool>()?, shape),
            DType::I64 => g.constant(&array.elements::<i64>()?, shape),
            _ => g.constant(&array.cast(Type::I32).elements::<i32>()?, shape),
        })
    }

    /// Calls `make` only if no weight has this name yet.
    pub fn weight(&self, name: String, make: impl FnOnce() -> Result<Array>) -> Result<Tensor<'g>> {
        if let Some(info) = self.uploaded.infos.get(&name) {
            return Ok(self.g.weight(info));
        }
        if !self.new_weights.borrow().contains_key(&name) {
            let array = make()?;
            self.new_weights.borrow_mut().insert(name.clone(), array);
        }
        Ok(self.g.weight(&info(&name, &self.new_weights.borrow()[&name])))
    }

    /// Applies `form` to values. If all are known, the host does that once, and the result is a
    /// weight. `label` tells forms of the same values apart.
    pub fn packed(
        &self,
        label: &str,
        values: &[&Value<'g>],
        form: impl for<'a> Fn(&[Tensor<'a>]) -> Tensor<'a>,
    ) -> Result<Tensor<'g>> {
        let Some(arrays) = values.iter().map(|value| value.array()).collect::<Option<Vec<_>>>()
        else {
            return Ok(form(&values.iter().map(|it| self.tensor(it)).collect::<Result<Vec<_>>>()?));
        };
        let ids = Vec::from_iter(arrays.iter().map(|array| array.id));
        self.weight(format!("{label} {ids:?}"), || {
            let (g, none) = (Graph::new(), Uploaded::default());
            let inner = Builder::new(&g, [self.host; 2], &none);
            let tensors = arrays.iter().map(|&array| inner.tensor(&Value::known(array.clone())));
            g.output("0", form(&tensors.collect::<Result<Vec<_>>>()?));
            let is_constant = arrays.iter().all(|array| array.is_constant);
            Ok(Array { is_constant, ..read(&mut inner.run()?, "0", Type::F32)? })
        })
    }

    /// Computes values that depend on known ones alone.
    pub fn evaluate(self, values: &[Value<'g>]) -> Result<Vec<Array>> {
        if let Some(arrays) = values.iter().map(|value| value.array().cloned()).collect() {
            return Ok(arrays);
        }
        for (at, value) in values.iter().enumerate() {
            self.output(&at.to_string(), value)?;
        }
        let mut program = self.run()?;
        let array =
            |(at, value): (usize, &Value<'_>)| read(&mut program, &at.to_string(), value.kind);
        values.iter().enumerate().map(array).collect()
    }

    fn run(self) -> Result<Program> {
        let (g, host, needs) = (self.g, self.host, self.finish());
        let slices = needs.weights.iter().map(|(name, it)| (info(name, it), &it.bytes[..]));
        let mut program = host.compile(g, &host.load_slices(slices)?)?;
        program.compute()?;
        Ok(program)
    }

    /// Makes a value readable by [`read`].
    pub fn output(&self, name: &str, value: &Value<'g>) -> Result<()> {
        let tensor = self.tensor(value)?;
        let dtype = if value.kind.is_float() { value.kind.dtype() } else { tensor.dtype() };
        self.g.output(name, held_as(tensor, dtype));
        Ok(())
    }
}

/// An output of a program that has run.
pub(super) fn read(program: &mut Program, name: &str, kind: Type) -> Result<Array> {
    let info = program.outputs().iter().find(|info| info.name == name).cloned();
    let TensorInfo { dtype, shape, .. } = info.ok_or_else(|| Error::Internal(name.into()))?;
    let bytes = program.get_bytes(name)?;
    ensure!(bytes.len() == dtype.bytes(shape.elements()), "the output {name} has a wrong size");
    Ok(Array::new(kind, dtype, shape, bytes))
}
