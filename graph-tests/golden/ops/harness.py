"""Records what PyTorch makes of small seeded inputs, for graph-tests/backend-ops/golden.rs.

Each script beside this file lists cases, and `python NAME.py` writes NAME.safetensors. Inputs are
rounded to the type that they are stored in, and all arithmetic is done in float64.
"""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import torch
from safetensors.torch import save_file
from torch import Tensor

Operand: TypeAlias = Tensor | tuple[int, ...]


def stored(tensor: Tensor, integers: torch.dtype) -> Tensor:
    """The tensor in a type that graphs have."""
    narrow = {torch.float64: torch.float32, torch.int64: integers, torch.bool: torch.float32}
    return tensor.detach().to(narrow.get(tensor.dtype, tensor.dtype)).contiguous().clone()


def cotangent(output: Tensor, number: int) -> Tensor:
    """The fixed weights of the sum whose gradients are recorded."""
    index = torch.arange(output.numel(), dtype=torch.float64).reshape(output.shape)
    return ((index * 7 + number * 3) % 11 - 4.5) / 4


class Goldens:
    def __init__(self, integers: torch.dtype = torch.int32) -> None:
        """`integers` is the type in which PyTorch's default, int64, is stored."""
        torch.manual_seed(1)
        self.integers = integers
        self.tensors: dict[str, Tensor] = {}

    def case(
        self,
        op: str,
        name: str,
        operands: Sequence[Operand],
        function: Callable[..., Tensor | Sequence[Tensor]],
        grad: bool | Sequence[int] = False,
    ) -> None:
        """Records `function(*operands)`. An operand that is a shape becomes normal noise.

        `grad` also records the gradients of the operands at these positions, or of all floats.
        """
        key = f"{op} {name}"
        assert f"{key}/output0" not in self.tensors, key
        noise = torch.Generator().manual_seed(zlib.crc32(key.encode()))
        inputs = [
            torch.randn(x, generator=noise) if isinstance(x, tuple) else stored(x, self.integers)
            for x in operands
        ]
        wide = [x.long() if x.dtype in (torch.int32, torch.int64) else x.double() for x in inputs]
        floats = [i for i, x in enumerate(inputs) if x.is_floating_point()]
        variables = list(floats if grad is True else grad or [])
        for i in variables:
            wide[i].requires_grad_()
        result = function(*wide)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        self.tensors |= {f"{key}/input{i}": x for i, x in enumerate(inputs)}
        self.tensors |= {
            f"{key}/output{i}": stored(y, self.integers) for i, y in enumerate(outputs)
        }
        if variables:
            terms = [(y * cotangent(y, i)).sum() for i, y in enumerate(outputs) if y.requires_grad]
            gradients = torch.autograd.grad(sum(terms), [wide[i] for i in variables])
            self.tensors |= {
                f"{key}/gradient{i}": stored(g, self.integers) for i, g in zip(variables, gradients)
            }

    def save(self, script: str) -> None:
        save_file(self.tensors, Path(script).with_suffix(".safetensors"))
