"""I64 and U8. The harness hands U8 operands over as floats."""

import numpy as np
import torch
from harness import Goldens
from torch import Tensor, randint, tensor
from torch.nn.functional import cross_entropy, pad

g = Goldens(integers=torch.int64)

sizes = [1, 3, 2**31, 2**32 - 1, 2**32, 2**53 + 1, 0x123456789ABCDEF, 2**63 - 1]
edges = tensor([0, 2**31 - 1, -(2**63), *sizes, *(-n for n in sizes)])
pairs = [edges.unsqueeze(1), edges]


def noise(*shape: int) -> Tensor:
    return randint(-(2**63), 2**63 - 1, shape)


def octets(*shape: int) -> Tensor:
    return randint(0, 256, shape, dtype=torch.uint8)


def by_numpy(function: np.ufunc, x: Tensor, y: Tensor) -> Tensor:
    """NumPy defines division by 0, and of the least integer by -1."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(function(x.numpy(), y.numpy()))


g.case("add", "i64", pairs, lambda x, y: [x + y, y + 1])
g.case("sub", "i64", pairs, lambda x, y: [x - y, -y, y.abs()])
g.case("mul", "i64", pairs, lambda x, y: [x * y, y * -3])
g.case("div", "i64", pairs, lambda x, y: by_numpy(np.floor_divide, x, y))
g.case("remainder", "i64", pairs, lambda x, y: by_numpy(np.remainder, x, y))
g.case("fmod", "i64", pairs, lambda x, y: by_numpy(np.fmod, x, y))
g.case("clamp", "i64", pairs, lambda x, y: [x.minimum(y), x.maximum(y), y.relu()])
g.case("step", "i64", pairs, lambda x, y: [x < y, x >= y, x == y])
g.case("masked_fill", "i64", [(19,), edges], lambda c, x: torch.where(c > 0, x, -7))

# Each is just above or at a tie of rounding, which a conversion in two steps gets wrong.
ties = tensor([2**n + 2 ** (n - 24) + low for n in (25, 33, 46, 47, 48, 62) for low in (0, 1)])
g.case("cpy", "i64 to f32", [torch.cat([edges, ties, -ties])], lambda x: x.float())
floats = tensor([0.9, 2.5, 2.0**31, 3e9, 2.0**32, 1e10, 2.0**53, 9.2e18])
g.case("cpy", "f32 to i64", [torch.cat([floats, -floats])], lambda x: x.long())
g.case("cpy", "i64 to i32", [edges], lambda x: x.clamp(-(2**31), 2**31 - 1).int())
g.case("sum_rows", "i64", [noise(3, 70)], lambda x: [x.sum(a, keepdim=True) for a in (0, 1)])
g.case("cumsum", "i64", [noise(3, 70)], lambda x: [x.cumsum(0), x.cumsum(1)])
close = randint(-2, 2, (6, 9)) * 2**32 + randint(0, 2**32, (6, 9))
close[0, 0] = -(2**63)
g.case("max", "i64", [close], lambda x: [x.amax(1, keepdim=True), x.amin(0, keepdim=True)])
g.case("argmax", "i64", [close], lambda x: x.argmax(1, keepdim=True).int())
limits = (close >> 2).clamp(-(2**31), 2**31 - 1).int()
g.case("max", "i32", [limits], lambda x: [x.amax(1, True).int(), x.amin(0, True).int()])
g.case("concat", "i64", [noise(3, 4), noise(5, 3)], lambda x, y: torch.cat([x, y.T[:, 1:]], 1))
g.case("pad", "i64", [noise(3, 4)], lambda x: [pad(x, (1, 2), value=-1), x.flip(1), x.triu(1)])
g.case("get_rows", "i64", [noise(7, 5), randint(0, 5, (4,))], lambda x, i: [x[i], x[:, i]])
g.case("gather", "by i64", [(4, 5), randint(0, 4, (3, 5))], lambda x, i: [x.gather(0, i), x[i]])
g.case(
    "scatter_add",
    "i64",
    [noise(5), randint(0, 5, (20,)), randint(2**30, 2**31, (20,)).int()],
    lambda x, i, values: x.scatter_add(0, i, values),
)
g.case("cross_entropy_loss", "by i64", [(6, 5), randint(0, 5, (6,))], cross_entropy)

g.case(
    "cpy",
    "u8",
    [octets(3, 37), torch.randn(41) * 200 + 100],
    lambda x, y: [x / 255, x.T.byte(), y.clamp(0, 255).byte(), (x * 2).clamp(0, 255).byte() + 0.5],
)
g.case(
    "add",
    "u8",
    [octets(3, 37), octets(37)],
    lambda x, y: [z.int() for z in (x + y, x - y, x * y, x.sum(1, True), x.amax(1, True))],
)
g.case(
    "concat",
    "u8",
    [octets(3, 5), octets(3, 2)],
    lambda x, y: [torch.cat([x, y, x], 1).byte(), pad(x, (1, 2), value=9).byte()],
)
g.case(
    "get_rows",
    "u8",
    [octets(256, 3), octets(11)],
    lambda x, i: [x[i.long()].byte(), x[i.long()] * 0.5],
)
g.save(__file__)
