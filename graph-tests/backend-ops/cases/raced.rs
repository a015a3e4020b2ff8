//! The cases that `benches/race_ops.py` also builds in ggml. It finds each by its name, which ends
//! in the shape of `x`.

use vkgraph::DType::{F16, F32, I32, Q4_K};
use vkgraph::nn::{Init, Module, Optimizer};
use vkgraph::{Conv, Interpolation, Padding, Pool, Recurrence, Tensor};

use super::dims;
use super::training::back;
use crate::case::{Set, Suite};
use crate::data::Fill;
use crate::scene::Scene;

/// 64 MiB, which is more than a GPU's cache holds.
const MATRIX: &[usize] = &[4096, 4096];
const IMAGES: &[usize] = &[4, 256, 128, 128];
const VOCABULARY: usize = 151_936;

struct Races<'a>(&'a mut Suite);

impl Races<'_> {
    fn add(
        &mut self,
        op: &'static str,
        variant: &str,
        shape: &[usize],
        build: impl for<'g> Fn(&'g Scene, Tensor<'g>) -> Tensor<'g> + Send + Sync + 'static,
    ) {
        let (name, shape) = (format!("raced {variant} {}", dims(shape)), shape.to_vec());
        let case = self.0.case(op, name.replace("  ", " "), move |s| {
            s.output(build(s, s.floats(&shape[..])));
        });
        case.set(Set::Perf);
    }
}

pub fn add(suite: &mut Suite) {
    let races = &mut Races(suite);
    rows(races);
    selections(races);
    copies(races);
    images(races);
    convolutions(races);
    sequences(races);
    training(races);
}

fn like<'g>(s: &'g Scene, x: Tensor<'g>) -> Tensor<'g> {
    s.floats(x.shape())
}

