"""Pooling, resizing, and convolutions taken apart."""

import ggml
import torch
import torch.nn.functional as F
from harness import Goldens
from PIL import Image
from torch import Tensor

g = Goldens()

IMAGE = (1, 2, 5, 6)
TIES = torch.randint(-3, 0, (1, 2, 5, 6)).float()

for name, window in {"3 by 2": ((3, 2), (2, 1), 1), "4 by 5": ((4, 5), (1, 2), 2)}.items():
    g.case(
        "pool_2d",
        f"max {name}",
        [torch.randperm(60).reshape(IMAGE) - 70.0],
        lambda x, w=window: F.max_pool2d(x, *w, return_indices=True),
        grad=True,
    )
    g.case(
        "pool_2d",
        f"max of ties {name}",
        [TIES],
        lambda x, w=window: F.max_pool2d(x, w[0], padding=1, return_indices=True),
        grad=True,
    )
    g.case("pool_2d", f"mean {name}", [IMAGE], lambda x, w=window: F.avg_pool2d(x, *w), grad=True)
g.case(
    "pool_2d",
    "mean without padding",
    [IMAGE],
    lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    grad=True,
)
for name, size in {"max": 3, "max of a long window": 40}.items():
    g.case(
        "pool_1d",
        name,
        [torch.randperm(90).reshape(2, 45) - 99.0],
        lambda x, k=size: F.max_pool1d(x, k, 3, 1, return_indices=True),
        grad=True,
    )
g.case(
    "pool_1d",
    "mean",
    [(2, 11)],
    lambda x: F.avg_pool1d(x, 4, 3, 2, count_include_pad=False),
    grad=True,
)


def rounded_nearest(x: Tensor) -> Tensor:
    for axis, to in [(2, 8), (3, 3)]:
        centers = (torch.arange(to, dtype=x.dtype) + 0.5) * x.shape[axis] / to - 0.5
        x = x.index_select(axis, centers.round().long().clamp(0, x.shape[axis] - 1))
    return x


def pillow_cubic(x: Tensor) -> Tensor:
    """Pillow leaves out the taps beyond the border, so the border is repeated for it."""
    padded = Image.fromarray(F.pad(x[None], (2, 2, 2, 2), "replicate")[0].float().numpy())
    resized = padded.resize((9, 8), Image.Resampling.BICUBIC, box=(2, 2, 6, 5))
    return torch.tensor([[resized.getpixel((i, j)) for i in range(9)] for j in range(8)])


for name, options in {
    "nearest": {"mode": "nearest"},
    "linear": {"mode": "bilinear"},
    "linear with corners": {"mode": "bilinear", "align_corners": True},
    "antialiased": {"mode": "bilinear", "antialias": True},
    "cubic": {"mode": "bicubic"},
    "cubic with corners": {"mode": "bicubic", "align_corners": True},
}.items():
    g.case(
        "upscale",
        name,
        [IMAGE],
        lambda x, o=options: [F.interpolate(x, size, **o) for size in [(8, 4), (2, 9), (1, 6)]],
        grad=True,
    )
g.case("upscale", "rounded nearest", [IMAGE], rounded_nearest, grad=True)
g.case("upscale", "cubic of pillow", [(3, 4)], pillow_cubic)
g.case(
    "upscale",
    "nearest on four axes",
    [(2, 3, 2, 3)],
    ggml.confirmed(
        lambda x: F.interpolate(x[[0, 0, 1]][None], (2, 4, 5))[0],
        lambda x: ggml.op("interpolate", x, 5, 4, 2, 3, 0),
    ),
)


def im2col_3d(x: Tensor) -> Tensor:
    """A convolution whose filters each pick one element of the window."""
    filters = torch.eye(16, dtype=x.dtype).reshape(16, 2, 2, 2, 2)
    return F.conv3d(x, filters, None, (1, 2, 1), (1, 0, 0), (1, 1, 2)).permute(0, 2, 3, 4, 1)


g.case(
    "im2col",
    "",
    [IMAGE],
    lambda x: F.unfold(x, (2, 3), (2, 1), (1, 0), (2, 3)).mT.reshape(1, 3, 2, 12),
    grad=True,
)
g.case(
    "im2col",
    "1d",
    [(2, 2, 7)],
    lambda x: F.unfold(x[:, :, None], (1, 3), 1, (0, 1), 2).mT,
    grad=True,
)
g.case("im2col_3d", "", [(1, 2, 2, 4, 3)], im2col_3d, grad=True)
for name, (taps, stride, padding) in {"overlapping": (5, 2, 1), "with gaps": (2, 3, 0)}.items():
    g.case(
        "col2im_1d",
        name,
        [(4, 3 * taps)],
        lambda x, k=taps, s=stride, p=padding: F.fold(
            x.T, (1, 3 * s + k - 2 * p), (1, k), 1, (0, p), (1, s)
        )[:, 0],
        grad=True,
    )
g.case(
    "ssm_conv",
    "",
    [(2, 5, 6), (5, 4)],
    ggml.confirmed(
        lambda x, w: F.conv1d(x, w[:, None], groups=5).mT, lambda x, w: ggml.op("ssm_conv", x, w)
    ),
    grad=True,
)
g.save(__file__)
