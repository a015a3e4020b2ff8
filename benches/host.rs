//! What the host spends: building and planning graphs, and sampling. It needs no device.
//!
//! `cargo bench --bench host -- FILTER` runs a part.

use std::cell::LazyCell;
use std::hint::black_box;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use vkgraph::DType::{F16, F32, I32, Q4_K};
use vkgraph::llm::{Sampler, Sampling};
use vkgraph::{Attention, Graph, Limits, Options, Pairing, Plan, Rope, TensorInfo};

/// Each builds a graph with about the given number of nodes that compute something.
type Build = fn(&Graph, usize);

const GRAPHS: [(&str, Build); 5] = [
    ("decode", |graph, nodes| transformer(graph, nodes, 1)),
    ("prefill", |graph, nodes| transformer(graph, nodes, 512)),
    ("elementwise", elementwise),
    ("wide", wide),
    ("recurrent", recurrent),
];

fn transformer(graph: &Graph, nodes: usize, tokens: usize) {
    const LAYER_NODES: usize = 20;
    let [width, hidden, heads, head_len, cells] = [1024, 3072, 8, 128, 1024];
    let (positions, rope) =
        (graph.input("positions", I32, [tokens]), Rope::new(Pairing::Adjacent, head_len, 1e4));
    let causal = Attention::new().ranges(graph.input("ranges", I32, [tokens, 2]));
    let mut x = graph.input("x", F32, [tokens, width]);
    for layer in 0..nodes / LAYER_NODES {
        let weight = |name, dtype, shape: &[usize]| {
            graph.weight(&TensorInfo::new(format!("{layer}.{name}"), dtype, shape))
        };
        let normed = x.rms_norm(1e-5) * weight("attention_norm", F32, &[width]);
        let [queries, keys, values] = ["q", "k", "v"].map(|name| {
            normed.linear(weight(name, Q4_K, &[width, width])).reshape([tokens, heads, head_len])
        });
        let [keys, values] =
            [("k", keys.rope(positions, &rope)), ("v", values)].map(|(name, new)| {
                let cache = graph.state(&format!("{layer}.{name}"), F16, [cells, heads, head_len]);
                cache.set_rows(positions, new);
                cache
            });
        let attended = queries.rope(positions, &rope).attention(keys, values, causal);
        x = x + attended.reshape([tokens, width]).linear(weight("out", Q4_K, &[width, width]));

        let normed = x.rms_norm(1e-5) * weight("norm", F32, &[width]);
        let [gate, up] =
            ["gate", "up"].map(|name| normed.linear(weight(name, Q4_K, &[hidden, width])));
        x = x + (gate.silu() * up).linear(weight("down", Q4_K, &[width, hidden]));
    }
    graph.output("y", x);
}

fn elementwise(graph: &Graph, nodes: usize) {
    let [x, gain] = ["x", "gain"].map(|name| graph.input(name, F32, [64, 64]));
    graph.output("y", (0..nodes / 3).fold(x, |x, step| (x * gain + step as f32).tanh()));
}

/// Independent branches, which are joined and then part again.
fn wide(graph: &Graph, nodes: usize) {
    let branch = |index| {
        let x = graph.input(&format!("x{index}"), F32, [64, 64]);
        x.softmax().sum(0).exp()
    };
    let joined = graph.concat(&(0..nodes / 4).map(branch).collect::<Vec<_>>(), 0);
    for row in 0..nodes / 4 {
        graph.output(&format!("y{row}"), joined.slice(0, row..=row).sqrt());
    }
}

/// An unrolled loop: no two steps read the same view, and each writes a part of one state tensor.
fn recurrent(graph: &Graph, nodes: usize) {
    let shape = [nodes / 4, 64];
    let (xs, ys) = (graph.input("xs", F32, shape), graph.state("ys", F32, shape));
    let weight = graph.weight(&TensorInfo::new("weight", F32, [64, 64]));
    let mut hidden = graph.input("hidden", F32, [1, 64]);
    for step in 0..shape[0] {
        hidden = (hidden.linear(weight) + xs.slice(0, step..=step)).tanh();
        ys.slice(0, step..=step).assign(hidden);
    }
}

/// A GPU with every tier.
fn limits() -> Limits {
    let mut limits = Limits::default();
    (limits.subgroup_size, limits.coopmat) = (Some(32), Some(16));
    (limits.f16, limits.int_dot) = (true, true);
    (limits.max_bindings, limits.max_workgroup_size, limits.max_shared_bytes) = (32, 1024, 49_152);
    (limits.compute_units, limits.flops_per_second, limits.bytes_per_second) = (64, 1e13, 3e11);
    limits
}

fn built(build: Build, nodes: usize) -> Graph {
    let graph = Graph::new();
    build(&graph, nodes);
    graph
}

/// Time that grows linearly shows as the same throughput at every size.
fn graphs(criterion: &mut Criterion) {
    let (limits, options) = (limits(), Options::default());
    for (name, build) in GRAPHS {
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat).sample_size(10);
        for nodes in [1000, 10_000, 100_000] {
            let graph = LazyCell::new(|| built(build, nodes));
            group.throughput(Throughput::Elements(nodes as u64));
            group.bench_function(BenchmarkId::new("plan", nodes), |bencher| {
                let graph = &*graph;
                bencher.iter(|| Plan::new(graph, &limits, &options).expect("the graph is sound"));
            });
        }
        group.throughput(Throughput::Elements(10_000));
        group.bench_function(BenchmarkId::new("build", 10_000), |bencher| {
            bencher.iter(|| built(build, 10_000));
        });
    }
}

/// The GPU waits for this at every token.
fn sampling(criterion: &mut Criterion) {
    // A few likely tokens above a long tail, in no order.
    let logit = |token: usize| -2.0 * (1.0 + (token * 7919 % 151_936) as f32).ln();
    let logits: Vec<f32> = (0..151_936).map(logit).collect();
    let history: Vec<u32> = (0..512).collect();
    let mut greedy = Sampling::default();
    greedy.temperature = 0.0;
    for (name, sampling) in [("greedy", greedy), ("default", Sampling::default())] {
        let mut sampler = Sampler::new(&sampling).expect("the settings are sound");
        criterion.bench_function(&format!("sample/{name}"), |bencher| {
            bencher.iter(|| sampler.sample(black_box(&logits), &history).expect("a token"));
        });
    }
}

fn main() {
    let mut criterion =
        Criterion::default().warm_up_time(Duration::from_millis(500)).configure_from_args();
    graphs(&mut criterion);
    sampling(&mut criterion);
    criterion.final_summary();
}