fn flat(x: Tensor<'_>) -> Tensor<'_> {
    x.reshape([x.shape().elements()])
}

fn rows(races: &mut Races<'_>) {
    fn masked<'g>(s: &'g Scene, x: Tensor<'g>) -> Tensor<'g> {
        let slopes = s.graph.alibi_slopes(x.extent(0), 8.0).reshape([x.extent(0), 1, 1]);
        x * 0.125 + s.input(F16, &x.shape()[1..], Fill::Typical) * slopes
    }
    let scores = &[32, 512, 1024];
    races.add("soft_max", "masked", scores, |s, x| masked(s, x).softmax());
    races.add("soft_max", "sinks", scores, |s, x| {
        masked(s, x).softmax_with_sinks(s.floats([x.extent(0), 1, 1]))
    });
    for shape in [MATRIX, &[1, 1_000_003], &[1, VOCABULARY]] {
        races.add("soft_max", "", shape, |_, x| x.softmax());
        races.add("cumsum", "", shape, |_, x| x.cumsum(-1));
    }
    races.add("norm", "", MATRIX, |_, x| x.layer_norm(1e-5));
    races.add("rms_norm", "", MATRIX, |_, x| x.rms_norm(1e-5));
    races.add("l2_norm", "", &[131_072, 128], |_, x| x.l2_norm(1e-5));
    races.add("group_norm", "", &[2, 320, 128, 128], |_, x| x.group_norm(32, 1e-5));
    races.add("sum", "", MATRIX, |_, x| flat(x).sum(0));
    races.add("mean", "", MATRIX, |_, x| x.mean(-1));
    races.add("count_equal", "", MATRIX, |s, x| {
        let [a, b] = [(); 2].map(|()| s.input(I32, x.shape(), Fill::Typical));
        flat(a.equals(b)).sum(0)
    });
}

fn selections(races: &mut Races<'_>) {
    for shape in [[1, VOCABULARY], [128, VOCABULARY]] {
        races.add("argmax", "", &shape, |_, x| x.argmax());
        races.add("top_k", "40", &shape, |_, x| x.top_k(40).1);
    }
    races.add("top_k", "8", &[16_384, 256], |_, x| x.top_k(8).1);
    races.add("top_k", "512", &[64, 32_768], |_, x| x.top_k(512).1);
    races.add("top_k", "qsa", &[8192, 64], |s, x| {
        let cells = 4 * x.extent(0);
        let expanded = x.get_rows(s.ints([cells], Fill::each(|i, _| (i / 4) as f64)));
        let mask = s.input(F16, [x.extent(1), cells], Fill::Typical);
        (expanded.transpose(0, 1) + mask).top_k(512).1
    });
    for shape in [[4096, 1024], [1, VOCABULARY]] {
        races.add("argsort", "", &shape, |_, x| x.argsort());
    }
}

fn copies(races: &mut Races<'_>) {
    races.add("repeat", "", &[2048, 2048], |_, x| x.repeat([2, 2]));
    races.add("concat", "", MATRIX, |s, x| s.graph.concat(&[x, like(s, x)], 1));
    races.add("transpose", "", MATRIX, |_, x| x.transpose(0, 1));
    races.add("pad", "", IMAGES, |_, x| x.pad([[1, 1]; 2], Padding::Constant(0.0)));
    races.add("pad", "circular", IMAGES, |_, x| x.pad([[1, 1]; 2], Padding::Circular));
    races.add("roll", "", IMAGES, |_, x| x.roll([3, 3]));
    races.add("diag", "", &[1024, 128], |_, x| x.diag_embed());
    races.add("tri", "", MATRIX, |_, x| x.tril(0));
    races.add("diag_mask_inf", "", &[16, 1024, 1024], |s, x| {
        s.graph.full(&x.shape()[1..], 1.0).tril(0).select(x, f32::NEG_INFINITY)
    });
    races.add("set", "", MATRIX, |s, x| {
        x.as_strided_scatter(s.floats([x.extent(0), 1024]), [x.extent(1), 1], 0)
    });
    races.add("acc", "", MATRIX, |s, x| {
        let window = x.slice(1, ..1024);
        x.as_strided_scatter(window + like(s, window), [x.extent(1), 1], 0)
    });
    races.add("get_rows", "", MATRIX, |s, x| x.get_rows(ids_of_rows(s, x)));
    races.add("get_rows", "q4_k", MATRIX, |s, x| {
        s.weight(Q4_K, x.shape()).get_rows(ids_of_rows(s, x))
    });
    races.add("add_id", "", &[512, 8, 4096], |s, x| {
        x + s.floats([32, x.extent(2)]).get_rows(s.ints(&x.shape()[..2], Fill::ids(32)))
    });
    races.add("timestep_embedding", "", &[16_384], |_, x| x.timestep_embedding(1024, 1e4));
}

fn ids_of_rows<'g>(s: &'g Scene, x: Tensor<'g>) -> Tensor<'g> {
    s.ints([x.extent(0)], Fill::ids(x.extent(0)))
}

fn images(races: &mut Races<'_>) {
    for (name, mode) in [
        ("nearest", Interpolation::Nearest),
        ("bilinear", Interpolation::Linear { align_corners: false }),
        ("bicubic", Interpolation::Cubic { a: -0.75, align_corners: false }),
    ] {
        races.add("upscale", name, &[1, 256, 128, 128], move |_, x| x.interpolate([256; 2], mode));
    }
    races.add("upscale", "antialiased", IMAGES, |_, x| {
        x.interpolate([48; 2], Interpolation::LinearAntialiased)
    });
    let pool = || Pool::new([3, 3]).stride([2]).padding([1]);
    races.add("pool_2d", "max", IMAGES, move |_, x| x.max_pool(&pool()).0);
    races.add("pool_2d", "mean", IMAGES, move |_, x| x.avg_pool(&pool()));
    let padded = || Conv::new().padding([1]);
    races.add("im2col", "", &[1, 256, 128, 128], move |_, x| x.im2col([3; 2], &padded()).cast(F16));
    races.add("im2col_3d", "", &[1, 32, 8, 64, 64], move |_, x| {
        x.im2col([3; 3], &padded()).cast(F16)
    });
}

/// The variant is the shape of the filters.
fn convolutions(races: &mut Races<'_>) {
    let mut add = |op, shape: &[usize], filters: &'static [usize], dtype, conv: Conv| {
        races.add(op, &dims(filters), shape, move |s, x| match op.contains("transpose") {
            true => x.conv_transpose(s.weight(dtype, filters), &conv),
            false => x.conv(s.weight(dtype, filters), &conv),
        });
    };
    add("conv_2d", &[16, 256, 19, 19], &[4096, 256, 4, 4], F16, Conv::new());
    add("conv_2d", &[1, 32, 1536, 1536], &[64, 32, 3, 3], F16, Conv::new());
    add("conv_2d", &[8, 128, 16, 16], &[512, 128, 3, 3], F16, Conv::new());
    add("conv_2d", &[1, 3, 224, 224], &[8, 3, 3, 3], F16, Conv::new());
    add("conv_2d_dw", IMAGES, &[256, 1, 3, 3], F32, Conv::new().padding([1]).groups(256));
    add("conv_transpose_1d", &[1, 256, 2048], &[256, 128, 8], F32, Conv::new().stride([4]));
    add("conv_transpose_2d", &[1, 256, 64, 64], &[256, 128, 4, 4], F16, Conv::new().stride([2]));
}

