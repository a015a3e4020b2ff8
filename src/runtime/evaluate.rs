//! Computing one tensor without setting up a program.

use super::device::Device;
use super::info::DeviceId;
use super::weights::Weights;
use crate::dtype::Element;
use crate::error::Result;
use crate::graph::Tensor;

impl Tensor<'_> {
    /// Compiles and runs the graph on the CPU, and gives this tensor's elements. It is for trying
    /// ops out on constants, and leaves the graph as it was.
    ///
    /// ```
    /// let g = vkgraph::Graph::new();
    /// assert_eq!((g.arange(3) * 2).evaluate::<i32>()?, [0, 2, 4]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    /// The graph's building error; [`Mismatch`](crate::Error::Mismatch) if `T` is not the tensor's
    /// type; and [`NotFound`](crate::Error::NotFound) or [`NoValues`](crate::Error::NoValues) if
    /// the graph has weights or inputs.
    pub fn evaluate<T: Element>(self) -> Result<Vec<T>> {
        const NAME: &str = "the evaluated tensor";
        let graph = self.graph_with_output(NAME);
        let mut program = Device::open(DeviceId::Cpu)?.compile(&graph, &Weights::default())?;
        program.compute()?;
        program.get(NAME)
    }
}
