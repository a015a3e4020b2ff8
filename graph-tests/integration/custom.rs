//! Custom kernels, as another crate writes them.

use std::sync::LazyLock;

use vkgraph::DType::{BF16, F16, F32, I32, IQ4_NL, Q8_0};
use vkgraph::{CustomOp, Device, Error, Graph, Program, Tensor, TensorInfo, Weights};

use crate::devices::{cpu, vulkan};

/// With guards, a write outside a tensor fails the run, and a missing one shows as NaN.
static GUARDED: LazyLock<Device> = LazyLock::new(|| {
    let device = vulkan();
    let mut options = device.options().clone();
    options.guards = true;
    device.with_options(options)
});

fn computed(device: &Device, graph: &Graph, weights: &Weights) -> Program {
    let mut program = device.compile(graph, weights).unwrap_or_else(|error| panic!("{error}"));
    program.compute().unwrap();
    program
}

fn counting(graph: &Graph, len: usize) -> Tensor<'_> {
    graph.constant(&(0..len).map(|i| i as f32).collect::<Vec<_>>(), [len])
}

/// A kernel with four results, on the input `x` = 0, 1, ..., 5.
fn on_six(graph: &Graph, wgsl: &str) {
    let op = CustomOp::new("mine", wgsl, F32, [4]).input("x", counting(graph, 6));
    graph.output("y", graph.custom(op.constant("ZERO", 0_u32)));
}

#[track_caller]
fn results(wgsl: &str) -> Vec<f32> {
    let graph = Graph::new();
    on_six(&graph, wgsl);
    computed(&GUARDED, &graph, &Weights::default()).get("y").unwrap()
}

#[track_caller]
fn refusal(wgsl: &str) -> String {
    let graph = Graph::new();
    on_six(&graph, wgsl);
    let error = GUARDED.compile(&graph, &Weights::default()).unwrap_err();
    assert!(matches!(&error, Error::Shader { kernel, .. } if kernel == "mine"), "{error}");
    error.to_string()
}

/// `scale × x`, backwards, plus `y`.
fn mirror<'g>(x: Tensor<'g>, y: Tensor<'g>, scale: f32) -> Tensor<'g> {
    let wgsl = "fn run(index: u32) { emit(index, SCALE * x(LAST - index) + f32(y(index))); }";
    let op = CustomOp::new("mirror", wgsl, F32, x.shape())
        .require(x.shape() == y.shape(), format_args!("{} and {} differ", x.shape(), y.shape()))
        .input("x", x)
        .input("y", y)
        .constant("SCALE", scale)
        .constant("LAST", x.shape().elements() as u32 - 1)
        .cpu(move |inputs, out| {
            for ((out, x), y) in out.iter_mut().zip(inputs[0].iter().rev()).zip(inputs[1]) {
                *out = f64::from(scale) * x + y;
            }
        });
    x.graph().custom(op)
}

#[test]
fn a_kernel_reads_any_type_and_view() {
    let values: Vec<f32> = (0..96).map(|i| (i * 37 % 19 - 9) as f32).collect();
    for device in [&*GUARDED, &cpu()] {
        for dtype in [BF16, Q8_0, IQ4_NL] {
            let info = TensorInfo::new("w", dtype, [3, 32]);
            let bytes = match dtype {
                IQ4_NL => (0..54).map(|i| [0, 0x3c].get(i % 18).map_or(i as u8, |&d| d)).collect(),
                _ => dtype.encode(&values).unwrap(),
            };
            let weights = device.load_slices([(info.clone(), &bytes[..])]).unwrap();
            let graph = Graph::new();
            let ids = graph.arange(64).reshape([32, 2]).transpose(0, 1);
            graph.output("y", mirror(graph.weight(&info).slice_by(0, .., 2), ids, 2.0));

            let stored = dtype.decode(&bytes).unwrap();
            let rows = stored[..32].iter().chain(&stored[64..]).rev();
            let expected = rows.zip(0..).map(|(x, i)| 2.0 * x + (i % 32 * 2 + i / 32) as f32);
            let y: Vec<f32> = computed(device, &graph, &weights).get("y").unwrap();
            assert_eq!(y, expected.collect::<Vec<_>>(), "{dtype} on {device:?}");
        }
    }
}

