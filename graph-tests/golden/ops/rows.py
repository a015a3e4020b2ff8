"""Reductions, norms and softmax."""

import ctypes
import math

import ggml
import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor

g = Goldens()

X = (2, 3, 10)
IDS = torch.tensor([[3, 0, 1], [2, 2, 0]])

g.case("sum", "", [X], lambda x: x.sum().reshape(1), grad=True)
g.case("sum_rows", "", [X], lambda x: x.sum(-1, keepdim=True), grad=True)
g.case("sum_cols", "middle axis", [X], lambda x: x.sum(1, keepdim=True), grad=True)
g.case("mean", "", [X], lambda x: [x.mean(-1, keepdim=True), x.mean(0, keepdim=True)], grad=True)
g.case("argmax", "", [X], lambda x: [x.argmax(-1, True), x.amax(-1, True)], grad=True)
g.case("top_k", "with values", [X], lambda x: x.topk(4), grad=True)
g.case("count_equal", "", [IDS, IDS.flip(1)], lambda a, b: (a == b).sum().reshape(1))

g.case("norm", "", [X], lambda x: F.layer_norm(x, [10], eps=0.1), grad=True)
g.case("rms_norm", "", [X, (10,)], lambda x, gain: F.rms_norm(x, [10], gain, 0.1), grad=True)
g.case(
    "layer_norm",
    "",
    [X, (10,), (10,)],
    lambda x, gain, bias: F.layer_norm(x, [10], gain, bias, 0.1),
    grad=True,
)
SHORT_ROWS = torch.randn(4, 6) * torch.tensor([[1], [0], [0.01], [3]]) * (torch.arange(6) != 2)
g.case("l2_norm", "", [SHORT_ROWS], lambda x: F.normalize(x, dim=-1, eps=0.25), grad=True)
g.case("l2_norm", "of channels", [(2, 3, 2, 2)], F.normalize, grad=True)
g.case(
    "group_norm",
    "",
    [(2, 6, 2, 3), (6,), (6,)],
    lambda x, gain, bias: F.group_norm(x, 3, gain, bias, 0.1),
    grad=True,
)
g.case(
    "group_norm",
    "a short last group",
    [(2, 5, 2, 2)],
    ggml.confirmed(
        lambda x: torch.cat([F.group_norm(part, 1, eps=0.1) for part in x.split(2, 1)], 1),
        lambda x: ggml.op("group_norm", x, 3, 0.1),
    ),
    grad=True,
)


def soft_max(x: Tensor, mask: Tensor, sinks: Tensor) -> Tensor:
    slopes = 2 ** -torch.tensor([2, 4, 6, 8, 1, 3], dtype=x.dtype)
    powers = (0.3 * x + slopes[:, None, None] * mask).exp()
    return powers / (powers.sum(-1, keepdim=True) + sinks.exp()[:, None, None])


def ggml_soft_max(x: Tensor, mask: Tensor, sinks: Tensor) -> ctypes.c_void_p:
    node = ggml.op("soft_max_ext", x, mask, 0.3, 8.0)
    ggml.raw("soft_max_add_sinks", node, ggml.argument(sinks))
    return node


MASK = (torch.randn(2, 5) + torch.full((2, 5), -math.inf).triu(3)).half()
g.case("soft_max", "", [X], lambda x: x.softmax(-1), grad=True)
g.case(
    "soft_max",
    "mask, slopes and sinks",
    [(2, 6, 2, 5), MASK, (6,)],
    ggml.confirmed(soft_max, ggml_soft_max),
    grad=[0, 2],
)
g.save(__file__)
