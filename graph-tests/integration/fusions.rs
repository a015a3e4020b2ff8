//! What fusion leaves of composite ops, and of ggml's fusions that have no rule here.

use insta::assert_snapshot;
use serde_json::Value as Json;
use vkgraph::DType::{F16, F32, I32, Q4_0};
use vkgraph::Interpolation::{Cubic, Linear, Nearest};
use vkgraph::Padding::{Constant, Reflect};
use vkgraph::nn::{Init, Module, Optimizer};
use vkgraph::{Conv, Graph, Limits, Options, Plan, Pool, Tensor, TensorInfo};

/// The rules that matched, and a line for each dispatch.
fn listing(graph: &Graph) -> String {
    let mut limits = Limits::default();
    limits.max_bindings = 12;
    let plan = Plan::new(graph, &limits, &Options::default()).unwrap();
    let json: Json = serde_json::from_str(&plan.to_json()).unwrap();
    let segments = json["segments"].as_array().unwrap();
    let steps = segments.iter().flat_map(|segment| segment["steps"].as_array().unwrap());
    let labels = steps.map(|step| step["label"].as_str().unwrap().split(" at ").next().unwrap());
    format!("{}\n{}", json["fusions"], labels.collect::<Vec<_>>().join("\n"))
}

#[test]
fn neither_a_residual_nor_its_norm_is_a_dispatch() {
    let g = Graph::new();
    let matrix = |name| g.weight(&TensorInfo::new(name, Q4_0, [4096, 4096]));
    let [attended, residual, gain] = ["x", "r", "gain"].map(|name| g.input(name, F32, [1, 4096]));
    let residual = attended.linear(matrix("out")) + residual;
    g.output("residual", residual);
    g.output("up", (residual.rms_norm(1e-5) * gain).linear(matrix("up")));
    assert_snapshot!(listing(&g));
}

#[test]
fn sparse_attention_selects_its_cells_in_one_dispatch() {
    let g = Graph::new();
    let scores = g.input("scores", F32, [256, 16]).get_rows(g.input("blocks", I32, [1024]));
    let mask = g.input("mask", F16, [16, 1024]).cast(F32);
    g.output("cells", (scores.transpose(0, 1).contiguous() + mask).top_k(128).1);
    assert_snapshot!(listing(&g));
}

#[test]
fn an_optimizer_updates_each_parameter_in_one_dispatch() {
    let g = Graph::new();
    let module = Module::new(&g);
    let gradients = ["a", "b"].map(|name| {
        let parameter = module.parameter(name, [1024, 1024], Init::Constant(0.0));
        g.input(&format!("d{name}"), F32, parameter.shape())
    });
    let _norm = Optimizer::adamw().apply(&module, &gradients, 1e-3);
    assert_snapshot!(listing(&g));
}

#[test]
fn composite_ops_leave_few_dispatches_and_little_scratch() {
    fn other<'g>(x: Tensor<'g>, shape: &[usize]) -> Tensor<'g> {
        x.graph().input("other", F32, shape)
    }
    type Op = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
    let ops: [(&str, Op); 26] = [
        ("round", |x| x.round()),
        ("xielu", |x| x.xielu(0.8, 0.8, 0.5, -1e-6)),
        ("snake", |x| x.snake(other(x, &[4, 1, 1]), other(x, &[4, 1, 1]))),
        ("pad with zeros", |x| x.pad([[1, 1]; 2], Constant(0.0))),
        ("pad by reflection", |x| x.pad([[1, 1]; 2], Reflect)),
        ("roll", |x| x.roll([3, 3])),
        ("repeat", |x| x.repeat([2, 1, 2])),
        ("tril", |x| x.tril(0)),
        ("as_strided_scatter", |x| x.as_strided_scatter(other(x, &[9, 9]), [256, 1], 7)),
        ("l2_norm", |x| x.l2_norm(1e-12)),
        ("group_norm", |x| x.group_norm(2, 1e-5) * other(x, &[4, 1, 1])),
        ("softmax with a mask", |x| (x * 0.5 + other(x, &[256, 256])).softmax()),
        ("softmax_with_sinks", |x| x.softmax_with_sinks(other(x, &[4, 1, 1]))),
        ("max_pool of 2", |x| x.max_pool(&Pool::new([2, 2])).0),
        ("max_pool of 3", |x| x.max_pool(&Pool::new([3, 3]).stride([2]).padding([1])).0),
        ("avg_pool", |x| x.avg_pool(&Pool::new([3, 3]).padding([1]).counts_padding(false))),
        ("nearest", |x| x.interpolate([512, 512], Nearest)),
        ("bilinear", |x| x.interpolate([512, 512], Linear { align_corners: false })),
        ("bicubic", |x| x.interpolate([512, 512], Cubic { a: -0.75, align_corners: false })),
        ("im2col", |x| x.im2col([3, 3], &Conv::new().padding([1]))),
        ("col2im_1d", |x| x.col2im_1d(16, 8, 4)),
        ("fwht", |x| x.fwht()),
        ("mix_streams", |x| x.reshape([512, 4, 256]).mix_streams(other(x, &[512, 4, 4]))),
        ("sinkhorn", |x| other(x, &[64, 4, 4]).sinkhorn(20, 1e-6)),
        ("timestep_embedding", |x| other(x, &[2]).timestep_embedding(320, 1e4)),
        ("quantize_q8_1", |x| x.quantize_q8_1().0),
    ];
    let mut limits = Limits::default();
    limits.max_bindings = 32;
    let row = |(name, op): (&str, Op)| {
        let g = Graph::new();
        g.output("y", op(g.input("x", F32, [2, 4, 256, 256])));
        let plan = Plan::new(&g, &limits, &Options::default()).unwrap();
        format!("{name:20}{:11}{:13}\n", plan.dispatches(), plan.arena_bytes() / 1024)
    };
    assert_snapshot!(format!(
        "of 2048 KiB          dispatches  scratch KiB\n{}",
        ops.map(row).concat()
    ));
}
