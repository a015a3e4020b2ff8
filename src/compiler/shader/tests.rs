//! What the finishing pass emits. `vulkan::tests` runs such kernels, under the validation layer's
//! `spirv-val` where that is on.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use spirv::{Decoration, LoopControl, Op};

use super::*;

const HEAD: &str = "@group(0) @binding(0) var<storage, read_write> out: array<f32>;\n";

fn build(rest: &str) -> Result<Compiled> {
    compile(&Module {
        name: "test",
        source: format!("{HEAD}{rest}"),
        user_kernel: None,
        matrix_block: None,
    })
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
            @read_only var table = TABLE;
            out[i] = table[i].y;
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
    let source =
        "@intrinsic fn device_fence();\n@compute @workgroup_size(1) fn main() { device_fence(); }";
    let spirv = parse(&build(source).unwrap());
    let barrier = spirv.all(Op::MemoryBarrier).next().unwrap();
    assert_eq!([barrier[0], barrier[1]].map(|id| spirv.constant_value(id)), [Some(1), Some(0x48)]);
}

#[test]
fn a_construct_of_the_dialect_that_cannot_be_resolved_is_an_error() {
    const MATRICES: &str = "alias Bits = coop_mat8x8<f32, A>; alias Left = coop_mat8x8<f16, A>;
        var<workgroup> tile: array<vec4f, 8>;
        @intrinsic fn left_from_bits(load: Bits) -> Left;
        @intrinsic fn with_left(matrix: Left, index: u32, value: f16) -> Left;";
    for (declarations, body, expected) in [
        ("", "device_fence();", "no definition in scope"),
        ("@intrinsic fn device_fense();", "device_fense();", "no such intrinsic"),
        ("fn device_fence() {}", "device_fence();", "reserved"),
        ("@varying const N = 1u;", "", "only an `override`"),
        ("", "@read_only var table = array(out[0], 1.0);\nout[0] = table[1];", "assigned to"),
        ("", "@read_only var table = array(0.0, 1.0);\ntable[1] = 2.0;", "assigned to"),
        (MATRICES, "var m = coopLoad<Bits>(&tile[0], 1u);", "is f32"),
        (MATRICES, "var bits: Bits; var m = left_from_bits(bits);", "`coopLoad` itself"),
        (MATRICES, "var m: Left; m = with_left(m, u32(out[0]), 1h);", "literal index"),
    ] {
        let source = format!(
            "enable f16; enable wgpu_cooperative_matrix;\n{HEAD}{declarations}
            @compute @workgroup_size(1) fn main() {{\n{body}\n}}"
        );
        let error =
            compile(&Module { name: "test", source, user_kernel: None, matrix_block: None })
                .unwrap_err();
        assert!(error.to_string().contains(expected), "{body}: {error}");
    }
}

#[test]
fn what_a_file_requires_is_checked_with_its_types() {
    let check = |line: &str| {
        let source = format!(
            "@file first\n{line}\n@file second\n{HEAD}const N = 4u;\noverride M: u32;
            alias Quad = vec4<f32>; var<workgroup> tile: array<Quad, N>;
            fn load(i: u32) -> Quad {{ return tile[i]; }}
            @compute @workgroup_size(1) fn main() {{ out[0] = load(M).x; }}"
        );
        super::parse(&Plain::new(&source)?, "test", true).map(drop)
    };
    for line in [
        "@uses second;",
        "@requires const N: u32;",
        "@requires override M: u32;",
        "@requires alias Quad;",
        "@requires var out: array<f32>;",
        "@requires fn load(index: u32) -> vec4<f32>; // a comment",
        "const SHARED_BYTES = 64u;",
    ] {
        assert_eq!(check(line), Ok(()), "{line}");
    }
    for (line, expected) in [
        ("@uses second, third;", "first uses third"),
        ("@requires const N, M: u32;", "`const M`, which is missing"),
        ("@requires const N: i32;", "`N` has other types"),
        ("@requires alias Pair;", "Pair"),
        ("@requires fn load(index: u32) -> vec4<i32>;", "`load` has other types"),
        ("@requires fn load(index: u32);", "`load` has other types"),
        ("const SHARED_BYTES = 63u;", "takes 64 bytes"),
    ] {
        assert!(check(line).is_err_and(|error| error.contains(expected)), "{line}");
    }
}

