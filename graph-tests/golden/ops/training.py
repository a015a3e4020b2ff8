"""Losses, optimizers, and the ops that are steps of a backward pass."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor

g = Goldens()
INF = float("inf")


def distributions(*shape: int) -> Tensor:
    return torch.randn(shape).softmax(-1)


g.case("cross_entropy_loss", "", [(5, 7), distributions(5, 7)], F.cross_entropy, grad=True)
g.case(
    "cross_entropy_loss",
    "classes",
    [torch.randn(2, 3, 9) * 3 + 90, torch.tensor([[8, -100, 0], [3, 3, -100]])],
    lambda x, classes: F.cross_entropy(x.flatten(0, 1), classes.flatten()),
    grad=True,
)


def segmented(x: Tensor, targets: Tensor, mask: Tensor) -> list[Tensor]:
    masked = x.masked_fill(mask == 0, -INF)
    p = torch.cat([masked[:, a:b].softmax(-1) for a, b in pairwise([0, 3, 4, 8])], -1)
    return [-(mask * targets * p.clamp(min=1e-12).log()).sum(-1, keepdim=True), p]


valid = torch.tensor([[1.0, 0, 1, 1, 1, 1, 0, 1], [1, 1, 1, 1, 0, 0, 1, 1]])
g.case("softmax_xent", "", [(2, 8), torch.rand(2, 8), valid], segmented, grad=[0])
g.case("mse_loss", "", [(3, 5), (3, 5)], F.mse_loss, grad=True)
g.case("half_squared_error", "", [(6,), (6,)], lambda x, t: 0.5 * (x - t) ** 2, grad=True)
g.case(
    "bce_with_logits",
    "",
    [torch.randn(2, 8) * torch.tensor([[1], [20]]), torch.rand(2, 8), valid],
    lambda x, t, mask: F.binary_cross_entropy_with_logits(
        x, t, mask, reduction="none", pos_weight=torch.tensor(2.5)
    ).sum(-1, keepdim=True),
    grad=[0, 1],
)


def three_steps(make: Callable[[list[Tensor]], torch.optim.Optimizer]) -> Callable[..., Tensor]:
    def run(start: Tensor, gradients: Tensor, rates: Tensor) -> Tensor:
        w = start.clone().requires_grad_()
        optimizer = make([w])
        for gradient, rate in zip(gradients, rates):
            w.grad, optimizer.param_groups[0]["lr"] = gradient.clone(), float(rate)
            optimizer.step()
        return w

    return run


steps = [(4, 5), (3, 4, 5), torch.tensor([0.5, 0.25, 0.4])]
g.case("opt_step_adamw", "", steps, three_steps(torch.optim.AdamW))
g.case(
    "opt_step_adamw",
    "all options",
    steps,
    three_steps(lambda w: torch.optim.AdamW(w, betas=(0.0, 0.9), eps=0.1, weight_decay=0.3)),
)
g.case("opt_step_sgd", "", steps, three_steps(lambda w: torch.optim.SGD(w, weight_decay=0.1)))
g.case("opt_step_sgd_momentum", "", steps, three_steps(lambda w: torch.optim.SGD(w, momentum=0.9)))


def back(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """From the gradient of the result and the operands, the gradient of the first operand."""

    def run(dy: Tensor, x: Tensor, *others: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(forward(x, *others), x, dy, create_graph=True)[0]

    return run


def rope(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, None] * 100.0 ** (-torch.arange(4, dtype=torch.float64) / 4)
    u, v = x.chunk(2, -1)
    cos, sin = 1.2 * angles.cos(), 1.2 * angles.sin()
    return torch.cat([u * cos - v * sin, u * sin + v * cos], -1)


g.case("repeat_back", "", [(4, 9), (2, 3)], back(lambda x: x.repeat(2, 3)), grad=[0])
g.case("silu_back", "", [(3, 7), (3, 7)], back(F.silu))
g.case("rms_norm_back", "", [(3, 7), (3, 7)], back(lambda x: F.rms_norm(x, [7], eps=0.01)))
g.case("soft_max_back", "", [(3, 7), (3, 7)], back(lambda x: (x * 0.5).softmax(-1)))
g.case("rope_back", "", [(3, 2, 8), (3, 2, 8), torch.tensor([0, 5, 2])], back(rope))
g.case("cross_entropy_loss_back", "", [(), (4, 6), distributions(4, 6)], back(F.cross_entropy))
g.save(__file__)
