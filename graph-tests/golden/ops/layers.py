"""Layers of networks: norms, linear maps, attention, the LSTM, and the parts of a diffusion model."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor, rand, randint, tensor

g = Goldens()

normed = [(3, 7), (7,), (7,)]
g.case("layer_norm", "affine", normed, lambda x, *affine: F.layer_norm(x, [7], *affine), grad=True)
g.case(
    "layer_norm",
    "with statistics",
    normed,
    lambda x, *affine: torch.native_layer_norm(x, [7], *affine, 1e-5),
)
g.case(
    "l2_norm_additive_eps",
    "",
    [(2, 3, 5)],
    lambda x: x / (x.square().sum(-1, keepdim=True) + 0.25).sqrt(),
    grad=True,
)


def train(x: Tensor, mean: Tensor, variance: Tensor, gain: Tensor, bias: Tensor) -> list[Tensor]:
    mean, variance = mean.clone(), variance.clone()
    return [F.batch_norm(x, mean, variance, gain, bias, True, 0.25, 1e-3), mean, variance]


for name, x in {"images": torch.randn(2, 3, 2, 5), "rows": torch.randn(6, 3) + 2}.items():
    operands = [x, torch.randn(3), rand(3) + 0.1, torch.randn(3), torch.randn(3)]
    g.case("batch_norm", name, operands, partial(F.batch_norm, eps=1e-3))
    g.case("batch_norm_train", name, operands, train)
g.case(
    "batch_norm_train",
    "result alone",
    [(2, 3, 2, 5), (3,), (3,)],
    lambda x, gain, bias: F.batch_norm(x, None, None, gain, bias, True),
    grad=True,
)


def activations(x: Tensor, w: Tensor, b: Tensor) -> list[Tensor]:
    r = F.linear(x, w, b)
    return [
        r.relu(),
        F.gelu(r, approximate="tanh"),
        F.gelu(r),
        F.silu(r),
        r * (1.702 * r).sigmoid(),
    ]


def gated(x: Tensor, w: Tensor, b: Tensor) -> list[Tensor]:
    r = F.linear(x, w, b)
    return [r[:, ::2] * F.gelu(r[:, 1::2]), F.silu(r[:, :3]) * r[:, 3:]]


affine = [(3, 5), (6, 5), (6,)]
g.case("linear", "added on", [*affine, (3, 6)], lambda x, w, b, y: y + F.linear(x, w, b), grad=True)
g.case("linear", "each activation", affine, activations)
g.case("linear", "gated to half width", affine, gated)
g.case(
    "linear",
    "scaled int8 rows",
    [(3, 8), randint(-127, 128, (6, 8), dtype=torch.int8), rand(6) / 100],
    lambda x, w, scale: F.linear(x, w * scale[:, None]),
    grad=[0],
)


def heads_attend(
    x: Tensor, context: Tensor, w: Tensor, b: Tensor, mask: Tensor | None, valid: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Two heads. `w` and `b` stack the projections of queries, keys, values and the output."""
    y, average = F.multi_head_attention_forward(
        *(x, context, context, 8, 2, w[:3].flatten(0, 1), b[:3].flatten(), None, None, False, 0.0),
        *(w[3], b[3]),
        key_padding_mask=None if valid is None else valid == 0,
        attn_mask=mask,
    )
    return y, average


def causal_self_attention(x: Tensor, w: Tensor, b: Tensor, valid: Tensor) -> Tensor:
    return heads_attend(x, x, w, b, torch.ones(5, 5).triu(1) > 0, valid)[0] * valid[:, None]


