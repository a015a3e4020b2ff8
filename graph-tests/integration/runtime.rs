//! What `Device`, `Weights`, `State` and `Program` promise, on both back ends.

use std::fmt::Debug;
use std::{fs, thread};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use vkgraph::gguf::{Gguf, Metadata, Writer};
use vkgraph::{DType, Device, Error, Graph, Options, Program, Result, State, TensorInfo, Weights};

use crate::devices;

macro_rules! on_both_back_ends {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn cpu() {
                super::$test(&crate::devices::cpu());
            }

            #[test]
            fn vulkan() {
                super::$test(&crate::devices::vulkan());
            }
        }
    )*};
}

on_both_back_ends!(
    inputs_keep_their_values,
    wrong_names_types_and_lengths_are_named,
    wrong_weights_and_state_are_named,
    weights_come_from_files_and_slices,
    programs_share_state_in_the_order_submitted,
    quantized_state_speaks_gguf,
    resized_state_keeps_its_entries,
    a_memory_budget_is_kept,
    cancelling_before_a_run_spares_the_state,
    threads_get_the_same_bits,
    threads_take_turns_on_one_state,
    things_drop_in_any_order,
);

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

fn floats(name: &str, len: usize) -> TensorInfo {
    TensorInfo::new(name, DType::F32, [len])
}

fn load(device: &Device, name: &str, values: &[f32]) -> Weights {
    device.load_slices([(floats(name, values.len()), bytemuck::cast_slice(values))]).unwrap()
}

/// `y = x * w`, of two elements.
fn product() -> Graph {
    let graph = Graph::new();
    graph.output("y", graph.input("x", DType::F32, [2]) * graph.weight(&floats("w", 2)));
    graph
}

/// `total = total * factor + addend`, which is also the output.
fn update(device: &Device, state: &State, factor: f32, addend: f32) -> Program {
    let graph = Graph::new();
    let total = graph.state("total", DType::F32, [2]);
    total.assign(total * factor + addend);
    graph.output("total", total);
    device.compile_with(&graph, &[], state).unwrap()
}

fn run(program: &mut Program, x: &[f32]) -> Vec<f32> {
    program.set("x", x).unwrap();
    program.compute().unwrap();
    program.get("y").unwrap()
}

fn inputs_keep_their_values(device: &Device) {
    let graph = Graph::new();
    let [x, z, _] = ["x", "z", "unused"].map(|name| graph.input(name, DType::F32, [3]));
    graph.output("y", x - z);
    device.prepare(&graph).unwrap();
    let mut program = device.compile(&graph, &Weights::default()).unwrap();
    assert_eq!(program.inputs(), ["x", "z", "unused"].map(|name| floats(name, 3)));
    assert_eq!(program.outputs(), [floats("y", 3)]);
    program.set("z", &[1.0_f32; 3]).unwrap();
    program.set_bytes("unused", &[0; 12]).unwrap();
    assert_eq!(run(&mut program, &[1.0, 2.0, 3.0]), [0.0, 1.0, 2.0]);
    assert_eq!(run(&mut program, &[7.0, 8.0, 9.0]), [6.0, 7.0, 8.0]);
}

