//! Pooling, resizing, and convolutions taken apart.

use vkgraph::DType::{F16, F32};
use vkgraph::Interpolation::{self, Cubic, Linear, LinearAntialiased, Nearest, NearestRounded};
use vkgraph::{Conv, Pool};

use super::sweep::Sweep;
use super::{FLOAT_TYPES, INF, NAN};
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::golden::golden;

const IMAGES: Sweep = Sweep {
    shapes: &[&[2, 3, 9, 11], &[1, 16, 32, 32], &[1, 2, 67, 131]],
    types: FLOAT_TYPES,
    finish: Case::sums,
};
const COPIED_IMAGES: Sweep = Sweep { finish: Case::exact, ..IMAGES };

const MODES: [(&str, Interpolation); 6] = [
    ("nearest", Nearest),
    ("linear", Linear { align_corners: false }),
    ("linear with corners", Linear { align_corners: true }),
    ("antialiased", LinearAntialiased),
    ("cubic", Cubic { a: -0.75, align_corners: false }),
    ("cubic with corners", Cubic { a: -0.75, align_corners: true }),
];

pub fn add(suite: &mut Suite) {
    pools(suite);
    resizes(suite);
    columns(suite);
}

fn pools(suite: &mut Suite) {
    let windows = [
        ("3 by 2", Pool::new([3, 2]).stride([2, 1]).padding([1])),
        ("4 by 5", Pool::new([4, 5]).stride([1, 2]).padding([2])),
    ];
    for (name, pool) in windows {
        let mut golden = golden!(suite, "spatial");
        let same = pool.clone();
        golden
            .case("pool_2d", format!("max {name}"), move |[x]| {
                <[_; 2]>::from(x.max_pool(&same)).into()
            })
            .exact();
        golden.case("pool_2d", format!("mean {name}"), move |[x]| vec![x.avg_pool(&pool)]).sums();
    }
    let mut golden = golden!(suite, "spatial");
    for (name, size) in [("3 by 2", [3, 2]), ("4 by 5", [4, 5])] {
        let pool = Pool::new(size).padding([1]);
        let name = format!("max of ties {name}");
        golden
            .case("pool_2d", name, move |[x]| <[_; 2]>::from(x.max_pool(&pool)).into())
            .exact()
            .full();
    }
    let pool = Pool::new([3, 3]).stride([2]).padding([1]).counts_padding(false);
    golden.case("pool_2d", "mean without padding", move |[x]| vec![x.avg_pool(&pool)]).sums();
    for (name, size) in [("max", 3), ("max of a long window", 40)] {
        let pool = Pool::new([size]).stride([3]).padding([1]);
        golden.case("pool_1d", name, move |[x]| <[_; 2]>::from(x.max_pool(&pool)).into()).exact();
    }
    let pool = Pool::new([4]).stride([3]).padding([2]).counts_padding(false);
    golden.case("pool_1d", "mean", move |[x]| vec![x.avg_pool(&pool)]).sums();

    for (op, name, pool) in [
        ("pool_1d", "of 5", Pool::new([5]).stride([2]).padding([4]).counts_padding(false)),
        ("pool_2d", "of 2 by 2", Pool::new([2, 2])),
        ("pool_2d", "of 2 by 3 by 3", Pool::new([2, 3, 3]).stride([1, 2, 2]).padding([1])),
    ] {
        let same = pool.clone();
        COPIED_IMAGES.add(suite, op, &format!("max {name}"), move |_, x| x.max_pool(&same).0);
        IMAGES.add(suite, op, &format!("mean {name}"), move |_, x| x.avg_pool(&pool));
    }
    suite
        .case("pool_2d", "max of infinities and nan", |s| {
            let fill = Fill::each(|_, rng| rng.pick(&[NAN, INF, 1.0, -INF, -INF, -INF, -INF]));
            let (best, at) =
                s.input(F32, [3, 6, 7], fill).max_pool(&Pool::new([2, 2]).padding([1]));
            s.output(best);
            s.output(at);
        })
        .exact();
}

fn resizes(suite: &mut Suite) {
    let mut golden = golden!(suite, "spatial");
    for (name, mode) in MODES {
        let sizes = [[8, 4], [2, 9], [1, 6]];
        golden
            .case("upscale", name, move |[x]| sizes.map(|size| x.interpolate(size, mode)).into())
            .sums()
            .quick_if(!name.ends_with("corners"));
    }
    golden.case("upscale", "rounded nearest", |[x]| vec![x.interpolate([8, 3], NearestRounded)]);
    let pillow = Cubic { a: -0.5, align_corners: false };
    golden
        .case("upscale", "cubic of pillow", move |[x]| vec![x.interpolate([8, 9], pillow)])
        .sums()
        .full();
    golden
        .case("upscale", "nearest on four axes", |[x]| vec![x.interpolate([3, 2, 4, 5], Nearest)]);

    for (name, mode) in MODES {
        let first = suite.cases.len();
        IMAGES.add(suite, "upscale", &format!("{name} doubled"), move |_, x| {
            x.interpolate([2 * x.extent(2), 2 * x.extent(3)], mode)
        });
        IMAGES.add(suite, "upscale", &format!("{name} shrunk"), move |_, x| {
            x.interpolate([4, 5], mode)
        });
        if !matches!(name, "nearest" | "linear") {
            suite.cases[first..].iter_mut().for_each(|case| _ = case.full());
        }
    }
}

fn columns(suite: &mut Suite) {
    let mut golden = golden!(suite, "spatial");
    let conv = Conv::new().dilation([2, 1]).padding([1, 0]).stride([2, 3]);
    golden.case("im2col", "", move |[x]| vec![x.im2col([2, 3], &conv)]).exact();
    let conv = Conv::new().padding([1]).stride([2]);
    golden.case("im2col", "1d", move |[x]| vec![x.im2col([3], &conv)]).exact();
    let conv = Conv::new().stride([1, 2, 1]).padding([1, 0, 0]).dilation([1, 1, 2]);
    golden.case("im2col_3d", "", move |[x]| vec![x.im2col([2, 2, 2], &conv)]).exact();
    golden.case("col2im_1d", "overlapping", |[x]| vec![x.col2im_1d(5, 2, 1)]).sums();
    golden.case("col2im_1d", "with gaps", |[x]| vec![x.col2im_1d(2, 3, 0)]).exact();
    golden.case("ssm_conv", "", |[x, weight]| vec![x.ssm_conv(weight)]).sums();

    COPIED_IMAGES.add(suite, "im2col", "to f16", |_, x| {
        x.im2col([3, 3], &Conv::new().padding([1])).cast(F16)
    });
    COPIED_IMAGES.add(suite, "im2col_3d", "", |_, x| {
        x.unsqueeze(0).im2col([2, 3, 2], &Conv::new().stride([2]).padding([1, 0, 2]))
    });
    let sweep = Sweep { shapes: &[&[7, 48], &[2, 131, 64]], ..IMAGES };
    sweep.add(suite, "col2im_1d", "stride 8", |_, x| x.col2im_1d(16, 8, 4));
    sweep.add(suite, "col2im_1d", "stride 1", |_, x| x.col2im_1d(16, 1, 0));
    let sweep = Sweep { shapes: &[&[2, 33, 12], &[1, 1536, 9], &[3, 64, 131]], ..IMAGES };
    for taps in [4, 9] {
        sweep.add(suite, "ssm_conv", &format!("{taps} taps"), move |s, x| {
            x.ssm_conv(s.weight(F32, [x.extent(1), taps]))
        });
    }
}
