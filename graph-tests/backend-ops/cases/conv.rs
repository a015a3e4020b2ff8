//! Convolutions and their transposes.

use vkgraph::Conv;

use crate::case::Suite;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    against_pytorch(suite);
}

fn against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "conv");
    golden.case("conv_2d", "plain", |[x, w]| vec![x.conv(w, &Conv::new())]).sums();
    let conv = Conv::new().stride([3, 2]).padding([1, 2]).dilation([2, 1]).groups(2);
    golden
        .case("conv_2d", "all options", move |[x, w, b]| {
            vec![x.conv(w, &conv) + b.reshape([6, 1, 1])]
        })
        .sums();
    let conv = Conv::new().padding([4]).padding_after([0]).dilation([2]);
    golden.case("conv_2d", "causal 1d", move |[x, w]| vec![x.conv(w, &conv)]).sums();
    golden.case("conv_2d", "int8", |[x, w, scale]| vec![x.conv(w, &Conv::new()) * scale]).sums();
    let conv = Conv::new().stride([2]).padding([1]).groups(3);
    golden.case("conv_2d_dw", "", move |[x, w]| vec![x.conv(w, &conv)]).sums();
    let conv = Conv::new().stride([1, 2, 1]).padding([1, 1, 0]).dilation([1, 1, 2]).groups(2);
    golden.case("conv_3d", "", move |[x, w]| vec![x.conv(w, &conv)]).sums();
    for (name, [stride, padding, extra, dilation]) in [
        ("plain", [1, 0, 0, 1]),
        ("dilated", [1, 3, 0, 2]),
        ("strided", [3, 1, 2, 1]),
        ("stride past the filter", [5, 7, 0, 1]),
        ("strided and dilated", [2, 1, 1, 3]),
    ] {
        let conv = Conv::new().stride([stride]).padding([padding]).dilation([dilation]);
        let conv = conv.output_padding([extra]).groups(2);
        golden
            .case("conv_transpose_1d", name, move |[x, w]| vec![x.conv_transpose(w, &conv)])
            .sums();
    }
    let conv = Conv::new().stride([2, 3]).padding([1, 0]).output_padding([1, 0]);
    golden.case("conv_transpose_2d", "", move |[x, w]| vec![x.conv_transpose(w, &conv)]).sums();
}
