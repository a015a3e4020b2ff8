//! A graph that is spread over several devices gives what it gives on one.

use vkgraph::llm::{Logits, Placement, SessionOptions};
use vkgraph::{DType, Device, Error, Graph, TensorInfo};

use crate::devices::{cpu, vulkan};
use crate::llm::tiny::{Tiny, VOCABULARY};
use crate::llm::{PEER_TOLERANCE, assert_close, golden, tokens};

/// A logical device of its own with this much memory.
fn reopened(bytes: u64) -> Device {
    let device = Device::open(vulkan().info().id).unwrap();
    device.with_limits(&format!("memory_bytes={bytes}")).unwrap()
}

#[test]
fn values_and_state_cross_devices_in_both_directions() {
    const WIDTH: usize = 256;
    let infos = ["a", "b"].map(|name| TensorInfo::new(name, DType::F32, [WIDTH, WIDTH]));
    let g = Graph::new();
    let [a, b] = [&infos[0], &infos[1]].map(|info| g.weight(info));
    let x = g.input("x", DType::F32, [1, WIDTH]);
    let total = g.state("total", DType::F32, [1, WIDTH]);
    let first = x.linear(a);
    total.assign(total + first);
    let (largest, at) = first.linear(b).top_k(1);
    // Back on the first device, with its state as the first stage left it.
    g.output("y", (x * largest).linear(a) + total);
    g.output("at", at);

    let values: Vec<f32> = (0..WIDTH * WIDTH).map(|i| (i as f32).sin() / 16.0).collect();
    let run = |device: &Device| {
        let bytes: &[u8] = bytemuck::cast_slice(&values);
        let weights = device.load_slices(infos.iter().map(|info| (info.clone(), bytes))).unwrap();
        let mut program = device.compile(&g, &weights).unwrap();
        program.set("x", &values[..WIDTH]).unwrap();
        (0..2).for_each(|_| program.compute().unwrap());
        let total = program.state().get::<f32>("total").unwrap();
        ([program.get::<f32>("y").unwrap(), total].concat(), program.get::<i32>("at").unwrap())
    };
    let group = Device::group(&[reopened(400_000), cpu()]).unwrap().placed_for(&g, 20_000).unwrap();
    assert!(group.shares().iter().all(|(_, bytes)| *bytes >= infos[0].bytes() as u64));
    let ((spread, spread_at), (alone, alone_at)) = (run(&group), run(&cpu()));
    assert_close(&spread, &alone, 1e-4, "y and the state");
    assert_eq!(spread_at, alone_at);

    let too_small = Device::group(&[reopened(400_000), reopened(100_000)]).unwrap();
    let error = too_small.placed_for(&g, 0).unwrap_err();
    assert!(matches!(&error, Error::OutOfMemory(why) if why.contains("\"b\"")), "{error}");
}

#[test]
fn a_model_too_large_for_one_device_runs_on_two_and_the_cpu() {
    let model = Tiny::named("llama").open().unwrap();
    let mut options = SessionOptions::default();
    (options.context, options.batch) = (Some(32), 32);
    let memory = Placement::new(&model, &vulkan(), &options).unwrap().memory();
    let each = memory.scratch + (memory.weights + memory.cache) * 2 / 5;
    let error = Placement::new(&model, &reopened(each), &options).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory(_)), "{error}");

    let group = Device::group(&[reopened(each), reopened(each), cpu()]).unwrap();
    let placement = Placement::new(&model, &group, &options).unwrap();
    let shares: Vec<u64> = placement.device().shares().iter().map(|(_, bytes)| *bytes).collect();
    assert!(shares.len() == 3 && !shares.contains(&0), "{shares:?}");

    let (mut session, tokens, expected) = (placement.load().unwrap(), tokens(), golden("llama"));
    let (last, prompt) = tokens.split_last().unwrap();
    let (of_prompt, of_last) = expected.split_at(prompt.len() * VOCABULARY);
    assert_close(session.feed(prompt, Logits::All).unwrap(), of_prompt, PEER_TOLERANCE, "prompt");
    assert_close(session.feed(&[*last], Logits::Last).unwrap(), of_last, PEER_TOLERANCE, "step");
}

#[test]
fn experts_go_to_the_cpu_first_and_are_streamed_for_many_tokens() {
    // gpt-oss has biases beside its experts, which must go with them.
    let (model, mut options) = (Tiny::named("gpt-oss").open().unwrap(), SessionOptions::default());
    (options.context, options.batch) = (Some(256), 256);
    let whole = Placement::new(&model, &vulkan(), &options).unwrap().memory();
    let of_experts = |info: &&TensorInfo| info.name.contains("_exps");
    let experts: u64 =
        model.file().tensors().iter().filter(of_experts).map(|it| it.bytes() as u64).sum();
    // There is room for the slots of one layer, but not for another layer beside those.
    let gpu = reopened(whole.needed() - experts / 4);
    let placement =
        Placement::new(&model, &Device::group(&[gpu.clone(), cpu()]).unwrap(), &options).unwrap();
    let (shares, table) =
        (placement.device().shares(), model.file().info("token_embd.weight").unwrap());
    assert_eq!(
        (placement.device().offloaded_layers(), shares[1].1),
        (2, experts + table.bytes() as u64)
    );

    let (mut session, expected) = (placement.load().unwrap(), golden("gpt-oss"));
    let first = session.feed(&tokens()[..1], Logits::All).unwrap();
    assert_close(first, &expected[..VOCABULARY], PEER_TOLERANCE, "on the CPU");
    let (free, long) = (gpu.free_memory(), tokens().repeat(12));
    // With many threads, the CPU would be the faster one even here.
    let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let streamed = one_thread.install(|| session.feed(&long[1..], Logits::All).unwrap().to_vec());
    assert_close(&streamed[..20 * VOCABULARY], &expected[VOCABULARY..], PEER_TOLERANCE, "streamed");
    assert!(free - gpu.free_memory() > experts / 2);
}
