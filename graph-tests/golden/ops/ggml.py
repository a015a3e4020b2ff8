"""ggml's CPU back end, as a second opinion on the formulas for which PyTorch has no function.

GGML_LIBRARIES names the folder that holds libggml-base.so and libggml-cpu.so.
"""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

FOLDER = Path(os.environ["GGML_LIBRARIES"])
BASE = ctypes.CDLL(str(FOLDER / "libggml-base.so"), ctypes.RTLD_GLOBAL)
CPU = ctypes.CDLL(str(FOLDER / "libggml-cpu.so"))
F32, I32 = 0, 26


class Setup(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_size_t), ("at", ctypes.c_void_p), ("empty", ctypes.c_bool)]


def raw(name: str, *arguments: object) -> ctypes.c_void_p:
    function = getattr(BASE, f"ggml_{name}")
    function.restype = ctypes.c_void_p
    return ctypes.c_void_p(function(*arguments))


CONTEXT = raw("init", Setup(1 << 26, None, False))


def argument(value: object) -> object:
    if isinstance(value, Tensor):
        is_float = value.is_floating_point()
        data = value.detach().to(torch.float32 if is_float else torch.int32).contiguous()
        extents = (ctypes.c_int64 * data.dim())(*reversed(data.shape))
        tensor = raw("new_tensor", CONTEXT, F32 if is_float else I32, data.dim(), extents)
        ctypes.memmove(raw("get_data", tensor), data.data_ptr(), 4 * data.numel())
        return tensor
    if isinstance(value, list):
        return (ctypes.c_int * len(value))(*value)
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_float(value) if isinstance(value, float) else value


def op(name: str, *arguments: object) -> ctypes.c_void_p:
    """The node `ggml_NAME(context, *arguments)`."""
    return raw(name, CONTEXT, *map(argument, arguments))


def computed(node: ctypes.c_void_p, shape: torch.Size) -> Tensor:
    graph = raw("new_graph", CONTEXT)
    raw("build_forward_expand", graph, node)
    assert CPU.ggml_graph_compute_with_ctx(CONTEXT, graph, 1) == 0
    assert raw("nelements", node).value == shape.numel()
    values = torch.empty(shape)
    ctypes.memmove(values.data_ptr(), raw("get_data", node), 4 * values.numel())
    return values


def confirmed(
    formula: Callable[..., Tensor], build: Callable[..., ctypes.c_void_p]
) -> Callable[..., Tensor]:
    """`formula`, which fails unless ggml computes the same from the node that `build` makes."""

    def function(*operands: Tensor) -> Tensor:
        result = formula(*operands)
        theirs = computed(build(*operands), result.shape)
        torch.testing.assert_close(result.detach().float(), theirs, rtol=1e-4, atol=1e-5)
        return result

    return function