/// `x` is the values, `(B, T, H, D)`.
fn sequences(races: &mut Races<'_>) {
    fn small<'g>(s: &'g Scene, shape: &[usize]) -> Tensor<'g> {
        s.input(F32, shape, Fill::uniform(0.0..0.1))
    }
    fn start<'g>(s: &'g Scene, x: Tensor<'g>, key_len: usize) -> Recurrence<'g> {
        Recurrence::new(s.floats([x.extent(0), x.extent(2), x.extent(3), key_len]))
    }
    fn results<'g>(s: &'g Scene, (results, states): (Tensor<'g>, Tensor<'g>)) -> Tensor<'g> {
        s.output(states);
        results
    }
    races.add("ssm_conv", "", &[1, 5120, 2051], |s, x| x.ssm_conv(s.floats([x.extent(1), 4])));
    races.add("ssm_scan", "", &[1, 512, 80, 64], |s, x| {
        let [b, c] = [(); 2].map(|()| small(s, &[x.extent(0), x.extent(1), 1, 128]));
        let (dt, a) = (small(s, &x.shape()[..3]), -small(s, &[x.extent(2), 1]));
        results(s, x.ssm_scan(dt, a, b, c, start(s, x, 128)))
    });
    let rwkv = &[1, 512, 64, 64];
    races.add("rwkv_wkv6", "", rwkv, |s, x| {
        let [r, k, decay] = [(); 3].map(|()| small(s, &x.shape()));
        results(s, r.rwkv_wkv6(k, x, decay, small(s, &x.shape()[2..]), start(s, x, 64)))
    });
    races.add("rwkv_wkv7", "", rwkv, |s, x| {
        let [r, k, decay, a, b] = [(); 5].map(|()| small(s, &x.shape()));
        results(s, r.rwkv_wkv7(k, x, decay, a, b, start(s, x, 64)))
    });
    races.add("gated_delta_net", "", &[1, 512, 32, 128], |s, x| {
        let [q, k] = [(); 2].map(|()| small(s, &x.shape()));
        let [decay, beta] = [(); 2].map(|()| small(s, &x.shape()[..3]));
        results(s, q.gated_delta_net(k, x, -decay.unsqueeze(-1), beta, 0.1, start(s, x, 128)))
    });
    races.add("solve_tri", "", &[1024, 64, 64], |s, x| like(s, x).solve_tri(x));
}

fn training(races: &mut Races<'_>) {
    for (op, optimizer) in
        [("opt_step_adamw", Optimizer::adamw()), ("opt_step_sgd", Optimizer::sgd(0.0))]
    {
        races.add(op, "", MATRIX, move |s, gradient| {
            let module = Module::new(&s.graph);
            let _weight = module.parameter("w", gradient.shape(), Init::Constant(0.0));
            let _norm = optimizer.apply(&module, &[gradient], 1e-3);
            s.graph.full([], 0.0)
        });
    }
    races.add("get_rows_back", "", MATRIX, |s, x| x.index_add(ids_of_rows(s, x), x.extent(0)));
    races.add("repeat_back", "", &[2048, 2048], |s, x| {
        back(like(s, x.repeat([2, 2])), x.repeat([2, 2]), x)[0]
    });
    races.add("silu_back", "", MATRIX, |s, x| back(like(s, x), x.silu(), x)[0]);
    races.add("rms_norm_back", "", MATRIX, |s, x| back(like(s, x), x.rms_norm(1e-5), x)[0]);
    // With the forward pass, whose result the gradient reads.
    races.add("soft_max_back", "", MATRIX, |s, x| back(like(s, x), x.softmax(), x)[0]);
}
