"""Powers, remainders, the arc tangent, and the tests for NaN and infinity."""

from math import inf, nan

import torch
from harness import Goldens
from torch import Tensor, rand, randint, randn, tensor

g = Goldens()


def column(*values: float) -> Tensor:
    return tensor(values).unsqueeze(1)


def away_from_zero(*shape: int) -> Tensor:
    return (rand(shape) * 2 + 0.5) * randn(shape).sign()


g.case("pow", "", [rand(5, 7) * 3 + 0.3, (7,)], torch.pow, grad=True)
g.case(
    "pow",
    "by numbers",
    [away_from_zero(4, 9)],
    lambda x: [x**0, x**1, x**2, x**3, x**-2, x.abs() ** 0.5, 10000 ** (x / 4)],
    grad=True,
)
g.case("pow", "of zero", [torch.zeros(3), tensor([1.0, 2.0, 3.0])], torch.pow, grad=True)
specials = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 1e30, -1e30, inf, -inf, nan)
parities = (33.0, -33.0, 34.0, 2.0**24 - 1, 2.0**24)
g.case("pow", "special values", [column(*specials), tensor(specials + parities)], torch.pow)
bases = torch.cat([10 ** (rand(150) * 60 - 30), 1 + randn(50) * 1e-4])
g.case("pow", "wide", [bases, (rand(200) * 2 - 1) * 20 / bases.log2()], torch.pow)
g.case("pow", "exact", [column(2, -3, 1.5, 10), torch.arange(11.0)], torch.pow)
g.case(
    "pow",
    "integers",
    [column(0, 1, -1, 2, -3, 7, 46341), tensor([0, 1, 2, 5, 11, 31, 40, -1, -2, -(2**31)])],
    torch.pow,
)

g.case("atan", "", [randn(5, 9) * 3], torch.atan, grad=True)
g.case("atan", "special values", [tensor((*specials, 1e-30))], torch.atan)
g.case("is_nan", "", [tensor(specials), randint(-9, 9, (5,))], lambda x, n: [x.isnan(), n.isnan()])
g.case("is_inf", "", [tensor(specials), randint(-9, 9, (5,))], lambda x, n: [x.isinf(), n.isinf()])

integers = (1, -1, 3, -3, 7, -7, 2**31 - 1, -(2**31))
for op, function in [("remainder", torch.remainder), ("fmod", torch.fmod)]:
    g.case(op, "", [randn(5, 7) * 4, away_from_zero(7)], function, grad=True)
    g.case(op, "special values", [column(*specials), tensor(specials)], function)
    huge = randn(12, 1) * 10 ** (rand(12, 1) * 37)
    g.case(op, "large quotients", [huge, randn(12) * 10 ** (rand(12) * 40 - 25)], function)
    g.case(op, "integers", [column(0, *integers), tensor(integers)], function)
g.save(__file__)
