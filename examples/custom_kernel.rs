//! Adds an op with a kernel of its own: `cargo run --example custom_kernel [cpu|vulkan:N]`.

use vkgraph::{CustomOp, DType, Device, Graph, Result, Tensor, Weights};

/// One workgroup for each row. `x`, `LEN` and `POWER` are declared below, in Rust.
const KERNEL: &str = "
fn run(row: u32, thread: u32) {
    var sum = 0.0;
    for (var column = thread; column < LEN; column += THREADS) {
        sum += pow(abs(x(row * LEN + column)), POWER);
    }
    let total = workgroup_sum(sum);
    if thread == 0u {
        emit(row, pow(total, 1.0 / POWER));
    }
}";

/// The p-norm of each row: `(rows, len)` gives `(rows, 1)`.
#[track_caller]
fn p_norm(x: Tensor<'_>, power: f32) -> Tensor<'_> {
    let (rows, len) = (x.extent(0), x.extent(-1));
    let op = CustomOp::new("p_norm", KERNEL, DType::F32, [rows, 1])
        .require(x.shape().len() == 2, format_args!("{} is not a matrix", x.shape()))
        .require(x.dtype() != DType::I32 && power >= 1.0, "it takes floats, and a power from 1 on")
        .input("x", x)
        .constant("LEN", len as u32)
        .constant("POWER", power)
        .workgroups(rows, 64)
        .cpu(move |inputs, norms| {
            let power = f64::from(power);
            for (row, norm) in inputs[0].chunks(len).zip(norms) {
                *norm = row.iter().map(|x| x.abs().powf(power)).sum::<f64>().powf(power.recip());
            }
        })
        .gradient(move |inputs, norms, gradient| {
            let x = inputs[0];
            let slope = ((x.abs() / norms).log() * (power - 1.0)).exp();
            vec![Some(gradient * x.lt(0.0).select(-slope, slope))]
        });
    x.graph().custom(op)
}

fn main() -> Result<()> {
    let device = match std::env::args().nth(1) {
        Some(id) => Device::open(id.parse()?)?,
        None => Device::best()?,
    };
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [3, 2]);
    // The kernel reads the transposed view, and the halving is fused into its `emit`.
    graph.output("y", p_norm(x.transpose(0, 1), 3.0) * 0.5);

    let mut program = device.compile(&graph, &Weights::default())?;
    if let Some(plan) = program.plan() {
        println!("{plan}");
    }
    program.set("x", &[3.0_f32, 1.0, 4.0, -6.0, 5.0, 8.0])?;
    program.compute()?;
    println!("half the 3-norms of (3, 4, 5) and (1, -6, 8): {:.3?}", program.get::<f32>("y")?);
    Ok(())
}
