"""The corners of the gradient rules: kinks, overlapping views, shared operands and state."""

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor

g = Goldens()

kinks = torch.tensor([-2.0, -1, -0.5, 0, 0.5, 1, 2])
g.case("relu", "at the kink", [kinks], F.relu, grad=True)
g.case("abs", "at the kink", [kinks], torch.abs, grad=True)
g.case("clamp", "at the bounds", [kinks], lambda x: x.clamp(-1, 0), grad=True)
g.case(
    "clamp",
    "equal operands",
    [kinks, kinks.abs()],
    lambda x, y: [torch.maximum(x, y), torch.minimum(x, y)],
    grad=True,
)
g.case(
    "gelu",
    "far out",
    [torch.tensor([-1e15, -30, -3, 0, 3, 30])],
    lambda x: F.gelu(x, approximate="tanh"),
    grad=True,
)
g.case("div", "of a number", [kinks + 3], lambda x: 2 / x, grad=True)
g.case("complex_angle", "as atan2", [(6,), (2, 6)], torch.atan2, grad=True)
g.case("gelu_erf", "as erf", [(9,)], torch.erf, grad=True)
g.case("mul", "broadcast apart", [(2, 3, 4, 5), (3, 1, 5)], torch.mul, grad=True)
g.case(
    "argmax",
    "equal maxima",
    [torch.tensor([[1.0, 3, 3, 0], [2, -1, 0, 1]])],
    lambda x: x.amax(-1, keepdim=True),
    grad=True,
)
g.case("cumsum", "backward", [(3, 6)], lambda x: [x.cumsum(1), x.cumsum(0)], grad=True)
g.case("top_k", "backward", [(2, 3, 7)], lambda x: x.topk(3).values, grad=True)

g.case(
    "slice",
    "bands",
    [(3, 10)],
    lambda x: [x[:, :2], x[:, 2:5] * x[:, 7:], x[:, 1:8], x[:, :2].exp(), x[1:2], x[::2, 1::3]],
    grad=True,
)
g.case(
    "view",
    "overlapping windows",
    [(2, 7, 8)],
    lambda x: [x.unfold(1, 3, 2).unfold(2, 3, 1), x.unfold(2, 5, 3)[..., ::2]],
    grad=True,
)
g.case("view", "far apart", [(900,)], lambda x: x.as_strided((20, 20), (1, 1), 700), grad=True)


def written(old: Tensor, band: Tensor, rows: Tensor, ids: Tensor) -> list[Tensor]:
    first = torch.cat([old[:, :1], band, old[:, 3:]], 1)
    return [old * old, first.sin(), first.index_copy(0, ids, rows).exp()]


g.case("set_rows", "versions", [(4, 5), (4, 2), (2, 5), torch.tensor([3, 1])], written, grad=True)
g.case(
    "get_rows_back",
    "backward",
    [(5, 3), torch.tensor([2, 0, 2, 3, 0])],
    lambda x, ids: x.new_zeros(4, 3).index_add(0, ids, x),
    grad=True,
)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    u, v = x[..., 0:4:2], x[..., 1:4:2]
    pairs = torch.stack([u * cos - v * sin, u * sin + v * cos], -1)
    return torch.cat([pairs.flatten(-2), x[..., 4:]], -1)


g.case("rope_table", "learned tables", [(3, 2, 6), (3, 1, 2), (3, 1, 2)], rotated, grad=True)
g.case("mul_mat", "broadcast batches", [(2, 1, 3, 4), (3, 4, 5)], torch.matmul, grad=True)
g.case("mul_mat", "shared matrix", [(2, 3, 4), (5, 4), (4,)], lambda x, w, v: [x @ w.T, w @ v], True)
ids = torch.tensor([[2, 0], [0, 1], [2, 2]])
for slots in [1, 2]:
    g.case(
        "mul_mat_id",
        f"backward {slots}",
        [(3, slots, 4), (4, 5, 4), ids],
        lambda x, w, ids: (w[ids] @ x[..., None])[..., 0],
        grad=True,
    )


def penalty(x: Tensor, w: Tensor) -> Tensor:
    y = F.layer_norm((x @ w.T).tanh(), [4], eps=0.1).softmax(-1)[:, 0].sum()
    return torch.autograd.grad(y, x, create_graph=True)[0]


g.case(
    "layer_norm",
    "second order",
    [(3, 5), (4, 5)],
    lambda x, w: penalty(x.requires_grad_(), w),
    grad=True,
)
g.save(__file__)
