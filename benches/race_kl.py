#!/usr/bin/env python3
"""Compares how far vkgraph's logits and llama.cpp's are from exact ones, in a Markdown table.

    race_kl.py VKGRAPH LLAMA_CPP_BIN MODEL.gguf [--tokens "$(vkgraph tokenize MODEL.gguf -f TEXT)"]

The figures are mean KL divergences from llama.cpp's CPU, on the same weights expanded to F32.
LLAMA_CPP_BIN holds llama-quantize, and llama-logits from graph-tests/golden/llama_logits.c.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ALL_LAYERS = 999


def run(*command: object) -> None:
    subprocess.run([str(it) for it in command], stdout=subprocess.DEVNULL, check=True)


def log_probabilities(path: Path) -> NDArray[np.float64]:
    logits = np.load(path).astype(np.float64)
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cli.add_argument("vkgraph", type=Path)
    cli.add_argument("programs", type=Path, metavar="LLAMA_CPP_BIN")
    cli.add_argument("model", type=Path)
    seeded = np.random.default_rng(0).integers(1000, size=64).tolist()
    cli.add_argument("--tokens", type=json.loads, default=seeded, help="a JSON array of ids")
    cli.add_argument("--steps", type=int, nargs="+", default=[1, 2, 8, 16, 64], metavar="TOKENS")
    cli.add_argument("--flags", type=shlex.split, default=[], help="for `vkgraph logits`")
    args = cli.parse_args()
    ids, peer = ",".join(map(str, args.tokens)), args.programs / "llama-logits"

    with tempfile.TemporaryDirectory() as scratch:
        expanded, out = Path(scratch) / "f32.gguf", Path(scratch) / "logits.npy"
        run(args.programs / "llama-quantize", "--allow-requantize", args.model, expanded, "F32")
        run(peer, expanded, out, 0, len(args.tokens), ids)
        exact = log_probabilities(out)

        def divergence(*command: object) -> float:
            run(*command)
            return float((np.exp(exact) * (exact - log_probabilities(out))).sum(-1).mean())

        ours = [args.vkgraph, "logits", args.model, "--tokens", ids, "-o", out, *args.flags]
        print("| Tokens in a step | llama.cpp | vkgraph |\n|--:|--:|--:|")
        for step in args.steps:
            theirs = divergence(peer, args.model, out, ALL_LAYERS, step, ids)
            print(f"| {step} | {theirs:.1e} | {divergence(*ours, '--batch', step):.1e} |", flush=True)


if __name__ == "__main__":
    main()
