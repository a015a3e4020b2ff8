"""Attention with each of its options, from scaled_dot_product_attention where that has them."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

g = Goldens()


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Operands are (..., tokens, heads, depth), and the mask is (..., heads, queries, keys)."""
    q, k, v = (x.expand(*q.shape[:-3], -1, -1, -1).transpose(-3, -2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(-3, -2)


def band(queries: int, keys: int, before: int, after: int, first: int) -> Tensor:
    """Whether a key lies near enough to a query's own, which for query 0 is key `first`."""
    ahead = torch.arange(keys) - torch.arange(first, first + queries)[:, None]
    return (ahead >= -before) & (ahead <= after)


def within(ranges: Tensor, keys: int) -> Tensor:
    return (torch.arange(keys) >= ranges[..., :1]) & (torch.arange(keys) < ranges[..., 1:])


GROUPED = [(2, 5, 4, 6), (2, 7, 2, 6), (2, 7, 2, 3)]
g.case("flash_attn_ext", "grouped batches", GROUPED, attend, grad=True)
g.case(
    "flash_attn_ext",
    "causal",
    [(70, 2, 4), (75, 1, 4), (75, 1, 4)],
    lambda q, k, v: attend(q, k, v, band(70, 75, 75, 0, 5)),
    grad=True,
)
g.case(
    "flash_attn_ext",
    "causal window",
    GROUPED,
    lambda q, k, v: attend(q, k, v, band(5, 7, 2, 0, 2)),
    grad=True,
)
g.case(
    "flash_attn_ext",
    "shared keys and padding",
    [(3, 4, 2, 5), (6, 2, 5), (6, 2, 5), torch.tensor([[[0, 6]], [[2, 5]], [[0, 0]]])],
    lambda q, k, v, ranges: attend(q, k, v, within(ranges, 6)[:, None]),
    grad=True,
)
g.case(
    "flash_attn_ext",
    "learned bias",
    [*GROUPED, (5, 4, 7)],
    lambda q, k, v, bias: attend(q, k, v, bias.transpose(0, 1)),
    grad=True,
)


def alibi(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    slopes = build_alibi_tensor(torch.ones(1, 2), q.shape[1], torch.float64)[..., 1:]
    return attend(q, k, v, slopes * mask.transpose(0, 1))


distances = (torch.arange(7) - torch.arange(2, 7)[:, None]).half()
g.case(
    "flash_attn_ext",
    "alibi",
    [(5, 6, 4), (7, 3, 4), (7, 3, 4), distances.masked_fill(distances > 0, -torch.inf)[:, None]],
    alibi,
    grad=[0, 1, 2],
)


def capped(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, sinks: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(2, 2) for x in (k, v))
    scores = 1.5 * torch.tanh(0.7 * torch.einsum("bthd,bshd->bths", q, k) / 1.5)
    scores = scores + bias * 2.0 ** -torch.arange(1, 5)[:, None]
    scores = scores.masked_fill(~band(5, 7, 7, 0, 2)[:, None], -torch.inf)
    weights = torch.cat([scores, sinks[:, None].expand(2, 5, 4, 1)], -1).softmax(-1)
    return torch.einsum("bths,bshd->bthd", weights[..., :-1], v)


g.case("flash_attn_ext", "cap, slopes and sinks", [*GROUPED, (5, 1, 7), (4,)], capped, grad=True)


def varlen(q: Tensor, k: Tensor, v: Tensor, cq: Tensor, ck: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    results = [
        F.scaled_dot_product_attention(q[:, a:b], k[:, c:d], v[:, c:d], is_causal=causal)
        for a, b, c, d in zip(cq, cq[1:], ck, ck[1:])
    ]
    return torch.cat(results, 1).transpose(0, 1)


STARTS = [torch.tensor([0, 3, 3, 4, 9]), torch.tensor([0, 5, 6, 8, 11])]
PACKED = [(9, 2, 4), (11, 2, 4), (11, 2, 4)]
for name, causal in [("plain", False), ("causal", True)]:
    g.case(
        "flash_attn_varlen",
        name,
        [*PACKED, *STARTS],
        partial(varlen, causal=causal),
        grad=True,
    )


def packed_qkv(qkv: Tensor, bounds: Tensor) -> Tensor:
    q, k, v = qkv.unbind(1)
    return attend(q, k, v, within(bounds, 10) & band(10, 10, 2, 2, 0)).flatten(1)


BOUNDS = torch.tensor([[0, 7]] * 7 + [[7, 10]] * 3)
g.case("flash_attn_packed_qkv", "window of 5", [(10, 3, 2, 4), BOUNDS], packed_qkv, grad=True)

g.save(__file__)
