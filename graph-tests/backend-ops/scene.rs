//! A case's graph with recipes for its data, and running it on a device.

use std::cell::{Cell, RefCell};

use vkgraph::{DType, Device, Graph, Program, Result, Shape, Tensor, TensorInfo, bf16, f16};

use crate::data::{Fill, Rng};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Input,
    Weight,
    State,
}

pub struct Scene {
    pub graph: Graph,
    seed: String,
    /// Keeps inputs and outputs in device memory, so that a timing is of the kernels alone.
    resident: bool,
    sources: RefCell<Vec<(Kind, TensorInfo, Fill)>>,
    outputs: Cell<usize>,
}

/// The contents of a scene's inputs, weights and state.
pub struct Data(Vec<(Kind, TensorInfo, Vec<u8>)>);

/// An output or a state tensor after a run. An `f64` holds every `I32` exactly. An `I64` takes two
/// values, its words.
#[derive(Clone)]
pub struct Readback {
    pub info: TensorInfo,
    pub values: Vec<f64>,
}

/// The values of a [`Readback`].
pub fn numbers(dtype: DType, bytes: &[u8]) -> Result<Vec<f64>> {
    Ok(match dtype {
        DType::I32 | DType::I64 => {
            bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word).into()).collect()
        }
        _ => dtype.decode(bytes)?.into_iter().map(f64::from).collect(),
    })
}

impl Scene {
    pub fn new(seed: &str, resident: bool) -> Self {
        let (graph, sources, outputs) = Default::default();
        Self { graph, seed: seed.to_owned(), resident, sources, outputs }
    }

    /// A typical `F32` input.
    #[track_caller]
    pub fn floats(&self, shape: impl Into<Shape>) -> Tensor<'_> {
        self.input(DType::F32, shape, Fill::Typical)
    }

    #[track_caller]
    pub fn ints(&self, shape: impl Into<Shape>, fill: Fill) -> Tensor<'_> {
        self.input(DType::I32, shape, fill)
    }

    #[track_caller]
    pub fn input(&self, dtype: DType, shape: impl Into<Shape>, fill: Fill) -> Tensor<'_> {
        if self.resident {
            return self.weight_of(dtype, shape, fill);
        }
        let info = self.declare(Kind::Input, dtype, shape.into(), fill);
        self.graph.input(&info.name, dtype, info.shape)
    }

    #[track_caller]
    pub fn weight(&self, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        self.weight_of(dtype, shape, Fill::Typical)
    }

    #[track_caller]
    pub fn weight_of(&self, dtype: DType, shape: impl Into<Shape>, fill: Fill) -> Tensor<'_> {
        self.graph.weight(&self.declare(Kind::Weight, dtype, shape.into(), fill))
    }

    /// State is compared after the run, written or not.
    #[track_caller]
    pub fn state(&self, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        self.state_of(dtype, shape, Fill::Typical)
    }

    #[track_caller]
    pub fn state_of(&self, dtype: DType, shape: impl Into<Shape>, fill: Fill) -> Tensor<'_> {
        let info = self.declare(Kind::State, dtype, shape.into(), fill);
        self.graph.state(&info.name, dtype, info.shape)
    }

    #[track_caller]
    pub fn output(&self, tensor: Tensor<'_>) {
        let name = format!("output{}", self.outputs.replace(self.outputs.get() + 1));
        if self.resident {
            self.graph.state(&name, tensor.dtype(), tensor.shape()).assign(tensor);
        } else {
            self.graph.output(&name, tensor);
        }
    }

    fn declare(&self, kind: Kind, dtype: DType, shape: Shape, fill: Fill) -> TensorInfo {
        let sources = &mut self.sources.borrow_mut();
        let prefix = match kind {
            Kind::Input => "input",
            Kind::Weight => "weight",
            Kind::State => "state",
        };
        let info = TensorInfo::new(format!("{prefix}{}", sources.len()), dtype, shape);
        sources.push((kind, info.clone(), fill));
        info
    }

    pub fn data(&self) -> Result<Data> {
        self.graph.check()?;
        let mut rng = Rng::new(&self.seed);
        let sources = self.sources.borrow();
        let fill = |(kind, info, fill): &(Kind, TensorInfo, Fill)| {
            Ok((*kind, info.clone(), fill.bytes(info, &mut rng)?))
        };
        sources.iter().map(fill).collect::<Result<_>>().map(Data)
    }
}

impl Data {
    fn of(&self, kind: Kind) -> impl Iterator<Item = (&TensorInfo, &[u8])> {
        self.0.iter().filter(move |(is, ..)| *is == kind).map(|(_, info, bytes)| (info, &bytes[..]))
    }

    pub fn largest(&self) -> u64 {
        self.0.iter().map(|(.., bytes)| bytes.len() as u64).max().unwrap_or(0)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(.., bytes)| bytes.len()).sum()
    }

    /// A program with its own copy of the weights.
    pub fn compile(&self, graph: &Graph, device: &Device) -> Result<Program> {
        let weights = self.of(Kind::Weight).map(|(info, bytes)| (info.clone(), bytes));
        device.compile(graph, &device.load_slices(weights)?)
    }

    /// Sets the inputs and the state, and computes.
    pub fn compute(&self, program: &mut Program) -> Result<()> {
        for (info, bytes) in self.of(Kind::Input) {
            program.set_bytes(&info.name, bytes)?;
        }
        for (info, bytes) in self.of(Kind::State) {
            program.state().set_bytes(&info.name, bytes)?;
        }
        program.compute()
    }

    /// Computes, and reads all outputs and state.
    pub fn run(&self, program: &mut Program) -> Result<Vec<Readback>> {
        self.compute(program)?;
        self.read(program)
    }

    pub fn read(&self, program: &mut Program) -> Result<Vec<Readback>> {
        fn widen<T: Into<f64>>(values: Vec<T>) -> Vec<f64> {
            values.into_iter().map(Into::into).collect()
        }

        let mut results = Vec::new();
        for info in program.outputs().to_vec() {
            let values = match info.dtype {
                DType::I32 => widen(program.get::<i32>(&info.name)?),
                DType::I64 | DType::U8 => numbers(info.dtype, &program.get_bytes(&info.name)?)?,
                DType::F16 => widen(program.get::<f16>(&info.name)?),
                DType::BF16 => widen(program.get::<bf16>(&info.name)?),
                _ => widen(program.get::<f32>(&info.name)?),
            };
            results.push(Readback { info, values });
        }
        for (info, _) in self.of(Kind::State) {
            let values = numbers(info.dtype, &program.state().get_bytes(&info.name)?)?;
            results.push(Readback { info: info.clone(), values });
        }
        Ok(results)
    }
}
