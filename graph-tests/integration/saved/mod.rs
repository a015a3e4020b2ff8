//! Graphs as JSON.

mod compare;
mod refusals;
pub mod samples;

use serde_json::Value as Json;
use vkgraph::DType::{F16, F32, I32};
use vkgraph::{
    Attention, CustomOp, Graph, Limits, Options, Plan, Program, Recurrence, Weights, f16,
};

use crate::devices::cpu;
use samples::{SAMPLES, computed};

/// The samples, as the first release wrote them. This file never changes.
const VERSION_1: &str = include_str!("../../golden/graphs/version1.json");

fn all_samples() -> Graph {
    let graph = Graph::new();
    graph.without_index_checks(|| SAMPLES.iter().for_each(|add| add(&graph)));
    graph
}

/// The bits of each output.
fn outputs(mut program: Program) -> Vec<(String, Vec<u32>)> {
    let infos = program.outputs().to_vec();
    let mut bits = |name: &str, dtype| match dtype {
        I32 => bytemuck::cast_vec(program.get::<i32>(name).unwrap()),
        F16 => program.get::<f16>(name).unwrap().iter().map(|x| x.to_bits().into()).collect(),
        _ => bytemuck::cast_vec(program.get::<f32>(name).unwrap()),
    };
    infos.into_iter().map(|info| (info.name.clone(), bits(&info.name, info.dtype))).collect()
}

#[test]
fn a_file_of_version_1_means_what_it_always_did() {
    let (loaded, file) = (Graph::from_json(VERSION_1).unwrap(), serde_json::from_str(VERSION_1));
    let file = file.unwrap();
    let run = |graph: &Graph| outputs(computed(graph, &file, &cpu()).unwrap());
    assert_eq!(run(&loaded), run(&all_samples()));
    assert_eq!(run(&loaded), run(&Graph::from_json(&loaded.to_json().unwrap()).unwrap()));
}

/// The gradient of the values of attention with a mask, in the form that version 1 gave it.
pub const GRADIENT_OF_VERSION_1: &str = r#"{"format": "vkgraph", "version": 1, "nodes": [
    {"id": 0, "op": {"input": "x"}, "results": [{"type": "F32", "shape": [2, 1, 1]}]},
    {"id": 1, "op": {"input": "mask"}, "results": [{"type": "F32", "shape": [2, 1, 2]}]},
    {"id": 2, "op": {"attention": {"scale": 0, "log_sums": true}},
     "inputs": {"query": {"node": 0}, "keys": {"node": 0}, "values": {"node": 0}, "mask": {"node": 1}},
     "results": [{"type": "F32", "shape": [2, 1, 1]}, {"type": "F32", "shape": [2, 1]}]},
    {"id": 3, "op": {"concat": {"axis": 2}},
     "inputs": {"part0": {"node": 2, "result": 1, "view": {"shape": [2, 1, 1], "strides": [1, 0, 0]}},
                "part1": {"node": 2}},
     "results": [{"type": "F32", "shape": [2, 1, 2]}]},
    {"id": 4, "op": {"attention_gradient": {"of": "values", "scale": 0}},
     "inputs": {"query": {"node": 0}, "keys": {"node": 0}, "values": {"node": 0}, "mask": {"node": 1},
                "upstream": {"node": 0}, "statistics": {"node": 3}},
     "results": [{"type": "F32", "shape": [2, 1, 1]}]}],
    "outputs": [{"name": "gradient", "node": 4}, {"name": "log_sums", "node": 2, "result": 1}]}"#;

#[test]
fn a_gradient_of_version_1_becomes_right_under_a_finite_mask() {
    // Statistics that take another way keep the precision of their logarithm.
    let indirect = GRADIENT_OF_VERSION_1.replace(
        r#""part0": {"node": 2, "result": 1, "view": {"shape": [2, 1, 1], "strides": [1, 0, 0]}}"#,
        r#""part0": {"node": 2, "result": 1, "view": {"shape": [2, 1, 1], "strides": [0, 0, 0]}}"#,
    );
    for (json, bias) in [(GRADIENT_OF_VERSION_1, -1e9), (&indirect, 0.0_f32)] {
        let graph = Graph::from_json(json).unwrap();
        let mut program = cpu().compile(&graph, &Weights::default()).unwrap();
        program.set("x", &[1.0_f32, 3.0]).unwrap();
        program.set("mask", &[bias; 4]).unwrap();
        program.compute().unwrap();
        assert_eq!(program.get::<f32>("gradient").unwrap(), [2.0; 2]);
        assert_eq!(program.get::<f32>("log_sums").unwrap(), [bias + 2.0_f32.ln(); 2]);
    }
}

