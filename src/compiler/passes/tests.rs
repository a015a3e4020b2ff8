//! What each rule makes of a graph, and what it must leave alone. `backend-ops` checks the values.

use std::fmt::Write;

use insta::assert_snapshot;

use super::{fuse, inline, simplify};
use crate::compiler::fused::{Fused, Ir, Node, Tail, unfused};
use crate::dtype::DType::{F16, F32, I32, Q8_0};
use crate::dtype::{Shape, TensorInfo};
use crate::graph::expr::{Step, StepId};
use crate::graph::ir::{Operand, Role, Value};
use crate::graph::prim::Op;
use crate::graph::{Graph, Pairing, Tensor};

/// A line for each node that computes. `%2.1` is node 2's second output, and `x[0, 1]+4` is a view
/// with these strides and this offset.
fn listing(ir: &Ir) -> String {
    let name = |Value { node: id, output }| match ir.get(id).map(Node::leaf) {
        None => "iota".to_owned(),
        Some(Some(leaf)) => leaf.tensor_name().map_or(ir[id].op.name(), |name| name).to_owned(),
        Some(None) => {
            let number =
                ir.nodes().filter(|(other, node)| *other < id && node.leaf().is_none()).count();
            format!("%{number}{}", if output == 0 { "" } else { ".1" })
        }
    };
    let view = |Operand { value, layout, .. }: &Operand| {
        let mut text = name(*value);
        if !layout.is_contiguous()
            || !value.has_node()
            || layout.shape.elements() != ir.value_type(*value).shape.elements()
        {
            write!(text, "{:?}+{}", layout.strides, layout.offset).unwrap();
        }
        text.trim_end_matches("+0").to_owned()
    };
    let mut text = String::new();
    for (id, node) in ir.nodes().filter(|(_, node)| node.leaf().is_none()) {
        let mut result = op_name(&node.op);
        let is_in_formula = |role: Role| {
            matches!(role, Role::Arg(_) | Role::Table(_))
                || node.op.prologue.is_some() && role.gives_x()
        };
        if node.op.prologue.is_some() {
            let map = inline::map_of_x(node);
            write!(result, " X={}", formula(&map, map.op.epilogue.last(), &view)).unwrap();
        }
        let operands = node.inputs.iter().filter(|(role, _)| !is_in_formula(*role));
        let operands = operands.map(|(role, operand)| format!(" {role:?}={}", view(operand)));
        result.extend(operands);
        if node.op.is_elementwise() || node.op.epilogue.steps.len() > 1 {
            write!(result, " => {}", formula(node, node.op.epilogue.last(), &view)).unwrap();
        }
        let (value, of) = (name(Value::first(id)), node.output());
        writeln!(text, "  {value} {}{} = {result}", of.dtype, of.shape).unwrap();
    }
    let outputs =
        ir.own_outputs().iter().map(|(port, value)| format!("  {port} = {}\n", name(*value)));
    text + &outputs.collect::<String>()
}

fn op_name(op: &Fused) -> String {
    let norm = |eps: Option<_>| eps.map_or(String::new(), |eps| format!("+norm({eps:?})"));
    let tail = match op.tail {
        Some(Tail::Rope(rope)) => format!("{}+rope({})", norm(rope.norm), rope.head_len),
        Some(Tail::Routing(routing)) => format!("({:?}, {:?})", routing.score, routing.weighting),
        Some(Tail::Sinkhorn { .. }) | None => String::new(),
    };
    format!("{}{}{tail}", op.name(), norm(op.norm))
}

