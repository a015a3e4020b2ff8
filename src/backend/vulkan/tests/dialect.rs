//! The shader dialect, on a driver. A tier that the device lacks must be refused.

use half::f16;

use super::*;

/// The output, if the device has the tier.
fn run_in_tier(rig: &Rig, has_tier: bool, mut plan: Plan, input: &[u32]) -> Option<Vec<u32>> {
    assert!(has_tier || !is_strict(), "the strict run needs every tier");
    plan.pipelines[0].subgroup_size = rig.limits.subgroup_size;
    let output = rig.run(&plan, input);
    if !has_tier {
        assert!(output.unwrap_err().to_string().contains("do not offer"));
        return None;
    }
    Some(output.unwrap())
}

#[test]
fn constants_of_every_type_and_views_of_one_binding() {
    let source = "
        @varying override COUNT: u32;
        @varying override SHIFT: i32;
        @varying override SCALE: f32;
        override NEGATE: bool;
        @group(0) @binding(0) var<storage> words: array<u32>;
        @group(0) @binding(0) var<storage> quads: array<vec4u>;
        @group(0) @binding(1) var<storage, read_write> y: array<i32>;
        @group(0) @binding(1) var<storage, read_write> bits: array<u32>;
        var<workgroup> tile: array<u32, 4>;
        @compute @workgroup_size(1) fn main() {
            var sums = array(groups.start, 0u);
            @unroll for (var i = 0u; i < COUNT + 1u; i++) { sums[i % 2u] += words[i]; }
            tile[COUNT] = quads[0].w;
            y[0] = i32(sums[0]) + SHIFT;
            y[1] = i32(f32(tile[COUNT]) * SCALE);
            y[2] = select(1, -1, NEGATE);
            bits[3] = pack2x16float(unpack2x16float(words[4]) * SCALE);
        }";
    let rig = Rig::new();
    let run = |count, shift: i32, scale: f32, negate| {
        let mut plan = empty_plan(8, 4);
        let values = [
            ("NEGATE", negate),
            ("COUNT", count),
            ("SHIFT", shift as u32),
            ("SCALE", scale.to_bits()),
        ];
        add_dispatch(&mut plan, source, &values, &[INPUT, OUTPUT], 1);
        rig.run(&plan, &[10, 20, 30, 40, 0x4000_3c00, 0, 0, 0]).unwrap()
    };
    assert_eq!(run(2, -1, 0.5, 1), [39, 20, u32::MAX, 0x3c00_3800]);
    assert_eq!(run(1, 5, 2.0, 0), [15, 80, 1, 0x4400_4000]);
    // The second pipeline reads the three numbers from push constants.
    assert_eq!(run(3, 7, 4.0, 0), [47, 160, 1, 0x4800_4400]);
    assert_eq!(rig.pipelines.built(), 2);
}

#[test]
fn the_last_workgroup_combines_in_every_run() {
    let source = "
        @group(0) @binding(0) var<storage> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> y: array<u32>;
        @group(0) @binding(2) @coherent var<storage, read_write> parts: array<u32>;
        @group(0) @binding(3) @coherent var<storage, read_write> arrived: array<atomic<u32>>;
        @intrinsic fn device_fence();
        @compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) {
            parts[id.x] = 2u * x[id.x];
            device_fence();
            if atomicAdd(&arrived[0], 1u) + 1u != groups.end { return; }
            device_fence();
            var sum = 0u;
            for (var i = 0u; i < groups.end; i++) { sum += parts[i]; }
            y[0] = sum;
        }";
    let mut plan = empty_plan(256, 4);
    let parts = add_buffer(&mut plan, BufferKind::Arena, 256);
    let arrived = add_buffer(&mut plan, BufferKind::Counters, 4);
    add_dispatch(&mut plan, source, &[], &[INPUT, OUTPUT, parts, arrived], 256);
    let mut program = Rig::new().link(&plan).unwrap();
    for value in 1..4 {
        assert_eq!(run(&mut program, &[value; 256]).unwrap()[0], 512 * value);
    }
}

/// A kernel of 128 threads, in which `body` has its thread's number as `i`.
fn plan_of_subgroups(body: &str) -> Plan {
    let source = format!(
        "@group(0) @binding(0) var<storage> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> y: array<u32>;
        var<workgroup> tile: array<u32, 128>;
        @compute @workgroup_size(128) fn main(
            @builtin(subgroup_id) subgroup: u32,
            @builtin(subgroup_invocation_id) lane: u32,
            @builtin(subgroup_size) size: u32,
        ) {{
            let i = subgroup * size + lane;
            {body}
        }}"
    );
    let mut plan = empty_plan(128, 128);
    add_dispatch(&mut plan, &source, &[], &[INPUT, OUTPUT], 1);
    plan
}