#[test]
fn an_epilogue_and_a_state_write_run_in_the_kernel() {
    let graph = Graph::new();
    let x = counting(&graph, 6).reshape([2, 3]);
    let cache = graph.state("cache", F16, [3, 3]);
    cache.set_rows(graph.constant(&[2, 0], [2]), mirror(x, x, 10.0) + x * x);
    let program = computed(&GUARDED, &graph, &Weights::default());
    let stored = F16.decode(&program.state().get_bytes("cache").unwrap()).unwrap();
    assert_eq!(stored, [32.0, 30.0, 30.0, 0.0, 0.0, 0.0, 50.0, 42.0, 36.0]);
    assert_eq!(program.plan().unwrap().dispatches(), 1);
}

#[test]
fn a_kernel_that_reads_the_state_that_it_replaces_sees_the_old_one() {
    let graph = Graph::new();
    let state = graph.state("s", F32, [300]);
    state.assign(counting(&graph, 300));
    state.assign(mirror(state, state, 1000.0));
    let program = computed(&GUARDED, &graph, &Weights::default());
    let expected: Vec<f32> = (0..300).map(|i| (1000 * (299 - i) + i) as f32).collect();
    assert_eq!(program.state().get::<f32>("s").unwrap(), expected);
}

#[test]
fn ops_that_differ_in_a_constant_do_not_share_a_result() {
    let graph = Graph::new();
    let x = counting(&graph, 2);
    graph.output("y", graph.concat(&[2.0, 3.0].map(|scale| mirror(x, x, scale)), 0));
    for device in [&*GUARDED, &cpu()] {
        let y: Vec<f32> = computed(device, &graph, &Weights::default()).get("y").unwrap();
        assert_eq!(y, [2.0, 1.0, 3.0, 1.0]);
    }
}

#[test]
fn workgroups_share_memory_under_any_limits() {
    let wgsl = "
        var<workgroup> count: atomic<i32>;
        fn run(group: u32, thread: u32) {
            let value = x(group * THREADS + thread);
            atomicAdd(&count, 1);
            workgroupBarrier();
            let total = workgroup_sum(value) + workgroup_max(-value);
            if thread == 0u { emit(group, i32(total) * 100 + atomicLoad(&count)); }
        }";
    for (threads, limits) in [(2, ""), (64, ""), (64, "no_subgroups,max_workgroups=1")] {
        let graph = Graph::new();
        let op = CustomOp::new("sums", wgsl, I32, [3]).workgroups(3, threads);
        graph.output("y", graph.custom(op.input("x", counting(&graph, 3 * threads as usize))));
        let device = GUARDED.with_limits(limits).unwrap();
        let y: Vec<i32> = computed(&device, &graph, &Weights::default()).get("y").unwrap();
        let n = threads as i32;
        let expected = [0, 1, 2].map(|g| (g * n + 1..(g + 1) * n).sum::<i32>() * 100 + n);
        assert_eq!(y, expected, "{threads} threads, {limits}");
    }
}

#[test]
fn indices_out_of_range_touch_nothing() {
    let scalars = "fn run(index: u32) {
        var own = array(1.0, 2.0);
        own[index + 1000000u] = 2.0;
        emit(index + 4u, 9.0);
        emit(0xffffffffu - index, 9.0);
        emit(index, x(index + 4u) + x(0xffffffffu - index) + own[1] + f32(index % ZERO));
    }";
    assert_eq!(results(scalars), [6.0, 7.0, 2.0, 2.0]);
    let quads = "fn run(index: u32) {
        emit_4(4u + index, vec4(9.0));
        emit_4(0xffffffffu, vec4(9.0));
        if index == 1u { emit_4(index, x_4(4u + index) + x_4(0xffffffffu)); }
    }";
    assert_eq!(results(quads), [4.0, 5.0, 0.0, 0.0]);
}