fn formula(node: &Node, step: StepId, view: &dyn Fn(&Operand) -> String) -> String {
    match node.op.epilogue.step(step) {
        Step::Result(result) => format!("r{result}"),
        Step::Arg(arg) => view(&node[Role::Arg(*arg)]),
        Step::Float(value) => format!("{value:?}"),
        Step::Lookup { table, id, start } => {
            let [id, start] = [id, start].map(|step| formula(node, *step, view));
            format!("{}<{id} from {start}>", view(&node[Role::Table(*table)]))
        }
        Step::Total { reduction, of, .. } => {
            format!("Row{reduction:?}({})", formula(node, *of, view))
        }
        Step::Store { .. } => unreachable!("only lowering joins writes"),
        Step::Int(value) => value.to_string(),
        Step::Cast(dtype, x) => format!("{dtype}({})", formula(node, *x, view)),
        Step::Apply(func, args) => {
            let args: Vec<_> = args.iter().map(|&arg| formula(node, arg, view)).collect();
            format!("{func:?}({})", args.join(", "))
        }
    }
}

fn simplified(build: impl FnOnce(&Graph)) -> Ir {
    let graph = Graph::new();
    build(&graph);
    simplify(graph.with_ir(unfused).unwrap())
}

/// `fires` says whether a rule whose name starts with `rule` must match, or none may.
fn case(rule: &str, fires: bool, title: &str, build: impl FnOnce(&Graph)) -> String {
    let mut ir = simplified(build);
    let sites = fuse(&mut ir, &|_| true);
    let text = format!("{title} {sites:?}\n{}\n", listing(&ir));
    assert_eq!(sites.keys().any(|name| name.starts_with(rule)), fires, "{rule}: {text}");
    text
}

fn fires(rule: &str, title: &str, build: impl FnOnce(&Graph)) -> String {
    case(rule, true, title, build)
}

fn declines(rule: &str, title: &str, build: impl FnOnce(&Graph)) -> String {
    case(rule, false, &format!("not if {title}"), build)
}

fn input<'g>(g: &'g Graph, name: &str, shape: impl Into<Shape>) -> Tensor<'g> {
    g.input(name, F32, shape)
}

/// Two rows of 8.
fn x(g: &Graph) -> Tensor<'_> {
    input(g, "x", [2, 8])
}

fn state(g: &Graph) -> Tensor<'_> {
    g.state("state", F32, [2, 8])
}

fn project<'g>(x: Tensor<'g>, name: &str) -> Tensor<'g> {
    x.linear(x.graph().weight(&TensorInfo::new(name, F16, [8, x.extent(-1)])))
}

