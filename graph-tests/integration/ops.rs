//! Every op against PyTorch, so that the CPU reference and the kernels cannot share a mistake.
//! `golden/ops.py` holds the same expressions.

use std::collections::BTreeSet;

use safetensors::SafeTensors;
use vkgraph::DType::{BF16, F16, F32, I32};
use vkgraph::{Attention, Device, Graph, Pairing, Precision, Rope, Tensor, Weights};

use crate::devices::cpu;

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/graph-tests/golden/ops.safetensors");

fn expressions<'g>(g: &'g Graph, weights: &Weights) -> Vec<(&'static str, Tensor<'g>)> {
    let operand = |name: &str| g.weight(weights.info(name).unwrap());
    let [x, y, wide, ids, matrix, experts] =
        ["x", "y", "wide", "ids", "matrix", "experts"].map(operand);
    let [query, keys, values, mask, ranges] =
        ["query", "keys", "values", "mask", "ranges"].map(operand);
    let whole = x.floor();
    let rope =
        |pairing| query.rope(operand("positions"), &Rope::new(pairing, 8, 100.0).magnitude(1.25));
    let attention = |options| query.attention(keys, values, options);
    let all_options =
        Attention::new().ranges(ranges).mask(mask).soft_cap(2.0).sinks(operand("sinks"));

    let (assigned, rows) = (g.state("assigned", F32, [5, 4]), g.state("rows", F32, [5, 10]));
    assigned.transpose(0, 1).slice(0, 1..).slice_by(1, .., 2).assign(y);
    rows.set_rows(ids.slice(0, ..1).reshape([3]), x.slice(0, 1..).reshape([3, 10]));

    vec![
        ("add", x + y),
        ("sub", 2.0 - x - y),
        ("mul", x * y),
        ("div", x / y),
        ("minimum", x.minimum(y)),
        ("maximum", x.maximum(y)),
        ("lt", whole.lt(0)),
        ("le", whole.le(0)),
        ("gt", whole.gt(0)),
        ("ge", whole.ge(0)),
        ("equals", whole.equals(0)),
        ("select", whole.select(x, y)),
        ("clamp", x.clamp(-0.5, 1)),
        ("neg", -wide),
        ("abs", wide.abs()),
        ("floor", wide.floor()),
        ("sqrt", wide.sqrt()),
        ("rsqrt", wide.rsqrt()),
        ("exp", wide.exp()),
        ("log", wide.log()),
        ("sin", wide.sin()),
        ("cos", wide.cos()),
        ("tanh", wide.tanh()),
        ("sigmoid", wide.sigmoid()),
        ("relu", wide.relu()),
        ("silu", wide.silu()),
        ("gelu", wide.gelu()),
        ("gelu_erf", wide.gelu_erf()),
        ("softplus", wide.softplus()),
        ("integers", (-(ids * 3 - 4)).abs().clamp(1, 4) + ids),
        ("integer_div", ids / 2),
        ("cast_f16", x.cast(F16)),
        ("cast_bf16", x.cast(BF16)),
        ("cast_i32", wide.cast(I32)),
        ("full", g.full([2, 3], 1.5)),
        ("arange", g.arange(5)),
        ("permute", x.permute([2, 0, 1]).contiguous()),
        ("reshape", x.transpose(0, -1).reshape([5, 12])),
        ("slice", x.slice(1, 1..).slice_by(2, 2..9, 3)),
        ("broadcast_to", y.unsqueeze(1).broadcast_to([2, 3, 2, 4])),
        ("concat", g.concat(&[x, x.slice(1, ..1), -x], 1)),
        ("get_rows", matrix.get_rows(ids)),
        ("take_along_rows", matrix.slice(0, ..2).take_along_rows(ids)),
        ("assign", assigned),
        ("set_rows", rows),
        ("sum", x.sum(1)),
        ("max", x.max(-1)),
        ("mean", x.mean(0)),
        ("rms_norm", x.rms_norm(0.1)),
        ("layer_norm", x.layer_norm(0.1)),
        ("softmax", x.softmax()),
        ("top_k", x.top_k(4).0),
        ("top_k_ids", x.top_k(4).1),
        ("argmax", x.argmax()),
        ("rope_adjacent", rope(Pairing::Adjacent)),
        ("rope_halves", rope(Pairing::Halves)),
        ("linear", x.linear(matrix)),
        ("linear_f16", x.linear(operand("halves"))),
        ("linear_batched", x.unsqueeze(1).linear(experts)),
        ("matmul", x.transpose(1, 2).matmul(x)),
        ("expert_linear", x.expert_linear(experts, ids)),
        ("expert_linear_shared", x.slice(1, ..1).expert_linear(experts, ids)),
        ("attention", attention(Attention::new())),
        ("attention_ranges", attention(Attention::new().ranges(ranges).scale(0.2))),
        ("attention_mask", attention(Attention::new().mask(mask))),
        ("attention_cap_sinks", attention(all_options)),
    ]
}

fn check(device: &Device) {
    let (weights, g) = (device.load_safetensors(GOLDEN).unwrap(), Graph::new());
    let expressions = expressions(&g, &weights);
    expressions.iter().for_each(|(name, tensor)| g.output(name, tensor.cast(F32)));
    let mut program = device.compile(&g, &weights).unwrap();
    program.compute().unwrap();

    let bytes = std::fs::read(GOLDEN).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let known: BTreeSet<_> =
        file.names().into_iter().filter_map(|name| name.strip_prefix("expected.")).collect();
    assert_eq!(known, expressions.iter().map(|(name, _)| *name).collect());
    for (name, tensor) in expressions {
        let golden = file.tensor(&format!("expected.{name}")).unwrap();
        assert_eq!(*tensor.shape(), *golden.shape(), "{name}");
        let expected = F32.decode(golden.data()).unwrap();
        for (i, (got, want)) in
            program.get::<f32>(name).unwrap().into_iter().zip(expected).enumerate()
        {
            // A few units in the last place, of the result or of the terms of a sum.
            let is_close = want.is_finite() && (got - want).abs() <= 5e-7 * (want.abs() + 4.0);
            assert!(
                is_close || got == want || got.is_nan() && want.is_nan(),
                "{name}[{i}]: {got}, not {want}"
            );
        }
    }
}

#[test]
fn the_reference_agrees_with_pytorch() {
    let mut options = cpu().options().clone();
    options.precision = Precision::Exact;
    check(&cpu().with_options(options));
}

#[test]
fn the_fast_cpu_kernels_agree_with_pytorch() {
    check(&cpu());
}

/// PyTorch raises an error or gives NaN for these, so the answers are the documented ones.
#[test]
fn the_reference_gives_the_documented_result_at_the_edges() {
    let g = Graph::new();
    let (inf, nan) = (f32::INFINITY, f32::NAN);
    let table = g.constant(&[1.0_f32, 2.0, 3.0, 4.0], [2, 2]);
    let ids = g.constant(&[-1, 1, 2], [3]);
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
    for build in builders {
        let g = Graph::new();
        g.output("y", build(g.full([1], 1.0).broadcast_to([1 << 47])));
        let outcome =
            cpu().compile(&g, &Weights::default()).and_then(|mut program| program.compute());
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("cannot allocate 562949953421312 bytes"), "{error}");
    }
}
