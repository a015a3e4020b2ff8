//! What a model's steps cost in dispatches, barriers and scratch memory. No device is needed.

use std::fmt::Write;

use vkgraph::llm::{Model, Placement};
use vkgraph::{Attention, DType, Graph, Limits, Options, Plan, TensorInfo};

use super::tiny::Tiny;
use super::{cpu, options};

const MODELS: [&str; 7] = ["llama", "qwen3", "qwen3moe", "granitemoe", "gemma2", "gpt-oss", "gpt2"];

/// A GPU with every tier.
pub fn large_gpu() -> Limits {
    let mut limits = Limits::default();
    (limits.max_bindings, limits.max_workgroup_size, limits.max_shared_bytes) =
        (32, 1024, 48 << 10);
    (limits.subgroup_size, limits.coopmat) = (Some(32), Some(16));
    (limits.f16, limits.int_dot, limits.compute_units) = (true, true, 64);
    limits
}

fn model(name: &str) -> Model {
    Tiny::named(name).quantized(DType::Q8_0).open().unwrap()
}

fn plan(model: &Model, tokens: usize, limits: &Limits) -> Plan {
    Plan::new(&model.graph(&options(|_| ()), tokens).unwrap(), limits, &Options::default()).unwrap()
}

/// Each model has two layers.
fn counts(tokens: usize) -> String {
    let mut table = format!("{:10} {:>28} {:>28}\n", "", "large GPU", "baseline");
    for name in MODELS {
        let [large, baseline] = [large_gpu(), Limits::default()].map(|limits| {
            let plan = plan(&model(name), tokens, &limits);
            format!("{} dispatches, {} barriers", plan.dispatches(), plan.barriers())
        });
        writeln!(table, "{name:10} {large:>28} {baseline:>28}").unwrap();
    }
    table
}

#[test]
fn attention_of_few_queries_stages_the_next_products_activations() {
    let graph = Graph::new();
    let [keys, values] = ["keys", "values"].map(|name| graph.input(name, DType::F16, [40, 1, 64]));
    let mixed =
        graph.input("query", DType::F32, [20, 4, 64]).attention(keys, values, Attention::new());
    let weight = graph.weight(&TensorInfo::new("weight", DType::Q8_0, [64, 256]));
    graph.output("y", mixed.reshape([20, 256]).linear(weight));
    let text = Plan::new(&graph, &large_gpu(), &Options::default()).unwrap().to_string();
    assert!(text.contains("tile_cooperative") && !text.contains("stage_halves"), "{text}");
}

#[test]
fn a_decode_step() {
    insta::assert_snapshot!(counts(1));
}

#[test]
fn a_prefill_step() {
    insta::assert_snapshot!(counts(128));
}

#[test]
fn the_scratch_estimate_covers_the_largest_steps_arena() {
    for name in MODELS {
        let model = model(name);
        let placement = Placement::new(&model, &cpu(), &options(|_| ())).unwrap();
        let arena = plan(&model, placement.context(), &large_gpu()).arena_bytes();
        assert!(arena <= placement.memory().scratch, "{name}: {arena} for {placement:?}");
    }
}
