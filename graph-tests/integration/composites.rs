//! What composite ops cost at the sizes of real models, and their statistics.

use vkgraph::DType::{F32, I32};
use vkgraph::{Conv, Graph, GridSample, Limits, Options, Plan, Shape, Stft, Tensor, Weights};

use crate::devices::{cpu, vulkan};

const MIB: u64 = 1 << 20;

/// The plan of `op` on `F32` inputs, for a usual GPU.
fn plan<const COUNT: usize>(
    shapes: [&[usize]; COUNT],
    op: impl for<'g> Fn([Tensor<'g>; COUNT]) -> Tensor<'g>,
) -> Plan {
    let g = Graph::new();
    let input = |i: usize| g.input(&format!("x{i}"), F32, Shape::from(shapes[i]));
    g.output("y", op(std::array::from_fn(input)));
    let mut limits = Limits::default();
    (limits.max_bindings, limits.max_binding_bytes) = (32, 1 << 30);
    let plan = Plan::new(&g, &limits, &Options::default()).unwrap();
    println!("{shapes:?}: {} dispatches, {} MiB", plan.dispatches(), plan.arena_bytes() / MIB);
    plan
}

#[test]
fn composites_take_few_dispatches() {
    let stft = plan([&[480_000], &[400]], |[x, window]| x.stft(window, &Stft::new(400, 160)));
    assert!(stft.dispatches() <= 6);
    assert_eq!(plan([&[99, 2], &[2]], |[a, b]| a.complex_mul(b).complex_abs()).dispatches(), 1);

    let image: &[usize] = &[1, 64, 56, 56];
    let convolved = plan([image, &[64, 64, 3, 3]], |[x, w]| x.conv(w, &Conv::new()));
    let normalized = plan([image, &[64, 64, 3, 3], &[4, 64]], |[x, w, vectors]| {
        let [mean, variance, gain, bias] = vectors.chunk(0).map(|it| it.reshape([64]));
        x.conv(w, &Conv::new()).batch_norm(mean, variance, gain, bias, 1e-5).relu()
    });
    assert_eq!(normalized.dispatches(), convolved.dispatches());

    let lstm = plan([&[1000, 1, 128], &[512, 128]], |[x, w]| x.lstm(w, w, None, None).0);
    let gru = plan([&[1000, 1, 128], &[384, 128]], |[x, w]| x.gru(w, w, None, None).0);
    assert!(lstm.dispatches() <= 8 && gru.dispatches() <= 8);
    let trained = plan([&[100, 1, 128], &[512, 128]], |[x, w]| {
        x.graph().gradients(x.lstm(w, w, None, None).0.flatten(0, -1).sum(0), &[w])[0]
    });
    assert!(trained.dispatches() <= 5 * 100 + 20);
    let wide = plan([&[50, 1, 512], &[2048, 512]], |[x, w]| x.lstm(w, w, None, None).0);
    assert!(wide.dispatches() <= 2 * 50 + 4);
    let upsampled = plan([&[1, 2, 40, 60], &[1, 9, 8, 8, 40, 60]], |[x, z]| x.convex_upsample(z));
    assert!(upsampled.dispatches() <= 6);
    let noise = plan([&[4]], |[seed]| seed.cast(I32).randn([4, 64, 64]));
    assert!(noise.dispatches() <= 3);
}

#[test]
fn taps_are_not_all_held_at_once() {
    // GroundingDINO's encoder. Its result has 13 MiB, and all its taps 830.
    let levels = [[100, 100], [50, 50], [25, 25], [13, 13]];
    let shapes: [&[usize]; 3] = [&[1, 13294, 8, 32], &[1, 13294, 8, 4, 4, 2], &[1, 13294, 8, 4, 4]];
    let attention = plan(shapes, |[x, at, weights]| x.ms_deform_attn(&levels, at, weights));

    // The image and the result have 16 MiB each.
    let warp = plan([&[1, 64, 256, 256], &[1, 256, 256, 2]], |[x, grid]| {
        x.grid_sample(grid, &GridSample::new())
    });
    assert!(attention.arena_bytes() < 830 / 5 * MIB);
    assert!(warp.arena_bytes() < 56 * MIB && warp.dispatches() <= 12);
}

#[test]
fn a_seed_in_state_continues_its_sequence() {
    for device in [cpu(), vulkan()] {
        let g = Graph::new();
        let seed = g.state("seed", I32, [4]);
        g.output("y", seed.randn([2, 20_000]));
        seed.assign(seed.advance_seed(20_000));
        let mut program = device.compile(&g, &Weights::default()).unwrap();
        let [first, second] = [(); 2].map(|()| {
            program.compute().unwrap();
            program.get::<f32>("y").unwrap()
        });
        assert_eq!(first[20_000..], second[..20_000]);
        let moment = |power| first.iter().map(|&x| f64::from(x).powi(power)).sum::<f64>() / 4e4;
        // Four standard errors each.
        for (power, wanted, bound) in [(1, 0.0, 0.02), (2, 1.0, 0.029), (4, 3.0, 0.2)] {
            assert!((moment(power) - wanted).abs() < bound, "moment {power} is {}", moment(power));
        }
    }
}
