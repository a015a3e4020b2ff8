//! Comparing every node with the CPU. A custom op whose two versions differ plays the bad driver.

use vkgraph::DType::{F16, F32, Q8_0};
use vkgraph::{CustomOp, Device, Divergence, Graph, Options, Tensor};

use super::samples::{SAMPLES, tensors};
use crate::devices::{cpu, vulkan};

fn compare(device: &Device, graph: &Graph) -> Option<Divergence> {
    let x = F32.encode(&[4.0, 1.0, -1.0, 2.0]).unwrap();
    device.compare_with_cpu(graph, |name| (name == "x").then_some(&x[..]), 0.02).unwrap()
}

/// A copy, whose kernel is off by `error` at element 2.
fn copy(x: Tensor<'_>, error: f32) -> CustomOp<'_> {
    let wgsl = "fn run(i: u32) { emit(i, x(i) + select(0.0, ERROR, i == 2u)); }";
    let op = CustomOp::new("copy", wgsl, F32, x.shape()).input("x", x).constant("ERROR", error);
    op.cpu(|inputs, out| out.copy_from_slice(inputs[0]))
}

#[test]
fn sound_devices_agree_on_every_node() {
    // The products, and the writes of state.
    for add in [SAMPLES[3], SAMPLES[6]] {
        let graph = Graph::new();
        add(&graph);
        let tensors = tensors(&serde_json::from_str(&graph.to_json().unwrap()).unwrap());
        for device in [cpu(), vulkan()] {
            let found =
                device.compare_with_cpu(&graph, |name| tensors.get(name).map(|x| &x[..]), 0.02);
            assert!(found.as_ref().unwrap().is_none(), "{found:?}");
        }
    }
}

#[test]
fn the_node_that_errs_is_named_and_not_those_after_it() {
    let mut options = Options::default();
    options.fusion = false;
    let device = vulkan().with_options(options);
    let found = |errors: [f32; 2]| {
        let graph = Graph::new();
        let x = graph.input("x", F32, [4]);
        // The difference is nothing but the first error, which is no fault of the subtraction.
        let difference = (graph.custom(copy(x, errors[0])) - x).softmax().rms_norm(0.0);
        graph.output("y", graph.custom(copy(difference, errors[1])).softmax());
        compare(&device, &graph)
    };
    assert!(found([0.07, 0.0]).is_none());
    let first = found([0.5, 3.0]).unwrap();
    assert_eq!((&*first.op, first.index, first.device, first.cpu), ("copy", 2, -0.5, -1.0));
    let second = found([0.0, 3.0]).unwrap();
    assert!(first.location.contains("compare.rs:") && first.location != second.location);
    assert!(second.to_string().ends_with("element 2 of (4) is 4, but 1 on the CPU"), "{second}");
}

#[test]
fn the_first_nan_is_found_even_if_no_output_shows_it() {
    let built = Graph::new();
    let x = built.input("x", F32, [4]);
    built.output("y", x.lt(0.0).select(0.0, x.sqrt()));
    let graph = Graph::from_json(&built.to_json().unwrap()).unwrap();
    let found = compare(&cpu(), &graph).unwrap().to_string();
    assert_eq!(found, "map sqrt at node 2: element 2 of (4) is NaN, as on the CPU");
}

#[test]
fn an_error_that_only_fusion_lets_through_is_found_in_the_state() {
    let graph = Graph::new();
    let small = graph.custom(copy(graph.input("x", F32, [4]), 0.07));
    // Within the tolerance of the copy, but not within that of the fused whole.
    let cache = graph.state("cache", F16, [3, 4]);
    cache.set_rows(graph.constant(&[1], [1]), small.minimum(0.0));
    let found = compare(&vulkan(), &graph).unwrap();
    assert!(found.needs_fusion && found.index == 2 && found.cpu == -1.0, "{found}");
}

#[test]
fn a_quantized_value_is_compared_as_floats() {
    let graph = Graph::new();
    let rows = graph.input("x", F32, [4, 1]).broadcast_to([4, 32]).cast(Q8_0);
    graph.output("y", rows.cast(F32).sum(1));
    assert!(compare(&vulkan(), &graph).is_none());
}

#[test]
fn a_missing_tensor_is_named() {
    let graph = Graph::new();
    graph.output("y", graph.input("x", F32, [4]).exp());
    let error = cpu().compare_with_cpu(&graph, |_| None, 0.02).unwrap_err().to_string();
    assert!(error.contains("input \"x\" F32 (4) was not given"), "{error}");
}
