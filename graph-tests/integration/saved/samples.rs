//! Small graphs that between them use all that a file can hold.

use std::collections::HashMap;

use serde_json::Value as Json;
use vkgraph::DType::{self, BF16, F16, F32, I8, I32, Q4_0, Q8_0};
use vkgraph::{
    Attention, Conv, Device, Graph, Pairing, Program, Recurrence, Result, TensorInfo, bf16, f16,
};

/// No two use one name, so they can share a graph.
pub const SAMPLES: &[fn(&Graph)] = &[
    functions,
    constants,
    rows,
    products,
    attention,
    lookups,
    state,
    convolution,
    gradients,
    recurrent,
];

fn functions(g: &Graph) {
    let (x, n) = (g.input("x", F32, [2, 3]), g.input("n", I32, [3]));
    let (positive, y) = (x.abs() + 0.5, x.transpose(0, 1).slice(1, 1..).reshape([3]));
    let smooth = [x.exp(), x.expm1(), x.erf(), x.sin(), x.cos(), x.tanh(), x.sigmoid(), x.silu()];
    let more = [x.gelu(), x.gelu_erf(), x.softplus(), x.relu(), x.floor(), x.round_even(), -x];
    let roots = [positive.sqrt(), positive.rsqrt(), positive.log(), x.detach()];
    let pairs = [x - y, x * n, x / positive, x.floor_div(0.3), x.atan2(positive), x.minimum(y)];
    let choices = [x.maximum(y), x.le(y), x.equals(y), x.lt(y).select(x, f32::MIN)];
    g.output("floats", g.concat(&[&smooth[..], &more, &roots, &pairs, &choices].concat(), 0));
    g.output("ints", (n * 7 - (x * 9.0).cast(I32)).floor_div(2));
}

fn constants(g: &Graph) {
    let floats = g.constant(&[0.1, -0.0, 7.038531e-26, f32::MAX, f32::NEG_INFINITY, 1e-45], [6]);
    g.output("constant floats", floats);
    let halves = g.constant(&[f16::from_f32(0.1)], [1]) * g.constant(&[bf16::PI], []);
    g.output("constant halves", (halves + g.constant(&[-128_i8, 127], [2])).cast(F16));
    g.output("constant ints", g.constant(&[i32::MIN, 16_777_217, i32::MAX], [3]) - g.arange(3));
    g.output("noise", g.constant(&[1, 2, 3, 4], [4]).rand_uniform([2, 3]) + g.full([3], 1.5));
}

fn rows(g: &Graph) {
    let x = g.input("rows", F16, [3, 8]);
    let normed = x.rms_norm(1e-5) * x.layer_norm(0.25).sum(0)
        + x.windows(1, 3, 1, 2).max(1).sum(2).reshape([3, 1]);
    let (best, positions) = normed.softmax().top_k(2);
    g.output("best", best / best.sum(-1));
    g.output("positions", positions);
    g.output("order", x.argsort().cumsum(1) + x.argsort_descending().sum(0));
}

fn products(g: &Graph) {
    let x = g.input("tokens", F32, [2, 32]);
    let up = x.rms_norm(1e-6).linear(g.weight(&TensorInfo::new("up", Q8_0, [4, 32])));
    let experts = g.weight(&TensorInfo::new("experts", BF16, [3, 5, 4]));
    let chosen =
        up.silu().reshape([2, 1, 4]).expert_linear(experts, g.input("chosen", I32, [2, 2]));
    g.output("products", chosen.matmul(chosen.transpose(1, 2)));
}

fn attention(g: &Graph) {
    let (query, keys) = (g.input("query", F32, [2, 4, 8]), g.input("keys", F16, [5, 2, 8]));
    let angles = g.input("angles", F32, [2, 1, 3]);
    let query = query.rotate_pairs(angles.cos(), angles.sin(), Pairing::Halves);
    let query = query.rotate_pairs(angles.sin(), angles.cos(), Pairing::Adjacent);
    let options = Attention::new().soft_cap(3.0).ranges(g.constant(&[0, 4, 1, 5], [2, 2]));
    let options = options.mask(g.input("mask", F16, [5])).sinks(g.input("sinks", F32, [4]));
    g.output("attention", query.attention(keys, keys.slice(2, 2..), options));
}

