"""Elementwise functions, activations and gates."""

from collections.abc import Callable

import ggml
import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor

g = Goldens()

# Every kink and every tie of the functions below.
KINKS = torch.tensor([-30, -3.5, -3, -2.5, -1, -0.5, -0.3, 0, 1e-3, 0.5, 1, 1.5, 2.5, 3, 19.5, 21])
WIDE = torch.tensor([-200, -20.625, -3.5, -1, -0.3, 0, 1e-3, 0.5, 1, 2.5, 19.5, 20.625, 80])
POSITIVE = torch.tensor([0.01, 0.3, 1, 2.5, 80])
WHOLE = torch.tensor([[-2.0, 0, 1], [0, 3, -1]])
IDS = torch.tensor([[3, 0, 1], [2, 2, 0]])

smooth: dict[str, Callable[[Tensor], Tensor]] = {
    "neg": torch.neg,
    "abs": torch.abs,
    "sgn": torch.sign,
    "sqr": torch.square,
    "scale": lambda x: 1.5 * x + 0.25,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.125),
    "elu": lambda x: F.elu(x, 1.5),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "silu": F.silu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": F.gelu,
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "softplus": F.softplus,
    "step": lambda x: (x > 0) + 0 * x,
}
for op, function in smooth.items():
    g.case(op, "", [KINKS], function, grad=True)
    g.case(op, "wide", [WIDE], function)
for op, function in {"sqrt": torch.sqrt, "rsqrt": torch.rsqrt, "log": torch.log}.items():
    g.case(op, "", [POSITIVE], function, grad=True)
    g.case(op, "wide", [WIDE], function)


def round_away(x: Tensor) -> Tensor:
    return x.sign() * (x.abs() + 0.5).floor()


def xielu(x: Tensor) -> Tensor:
    alpha_n, alpha_p = F.softplus(torch.tensor([0.3, -0.8], dtype=x.dtype))
    below = (0.5 + alpha_n) * (x.clamp(max=-1e-6).expm1() - x)
    return torch.where(x > 0, alpha_p * x * x, below) + 0.5 * x


HALVES = torch.cat([KINKS, torch.tensor([0.49999997, -0.49999997, 8388607.5, 8388609])])
for op, function in {"floor": torch.floor, "ceil": torch.ceil, "trunc": torch.trunc}.items():
    g.case(op, "", [HALVES], function)
g.case("round", "", [HALVES], ggml.confirmed(round_away, lambda x: ggml.op("round", x)))
g.case("clamp", "", [KINKS], lambda x: x.clamp(-0.5, 2), grad=True)
confirmed_xielu = ggml.confirmed(xielu, lambda x: ggml.op("xielu", x, 0.3, -0.8, 0.5, -1e-6))
g.case("xielu", "", [KINKS], confirmed_xielu, grad=True)
g.case(
    "snake",
    "",
    [(2, 3, 4), (3, 1), torch.tensor([[0.7], [-1.3], [2]])],
    lambda x, alpha, beta: x + (alpha * x).sin() ** 2 / beta,
    grad=True,
)
g.case(
    "snake",
    "tiny divisors",
    [(3, 4), torch.tensor([[0], [-1e-12], [1e-12]])],
    lambda x, _: x + (0.5 * x).sin() ** 2 / torch.tensor([[1e-9], [-1e-9], [1e-9]]),
)

for op, arithmetic in {"add": torch.add, "sub": torch.sub, "mul": torch.mul}.items():
    g.case(op, "", [(2, 3, 4), (3, 1)], arithmetic, grad=True)
g.case("div", "", [(2, 3, 5), POSITIVE[1:4, None]], torch.div, grad=True)
g.case("add", "tiled", [(4, 6), (2, 3)], lambda a, b: a + b.repeat(2, 2), grad=True)
g.case("sub", "from a number", [(5,)], lambda x: 2 - x, grad=True)
g.case("add1", "", [(2, 3), (1,)], torch.add, grad=True)
g.case("add", "integers", [IDS], lambda i: (-(i * 3 - 4)).abs().clamp(1, 4) + i)
g.case("div", "integers", [IDS], lambda i: i / 2)
g.case(
    "clamp",
    "minimum and maximum",
    [(2, 3, 4), (3, 1)],
    lambda x, y: [x.minimum(y), x.maximum(y)],
    grad=True,
)
g.case("step", "comparisons", [WHOLE], lambda x: [x < 0, x <= 0, x > 0, x >= 0, x == 0])
g.case(
    "masked_fill",
    "select",
    [WHOLE, (2, 3), (3,)],
    lambda mask, x, y: torch.where(mask != 0, x, y),
    grad=[1, 2],
)
g.case("fill", "", [(2, 3)], lambda x: torch.full_like(x, 1.5))
g.case("arange", "", [(5,)], lambda _: [torch.arange(5), torch.arange(-1, 2.4, 0.75)])

gates = {"reglu": "relu", "geglu": "gelu", "geglu_erf": "gelu_erf", "geglu_quick": "gelu_quick"}
for op, activation in (gates | {"swiglu": "silu"}).items():
    g.case(
        op,
        "both ways",
        [(3, 8)],
        lambda x, f=smooth[activation]: [f(x[:, :4]) * x[:, 4:], f(x[:, 4:]) * x[:, :4]],
        grad=True,
    )


def swiglu_oai(a: Tensor, b: Tensor) -> Tensor:
    a = a.clamp(max=0.75)
    return a * torch.sigmoid(1.702 * a) * (b.clamp(-0.75, 0.75) + 1)


confirmed_gate = ggml.confirmed(swiglu_oai, lambda a, b: ggml.op("swiglu_oai", a, b, 1.702, 0.75))
g.case("swiglu_oai", "", [(3, 8), (3, 8)], confirmed_gate, grad=True)
g.case(
    "swiglu_clamp",
    "",
    [(3, 8), (3, 8)],
    lambda a, b: F.silu(a.clamp(max=0.75)) * b.clamp(-0.75, 0.75),
    grad=True,
)
g.save(__file__)
