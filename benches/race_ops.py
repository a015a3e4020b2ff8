#!/usr/bin/env python3
"""Races single ops against ggml's Vulkan back end, and prints a Markdown table.

    race_ops.py BACKEND_OPS GGML_LIBRARIES [-o OP,...]

GGML_LIBRARIES is the folder of libggml-base.so.0 and libggml-vulkan.so.0. The cases are those of
`backend-ops perf --case raced`, whose names give the shapes. ggml's time is the best wall time of a
graph that repeats the op, divided by the repeats. vkgraph's is a single run between timestamps,
which make it a few µs longer.
"""

import argparse
import ctypes
import json
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

F32, F16, Q4_K, I32 = 0, 1, 12, 26
POOLS = {"max": 0, "mean": 1}
SCALINGS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "antialiased": 1 | 1 << 9}
REPEATS = 64
SECONDS = 0.3

Pointer = ctypes.c_void_p
Shape = Sequence[int]


class Setup(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_size_t), ("at", Pointer), ("empty", ctypes.c_bool)]


def call(name: str, *arguments: object) -> Pointer:
    def converted(value: object) -> object:
        if isinstance(value, int):
            return ctypes.c_int64(value)
        return ctypes.c_float(value) if isinstance(value, float) else value

    function = getattr(ctypes.CDLL(None), f"ggml_{name}")
    function.restype = Pointer
    return Pointer(function(*map(converted, arguments)))


def number(name: str, *arguments: object) -> int:
    """The result of a function that gives an `int` or a `bool`."""
    return (call(name, *arguments).value or 0) & 0xFFFF


@dataclass
class Scene:
    """A ggml context. `x` is the case's input, and `shape` lists its fastest axis last."""

    variant: str
    shape: list[int]

    def __post_init__(self) -> None:
        self.context = call("init", Setup(1 << 22, None, True))
        self.contents: list[tuple[Pointer, bytes]] = []
        self.x = self.tensor(self.shape)

    def op(self, name: str, *arguments: object) -> Pointer:
        return call(name, self.context, *arguments)

    def holding(self, shape: Shape, dtype: int, pattern: bytes) -> Pointer:
        if len(shape) == 5:
            shape = [shape[0] * shape[1], *shape[2:]]
        extents = (ctypes.c_int64 * len(shape))(*reversed(shape))
        tensor = self.op("new_tensor", dtype, len(shape), extents)
        self.contents.append((tensor, pattern))
        return tensor

    def tensor(self, shape: Shape | None = None, dtype: int = F32, size: float = 1) -> Pointer:
        values = np.random.default_rng(0).normal(0, size, 1_000_003)
        pattern = values.astype(np.float32 if dtype == F32 else np.float16).tobytes()
        return self.holding(shape or self.shape, dtype, pattern)

    def small(self, shape: Shape | None = None) -> Pointer:
        return self.tensor(shape, size=0.05)

    def ids(self, shape: Shape, bound: int) -> Pointer:
        values = np.random.default_rng(0).integers(0, bound, 1_000_003, np.int32)
        return self.holding(shape, I32, values.tobytes())

    def filters(self, dtype: int) -> Pointer:
        return self.tensor(extents_in(self.variant), dtype)

    def state(self) -> Pointer:
        batch, _, heads, length = self.shape
        return self.small([batch, heads * length * length])


def extents_in(text: str) -> list[int]:
    return [int(extent) for extent in text.split("x")]


def soft_max(s: Scene) -> Pointer:
    if not s.variant:
        return s.op("soft_max", s.x)
    node = s.op("soft_max_ext", s.x, s.tensor(s.shape[1:], F16), 0.125, 8.0)
    if s.variant == "sinks":
        call("soft_max_add_sinks", node, s.tensor(s.shape[:1]))
    return node


