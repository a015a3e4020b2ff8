//! Kinds of fault whose tests need more than a comparison with the CPU.

use vkgraph::DType::{F16, F32, I32};
use vkgraph::{Attention, Device, Graph, Program, State, Weights, f16};

use crate::devices::{cpu, vulkan};

const _: () = {
    const fn shared<T: Send + Sync>() {}
    const fn moved<T: Send>() {}
    shared::<(Device, Weights, State)>();
    moved::<Program>();
};

fn bits(program: &mut Program) -> Vec<u32> {
    program.compute().unwrap();
    program.get::<f32>("y").unwrap().into_iter().map(f32::to_bits).collect()
}

fn waves(len: usize) -> Vec<f32> {
    (0..len).map(|at| (at as f32 * 0.7).sin()).collect()
}

#[test]
fn hidden_cache_cells_change_no_bit() {
    const CELLS: usize = 96;
    const LEN: usize = 32;
    // Many queries take tiles where there are cooperative matrices, unless they have a mask.
    let problems = [(1, true), (70, false)];
    for (device, (queries, has_mask)) in
        [cpu(), vulkan()].iter().flat_map(|it| problems.map(|p| (it, p)))
    {
        // The last cells were rolled back, and those at the start have left the window.
        let is_masked = |cell: usize| has_mask && cell % 5 == 2;
        let is_hidden = |cell: usize| !(3..77).contains(&cell) || is_masked(cell);
        let graph = Graph::new();
        let mut options = Attention::new().ranges(graph.input("ranges", I32, [queries, 2]));
        if has_mask {
            let bias = |cell| if is_masked(cell) { f32::NEG_INFINITY } else { 0.0 };
            options = options.mask(graph.constant(&Vec::from_iter((0..CELLS).map(bias)), [CELLS]));
        }
        let cache = graph.state("cache", F16, [CELLS, 1, LEN]);
        let query = graph.constant(&waves(queries * 2 * LEN), [queries, 2, LEN]);
        graph.output("y", query.attention(cache, cache, options));
        let mut program = device.compile(&graph, &Weights::default()).unwrap();
        let ranges = Vec::from_iter((0..queries as i32).flat_map(|query| [3, 77 - query]));
        program.set("ranges", &ranges).unwrap();

        let litter: [fn(usize) -> f32; 4] =
            [|_| 0.0, |at| 6e4 * (at as f32).cos(), |_| f32::INFINITY, |_| f32::NAN];
        let outputs = litter.map(|litter| {
            let cells = waves(CELLS * LEN).into_iter().enumerate();
            let cells = cells.map(|(at, x)| if is_hidden(at / LEN) { litter(at) } else { x });
            program.state().set("cache", &Vec::from_iter(cells.map(f16::from_f32))).unwrap();
            bits(&mut program)
        });
        assert!(outputs[0].iter().all(|&bits| f32::from_bits(bits).is_normal()));
        assert!(outputs.iter().all(|it| *it == outputs[0]), "{device:?}, {queries} queries");
    }
}

#[test]
fn cutting_a_run_by_time_changes_no_bit() {
    let graph = Graph::new();
    let cache = graph.constant(&waves(2048 * 32), [2048, 1, 32]);
    let query = graph.input("x", F32, [1, 4, 32]);
    let mixed = query.attention(cache, cache, Attention::new()).reshape([4, 32]);
    graph.output("y", mixed.linear(cache.reshape([2048, 32])));

    let device = vulkan();
    let compile = |max_segment_ms| {
        let mut options = device.options().clone();
        options.max_segment_ms = max_segment_ms;
        let mut program =
            device.with_options(options).compile(&graph, &Weights::default()).unwrap();
        program.set("x", &waves(128)).unwrap();
        program
    };
    let mut whole = compile(f64::INFINITY);
    let expected = bits(&mut whole);
    assert!(whole.segment_times().is_empty());

    // The whole plan is estimated to just fit, which is too close for a first run.
    let plan: serde_json::Value = serde_json::from_str(&whole.plan().unwrap().to_json()).unwrap();
    let mut cut = compile(1.01 * plan["segments"][0]["estimated_ms"].as_f64().unwrap());
    assert_eq!(cut.plan().unwrap().segments(), 1);
    assert_eq!(bits(&mut cut), expected);
    assert!(cut.segment_times().len() > 1, "{:?}", cut.segment_times());
    (0..3).for_each(|_| assert_eq!(bits(&mut cut), expected));
}
