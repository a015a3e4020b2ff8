//! The CPU reference where PyTorch has no answer.

use vkgraph::DType::{F32, I32};
use vkgraph::{Attention, Graph, Precision, Tensor, Weights};

use crate::devices::cpu;

/// PyTorch raises an error or gives NaN for these, so the answers are the documented ones.
#[test]
fn the_reference_gives_the_documented_result_at_the_edges() {
    let g = Graph::new();
    let (inf, nan) = (f32::INFINITY, f32::NAN);
    let table = g.constant(&[1.0_f32, 2.0, 3.0, 4.0], [2, 2]);
    let ids = g.constant(&[-1, 1, -2], [3]);
    let state = g.state("state", F32, [2, 1]);
    state.set_rows(ids, g.constant(&[7.0_f32, 8.0, 9.0], [3, 1]));
    let cache = g.constant(&[nan, 5.0], [2, 1, 1]);
    let ranges = Attention::new().ranges(g.constant(&[1, 9, 1, 1, 2, 0], [3, 2]));
    let mask = Attention::new().mask(g.constant(&[-inf, 0.0, -inf, -inf], [2, 1, 2]));
    let expectations: [(Tensor<'_>, &[f32]); 9] = [
        (table.get_rows(ids), &[0.0, 0.0, 3.0, 4.0, 0.0, 0.0]),
        (table.reshape([4]).slice(0, 2..).take_along_rows(ids), &[0.0, 4.0, 0.0]),
        (state, &[0.0, 8.0]),
        (
            g.full([1, 1, 2], 1.0).expert_linear(table.unsqueeze(1), ids.unsqueeze(0)),
            &[0.0, 7.0, 0.0],
        ),
        (g.full([2], -inf).softmax(), &[0.0, 0.0]),
        (
            g.constant(&[1.0, inf, nan, 1.0, -0.0, 0.0], [6]).top_k(6).1,
            &[2.0, 1.0, 0.0, 3.0, 4.0, 5.0],
        ),
        (g.constant(&[nan, inf, -inf], [3]).cast(I32), &[0.0, i32::MAX as f32, i32::MIN as f32]),
        (g.full([3, 1, 1], 1.0).attention(cache, cache, ranges), &[5.0, 0.0, 0.0]),
        (g.full([2, 1, 1], 1.0).attention(cache, cache, mask), &[5.0, 0.0]),
    ];
    for (i, (tensor, _)) in expectations.iter().enumerate() {
        g.output(&i.to_string(), tensor.cast(F32));
    }
    let mut options = cpu().options().clone();
    options.precision = Precision::Exact;
    let mut program = cpu().with_options(options).compile(&g, &Weights::default()).unwrap();
    program.compute().unwrap();
    for (i, (_, expected)) in expectations.iter().enumerate() {
        assert_eq!(program.get::<f32>(&i.to_string()).unwrap(), *expected, "expectation {i}");
    }
}

#[test]
fn sizes_beyond_the_host_are_errors() {
    // The first needs a buffer of that size, and the second only scratch memory.
    let builders: [for<'g> fn(Tensor<'g>) -> Tensor<'g>; 2] = [|x| x + 1.0, |x| x.sum(0)];
    let causes = ["524288.00 GiB needed for the outputs", "cannot allocate 562949953421312 bytes"];
    for (build, cause) in builders.into_iter().zip(causes) {
        let g = Graph::new();
        g.output("y", build(g.full([1], 1.0).broadcast_to([1 << 47])));
        let outcome =
            cpu().compile(&g, &Weights::default()).and_then(|mut program| program.compute());
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
