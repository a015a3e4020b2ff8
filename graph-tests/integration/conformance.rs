//! The `backend-ops` program, on a small part of its quick set.

use std::process::Command;

use serde_json::Value as Json;

use crate::devices::vulkan;

/// The exit code, stdout and stderr.
fn backend_ops(arguments: &[&str]) -> (i32, String, String) {
    let cache = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_backend-ops"));
    let output = command.args(arguments).env("VKGRAPH_CACHE_DIR", cache.path()).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

#[track_caller]
fn passes(device: &str, selection: &[&str], at_least: usize) {
    let (code, stdout, stderr) = backend_ops(&[&["test", "--device", device], selection].concat());
    assert_eq!(code, 0, "{stdout}{stderr}");
    let passed: usize = stdout.strip_suffix(" passed, 0 failed\n").unwrap().parse().unwrap();
    assert!(passed >= at_least, "{stdout}");
}

fn vulkan_id() -> String {
    vulkan().info().id.to_string()
}

#[test]
fn the_fast_cpu_kernels_agree_with_the_reference() {
    passes("cpu", &[], 400);
}

#[test]
fn vulkan_agrees_with_the_reference() {
    passes(&vulkan_id(), &["-o", "swiglu,kv_cache_append,acc,layer_norm"], 6);
}

#[test]
fn random_graphs_agree_with_the_reference() {
    passes(&vulkan_id(), &["-o", "random", "--tier", "native"], 12);
}

#[test]
fn a_failure_prints_the_command_that_repeats_it() {
    let device = vulkan_id();
    let arguments = ["test", "--device", &device, "--limits", "memory_bytes=1", "-o", "add1"];
    let (code, stdout, _) = backend_ops(&arguments);
    assert_eq!(code, 1);
    let repeat =
        format!("test --device {device} --limits 'memory_bytes=1' --tier native --case 'add1 f32'");
    for part in ["FAILED add1 f32 [native]", "out of device memory", &repeat, "0 passed"] {
        assert!(stdout.contains(part), "{stdout}");
    }
}

#[test]
fn running_nothing_fails_and_bad_usage_is_told_apart() {
    let (code, _, stderr) = backend_ops(&["test", "--device", "cpu", "--case", "no such case"]);
    assert!(code == 1 && stderr.contains("no case ran"), "{stderr}");
    for usage in [["test", "-o", "nothing"], ["test", "--tier", "none"], ["perf", "--limits", "x"]]
    {
        assert_eq!(backend_ops(&usage).0, 2, "{usage:?}");
    }
}

#[test]
fn support_counts_the_cases_that_compile() {
    let (_, stdout, _) =
        backend_ops(&["support", "--json", "--device", &vulkan_id(), "-o", "mean,relu"]);
    let ops: Json = serde_json::from_str(&stdout).unwrap();
    assert_eq!(ops.as_object().unwrap().len(), 2);
    assert!(
        ops["relu"]["cases"].as_u64() > Some(1) && ops["relu"]["supported"] == ops["relu"]["cases"]
    );
}

#[test]
fn perf_reports_rates() {
    let (_, stdout, stderr) =
        backend_ops(&["perf", "--json", "--device", &vulkan_id(), "--case", "add 1x4096"]);
    let timings: Json = serde_json::from_str(&stdout).expect(&stderr);
    assert_eq!(timings[0]["case"], "add 1x4096");
    assert!(timings[0]["bytes_per_second"].as_f64() > Some(0.0), "{stdout}");
}
