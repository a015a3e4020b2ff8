//! Memory, recording and submission when all goes well.

use std::{fs, thread};

use super::*;
use crate::compiler::plan::Guard;

#[test]
fn a_chain_is_replayed_however_it_is_cut() {
    let rig = Rig::new();
    // The larger input is staged, and the smaller is not.
    for (words, segment) in [(64, 7), (64, 1), (20_000, 3)] {
        let (mut plan, input, expected) = chain(words, 7);
        cut(&mut plan, segment);
        let mut program = rig.link(&plan).unwrap();
        assert_eq!(run(&mut program, &input).unwrap(), expected);
        assert_ne!(run(&mut program, &vec![0; words]).unwrap(), expected);
        assert_eq!(run(&mut program, &input).unwrap(), expected);
    }
}

#[test]
fn constants_weights_and_state_are_bound_at_their_offsets() {
    let rig = Rig::new();
    let infos = ["a", "b"].map(|name| TensorInfo::new(name, DType::I32, [68]));
    let [weights, state] =
        [0, 1].map(|_| Tensors::allocate(&rig.context, "", &infos, &rig.limits).unwrap());
    let values = Vec::from_iter(0..68_u32);
    weights.write([(1, bytemuck::cast_slice(&values))]).unwrap();
    state.zero().unwrap();

    let mut plan = empty_plan(4, 4);
    let constants = BufferKind::Constants(bytemuck::cast_slice(&[1, 2, 3]).to_vec());
    let constants = add_buffer(&mut plan, constants, 4);
    add_dispatch(&mut plan, STEP, &[("ADDEND", 0), ("LEN", 4)], &[constants, OUTPUT], 1);
    add_dispatch(&mut plan, STEP, &[("ADDEND", 0), ("LEN", 4)], &[INPUT, OUTPUT], 1);
    for (binding, place) in
        plan.dispatches[1].bindings.iter_mut().zip([Place::Weight(0), Place::State(0)])
    {
        (binding.place, binding.bytes) = (place, 256..272);
    }
    let link = |plan: &Plan| {
        let operands = Operands {
            shares_ports: false,
            weights: vec![weights.region(1, &whole(&infos[1]))?],
            state: vec![state.region(1, &whole(&infos[1]))?],
            arena: &rig.arena,
        };
        Program::new(&rig.context, &rig.pipelines, plan.clone(), operands, &rig.limits)
    };
    assert_eq!(run(&mut link(&plan).unwrap(), &[0; 4]).unwrap(), [0, 9, 6, 3]);
    let mut written = [1_u32; 68];
    state.read(1, bytemuck::cast_slice_mut(&mut written)).unwrap();
    assert_eq!(written[63..], [0, 201, 198, 195, 192]);

    plan.dispatches[1].bindings[0].bytes.end += 16;
    assert!(link(&plan).err().unwrap().to_string().contains("out of bounds"));
}

#[test]
fn tensors_survive_the_trip_through_staging_and_several_buffers() {
    let rig = Rig::new();
    let infos = [
        TensorInfo::new("odd", DType::F16, [3]),
        TensorInfo::new("many slots", DType::Q6_K, [700, 512]),
        TensorInfo::new("long rows", DType::Q8_0, [2, 70_016]),
        TensorInfo::new("plain", DType::F32, [50_001]),
        TensorInfo::new("padded", DType::Q4_0, [5, 32]),
        TensorInfo::new("shards", DType::F16, [3, 150_001]),
        TensorInfo::new("shards of blocks", DType::Q5_0, [9001, 96]),
    ];
    let limits = Limits { max_buffer_bytes: 400_000, ..rig.limits.clone() };
    let tensors = Tensors::allocate(&rig.context, "", &infos, &limits).unwrap();
    let region = |index: usize| tensors.region(index, &whole(&infos[index]));
    assert!(!Arc::ptr_eq(&region(0).unwrap().buffer, &region(4).unwrap().buffer));
    assert!(region(5).err().unwrap().to_string().contains("another `max_buffer_bytes`"));
    let noise = |i: usize| ((i as u32).wrapping_mul(0x9e37_79b9) >> 13) as u8;
    let data =
        infos.each_ref().map(|info| Vec::from_iter((info.bytes()..2 * info.bytes()).map(noise)));
    tensors.write(data.iter().map(Vec::as_slice).enumerate()).unwrap();
    for (index, bytes) in data.iter().enumerate() {
        let mut back = vec![0; bytes.len()];
        tensors.read(index, &mut back).unwrap();
        assert!(back == *bytes, "{}", infos[index]);
    }

    let huge = [TensorInfo::new("huge", DType::Q8_0, [2, 400_000])];
    let error = Tensors::allocate(&rig.context, "", &huge, &limits).err().unwrap().to_string();
    assert!(error.contains("\"huge\"") && error.contains("buffers of 390.62 KiB"), "{error}");
}

