"""Sampling, resampling and rearranging images."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor, rand, tensor
from torchvision.ops import deform_conv2d
from torchvision.transforms.functional import normalize
from transformers.models.grounding_dino.modeling_grounding_dino import MultiScaleDeformableAttention
from transformers.models.swin import modeling_swin

g = Goldens()

grid = rand(2, 3, 4, 2) * 2.8 - 1.4
sample = partial(F.grid_sample, align_corners=False)
g.case("grid_sample_2d", "", [(2, 3, 4, 5), grid], sample, grad=True)
edges = tensor([-1.0, 1.0, 0.0, -1.2, 1e9, -1e30])
grid = torch.cat([torch.cartesian_prod(edges, edges), grid.reshape(-1, 2)])[None, None]
g.case("grid_sample_2d", "edges", [(1, 2, 4, 5), grid], sample)
g.case("grid_sample_2d", "aligned", [(1, 2, 4, 5), grid], partial(sample, align_corners=True))
g.case("grid_sample_2d", "border", [(1, 2, 1, 5), grid], partial(sample, padding_mode="border"))


def deformable_attention(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    levels = [(3, 4), (2, 1)]
    attend = MultiScaleDeformableAttention()
    return attend(value, tensor(levels), levels, tensor([0, 12]), locations, weights, 64)


locations = rand(2, 3, 2, 2, 3, 2) * 1.4 - 0.2
operands = [torch.randn(2, 14, 2, 3), locations, rand(2, 3, 2, 2, 3)]
g.case("ms_deform_attn", "", operands, deformable_attention, grad=True)
g.case(
    "deform_conv_2d",
    "",
    [(1, 2, 4, 3), (3, 2, 2, 2), (1, 8, 3, 2)],
    lambda x, w, offsets: deform_conv2d(x, offsets, w),
    grad=True,
)
g.case(
    "deform_conv_2d",
    "all options",
    [(2, 6, 4, 5), (4, 3, 2, 3), 2 * torch.randn(2, 36, 3, 3), rand(2, 18, 3, 3)],
    lambda x, w, offsets, mask: deform_conv2d(x, offsets, w, None, (2, 1), (1, 1), (1, 2), mask),
)
for mode in ["constant", "reflect", "replicate"]:
    g.case(
        "unfold_2d",
        mode,
        [(2, 2, 4, 3)],
        lambda x, mode=mode: F.unfold(F.pad(x, (2, 1, 0, 1), mode), (2, 3), stride=(2, 1)).reshape(
            2, 2, 6, 2, 4
        ),
    )


def modulated(x: Tensor, w: Tensor, style: Tensor, eps: float | None) -> Tensor:
    filters = w * style[:, None, :, None, None]
    if eps is not None:
        filters = filters / (filters.square().sum((2, 3, 4), keepdim=True) + eps).sqrt()
    return torch.stack([F.conv2d(image, own, padding=1) for image, own in zip(x, filters)])


styled = [(2, 3, 3, 4), (2, 3, 3, 3), (2, 3)]
g.case("modulated_conv_2d", "demodulated", styled, partial(modulated, eps=0.125), grad=True)
g.case("modulated_conv_2d", "plain", styled, partial(modulated, eps=None))

for name, size in {"uneven": (3, 2), "larger": (9, 6), "global": (1, 1)}.items():
    pool = partial(F.adaptive_avg_pool2d, output_size=size)
    g.case("adaptive_avg_pool_2d", name, [(1, 2, 7, 4)], pool, grad=name == "uneven")
for length in [11, 3]:
    linear = partial(F.interpolate, size=length, mode="linear")
    g.case("resample_1d", f"linear to {length}", [(2, 2, 7)], linear, grad=length == 11)
nearest = ((torch.arange(4) + 0.5) * 12 / 4 - 0.5).round().long()
g.case("resample_1d", "nearest", [(1, 2, 12)], lambda x: x[..., nearest], grad=True)
g.case("resample_1d", "nearest on halves", [(1, 2, 8)], lambda x: x[..., [0, 2, 4, 6]])


def convex(x: Tensor, logits: Tensor) -> Tensor:
    near = F.unfold(F.pad(x, (1, 1, 1, 1), "replicate"), 3).reshape(2, 2, 9, 2, 3)
    return torch.einsum("nmabij,ncmij->nciajb", logits.softmax(1), near).reshape(2, 2, 4, 6)


g.case("convex_upsample", "", [(2, 2, 2, 3), (2, 9, 2, 2, 2, 3)], convex)

Pair = tuple[int, int]


def upfirdn(x: Tensor, taps: Tensor, up: Pair, down: Pair, padding: tuple[Pair, Pair]) -> Tensor:
    spread = x.new_zeros(*x.shape[:2], x.shape[2] * up[0], x.shape[3] * up[1])
    spread[..., :: up[0], :: up[1]] = x
    planes = F.pad(spread, (*padding[1], *padding[0])).flatten(0, 1)[:, None]
    y = F.conv2d(planes, taps.flip(0, 1)[None, None], stride=down)
    return y.reshape(*x.shape[:2], *y.shape[2:])


for name, (up, down, padding) in {
    "up": ((2, 2), (1, 1), ((2, 1), (2, 1))),
    "down": ((1, 1), (2, 3), ((1, 0), (2, 3))),
    "cropped": ((3, 1), (2, 2), ((-2, -3), (5, -1))),
    "widely padded": ((2, 3), (3, 1), ((6, 5), (0, 4))),
}.items():
    resample = partial(upfirdn, up=up, down=down, padding=padding)
    g.case("upfirdn_2d", name, [(1, 2, 4, 5), (3, 2)], resample, [0] if name == "up" else False)
    g.case(
        "upfirdn_2d",
        f"{name} correlated",
        [(2, 1, 4, 5), (3, 2)],
        lambda x, taps, resample=resample: resample(x, taps.flip(0, 1)),
    )


def bias_act(x: Tensor) -> Tensor:
    return (F.leaky_relu(x, 0.2) * math.sqrt(2)).clamp(-2, 2)


def filtered_lrelu(x: Tensor, bias: Tensor, up_taps: Tensor, down_taps: Tensor) -> Tensor:
    fine = 4 * upfirdn(x + bias, up_taps, (2, 2), (1, 1), ((2, 2), (2, 2)))
    return upfirdn(bias_act(fine), down_taps, (1, 1), (2, 2), ((0, 0), (0, 0)))


g.case("bias_act", "", [(2, 3, 2, 3), (3, 1, 1)], lambda x, b: bias_act(x + b), grad=True)
filters = [rand(3, 3) / 4, rand(3, 3)]
g.case("filtered_lrelu", "", [(1, 2, 3, 4), (2, 1, 1), *filters], filtered_lrelu, grad=[0, 1])

swin: Any = modeling_swin
g.case(
    "window_partition",
    "",
    [(2, 2, 4, 6)],
    lambda x: swin.window_partition(x.permute(0, 2, 3, 1), 2).permute(0, 3, 1, 2),
)
g.case(
    "window_reverse",
    "",
    [(12, 2, 2, 2)],
    lambda x: swin.window_reverse(x.permute(0, 2, 3, 1), 2, 4, 6).permute(0, 3, 1, 2),
)
g.case("pixel_unshuffle", "", [(2, 2, 4, 6)], lambda x: F.pixel_unshuffle(x, 2))
g.case(
    "pixel_unshuffle",
    "block-major",
    [(1, 3, 4, 2)],
    lambda x: torch.cat([x[..., a::2, b::2] for a in range(2) for b in range(2)], 1),
)
g.case("pixel_shuffle", "", [(1, 18, 2, 3)], lambda x: F.pixel_shuffle(x, 3))
g.case(
    "pixel_shuffle",
    "of repeated channels",
    [(2, 4, 2, 3)],
    lambda x: F.pixel_shuffle(x.repeat_interleave(3, 1), 2),
)


def unpacked(tokens: Tensor) -> Tensor:
    """The first two channels of a grid of 2 by 3 patches, each 3 channels of 2 by 2."""
    return F.fold(tokens.T, (4, 6), 2, stride=2)[:2]


g.case("patch_unpack", "", [(6, 12)], lambda x: unpacked(x.reshape(6, 4, 3).mT.flatten(1)))
g.case("patch_unpack", "channel-major", [(6, 12)], unpacked)
g.case("image_normalize", "", [rand(2, 3, 2, 3), rand(3, 1, 1), rand(3, 1, 1) + 0.2], normalize)
pixels = torch.cat([tensor([0, 127, 128, 255]), torch.randint(0, 256, (26,))]).byte()
g.case(
    "image_u8_to_f32",
    "",
    [pixels.view(torch.int8).reshape(1, 2, 5, 3)],
    lambda x: x.char().view(torch.uint8).permute(0, 3, 1, 2).double() / 127.5 - 1,
)
g.save(__file__)
