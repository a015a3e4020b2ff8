//! What would give plausible numbers by mistake is an error, or means what the user meant.

use vkgraph::DType::{Bool, F16, F32, I32};
use vkgraph::nn::{Module, Optimizer, load_checkpoint, save_checkpoint};
use vkgraph::{Attention, Device, Error, Graph, Limits, Options, Padding, Plan, Program};
use vkgraph::{Recurrence, Tensor, Weights};

use crate::devices::{both, cpu, vulkan};

fn compile(graph: &Graph, device: &Device) -> Program {
    device.compile(graph, &Weights::default()).unwrap()
}

#[test]
fn a_bool_mask_shows_the_keys_where_it_is_true() {
    let g = Graph::new();
    let scores = g.input("scores", F32, [3]);
    let flags = g.input("flags", Bool, [3]);
    let masks = [
        scores.gt(0.5),
        flags,
        !scores.le(0.5) & flags,
        scores.gt(0.5) * g.arange(3).lt(9),
        1.0 - scores.lt(0.5),
        scores.cast(F16).gt(0.5).roll([3]).pad([[1, 0]], Padding::Constant(0.0)).slice(0, 1..),
        g.concat(&[flags.slice(0, ..1), scores.slice(0, 1..).gt(0.5)], 0),
        scores.relu().floor().cast(Bool),
        flags.unsqueeze(0).triu(0),
    ];
    let (zeros, values) = (g.full([3, 1, 1], 0.0), g.constant(&[2.0_f32, 100.0, 4.0], [3, 1, 1]));
    let attend = |mask| zeros.slice(0, ..1).attention(zeros, values, Attention::new().mask(mask));
    g.output("y", g.concat(&masks.map(attend), 0));
    for device in both() {
        let mut program = compile(&g, &device);
        program.set("scores", &[1.0_f32, 0.0, 1.0]).unwrap();
        program.set("flags", &[true, false, true]).unwrap();
        program.compute().unwrap();
        assert_eq!(program.get::<f32>("y").unwrap(), [3.0; 9]);
    }
}

#[test]
fn comparisons_count_as_numbers_of_their_operands_type() {
    let g = Graph::new();
    let (x, ids) = (g.constant(&[-1.0_f32, 2.0, 3.0], [3]), g.arange(3));
    let types = [x.gt(0), x.gt(0) * x, x.gt(0).sum(0), ids.gt(0) + ids, x.gt(0).cast(F32)];
    assert_eq!(types.map(Tensor::dtype), [Bool, F32, F32, I32, F32]);
    g.output("flags", x.gt(0));
    g.output("count", x.gt(0).sum(0));
    for graph in [&g, &Graph::from_json(&g.to_json().unwrap()).unwrap()] {
        for device in both() {
            let mut program = compile(graph, &device);
            program.compute().unwrap();
            assert_eq!(program.get::<bool>("flags").unwrap(), [false, true, true]);
            assert_eq!(program.get::<f32>("flags").unwrap(), [0.0, 1.0, 1.0]);
            assert_eq!(program.get::<i32>("flags").unwrap(), [0, 1, 1]);
            assert_eq!(program.get::<f32>("count").unwrap(), [2.0]);
            assert!(program.get::<bool>("count").is_err());
        }
    }
    let _ = x & x.gt(0);
    assert!(g.check().unwrap_err().to_string().starts_with("and: it takes Bool, not F32"));
}

type Lookup = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;

/// Each takes a table `(5, 5)` and two ids.
const LOOKUPS: [(&str, Lookup); 12] = [
    ("get_rows", |table, ids| table.get_rows(ids)),
    ("take", |table, ids| table.take(1, ids)),
    ("take_along_rows", |table, ids| table.take_along_rows(ids.broadcast_to([5, 2]))),
    ("gather", |table, ids| table.gather(0, ids.unsqueeze(0))),
    ("index", |table, ids| table.index(&[ids.graph().arange(2), ids])),
    ("scatter", |table, ids| table.scatter(0, ids.unsqueeze(0), table)),
    ("scatter_add", |table, ids| table.scatter_add(1, ids.unsqueeze(0), table)),
    ("index_add", |table, ids| table.slice(0, ..2).index_add(ids, 5)),
    ("cross_entropy", |table, ids| table.slice(0, ..2).cross_entropy(ids)),
    ("expert_linear", |table, ids| {
        table.slice(0, ..1).unsqueeze(0).expert_linear(table.unsqueeze(1), ids.unsqueeze(0))
    }),
    ("set_rows", |table, ids| {
        let state = table.graph().state("state", F32, [5, 5]);
        state.set_rows(ids, table.slice(0, ..2));
        state
    }),
    ("sequences", |table, ids| {
        let x = table.slice(0, ..2).reshape([1, 2, 1, 5]);
        let start = Recurrence::new(table.broadcast_to([5, 1, 5, 5])).sequences(ids);
        x.gated_linear_attn(x, x, x, 1.0, start).0
    }),
];

