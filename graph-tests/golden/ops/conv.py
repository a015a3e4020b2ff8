"""Convolutions and their transposes."""

import torch
import torch.nn.functional as F
from harness import Goldens

g = Goldens()

g.case("conv_2d", "plain", [(2, 3, 5, 6), (4, 3, 3, 2)], F.conv2d, grad=True)
g.case(
    "conv_2d",
    "all options",
    [(1, 4, 8, 7), (6, 2, 2, 3), (6,)],
    lambda x, w, b: F.conv2d(x, w, b, stride=(3, 2), padding=(1, 2), dilation=(2, 1), groups=2),
    grad=True,
)
g.case(
    "conv_2d",
    "causal 1d",
    [(2, 3, 11), (4, 3, 3)],
    lambda x, w: F.conv1d(F.pad(x, (4, 0)), w, dilation=2),
    grad=True,
)
g.case(
    "conv_2d",
    "int8",
    [(1, 3, 5, 5), torch.randint(-127, 128, (4, 3, 2, 2), dtype=torch.int8), (4, 1, 1)],
    lambda x, w, scale: F.conv2d(x, w * scale[..., None]),
)
g.case(
    "conv_2d_dw",
    "",
    [(2, 3, 6, 5), (3, 1, 3, 3)],
    lambda x, w: F.conv2d(x, w, stride=2, padding=1, groups=3),
    grad=True,
)
g.case(
    "conv_3d",
    "",
    [(1, 4, 3, 4, 5), (2, 2, 2, 3, 2)],
    lambda x, w: F.conv3d(x, w, None, (1, 2, 1), (1, 1, 0), (1, 1, 2), groups=2),
    grad=True,
)
for name, (stride, padding, extra, dilation) in {
    "plain": (1, 0, 0, 1),
    "dilated": (1, 3, 0, 2),
    "strided": (3, 1, 2, 1),
    "stride past the filter": (5, 7, 0, 1),
    "strided and dilated": (2, 1, 1, 3),
}.items():
    g.case(
        "conv_transpose_1d",
        name,
        [(2, 4, 6), (4, 3, 3)],
        lambda x, w, s=stride, p=padding, e=extra, d=dilation: F.conv_transpose1d(
            x, w, None, s, p, e, 2, d
        ),
        grad=True,
    )
g.case(
    "conv_transpose_2d",
    "",
    [(1, 3, 4, 3), (3, 2, 4, 3)],
    lambda x, w: F.conv_transpose2d(x, w, stride=(2, 3), padding=(1, 0), output_padding=(1, 0)),
    grad=True,
)
g.save(__file__)