fn normed(x: Tensor<'_>) -> Tensor<'_> {
    x.rms_norm(0.5) * input(x.graph(), "gain", [x.extent(-1)])
}

fn rotated(heads: Tensor<'_>) -> Tensor<'_> {
    let [cos, sin] = ["cos", "sin"].map(|name| input(heads.graph(), name, [2]));
    heads.rotate_pairs(cos, sin, Pairing::Halves)
}

fn y(tensor: Tensor<'_>) {
    tensor.graph().output("y", tensor);
}

fn also(tensor: Tensor<'_>) -> Tensor<'_> {
    tensor.graph().output("also", tensor);
    tensor
}

#[test]
fn dead_nodes_go_but_inputs_and_state_writes_stay() {
    let ir = simplified(|g| {
        let _ = project(input(g, "unused", [2, 8]), "unused").exp();
        state(g).assign(x(g).sin());
        y(x(g).cos());
    });
    let leaves = ir.nodes().filter(|(_, node)| node.leaf().is_some());
    let names: Vec<_> = leaves.map(|(_, node)| node.op.name()).collect();
    assert_eq!(names, ["input", "state", "input"]);
    assert_snapshot!(listing(&ir));
}

#[test]
fn equal_nodes_merge_unless_views_parameters_or_state_differ() {
    assert_snapshot!(listing(&simplified(|g| {
        let constant = || g.constant(&[1.0_f32, 2.0], [2, 1]);
        g.output("a", (x(g) * constant()).softmax());
        g.output("same_as_a", (x(g) * constant()).softmax());
        g.output("views", x(g).slice(0, ..1).exp() + x(g).slice(0, 1..).exp());
        g.output("eps", x(g).rms_norm(0.5) + x(g).rms_norm(0.25));
        g.output("zeros", x(g) * 0.0 + x(g) * -0.0);
        let before = state(g).exp();
        state(g).assign(x(g));
        g.output("versions", before + state(g).exp());
    })));
}

#[test]
fn chains() {
    let rule = "elementwise_chain";
    let cases = [
        fires(rule, "a shared step and argument", |g| {
            let wave = (x(g) * input(g, "a", [8])).sin();
            y(x(g) - wave * wave);
        }),
        fires(rule, "through a reshape", |g| y(x(g).exp().reshape([4, 4]) / input(g, "b", [4]))),
        fires(rule, "a store that rounded", |g| y(x(g).cast(F16).cast(F32) * 3.0)),
        fires(rule, "integers", |g| y((x(g).cast(I32) + g.arange(8)) * 0.5)),
        fires(rule, "ending in copies", |g| y((x(g) + 1.0).contiguous().cast(F16))),
        fires(rule, "only copies", |g| y(x(g).transpose(0, 1).contiguous().contiguous())),
        declines(rule, "a step is an output", |g| y(also(x(g).exp()) + 1.0)),
        declines(rule, "a step has another reader", |g| y(x(g).exp() + x(g).exp().sum(-1))),
        declines(rule, "a step is broadcast", |g| y(input(g, "a", [8]).exp() + x(g))),
        declines(rule, "a step is transposed", |g| y(x(g).exp().transpose(0, 1) + 1.0)),
        declines(rule, "a part of a step is read", |g| y(x(g).exp().slice(0, 1..) + 1.0)),
        declines(rule, "a step is read through two views", |g| {
            let square = x(g).exp().reshape([4, 4]);
            y(square + square.transpose(0, 1));
        }),
        declines(rule, "a step is also the row ids", |g| {
            let ids = g.input("ids", I32, [2]) + 1;
            g.state("state", I32, [4]).set_rows(ids, ids);
        }),
    ];
    assert_snapshot!(cases.concat());
}

#[test]
fn views_lookups_and_short_sums() {
    fn long(x: Tensor<'_>) -> Tensor<'_> {
        (0..13).fold(x, |x, _| x.sin())
    }
    fn ids(g: &Graph) -> Tensor<'_> {
        g.input("ids", I32, [3])
    }
    let [view, lookup, sum] = ["elementwise_view", "elementwise_lookup", "elementwise_sum"];
    let cases = [
        fires(view, "broadcast", |g| y(input(g, "a", [8]).exp() * x(g))),
        fires(view, "transposed", |g| y((x(g) + input(g, "a", [8])).transpose(0, 1).exp())),
        fires(view, "two parts, rounded", |g| {
            let [a, b] = x(g).cast(F16).chunk(-1);
            y(a * b);
        }),
        fires(view, "into an epilogue", |g| y(x(g).softmax() * input(g, "a", [8]).exp())),
        declines(view, "it is an output", |g| y(also(input(g, "a", [8]).exp()) * x(g))),
        declines(view, "a dear value would be computed often", |g| {
            y(long(input(g, "a", [8])) * input(g, "z", [1 << 20, 8]));
        }),
        declines(view, "strides cannot express it", |g| {
            y((x(g) + input(g, "a", [8])).reshape([16]).slice(0, 3..13).exp());
        }),
        fires(lookup, "an expert's bias", |g| {
            y(experts(g, "ids") + input(g, "bias", [5, 4]).get_rows(g.input("ids", I32, [2, 3])));
        }),
        fires(lookup, "computed ids", |g| y(x(g).roll([3]))),
        declines(lookup, "the ids are an output", |g| y(x(g).get_rows(also(ids(g) + 1)))),
        declines(lookup, "the entries are long", |g| {
            y(input(g, "table", [2, 1 << 16]).get_rows(ids(g) + 1));
        }),
        declines(lookup, "the table is quantized", |g| {
            y(g.input("table", Q8_0, [2, 32]).get_rows(ids(g)).transpose(0, 1).exp());
        }),
        fires(sum, "of products", |g| y((x(g) * input(g, "a", [2, 1])).sum(0).tanh())),
        declines(sum, "it is long", |g| y(x(g).reshape([16]).sum(0))),
        declines("elementwise", "blocks would not be rounded", |g| {
            y(input(g, "z", [32]).cast(Q8_0).cast(F32));
        }),
    ];
    assert_snapshot!(cases.concat());
}

#[test]
fn work_on_rows() {
    let (prologue, total) = ("elementwise_prologue", "elementwise_row_total");
    let cases = [
        fires(prologue, "a masked softmax", |g| y((x(g) * 0.5 + input(g, "mask", [8])).softmax())),
        declines(prologue, "the scores are an output", |g| y(also(x(g) * 0.5).softmax())),
        fires(total, "an L2 norm", |g| y(input(g, "x", [2, 16]).l2_norm(0.1))),
        declines(total, "it goes to a column", |g| {
            let square = input(g, "x", [16, 16]);
            y(square - square.max(-1).transpose(0, 1));
        }),
        fires("sinkhorn", "three iterations", |g| y(input(g, "x", [2, 4, 4]).sinkhorn(3, 0.1))),
    ];
    assert_snapshot!(cases.concat());
}

#[test]
fn state_hazards() {
    let rule = "elementwise";
    let cases = [
        fires(rule, "an update in place", |g| state(g).assign(state(g) * 0.5 + x(g))),
        fires(rule, "a write after the last reader", |g| {
            y(state(g).exp() + 1.0);
            state(g).assign(x(g));
        }),
        declines(rule, "a lookup would read what it overwrites", |g| {
            state(g).assign(state(g).get_rows(g.input("ids", I32, [2])));
        }),
        declines(rule, "the state changes in between", |g| {
            let old = state(g).exp();
            state(g).assign(x(g));
            y(old + state(g));
        }),
        declines(rule, "a swap needs its snapshot", |g| {
            let (other, saved) = (g.state("other", F32, [2, 8]), state(g).contiguous());
            state(g).assign(other);
            other.assign(saved);
        }),
        declines(rule, "the update shifts", |g| {
            state(g).slice(1, 1..).assign(state(g).slice(1, ..7) * 0.5);
        }),
        declines(rule, "the update scatters", |g| {
            state(g).set_rows(g.input("ids", I32, [2]), state(g) * 0.5);
        }),
        declines(rule, "a row op would overwrite its input", |g| {
            state(g).assign(state(g).softmax());
        }),
        declines(rule, "the step is a write", |g| {
            state(g).assign(x(g));
            y(state(g) + 1.0);
        }),
    ];
    assert_snapshot!(cases.concat());
}

#[test]
fn a_chain_is_cut_where_the_device_or_its_length_demands() {
    let mut sum =
        simplified(|g| y((0..6).fold(x(g), |sum, i| sum + input(g, &format!("x{i}"), [8]))));
    fuse(&mut sum, &|node| node.inputs.len() <= 3);
    assert_snapshot!(listing(&sum));

    let mut long = simplified(|g| y((0..1000).fold(x(g), |x, _| x.sin())));
    fuse(&mut long, &|_| true);
    let lengths: Vec<_> =
        long.nodes().skip(1).map(|(_, node)| node.op.epilogue.steps.len() - 1).collect();
    assert_eq!(lengths.iter().sum::<usize>(), 1000);
    assert!(lengths.len() < 20 && lengths.iter().all(|&len| len < 100), "{lengths:?}");
}

#[test]
fn epilogues() {
    let (rule, glu) = ("matmul_epilogue", "matmul_epilogue_glu");
    let cases = [
        fires(rule, "bias and residual", |g| {
            y(x(g) - (project(x(g), "w") + input(g, "bias", [8])));
        }),
        fires(rule, "into a cache", |g| {
            let values = project(x(g), "w").reshape([2, 2, 4]);
            g.state("cache", F16, [9, 2, 4]).set_rows(g.input("ids", I32, [2]), values);
        }),
        fires("elementwise_epilogue", "after another op", |g| y(x(g).mean(-1).sqrt())),
        declines(rule, "the product is an output", |g| y(also(project(x(g), "w")) + 1.0)),
        declines(rule, "the product is broadcast", |g| {
            y(project(x(g), "w") + input(g, "b", [3, 1, 1]));
        }),
        declines(rule, "it would overwrite its input", |g| {
            state(g).assign(project(state(g), "w"));
        }),
        fires("concat_in_place", "joined in state", |g| {
            state(g).assign(g.concat(&[input(g, "a", [2, 3]), input(g, "b", [2, 5])], 1));
        }),
        fires(glu, "gate and up", |g| y(project(x(g), "gate").silu() * project(x(g), "up"))),
        fires(glu, "in the other order", |g| {
            let [first, second] = ["first", "second"].map(|name| project(x(g), name));
            y(second / first);
        }),
        declines(glu, "the inputs differ", |g| {
            y(project(x(g), "gate") * project(input(g, "z", [2, 8]), "up"));
        }),
        declines(glu, "the types differ", |g| {
            y(project(x(g), "gate") * x(g).linear(input(g, "up", [8, 8])));
        }),
        declines(glu, "the gate is an output", |g| {
            y(also(project(x(g), "gate")) * project(x(g), "up"));
        }),
        declines(glu, "the experts differ", |g| y(experts(g, "ids") * experts(g, "other_ids"))),
    ];
    assert_snapshot!(cases.concat());
}

/// The products of 2 tokens with 3 experts each.
fn experts<'g>(g: &'g Graph, ids: &str) -> Tensor<'g> {
    x(g).unsqueeze(1).expert_linear(input(g, "experts", [5, 4, 8]), g.input(ids, I32, [2, 3]))
}

#[test]
fn expert_mixes() {
    fn scaled<'g>(g: &'g Graph, factors: &[usize]) -> Tensor<'g> {
        input(g, "factors", factors) * experts(g, "ids")
    }
    let rule = "matmul_epilogue_mix";
    let cases = [
        fires(rule, "with a residual", |g| y(scaled(g, &[2, 3, 1]).sum(1) + input(g, "r", [4]))),
        declines(rule, "the factors vary along a row", |g| y(scaled(g, &[2, 3, 4]).sum(1))),
        declines(rule, "the sum is over tokens", |g| y(scaled(g, &[2, 3, 1]).sum(0))),
        declines(rule, "some slots are summed", |g| y(scaled(g, &[3, 1]).slice(1, ..2).sum(1))),
        declines(rule, "it is the maximum", |g| y(scaled(g, &[2, 3, 1]).max(1))),
        declines(rule, "the terms are an output", |g| y(also(scaled(g, &[2, 3, 1])).sum(1))),
    ];
    assert_snapshot!(cases.concat());
}

