"""Ops that take an axis: views, reductions, sorting and scattering. And the LSTM and the GRU."""

import math

import torch
from harness import Goldens
from torch import Tensor, randint

g = Goldens()
cube = (3, 4, 5)

g.case("squeeze", "", [(3, 1, 4)], lambda x: [x.squeeze(-2), x.squeeze(0)], grad=True)
g.case(
    "flatten",
    "",
    [cube],
    lambda x: [x.flatten(1, -1), x.transpose(0, 2).flatten(0, 1), x.reshape(2, -1, 3)],
    grad=True,
)
g.case(
    "stack",
    "",
    [(3, 4), (3, 4)],
    lambda a, b: [torch.stack([a, b, a], axis) for axis in (0, 1, -1)],
    grad=True,
)
g.case("split", "", [(2, 7, 3)], lambda x: x.split([1, 4, 2], 1), grad=True)
g.case(
    "flip",
    "",
    [cube, randint(-9, 9, (2, 7))],
    lambda x, n: [x.flip([0, -1]), x.flip([1]), n.flip([1])],
    grad=True,
)

ties = randint(-3, 4, (6, 7)).double()
odd = ties.clone()
odd[0, 2], odd[4, 2], odd[1, 5], odd[2, 1] = math.nan, math.nan, math.inf, -math.inf
extremes = randint(-9, 9, (3, 5))
extremes[0, 3], extremes[1, 1], extremes[1, 2] = -(2**31), 2**31 - 2, 2**31 - 1

g.case("max", "", [ties], lambda x: [x.amax(0, True), x.amax(1, True)], grad=True)
g.case("min", "", [ties], lambda x: [x.amin(0, True), x.amin(1, True)], grad=True)
g.case("min", "not finite", [odd], lambda x: x.amin(1, True))
for name, find in [("argmin", torch.argmin), ("argmax", torch.argmax)]:
    g.case(
        name,
        "along axes",
        [odd, extremes],
        lambda x, n, find=find: [find(x, 0, True), find(x, 1, True), find(n, 1, True)],
    )
g.case(
    "var",
    "",
    [cube],
    lambda x: [x.var(1, keepdim=True), x.var(-1, correction=0, keepdim=True)],
    grad=True,
)
g.case("var", "far from zero", [torch.randn(2, 33) + 1e5], lambda x: x.var(1, keepdim=True))
flat = torch.randn(3, 6)
flat[1] = 2.5
g.case("std", "", [flat], lambda x: [x.std(1, keepdim=True), x.std(0, keepdim=True)], grad=True)
flags = torch.tensor([[0, 0, 0], [1, 0, math.nan], [-2, 0, 0], [3, 0, 1]])
g.case("any", "", [flags], lambda x: [x.any(0, True), x.any(1, True)])
g.case("all", "", [flags.flip(0)[:2] + 2], lambda x: [x.all(0, True), x.all(1, True)])
g.case("soft_max", "along axes", [cube], lambda x: [x.softmax(0), x.softmax(1)], grad=True)
g.case("log_softmax", "", [cube], lambda x: [x.log_softmax(1), x.log_softmax(-1)], grad=True)
wide = torch.tensor([[0, 300, -math.inf], [1e4, 1e4, -1e4]])
g.case("log_softmax", "wide", [wide], lambda x: x.log_softmax(1))

g.case("sort", "", [cube], lambda x: [*x.sort(1), *x.sort(0, descending=True)], grad=True)
g.case(
    "sort",
    "ties",
    [odd, extremes],
    lambda x, n: [
        *x.sort(dim=0, stable=True),
        *x.sort(dim=0, descending=True, stable=True),
        *n.sort(dim=1, stable=True),
    ],
)
g.case("argsort", "along an axis", [odd], lambda x: x.argsort(dim=0, stable=True))
g.case("top_k", "along an axis", [cube], lambda x: x.topk(2, 1), grad=True)

distinct = torch.rand(2, 4, 4).argsort(1)[:, :3]
g.case("scatter", "", [cube, distinct, (2, 3, 4)], lambda x, i, v: x.scatter(1, i, v), grad=True)
g.case(
    "scatter",
    "repeated ids",
    [(3, 4), randint(0, 3, (9, 4)), (9, 4)],
    lambda x, i, v: x.scatter(0, i, v),
)
g.case(
    "scatter",
    "one integer",
    [extremes, randint(0, 5, (3, 2))],
    lambda x, i: x.scatter(-1, i, 2**30 + 1),
)
g.case(
    "scatter_add",
    "",
    [cube, randint(0, 4, (3, 9, 5)), (3, 9, 5)],
    lambda x, i, v: x.scatter_add(1, i, v),
    grad=True,
)
g.case(
    "scatter_add",
    "integers",
    [randint(0, 9, (2, 6)), randint(0, 5, (2, 11)), randint(-(2**27), 2**27, (2, 11))],
    lambda x, i, v: x.scatter_add(1, i, v),
)


def gru(x: Tensor, w: Tensor, u: Tensor, *rest: Tensor) -> list[Tensor]:
    layer = torch.nn.GRU(w.shape[1], u.shape[1], bias=bool(rest))
    weights = dict(zip(layer.state_dict(), [w, u, *rest[:2]]))
    start = rest[2] if rest else x.new_zeros(x.shape[1], u.shape[1])
    y, h = torch.func.functional_call(layer, weights, (x, start[None]))
    return [y, h[0]]


def lstm(x: Tensor, w: Tensor, u: Tensor) -> list[Tensor]:
    layer = torch.nn.LSTM(w.shape[1], u.shape[1], bias=False)
    y, (h, c) = torch.func.functional_call(layer, dict(zip(layer.state_dict(), [w, u])), (x,))
    return [y, h[0], c[0]]


def tiled(small: Tensor, rows: int, columns: int) -> Tensor:
    """A large matrix from a small one, so that the file stays small."""
    return small.repeat(rows, columns)[:rows, :columns] / 16


g.case("gru", "", [(4, 2, 5), (9, 5), (9, 3), (9,), (9,), (2, 3)], gru, grad=True)
g.case("gru", "from zeros", [(7, 1, 3), (6, 3), (6, 2)], gru, grad=True)
g.case("lstm", "of many steps", [(6, 2, 3), (8, 3), (8, 2)], lstm, grad=True)
for name, layer, gates in [("lstm", lstm, 4), ("gru", gru, 3)]:
    g.case(
        name,
        "wide",
        [(3, 1, 2), (7, 2), (11, 13)],
        lambda x, w, u, layer=layer, rows=300 * gates: layer(
            x, tiled(w, rows, 2) * 16, tiled(u, rows, 300)
        )[1],
        grad=True,
    )
g.save(__file__)