#[test]
fn subgroups_are_full_and_of_the_promised_size() {
    let plan = plan_of_subgroups(
        "tile[i] = x[i];
        subgroupBarrier();
        y[i] = 1000u * subgroupAdd(1u) + subgroupShuffleXor(tile[i ^ 2u], 1u);",
    );
    let rig = Rig::new();
    let (input, size) = (Vec::from_iter(0..128), rig.limits.subgroup_size);
    let expected = size.map(|size| input.iter().map(|i| 1000 * size + (i ^ 3)).collect());
    assert_eq!(run_in_tier(&rig, size.is_some(), plan, &input), expected);
}

#[test]
fn a_barrier_that_one_subgroup_reaches_leaves_the_others_in_step() {
    let plan = plan_of_subgroups(
        "tile[i] = 0u;
        for (var round = subgroup; round < 2u; round++) { subgroupBarrier(); }
        tile[i] = x[i] + 0u * subgroupAdd(1u);
        workgroupBarrier();
        y[i] = tile[127u - i];",
    );
    let rig = Rig::new();
    let (input, has_tier) = (Vec::from_iter(1..=128), rig.limits.subgroup_size.is_some());
    let expected = has_tier.then(|| input.iter().rev().copied().collect());
    assert_eq!(run_in_tier(&rig, has_tier, plan, &input), expected);
}

#[test]
fn packed_dot_products_are_signed() {
    let source = "
        @group(0) @binding(0) var<storage> x: array<u32>;
        @group(0) @binding(1) var<storage, read_write> y: array<i32>;
        @compute @workgroup_size(128) fn main(@builtin(local_invocation_index) i: u32) {
            if i < 4u { y[i] = dot4I8Packed(x[0], x[i]); }
        }";
    let rig = Rig::new();
    let mut plan = empty_plan(4, 4);
    add_dispatch(&mut plan, source, &[], &[INPUT, OUTPUT], 1);
    let output =
        run_in_tier(&rig, rig.limits.int_dot, plan, &[0x80ff_0201, 1, 0x0100_0000, 0x00ff_0000]);
    assert_eq!(output, rig.limits.int_dot.then(|| vec![16_390, 1, -128_i32 as u32, 1]));
}

#[test]
fn matrices_of_packed_halves_multiply() {
    multiply_matrices(Rig::new());
}

#[test]
fn matrices_that_are_composed_of_blocks_multiply() {
    let mut rig = Rig::new();
    rig.limits = rig.limits.lowered("composed_matrices").unwrap();
    multiply_matrices(rig);
}

fn multiply_matrices(rig: Rig) {
    let n = rig.limits.coopmat.unwrap_or(16) as usize;
    let lanes = rig.limits.subgroup_size.unwrap_or(32);
    let source = format!(
        "enable f16;
        enable wgpu_cooperative_matrix;
        alias Left = coop_mat{n}x{n}<f16, A>;
        alias Right = coop_mat{n}x{n}<f16, B>;
        alias LeftBits = coop_mat{n}x{n}<f32, A>;
        alias RightBits = coop_mat{n}x{n}<f32, B>;
        alias Sums = coop_mat{n}x{n}<f32, C>;
        const QUADS = {n}u * {n}u / 8u;
        @group(0) @binding(0) var<storage> x: array<vec4f>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        var<workgroup> tile: array<vec4f, QUADS>;
        @intrinsic fn multiply_elements(a: Sums, b: Sums) -> Sums;
        @intrinsic fn left_from_bits(load: LeftBits) -> Left;
        @intrinsic fn right_from_bits(load: RightBits) -> Right;
        @compute @workgroup_size({lanes}) fn main(@builtin(local_invocation_index) lane: u32) {{
            for (var i = lane; i < QUADS; i += {lanes}u) {{ tile[i] = x[i]; }}
            workgroupBarrier();
            var sums: array<Sums, 2>;
            let a = left_from_bits(coopLoadT<LeftBits>(&tile[0], {n}u / 8u));
            let b = right_from_bits(coopLoadT<RightBits>(&x[QUADS], {n}u / 8u));
            @unroll for (var i = 0; i < 2; i++) {{ sums[i] = coopMultiplyAdd(a, b, sums[0]); }}
            let product = multiply_elements(sums[0], sums[1]);
            let to = &y[0];
            let stride = {n}u;
            coopStoreT(product, to, stride);
        }}"
    );
    let mut plan = empty_plan(n * n, n * n);
    add_dispatch(&mut plan, &source, &[], &[INPUT, OUTPUT], 1);
    plan.modules[0].matrix_block = rig.limits.matrix_block;
    let values: Vec<f32> = (0..2 * n * n).map(|i| (i * 7 % 11) as f32 - 4.0).collect();
    let halves: Vec<f16> = values.iter().map(|&value| f16::from_f32(value)).collect();
    let (a, b) = values.split_at(n * n);
    let product = |at: usize| (0..n).map(|k| a[at / n * n + k] * b[k * n + at % n]).sum::<f32>();
    let expected = (0..n * n).map(|at| (2.0 * product(at) * product(at)).to_bits());

    let has_tier = rig.limits.coopmat.is_some();
    let output = run_in_tier(&rig, has_tier, plan, &bytemuck::pod_collect_to_vec(&halves));
    assert_eq!(output, has_tier.then(|| expected.collect()));
}
