//! Builds a small graph, compiles it once and runs it twice: `cargo run --example graph`.

use vkgraph::{DType, Device, Graph, Result, TensorInfo};

const ROWS: usize = 2;
const WIDTH: usize = 64;
const OUTPUTS: usize = 4;

fn main() -> Result<()> {
    let device = Device::best()?;
    println!("running on {}", device.info().name);

    // Weights usually come from a file: `device.load_gguf(path)`.
    let matrix = TensorInfo::new("matrix", DType::Q8_0, [OUTPUTS, WIDTH]);
    let values: Vec<f32> = (0..OUTPUTS * WIDTH).map(|i| (i as f32).sin()).collect();
    let weights = device.load_slices([(matrix.clone(), &DType::Q8_0.encode(&values)?[..])])?;

    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [ROWS, WIDTH]);
    let y = x.rms_norm(1e-5).linear(graph.weight(&matrix)).silu();
    graph.output("y", y);
    // State keeps its contents from one run to the next.
    let total = graph.state("total", DType::F32, [ROWS, OUTPUTS]);
    total.assign(total + y);

    // Had any shapes not fitted, the error would surface here, with the line that built them.
    let mut program = device.compile(&graph, &weights)?;
    if let Some(plan) = program.plan() {
        println!("{plan}");
    }
    for phase in [0.0, 1.0] {
        let input: Vec<f32> = (0..ROWS * WIDTH).map(|i| (i as f32 + phase).cos()).collect();
        program.set("x", &input)?;
        program.compute()?;
        println!("y     = {:.2?}", program.get::<f32>("y")?);
    }
    println!("total = {:.2?}", program.state().get::<f32>("total")?);
    Ok(())
}
