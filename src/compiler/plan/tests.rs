//! Snapshots show only kernels with one variant. Plans of real sizes are checked by their bounds.

use std::fmt::Write;

use insta::assert_snapshot;
use proptest::prelude::*;

use super::memory::{Placer, Places, Tensors};
use super::order::MAX_LEAD_BYTES;
use super::verify::verify_data_flow;
use super::*;
use crate::dtype::DType::{F16, F32, I32, Q4_0};
use crate::dtype::{Shape, planar};
use crate::error::Error;
use crate::graph::{Attention, Tensor};

const MIB: u64 = 1 << 20;

fn plan_with(limits: &Limits, options: &Options, build: impl FnOnce(&Graph)) -> Plan {
    let graph = Graph::new();
    build(&graph);
    Plan::new(&graph, limits, options).unwrap()
}

fn unfused() -> Options {
    Options { fusion: false, ..Options::default() }
}

/// With a dispatch for each op.
fn plan(build: impl FnOnce(&Graph)) -> Plan {
    plan_with(&Limits::default(), &unfused(), build)
}

fn input<'g>(g: &'g Graph, name: &str, shape: impl Into<Shape>) -> Tensor<'g> {
    g.input(name, F32, shape)
}

/// Each dispatch's functions, and the bytes that it reads and writes. A `|` marks one that runs
/// beside the one above.
fn listing(plan: &Plan) -> String {
    let memory = |Binding { place, bytes, .. }: &Binding| match *place {
        Place::Buffer(index) => format!("{:?}[{bytes:?}]", plan.buffers[index].kind).to_lowercase(),
        Place::Weight(index) => format!("{}[{bytes:?}]", plan.weights[index].info.name),
        Place::State(index) => format!("{}[{bytes:?}]", plan.state[index].info.name),
    };
    let mut text = String::new();
    for segment in &plan.segments {
        text += "segment\n";
        for (index, dispatch) in plan.dispatches[segment.dispatches.clone()].iter().enumerate() {
            let mark = if index == 0 || dispatch.barrier { '-' } else { '|' };
            let (work, _location) = dispatch.label.rsplit_once(" at ").unwrap();
            let (_kernel, work) = work.split_once(' ').unwrap();
            let [reads, writes] = [false, true].map(|writes| {
                let bindings = dispatch.bindings.iter().filter(|binding| binding.writes == writes);
                bindings.map(memory).collect::<Vec<_>>().join(" ")
            });
            writeln!(text, "  {mark} {work}: {reads} -> {writes}").unwrap();
        }
    }
    text
}

/// Two branches that are built one after the other, and joined.
fn diamond(g: &Graph) {
    let x = input(g, "x", [64]);
    g.output("y", x.sin().exp() + x.cos().tanh());
}

fn chain(g: &Graph, len: usize) {
    g.output("y", (0..len).fold(input(g, "x", [64]), |x, _| x.sin()));
}

#[test]
fn independent_nodes_share_their_barriers() {
    let plan = plan(diamond);
    assert_eq!((plan.dispatches(), plan.barriers()), (5, 2));
    assert_snapshot!(listing(&plan));
}

#[test]
fn a_chain_takes_turns_on_two_places() {
    assert_snapshot!(listing(&plan(|g| chain(g, 5))));
    assert_eq!(plan(|g| chain(g, 500)).arena_bytes(), 2 * 256);
}

#[test]
fn memory_is_kept_until_its_last_reader() {
    assert_snapshot!(listing(&plan(|g| {
        let residual = input(g, "x", [64]).exp();
        g.output("y", (residual.sin().cos().tanh() + residual).abs().sqrt());
    })));
}

#[test]
fn a_result_that_is_needed_late_is_made_late() {
    let plan = plan(|g| {
        let terms: Vec<_> = (0..100).map(|i| input(g, &format!("x{i}"), [64]).exp()).collect();
        g.output("y", terms.into_iter().reduce(|sum, term| sum + term).unwrap());
    });
    assert_eq!(plan.barriers(), 99);
    assert!(plan.arena_bytes() <= 4 * 256, "{}", plan.arena_bytes());
}

/// Every branch could run in the first waves, and would if barriers were all that counted.
#[test]
fn a_wide_graph_does_not_hold_all_its_branches_at_once() {
    const BRANCH_BYTES: u64 = 16 * MIB;
    let plan = plan(|g| {
        let row = input(g, "row", [2048]);
        for branch in 0..100 {
            let table = input(g, &format!("column{branch}"), [2048, 1]) * row;
            g.output(&format!("y{branch}"), table.softmax().max(-1));
        }
    });
    assert!(plan.arena_bytes() <= MAX_LEAD_BYTES + 2 * BRANCH_BYTES, "{}", plan.arena_bytes());
    assert!(plan.barriers() < 200, "branches no longer overlap: {}", plan.barriers());
}

