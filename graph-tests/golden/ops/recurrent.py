"""The recurrent ops, each token by token as its authors define it, and triangular systems."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor, einsum

g = Goldens()
B, T, H, K, V = 2, 5, 4, 6, 3
KEYS, VALUES = (B, T, H, K), (B, T, H, V)


def scan(state: Tensor, step: Callable[[Tensor, int], tuple[Tensor, Tensor]]) -> list[Tensor]:
    """The results, and all states from the last back to the start."""
    results, states = [], [state]
    for t in range(T):
        result, state = step(state, t)
        results.append(result)
        states.insert(0, state)
    return [torch.stack(results, 1), torch.stack(states)]


def final(results: list[Tensor]) -> list[Tensor]:
    return [results[0], results[1][0]]


def mamba(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, start: Tensor) -> list[Tensor]:
    b, c = (it.repeat_interleave(H // it.shape[2], 2) for it in (b, c))

    def step(s: Tensor, t: int) -> tuple[Tensor, Tensor]:
        d = F.softplus(dt[:, t])
        s = s * torch.exp(d[..., None] * a)[:, :, None]
        s = s + einsum("bh,bhp,bhn->bhpn", d, x[:, t], b[:, t])
        return einsum("bhpn,bhn->bhp", s, c[:, t]), s

    return scan(start, step)


g.case(
    "ssm_scan",
    "mamba2 from slots",
    [VALUES, (B, T, H), -torch.rand(H, 1), *[(B, T, 2, K)] * 2, (3, H, V, K), torch.tensor([2, 0])],
    lambda x, dt, a, b, c, slots, ids: final(mamba(x, dt, a, b, c, slots[ids])),
)
g.case(
    "ssm_scan",
    "mamba1 with all snapshots",
    [(B, T, H, 1), (B, T, H), -torch.rand(H, K), *[(B, T, 1, K)] * 2, (B, H, 1, K)],
    mamba,
)


def wkv6(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, start: Tensor) -> list[Tensor]:
    def step(s: Tensor, t: int) -> tuple[Tensor, Tensor]:
        kv = einsum("bhi,bhj->bhij", k[:, t], v[:, t])
        return einsum("bhi,bhij->bhj", r[:, t], u[..., None] * kv + s), w[:, t, ..., None] * s + kv

    return final(scan(start, step))


g.case("rwkv_wkv6", "", [KEYS, KEYS, VALUES, torch.rand(KEYS), (H, K), (B, H, K, V)], wkv6)


def wkv7(*operands: Tensor) -> list[Tensor]:
    r, k, v, w, a, b, start = operands

    def step(s: Tensor, t: int) -> tuple[Tensor, Tensor]:
        transition = torch.diag_embed(w[:, t]) + einsum("bhi,bhj->bhij", a[:, t], b[:, t])
        s = s @ transition + einsum("bhj,bhi->bhji", v[:, t], k[:, t])
        return einsum("bhji,bhi->bhj", s, r[:, t]), s

    return final(scan(start, step))


SMALL = [torch.randn(KEYS) / 3 for _ in range(2)]
g.case("rwkv_wkv7", "", [KEYS, KEYS, VALUES, torch.rand(KEYS), *SMALL, (B, H, V, K)], wkv7)


def gla(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, start: Tensor) -> list[Tensor]:
    def step(s: Tensor, t: int) -> tuple[Tensor, Tensor]:
        s = gate[:, t, ..., None] * s + einsum("bhi,bhj->bhij", k[:, t], v[:, t])
        return 0.4 * einsum("bhi,bhij->bhj", q[:, t], s), s

    return final(scan(start, step))


g.case("gated_linear_attn", "", [KEYS, KEYS, VALUES, torch.rand(KEYS), (B, H, K, V)], gla)


def delta_net(*operands: Tensor) -> list[Tensor]:
    q, k, v, log_decay, beta, start = operands
    q, k = (it.repeat(1, 1, H // it.shape[2], 1) for it in (q, k))

    def step(s: Tensor, t: int) -> tuple[Tensor, Tensor]:
        s = s * log_decay[:, t, :, None].exp()
        error = beta[:, t, :, None] * (v[:, t] - einsum("bhji,bhi->bhj", s, k[:, t]))
        s = s + einsum("bhj,bhi->bhji", error, k[:, t])
        return einsum("bhji,bhi->bhj", s, q[:, t]) / K**0.5, s

    results, states = scan(start, step)
    return [results, states[:3]]


for name, decays in [("by head", 1), ("by element", K)]:
    unit_keys = F.normalize(torch.randn(B, T, 2, K), dim=-1)
    gates = [-torch.rand(B, T, H, decays), torch.rand(B, T, H)]
    g.case(
        "gated_delta_net", name, [(B, T, 2, K), unit_keys, VALUES, *gates, (B, H, V, K)], delta_net
    )

for name, shape, rhs in [("batches", (2, 1, 7, 7), (3, 7, 5)), ("in blocks", (70, 70), (70, 2))]:
    matrix = torch.randn(shape) / shape[-1] + torch.diag(1 + torch.rand(shape[-1]))
    g.case(
        "solve_tri",
        name,
        [matrix.half(), rhs],
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
    )

g.save(__file__)
