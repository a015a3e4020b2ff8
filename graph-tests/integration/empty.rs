//! Tensors without elements behave as in NumPy, in every primitive.

use vkgraph::DType::{F16, F32, I32, Q8_0};
use vkgraph::{Attention, Graph, Pairing, Tensor, TensorInfo, Weights};

use crate::devices::both;

fn ones<'g>(g: &'g Graph, shape: &[usize]) -> Tensor<'g> {
    g.full(shape, 1.0)
}

/// Runs what `build` makes on every device, and compares its shape and its values.
#[track_caller]
fn check(build: impl for<'g> Fn(&'g Graph) -> Tensor<'g>, shape: &[usize], values: &[f32]) {
    let g = Graph::new();
    let result = build(&g);
    g.output("y", result.cast(F32));
    g.check().unwrap();
    assert_eq!(result.shape()[..], *shape);
    for graph in [&g, &Graph::from_json(&g.to_json().unwrap()).unwrap()] {
        for device in both() {
            let mut program = device.compile(graph, &Weights::default()).unwrap();
            program.compute().unwrap();
            assert_eq!(program.get::<f32>("y").unwrap(), values, "on {}", device.info().id);
        }
    }
}

#[test]
fn views_and_maps_of_nothing_are_empty() {
    check(|g| (ones(g, &[0, 3]) + ones(g, &[3])).exp().transpose(0, 1), &[3, 0], &[]);
    check(|g| ones(g, &[4, 3]).slice(0, 4..).reshape([0, 7]), &[0, 7], &[]);
    check(|g| ones(g, &[1, 3]).broadcast_to([0, 3]).cast(F16), &[0, 3], &[]);
    check(|g| g.arange(0), &[0], &[]);
    check(|g| g.constant::<f32>(&[], [2, 0]).gt(0.0), &[2, 0], &[]);
}

#[test]
fn ops_on_rows_take_no_rows_and_empty_rows() {
    for shape in [[0, 4], [4, 0]] {
        check(|g| ones(g, &shape).softmax().layer_norm(1e-5).cumsum(-1).argsort(), &shape, &[]);
    }
    check(|g| ones(g, &[0, 4]).max(1), &[0, 1], &[]);
    check(|g| ones(g, &[2, 4]).top_k(0).1, &[2, 0], &[]);
    let rotated = |g: &'_ Graph| {
        let angles = ones(g, &[0, 2]);
        ones(g, &[0, 4]).rotate_pairs(angles, angles, Pairing::Halves).shape()
    };
    assert_eq!(rotated(&Graph::new())[..], [0, 4]);
}

#[test]
fn a_sum_of_nothing_is_zero() {
    check(|g| ones(g, &[2, 0]).sum(1) + 1.0, &[2, 1], &[1.0; 2]);
    check(|g| g.arange(0).sum(0), &[1], &[0.0]);
    check(|g| ones(g, &[2, 0]).matmul(ones(g, &[0, 3])), &[2, 3], &[0.0; 6]);
    check(|g| ones(g, &[0, 2]).index_add(g.arange(0), 3), &[3, 2], &[0.0; 6]);
    check(|g| ones(g, &[0, 2]).get_rows(g.constant(&[-1], [1])), &[1, 2], &[0.0; 2]);
    check(|g| ones(g, &[3, 2]).get_rows(g.arange(0)), &[0, 2], &[]);
    check(
        |g| {
            ones(g, &[1, 1, 2]).attention(
                ones(g, &[0, 1, 2]),
                ones(g, &[0, 1, 2]),
                Attention::new(),
            )
        },
        &[1, 1, 2],
        &[0.0; 2],
    );
}

#[test]
fn empty_parts_join_nothing_but_must_fit() {
    check(|g| g.concat(&[ones(g, &[0, 2]), ones(g, &[1, 2]) * 3.0], 0), &[1, 2], &[3.0; 2]);
    check(|g| g.concat(&[ones(g, &[0, 2]), ones(g, &[0, 1])], 1), &[0, 3], &[]);
    let g = Graph::new();
    let _ = g.concat(&[ones(&g, &[0, 3]), ones(&g, &[1, 2])], 0);
    assert!(g.check().unwrap_err().to_string().contains("cannot join"));
}

#[test]
fn the_maximum_of_nothing_is_an_error() {
    let g = Graph::new();
    let _ = ones(&g, &[3, 0]).max(1);
    let error = g.check().unwrap_err().to_string();
    assert!(error.starts_with("max: the input cannot be empty"), "{error}");
}

#[test]
fn gradients_through_nothing_are_zeros() {
    fn of_weight(g: &Graph) -> Tensor<'_> {
        let weight = ones(g, &[2, 3]);
        g.gradients(ones(g, &[0, 3]).linear(weight).sum(0).sum(1), &[weight])[0]
    }
    check(of_weight, &[2, 3], &[0.0; 6]);
}

#[test]
fn inputs_weights_and_state_may_be_empty() {
    for device in both() {
        let infos = [("w", F32, [2, 0]), ("q", Q8_0, [0, 32]), ("r", Q8_0, [2, 0])];
        let infos = infos.map(|(name, dtype, shape)| TensorInfo::new(name, dtype, shape));
        let weights = device.load_slices(infos.clone().map(|info| (info, &[][..]))).unwrap();
        let g = Graph::new();
        let (x, ids) = (g.input("x", F32, [0, 2]), g.input("ids", I32, [0]));
        let (cache, none) = (g.state("cache", F32, [2, 2]), g.state("none", F32, [0, 2]));
        cache.set_rows(ids, x);
        none.assign(x);
        g.output("x", x);
        g.output("q", g.full([1, 32], 1.0).linear(g.weight(&infos[1])));
        g.output("y", cache + g.weight(&infos[0]).linear(g.weight(&infos[2])) + 1.0);

        let mut program = device.compile(&g, &weights).unwrap();
        program.set::<f32>("x", &[]).unwrap();
        program.compute().unwrap();
        assert_eq!(program.get::<f32>("y").unwrap(), [1.0; 4]);
        assert!(program.get::<f32>("x").unwrap().is_empty());
        program.state().set_bytes("none", &[]).unwrap();
        assert!(program.state().get_bytes("none").unwrap().is_empty());
    }
}