#[test]
fn only_overlapping_views_of_state_need_barriers() {
    let listings = [("disjoint", 2..4), ("overlapping", 1..3)].map(|(title, written)| {
        let plan = plan(|g| {
            let state = g.state("state", F32, [4, 64]);
            g.output("before", state.slice(0, ..2).sin());
            state.slice(0, written).assign(input(g, "x", [64]));
            g.output("after", state.slice(0, ..2).cos());
        });
        format!("{title}: {} barriers\n{}", plan.barriers(), listing(&plan))
    });
    assert_snapshot!(listings.concat());
}

#[test]
fn segments_are_bounded_by_count() {
    let options = Options { max_segment_dispatches: 2, ..unfused() };
    assert_snapshot!(listing(&plan_with(&Limits::default(), &options, diamond)));
}

#[track_caller]
fn assert_bounded_in_time(plan: &Plan, limits: &Limits, most_ms: f64) {
    for segment in &plan.segments {
        let costs = plan.dispatches[segment.dispatches.clone()].iter().map(|each| each.cost);
        let (flops, bytes) =
            costs.fold((0.0, 0.0), |(f, b), cost| (f + cost.flops, b + cost.bytes));
        let seconds = f64::max(flops / limits.flops_per_second, bytes / limits.bytes_per_second);
        assert!(1e3 * seconds <= most_ms * (1.0 + 1e-9), "{seconds} s in {segment:?}");
    }
}

fn total_flops(plan: &Plan) -> f64 {
    plan.dispatches.iter().map(|dispatch| dispatch.cost.flops).sum()
}

/// Each launch's dispatches take its workgroups in turn. Returns the number of launches.
#[track_caller]
fn count_launches(plan: &Plan) -> usize {
    let mut next = 0;
    for Dispatch { groups, .. } in &plan.dispatches {
        assert!(!groups.is_empty() && [0, next].contains(&groups.start), "{groups:?} after {next}");
        next = groups.end;
    }
    plan.dispatches.iter().filter(|dispatch| dispatch.groups.start == 0).count()
}

#[test]
fn a_hundred_large_products_are_bounded_in_time() {
    let limits = Limits { flops_per_second: 1e13, ..Limits::default() };
    let plan = plan_with(&limits, &Options::default(), |g| {
        let weight = g.weight(&TensorInfo::new("weight", F16, [4096, 4096]));
        g.output("y", (0..100).fold(input(g, "x", [4096, 4096]), |x, _| x.linear(weight)));
    });
    assert_bounded_in_time(&plan, &limits, 100.0);
    assert!(total_flops(&plan) >= 100.0 * 2.0 * 4096_f64.powi(3));
    assert!(plan.segments() <= 50, "{} segments", plan.segments());
}

#[test]
fn one_long_attention_is_split_in_time() {
    let limits = Limits { max_binding_bytes: 1 << 30, ..Limits::default() };
    let plan = plan_with(&limits, &Options::default(), |g| {
        let [keys, values] = ["keys", "values"].map(|name| g.state(name, F16, [131_072, 8, 128]));
        g.output("y", input(g, "x", [512, 32, 128]).attention(keys, values, Attention::new()));
    });
    assert_eq!(count_launches(&plan), 1);
    assert_bounded_in_time(&plan, &limits, 100.0);
    assert!((total_flops(&plan) / (4.0 * 512.0 * 32.0 * 128.0 * 131_072.0) - 1.0).abs() < 1e-9);
}

#[test]
fn a_tensor_over_the_binding_limit_is_split() {
    let limits = Limits { max_binding_bytes: 1024, ..Limits::default() };
    assert_snapshot!(listing(&plan_with(&limits, &Options::default(), |g| {
        g.output("y", input(g, "x", [8, 64]).exp().softmax());
    })));
}

