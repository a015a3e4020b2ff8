//! Finds out by running it whether a kernel that assumes more than Vulkan promises is right here.

use super::device::Device;
use crate::dtype::{DType, TensorInfo};
use crate::error::Result;
use crate::graph::Graph;

const SIDE: usize = 16;
const DEPTH: usize = 128;

/// Whether a product that relies on `Limits::known_matrix_layout` is exact on small integers.
/// Any other layout would pair weights with the wrong activations, or swap rows.
pub(super) fn matrix_layout_holds(device: &Device) -> Result<bool> {
    let scrambled = |seed: usize| -> Vec<f32> {
        let value = |i: usize| ((i + seed) as u32).wrapping_pow(2).wrapping_mul(0x9e37_79b9) >> 25;
        // A 127 in every block makes its Q8_0 scale 1.
        (0..SIDE * DEPTH).map(|i| if i % 32 == 0 { 127.0 } else { value(i) as f32 }).collect()
    };
    let (weights, x) = (scrambled(0), scrambled(SIDE * DEPTH));
    let info = TensorInfo::new("weight", DType::Q8_0, [SIDE, DEPTH]);
    let graph = Graph::new();
    graph.output("y", graph.constant(&x, [SIDE, DEPTH]).linear(graph.weight(&info)));

    let loaded = device.load_slices([(info, &DType::Q8_0.encode(&weights)?[..])])?;
    let mut program = device.compile(&graph, &loaded)?;
    program.compute()?;
    let dot = |token: &[f32], row: &[f32]| token.iter().zip(row).map(|(a, b)| a * b).sum::<f32>();
    let exact =
        x.chunks(DEPTH).flat_map(|token| weights.chunks(DEPTH).map(move |row| dot(token, row)));
    Ok(exact.eq(program.get::<f32>("y")?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::DeviceId;

    #[test]
    fn a_device_that_multiplies_rightly_passes() {
        let device = Device::open(DeviceId::Cpu).unwrap();
        let options = crate::options::Options {
            precision: crate::options::Precision::Exact,
            ..Default::default()
        };
        assert!(matrix_layout_holds(&device.with_options(options)).unwrap());
    }
}
