//! No sample changes another's result. A random network runs on a batch, and on the same batch with
//! one sample poisoned. The other samples must come out the same, to the bit.

use vkgraph::DType::{self, F16, F32, I32, Q8_0};
use vkgraph::{Attention, Conv, Interpolation, Recurrence, Tensor};

use super::{INF, NAN};
use crate::case::Suite;
use crate::data::{Fill, Rng};
use crate::ops::RANDOM;
use crate::scene::Scene;

const FULL: usize = 240;
const KINDS: usize = 12;
const POISONS: &[f64] = &[INF, -INF, NAN, 1e12, -3.4e38];

/// From `(B, T, C)` to the same shape.
type Layer<'g> = Box<dyn Fn(Tensor<'g>) -> Tensor<'g> + 'g>;

pub fn add(suite: &mut Suite) {
    for seed in 0..FULL {
        let case = suite.case(RANDOM, format!("poisoned sample {seed}"), move |scene| {
            build(scene, seed, &mut Rng::new(&format!("poison {seed}")));
        });
        case.exact().quick_if(seed < KINDS);
    }
}

fn build(scene: &Scene, seed: usize, rng: &mut Rng) {
    // The first cases have tokens enough for the tiled kernels.
    let tokens = if seed < 4 * KINDS { 40 } else { rng.pick(&[1, 5, 40, 67]) };
    let shape = [rng.pick(&[2, 3]), tokens, rng.pick(&[32, 64])];
    let (sample_len, victim) = (shape[1] * shape[2], rng.below(shape[0]));
    let (poison, every) = (rng.pick(POISONS), rng.pick(&[1, 97, sample_len]));
    let first = victim * sample_len + rng.below(every.min(sample_len));
    let is_hit =
        move |i: usize| i / sample_len == victim && i.abs_diff(first).is_multiple_of(every);
    let values = Fill::each(|index, _| Rng::at(index as u64).bell());
    let batches =
        [values.clone(), values.with(poison, is_hit)].map(|it| scene.input(F32, shape, it));

    let mut kinds = vec![seed % KINDS];
    kinds.extend((0..(seed / KINDS).min(1) * rng.below(3)).map(|_| rng.below(KINDS)));
    let layers: Vec<_> = kinds.into_iter().map(|kind| layer(kind, scene, shape, rng)).collect();
    let [clean, poisoned] = batches.map(|x| layers.iter().fold(x, |x, layer| layer(x)));
    for sample in (0..shape[0]).filter(|&sample| sample != victim) {
        scene.output(clean.slice(0, sample..=sample) - poisoned.slice(0, sample..=sample));
    }
}

fn layer<'g>(kind: usize, scene: &'g Scene, shape: [usize; 3], rng: &mut Rng) -> Layer<'g> {
    let (g, [samples, tokens, width]) = (&scene.graph, shape);
    let (all, owners) = (samples * tokens, g.arange(samples * tokens).floor_div(tokens as i32));
    let starts = g.arange(samples + 1) * tokens as i32;
    let packed = Attention::new().sequences(starts, starts);
    let blocks = Attention::new().mask(owners.reshape([all, 1, 1]).equals(owners));
    let attend = move |x: Tensor<'g>, cache: DType, options| {
        let heads = x.reshape([all, width / 32, 32]);
        heads.attention(heads.cast(cache), (heads * 0.5).cast(cache), options).reshape(shape)
    };
    let weight = |dtype, shape: &[usize]| scene.weight_of(dtype, shape, Fill::bell(0.15));
    match kind {
        0 => Box::new(move |x| attend(x, F16, packed)),
        1 => Box::new(move |x| attend(x, F16, blocks.causal())),
        2 => {
            let cache = rng.pick(&[F32, Q8_0]);
            Box::new(move |x| attend(x, cache, packed.causal()))
        }
        3 => {
            let options = rng.pick(&[packed, packed.causal(), blocks]);
            Box::new(move |x| {
                let y = attend(x, F32, options);
                g.gradients((y * y).reshape([all * width]).sum(0), &[x])[0]
            })
        }
        4 => {
            let (filters, conv) = (weight(F16, &[width, width, 3]), Conv::new().padding([1]));
            Box::new(move |x| x.transpose(1, 2).conv(filters, &conv).transpose(1, 2))
        }
        5 => {
            let filters = weight(rng.pick(&[F16, F32]), &[width, width, 3]);
            Box::new(move |x| {
                let y = x.transpose(1, 2).conv_transpose(filters, &Conv::new().stride([2]));
                y.slice(2, ..tokens).transpose(1, 2)
            })
        }
        6 => {
            let matrix = weight(rng.pick(&[F16, F32, Q8_0]), &[width, width]);
            Box::new(move |x| x.rms_norm(1e-5).linear(matrix))
        }
        7 => {
            let experts = weight(rng.pick(&[F16, Q8_0]), &[3, width, width]);
            let ids = scene.input(I32, [all, 1], Fill::ids(3));
            Box::new(move |x| x.reshape([all, 1, width]).expert_linear(experts, ids).reshape(shape))
        }
        8 => {
            let start =
                Recurrence::new(g.full([samples, width / 16, 16, 16], 0.0)).sequences(owners);
            Box::new(move |x| {
                let x = x.reshape([1, all, width / 16, 16]);
                x.gated_linear_attn(x, x, x.sigmoid(), 0.25, start).0.reshape(shape)
            })
        }
        9 => Box::new(|x| x.layer_norm(1e-5).softmax().cumsum(1)),
        10 => Box::new(move |x| {
            x.rfft().irfft(width).transpose(1, 2).group_norm(4, 1e-5).transpose(1, 2)
        }),
        _ => Box::new(move |x| {
            let linear = Interpolation::Linear { align_corners: false };
            x.top_k(width / 2).0.interpolate([tokens, width], linear).fwht()
        }),
    }
}
