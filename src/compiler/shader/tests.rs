//! What the finishing pass emits. `vulkan::tests` runs such kernels, under the validation layer's
//! `spirv-val` where that is on.

use spirv::{Decoration, LoopControl, Op};

use super::*;

const HEAD: &str = "@group(0) @binding(0) var<storage, read_write> out: array<f32>;\n";

fn build(rest: &str) -> Result<Compiled> {
    compile(&Module { name: "test", source: format!("{HEAD}{rest}"), user_kernel: None })
}

fn parse(compiled: &Compiled) -> Spirv {
    Spirv::parse(&compiled.spirv).unwrap()
}

fn pipeline(constants: &[(&str, u32)]) -> Pipeline {
    let constants = constants.iter().map(|&(name, bits)| (name.to_owned(), bits)).collect();
    Pipeline { module: 0, constants, subgroup_size: None, bindings: 1 }
}

#[test]
fn overrides_become_specialization_constants() {
    let compiled = build(
        "override UNUSED: u32;
        override N: u32; // a comment: with a colon
        override ON: bool;
        fn unused() -> u32 { return UNUSED; }
        @compute @workgroup_size(1) fn main() { if ON { let ON = N * 2u; out[ON] = 1.0; } }",
    )
    .unwrap();
    assert!(compiled.constants.iter().map(|constant| &constant.name).eq(["N", "ON"]));
    let spirv = parse(&compiled);
    assert_eq!(spirv.all(Op::SpecConstant).count(), 1);
    assert_eq!(spirv.all(Op::SpecConstantFalse).count(), 1);

    let specialize = |given| compiled.specialize(&pipeline(given), &Limits::default());
    assert_eq!(specialize(&[("ON", 1), ("UNUSED", 5), ("N", 7)]).unwrap(), [7, 1]);
    assert!(specialize(&[("N", 7)]).unwrap_err().to_string().contains("override ON"));

    let assigned = build("override N: u32;\n@compute @workgroup_size(1) fn main() { N = 1u; }");
    assert!(assigned.unwrap_err().to_string().contains("assigned"));
}

#[test]
fn a_constant_table_is_initialized_and_never_written() {
    let compiled = build(
        "const TABLE = array(vec2(1f, 2f), vec2(3f, 4f));
        @compute @workgroup_size(2) fn main(@builtin(local_invocation_index) i: u32) {
            var constant_table = TABLE;
            out[i] = constant_table[i].y;
        }",
    );
    let spirv = parse(&compiled.unwrap());
    let read_only = spirv.all(Op::Decorate).find(|it| it[1] == Decoration::NonWritable as u32);
    let table = spirv.all(Op::Variable).find(|it| it[1] == read_only.unwrap()[0]).unwrap();
    assert_eq!(table.len(), 4, "the fourth operand is the initializer");
    assert!(spirv.all(Op::Store).all(|store| store[0] != table[1]));
}

#[test]
fn only_marked_loops_are_unrolled() {
    let compiled = build(
        "@compute @workgroup_size(1) fn main() {
            for (var i = 0; i < 2; i++) {
                @unroll for (var j = 0; j < 2; j++) { for (var k = 0; k < 2; k++) { out[k] += 1.0; } }
            }
            @unroll
            for (var i = 0; i < 2; i++) { out[i] += 1.0; }
        }",
    );
    let compiled = compiled.unwrap();
    let spirv = parse(&compiled);
    let unrolled = spirv.all(Op::LoopMerge).map(|merge| merge[2] == LoopControl::UNROLL.bits());
    assert_eq!(unrolled.collect::<Vec<_>>(), [false, true, false, true]);
    let rolled = parse(&compiled.for_software().unwrap());
    let kept = rolled.all(Op::LoopMerge).map(|merge| merge[2] == LoopControl::DONT_UNROLL.bits());
    assert_eq!(kept.collect::<Vec<_>>(), [false, true, false, true]);
    assert_eq!(spirv.all(Op::FunctionCall).count(), 0);
}

#[test]
fn a_device_fence_has_device_scope() {
    let source = "fn device_fence() {}\n@compute @workgroup_size(1) fn main() { device_fence(); }";
    let spirv = parse(&build(source).unwrap());
    let barrier = spirv.all(Op::MemoryBarrier).next().unwrap();
    assert_eq!([barrier[0], barrier[1]].map(|id| spirv.constant_value(id)), [Some(1), Some(0x48)]);
}

#[test]
fn only_buffers_keep_their_layouts() {
    let compiled = build(
        "struct Pair { a: f32, b: array<f32, 2> }
        var<workgroup> pairs: array<Pair, 4>;
        @compute @workgroup_size(1) fn main() { out[0] = pairs[1].b[1]; }",
    );
    let spirv = parse(&compiled.unwrap());
    let strides = spirv.all(Op::Decorate).filter(|each| each[1] == Decoration::ArrayStride as u32);
    assert_eq!((strides.count(), spirv.all(Op::MemberDecorate).count()), (1, 1));

    let shared = build(
        "@group(0) @binding(1) var<storage> rows: array<array<f32, 2>>;
        @compute @workgroup_size(1) fn main() { var row = rows[0]; out[0] = row[1]; }",
    );
    assert!(shared.unwrap_err().to_string().contains("both in a buffer"));
}

