"""Writes ops.safetensors: small seeded operands, and what PyTorch makes of them for each op.

graph-tests/integration/ops.rs builds the same expressions. Floats are computed in float64.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

Tensors = dict[str, Tensor]


def operands() -> Tensors:
    torch.manual_seed(1)
    shapes = {
        "x": (2, 3, 10),
        "y": (3, 1),
        "matrix": (5, 10),
        "experts": (4, 5, 10),
        "query": (3, 4, 10),
        "keys": (7, 2, 10),
        "values": (7, 2, 5),
        "mask": (3, 1, 7),
        "sinks": (4,),
    }
    tensors = {name: torch.randn(shape) * 1.5 for name, shape in shapes.items()}
    tensors["mask"][:, :, 2] = -math.inf
    tensors["wide"] = torch.tensor(
        [-200, -20.625, -3.5, -1, -0.3, 0, 1e-3, 0.5, 1, 2.5, 19.5, 20.625, 80]
    )
    tensors["halves"] = tensors["matrix"].half()
    tensors["ids"] = torch.tensor([[3, 0, 1], [2, 2, 0]], dtype=torch.int32)
    tensors["positions"] = torch.tensor([0, 5, 1000], dtype=torch.int32)
    tensors["ranges"] = torch.tensor([[0, 4], [1, 6], [5, 7]], dtype=torch.int32)
    return tensors


def elementwise(t: Tensors) -> Tensors:
    x, y, wide, ids = t["x"], t["y"], t["wide"], t["ids"]
    whole = x.floor()
    return {
        "add": x + y,
        "sub": 2 - x - y,
        "mul": x * y,
        "div": x / y,
        "minimum": torch.minimum(x, y),
        "maximum": torch.maximum(x, y),
        "lt": whole < 0,
        "le": whole <= 0,
        "gt": whole > 0,
        "ge": whole >= 0,
        "equals": whole == 0,
        "select": torch.where(whole != 0, x, y),
        "clamp": x.clamp(-0.5, 1),
        "neg": -wide,
        "abs": wide.abs(),
        "floor": wide.floor(),
        "sqrt": wide.sqrt(),
        "rsqrt": wide.rsqrt(),
        "exp": wide.exp(),
        "log": wide.log(),
        "sin": wide.sin(),
        "cos": wide.cos(),
        "tanh": wide.tanh(),
        "sigmoid": wide.sigmoid(),
        "relu": wide.relu(),
        "silu": F.silu(wide),
        "gelu": F.gelu(wide, approximate="tanh"),
        "gelu_erf": F.gelu(wide),
        "softplus": F.softplus(wide),
        "integers": (-(ids * 3 - 4)).abs().clamp(1, 4) + ids,
        "integer_div": ids / 2,
        "cast_f16": x.float().half(),
        "cast_bf16": x.float().bfloat16(),
        "cast_i32": wide.int(),
        "full": torch.full((2, 3), 1.5),
        "arange": torch.arange(5),
    }


def views(t: Tensors) -> Tensors:
    x, y, matrix, ids = t["x"], t["y"], t["matrix"], t["ids"]
    assigned = torch.zeros(5, 4, dtype=x.dtype)
    assigned.T[1:, ::2] = y
    rows = torch.zeros(5, 10, dtype=x.dtype).index_copy(0, ids[0], x[1])
    return {
        "permute": x.permute(2, 0, 1),
        "reshape": x.transpose(0, -1).reshape(5, 12),
        "slice": x[:, 1:, 2:9:3],
        "broadcast_to": y.unsqueeze(1).expand(2, 3, 2, 4),
        "concat": torch.cat([x, x[:, :1], -x], dim=1),
        "get_rows": matrix[ids],
        "take_along_rows": matrix[:2].gather(-1, ids),
        "assign": assigned,
        "set_rows": rows,
    }


def rope(x: Tensor, positions: Tensor, adjacent: bool) -> Tensor:
    """Rotates the first 8 elements as complex numbers. The angles are float32, as in models."""
    frequencies = 100.0 ** (-torch.arange(0, 8, 2, dtype=x.dtype) / 8)
    angles = (positions.float()[:, None, None] * frequencies.float()).double()
    u, v = (x[..., 0:8:2], x[..., 1:8:2]) if adjacent else (x[..., :4], x[..., 4:8])
    turned = torch.complex(u, v) * torch.polar(torch.full_like(angles, 1.25), angles)
    pairs = torch.stack([turned.real, turned.imag], dim=-1 if adjacent else -2)
    return torch.cat([pairs.flatten(-2), x[..., 8:]], dim=-1)


def rows(t: Tensors) -> Tensors:
    x = t["x"]
    return {
        "sum": x.sum(1, keepdim=True),
        "max": x.amax(-1, keepdim=True),
        "mean": x.mean(0, keepdim=True),
        "rms_norm": F.rms_norm(x, [10], eps=0.1),
        "layer_norm": F.layer_norm(x, [10], eps=0.1),
        "softmax": x.softmax(-1),
        "top_k": x.topk(4).values,
        "top_k_ids": x.topk(4).indices,
        "argmax": x.argmax(-1, keepdim=True),
        "rope_adjacent": rope(t["query"], t["positions"], adjacent=True),
        "rope_halves": rope(t["query"], t["positions"], adjacent=False),
    }


def products(t: Tensors) -> Tensors:
    x, experts, ids = t["x"], t["experts"], t["ids"]
    return {
        "linear": F.linear(x, t["matrix"]),
        "linear_f16": F.linear(x, t["halves"]),
        "linear_batched": x[:, None] @ experts.mT,
        "matmul": x.mT @ x,
        "expert_linear": torch.einsum("tsk,tsmk->tsm", x, experts[ids]),
        "expert_linear_shared": torch.einsum("tk,tsmk->tsm", x[:, 0], experts[ids]),
    }


def attention(t: Tensors) -> Tensors:
    q, k, v, mask = (t[name].transpose(0, 1) for name in ["query", "keys", "values", "mask"])
    cells = torch.arange(7)
    in_range = (t["ranges"][:, :1] <= cells) & (cells < t["ranges"][:, 1:])

    def standard(mask: Tensor | None, scale: float | None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)

    scores = q @ k.repeat_interleave(2, 0).mT / math.sqrt(10)
    scores = (2 * torch.tanh(scores / 2) + mask).masked_fill(~in_range, -math.inf)
    scores = torch.cat([scores, t["sinks"][:, None, None].expand(4, 3, 1)], dim=-1)
    results = {
        "attention": standard(None, None),
        "attention_ranges": standard(in_range, 0.2),
        "attention_mask": standard(mask, None),
        "attention_cap_sinks": scores.softmax(-1)[..., :-1] @ v.repeat_interleave(2, 0),
    }
    return {name: result.transpose(0, 1) for name, result in results.items()}


def main() -> None:
    tensors = operands()
    wide = {name: x.double() if x.is_floating_point() else x.long() for name, x in tensors.items()}
    for family in [elementwise, views, rows, products, attention]:
        for name, result in family(wide).items():
            tensors[f"expected.{name}"] = result.float().contiguous().clone()
    save_file(tensors, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
