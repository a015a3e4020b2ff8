"""Fourier transforms and complex arithmetic. A complex tensor has a last axis of 2."""

from functools import partial

import torch
from harness import Goldens
from torch import Tensor
from torch import view_as_complex as joined
from torch import view_as_real as parts

g = Goldens()

# One stage, several, a prime that has a stage, and one that takes Bluestein's way.
for n in [1, 6, 20, 22, 37]:
    g.case("fft", f"{n}", [(2, n, 2)], lambda x: parts(torch.fft.fft(joined(x))))
    g.case("ifft", f"{n}", [(2, n, 2)], lambda x: parts(torch.fft.ifft(joined(x))))
for n in [1, 2, 9, 12, 37, 74]:
    g.case("rfft", f"{n}", [(2, n)], lambda x: parts(torch.fft.rfft(x)), grad=n in (2, 9))
    g.case(
        "irfft",
        f"{n}",
        [(2, n // 2 + 1, 2)],
        lambda x, n=n: torch.fft.irfft(joined(x), n),
        grad=n in (2, 9),
    )


def stft(x: Tensor, window: Tensor, n_fft: int, hop: int, center: bool, scaled: bool) -> Tensor:
    y = torch.stft(
        x, n_fft, hop, len(window), window, center, normalized=scaled, return_complex=True
    )
    return parts(y.mT)


def istft(x: Tensor, window: Tensor, n_fft: int, hop: int, center: bool, length: int) -> Tensor:
    frames = joined(x).mT
    return torch.istft(frames, n_fft, hop, len(window), window, center, not center, length=length)


hamming = torch.hamming_window
for name, (samples, window, n_fft, hop, center) in {
    "centred": ((2, 19), 6, 6, 2, True),
    "short window": ((23,), 6, 9, 4, True),
    "normalized": ((1, 20), 8, 8, 3, False),
}.items():
    forward = partial(stft, n_fft=n_fft, hop=hop, center=center, scaled=not center)
    g.case("stft", name, [samples, hamming(window)], forward, grad=name == "centred")
    bins = tuple(forward(torch.zeros(samples), hamming(window)).shape)
    inverse = partial(istft, n_fft=n_fft, hop=hop, center=center, length=samples[-1])
    g.case("istft", name, [bins, hamming(window)], inverse, grad=name == "centred")
whisper = partial(stft, n_fft=400, hop=160, center=True, scaled=False)
g.case("stft", "whisper", [(330,), torch.hann_window(400)], whisper)

with_zero = torch.randn(3, 5, 2)
with_zero[1, 2] = 0
axes = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 2.0], [-3.0, 0.0], [0.0, -1.0], [-1.0, -1e-9]])
g.case("complex_mul", "", [(3, 5, 2), (5, 2)], lambda a, b: parts(joined(a) * joined(b)), grad=True)
g.case("complex_abs", "", [with_zero], lambda x: joined(x).abs(), grad=True)
g.case(
    "complex_angle",
    "",
    [torch.cat([axes, torch.randn(20, 2)])],
    lambda x: joined(x).angle()[:, None],
)
g.case(
    "complex_from_polar",
    "",
    [(3, 5, 1), 10 * torch.randn(3, 5, 1)],
    lambda size, angle: parts(torch.polar(size, angle)[..., 0]),
)
g.save(__file__)