#[test]
fn recurrences_and_the_gradients_of_attention_are_kept() {
    let g = Graph::new();
    let [q, k, v] = ["q", "k", "v"].map(|name| g.input(name, F32, [1, 3, 2, 4]));
    let options = Attention::new().causal().mask(g.input("mask", F32, [3])).max_bias(8.0);
    let loss = q.attention(k, v, options).reshape([24]).sum(0);
    g.output("gradients", g.concat(&g.gradients(loss, &[q, k, v]), 0));
    let recurrence = Recurrence::new(g.full([2, 2, 4, 4], 0.5)).sequences(g.arange(3) - 1);
    let (results, states) = q.rwkv_wkv7(k, v, q, k, v, recurrence.snapshots(2));
    g.output("results", results);
    g.output("solved", states.exp().solve_tri(states));

    let text = g.to_json().unwrap();
    let file = serde_json::from_str(&text).unwrap();
    let run = |graph| outputs(computed(graph, &file, &cpu()).unwrap());
    assert_eq!(run(&Graph::from_json(&text).unwrap()), run(&g));
}

#[test]
fn a_loaded_graph_gets_the_same_plan() {
    let plan = |graph: &Graph| {
        let plan = Plan::new(graph, &Limits::default(), &Options::default()).unwrap().to_json();
        plan.lines().filter(|line| !line.contains("\"label\"")).collect::<String>()
    };
    let built = all_samples();
    assert_eq!(plan(&Graph::from_json(&built.to_json().unwrap()).unwrap()), plan(&built));
}

#[test]
fn the_guides_example_computes_what_it_says() {
    let guide = include_str!("../../../docs/saved-graphs.md");
    let json = guide.split("```json").nth(1).unwrap().split("```").next().unwrap();
    let graph = Graph::from_json(json).unwrap();
    let mut program = cpu().compile(&graph, &Weights::default()).unwrap();
    program.set("x", &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
    program.compute().unwrap();
    assert_eq!(program.get::<f32>("y").unwrap(), [2.5, 3.5, 4.5]);
}

#[test]
fn the_order_of_keys_means_nothing() {
    let mut file: Json = serde_json::from_str(VERSION_1).unwrap();
    file.sort_all_objects();
    let resaved = |json: &str| Graph::from_json(json).unwrap().to_json().unwrap();
    assert!(resaved(&file.to_string()) == resaved(VERSION_1));
}

#[test]
fn a_loaded_graph_can_be_built_on() {
    let first = Graph::new();
    first.state("s", F32, [1]).assign(first.input("x", F32, [1]) * 2.0);
    first.output("x", first.input("x", F32, [1]));
    let graph = Graph::from_json(&first.to_json().unwrap()).unwrap();
    graph.output("y", graph.state("s", F32, [1]) + graph.input("x", F32, [1]));
    let mut program = cpu().compile(&graph, &Weights::default()).unwrap();
    program.set("x", &[5.0_f32]).unwrap();
    program.compute().unwrap();
    assert_eq!(program.get::<f32>("y").unwrap(), [15.0]);
    graph.output("x", graph.arange(1));
    assert!(graph.check().unwrap_err().to_string().contains("already an output"));
}

#[test]
fn what_could_not_be_loaded_is_not_saved() {
    let error = |build: fn(&Graph)| {
        let graph = Graph::new();
        build(&graph);
        graph.to_json().unwrap_err().to_string()
    };
    let custom = error(|g| g.output("y", g.custom(CustomOp::new("mine", "", F32, [1]))));
    assert!(custom.contains("mine at graph-tests") && custom.contains("custom kernel"), "{custom}");
    assert!(error(|g| g.output(&"y".repeat(1025), g.arange(1))).contains("limit of 1024"));
    assert!(error(|g| g.output("y", g.arange(2).reshape([3]))).starts_with("reshape: "));
}

#[test]
fn a_name_stays_text() {
    let name = "a\"]; evil -> x [label=\"\\N&lt;\x1b[2J\n\u{9b}\u{202e}";
    let built = Graph::new();
    built.output(name, built.input(name, F32, [1]).exp().sin());
    let json = built.to_json().unwrap();
    let graph = Graph::from_json(&json).unwrap();
    assert_eq!(cpu().compile(&graph, &Weights::default()).unwrap().inputs()[0].name, name);

    let dot = Plan::new(&graph, &Limits::default(), &Options::default()).unwrap().to_dot();
    for text in [&json, &dot] {
        assert!(text.chars().all(|c| c == '\n' || c.is_ascii() && !c.is_control()), "{text}");
    }
    let unescaped = dot.replace("\\\\", "").replace("\\\"", "");
    let outside_strings: String = unescaped.split('"').step_by(2).collect();
    assert!(!outside_strings.contains("evil") && !unescaped.contains("\\N"), "{dot}");
    assert!(dot.contains("&amp;lt;") && dot.contains("fused: elementwise_chain"), "{dot}");
}