#[test]
fn weights_beyond_4_gib_are_read_whole_in_pieces() {
    let table = TensorInfo::new("table", Q4_0, [1 << 21, 4096]);
    let experts = TensorInfo { shape: [512, 4096, 4096].into(), ..table.clone() };
    type Read = for<'g> fn(&'g Graph, Tensor<'g>) -> Tensor<'g>;
    let uses: [(_, Read); 3] = [
        (&table, |g, table| input(g, "x", [1, 4096]).linear(table)),
        (&table, |g, table| table.get_rows(g.input("ids", I32, [3]))),
        (&experts, |g, experts| {
            input(g, "x", [1, 1, 4096]).expert_linear(experts, g.input("ids", I32, [1, 2]))
        }),
    ];
    for (info, read) in uses {
        let plan = plan(|g| g.output("y", read(g, g.weight(info))));
        let bindings = plan.dispatches.iter().flat_map(|dispatch| &dispatch.bindings);
        let pieces = bindings.filter_map(|Binding { place, bytes, .. }| {
            let Place::Weight(shard) = *place else { return None };
            Some(plan.weights[shard].start + bytes.start..plan.weights[shard].start + bytes.end)
        });
        let mut pieces: Vec<_> = pieces.collect();
        assert!(plan.weights.iter().all(|shard| shard.bytes() <= 1024 * MIB));
        pieces.sort_by_key(|bytes| bytes.start);
        let covered = pieces.iter().fold(0, |covered, bytes| {
            assert!(bytes.start <= covered && bytes.end - bytes.start <= 128 * MIB, "{bytes:?}");
            covered.max(bytes.end)
        });
        assert!(covered > 1 << 32 && covered == planar::tensor_bytes(info));
    }
}

#[test]
fn the_arena_spreads_over_buffers_and_so_does_a_tensor() {
    let limits = Limits { max_buffer_bytes: 512, ..Limits::default() };
    let plan = plan_with(&limits, &unfused(), diamond);
    let arenas = plan.buffers.iter().filter(|buffer| buffer.kind == BufferKind::Arena);
    assert_eq!(arenas.map(|buffer| buffer.bytes).collect::<Vec<_>>(), [512, 512]);

    let plan = plan_with(&limits, &unfused(), |g| g.output("y", g.full([129], 1.0)));
    assert_eq!(plan.buffers.iter().map(|buffer| buffer.bytes).collect::<Vec<_>>(), [512, 256]);
    assert_eq!((plan.dispatches(), plan.barriers()), (2, 0));
}

#[test]
fn what_cannot_be_split_is_refused() {
    type Build = fn(&Graph) -> Tensor<'_>;
    let cases: [(&str, Build, &str); 5] = [
        (
            "max_binding_bytes=1024",
            |g| input(g, "x", [2, 257]).softmax(),
            "(1, 257) cannot be split further, and does not fit in a binding of 1024 bytes",
        ),
        (
            "max_buffer_bytes=1024",
            |g| input(g, "x", [300]).reshape([3, 100]).softmax(),
            "lies across two buffers of 1024 bytes",
        ),
        (
            "max_binding_bytes=32768",
            |g| g.input("x", F16, [16_000]).top_k(8000).0,
            "needs scratch that does not fit in a binding of 32768 bytes",
        ),
        ("", |g| g.full([1 << 46], 1.0), "takes over 65536 bindings"),
        ("", |g| input(g, "x", [1 << 46]).slice(0, ..1).exp(), "cannot be divided among buffers"),
    ];
    for (list, build, reason) in cases {
        let (graph, limits) = (Graph::new(), Limits::default().lowered(list).unwrap());
        graph.output("y", build(&graph));
        let error = Plan::new(&graph, &limits, &Options::default()).unwrap_err();
        assert!(matches!(&error, Error::Unsupported(text) if text.contains(reason)), "{error}");
    }
}

/// The last round of a long row's tournament also binds the positions of the earlier ones.
#[test]
fn an_epilogue_leaves_a_long_top_k_the_bindings_that_it_needs() {
    for arguments in 1..8 {
        let plan = plan_with(&Limits::default(), &Options::default(), |g| {
            let terms: Vec<_> = (0..arguments).map(|i| input(g, &format!("b{i}"), [4])).collect();
            let (values, _) = input(g, "x", [100_000]).top_k(4);
            g.output("y", terms.into_iter().fold(values, |sum, term| sum + term));
        });
        let is_fused = plan.fusions().any(|(rule, _)| rule == "elementwise_epilogue");
        assert!(is_fused || arguments > 4, "{plan}");
    }
}

