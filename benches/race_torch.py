#!/usr/bin/env python3
"""Races vkgraph against PyTorch eager on CUDA, with seeded weights, and prints a Markdown table.

    race_torch.py PATH    where PATH is what `cargo build --release --bench models` built

Each side's figure is the median wall time of a run, with inputs and results on the device. At f16,
PyTorch has f16 weights and activations, and vkgraph f16 factors. At f32, TF32 is off.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import (
    ResNetConfig,
    ResNetForImageClassification,
    WhisperConfig,
    WhisperForConditionalGeneration,
)


def torch_milliseconds(run: Callable[[], object]) -> float:
    def lap() -> float:
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    for _ in range(3):
        lap()
    times: list[float] = []
    while len(times) < 5 or sum(times) < 1:
        times.append(lap())
    return median(times) * 1e3


def our_milliseconds(binary: Path, folder: Path, flags: list[str]) -> float:
    done = subprocess.run([binary, folder, *flags], stdout=subprocess.PIPE, check=True)
    return float(json.loads(done.stdout)["milliseconds"])


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cli.add_argument("binary", type=Path, metavar="PATH")
    cli.add_argument("--keep", type=Path, metavar="FOLDER", help="where to leave the checkpoints")
    args = cli.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True

    # The defaults of these configurations are ResNet-50 and Whisper-tiny.
    labels = {label: str(label) for label in range(1000)}
    config = ResNetConfig(id2label=labels)
    resnet: Any = ResNetForImageClassification(config)  # type: ignore[no-untyped-call]
    whisper: Any = WhisperForConditionalGeneration(WhisperConfig())
    races = [
        ("ResNet-50", resnet, resnet, (1, 3, 224, 224)),
        ("Whisper-tiny encoder", whisper, whisper.model.encoder, (1, 80, 3000)),
        ("ResNet-50", resnet, resnet, (64, 3, 224, 224)),
    ]
    print("| Model | Batch | Precision | PyTorch, ms | vkgraph, ms | Speed-up |")
    print("|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, whole, part, shape in races:
            folder = (args.keep or Path(scratch)) / name
            whole.float().eval().save_pretrained(folder)
            for precision, dtype in [("f32", torch.float32), ("f16", torch.float16)]:
                x = torch.randn(shape, dtype=dtype, device="cuda")
                theirs = torch_milliseconds(partial(part.to("cuda", dtype), x))
                flags = ["--batch", str(shape[0])] + ["--half"] * (precision == "f16")
                ours = our_milliseconds(args.binary, folder, flags)
                figures = f"{theirs:.2f} | {ours:.2f} | {theirs / ours:.2f}x"
                print(f"| {name} | {shape[0]} | {precision} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