#[test]
fn an_index_past_the_end_fails_the_run_and_names_the_line() {
    let devices = both();
    for ((op, lookup), is_computed) in LOOKUPS.iter().flat_map(|it| [(it, false), (it, true)]) {
        let g = Graph::new();
        let ids = g.input("ids", I32, [2]);
        g.output("y", lookup(g.full([5, 5], 1.0), if is_computed { ids + 0 } else { ids }));
        let loaded = Graph::from_json(&g.to_json().unwrap()).unwrap();
        let on_all = devices.iter().map(|device| (&g, device, "mistakes.rs:"));
        for (graph, device, place) in on_all.chain([(&loaded, &devices[0], "node ")]) {
            let mut program = compile(graph, device);
            assert_eq!(program.outputs().len(), 1);
            program.set("ids", &[4, -1]).unwrap();
            program.compute().unwrap();
            program.set("ids", &[0, 5]).unwrap();
            let Err(Error::Graph { op: named, message, location, bad_index: Some(5), .. }) =
                program.compute()
            else {
                panic!("{op} took the index 5");
            };
            assert_eq!((&*named, &*message), (*op, "the index 5 is past the end of 5 entries"));
            assert!(location.contains(place), "{location}");
            assert!(program.get::<f32>("y").is_err());
            // Only a run that has started can have harmed the state.
            program.set("ids", &[0, 1]).unwrap();
            assert_eq!(program.compute().is_ok(), !(is_computed && *op == "set_rows"), "{op}");
        }
    }
}

#[test]
fn many_indices_and_those_in_state_are_checked_too() {
    let g = Graph::new();
    let (table, state) = (g.full([5], 1.0), g.state("ids", I32, [10_000]));
    g.output("y", table.get_rows(state));
    let group = Device::group(&[cpu(), vulkan()]).unwrap().placed_for(&g, 0).unwrap();
    for device in both().into_iter().chain([group]) {
        let (mut program, mut ids) = (compile(&g, &device), vec![i32::MIN; 10_000]);
        for (last, message) in
            [(4, None), (5, Some("index 5 ")), (i32::MAX, Some("index 2147483647 "))]
        {
            ids[9_999] = last;
            program.state().set("ids", &ids).unwrap();
            let error = program.compute().err().map(|error| error.to_string());
            assert_eq!(error.is_some(), message.is_some(), "{error:?}");
            assert!(error.unwrap_or_default().contains(message.unwrap_or_default()));
        }
    }
}

#[test]
fn checks_of_inputs_and_of_top_k_cost_no_dispatch() {
    let dispatches = |is_checked: bool| {
        let g = Graph::new();
        let (table, ids) = (g.input("table", F32, [8, 8]), g.input("ids", I32, [8, 2]));
        let build = || table.get_rows(ids) + table.get_rows(ids.ge(0).select(table.top_k(2).1, -1));
        g.output("y", if is_checked { build() } else { g.without_index_checks(build) });
        let plan = Plan::new(&g, &Limits::default(), &Options::default()).unwrap();
        (plan.dispatches(), plan.arena_bytes())
    };
    assert_eq!(dispatches(true), dispatches(false));
}

fn training<'g>(graph: &'g Graph, optimizer: &Optimizer) -> Module<'g> {
    let net = Module::new(graph);
    let hidden = net.at("hidden").linear(graph.input("x", F32, [3, 2]), 2);
    let y = net.at("norm").batch_norm(hidden, 0.1, 1e-5);
    graph.output("norm", optimizer.minimize(&net, y.mse_loss(graph.full([3, 2], 0.5)), 0.1));
    net
}

#[test]
fn parameters_without_values_are_an_error() {
    let graph = Graph::new();
    let net = training(&graph, &Optimizer::adamw());
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = folder.path().join("checkpoint.safetensors");
    for graph in [&graph, &Graph::from_json(&graph.to_json().unwrap()).unwrap()] {
        let mut program = compile(graph, &cpu());
        let state = program.state().clone();
        program.set("x", &[1.0_f32, 2.0, 3.0, 5.0, 8.0, 13.0]).unwrap();
        let mut lacks = |name: &str| match program.compute() {
            Ok(()) => false,
            Err(error) => error.to_string().starts_with(&format!("parameter \"{name}")),
        };
        assert!(lacks("hidden."));
        net.at("hidden").initialize(&state, 0).unwrap();
        assert!(lacks("norm."));
        net.initialize(&state, 0).unwrap();
        save_checkpoint(&state, &checkpoint).unwrap();
        state.reset().unwrap();
        assert!(lacks("hidden."));
        load_checkpoint(&state, &checkpoint).unwrap();
        program.compute().unwrap();
    }
}

#[test]
fn a_batch_with_nan_is_skipped_and_counted() {
    let batches = [[1.0, 2.0, 3.0, 5.0, 8.0, 13.0], [2.0, 0.0, -1.0, 4.0, 1.0, 1.0_f32]];
    let optimizers = [Optimizer::adamw(), Optimizer::sgd(0.9).clip_norm(1.0).accumulate(2)];
    for ((optimizer, period), device) in optimizers.iter().zip([1, 2]).zip(both()) {
        let graph = Graph::new();
        let net = training(&graph, optimizer);
        let train = |bad_runs: usize| {
            let mut program = compile(&graph, &device);
            net.initialize(program.state(), 0).unwrap();
            let good = batches.iter().flat_map(|batch| vec![*batch; period]);
            let runs: Vec<_> =
                good.clone().chain(vec![[f32::NAN; 6]; bad_runs]).chain(good).collect();
            for batch in runs {
                program.set("x", &batch).unwrap();
                program.compute().unwrap();
                assert_eq!(program.get::<f32>("norm").unwrap()[0].is_nan(), batch[0].is_nan());
            }
            let state = program.state();
            let model = ["hidden.weight", "norm.bias", "norm.running_mean", "norm.running_var"];
            let skips = state.get::<i32>("optimizer_skips").unwrap()[0];
            (model.map(|name| state.get::<f32>(name).unwrap()), skips)
        };
        let ((clean, none), (after_nan, skips)) = (train(0), train(2 * period));
        assert_eq!((after_nan, none, skips), (clean, 0, 2));
    }
}
