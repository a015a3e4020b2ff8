"""Masks, lookups and counts, and elementwise ops that ggml lacks."""

import math

import torch
from harness import Goldens
from torch import Tensor, randint, tensor

g = Goldens()

near = torch.randn(3, 7).half()
g.case(
    "axpby",
    "nearly cancelling",
    [near, (near * 1.5 + 0.01 * torch.randn(3, 7)).half()],
    lambda x, y: (1024 * y - 1536 * x).half(),
)
g.case("rsqrt", "positive", [torch.rand(3, 7) * 9 + 0.1], torch.rsqrt, grad=True)
g.case("rsqrt", "edges", [tensor([0.0, -1.0, math.inf, 1e-30, 1e30])], torch.rsqrt)
halves = torch.cat([torch.arange(-7, 8) / 2, tensor([0.49999997, 8388609.0]), torch.randn(6)])
g.case("round_even", "halves", [halves], lambda x: x + (x.round() - x).detach(), grad=True)
hidden = tensor([[0.5, math.nan, -2.0], [3.0, math.inf, 1.0]])
g.case(
    "masked_fill",
    "over NaN",
    [hidden, tensor([0, -7, 0])],
    lambda x, mask: x.masked_fill(mask != 0, -math.inf),
)
g.case("threshold", "", [tensor([0.25, 0.26, -1, math.nan, math.inf])], lambda x: (x > 0.25).int())

g.case("slice", "crop", [(2, 2, 5, 6)], lambda x: x[:, :, 1:4, 2:5], grad=True)
g.case("nchw_to_sequence", "", [(2, 3, 2, 5)], lambda x: x.permute(0, 2, 3, 1).reshape(-1, 3))
g.case("sequence_to_nchw", "", [(20, 3)], lambda x: x.reshape(2, 2, 5, 3).permute(0, 3, 1, 2))

for axis, shape in enumerate([(5, 3, 5), (2, 7, 3), (3, 2, 6)]):
    ids = randint(0, axis + 3, shape)
    g.case(
        "gather", f"axis {axis}", [(3, 4, 5), ids], lambda x, i, a=axis: x.gather(a, i), axis == 1
    )


def or_zero(ids: Tensor, low: int, high: int, values: Tensor) -> Tensor:
    return torch.where((low <= ids) & (ids < high), values, 0)


stray = tensor([[2, -1, 3], [2**31 - 1, 0, -(2**31)], [1431655766, 1, 1]])
g.case(
    "gather",
    "stray integers",
    [randint(-(2**30), 2**30, (3, 3)), stray],
    lambda x, i: or_zero(i, 0, 3, x.gather(0, i.clamp(0, 2))),
)
g.case(
    "index_tensor",
    "",
    [(3, 4, 2), randint(-3, 3, (5, 1)), randint(-4, 4, (3,))],
    lambda x, i, j: x[i, j],
    grad=True,
)
g.case(
    "index_tensor",
    "stray",
    [(3, 3), stray, tensor([[-3], [2], [-4]])],
    lambda x, i, j: or_zero(i, -3, 3, or_zero(j, -3, 3, x[i.clamp(-3, 2), j.clamp(-3, 2)])),
)
flags = tensor([[0, 1, 0], [1, 1, 0]])
g.case("index_tensor", "by a mask", [(2, 3, 4), flags], lambda x, mask: x[mask != 0])

sparse = torch.randn(2, 3, 4) * (torch.rand(2, 3, 4) < 0.4)
sparse[0, 0, :2] = tensor([-0.0, math.nan])
for name, (x, capacity) in {
    "with room": (sparse, 30),
    "without room": (sparse, 3),
    "of zeros": (torch.zeros(5, dtype=torch.int32), 2),
}.items():
    g.case(
        "nonzero", name, [x], lambda x, n=capacity: [x.nonzero_static(size=n), x.count_nonzero()]
    )
g.case("read_scalar", "", [(3, 4)], lambda x: x[2, 1])
g.case("slot_mask", "", [torch.rand(4, 6)], lambda x: x.flatten()[2:21:3] > 0.5)

g.case("sum_cols", "of a matrix", [(7, 5)], lambda x: x.sum(0, keepdim=True))
g.case(
    "count_above",
    "",
    [randint(-3, 4, (4, 19)) / 2, tensor([-0.5, 1.0])],
    lambda x, bounds: torch.stack([(x > bound).sum(1) for bound in bounds], 1),
)
for name, mask in {"": tensor([1.0, 0, 1, 1, 0]), "of no rows": torch.zeros(5)}.items():
    g.case(
        "masked_mean_pool",
        name,
        [(5, 3), mask],
        lambda x, mask: x[mask > 0].sum(0, keepdim=True) / mask.sum().clamp(min=1),
        grad=[0] if mask.any() else False,
    )


def segment_stats(logits: Tensor, offsets: Tensor) -> Tensor:
    rows = torch.zeros(len(offsets) - 1, 4, dtype=torch.float64)
    for row, start, end in zip(rows, offsets, offsets[1:]):
        if end > start:
            p, k = logits[start:end].softmax(0), max(2, int(end - start))
            first, second = [*p.sort(descending=True).values.tolist(), 0.0][:2]
            entropy = -(p * p.clamp(min=1e-9).log()).sum()
            row[:] = tensor([first, first - second, entropy / math.log(k), k / 255])
    return rows


logits = 3 * torch.randn(24)
logits[5:7], logits[12:16], logits[17] = 9.0, 500 + torch.randn(4), -math.inf
offsets = tensor([2, 2, 3, 12, 12, 12, 16, 22, 22])
g.case("segment_softmax_stats", "", [logits, offsets], segment_stats)
g.case("segment_softmax_stats", "whole", [(9,), tensor([0, 9, 9])], segment_stats)
g.save(__file__)