def biased_attention(x: Tensor, w: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    q, k, v = (F.linear(x, w[i], b[i]).reshape(-1, 2, 4).transpose(0, 1) for i in range(3))
    y = F.scaled_dot_product_attention(q, k, v, bias, scale=1.0)
    return F.linear(y.transpose(0, 1).flatten(1), w[3], b[3])


projections = [torch.randn(4, 8, 8) / 3, torch.randn(4, 8)]
valid = tensor([1, 1, 0, 1, 0])
g.case(
    "multi_head_attention",
    "cross",
    [(3, 8), (5, 8), *projections, valid],
    lambda x, context, w, b, valid: heads_attend(x, context, w, b, None, valid)[0],
    grad=True,
)
g.case("multi_head_attention", "causal", [(5, 8), *projections, valid], causal_self_attention)
g.case(
    "attention_with_map",
    "",
    [(3, 8), (5, 8), *projections, (3, 5)],
    partial(heads_attend, valid=None),
)
g.case("attention_with_bias", "", [(5, 8), *projections, (2, 5, 5)], biased_attention)


def decomposed(qkv: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """`qkv` is (3, N, rows, columns, heads, D)."""
    q, k, v = qkv
    y, x = (torch.arange(n)[:, None] - torch.arange(n) + n - 1 for n in q.shape[1:3])
    scores = 0.4 * torch.einsum("nyxhd,nijhd->nyxhij", q, k)
    scores += torch.einsum("nyxhd,yid->nyxhi", q, vertical[y])[..., None]
    scores += torch.einsum("nyxhd,xjd->nyxhj", q, horizontal[x])[..., None, :]
    return torch.einsum("nyxhs,nshd->nyxhd", scores.flatten(-2).softmax(-1), v.flatten(1, 2))


def windowed(qkv: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """A grid of 3 by 5 in windows of 2 by 2."""
    bands = F.pad(qkv, (0, 0, 0, 0, 0, 1, 0, 1)).split(2, 2)
    tiles = [[decomposed(it, vertical, horizontal) for it in band.split(2, 3)] for band in bands]
    return torch.cat([torch.cat(band, 2) for band in tiles], 1)[:, :3, :5]


g.case("attention_decomposed_rel_pos", "", [(3, 2, 2, 3, 2, 4), (3, 4), (5, 4)], decomposed)
g.case("attention_decomposed_rel_pos", "windows", [(3, 1, 3, 5, 1, 4), (3, 4), (3, 4)], windowed)
distances = 3 - torch.arange(4)[:, None] + torch.arange(4)
g.case(
    "rel_pos_bias_xl",
    "",
    [(4, 2, 3), (7, 2, 3)],
    lambda q, p: torch.einsum("ihd,ijhd->hij", q, p[distances]),
)


def moments(a: Tensor) -> list[Tensor]:
    places = torch.cartesian_prod(torch.arange(3.0), torch.arange(4.0)).double()
    mass = a.sum(0)[:, None]
    return [mass, a.T @ places / mass.clamp(min=1e-8)]


g.case("attention_token_moments", "", [rand(12, 3) * tensor([1, 0, 1])], moments)
g.case("causal_mask_row", "", [tensor(4)], lambda q: torch.arange(7) <= q)
g.case(
    "kv_cache_append",
    "from a length",
    [(6, 4), (6, 4), (2, 4), (2, 4), tensor(3)],
    lambda ks, vs, k, v, n: [torch.cat([c[:n], x, c[n + 2 :]]) for c, x in [(ks, k), (vs, v)]],
)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = torch.complex(x[..., ::2], x[..., 1::2])
    return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)


g.case("rope_table", "by token", [(3, 2, 6), (3, 1, 3), (3, 1, 3)], rotated, grad=[0])
g.case("rope_table", "by head", [(3, 2, 6), (3, 2, 3), (3, 2, 3)], rotated)
g.case(
    "rope_table",
    "packed and by position",
    [(3, 3, 2, 4), (5, 2), (5, 2), tensor([4, 0, 2])],
    lambda x, cos, sin, at: torch.cat(
        [rotated(x[:, :2], cos[at, None, None], sin[at, None, None]), x[:, 2:]], 1
    ),
)
g.case(
    "rope_table_multi",
    "",
    [(3, 2, 12), (5, 2, 1), (5, 2, 3), (5, 2, 2), randint(0, 5, (3, 3))],
    lambda x, t, h, w, at: rotated(x, *torch.cat([t[at[0]], h[at[1]], w[at[2]]], -1).split(1, 1)),
)


def lstm(x: Tensor, w: Tensor, u: Tensor, *rest: Tensor) -> list[Tensor]:
    biases, state = rest[:2], rest[2:] or [x.new_zeros(x.shape[1], u.shape[1])] * 2
    layer = torch.nn.LSTM(w.shape[1], u.shape[1], bias=bool(biases))
    weights = dict(zip(layer.state_dict(), [w, u, *biases]))
    y, (h, c) = torch.func.functional_call(layer, weights, (x, tuple(it[None] for it in state)))
    return [y, h[0], c[0]]


g.case("lstm", "", [(2, 2, 5), (12, 5), (12, 3), (12,), (12,), (2, 3), (2, 3)], lstm, grad=True)
g.case("lstm", "from zeros", [(7, 1, 3), (8, 3), (8, 2)], lstm)

g.case("modulate", "", [(3, 5), (5,), (5,)], lambda x, scale, shift: x * (1 + scale) + shift)


def resblock(x: Tensor, shift: Tensor, skip: Tensor, *halves: Tensor) -> Tensor:
    def half(x: Tensor, norm: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.conv2d(F.silu(F.group_norm(x, 2, *norm.flatten(1))), w, b.flatten(), padding=1)

    return half(half(x, *halves[:3]) + shift, *halves[3:]) + F.conv2d(x, skip)


first = [(2, 2, 1, 1), (4, 2, 3, 3), (4, 1, 1)]
second = [(2, 4, 1, 1), (4, 4, 3, 3), (4, 1, 1)]
g.case("resblock", "", [(1, 2, 3, 4), (4, 1, 1), (4, 2, 1, 1), *first, *second], resblock, True)


def ddim(x: Tensor, e: Tensor, now: Tensor, later: Tensor, sigma: Tensor) -> Tensor:
    clean = (x - (1 - now).sqrt() * e) / now.sqrt()
    return later.sqrt() * clean + (1 - later - sigma**2).sqrt() * e


def dpmpp(x: Tensor, e: Tensor, earlier: Tensor) -> list[Tensor]:
    """From sigma 2 to 1.5, after 3, in the form of Lu and others (2022), algorithm 2."""
    h, clean = math.log(2 / 1.5), x - 2 * e
    r = math.log(3 / 2) / h
    return [1.5 / 2 * x - math.expm1(-h) * (clean + (clean - earlier) / (2 * r)), clean]


g.case("ddim_step", "", [(3, 7), (3, 7), tensor(0.3), tensor(0.45), tensor(0.1)], ddim)
g.case(
    "euler_step",
    "",
    [(3, 7), (3, 7), tensor(2.0), tensor(1.4)],
    lambda x, e, sigma, later: x + (later - sigma) * e,
)
g.case("dpmpp_2m_step", "", [(3, 7)] * 3, dpmpp)
g.save(__file__)
