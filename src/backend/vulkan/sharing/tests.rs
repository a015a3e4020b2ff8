//! Counts the pipelines that devices would build, with no device.

use std::collections::HashMap;

use super::*;
use crate::compiler::shader::{Module, compile};
use crate::dtype::{DType, TensorInfo};
use crate::graph::Graph;
use crate::options::{Options, Tuning};

mod models {
    use crate as vkgraph;
    include!("../../../../graph-tests/backend-ops/models.rs");
}

/// What `Pipelines` would ask of a driver.
#[derive(Default)]
struct Counter {
    kernels: HashMap<Module, Compiled>,
    numbers: HashMap<Vec<u32>, u64>,
    families: Families,
    built: HashSet<Variant>,
}

impl Counter {
    /// Returns the names of the constants that are pushed, sorted.
    fn compile(&mut self, graph: &Graph, limits: &Limits) -> Vec<String> {
        let plan = Plan::new(graph, limits, &Options::default()).unwrap();
        for module in &plan.modules {
            self.kernels.entry(module.clone()).or_insert_with(|| compile(module).unwrap());
        }
        let mut requests = Vec::new();
        for pipeline in &plan.pipelines {
            let (compiled, next) =
                (&self.kernels[&plan.modules[pipeline.module]], self.numbers.len() as u64);
            let number = *self.numbers.entry(compiled.spirv.clone()).or_insert(next);
            requests.push(Request::new(compiled, number, pipeline, limits).unwrap());
        }
        let variants = self.families.choose(&plan, &requests).unwrap();
        let mut pushed = Vec::new();
        for (request, variant) in requests.iter().zip(variants) {
            assert!(variant.serves(&request.exact));
            let name = |id: u32| request.compiled.constants[id as usize].name.clone();
            pushed.extend(variant.pushed_ids().map(name));
            self.built.insert(variant);
        }
        pushed.sort();
        pushed
    }
}

/// The baseline, a software driver and a large GPU.
fn devices() -> [Limits; 3] {
    let software = Limits {
        subgroup_size: Some(8),
        f16: true,
        max_bindings: 32,
        max_workgroup_size: 1024,
        max_shared_bytes: 32_768,
        binding_alignment: 16,
        compute_units: 2,
        is_software: true,
        ..Limits::default()
    };
    let large = Limits {
        subgroup_size: Some(32),
        coopmat: Some(16),
        max_shared_bytes: 49_152,
        compute_units: 132,
        is_software: false,
        ..software.clone()
    };
    [Limits::default(), software, large]
}

/// The pipelines of the first size, and of all.
fn sweep(model: &models::Model, limits: &Limits, count: usize) -> [usize; 2] {
    let mut counter = Counter::default();
    let totals = models::sizes(model.largest, count).map(|size| {
        counter.compile(&(model.build)(size, 1).graph, limits);
        counter.built.len()
    });
    let totals: Vec<_> = totals.collect();
    [totals[0], totals[count - 1]]
}

#[test]
fn an_encoder_at_200_lengths_takes_at_most_five_times_the_pipelines_of_one() {
    let [encoder, encoder_f16, ..] = &models::ALL;
    let [baseline, software, large] = &devices();
    for (model, limits) in [(encoder, baseline), (encoder, software), (encoder_f16, large)] {
        let [first, all] = sweep(model, limits, 200);
        assert!(all <= 5 * first, "{}: {first} and {all} with {limits:?}", model.name);
    }
}

#[test]
fn other_models_share_their_pipelines_too() {
    let [.., large] = &devices();
    for model in &models::ALL[2..] {
        let [first, all] = sweep(model, large, 60);
        assert!(all <= 7 * first, "{}: {first} and {all}", model.name);
    }
}

#[test]
fn only_what_has_changed_in_a_family_is_pushed() {
    // Two norms that are one module with different constants.
    let build = |output: &str, tokens: usize, factor: f32| {
        let graph = Graph::new();
        for width in [500, 504] {
            let gain = graph.weight(&TensorInfo::new(format!("gain{width}"), DType::F32, [width]));
            let x = graph.input(&format!("x{width}"), DType::F32, [tokens, width]);
            graph.output(&format!("{output}{width}"), x.rms_norm(1e-5) * gain * factor);
        }
        graph
    };
    let (mut counter, limits) = (Counter::default(), Limits::default());
    let mut pushed =
        |graph: Graph| (counter.compile(&graph, &limits).join(" "), counter.built.len());
    assert_eq!(pushed(build("y", 10, 2.0)), (String::new(), 2));
    assert_eq!(pushed(build("y", 11, 2.0)), ("ROWS ROWS".to_owned(), 4));
    assert_eq!(pushed(build("y", 12, 2.0)), ("ROWS ROWS".to_owned(), 4));
    assert_eq!(pushed(build("y", 10, 2.0)), (String::new(), 4));
    assert_eq!(pushed(build("other", 12, 2.0)), (String::new(), 6));
    let (names, built) = pushed(build("y", 13, 3.0));
    assert_eq!((names.matches("LITERAL").count(), built), (2, 8));
    assert_eq!(pushed(build("y", 14, 4.0)), (names, 8));
}

#[test]
fn a_tuned_variant_applies_to_its_exact_size_and_not_to_its_class() {
    let chosen = |tokens: usize, tuning: &Tuning| {
        let graph = Graph::new();
        let weight = graph.weight(&TensorInfo::new("weight", DType::F32, [384, 384]));
        graph.output("y", graph.input("x", DType::F32, [tokens, 384]).linear(weight));
        let options = Options { tuning: tuning.clone(), ..Options::default() };
        Plan::new(&graph, &Limits::default(), &options).unwrap().modules.remove(0).source
    };
    // No kernel has parts of 2 rows, so the nearest variant stands in for that one.
    let entries = [
        (
            "matmul/tile Float F32 1x384x384 batch=1 slots=1 tokens=100",
            "rows=32 tokens=16 depth=32 part_rows=2 part_tokens=2 buffers=1 splits=1",
        ),
        (
            "matmul/vector f32 F32 1x384x384 batch=1 slots=1 tokens=2",
            "threads=128 lanes=4 rows=2 ahead=1",
        ),
    ];
    let tuning = Tuning(entries.map(|(key, variant)| (key.to_owned(), variant.to_owned())).into());
    assert!(chosen(100, &tuning).contains("const TILE_TOKENS = 16u;"));
    assert!(!chosen(101, &tuning).contains("const TILE_TOKENS = 16u;"));
    assert!(chosen(2, &tuning).contains("const LANES = 4u;"));
    assert!(!chosen(3, &tuning).contains("const LANES = 4u;"));
}