#[test]
fn a_kernels_names_are_its_own() {
    let wgsl = "
        struct Args { x: f32, sigmoid: f32 } /* fn emit /* nested */ { */
        var<private> thread: f32 = 100.0;
        fn sigmoid(args: Args) -> f32 { return args.x + args.sigmoid; } // the end.
        fn multiply_elements(a: f32, b: f32) -> f32 { return a - b; }
        fn run(index: u32) {
            var read_only_table = vec2(0.0);
            @unroll for (var i = 0u; i < 2u; i++) { read_only_table.x += x(index); }
            emit(index, multiply_elements(sigmoid(Args(read_only_table.x, thread)), 1.0));
        }";
    assert_eq!(results(wgsl), [99.0, 101.0, 103.0, 105.0]);
}

#[test]
fn a_wgsl_error_names_the_users_line() {
    let run = "fn run(index: u32) {\n    let a = 1.0;\n";
    for (rest, expected) in [
        ("    emit(index, y(index));\n}", ["mine:3:17", "emit(index, y(index));"]),
        ("    emit(index, a)\n}", ["mine:4:1", "expected `;`"]),
        ("    emit(index, index);\n}", ["mine:", "3 │     emit(index, index);"]),
        ("    emit(index, a);", ["mine:3:", "emit(index, a);"]),
        ("    destination_words[index] = 0u;\n}", ["mine:3:5", "no definition"]),
        ("    ZERO = 1u;\n}", ["mine:3:5", "assignment"]),
        ("}\n@group(0) @binding(0) var<storage> raw: array<u32>;", ["mine:4", "cannot bind"]),
        ("}\noverride SIZE: u32;", ["mine:4", "`CustomOp::constant`"]),
        ("}\n@compute @workgroup_size(1) fn main() {}", ["entry point", "`fn run`"]),
        ("    var huge: array<f32, 1000000>;\n}", ["4000000 bytes", "limit"]),
    ] {
        let message = refusal(&format!("{run}{rest}"));
        assert!(expected.iter().all(|part| message.contains(part)), "{rest}\n{message}");
    }
    assert!(refusal("fn walk(index: u32) {}").contains("must define `fn run`"));
    assert!(refusal("fn run(group: u32, thread: u32) {}").contains("run(0u)"));
}

#[test]
fn a_kernel_beyond_the_devices_limits_is_refused() {
    let error = |limits: &str, threads, inputs: usize, wgsl: &str| {
        let graph = Graph::new();
        let op = CustomOp::new("greedy", wgsl, F32, [1]).workgroups(1, threads);
        let x = counting(&graph, 5000);
        graph
            .output("y", graph.custom((0..inputs).fold(op, |op, i| op.input(&format!("x{i}"), x))));
        let device = GUARDED.with_limits(limits).unwrap();
        device.compile(&graph, &Weights::default()).unwrap_err().to_string()
    };
    let plain = "fn run(group: u32, thread: u32) { emit(0u, 1.0); }";
    let shared = "var<workgroup> tile: array<f32, 5000>;
        fn run(group: u32, thread: u32) { emit(0u, tile[thread]); }";
    let shuffle = "fn run(group: u32, thread: u32) { emit(0u, subgroupAdd(f32(thread))); }";
    for (message, expected) in [
        (error("max_bindings=8", 64, 8, plain), "more bindings"),
        (error("max_binding_bytes=16384", 64, 1, plain), "a binding of 16384 bytes"),
        (error("max_workgroup_size=128", 256, 0, plain), "256 invocations"),
        (error("max_shared_bytes=16384", 64, 0, shared), "20000 bytes of shared memory"),
        (error("no_subgroups", 64, 0, shuffle), "GroupNonUniform"),
    ] {
        assert!(message.contains("greedy") && message.contains(expected), "{message}");
    }
}

#[test]
fn a_wrong_op_is_a_building_error() {
    let error = |change: for<'g> fn(CustomOp<'g>, Tensor<'g>) -> CustomOp<'g>| {
        let graph = Graph::new();
        let _ = graph.custom(change(CustomOp::new("mine", "", F32, [2]), counting(&graph, 2)));
        graph.check().unwrap_err().to_string()
    };
    for (message, expected) in [
        (error(|op, _| op.require(false, "no good")), "mine: no good (at graph-tests"),
        (error(|op, x| op.input("a b", x)), "not a WGSL name"),
        (error(|op, x| op.input("emit", x)), "already has"),
        (error(|op, x| op.input("x", x).constant("x_4", true)), "already has"),
        (error(|op, _| op.workgroups(1, 48)), "power of two"),
        (error(|op, _| op.invocations(0)), "runs 0 times"),
        (error(|op, _| op.flops(f64::NAN)), "NaN operations"),
        (error(|_, _| CustomOp::new("mine", "", Q8_0, [32])), "cannot emit Q8_0"),
        (error(|op, x| op.input("x", x.slice(0, ..0))), "cannot be empty"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_cpu_refuses_an_op_without_a_cpu_version() {
    let graph = Graph::new();
    on_six(&graph, "fn run(index: u32) { emit(index, 1.0); }");
    let error = cpu().compile(&graph, &Weights::default()).unwrap_err().to_string();
    assert!(error.starts_with("mine at ") && error.contains("no CPU version"), "{error}");
}

/// `x × y`, with this gradient.
fn product<'g>(
    x: Tensor<'g>,
    y: Tensor<'g>,
    gradient: for<'a> fn(&[Tensor<'a>], Tensor<'a>, Tensor<'a>) -> Vec<Option<Tensor<'a>>>,
) -> Tensor<'g> {
    let wgsl = "fn run(index: u32) { emit(index, x(index) * y(index)); }";
    let op = CustomOp::new("product", wgsl, F32, x.shape()).input("x", x).input("y", y);
    x.graph().custom(op.gradient(gradient))
}