fn lookups(g: &Graph) {
    let table = g.weight(&TensorInfo::new("table", Q4_0, [4, 32]));
    let ids = g.input("ids", I32, [5]);
    g.output("lookups", table.slice(0, 1..).get_rows(ids).slice(1, ..3).index_add(ids, 2));
}

fn state(g: &Graph) {
    let (cache, count) = (g.state("cache", Q8_0, [4, 32]), g.state("count", I32, [2, 3]));
    cache.slice(0, 1..).set_rows(g.constant(&[2, 0], [2]), g.input("entries", F32, [2, 32]));
    count.transpose(0, 1).slice_by(0, .., 2).assign(count.slice(1, 1..) + 1);
    count.slice(0, ..1).assign(count.slice(0, 1..));
    g.output("cached", cache.cast(F32).sum(1));
    g.output("counted", count);
}

fn convolution(g: &Graph) {
    let filters = g.weight(&TensorInfo::new("filters", I8, [4, 1, 2, 3]));
    let conv = Conv::new().stride([2, 1]).dilation([1, 2]).padding([1, 2]).groups(2);
    g.output("convolution", g.input("image", F32, [1, 2, 5, 6]).conv(filters, &conv).relu());
}

fn gradients(g: &Graph) {
    let (query, cache) = (g.input("batch", F32, [2, 3, 2, 4]), g.input("context", F32, [5, 1, 4]));
    let options = Attention::new().causal().mask(g.input("distances", F32, [5])).max_bias(8.0);
    let loss = query.attention(cache, cache, options).reshape([48]).sum(0);
    let gradients = g.gradients(loss, &[query, cache]);
    g.output("of batch", gradients[0]);
    g.output("of context", gradients[1]);
}

fn recurrent(g: &Graph) {
    let x = g.input("sequence", F32, [1, 3, 2, 4]);
    let from = Recurrence::new(g.input("start", F32, [2, 2, 4, 4])).snapshots(2);
    let from = from.sequences(g.constant(&[1, 0, 1], [3]));
    let (results, states) = x.rwkv_wkv7(x, x, x.sigmoid(), x, x, from);
    g.output("results", results);
    g.output("solved", states.exp().solve_tri(results.slice(1, ..2).transpose(-1, -2)));
}

/// The inputs, weights or state that a saved graph declares, with made-up contents.
pub fn sources(file: &Json, kind: &str) -> Vec<(TensorInfo, Vec<u8>)> {
    let source = |node: &Json| {
        let (name, result) = (node["op"][kind].as_str()?, &node["results"][0]);
        let dtype: DType = result["type"].as_str()?.parse().ok()?;
        let shape: Vec<usize> = serde_json::from_value(result["shape"].clone()).ok()?;
        let info = TensorInfo::new(name, dtype, shape);
        let numbers = (name.len()..).take(info.shape.elements());
        let bytes = match dtype {
            I32 => numbers.flat_map(|i| (i as i32 * 3 % 5 - 1).to_le_bytes()).collect(),
            I8 => numbers.map(|i| (i * 37) as u8).collect(),
            _ => (dtype.encode(&numbers.map(|i| (i as f32).sin()).collect::<Vec<_>>()))
                .unwrap_or_else(|_| vec![0x11; info.bytes()]),
        };
        Some((info, bytes))
    };
    file["nodes"].as_array().into_iter().flatten().filter_map(source).collect()
}

pub fn tensors(file: &Json) -> HashMap<String, Vec<u8>> {
    let all = ["input", "weight", "state"].into_iter().flat_map(|kind| sources(file, kind));
    all.map(|(info, bytes)| (info.name, bytes)).collect()
}

/// Computes a graph on the sources of `file`.
pub fn computed(graph: &Graph, file: &Json, device: &Device) -> Result<Program> {
    let weights = sources(file, "weight");
    let weights =
        device.load_slices(weights.iter().map(|(info, bytes)| (info.clone(), &bytes[..])))?;
    let mut program = device.compile(graph, &weights)?;
    for (info, bytes) in sources(file, "input") {
        program.set_bytes(&info.name, &bytes)?;
    }
    for (info, bytes) in sources(file, "state") {
        program.state().set_bytes(&info.name, &bytes)?;
    }
    program.compute()?;
    Ok(program)
}
