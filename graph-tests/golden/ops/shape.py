"""Views, copies and indexing."""

import math

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor

g = Goldens()

X = (2, 3, 5)
IDS = torch.tensor([[3, 0, 1], [2, 2, 0]])

g.case("view", "", [X], lambda x: x.as_strided((3, 4), (5, 2), 3), grad=True)
g.case("reshape", "", [X], lambda x: x.transpose(0, -1).reshape(5, 6), grad=True)
g.case("permute", "", [X], lambda x: x.permute(2, 0, 1), grad=True)
g.case("transpose", "", [X], lambda x: x.mT, grad=True)
g.case("slice", "steps", [X], lambda x: x[:, 1:, 1:5:3], grad=True)
g.case("cont", "", [X], lambda x: x.mT.contiguous().view(10, 3), grad=True)
g.case("dup", "", [X], torch.clone, grad=True)
g.case("cpy", "f16", [X], lambda x: x.float().half(), grad=True)
g.case("cpy", "bf16", [X], lambda x: x.float().bfloat16(), grad=True)
g.case("cpy", "i32", [torch.tensor([-200.5, -3.99, -0.3, 0, 0.5, 2.5])], lambda x: x.int())
g.case("concat", "", [X], lambda x: torch.cat([x, x[:, :1], -x], dim=1), grad=True)
g.case("repeat", "", [(2, 1, 3)], lambda x: x.repeat(2, 1, 3, 2), grad=True)
g.case("repeat", "broadcast", [(3, 1)], lambda x: x.unsqueeze(1).expand(2, 3, 2, 4), grad=True)

for mode in ["constant", "reflect", "replicate", "circular"]:
    g.case("pad", mode, [(2, 3, 4)], lambda x, m=mode: F.pad(x, (3, 1, 0, 2), m), grad=True)
g.case("pad", "a value", [(2, 2, 3)], lambda x: F.pad(x, (1, 0, 0, 0, 1, 1), value=-2.5), grad=True)
g.case("pad", "integers", [IDS], lambda x: F.pad(x, (1, 2), value=7))
g.case("pad_reflect_1d", "", [(2, 3)], lambda x: F.pad(x, (2, 1), "reflect"), grad=True)
g.case("roll", "", [X], lambda x: x.roll((1, 0, -7), (0, 1, 2)), grad=True)
g.case("diag", "", [(2, 3)], torch.diag_embed, grad=True)
g.case("tri", "", [(2, 3, 4)], lambda x: [x.triu(0), x.triu(1), x.tril(0), x.tril(-1)], grad=True)
g.case(
    "diag_mask_inf",
    "",
    [(2, 3, 5)],
    lambda x: x.masked_fill(torch.ones(3, 5).triu(2) > 0, -math.inf).exp(),
    grad=True,
)


def q8_1(x: Tensor) -> list[Tensor]:
    blocks = x.float().unflatten(-1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    quants = (blocks / scales).nan_to_num().round()
    sums = scales * quants.sum(-1, keepdim=True)
    return [quants.flatten(-2).int(), scales[..., 0].half(), sums[..., 0].half()]


def q8_0(x: Tensor) -> Tensor:
    quants, scales, _ = q8_1(x)
    return quants * scales.float().repeat_interleave(32, -1)


BLOCKS = torch.randn(2, 64) * (torch.arange(64) < torch.tensor([[64], [32]]))
g.case("quantize_q8_1", "", [BLOCKS], q8_1)
g.case("dequantize", "of a cast to q8_0", [BLOCKS], q8_0)

g.case("get_rows", "", [(4, 5), IDS], lambda table, ids: table[ids], grad=True)
g.case(
    "get_rows",
    "batched",
    [(2, 4, 5), IDS],
    lambda table, ids: table[torch.arange(2)[:, None], ids],
    grad=True,
)
g.case("gather", "along rows", [(2, 5), IDS], lambda x, ids: x.gather(-1, ids), grad=True)
g.case("set_rows", "", [(5, 4), IDS[0], (3, 4)], lambda x, ids, rows: x.index_copy(0, ids, rows))
g.case(
    "set_rows",
    "batched",
    [(2, 4, 3), torch.tensor([[3, 0], [1, 2]]), (2, 2, 3)],
    lambda x, ids, rows: x.index_put((torch.arange(2)[:, None], ids), rows),
)


def assigned(x: Tensor, y: Tensor) -> Tensor:
    x = x.clone()
    x.T[1:, ::2] = y
    return x


def scattered(x: Tensor, y: Tensor, strides: tuple[int, int], offset: int, adds: bool) -> Tensor:
    """`as_strided_scatter`, whose own gradient for `x` disagrees with finite differences."""
    places = torch.arange(x.numel()).as_strided(y.shape, strides, offset)
    return x.flatten().index_put((places,), y, accumulate=adds).view_as(x)


g.case("set", "in place", [(5, 4), (3, 1)], assigned)
g.case("set", "", [X, (3, 2)], lambda x, y: scattered(x, y, (2, 11), 4, False), grad=True)
g.case("acc", "", [X, (2, 3)], lambda x, y: scattered(x, y, (10, 1), 6, True), grad=True)
g.save(__file__)