#[test]
fn norms() {
    let (rule, prologue) = ("rms_norm_mul", "rms_norm_mul_matmul");
    let cases = [
        fires(rule, "gain and residual", |g| y(normed(x(g)) + x(g))),
        declines(rule, "the norm is tiled", |g| y(input(g, "a", [8]).rms_norm(0.5) * x(g))),
        fires(prologue, "recomputed in each reader", |g| {
            ["q", "k", "v"].iter().for_each(|name| g.output(name, project(normed(x(g)), name)));
        }),
        fires(prologue, "kept for another reader", |g| y(project(also(normed(x(g))), "w"))),
        fires(prologue, "before gate and up", |g| {
            y(project(normed(x(g)), "gate").silu() * project(normed(x(g)), "up"));
        }),
        declines(prologue, "the rows differ", |g| y(project(normed(x(g)).reshape([1, 16]), "w"))),
        declines(prologue, "more follows the gain", |g| y(project(normed(x(g)) + 1.0, "w"))),
        declines(prologue, "it is rounded", |g| y(project(normed(x(g)).cast(F16), "w"))),
        declines(prologue, "it is a layer norm", |g| y(project(x(g).layer_norm(0.5), "w"))),
        declines(prologue, "its input changes in between", |g| {
            let old = normed(state(g));
            state(g).assign(x(g));
            y(project(old, "w"));
        }),
    ];
    assert_snapshot!(cases.concat());
}