/// Lowering repeats the launches of equal nodes only if one place in the code built them.
#[test]
fn repeated_layers_get_the_plan_of_layers_that_are_spelled_out() {
    #[track_caller]
    fn layer<'g>(x: Tensor<'g>, number: usize) -> Tensor<'g> {
        let (g, tokens) = (x.graph(), x.extent(0));
        let matrices = g.weight(&TensorInfo::new("matrices", Q4_0, [8, 1024, 1024]));
        let gate = matrices.slice(0, number..=number).reshape([1024, 1024]);
        let up = g.weight(&TensorInfo::new(format!("up{number}"), Q4_0, [1024, 1024]));
        let normed = x.rms_norm(1e-5);
        let queries = (normed.linear(gate).softmax() * normed.linear(up)).reshape([tokens, 16, 64]);
        let cache = g.state("cache", F16, [4096, 16, 64]).slice(0, 1000 * number..).slice(0, ..512);
        cache.slice(0, ..tokens).assign(queries);
        let attended = queries.attention(cache, cache, Attention::new()).reshape([tokens, 1024]);
        let ramp = g.arange(9000).slice(0, 1024 * number..).slice(0, ..1024);
        let shifted = g.state("shifts", F32, [9000]).slice(0, 384 * number..).slice(0, ..1024);
        attended * ramp + shifted
    }
    let with_matrices = Limits {
        subgroup_size: Some(32),
        f16: true,
        coopmat: Some(16),
        max_workgroup_size: 1024,
        max_shared_bytes: 49_152,
        compute_units: 128,
        ..Limits::default()
    };
    for limits in [Limits::default(), with_matrices] {
        for (tokens, options) in
            [(1, Options::default()), (80, Options::default()), (80, unfused())]
        {
            let x = |g| input(g, "x", [tokens, 1024]);
            let (looped, spelled) = (Graph::new(), Graph::new());
            let mut y = x(&looped);
            for number in 0..4 {
                y = layer(y, number);
            }
            looped.output("y", y);
            spelled.output("y", layer(layer(layer(layer(x(&spelled), 0), 1), 2), 3));
            let [looped, spelled] = [&looped, &spelled].map(|graph| {
                let mut plan = Plan::new(graph, &limits, &options).unwrap();
                for Dispatch { label, .. } in &mut plan.dispatches {
                    *label = label.rsplit_once(" at ").unwrap().0.into();
                }
                format!("{plan:?}")
            });
            assert!(looped == spelled, "{tokens} tokens, {limits:?}, {options:?}");
        }
    }
}

#[test]
fn a_graph_with_no_work_has_an_empty_plan() {
    let plan = plan(|g| _ = input(g, "x", [3]).exp());
    assert_eq!((plan.dispatches(), plan.barriers(), plan.segments()), (0, 0, 0));
    assert_eq!(plan.inputs.len(), 1);
}

proptest! {
    #[test]
    fn grids_cover_the_work_within_the_limit(len in 1..20_000_000_usize, most in 1..40_u32) {
        let fill = |g: &Graph| g.output("y", g.full([len], 1.0));
        let groups = plan(fill).dispatches.last().unwrap().groups.end;
        let limits = Limits { max_workgroups: most, ..Limits::default() };
        prop_assume!(groups <= 100 * most.pow(3));
        let plan = plan_with(&limits, &unfused(), fill);
        prop_assert_eq!(count_launches(&plan), 1);
        prop_assert_eq!(plan.dispatches(), groups.div_ceil(most.pow(3)) as usize);
        prop_assert_eq!(plan.dispatches.last().unwrap().groups.end, groups);
        for Dispatch { grid, groups, .. } in &plan.dispatches {
            let launched = grid.iter().product::<u32>() as usize;
            prop_assert!(grid.iter().all(|&extent| extent <= most));
            prop_assert!((groups.len()..2 * groups.len()).contains(&launched), "{:?}", grid);
        }
    }

    /// `Plan::new` verifies the data flow and the barriers. This shows that none is spare.
    #[test]
    fn random_graphs_need_each_of_their_barriers(
        steps in prop::collection::vec((0..5, 0..64_usize, 0..64_usize), 1..40),
        fusion: bool,
    ) {
        let options = Options { fusion, max_segment_dispatches: 16, ..Options::default() };
        let mut plan = plan_with(&Limits::default(), &options, |g| {
            let state = g.state("state", F32, [8, 48]);
            let window = |at: usize| state.slice(0, at % 7..at % 7 + 2);
            let mut made = vec![input(g, "x", [2, 48]), window(0), window(5)];
            for &(kind, a, b) in &steps {
                let [x, y] = [a, b].map(|back| made[made.len() - 1 - back % made.len()]);
                match kind {
                    0 => made.push(x * y),
                    1 => made.push(x.softmax() - y.max(0)),
                    2 => made.push(g.concat(&[x.slice(1, ..7), y.slice(1, 7..)], 1)),
                    3 => made.push(window(b) + x),
                    _ => window(b).assign(x),
                }
            }
            g.output("y", made[made.len() - 1]);
        });
        for index in 0..plan.dispatches() {
            if std::mem::take(&mut plan.dispatches[index].barrier) {
                prop_assert!(plan.verify(&Limits::default()).is_err(), "{}", listing(&plan));
                plan.dispatches[index].barrier = true;
            }
        }
    }
}

