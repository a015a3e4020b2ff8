//! The CPU device against the host's real memory.

use vkgraph::llm::{Placement, SessionOptions};
use vkgraph::{DType, Device, DeviceId, Error, Graph, TensorInfo, Weights};

use crate::llm::tiny::Tiny;

/// A device of its own, whose budget no other test draws on.
fn cpu() -> Device {
    Device::open(DeviceId::Cpu).unwrap()
}

#[test]
fn free_memory_leaves_out_what_is_in_use_and_what_is_promised() {
    let device = cpu();
    let (free, total) = (device.free_memory(), device.limits().memory_bytes);
    assert!(free < total, "{free} of {total}");
    // It is never written, so the host does not count it.
    let tensors = [TensorInfo::new("s", DType::F32, [(free / 6) as usize])];
    let _state = device.state(&tensors).unwrap();
    assert!(device.free_memory() < free / 2);
    assert!(matches!(device.state(&tensors), Err(Error::OutOfMemory(_))));
}

/// It holds two intermediate results of `len` numbers at a time.
fn two_intermediates(len: usize) -> Graph {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, [1, 1]).broadcast_to([len / 1024, 1024]);
    graph.output("y", x.softmax().softmax().sum(-1));
    graph
}

#[test]
fn results_that_fit_only_one_by_one_are_refused_before_they_are_written() {
    let device = cpu();
    let graph = two_intermediates((device.free_memory() / 6) as usize);
    let error = device.compile(&graph, &Weights::default()).unwrap_err();
    assert!(matches!(&error, Error::OutOfMemory(it) if it.contains("intermediate")), "{error}");
}

#[test]
fn outputs_count_for_each_program_and_intermediate_results_once_for_a_state() {
    let device = cpu().with_limits("memory_bytes=10000000").unwrap();
    let used = || 10_000_000 - device.free_memory();
    let (state, graph) = (device.state(&[]).unwrap(), two_intermediates(1 << 20));
    let programs = [(); 3].map(|()| device.compile_with(&graph, &[], &state).unwrap());
    assert_eq!(used(), (8 << 20) + 3 * (4 + 4096));
    let larger = device.compile_with(&two_intermediates(3 << 19), &[], &state);
    assert!(matches!(larger, Err(Error::OutOfMemory(_))));
    drop(programs);
    assert_eq!(used(), 8 << 20);
    drop(state);
    assert_eq!(used(), 0);
}

#[test]
#[cfg(unix)]
fn mapped_weights_may_be_larger_than_memory() {
    let device = cpu();
    let len = device.limits().memory_bytes.next_multiple_of(4) * 2;
    let entry = serde_json::json!({"dtype": "F32", "shape": [len / 4], "data_offsets": [0, len]});
    let header = serde_json::json!({ "w": entry }).to_string();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
        .unwrap();
    // The data is a hole, which takes no space.
    file.as_file().set_len(8 + header.len() as u64 + len).unwrap();

    let weights = device.load_safetensors(&file).unwrap();
    assert!(device.free_memory() > 0);
    let graph = Graph::new();
    graph.output("y", graph.weight(weights.info("w").unwrap()).slice(0, ..2) + 1.0);
    let group = Device::group(&[cpu()]).unwrap().placed_for(&graph, 0).unwrap();
    group.load_safetensors(&file).unwrap();
    let capped = device.with_limits("memory_bytes=1000000").unwrap();
    assert!(matches!(capped.load_safetensors(&file), Err(Error::OutOfMemory(_))));
}

#[test]
fn a_model_on_the_cpu_needs_only_its_cache_and_scratch() {
    let model = Tiny::named("llama").open().unwrap();
    let memory = Placement::new(&model, &cpu(), &SessionOptions::default()).unwrap().memory();
    assert!(memory.weights > 0);
    assert_eq!(memory.needed(), memory.cache + memory.scratch);
}
