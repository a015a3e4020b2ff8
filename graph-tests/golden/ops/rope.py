"""Every mode of rotary position embedding, and the embedding of time steps."""

import math

import ggml
import torch
from harness import Goldens
from torch import Tensor

g = Goldens()

X = (3, 2, 20)
POSITIONS = torch.tensor([0, 5, 13])
STREAMS = torch.tensor([[0, 5, 13], [1, 2, 3], [7, 0, 4], [9, 9, 2]])
FACTORS = torch.linspace(1, 2.75, 8)
FREQUENCIES = 100.0 ** (-torch.arange(8, dtype=torch.float64) / 8)
NORMAL, NEOX, SECTIONS, VISION, INTERLEAVED = 0, 2, 8, 24, 40
# The original context, base, freq_scale, ext_factor, attn_factor, beta_fast and beta_slow.
PLAIN = (0, 100.0, 1.0, 0.0, 1.0, 32.0, 1.0)


def rotated(x: Tensor, angles: Tensor, mode: int = NEOX, size: float = 1, start: int = 0) -> Tensor:
    """Multiplies pairs as complex numbers. `angles` is (tokens, pairs)."""
    end = start + 2 * angles.shape[-1]
    part = x[..., start:end]
    u, v = (part[..., ::2], part[..., 1::2]) if mode == NORMAL else part.chunk(2, -1)
    turned = torch.complex(u, v) * size * torch.exp(1j * angles[:, None])
    pairs = torch.stack([turned.real, turned.imag], dim=-1 if mode == NORMAL else -2)
    return torch.cat([x[..., :start], pairs.flatten(-2), x[..., end:]], dim=-1)


def yarn(x: Tensor, positions: Tensor) -> Tensor:
    low, high = (8 * math.log(200 / (2 * math.pi * turns), 100) for turns in (8, 1.5))
    low, high = math.floor(low), math.ceil(high)
    kept = 0.75 * (1 - ((torch.arange(8) - low) / (high - low)).clamp(0, 1))
    frequencies = FREQUENCIES / FACTORS * (0.25 * (1 - kept) + kept)
    return rotated(x, positions[:, None] * frequencies, size=1.25 * (1 + 0.1 * math.log(4)))


for name, mode in {"adjacent": NORMAL, "halves": NEOX}.items():
    plain = ggml.confirmed(
        lambda x, at, m=mode: rotated(x, at[:, None] * FREQUENCIES, m),
        lambda x, at, m=mode: ggml.op("rope_ext", x, at, None, 16, m, *PLAIN),
    )
    g.case("rope", name, [X, POSITIONS], plain, grad=True)
    g.case(
        "rope",
        f"{name} from an offset",
        [X, POSITIONS],
        lambda x, at, m=mode: rotated(x, at[:, None] * FREQUENCIES, m, start=3),
        grad=True,
    )
STRETCHED = (200, 100.0, 0.25, 0.75, 1.25, 8.0, 1.5)
g.case(
    "rope",
    "yarn and factors",
    [X, POSITIONS],
    ggml.confirmed(yarn, lambda x, at: ggml.op("rope_ext", x, at, FACTORS, 16, NEOX, *STRETCHED)),
    grad=True,
)
LINEAR = (200, 100.0, 0.25, 0.0, 1.0, 32.0, 1.0)
linear = ggml.confirmed(
    lambda x, at: rotated(x, at[:, None] * FREQUENCIES / 4),
    lambda x, at: ggml.op("rope_ext", x, at, None, 16, NEOX, *LINEAR),
)
g.case("rope", "linear", [X, POSITIONS], linear)

for name, mode, sections, streams in [
    ("sections", SECTIONS, [2, 1, 2, 1], [0, 0, 1, 2, 2, 3, 0, 0]),
    ("interleaved", INTERLEAVED, [4, 2, 1, 1], [0, 1, 2, 0, 1, 3, 0, 3]),
]:
    multi = ggml.confirmed(
        lambda x, at, s=streams: rotated(x, at[s].T * FREQUENCIES),
        lambda x, at, m=mode, s=sections: ggml.op(
            "rope_multi", x, at.flatten(), None, 16, s, m, *PLAIN
        ),
    )
    g.case("rope_multi", name, [X, STREAMS], multi, grad=True)

RESTARTING = 100.0 ** (-2 * torch.tensor([0, 1, 2, 3, 4, 5, 0, 1, 2, 3], dtype=torch.float64) / 10)
vision = ggml.confirmed(
    lambda x, at: rotated(x, at[[0] * 6 + [1] * 4].T * RESTARTING),
    lambda x, at: ggml.op(
        "rope_multi", x, at.repeat(2, 1).flatten(), None, 10, [6, 4, 0, 0], VISION, *PLAIN
    ),
)
g.case("rope_vision", "", [X, STREAMS[:2]], vision, grad=True)


def embedded(times: Tensor, length: int) -> Tensor:
    angles = times[:, None] * FREQUENCIES
    return torch.cat([angles.cos(), angles.sin(), 0 * angles[:, : length % 2]], dim=-1)


for length in [16, 17]:
    embedding = ggml.confirmed(
        lambda times, n=length: embedded(times, n),
        lambda times, n=length: ggml.op("timestep_embedding", times, n, 100),
    )
    g.case("timestep_embedding", str(length), [torch.tensor([0, 0.7, 12])], embedding, grad=True)
g.save(__file__)
