//! Cases whose inputs, outputs and gradients come from PyTorch, so that the CPU reference and the
//! kernels cannot share a mistake. The scripts in `graph-tests/golden/ops` write them.

use std::fmt::Display;
use std::sync::Arc;

use safetensors::{Dtype, SafeTensors};
use vkgraph::{DType, Precision, Tensor, TensorInfo};

use crate::case::{Case, Suite};
use crate::compare::Tolerance;
use crate::data::Fill;
use crate::scene::{Readback, Scene, numbers};

/// Opens the file that `graph-tests/golden/ops/NAME.py` wrote.
macro_rules! golden {
    ($suite:expr, $name:literal) => {
        $crate::golden::Goldens::new(
            $suite,
            include_bytes!(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/graph-tests/golden/ops/",
                $name,
                ".safetensors"
            )),
        )
    };
}
pub(crate) use golden;

type Build = dyn for<'g> Fn(&[Tensor<'g>]) -> Vec<Tensor<'g>> + Send + Sync;

pub struct Golden {
    pub inputs: Vec<Readback>,
    pub outputs: Vec<Readback>,
    /// Of the inputs at these positions, for `backend-ops grad`.
    pub gradients: Vec<(usize, Readback)>,
    pub build: Box<Build>,
}

/// Adds the cases of one golden file to a suite.
pub struct Goldens<'a> {
    suite: &'a mut Suite,
    file: SafeTensors<'static>,
}

impl<'a> Goldens<'a> {
    pub fn new(suite: &'a mut Suite, bytes: &'static [u8]) -> Self {
        Self { suite, file: SafeTensors::deserialize(bytes).expect("a golden file is whole") }
    }

    /// The case that the script has under the same op and name. `build` gets its inputs in order.
    pub fn case<const INPUTS: usize>(
        &mut self,
        op: &'static str,
        name: impl Display,
        build: impl for<'g> Fn([Tensor<'g>; INPUTS]) -> Vec<Tensor<'g>> + Send + Sync + 'static,
    ) -> &mut Case {
        let list = |kind: &str| -> Vec<Readback> {
            (0..).map_while(|i| self.tensor(&format!("{op} {name}/{kind}{i}"))).collect()
        };
        let (inputs, outputs) = (list("input"), list("output"));
        assert!(inputs.len() == INPUTS && !outputs.is_empty(), "no golden values for {op} {name}");
        let build: Box<Build> = Box::new(move |inputs| build(std::array::from_fn(|i| inputs[i])));
        let gradient = |i| Some((i, self.tensor(&format!("{op} {name}/gradient{i}"))?));
        let gradients = (0..INPUTS).filter_map(gradient).collect();
        let golden = Arc::new(Golden { inputs, outputs, gradients, build });
        let source = Arc::clone(&golden);
        let case = self.suite.case(op, format!("golden {name}").trim_end(), move |s| {
            (source.build)(&source.declare_inputs(s)).into_iter().for_each(|y| s.output(y));
        });
        case.golden = Some(golden);
        case
    }

    fn tensor(&self, name: &str) -> Option<Readback> {
        let view = self.file.tensor(name).ok()?;
        let dtype = match view.dtype() {
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::I8 => DType::I8,
            Dtype::I32 => DType::I32,
            Dtype::I64 => DType::I64,
            Dtype::U8 => DType::U8,
            _ => DType::F32,
        };
        let values = numbers(dtype, view.data()).ok()?;
        Some(Readback { info: TensorInfo::new(name, dtype, view.shape()), values })
    }
}

impl Golden {
    pub fn declare_inputs<'s>(&self, scene: &'s Scene) -> Vec<Tensor<'s>> {
        let declare = |Readback { info, values }: &Readback| {
            let fill = Fill::cycle(values);
            let fill = if info.dtype == DType::I64 { Fill::Words(Box::new(fill)) } else { fill };
            scene.input(info.dtype, &info.shape, fill)
        };
        self.inputs.iter().map(declare).collect()
    }

    pub fn expected_gradients(&self) -> Vec<Readback> {
        self.gradients.iter().map(|(_, gradient)| gradient.clone()).collect()
    }

    /// Compares the CPU reference's outputs with PyTorch's.
    pub fn check(&self, results: &[Readback], tolerance: &Tolerance) -> Result<(), String> {
        let check = |(index, want): (usize, &Readback)| {
            let got = results.get(index).ok_or(format!("{} is missing", want.info))?;
            // The files hold truth values as numbers.
            let has_its_type = [want.info.dtype, DType::Bool].contains(&got.info.dtype);
            if !has_its_type || got.info.shape != want.info.shape {
                return Err(format!("{} is not like {}", got.info, want.info));
            }
            tolerance.check(got, want, Precision::Exact).map(drop)
        };
        let outcome = self.outputs.iter().enumerate().try_for_each(check);
        outcome.map_err(|error| format!("the CPU reference differs from PyTorch: {error}"))
    }
}