#[test]
fn ropes() {
    fn heads(x: Tensor<'_>) -> Tensor<'_> {
        x.reshape([2, 2, 4])
    }
    fn cache(keys: Tensor<'_>) {
        let g = keys.graph();
        g.state("cache", F16, [9, 8]).set_rows(g.input("ids", I32, [2]), keys.reshape([2, 8]));
    }
    let (rule, tail) = ("rms_norm_mul_rope", "matmul_epilogue_rope");
    let cases = [
        fires(rule, "a norm of each head", |g| y(rotated(normed(heads(x(g)))))),
        fires("rms_norm_mul_rope_set_rows", "cached", |g| cache(rotated(normed(heads(x(g)))))),
        fires("rope_set_rows", "cached without a norm", |g| cache(rotated(heads(x(g))))),
        declines(rule, "the norm spans heads", |g| y(rotated(heads(normed(x(g)))))),
        declines(rule, "the norm is an output", |g| y(rotated(also(normed(heads(x(g))))))),
        declines("rope_set_rows", "the keys are an output", |g| cache(also(rotated(heads(x(g)))))),
        fires(tail, "from the layer's input to the cache", |g| {
            cache(rotated(normed(heads(project(x(g).rms_norm(0.25), "k")))));
        }),
        declines(tail, "the product has a bias", |g| y(rotated(heads(project(x(g), "k") + 1.0)))),
        declines(tail, "a head spans rows", |g| y(rotated(project(x(g), "k").reshape([1, 16])))),
    ];
    assert_snapshot!(cases.concat());
}

/// The weights of the best 3 experts. Their ids are an output.
fn choose(scores: Tensor<'_>) -> Tensor<'_> {
    let (weights, ids) = scores.top_k(3);
    ids.graph().output("ids", ids);
    weights
}

#[test]
fn routers() {
    let [early, late, norm] = ["topk_moe_early_softmax", "topk_moe_late_softmax", "topk_moe_norm"];
    let cases = [
        fires(early, "softmax first", |g| y(choose(x(g).softmax()))),
        declines(early, "the scores are an output", |g| y(choose(also(x(g).softmax())))),
        declines(early, "the rows differ", |g| y(choose(x(g).softmax().reshape([4, 4])))),
        fires(late, "softmax last", |g| y(choose(x(g)).softmax())),
        declines(late, "the raw weights are an output", |g| y(also(choose(x(g))).softmax())),
        declines(late, "it spans tokens", |g| y(choose(x(g)).reshape([6]).softmax())),
        fires(norm, "renormalized and scaled", |g| {
            let weights = choose(x(g).softmax());
            y(weights / weights.sum(-1).clamp(0.125, 8.0) * 2.5);
        }),
        declines(norm, "the sum is over tokens", |g| {
            let weights = choose(x(g));
            y(weights / weights.sum(0));
        }),
        declines(norm, "the sum is an output", |g| {
            let weights = choose(x(g));
            y(weights / also(weights.sum(-1)));
        }),
        declines(norm, "the sum is of other values", |g| y(choose(x(g)) / x(g).sum(-1))),
        declines(norm, "the quotient is upside down", |g| {
            let weights = choose(x(g));
            y(weights.sum(-1) / weights);
        }),
    ];
    assert_snapshot!(cases.concat());
}

#[test]
fn routers_that_sort() {
    fn route<'g>(scores: Tensor<'g>, order: Tensor<'g>) {
        let ids = order.slice(-1, ..3);
        scores.graph().output("ids", ids);
        y(scores.take_along_rows(ids));
    }
    let rule = "argsort_top_k";
    let cases = [
        fires(rule, "as ggml writes it", |g| {
            route(x(g).softmax(), x(g).softmax().argsort_descending())
        }),
        fires(rule, "other scores are gathered", |g| route(x(g).exp(), x(g).argsort_descending())),
        fires(rule, "later places", |g| y(x(g).argsort_descending().slice(-1, 2..5))),
        declines(rule, "the sort ascends", |g| route(x(g), x(g).argsort())),
        declines(rule, "the sort is an output", |g| route(x(g), also(x(g).argsort_descending()))),
        declines(rule, "the last place is read", |g| {
            route(x(g), x(g).argsort_descending());
            g.output("last", x(g).argsort_descending().slice(-1, 7..));
        }),
        declines(rule, "a view runs across rows", |g| {
            y(x(g).argsort_descending().reshape([16]).slice(0, 6..10));
        }),
        declines(rule, "integers are sorted", |g| route(x(g), x(g).cast(I32).argsort_descending())),
    ];
    assert_snapshot!(cases.concat());
}

#[test]
fn biased_routers() {
    fn ranked(scores: Tensor<'_>) -> (Tensor<'_>, Tensor<'_>) {
        (input(scores.graph(), "bias", [8]) + scores).top_k(3)
    }
    fn weights(scores: Tensor<'_>) -> Tensor<'_> {
        scores.take_along_rows(ranked(scores).1)
    }
    let rule = "topk_moe_bias";
    let cases = [
        fires(rule, "sigmoid, renormalized", |g| {
            let weights = weights(x(g).sigmoid());
            y(weights / weights.sum(-1));
        }),
        fires(rule, "softmax", |g| y(weights(x(g).softmax()))),
        fires(rule, "the root of softplus", |g| y(weights(x(g).softplus().sqrt()))),
        declines(rule, "the scores are an output", |g| y(weights(also(x(g).sigmoid())))),
        declines(rule, "the biased values are read", |g| {
            y(weights(x(g).sigmoid()) + ranked(x(g).sigmoid()).0);
        }),
        declines(rule, "other scores are gathered", |g| {
            y(x(g).tanh().take_along_rows(ranked(x(g).sigmoid()).1));
        }),
        declines(rule, "some of the ids are used", |g| {
            y(x(g).sigmoid().take_along_rows(ranked(x(g).sigmoid()).1.slice(1, ..2)));
        }),
    ];
    assert_snapshot!(cases.concat());
}

/// The fused node stays where the `TopK` was, because its positions may be read early.
#[test]
fn epilogues_of_a_node_with_two_outputs() {
    let rule = "elementwise_epilogue";
    let cases = [
        fires(rule, "the positions are read before, and the values after", |g| {
            let (values, ids) = x(g).top_k(3);
            g.output("early", ids + 1);
            y(also(values.exp().cast(F16)).sum(-1));
        }),
        declines(rule, "an argument is made after it", |g| {
            let values = choose(x(g));
            y(values * x(g).sum(-1));
        }),
        declines(rule, "an argument is its own positions", |g| {
            let (values, ids) = x(g).top_k(3);
            y(values * ids);
        }),
        declines(rule, "a write would pass a reader", |g| {
            let (values, kept) = (choose(x(g)), g.state("kept", F32, [2, 3]));
            y(kept.exp());
            kept.assign(values);
        }),
    ];
    assert_snapshot!(cases.concat());
}

#[test]
fn the_fused_verifier_notices_what_a_rule_could_get_wrong() {
    let fused = || {
        let mut ir = simplified(|g| y(project(x(g), "w").silu() * x(g).sin()));
        fuse(&mut ir, &|_| true);
        ir
    };
    type Fault = fn(&mut Node);
    let faults: [(Fault, &str); 5] = [
        (|node| node.inputs.retain(|(role, _)| *role != Role::Arg(0)), "it has no input arg0"),
        (|node| node.inputs[0].1.layout.offset += 1, "its view reaches element"),
        (|node| node.op.core = Some(Op::Softmax), "it takes no input weight"),
        (|node| node.op.tail = Some(Tail::Routing(Default::default())), "no kernel of it has"),
        (|node| node.outputs[0].dtype = I32, "its epilogue does not give I32"),
    ];
    assert_eq!(fused().verify(), Ok(()));
    for (fault, message) in faults {
        let mut ir = fused();
        ir.edit(ir.outputs[0].1.node, fault);
        let error = ir.verify().unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}
