//! A cheap part of the conformance set, under a small GPU's limits and at each subgroup size.

use std::ffi::OsStr;

use crate::conformance::{backend_ops_with, vulkan_id};
use crate::devices::SMALL_LIMITS;

#[track_caller]
fn pass(variables: &[(&str, &OsStr)], limits: &str, cases: &[&str]) {
    let device = vulkan_id();
    for case in cases {
        let arguments = ["test", "--full", "--tier", "native", "--device", &device];
        let arguments = [&arguments[..], &["--limits", limits, "--case", case]].concat();
        let (code, stdout, stderr) = backend_ops_with(variables, &arguments);
        assert_eq!((code, &*stdout), (0, "1 passed, 0 failed\n"), "{case}: {stderr}");
    }
}

const SUBGROUP_CASES: &[&str] = &[
    "mul_mat f32 33x256 tokens=33",
    "flash_attn_ext f16/f16 d=64/64 heads=2x4 queries=1 cells=256 all",
    "mul_mat f16 33x1 tokens=64",
    "topk_moe softmax: 4 of 22x8",
];

#[test]
fn kernels_are_right_under_small_limits() {
    pass(&[], SMALL_LIMITS, SUBGROUP_CASES);
    let split = [
        "mul_mat split q4_0 tokens=1 max_binding_bytes=65536",
        "get_rows split q4_0 max_binding_bytes=65536",
    ];
    pass(&[], SMALL_LIMITS, &split);
}

/// Lavapipe's subgroups are a 32nd of this width. Other drivers run at their own size.
#[test]
fn kernels_are_right_at_subgroup_sizes_4_8_and_16() {
    for width in ["128", "256", "512"] {
        pass(&[("LP_NATIVE_VECTOR_WIDTH", width.as_ref())], "", SUBGROUP_CASES);
    }
}

#[test]
fn products_are_right_on_composed_matrices() {
    let cases = ["mul_mat f16 33x1 tokens=64", "mul_mat q4_k 100x2304 tokens=70 max_registers=128"];
    pass(&[], "composed_matrices", &cases);
}

#[test]
fn a_row_that_cannot_fit_is_refused_and_listed() {
    let arguments =
        ["test", "--tier", "native", "--limits", SMALL_LIMITS, "--device", &vulkan_id()];
    let selection = ["-o", "norm", "--case", "norm of "];
    let (code, stdout, _) = backend_ops_with(&[], &[&arguments[..], &selection].concat());
    assert!(code == 0 && stdout.ends_with(" passed, 0 failed, 1 refused\n"), "{stdout}");
    assert!(stdout.contains("(1, 20011) cannot be split further"), "{stdout}");
}