#[test]
fn a_gradient_flows_through_a_custom_op_and_its_views() {
    let graph = Graph::new();
    let (x, y) = (graph.constant(&[1.0_f32, 2.0, 4.0], [3]), graph.constant(&[3.0_f32], [1]));
    let z = product(x, y.broadcast_to([3]), |inputs, z, dz| {
        vec![Some(dz * z / inputs[0]), Some(dz * inputs[0])]
    });
    graph.output("gradients", graph.concat(&graph.gradients((z * z).sum(0), &[x, y]), 0));
    // Of y² Σx²: 2xy² and 2y Σx².
    let found = computed(&GUARDED, &graph, &Weights::default()).get::<f32>("gradients").unwrap();
    assert_eq!(found, [18.0, 36.0, 72.0, 126.0]);
}

#[test]
fn a_missing_or_wrong_gradient_is_a_building_error() {
    let error = |build: for<'g> fn(Tensor<'g>) -> Tensor<'g>| {
        let graph = Graph::new();
        let x = counting(&graph, 3);
        let _ = graph.gradients(build(x).sum(0), &[x]);
        graph.check().unwrap_err().to_string()
    };
    for (message, expected) in [
        (error(|x| mirror(x, x, 1.0)), "`CustomOp::gradient`"),
        (error(|x| product(x, x, |_, _, dz| vec![Some(dz)])), "1 gradients for 2 inputs"),
        (error(|x| product(x, x, |_, _, dz| vec![Some(dz), None])), "no gradient for \"y\""),
        (error(|x| product(x, x, |_, _, dz| vec![Some(dz.sum(0)); 2])), "of (1), not (3)"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}
