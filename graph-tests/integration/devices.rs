//! The devices that tests run on.

use vkgraph::{Cache, DType, Device, DeviceId, DeviceKind, DeviceOptions, Graph, Weights};

/// Less than any real device has.
pub const SMALL_LIMITS: &str = "max_binding_bytes=65536,max_workgroups=7,max_shared_bytes=16384,\
                                no_subgroups,no_f16,no_int_dot,no_coopmat";

pub fn cpu() -> Device {
    Device::open(DeviceId::Cpu).unwrap()
}

/// Opens the first Vulkan device, with no cache on disk. Without one, the test fails.
pub fn vulkan() -> Device {
    let id = Device::list()[0].id;
    assert_ne!(id, DeviceId::Cpu, "this test needs a Vulkan device; .ci/test installs one");
    let mut options = DeviceOptions::default();
    options.cache = Cache::Off;
    Device::open_with(Some(id), &options).unwrap()
}

/// The CPU, and a Vulkan device.
pub fn both() -> [Device; 2] {
    [cpu(), vulkan()]
}

/// `.ci/test` runs this first, to learn whether it must install a driver.
#[test]
fn a_vulkan_device_opens() {
    let device = vulkan();
    assert_eq!(*device.info(), Device::list()[0]);
    assert!(device.free_memory() > 0);
}

#[test]
fn the_best_device_is_a_gpu_or_says_why_not() {
    let list = Device::list();
    let is_gpu = |kind| matches!(kind, DeviceKind::Discrete | DeviceKind::Integrated);
    let has_gpu = list.iter().any(|info| is_gpu(info.kind));
    let best = Device::best().unwrap();
    assert_eq!(is_gpu(best.info().kind), has_gpu);
    assert_eq!(best.info().id == DeviceId::Cpu, !has_gpu);
    assert_eq!(best.fallback_reason().is_some(), !has_gpu);
    assert_eq!(list.last().unwrap().id, DeviceId::Cpu);
}

#[test]
#[cfg(target_os = "linux")]
fn the_cpu_stands_in_for_a_missing_driver_or_loader() {
    let folder = tempfile::tempdir().unwrap();
    let empty = folder.path().join("libvulkan.so.1");
    std::fs::write(&empty, "").unwrap();
    for (variable, value) in [("VK_DRIVER_FILES", &*empty), ("LD_LIBRARY_PATH", folder.path())] {
        // The loader reads its environment once, so each case takes a process.
        let mut tests = std::process::Command::new(std::env::current_exe().unwrap());
        tests.args(["devices::a_vulkan_device_opens", "devices::the_best_device"]);
        let report =
            String::from_utf8(tests.env(variable, value).output().unwrap().stdout).unwrap();
        assert!(
            report.contains("opens ... FAILED") && report.contains("why_not ... ok"),
            "{report}"
        );
    }
}

#[test]
fn devices_are_named() {
    for id in [DeviceId::Cpu, DeviceId::Vulkan(12)] {
        assert_eq!(id.to_string().parse::<DeviceId>().unwrap(), id);
    }
    for name in ["", "gpu", "vulkan", "vulkan:", "vulkan:-1", "cpu:0"] {
        assert!(name.parse::<DeviceId>().unwrap_err().to_string().contains("cpu or vulkan:N"));
    }
    let error = Device::open(DeviceId::Vulkan(99)).unwrap_err().to_string();
    assert!(error.contains("there is no vulkan:99"), "{error}");
}

#[test]
fn outputs_can_be_read_in_place() {
    let graph = Graph::new();
    graph.output("doubled", graph.input("x", DType::F32, [3]) * 2.0);
    for (device, direct_outputs) in [(cpu(), true), (vulkan(), false), (vulkan(), true)] {
        let mut options = device.options().clone();
        options.direct_outputs = direct_outputs;
        let device = device.with_options(options);
        let mut program = device.compile(&graph, &Weights::default()).unwrap();
        assert!(program.view("doubled").is_err());
        for x in [1.0_f32, 5.0] {
            program.set("x", &[x, 0.0, -x]).unwrap();
            program.compute().unwrap();
            let expected = [2.0 * x, 0.0, -2.0 * x];
            let is_gpu = device.info().id != DeviceId::Cpu;
            assert_eq!(program.view("doubled").unwrap(), is_gpu.then_some(&expected[..]));
            assert_eq!(program.get::<f32>("doubled").unwrap(), expected);
        }
    }
}
