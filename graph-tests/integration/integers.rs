//! `I64` against Rust's `i64`, the ids that fail a run, and what does not build.

use vkgraph::DType::{Bool, F32, I32, I64, U8};
use vkgraph::{Device, Error, Graph, Program, Tensor, Weights};

use crate::devices::both;

/// Each power of two at which a word or a float ends, its neighbours, and their negatives.
fn edges() -> Vec<i64> {
    let near = |bits: u32| [-1, 0, 1].map(|step| (1_i64 << bits).wrapping_add(step));
    let sizes = [1, 16, 24, 31, 32, 47, 53, 63].into_iter().flat_map(near);
    sizes.flat_map(|n| [n, n.wrapping_neg()]).collect()
}

/// The graph on each device, as it was built and as it is loaded.
fn programs(g: &Graph) -> Vec<Program> {
    let loaded = Graph::from_json(&g.to_json().unwrap()).unwrap();
    let compile = |device: &Device, graph| device.compile(graph, &Weights::default()).unwrap();
    both().into_iter().flat_map(|device| [compile(&device, g), compile(&device, &loaded)]).collect()
}

#[test]
fn arithmetic_is_that_of_i64() {
    type Row =
        (&'static str, for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>, fn(i64, i64) -> i64);
    fn floor_div(x: i64, y: i64) -> i64 {
        let (x, y) = (i128::from(x), i128::from(y));
        (x * y.signum()).checked_div_euclid(y.abs()).unwrap_or(0) as i64
    }
    let rows: [Row; 10] = [
        ("add", |x, y| x + y, i64::wrapping_add),
        ("sub", |x, y| x - y, i64::wrapping_sub),
        ("mul", |x, y| x * y, i64::wrapping_mul),
        ("floor_div", |x, y| x.floor_div(y), floor_div),
        ("fmod", |x, y| x.fmod(y), |x, y| x.checked_rem(y).unwrap_or(0)),
        ("min", |x, y| x.abs().minimum(y), |x, y| x.wrapping_abs().min(y)),
        ("flags", |x, y| x * x.le(y), |x, y| if x <= y { x } else { 0 }),
        ("select", |x, y| x.select(y, -2), |x, y| if x == 0 { -2 } else { y }),
        (
            "with I32",
            |x, y| x + y.cast(I32),
            |x, y| x.wrapping_add(y.clamp(i32::MIN.into(), i32::MAX.into())),
        ),
        ("by F32", |x, y| (x - y).cast(F32).cast(I64), |x, y| x.wrapping_sub(y) as f32 as i64),
    ];
    let (g, edges) = (Graph::new(), edges());
    let (x, y) = (g.constant(&edges, [edges.len(), 1]), g.input("y", I64, [edges.len()]));
    rows.iter().for_each(|(name, build, _)| g.output(name, build(x, y)));
    for mut program in programs(&g) {
        program.set("y", &edges).unwrap();
        program.compute().unwrap();
        for (name, _, reference) in rows {
            let pairs = edges.iter().flat_map(|&x| edges.iter().map(move |&y| (x, y)));
            let got = program.get::<i64>(name).unwrap();
            assert_eq!(got.len(), edges.len().pow(2));
            pairs.zip(got).for_each(|((x, y), z)| assert_eq!(z, reference(x, y), "{name} {x} {y}"));
        }
    }
}

#[test]
fn state_counts_past_32_bits() {
    let g = Graph::new();
    let (total, bytes) = (g.state("total", I64, []), g.state("bytes", U8, [3]));
    total.assign(total + i32::MAX);
    bytes.assign(bytes + g.constant(&[1_u8, 80, 100], [3]));
    g.output("nothing", g.constant::<i64>(&[], [2, 0]).sum(1));
    for mut program in programs(&g) {
        (0..3).for_each(|_| program.compute().unwrap());
        assert_eq!(program.state().get::<i64>("total").unwrap(), [3 * i64::from(i32::MAX)]);
        assert_eq!(program.state().get::<u8>("bytes").unwrap(), [3, 240, 255]);
        assert_eq!(program.get::<i64>("nothing").unwrap(), [0, 0]);
    }
}

#[test]
fn an_id_beyond_32_bits_fails_every_lookup() {
    type Lookup = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;
    let lookups: [Lookup; 11] = [
        |x, ids| x.get_rows(ids),
        |x, ids| x.get_rows(ids + 0),
        |x, ids| x.take(1, ids),
        |x, ids| x.take_along_rows(ids.reshape([4, 1])),
        |x, ids| x.gather(0, ids.reshape([4, 1])),
        |x, ids| x.index(&[ids]),
        |x, ids| x.index_add(ids, 4),
        |x, ids| x.scatter(1, ids.reshape([4, 1]), x),
        |x, ids| x.cross_entropy(ids),
        |x, ids| x.unsqueeze(1).expert_linear(x.unsqueeze(1), ids.reshape([4, 1])),
        |x, ids| {
            x.graph().state("rows", F32, [4, 4]).set_rows(ids, x);
            x
        },
    ];
    for lookup in lookups {
        let g = Graph::new();
        g.output("y", lookup(g.full([4, 4], 1.0), g.input("ids", I64, [4])));
        for mut program in programs(&g) {
            program.set("ids", &[0, 3, i64::MIN, 1 - (1 << 32)]).unwrap();
            program.compute().unwrap();
            program.set("ids", &[0, 3, 1, 1_i64 << 32]).unwrap();
            let error = program.compute().unwrap_err();
            assert!(
                matches!(error, Error::Graph { bad_index: Some(0x1_0000_0000), .. }),
                "{error}"
            );
        }
    }
}

#[test]
fn constant_and_byte_ids_are_checked() {
    let builds: [fn(&Graph) -> Tensor<'_>; 2] =
        [|g| g.constant(&[1, 1_i64 << 32], [2]), |g| g.constant(&[1, 4_u8], [2])];
    for ids in builds {
        let g = Graph::new();
        g.output("y", g.full([4], 1.0).get_rows(ids(&g)));
        for mut program in programs(&g) {
            assert!(program.compute().unwrap_err().to_string().contains("past the end of 4"));
        }
    }
}

#[test]
fn types_of_results() {
    let g = Graph::new();
    let [long, int, byte, float] =
        [I64, I32, U8, F32].map(|dtype| g.input(&dtype.to_string(), dtype, [2]));
    let flag = float.gt(0);
    for (results, dtype) in [
        (vec![long + int, byte * long, long * flag, flag.select(long, 0), long.sum(0)], I64),
        (vec![byte + byte, -byte, byte.sum(0), flag.select(byte, 256), long.select(int, 0)], I32),
        (vec![byte.contiguous(), flag.select(byte, 255), byte.flip([0]), flag.cast(U8)], U8),
        (vec![long + float, long * 0.5, long / long, long.sqrt(), byte / byte], F32),
        (vec![long.lt(1), long.le(int), long.equals(long), long.cast(Bool), byte.gt(0)], Bool),
    ] {
        assert!(results.iter().all(|it| it.dtype() == dtype), "{results:?} are not all {dtype}");
    }
    g.check().unwrap();
}

#[test]
fn what_cannot_be_exact_does_not_build() {
    type Build = fn(Tensor<'_>) -> Tensor<'_>;
    fn assigned(x: Tensor<'_>) -> Tensor<'_> {
        x.graph().state("narrow", I32, [2, 2]).assign(x);
        x
    }
    let refusals: [(Build, &str); 9] = [
        (assigned, "assign: cannot write I64 values into I32; cast them first"),
        (|x| x.cast(I32).scatter(0, x, x), "cannot write I64 values into I32"),
        (|x| x.cast(U8).as_strided_scatter(x, [2, 1], 0), "cannot write I64 values into U8"),
        (|x| x.pow(2), "pow: it does not take I64"),
        (|x| x.argsort(), "not I64 (2, 2)"),
        (|x| x.matmul(x), "not I64 (2, 2)"),
        (|x| x.index_add(x.graph().arange(2), 2), "not I64"),
        (|x| x.graph().concat(&[x, x.cast(I32)], 0), "cannot join I64 and I32 (2, 2)"),
        (|x| x.graph().input("table", F32, [1 << 31]).get_rows(x), "I64 ids reach 2147483647"),
    ];
    for (build, expected) in refusals {
        let g = Graph::new();
        let _ = build(g.input("x", I64, [2, 2]));
        let error = g.check().unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains(file!()), "{error}");
    }
}

#[test]
fn a_saved_graph_of_version_1_still_narrows() {
    let g = Graph::from_json(
        r#"{"format": "vkgraph", "version": 1, "nodes": [
          {"id": 0, "op": {"input": "x"}, "results": [{"type": "I64", "shape": [3]}]},
          {"id": 1, "op": {"map": [{"arg": 0}]}, "inputs": {"arg0": {"node": 0}},
           "results": [{"type": "I32", "shape": [3]}]}
        ], "outputs": [{"name": "y", "node": 1}]}"#,
    );
    for mut program in programs(&g.unwrap()) {
        program.set("x", &[-5, 1 << 31, i64::MIN]).unwrap();
        program.compute().unwrap();
        assert_eq!(program.get::<i32>("y").unwrap(), [-5, i32::MAX, i32::MIN]);
    }
}
