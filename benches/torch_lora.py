#!/usr/bin/env python3
"""Time the step of examples/lora.rs in eager PyTorch, on a seeded model of SmolLM2-135M's size.

The rank, the adapted matrices, the loss, the clipping and AdamW are the example's. The frozen
weights are f16, the adapters f32, and the forward pass runs under autocast. Like the example, each
step uploads its tokens and reads its loss and gradient norm. Prints the median step time as JSON.

    synth_gguf.py smollm2-135m-f16 model.gguf --byte-tokens
    cargo run --release --example lora -- model.gguf README.md --tokens 512 --steps 30
    torch_lora.py --tokens 512 --steps 30
"""

import argparse
import json
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, INNER, HEADS, KV_HEADS, HEAD_LEN, VOCABULARY = 576, 1536, 9, 3, 64, 49152
EPS = 1e-5
# Keeps small f16 gradients from flushing to zero. It is fixed, so that no step is skipped.
LOSS_SCALE = 256.0


def frozen(outputs: int, inputs: int) -> nn.Parameter:
    return nn.Parameter((torch.randn(outputs, inputs) / inputs**0.5).half(), requires_grad=False)


def gain() -> nn.Parameter:
    return nn.Parameter(torch.empty(WIDTH).uniform_(0.7, 1.3), requires_grad=False)


class Adapted(nn.Module):
    def __init__(self, outputs: int, inputs: int, rank: int) -> None:
        super().__init__()
        self.weight = frozen(outputs, inputs)
        self.a = nn.Parameter(torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.b = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(F.linear(x, self.weight), F.linear(x, self.a), self.b.T, alpha=2.0)


def by_head(x: Tensor) -> Tensor:
    return x.view(1, len(x), -1, HEAD_LEN).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self.q, self.o = Adapted(WIDTH, WIDTH, rank), Adapted(WIDTH, WIDTH, rank)
        self.k, self.v = (Adapted(KV_HEADS * HEAD_LEN, WIDTH, rank) for _ in range(2))
        self.gate, self.up = frozen(INNER, WIDTH), frozen(INNER, WIDTH)
        self.down = frozen(WIDTH, INNER)
        self.attention_gain, self.feed_forward_gain = gain(), gain()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = F.rms_norm(x, [WIDTH], self.attention_gain, EPS).half()
        q, k = (by_head(project(h)) for project in (self.q, self.k))
        q, k = (it * cos + it.roll(HEAD_LEN // 2, -1) * sin for it in (q, k))
        v = by_head(self.v(h))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).reshape(len(x), WIDTH))
        h = F.rms_norm(x, [WIDTH], self.feed_forward_gain, EPS).half()
        return x + F.linear(F.silu(F.linear(h, self.gate)) * F.linear(h, self.up), self.down)


class Model(nn.Module):
    def __init__(self, layers: int, rank: int, tokens: int) -> None:
        super().__init__()
        self.table, self.gain = frozen(VOCABULARY, WIDTH), gain()
        self.layers = nn.ModuleList(Layer(rank) for _ in range(layers))
        frequencies = 500000.0 ** (-torch.arange(0, HEAD_LEN, 2) / HEAD_LEN)
        angles = torch.outer(torch.arange(tokens), frequencies)
        self.cos = nn.Buffer(torch.cat([angles.cos(), angles.cos()], -1).half())
        self.sin = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], -1).half())

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.table).float()
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return F.linear(F.rms_norm(x, [WIDTH], self.gain, EPS), self.table)


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for flag, default in [("--tokens", 512), ("--steps", 30), ("--rank", 16), ("--layers", 30)]:
        cli.add_argument(flag, type=int, default=default)
    cli.add_argument("--device", default="cuda")
    args = cli.parse_args()

    torch.manual_seed(0)
    device = torch.device(args.device)
    model = Model(args.layers, args.rank, args.tokens).to(device)
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-3, fused=True)
    text = torch.randint(VOCABULARY, (args.tokens + 1,))
    times, losses = [], []
    for step in range(args.steps):
        started = time.perf_counter()
        tokens = text.to(device)
        with torch.autocast(device.type, torch.float16):
            loss = F.cross_entropy(model(tokens[:-1]), tokens[1:])
        (loss * LOSS_SCALE).backward()
        # AdamW does not mind a common factor on the gradients, so it is not divided out.
        norm = nn.utils.clip_grad_norm_(adapters, LOSS_SCALE)
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / args.steps)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        assert norm.isfinite().item(), "the training has diverged"
        times.append((time.perf_counter() - started) * 1e3)
    result = {
        "median_step_ms": statistics.median(times),
        "first_loss": losses[0],
        "last_loss": losses[-1],
        "torch": torch.__version__,
    }
    print(json.dumps(vars(args) | result))


if __name__ == "__main__":
    main()
