//! Device memory that the caller divides into tensors.

use vkgraph::{DType, Graph, TensorInfo};

use crate::devices::{cpu, vulkan};

fn noise(len: usize) -> Vec<u8> {
    (0..len as u32).map(|i| (i.wrapping_mul(0x9e37_79b9) >> 13) as u8).collect()
}

#[test]
fn transfers_take_effect_in_order_at_any_byte() {
    // Larger than the staging memory.
    const LEN: usize = 17 << 20;
    let device = vulkan();
    let (buffer, mut transfers) = (device.buffer(LEN as u64).unwrap(), device.transfers().unwrap());
    let mut expected = noise(LEN);
    transfers.write(&buffer, 0, &expected).unwrap();
    for (round, start) in (0..1500).zip((1..).step_by(3)) {
        let (range, to) = (start..start + round % 11, 9001 + round % 7);
        let wide = range.start as u64..range.end as u64;
        transfers.copy(&buffer, wide.clone(), &buffer, to as u64).unwrap();
        expected.copy_within(range.clone(), to);
        transfers.fill(&buffer, wide, round as u8).unwrap();
        expected[range].fill(round as u8);
    }
    let mut found = vec![0; LEN - 1];
    transfers.read(&buffer, 1, &mut found).unwrap();
    assert!(found == expected[1..]);
}

#[test]
fn a_quantized_tensor_is_multiplied_and_read_back_where_it_lies() {
    let device = vulkan();
    let (buffer, mut transfers) = (device.buffer(4096).unwrap(), device.transfers().unwrap());
    let info = TensorInfo::new("w", DType::Q8_0, [5, 96]);
    let values: Vec<f32> =
        (0..480).map(|i| [127.0, 1.0][usize::from(i % 32 > 0)] * (1 << (i / 96)) as f32).collect();
    let bytes = DType::Q8_0.encode(&values).unwrap();
    let placed = transfers.write_tensor(&buffer, 512, info.clone(), &bytes).unwrap();
    let mut part = [0; 300];
    transfers.read_tensor(&placed, 77, &mut part).unwrap();
    assert_eq!(part, bytes[77..377]);

    let g = Graph::new();
    g.output("sums", g.weight(&info).cast(DType::F32).sum(1));
    let mut program = device.compile(&g, &device.placed_weights(&[placed]).unwrap()).unwrap();
    program.compute().unwrap();
    assert_eq!(
        program.get::<f32>("sums").unwrap(),
        [1.0, 2.0, 4.0, 8.0, 16.0].map(|it| it * 474.0)
    );
}

#[test]
fn what_does_not_fit_or_overlaps_is_refused() {
    let device = vulkan();
    let (buffer, mut transfers) = (device.buffer(1024).unwrap(), device.transfers().unwrap());
    let floats = |name| TensorInfo::new(name, DType::F32, [128]);
    let g = Graph::new();
    g.state("b", DType::F32, [128]).assign(g.state("a", DType::F32, [128]));
    let overlapping =
        [(0, "a"), (256, "b")].map(|(at, name)| buffer.place(at, floats(name)).unwrap());
    let state = device.state(&[]).unwrap().beside(&overlapping).unwrap();
    for (error, cause) in [
        (device.compile_with(&g, &[], &state).err(), "overlap, and one is written"),
        (buffer.place(768, floats("x")).err(), "does not fit"),
        (buffer.place(4, floats("x")).err(), "not a multiple of 256"),
        (buffer.place(0, TensorInfo::new("x", DType::Q8_0, [32])).err(), "it is quantized"),
        (transfers.write(&buffer, 1023, &[0; 2]).err(), "outside a buffer of 1024"),
        (transfers.fill(&buffer, 8..u64::MAX, 0).err(), "outside a buffer of 1024"),
        (transfers.copy(&buffer, 0..8, &buffer, 7).err(), "overlap their copy"),
        (transfers.write_tensor(&buffer, 0, floats("x"), &[0; 4]).err(), "is not 4 bytes"),
        (transfers.write(&vulkan().buffer(4).unwrap(), 0, &[0]).err(), "another opening"),
        (device.buffer(u64::MAX).err(), "a buffer holds at most"),
        (cpu().buffer(4).err(), "cannot allocate buffers"),
    ] {
        let message = error.unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
