//! The `backend-ops` program, on a small part of its quick set.

use std::ffi::OsStr;
use std::process::Command;

use serde_json::Value as Json;

use crate::devices::vulkan;

/// The exit code, stdout and stderr.
pub fn backend_ops(arguments: &[&str]) -> (i32, String, String) {
    backend_ops_with(&[], arguments)
}

/// The same, with more in its environment.
pub fn backend_ops_with(variables: &[(&str, &OsStr)], arguments: &[&str]) -> (i32, String, String) {
    let cache = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_backend-ops"));
    command.env("VKGRAPH_CACHE_DIR", cache.path()).envs(variables.iter().copied());
    let output = command.args(arguments).output().unwrap();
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

pub fn vulkan_id() -> String {
    vulkan().info().id.to_string()
}

#[test]
fn the_fast_cpu_kernels_agree_with_the_reference() {
    passes("cpu", &[], 400);
}

#[test]
fn the_cpu_agrees_with_pytorch() {
    passes("cpu", &["--full", "--case", "golden"], 200);
}

#[test]
fn vulkan_agrees_with_the_reference() {
    passes(&vulkan_id(), &["-o", "swiglu,kv_cache_append,acc,layer_norm"], 6);
}

#[test]
fn shared_pipelines_give_the_bits_of_specialized_ones() {
    let some = "layer_norm,soft_max,mean,scale";
    passes(&vulkan_id(), &["--shared", "--tier", "native", "-o", some], 6);
    let sizes = ["sizes", "--case", "recurrence", "--layers=1", "--count=4", "--compared=2"];
    let (code, stdout, stderr) = backend_ops(&[&sizes[..], &["--device", &vulkan_id()]].concat());
    assert!(code == 0 && stdout.matches(": shared ").count() == 2, "{stdout}{stderr}");
}

#[test]
fn gradients_agree_with_pytorch_and_with_finite_differences() {
    let gpu = vulkan_id();
    let some = "view,slice,set_rows,cross_entropy_loss,conv_2d_dw";
    for selection in [&["cpu"][..], &[gpu.as_str(), "--tier", "native", "-o", some]] {
        let (code, stdout, stderr) = backend_ops(&[&["grad", "--device"], selection].concat());
        assert_eq!(code, 0, "{stdout}{stderr}");
    }
    let (code, _, stderr) = backend_ops(&["grad", "--device", "cpu", "-o", "argsort"]);
    assert!(code == 1 && stderr.contains("no case ran"), "{stderr}");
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

#[test]
fn stress_passes_in_small_with_tensors_in_several_buffers() {
    let limits = "max_buffer_bytes=400000";
    let arguments = ["stress", "--json", "--scale", "1e-4", "--limits", limits];
    let (code, stdout, stderr) =
        backend_ops(&[&arguments[..], &["--device", &vulkan_id()]].concat());
    assert_eq!(code, 0, "{stdout}{stderr}");
    let reports: Vec<Json> = serde_json::from_str(&stdout).unwrap();
    assert_eq!(reports.len(), 11);
    assert!(
        reports.iter().all(|it| it["later_run"]["longest_ms"].as_f64() > Some(0.0)),
        "{stdout}"
    );
}

#[test]
fn memory_stays_flat_over_steps_and_compilations() {
    for device in ["cpu", &vulkan_id()] {
        let arguments = ["soak", "--steps", "2000", "--cycles", "100", "--device", device];
        let (code, stdout, stderr) = backend_ops(&arguments);
        assert!(code == 0 && stdout.matches("device +0 bytes").count() == 2, "{stdout}{stderr}");
    }
}

#[test]
fn processes_share_a_cache_folder_even_if_it_is_read_only() {
    let (folder, device) = (tempfile::tempdir().unwrap(), vulkan_id());
    let run = |case| {
        let cache = [("VKGRAPH_CACHE_DIR", folder.path().as_os_str())];
        let arguments = ["test", "--device", &device, "--tier", "native", "--case", case];
        let (code, stdout, stderr) = backend_ops_with(&cache, &arguments);
        assert_eq!(code, 0, "{stdout}{stderr}");
    };
    std::thread::scope(|scope| {
        _ = ["add1 f32", "neg f32"].map(|case| scope.spawn(move || run(case)))
    });
    let pipelines = folder.path().join("pipelines");
    assert_eq!(std::fs::read_dir(&pipelines).unwrap().count(), 1);

    let writable = std::fs::metadata(&pipelines).unwrap().permissions();
    let mut read_only = writable.clone();
    read_only.set_readonly(true);
    std::fs::set_permissions(&pipelines, read_only).unwrap();
    run("abs f32");
    std::fs::set_permissions(&pipelines, writable).unwrap();
}