fn wrong_names_types_and_lengths_are_named(device: &Device) {
    let mut program = device.compile(&product(), &load(device, "w", &[2.0, 3.0])).unwrap();
    assert_fails(program.compute(), r#"input "x" F32 (2) was never set"#);
    assert_fails(program.get::<f32>("y"), "no value until a run succeeds");
    assert_fails(program.set("z", &[0.0_f32; 2]), r#"no input named "z" (nearest: "x")"#);
    assert_fails(program.set("x", &[0; 2]), "does not hold I32");
    assert_fails(program.set("x", &[0.0_f32; 3]), "has 2 elements, not 3");
    assert_fails(program.set_bytes("x", &[0; 7]), "has 8 bytes, not 7");
    assert_eq!(run(&mut program, &[1.0, 2.0]), [2.0, 6.0]);
    assert_fails(program.get::<f32>("x"), r#"no output named "x""#);
    assert_fails(program.get::<i32>("y"), "does not hold I32");
    assert_fails(program.get_into("y", &mut [0.0_f32]), "has 2 elements, not 1");
}

fn wrong_weights_and_state_are_named(device: &Device) {
    let (weights, state) = (load(device, "w", &[0.0; 2]), device.state(&[]).unwrap());
    let compile = |sets: &[&Weights]| device.compile_with(&product(), sets, &state);
    assert_fails(compile(&[&Weights::default()]), r#"no weight named "w" (there are none)"#);
    assert_fails(compile(&[&load(device, "w", &[0.0])]), "F32 (2), but it is F32 (1)");
    assert_fails(compile(&[&weights, &load(device, "w", &[1.0; 2])]), "two sets");
    compile(&[&load(device, "v", &[0.0]), &weights, &weights.clone()]).unwrap();

    assert_fails(device.load_slices([(floats("w", 2), &[0; 4][..])]), "has 8 bytes, not 4");
    assert_fails(device.state(&[floats("s", 1), floats("s", 2)]), "two state tensors");
    assert_fails(device.state(&[TensorInfo::new("s", DType::Q8_0, [33])]), "whole blocks");
    assert_fails(device.state(&[floats("s", 1 << 47)]), "out of device memory");

    let graph = Graph::new();
    graph.output("y", graph.state("s", DType::F32, [2]));
    assert_fails(device.compile_with(&graph, &[], &state), r#"no state tensor named "s""#);
    let state = device.state(&[floats("s", 3)]).unwrap();
    assert_fails(device.compile_with(&graph, &[], &state), "but it is F32 (3)");
    assert_fails(state.set("s", &[0.0_f32]), "has 3 elements, not 1");
    assert_fails(state.get::<i32>("s"), "does not hold I32");
}

fn weights_come_from_files_and_slices(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let [gguf, safetensors] = ["a.gguf", "a.safetensors"].map(|name| folder.path().join(name));
    let bytes: &[u8] = bytemuck::cast_slice(&[2.0_f32, 3.0]);
    let mut writer =
        Writer::create(&gguf, &Metadata::new(), &[floats("v", 1), floats("w", 2)]).unwrap();
    writer.write(&[0; 4]).unwrap();
    writer.write(bytes).unwrap();
    writer.finish().unwrap();
    let view = TensorView::new(Dtype::F32, vec![2], bytes).unwrap();
    fs::write(&safetensors, safetensors::serialize([("w", view)], None).unwrap()).unwrap();

    let subset =
        device.load_from_gguf(&Gguf::open(&gguf).unwrap(), |info| info.name == "w").unwrap();
    assert_eq!(subset.tensors(), [floats("w", 2)]);
    for weights in
        [subset, device.load_gguf(&gguf).unwrap(), device.load_safetensors(&safetensors).unwrap()]
    {
        assert_eq!(weights.info("w").unwrap(), &floats("w", 2));
        assert_eq!(
            run(&mut device.compile(&product(), &weights).unwrap(), &[5.0, 7.0]),
            [10.0, 21.0]
        );
    }
}

fn programs_share_state_in_the_order_submitted(device: &Device) {
    let state = device.state(&[floats("other", 1), floats("total", 2)]).unwrap();
    let lowered = device.with_limits("no_subgroups").unwrap();
    let mut double = update(device, &state, 2.0, 0.0);
    let mut add = update(&lowered, &state, 1.0, 1.0);
    state.set("total", &[1.0_f32, 10.0]).unwrap();
    add.submit().unwrap();
    double.submit().unwrap();
    add.submit().unwrap();
    assert_eq!(state.get::<f32>("total").unwrap(), [5.0, 23.0]);
    assert_eq!(double.get::<f32>("total").unwrap(), [4.0, 22.0]);
    assert_eq!(state.get::<f32>("other").unwrap(), [0.0]);
    add.submit().unwrap();
    add.state().reset().unwrap();
    add.compute().unwrap();
    assert_eq!(add.get::<f32>("total").unwrap(), [1.0, 1.0]);
}

fn quantized_state_speaks_gguf(device: &Device) {
    let values: Vec<f32> =
        (0..192).map(|i| if i % 32 == 0 { 127.0 } else { (i % 50) as f32 }).collect();
    let bytes = DType::Q8_0.encode(&values).unwrap();
    let graph = Graph::new();
    let [state, input] =
        [Graph::state, Graph::input].map(|source| source(&graph, "q", DType::Q8_0, [2, 96]));
    graph.output("state", state.cast(DType::F32));
    graph.output("input", input.cast(DType::F32));
    let mut program = device.compile(&graph, &Weights::default()).unwrap();
    program.state().set_bytes("q", &bytes).unwrap();
    program.set_bytes("q", &bytes).unwrap();
    program.compute().unwrap();
    assert_eq!(program.state().get_bytes("q").unwrap(), bytes);
    assert_eq!(program.get::<f32>("state").unwrap(), values);
    assert_eq!(program.get::<f32>("input").unwrap(), values);
}

fn a_memory_budget_is_kept(device: &Device) {
    let device = device.with_limits("memory_bytes=10240").unwrap();
    let tensors = [floats("s", 1500)];
    let state = device.state(&tensors).unwrap();
    assert_eq!(device.free_memory(), 10_240 - device.footprint(&tensors[0]));
    assert!(matches!(device.state(&tensors), Err(Error::OutOfMemory(_))));
    let too_much = device.load_slices([(floats("w", 2048), &[0; 8192][..])]);
    assert_fails(too_much, "8.00 KiB needed for the weights");
    drop(state);
    assert_eq!(device.free_memory(), 10_240);
}

fn cancelling_before_a_run_spares_the_state(device: &Device) {
    let mut program = update(device, &device.state(&[floats("total", 2)]).unwrap(), 1.0, 1.0);
    program.canceller().cancel();
    assert!(matches!(program.compute(), Err(Error::Cancelled)));
    program.compute().unwrap();
    assert_eq!(program.get::<f32>("total").unwrap(), [1.0; 2]);
}

fn threads_get_the_same_bits(device: &Device) {
    let values: Vec<f32> = (0..64 * 64).map(|i| (i as f32).sin()).collect();
    let weights = load(device, "w", &values);
    let work = || {
        let graph = Graph::new();
        let matrix = graph.weight(weights.info("w").unwrap()).reshape([64, 64]);
        let x = graph.input("x", DType::F32, [64]);
        graph.output("y", x.rms_norm(1e-5).linear(matrix).softmax().linear(matrix));
        let mut program = device.compile(&graph, &weights).unwrap();
        values.chunks(64).take(8).map(|x| run(&mut program, x)).collect::<Vec<_>>()
    };
    let results = thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(work)).map(|thread| thread.join().unwrap())
    });
    assert_eq!(results.to_vec(), vec![work(); 8]);
}

fn threads_take_turns_on_one_state(device: &Device) {
    let state = device.state(&[floats("total", 2)]).unwrap();
    let device = device.with_options(one_dispatch_at_a_time());
    thread::scope(|scope| {
        for mut program in [(); 4].map(|()| update(&device, &state, 1.0, 1.0)) {
            scope.spawn(move || (0..25).for_each(|_| program.compute().unwrap()));
        }
    });
    assert_eq!(state.get::<f32>("total").unwrap(), [100.0; 2]);
}

fn things_drop_in_any_order(device: &Device) {
    let device = Device::open(device.info().id).unwrap();
    let weights = load(&device, "w", &[2.0, 3.0]);
    let state = device.state(&[floats("total", 2)]).unwrap();
    let mut program = device.compile(&product(), &weights).unwrap();
    let mut in_flight = update(&device, &state, 1.0, 4.0);
    in_flight.submit().unwrap();
    drop((device, weights, in_flight));
    assert_eq!(run(&mut program, &[1.0; 2]), [2.0, 3.0]);
    drop(program);
    assert_eq!(state.get::<f32>("total").unwrap(), [4.0; 2]);
}

fn one_dispatch_at_a_time() -> Options {
    let mut options = Options::default();
    (options.fusion, options.max_segment_dispatches) = (false, 1);
    options
}

#[test]
fn tensors_stay_on_their_device() {
    let (cpu, vulkan) = (devices::cpu(), devices::vulkan());
    let [on_cpu, on_vulkan] = [&cpu, &vulkan].map(|device| load(device, "w", &[0.0; 2]));
    assert_fails(vulkan.compile(&product(), &on_cpu), r#"weight "w" is on cpu"#);
    assert_fails(cpu.compile(&product(), &on_vulkan), "compiled for cpu");
    assert_fails(devices::vulkan().compile(&product(), &on_vulkan), "another opening");
    let state = cpu.state(&[]).unwrap();
    assert_fails(vulkan.compile_with(&product(), &[&on_vulkan], &state), "the state is on cpu");
}

#[test]
fn a_run_that_is_cancelled_half_way_invalidates_the_state() {
    cancel_half_way(&devices::vulkan());
}

/// The graph is a single stage, on the first member.
#[test]
fn a_group_is_cancelled_within_a_stage() {
    cancel_half_way(&Device::group(&[devices::vulkan(), devices::cpu()]).unwrap());
}

fn cancel_half_way(device: &Device) {
    let device = device.with_options(one_dispatch_at_a_time());
    let graph = Graph::new();
    let total = graph.state("total", DType::F32, [2]);
    (0..100).for_each(|_| total.assign(total + 1.0));
    let mut program = device.compile(&graph, &Weights::default()).unwrap();
    let (state, canceller) = (program.state().clone(), program.canceller());
    // A request that falls between two runs leaves the state valid, so it may take several.
    thread::scope(|scope| {
        let runs = scope
            .spawn(|| (0..1000).any(|_| matches!(program.compute(), Err(Error::InvalidState(_)))));
        while !runs.is_finished() {
            thread::sleep(std::time::Duration::from_micros(300));
            canceller.cancel();
        }
    });
    assert_fails(
        state.get::<f32>("total"),
        "invalid until it is reset, after this: the run was cancelled",
    );
    state.reset().unwrap();
    program.submit().unwrap();
    assert_eq!(state.get::<f32>("total").unwrap(), [100.0; 2]);
}

#[test]
fn only_vulkan_has_a_plan_and_a_profile() {
    let [mut cpu, mut vulkan] = [devices::cpu(), devices::vulkan()]
        .map(|device| update(&device, &device.state(&[floats("total", 2)]).unwrap(), 1.0, 1.0));
    assert!(cpu.plan().is_none());
    assert_fails(cpu.profile(), "only a Vulkan device");
    cpu.compute().unwrap();

    let profile = vulkan.profile().unwrap();
    assert_eq!(profile.dispatches.len(), vulkan.plan().unwrap().dispatches());
    assert!(profile.dispatches.iter().all(|each| !each.kernel.is_empty() && each.bytes > 0.0));
    assert_eq!(vulkan.get::<f32>("total").unwrap(), [1.0; 2]);
}

#[test]
#[cfg(target_os = "linux")]
fn uploaded_weights_leave_the_memory_of_the_process() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("resident.gguf");
    let tensors = [floats("a", 5 << 20), floats("b", 1001), floats("c", 3 << 20)];
    let mut writer = Writer::create(&path, &Metadata::new(), &tensors).unwrap();
    tensors.iter().for_each(|info| writer.write(&vec![7; info.bytes()]).unwrap());
    writer.finish().unwrap();
    let resident_kib = || -> usize {
        let mappings = fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, rest) = mappings.split_once("resident.gguf").unwrap();
        rest.split_once("Rss:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };

    let file = Gguf::open(&path).unwrap();
    devices::vulkan().load_from_gguf(&file, |_| true).unwrap();
    assert!(resident_kib() < 256, "{} KiB", resident_kib());
    assert!(file.data("a").unwrap().iter().step_by(1024).all(|&byte| byte == 7));
    assert!(resident_kib() >= 20 << 10, "{} KiB", resident_kib());
}

fn resized_state_keeps_its_entries(device: &Device) {
    // At 300 entries, each tensor lies in several buffers.
    let device = device.with_limits("max_buffer_bytes=8192,memory_bytes=1000000").unwrap();
    for dtype in [DType::F16, DType::Q8_0] {
        let mut state = device.state(&[TensorInfo::new("pool", dtype, [0, 32])]).unwrap();
        let mut expected = Vec::new();
        for entries in [3, 300, 777, 130, 131] {
            state.resize("pool", entries).unwrap();
            expected.resize(dtype.encode(&vec![0.0; 32 * entries]).unwrap().len(), 0);
            assert_eq!(state.get_bytes("pool").unwrap(), expected, "{dtype}, {entries} entries");
            expected = (0..expected.len()).map(|at| ((at + entries) % 59) as u8).collect();
            state.set_bytes("pool", &expected).unwrap();
        }
        let clone = state.clone();
        assert!(state.resize("pool", 1).unwrap_err().to_string().contains("a clone of the state"));
        drop(clone);
        assert!(matches!(state.resize("pool", 100_000), Err(Error::OutOfMemory(_))));
        assert_eq!(state.get_bytes("pool").unwrap(), expected);
    }
    let mut bytes = device.state(&[TensorInfo::new("bytes", DType::U8, [4, 3])]).unwrap();
    assert!(bytes.resize("bytes", 5).unwrap_err().to_string().contains("whole words"));
}