#[test]
fn programs_in_flight_together_share_an_arena() {
    let rig = Rig::new();
    let limits = Limits { memory_bytes: 1 << 20, ..rig.limits.clone() };
    let used = || limits.memory_bytes - rig.context.free_memory(&limits);
    let chains = [64, 1024, 256].map(|words| chain(words, 5));
    let mut programs = chains.each_ref().map(|(plan, ..)| rig.link(plan).unwrap());
    // Each has an input and an output. The third fits in the second's two arena buffers.
    assert_eq!(used(), 4 * (4 * 64 + 4 * 1024 + 2 * 256));
    for (program, (_, input, _)) in programs.iter_mut().zip(&chains) {
        program.set(0, bytemuck::cast_slice(input)).unwrap();
        program.submit(None).unwrap();
    }
    for (program, (.., expected)) in programs.iter_mut().zip(&chains) {
        let mut output = vec![0_u32; expected.len()];
        program.get(0, bytemuck::cast_slice_mut(&mut output)).unwrap();
        assert_eq!(output, *expected);
    }
    drop(programs);
    assert_eq!(used(), 4 * 2 * 1024);
}

#[test]
fn guards_poison_memory_and_catch_a_stray_write() {
    let rig = Rig::new();
    let (mut plan, input, _) = chain(8, 2);
    plan.dispatches[0].groups.end = 1;
    plan.dispatches[0].grid[0] = 1;
    plan.pipelines[0].constants[1].1 = 4;
    plan.guards.push(Guard { buffer: 2, bytes: 16..32, owner: "the first step".into() });
    let from_poison = u32::MAX.wrapping_mul(3).wrapping_add(1);
    assert_eq!(rig.run(&plan, &input).unwrap()[3..5], [from_poison, 1]);

    plan.guards.push(Guard { buffer: OUTPUT, bytes: 28..32, owner: "the last step".into() });
    assert!(rig.run(&plan, &input).unwrap_err().to_string().contains("beside the last step"));
}

#[test]
fn a_timed_run_computes_too() {
    let (mut plan, input, expected) = chain(4096, 5);
    cut(&mut plan, 2);
    let mut program = Rig::new().link(&plan).unwrap();
    program.set(0, bytemuck::cast_slice(&input)).unwrap();
    for _ in 0..2 {
        program.submit_timed().unwrap();
        let mut output = vec![0_u32; input.len()];
        program.get(0, bytemuck::cast_slice_mut(&mut output)).unwrap();
        assert_eq!(output, expected);
        let times = program.times.dispatches();
        assert_eq!(times.len(), 5);
        assert!(times.iter().flat_map(|time| [time.start, time.end]).is_sorted());
        assert!(times[4].end > Duration::ZERO);
    }
}

#[test]
fn eight_threads_share_a_device_and_its_pipelines() {
    let rig = Rig::new();
    let (mut plan, input, expected) = chain(256, 6);
    cut(&mut plan, 2);
    let work = || {
        let mut program = rig.link_in(&plan, &Arena::default()).unwrap();
        (0..20).for_each(|_| assert_eq!(run(&mut program, &input).unwrap(), expected));
        rig.pipelines.build(&plan, &rig.limits).unwrap()
    };
    let built = thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(work)).map(|thread| thread.join().unwrap())
    });
    assert!(built.iter().all(|pipelines| Arc::ptr_eq(&pipelines[3].raw, &built[0][0].raw)));
    assert!(!Arc::ptr_eq(&built[0][0].raw, &built[0][1].raw));
}

#[test]
fn a_damaged_or_unwritable_cache_is_rebuilt_or_bypassed() {
    let folder = tempfile::tempdir().unwrap();
    let (plan, input, expected) = chain(16, 1);
    let run_with = |cache: &Path| {
        let rig = Rig::with(Some(cache), Duration::from_secs(300));
        assert_eq!(rig.run(&plan, &input).unwrap(), expected);
    };
    thread::scope(|scope| _ = [(); 2].map(|()| scope.spawn(|| run_with(folder.path()))));
    let files = fs::read_dir(folder.path().join("pipelines")).unwrap();
    let [file] = &files.map(|entry| entry.unwrap().path()).collect::<Vec<_>>()[..] else {
        panic!("expected one cache file");
    };
    let good = fs::read(file).unwrap();
    let modified = || fs::metadata(file).unwrap().modified().unwrap();
    let before = modified();
    run_with(folder.path());
    assert_eq!(modified(), before, "a warm start writes nothing");

    let mut foreign = good.clone();
    foreign[8] ^= 1;
    for damaged in [&good[..good.len() / 2], &good[..3], &foreign] {
        fs::write(file, damaged).unwrap();
        run_with(folder.path());
        assert_ne!(fs::read(file).unwrap(), damaged);
    }
    run_with(file);
}

#[test]
#[cfg(unix)]
fn a_process_that_exits_with_its_device_open_saves_its_pipelines_first() {
    const FOLDER: &str = "VKGRAPH_TEST_EXIT_CACHE";
    if let Some(folder) = std::env::var_os(FOLDER) {
        let (plan, input, _) = chain(16, 1);
        let rig = Rig::with(Some(Path::new(&folder)), Duration::from_secs(300));
        rig.run(&plan, &input).unwrap();
        std::process::exit(7);
    }
    let folder = tempfile::tempdir().unwrap();
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.arg("a_process_that_exits_with_its_device_open").env(FOLDER, folder.path());
    assert_eq!(child.output().unwrap().status.code(), Some(7));
    assert_eq!(fs::read_dir(folder.path().join("pipelines")).unwrap().count(), 1);
}
