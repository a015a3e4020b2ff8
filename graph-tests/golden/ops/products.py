"""Matrix products, and what is made of them: experts, attention, indexers and streams."""

import math

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor

g = Goldens()

X = (2, 3, 6)
IDS = torch.tensor([[3, 0, 1], [2, 2, 0]])

g.case("mul_mat", "", [X, (5, 6)], F.linear, grad=True)
g.case("mul_mat", "f16", [X, torch.randn(5, 6).half()], F.linear, grad=[0])
g.case("mul_mat", "batches of matrices", [X, (4, 5, 6)], lambda x, w: x[:, None] @ w.mT, grad=True)
g.case(
    "mul_mat",
    "shared batches",
    [(4, 3, 6), (2, 5, 6)],
    lambda x, w: x @ w.repeat_interleave(2, 0).mT,
    grad=True,
)
g.case(
    "mul_mat",
    "int8",
    [X, torch.randint(-127, 128, (5, 6), dtype=torch.int8), (5,)],
    lambda x, w, scale: F.linear(x, w * scale[:, None]),
)
g.case("linear", "", [X, (5, 6), (5,)], F.linear, grad=True)
g.case("out_prod", "", [(2, 3, 4), (2, 3, 5)], lambda a, b: b.mT @ a, grad=True)

for name, slots in {"": 3, "shared input": 1}.items():
    g.case(
        "mul_mat_id",
        name,
        [(2, slots, 6), (4, 5, 6), IDS],
        lambda x, experts, ids: (experts[ids] @ x[..., None])[..., 0],
        grad=True,
    )
g.case("add_id", "", [X, (4, 6), IDS], lambda x, bias, ids: x + bias[ids], grad=True)
g.case("count_experts", "", [IDS], lambda ids: torch.bincount(ids.flatten(), minlength=6))


def routed(scores: Tensor, bias: Tensor) -> list[Tensor]:
    ids = (scores + bias).topk(3).indices
    weights = scores.gather(-1, ids)
    return [weights / weights.sum(-1, keepdim=True).clamp(min=1e-4) * 2.5 + 0.25, ids]


for name, score in {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "root of softplus": lambda x: F.softplus(x).sqrt(),
}.items():
    g.case("topk_moe", name, [(4, 8), (8,)], lambda x, b, f=score: routed(f(x), b), grad=[0])
g.case("topk_moe", "late softmax", [(4, 8)], lambda x: x.topk(3).values.softmax(-1), grad=True)

QKV = [(3, 4, 6), (7, 2, 6), (7, 2, 5)]
RANGES = torch.tensor([[0, 4], [1, 6], [5, 7]])
IN_RANGE = (RANGES[:, :1] <= torch.arange(7)) & (torch.arange(7) < RANGES[:, 1:])
MASK = torch.randn(3, 1, 7).index_fill(2, torch.tensor(2), -math.inf)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(
        0, 1
    )


def capped(q: Tensor, k: Tensor, v: Tensor, _: Tensor, mask: Tensor, sinks: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = 2 * torch.tanh(torch.einsum("thd,shd->ths", q, k) / math.sqrt(6) / 2) + mask
    scores = scores.masked_fill(~IN_RANGE[:, None], -math.inf)
    scores = torch.cat([scores, sinks[:, None].expand(3, 4, 1)], dim=-1)
    return torch.einsum("ths,shd->thd", scores.softmax(-1)[..., :-1], v)


OP = "flash_attn_ext"
g.case(OP, "every key", QKV, lambda *qkv: attention(qkv[0], qkv[1], qkv[2], None, None), grad=True)
g.case(
    OP,
    "ranges and a scale",
    [*QKV, RANGES],
    lambda q, k, v, _: attention(q, k, v, IN_RANGE, 0.2),
    grad=True,
)
g.case(
    OP,
    "a mask for all heads",
    [*QKV, MASK],
    lambda q, k, v, mask: attention(q, k, v, mask[:, 0], None),
    grad=[0, 1, 2],
)
g.case(OP, "every option", [*QKV, RANGES, MASK, (4,)], capped, grad=[0, 1, 2, 5])
g.case(
    "lightning_indexer",
    "",
    [(2, 3, 4, 6), (2, 5, 6), (2, 3, 4), torch.randn(1, 3, 5).half()],
    lambda q, k, w, mask: (
        torch.einsum("bth,bths->bts", w, torch.einsum("bthd,bsd->bths", q, k).relu()) + mask
    ),
    grad=[0, 1, 2],
)


def combination(mixes: Tensor, scale: Tensor, base: Tensor) -> Tensor:
    matrix = (mixes * scale[2] + base)[:, 8:].reshape(-1, 4, 4).softmax(-1) + 1e-3
    matrix = matrix / (matrix.sum(-2, keepdim=True) + 1e-3)
    for _ in range(2):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + 1e-3)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + 1e-3)
    return matrix


STREAMS = (2, 4, 5)
g.case("dsv4_hc_comb", "", [(2, 24), (3,), (24,)], combination, grad=True)
g.case("dsv4_hc_pre", "", [STREAMS, (2, 4)], lambda x, w: w[:, None] @ x, grad=True)
g.case(
    "dsv4_hc_pre",
    "gated",
    [STREAMS, STREAMS],
    lambda x, gate: 0.25 * (x * gate.sigmoid()).sum(1, keepdim=True),
    grad=True,
)
g.case(
    "dsv4_hc_post",
    "",
    [(2, 5), STREAMS, (2, 4), (2, 4, 4)],
    lambda x, rest, post, c: [post[..., None] * x[:, None] + kept for kept in (c.mT @ rest, rest)],
    grad=True,
)


def hadamard(x: Tensor) -> Tensor:
    matrix = torch.ones(1, 1, dtype=x.dtype)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]]), matrix)
    return x @ matrix / math.sqrt(len(matrix))


for shape in [(3, 1), (2, 16), (1, 512)]:
    g.case("fwht", str(shape[1]), [shape], hadamard, grad=True)
g.save(__file__)
