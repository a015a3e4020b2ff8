"""Sorting, running sums and scattering."""

import math

import torch
from harness import Goldens

g = Goldens()

ties = torch.randint(-3, 4, (2, 9)).double()
ties[0, 2], ties[0, 5], ties[1, 1] = math.nan, math.inf, -math.inf
g.case(
    "argsort",
    "",
    [ties, torch.randint(-9, 9, (20,))],
    lambda x, n: [
        x.argsort(stable=True),
        x.argsort(descending=True, stable=True),
        n.argsort(stable=True),
    ],
)
g.case("top_k", "few", [(3, 10)], lambda x: x.topk(4), grad=True)
g.case("top_k", "many", [(300,)], lambda x: x.topk(260))
g.case(
    "cumsum",
    "",
    [(3, 4, 5), torch.randint(-9, 9, (2, 7))],
    lambda x, n: [x.cumsum(-1), x.cumsum(0), n.cumsum(1)],
    grad=True,
)
g.case(
    "get_rows_back",
    "",
    [(2, 4, 3), torch.tensor([[4, 0, 4, 1], [1, 4, 5, 0]])],
    lambda dy, ids: torch.zeros(6, 3).double().index_add(0, ids.flatten(), dy.flatten(0, 1)),
    grad=True,
)
g.save(__file__)
