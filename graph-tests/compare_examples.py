#!/usr/bin/env python3
"""Compares the whisper and classify examples with transformers, on real weights.

    compare_examples.py target/release/examples FILE.wav FILE.png ... [--device vulkan:0]

transformers gets audio only at 16 kHz, so sox converts it first.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    ResNetForImageClassification,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)
from transformers.image_utils import load_image
from transformers.models.convnext.image_processing_pil_convnext import ConvNextImageProcessorPil

WHISPER, RESNET = "openai/whisper-tiny", "microsoft/resnet-50"
AUDIO = (".wav", ".flac", ".mp3")


def output(*command: str | Path) -> bytes:
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def same_text(examples: Path, file: Path, flags: list[str]) -> bool:
    raw = output("sox", "-V1", file, "-t", "f32", "-r", "16000", "-c", "1", "-")
    samples = np.frombuffer(raw, np.float32)
    processor: Any = WhisperProcessor.from_pretrained(WHISPER)
    model: Any = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    is_long = len(samples) > 30 * 16000
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    inputs = processor(samples, sampling_rate=16000, return_tensors="pt", **whole)
    ids = model.generate(**inputs, return_timestamps=is_long, task="transcribe")
    theirs = processor.batch_decode(ids, skip_special_tokens=True)[0].strip()
    ours = output(examples / "whisper", WHISPER, file, *flags).decode().strip()
    print(f"{file}\n  transformers: {theirs}\n  vkgraph:      {ours}")
    return bool(ours == theirs)


def same_logits(examples: Path, file: Path, flags: list[str]) -> bool:
    processor: Any = ConvNextImageProcessorPil.from_pretrained(RESNET)
    model: Any = ResNetForImageClassification.from_pretrained(RESNET)
    theirs = model(**processor(load_image(str(file)), return_tensors="pt")).logits[0]
    listing = output(examples / "classify", RESNET, file, "--top", "1000", *flags)
    ours = {int(row.split()[2]): float(row.split()[1]) for row in listing.splitlines()}
    error = max(abs(logit - float(theirs[label])) for label, logit in ours.items())
    best = theirs.topk(5).indices.tolist()
    print(f"{file}: top five {list(ours)[:5]} against {best}, largest error {error:.1e}")
    return bool(list(ours)[:5] == best and error < 1e-3)


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cli.add_argument("examples", type=Path, help="the folder with the built examples")
    cli.add_argument("files", nargs="+", type=Path)
    args, flags = cli.parse_known_args()
    torch.set_grad_enabled(False)
    agree = [
        (same_text if file.suffix in AUDIO else same_logits)(args.examples, file, flags)
        for file in args.files
    ]
    sys.exit(0 if all(agree) else "the examples differ from transformers")


if __name__ == "__main__":
    main()