#[test]
fn errors_name_the_line() {
    for mistake in ["out[0] = missing;", "out[0] = 1u;"] {
        let source = format!(
            "override N: u32;\n@compute @workgroup_size(1) fn main() {{\n@unroll loop {{ break; }}\n{mistake}\n}}"
        );
        let message = build(&source).unwrap_err().to_string();
        assert!(message.contains("kernel test") && message.contains("5 │"), "{message}");
    }
}

#[test]
fn a_pipeline_beyond_the_limits_is_refused() {
    let refusal = |declarations: &str, size: u32, value: &str| {
        let main = format!("@compute @workgroup_size({size}) fn main() {{ out[0] = {value}; }}");
        let compiled = build(&format!("{declarations}\n{main}")).unwrap();
        compiled.specialize(&pipeline(&[]), &Limits::default()).err().map(|error| error.to_string())
    };
    let tile = |len| format!("var<workgroup> one: f32; var<workgroup> tile: array<vec4f, {len}>;");
    assert_eq!(refusal(&tile(1023), 128, "one + tile[0].x"), None);
    for (refusal, expected) in [
        (refusal(&tile(1024), 1, "one + tile[0].x"), "16400 bytes of shared memory"),
        (refusal("", 256, "0.0"), "256 invocations"),
        (refusal("@group(0) @binding(1) var<storage> x: f32;", 1, "x"), "2 bindings"),
        (refusal("", 1, "f32(dot4I8Packed(u32(out[1]), 1u))"), "DotProduct"),
        (refusal("", 1, "subgroupAdd(out[1])"), "GroupNonUniform"),
    ] {
        assert!(refusal.as_ref().is_some_and(|text| text.contains(expected)), "{refusal:?}");
    }
}

#[test]
fn the_kernels_for_a_known_matrix_layout_compile() {
    use crate::dtype::{DType, TensorInfo};

    // No software driver has that layout, so this is all that can be checked without a GPU.
    let limits = Limits {
        subgroup_size: Some(32),
        f16: true,
        coopmat: Some(16),
        known_matrix_layout: true,
        max_shared_bytes: 49_152,
        max_workgroup_size: 1024,
        ..Limits::default()
    };
    let g = crate::graph::Graph::new();
    let weight = g.weight(&TensorInfo::new("w", DType::Q4_K, [4096, 4096]));
    g.output("y", g.input("x", DType::F32, [8, 4096]).linear(weight));
    let plan = crate::compiler::plan::Plan::new(&g, &limits, &Default::default()).unwrap();
    assert!(plan.modules.iter().any(|module| module.source.contains("with_element")));
    for pipeline in &plan.pipelines {
        compile(&plan.modules[pipeline.module]).unwrap().specialize(pipeline, &limits).unwrap();
    }
}

#[test]
fn every_variant_fits_in_16_and_in_32_kib_of_shared_memory() {
    use std::collections::{BTreeMap, HashSet};

    use crate::compiler::plan::Plan;
    use crate::dtype::{DType, TensorInfo};
    use crate::graph::{Attention, Graph};
    use crate::options::{Options, Tuning};

    let g = Graph::new();
    // The second type has a codebook, which takes shared memory too.
    for (tokens, dtype) in [(1, DType::Q4_K), (512, DType::IQ2_S)] {
        let weight = g.weight(&TensorInfo::new(dtype.to_string(), dtype, [1024, 4096]));
        let x = g.input(&format!("x{tokens}"), DType::F32, [tokens, 4096]);
        let cache = g.state(&format!("cache{tokens}"), DType::F16, [1024, 2, 128]);
        let query = x.linear(weight).reshape([tokens, 8, 128]);
        g.output(&format!("y{tokens}"), query.attention(cache, cache, Attention::new()));
    }
    let with_matrices =
        Limits { subgroup_size: Some(32), f16: true, coopmat: Some(16), ..Limits::default() };
    let mut checked = HashSet::new();
    // What fits in less fits in more, so each module is measured once.
    for max_shared_bytes in [16_384, 32_768] {
        for limits in [Limits::default(), with_matrices.clone()] {
            let limits = Limits { max_shared_bytes, max_workgroup_size: 256, ..limits };
            let plan = Plan::new(&g, &limits, &Options::default()).unwrap();
            let tunables = plan.dispatches.into_iter().filter_map(|dispatch| dispatch.tunable);
            let problems: BTreeMap<_, _> = tunables.map(|it| (it.key, it.variants)).collect();
            for round in 0..problems.values().map(|all| all.len()).max().unwrap() {
                let choices = problems.iter().filter_map(|(key, all)| Some((key, all.get(round)?)));
                let tuning =
                    Tuning(choices.map(|(key, it)| (key.to_string(), it.clone())).collect());
                let plan =
                    Plan::new(&g, &limits, &Options { tuning, ..Options::default() }).unwrap();
                for module in &plan.modules {
                    if checked.insert(module.clone()) {
                        let wgsl = Plain::new(&module.source).wgsl;
                        let mut ir = naga::front::wgsl::parse_str(&wgsl).unwrap();
                        naga::compact::compact(&mut ir, naga::compact::KeepUnused::No);
                        let bytes = shared_bytes(&ir).unwrap();
                        assert!(bytes <= max_shared_bytes, "{}: {bytes}", module.name);
                    }
                }
            }
        }
    }
    assert!(checked.len() > 100, "{} modules", checked.len());
}