#[track_caller]
fn assert_rejected(verdict: Result<()>, fault: &str) {
    let is_named = matches!(&verdict, Err(Error::Internal(message)) if message.contains(fault));
    assert!(is_named, "expected {fault:?}, got {verdict:?}");
}

#[test]
fn the_verifier_rejects_corrupted_plans() {
    fn written(plan: &mut Plan, dispatch: usize) -> &mut Binding {
        plan.dispatches[dispatch].bindings.iter_mut().find(|binding| binding.writes).unwrap()
    }
    type Corruption = fn(&mut Plan);
    let corruptions: [(&str, Corruption); 14] = [
        ("a barrier is missing", |plan| plan.dispatches[2].barrier = false),
        ("a barrier is missing", |plan| *written(plan, 1) = written(plan, 0).clone()),
        ("too large a grid", |plan| plan.dispatches[0].grid[1] = 65_536),
        ("too small a grid", |plan| plan.dispatches[0].groups.end += 1),
        ("too many bindings", |plan| {
            plan.dispatches[0].bindings = vec![written(plan, 0).clone(); 9];
        }),
        ("does not match its pipeline", |plan| _ = plan.dispatches[0].bindings.pop()),
        ("outside its memory", |plan| written(plan, 0).bytes.end += MIB),
        ("outside its memory", |plan| written(plan, 0).place = Place::State(0)),
        ("too large a binding", |plan| {
            plan.buffers.iter_mut().for_each(|buffer| buffer.bytes = 256 * MIB);
            written(plan, 0).bytes = 0..256 * MIB;
        }),
        ("misaligned", |plan| written(plan, 0).bytes.start += 16),
        ("writes a weight", |plan| {
            plan.weights =
                shards(&TensorInfo::new("weight", F32, [1024]), &Limits::default()).into_vec();
            written(plan, 0).place = Place::Weight(0);
        }),
        ("does not follow", |plan| plan.segments[0].dispatches.start = 1),
        ("in no segment", |plan| plan.segments[0].dispatches.end -= 1),
        ("dispatches that do not exist", |plan| plan.segments[0].dispatches.end += 1),
    ];
    let sound = plan(diamond);
    for (fault, corrupt) in corruptions {
        let mut plan = sound.clone();
        corrupt(&mut plan);
        assert_rejected(plan.verify(&Limits::default()), fault);
    }
}

/// The verdict on a schedule in program order, after `corrupt` has changed that order or the places.
fn data_flow(build: fn(&Graph), corrupt: fn(&mut [usize], &mut Places)) -> Result<()> {
    let (graph, limits, options) = (Graph::new(), &Limits::default(), &unfused());
    build(&graph);
    let ir = graph.with_ir(crate::compiler::fused::unfused)?;
    let Lowered { launches, scratch, .. } = &lower::lower(&ir, limits, options)?;
    let tensors = &Tensors::new(&ir, scratch, limits);
    let mut order: Vec<usize> = (0..launches.len()).collect();
    let placer = Placer { tensors, launches, waves: &order, limits, options };
    let mut places = placer.place(&ir, Vec::new(), &mut Plan::default())?;
    corrupt(&mut order, &mut places);
    verify_data_flow(launches, &order, tensors, &places)
}

#[test]
fn the_verifier_rejects_a_changed_data_flow() {
    let read_then_write: fn(&Graph) = |g| {
        let state = g.state("state", F32, [64]);
        g.output("y", state.exp());
        state.assign(input(g, "x", [64]));
    };
    // Tensors are numbered as they are built: x, sin, exp, cos, tanh, the sum.
    data_flow(diamond, |_, _| {}).unwrap();
    data_flow(read_then_write, |_, _| {}).unwrap();
    let stale = "finds other data";
    assert_rejected(data_flow(diamond, |order, _| order.swap(0, 1)), stale);
    assert_rejected(data_flow(read_then_write, |order, _| order.swap(0, 1)), stale);
    assert_rejected(data_flow(diamond, |_, places| places.0[3] = places.0[2]), stale);
    let in_place = data_flow(|g| chain(g, 3), |_, places| places.0[2] = places.0[1]);
    assert_rejected(in_place, "writes over another of its tensors");
}