/// The names that a file takes from outside: those of each item, less the item's local ones.
fn free_names(text: &str) -> BTreeSet<&str> {
    let all = tokens::tokens(text);
    let words: Vec<_> = all.iter().filter(|token| !token.is_blank()).collect();
    let mut free = BTreeSet::new();
    for item in words.split_inclusive(|token| token.depth == 0 && matches!(token.text, ";" | "}")) {
        let (mut local, mut used) = (BTreeSet::new(), BTreeSet::new());
        for (at, token) in item.iter().enumerate() {
            let before = |count| at.checked_sub(count).map_or("", |at| item[at].text);
            let is_typed = item.get(at + 1).is_some_and(|next| next.text == ":");
            if matches!(before(1), "let" | "var" | "const") || is_typed {
                local.insert(token.text);
            } else if token.text.starts_with(char::is_alphabetic)
                && !matches!(before(1), "." | "@")
                && before(2) != "builtin"
            {
                used.insert(token.text);
            }
        }
        free.extend(used.difference(&local));
    }
    &free - &tokens::declared(&all).collect()
}

#[test]
fn each_kernel_file_declares_all_that_it_takes_from_outside_and_no_more() {
    use naga::keywords::wgsl::{BUILTIN_IDENTIFIERS, RESERVED};

    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels");
    let list = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| {
        let folder = path.parent().unwrap().file_name().unwrap().display();
        let name = format!("{folder}/{}", path.file_stem().unwrap().display());
        (name, fs::read_to_string(&path).unwrap())
    };
    let files: BTreeMap<_, _> = list(&root).flat_map(|folder| list(&folder)).map(read).collect();
    let plain: BTreeMap<_, _> =
        files.iter().map(|(name, text)| (name.as_str(), Plain::new(text).unwrap())).collect();
    let declared = |file: &str| tokens::declared(&tokens::tokens(&plain[file].wgsl)).collect();
    let mut everywhere: BTreeSet<&str> = &declared("common/entry") | &declared("common/math");
    everywhere.extend(RESERVED.iter().chain(BUILTIN_IDENTIFIERS));
    everywhere.extend(["THREADS", "SUBGROUP", "immediate", "subgroupBarrier"]);
    everywhere.extend(["coopLoad", "coopLoadT", "coopStoreT", "coopMultiplyAdd"]);

    let mut faults = Vec::new();
    for (file, Plain { wgsl, interface, .. }) in &plain {
        let probes = interface.probes();
        let mut free = &free_names(wgsl) | &free_names(&probes);
        for name in interface.requirements.iter().flat_map(|it| it.parts().1) {
            faults.extend((!free.remove(name)).then(|| format!("{file} does not need {name}")));
        }
        let mut undeclared = &(&free - &everywhere) - &declared(file);
        for (_, used) in &interface.uses {
            let offered: BTreeSet<&str> = declared(used);
            let before = undeclared.len();
            undeclared.retain(|name| !offered.contains(name));
            faults.extend(
                (before == undeclared.len()).then(|| format!("{file} does not use {used}")),
            );
        }
        faults.extend(undeclared.iter().map(|name| format!("{file} does not declare {name}")));
    }
    assert!(plain.len() > 100 && faults.is_empty(), "{faults:#?}");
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
        max_bindings: 16,
        compute_units: 132,
        ..Limits::default()
    };
    let g = crate::graph::Graph::new();
    let weight = g.weight(&TensorInfo::new("w", DType::Q4_K, [768, 4096]));
    let cache = g.state("cache", DType::F16, [1024, 2, 128]);
    let rope = crate::Rope::new(crate::Pairing::Adjacent, 128, 1e4);
    for tokens in [1, 4, 16, 512] {
        let x = g.input(&format!("x{tokens}"), DType::F32, [tokens, 4096]);
        let queries = x.linear(weight).reshape([tokens, 6, 128]).rope(g.arange(tokens), &rope);
        g.output(&format!("y{tokens}"), queries.attention(cache, cache, crate::Attention::new()));
    }
    let plan = crate::compiler::plan::Plan::new(&g, &limits, &Default::default()).unwrap();
    for files in [
        &["matmul/vector ", "matmul/rope_tail"][..],
        &["matmul/skinny ", "matmul/rope_tail", "matmul/skinny_splits"],
        &["matmul/fragments_in_registers"],
        &["attention/scores_in_registers"],
    ] {
        let has_all =
            |it: &Module| files.iter().all(|file| it.source.contains(&format!("@file {file}")));
        assert!(plan.modules.iter().any(has_all), "{files:?}");
    }
    for pipeline in &plan.pipelines {
        compile(&plan.modules[pipeline.module]).unwrap().specialize(pipeline, &limits).unwrap();
    }
}

#[test]
fn every_variant_fits_in_16_and_in_32_kib_of_shared_memory() {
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
                        let source = Plain::new(&module.source).unwrap();
                        let (_, bytes) = super::parse(&source, module.name, true).unwrap();
                        assert!(bytes <= max_shared_bytes, "{}: {bytes}", module.name);
                    }
                }
            }
        }
    }
    assert!(checked.len() > 100, "{} modules", checked.len());
}
