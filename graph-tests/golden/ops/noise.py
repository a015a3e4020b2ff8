"""Random numbers, what is sampled with them, and the quantizers of codecs."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor, tensor

WORD = 2**32


def philox(key: int, counter: int) -> list[int]:
    """Philox4x32-10. PyTorch has it only on CUDA devices."""
    low, high = key % WORD, key // WORD
    words = [counter // WORD**i % WORD for i in range(4)]
    for _ in range(10):
        a, b = divmod(0xD2511F53 * words[0], WORD), divmod(0xCD9E8D57 * words[2], WORD)
        words = [b[0] ^ words[1] ^ low, b[1], a[0] ^ words[3] ^ high, a[1]]
        low, high = (low + 0x9E3779B9) % WORD, (high + 0xBB67AE85) % WORD
    return words


assert philox(WORD**2 - 1, WORD**4 - 1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def uniform(seed: Tensor, shape: tuple[int, ...], word: int = 0) -> Tensor:
    key, counter = (low + high * WORD for low, high in (seed % WORD).reshape(2, 2).tolist())
    blocks = (philox(key, (counter + i) % WORD**2) for i in range(math.prod(shape)))
    return tensor([block[word] >> 8 for block in blocks]).double().reshape(shape) / 2**24


def normal(seed: Tensor, shape: tuple[int, ...]) -> Tensor:
    radius = (-2 * (-uniform(seed, shape)).log1p()).sqrt()
    return radius * (2 * math.pi * uniform(seed, shape, 1)).cos()


def truncated(seed: Tensor, low: float, high: float) -> Tensor:
    draws = normal(seed, (64, 21)).T.tolist()
    first = [next((x for x in row if low <= x <= high), row[-1]) for row in draws]
    return tensor(first).clamp(low, high).reshape(3, 7)


g = Goldens()

# The counter's low word is about to carry.
seed = tensor([12345, -98765, -9, 7])
g.case("rand_uniform", "across a carry", [seed], partial(uniform, shape=(3, 7)))
g.case(
    "rand_uniform",
    "from advanced seeds",
    [tensor([1, 2, -9, -1])],
    lambda seed: [uniform(seed, (20,))[at : at + 5] for at in (0, 8, 9, 15)],
)
g.case("randn", "", [seed], partial(normal, shape=(9, 23)))
g.case("rand_bernoulli", "", [seed], lambda seed: uniform(seed, (3, 7)) < 0.3)
g.case("randn_truncated", "", [seed], partial(truncated, low=-0.5, high=1.0))
g.case("randn_truncated", "far out", [seed], partial(truncated, low=2.25, high=2.75))
g.case("xavier_init", "", [seed], lambda seed: (2 * uniform(seed, (3, 7)) - 1) * math.sqrt(0.6))


def sample(logits: Tensor, seed: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    tokens = []
    for row, u in zip(logits, uniform(seed, (len(logits),))):
        p, order = (row / temperature).softmax(0).sort(descending=True, stable=True)
        mass = p[: top_k or None].cumsum(0)
        mass = mass[: torch.searchsorted(mass, top_p) + 1]
        tokens.append(order[torch.searchsorted(mass / mass[-1], u, right=True)])
    return torch.stack(tokens)[:, None]


logits = torch.randn(24, 9)
logits[0], logits[1, 1:], logits[2, ::2] = 1.0, -math.inf, -math.inf
for name, (temperature, top_k, top_p) in {
    "nucleus": (0.8, 5, 0.75),
    "of all": (1.5, 0, 1.0),
    "top k": (1.0, 3, 1.0),
    "greedy": (0.0, 0, 1.0),
}.items():
    draw = partial(sample, temperature=temperature, top_k=top_k, top_p=top_p)
    g.case("sample_logits", name, [logits, seed], draw)

MASK = 4


def gumbel(u: Tensor) -> Tensor:
    return -(-(u + 1e-10).log() + 1e-10).log()


def scores(logits: Tensor, tokens: Tensor, seed: Tensor, noisy: bool) -> list[Tensor]:
    a = logits.log_softmax(-1).transpose(0, 1)
    if noisy:
        a = (a[:, :5] + 1.5 * (a[:, :5] - a[:, 5:])).log_softmax(-1)
    a[..., MASK] = -math.inf
    confidence, prediction = a.max(-1)
    score = confidence - 0.5 * torch.arange(2)[:, None]
    if noisy:
        kept = a >= a.topk(math.ceil(0.4 * 7)).values[..., -1:]
        prediction = torch.where(kept, a / 3 + gumbel(uniform(seed, a.shape)), -math.inf).argmax(-1)
        score = score / 2 + gumbel(uniform(seed, score.shape, 1))
    return [prediction, score.masked_fill(tokens != MASK, -math.inf), confidence]


tokens = tensor([[4, 0, 4, 4, 6], [1, 4, 4, 2, 4]])
g.case("masked_diffusion_scores", "", [(5, 2, 7), tokens, seed], partial(scores, noisy=False))
g.case("masked_diffusion_scores", "noisy", [(10, 2, 7), tokens, seed], partial(scores, noisy=True))


def commit(
    tokens: Tensor, steps: Tensor, new: Tensor, places: Tensor, step: Tensor
) -> list[Tensor]:
    chosen = torch.isin(torch.arange(10), places[:4])
    return [torch.where(chosen, new, tokens), torch.where(chosen, step, steps)]


places = tensor([7, -1, 2, 10, 3])
operands = [tokens.flatten(), torch.full((10,), -1), torch.arange(10) + 20, places, tensor(3)]
g.case("masked_diffusion_commit", "", operands, commit)


def vq(x: Tensor, codebook: Tensor) -> list[Tensor]:
    ids = (x[:, None] - codebook).square().sum(-1).argmin(-1)
    return [x + (codebook[ids] - x).detach(), ids[:, None]]


def fsq(x: Tensor) -> list[Tensor]:
    levels = tensor([8, 5, 2])
    digits = ((x.detach().clamp(-1, 1) + 1) * (levels - 1) / 2 + 0.5).floor()
    code = (digits.long() * tensor([1, 8, 40])).sum(-1, keepdim=True)
    return [x + (2 * digits / (levels - 1) - 1 - x).detach(), code]


codebook = torch.randn(6, 4)
codebook[4] = codebook[1]
x = torch.cat([codebook[1:2], torch.randn(8, 4)])
g.case("vq_encode", "", [x, codebook], vq, grad=[0])
g.case("vq_encode", "far from the origin", [x + 5000, codebook + 5000], vq)
ties = tensor([[0.0, -0.75, 0.0], [-3.0, 0.25, 7.0]])
g.case("fsq_quantize", "", [torch.cat([ties, torch.randn(7, 3)])], fsq, grad=True)
g.case(
    "causal_conv_1d_update",
    "",
    [(2, 3, 9), (3, 3), (3, 1)],
    lambda x, w, b: [F.conv1d(F.pad(x, (4, 0)), w[:, None], None, 1, 0, 2, 3) + b, x[..., 5:]],
)
g.save(__file__)