def top_k(s: Scene) -> Pointer:
    if s.variant != "qsa":
        return s.op("top_k", s.x, int(s.variant))
    cells = 4 * s.shape[0]
    blocks = s.holding([cells], I32, (np.arange(cells, dtype=np.int32) // 4).tobytes())
    scores = s.op("cont", s.op("transpose", s.op("get_rows", s.x, blocks)))
    mask = s.op("cast", s.tensor([s.shape[1], cells], F16), F32)
    return s.op("top_k", s.op("add", scores, mask), 512)


def in_window(name: str) -> Callable[[Scene], Pointer]:
    def build(s: Scene) -> Pointer:
        rows, length = s.shape
        whole = 4 * rows * length
        return s.op(name, s.x, s.tensor([rows, 1024]), 4 * length, whole, whole, 0)

    return build


def upscale(s: Scene) -> Pointer:
    side = 48 if s.variant == "antialiased" else 256
    return s.op("interpolate", s.x, side, side, s.shape[1], s.shape[0], SCALINGS[s.variant])


def im2col_3d(s: Scene) -> Pointer:
    channels = s.shape[1]
    return s.op("im2col_3d", s.tensor([channels, 3, 3, 3], F16), s.x, channels, *[1] * 9, F16)


def ssm_scan(s: Scene) -> Pointer:
    batch, tokens, heads, length = s.shape
    b, c = (s.small([batch, tokens, 1, 128]) for _ in range(2))
    state, dt = s.small([batch, heads, length, 128]), s.small(s.shape[:3])
    return s.op("ssm_scan", state, s.x, dt, s.small([heads, 1]), b, c, s.ids([batch], 1))


def gated_delta_net(s: Scene) -> Pointer:
    decay, beta = (s.small([*s.shape[:3], 1]) for _ in range(2))
    state = s.small([s.shape[0], 1, s.shape[2] * s.shape[3] ** 2])
    return s.op("gated_delta_net", s.small(), s.small(), s.x, decay, beta, state)


def optimizer_step(name: str, moments: int, settings: int) -> Callable[[Scene], Pointer]:
    def build(s: Scene) -> Pointer:
        weight, *buffers = (s.tensor() for _ in range(1 + moments))
        call("set_param", weight)
        rates = s.holding([settings], F32, np.float32(0.5).tobytes())
        return s.op(name, weight, s.x, *buffers, rates)

    return build


def doubled(s: Scene) -> Pointer:
    return s.tensor([2 * extent for extent in s.shape])


def row_ids(s: Scene) -> Pointer:
    return s.ids(s.shape[:1], s.shape[0])


# An op that is not here takes `x` alone.
BUILDERS: dict[str, Callable[[Scene], Pointer]] = {
    "soft_max": soft_max,
    "norm": lambda s: s.op("norm", s.x, 1e-5),
    "rms_norm": lambda s: s.op("rms_norm", s.x, 1e-5),
    "l2_norm": lambda s: s.op("l2_norm", s.x, 1e-5),
    "group_norm": lambda s: s.op("group_norm", s.x, 32, 1e-5),
    "count_equal": lambda s: s.op("count_equal", s.ids(s.shape, 50), s.ids(s.shape, 60)),
    "top_k": top_k,
    "argsort": lambda s: s.op("argsort", s.x, 0),
    "repeat": lambda s: s.op("repeat", s.x, doubled(s)),
    "concat": lambda s: s.op("concat", s.x, s.tensor(), 0),
    "transpose": lambda s: s.op("cont", s.op("transpose", s.x)),
    "pad": lambda s: s.op(f"pad_ext_{s.variant}".rstrip("_"), s.x, *[1] * 4, *[0] * 4),
    "roll": lambda s: s.op("roll", s.x, 3, 3, 0, 0),
    "diag": lambda s: s.op("diag", s.tensor([s.shape[0], 1, s.shape[1]])),
    "tri": lambda s: s.op("tri", s.x, 2),
    "diag_mask_inf": lambda s: s.op("diag_mask_inf", s.x, 0),
    "set": in_window("set"),
    "acc": in_window("acc"),
    "get_rows": lambda s: s.op("get_rows", s.tensor(dtype=Q4_K if s.variant else F32), row_ids(s)),
    "add_id": lambda s: s.op("add_id", s.x, s.tensor([32, s.shape[2]]), s.ids(s.shape[:2], 32)),
    "timestep_embedding": lambda s: s.op("timestep_embedding", s.x, 1024, 10_000),
    "upscale": upscale,
    "pool_2d": lambda s: s.op("pool_2d", s.x, POOLS[s.variant], 3, 3, 2, 2, 1.0, 1.0),
    "im2col": lambda s: s.op("im2col", s.tensor([1, s.shape[1], 3, 3], F16), s.x, *[1] * 7, F16),
    "im2col_3d": im2col_3d,
    "conv_2d": lambda s: s.op("conv_2d_direct", s.filters(F16), s.x, 1, 1, 0, 0, 1, 1),
    "conv_2d_dw": lambda s: s.op("conv_2d_dw_direct", s.filters(F32), s.x, *[1] * 6),
    "conv_transpose_1d": lambda s: s.op("conv_transpose_1d", s.filters(F32), s.x, 4, 0, 1),
    "conv_transpose_2d": lambda s: s.op("conv_transpose_2d_p0", s.filters(F16), s.x, 2),
    "ssm_conv": lambda s: s.op("ssm_conv", s.x, s.tensor([s.shape[1], 4])),
    "ssm_scan": ssm_scan,
    "rwkv_wkv6": lambda s: s.op(
        "rwkv_wkv6", s.small(), s.x, s.small(), s.small(s.shape[2:]), s.small(), s.state()
    ),
    "rwkv_wkv7": lambda s: s.op("rwkv_wkv7", *(s.small() for _ in range(6)), s.state()),
    "gated_delta_net": gated_delta_net,
    "solve_tri": lambda s: s.op("solve_tri", s.tensor(), s.x, True, True, False),
    "opt_step_adamw": optimizer_step("opt_step_adamw", moments=2, settings=7),
    "opt_step_sgd": optimizer_step("opt_step_sgd", moments=0, settings=2),
    "get_rows_back": lambda s: s.op("get_rows_back", s.x, row_ids(s), s.tensor()),
    "repeat_back": lambda s: s.op("repeat_back", doubled(s), s.x),
    "silu_back": lambda s: s.op("silu_back", s.tensor(), s.x),
    "rms_norm_back": lambda s: s.op("rms_norm_back", s.tensor(), s.x, 1e-5),
    "soft_max_back": lambda s: s.op("soft_max_ext_back", s.tensor(), soft_max(s), 1.0, 0.0),
}


def ggml_microseconds(backend: Pointer, op: str, scene: Scene) -> float | None:
    """None if the back end cannot run the op."""
    result = BUILDERS[op](scene) if op in BUILDERS else scene.op(op, scene.x)
    graph = scene.op("new_graph")
    call("build_forward_expand", graph, result)
    nodes = [call("graph_node", graph, i) for i in range(number("graph_n_nodes", graph))]
    if not all(number("backend_supports_op", backend, node) & 0xFF for node in nodes):
        return None
    # Each repeat writes the same memory, so ggml puts a barrier before it.
    for node in nodes * (REPEATS - 1):
        call("graph_add_node", graph, node)
    buffer = scene.op("backend_alloc_ctx_tensors", backend)
    for tensor, pattern in scene.contents:
        size = call("nbytes", tensor).value or 0
        call("backend_tensor_set", tensor, pattern * -(-size // len(pattern)), 0, size)

    def lap() -> float:
        start = time.perf_counter()
        if number("backend_graph_compute", backend, graph) != 0:
            raise SystemExit(f"ggml failed to run {op}")
        return time.perf_counter() - start

    lap()
    times = [lap()]
    while sum(times) < SECONDS:
        times.append(lap())
    call("backend_buffer_free", buffer)
    return min(times) / REPEATS * 1e6


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cli.add_argument("backend_ops", type=Path, metavar="BACKEND_OPS")
    cli.add_argument("libraries", type=Path, metavar="GGML_LIBRARIES")
    cli.add_argument("-o", dest="ops", metavar="OP,...", help="only these ops")
    args = cli.parse_args()
    command = [args.backend_ops, "perf", "--json", "--case", "raced"]
    command += ["-o", args.ops] if args.ops else []
    timings = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    for library in ["base", "vulkan"]:
        ctypes.CDLL(str(args.libraries / f"libggml-{library}.so.0"), ctypes.RTLD_GLOBAL)
    backend = call("backend_vk_init", 0)
    print("| Op | Input | ggml, µs | vkgraph, µs | Dispatches | Speed-up |")
    print("|---|---|--:|--:|--:|--:|")
    for timing in timings:
        op, _, *variant, shape = timing["case"].split()
        theirs = ggml_microseconds(backend, op, Scene("".join(variant), extents_in(shape)))
        ours, dispatches = timing["microseconds"], len(timing["kernels"])
        figures = f"none | {ours:.1f} | {dispatches} |"
        if theirs is not None:
            figures = f"{theirs:.1f} | {ours:.1f} | {dispatches} | {theirs / ours:.2f}x"
        print(f"| {' '.join([op, *variant])} | {shape} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
