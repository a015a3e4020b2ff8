#!/usr/bin/env python3
"""Compares vkgraph with llama.cpp on the seeded models that its test-llama-archs writes.

    compare_architectures.py VKGRAPH LLAMA_CPP_BIN [ARCHITECTURE | FILE.gguf ...] [--device vulkan:0]

Each error is the NMSE of the logits against those of llama.cpp on the CPU. The weights are small,
so the comparison could miss a fault. With --faults, each matrix of each layer is negated in turn
in llama.cpp's copy, and the matrices are listed for which the error stays within the limit.
LLAMA_CPP_BIN holds test-llama-archs, and llama-logits from golden/llama_logits.c.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gguf.gguf_reader import GGUFReader
from numpy.typing import NDArray

LIMIT = 1e-5
Logits = NDArray[np.float32]


def run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr[-400:].strip())


def tokens(model: Path) -> str:
    """More than the models' sliding windows."""
    table = next(it for it in GGUFReader(model).tensors if it.name == "token_embd.weight")
    return ",".join(str((7 * i * i + 3 * i + 1) % min(127, len(table.data))) for i in range(40))


def written(programs: Path, name: str, seed: int, folder: str) -> list[Path]:
    run(programs / "test-llama-archs", "-a", name, "-s", seed, "-o", folder)
    models = [Path(folder, f"{name}-{kind}.gguf") for kind in ("dense", "moe")]
    return [model for model in models if model.exists()]


def architectures(table: Path) -> list[str]:
    return re.findall(r'decoder\("([^"]+)"', table.read_text())


def ours(vkgraph: Path, model: Path, ids: str, device: str, batch: int) -> Logits:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.npy")
        options = ["--tokens", ids, "-o", out, "--device", device, "--batch", batch]
        run(vkgraph, "logits", model, *options)
        logits: Logits = np.load(out)
        return logits


def theirs(programs: Path, model: Path, ids: str) -> Logits:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.npy")
        run(programs / "llama-logits", model, out, 0, 32, ids)
        logits: Logits = np.load(out)
        return logits


def nmse(actual: Logits, expected: Logits) -> float:
    return float(np.sum((actual - expected) ** 2) / np.sum(expected**2))


def faulty(model: Path) -> Iterator[tuple[str, Path]]:
    """The name of each matrix of a layer, with a copy of the model in which it is negated."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copy(model, folder))
        for tensor in GGUFReader(copy, "r+").tensors:
            if (
                re.fullmatch(r"blk\..*\.weight", tensor.name)
                and tensor.data.ndim > 1
                and tensor.data.dtype == np.float32
            ):
                np.negative(tensor.data, out=tensor.data)
                yield tensor.name.removesuffix(".weight"), copy
                np.negative(tensor.data, out=tensor.data)


def compare(args: argparse.Namespace, model: Path) -> bool:
    ids = tokens(model)
    expected = theirs(args.programs, model, ids)
    answers = [ours(args.vkgraph, model, ids, args.device, batch) for batch in (32, 1)]
    errors = [nmse(answer, expected) for answer in answers]
    print(f"{model.stem:22} in batches {errors[0]:.1e}, token by token {errors[1]:.1e}")
    if args.faults:
        noticed = {
            name: not nmse(answers[0], theirs(args.programs, copy, ids)) < LIMIT
            for name, copy in faulty(model)
        }
        missed = " ".join(name for name, is_noticed in noticed.items() if not is_noticed)
        print(f"  notices {sum(noticed.values())} of {len(noticed)} faults; misses: {missed}")
    return all(error < LIMIT for error in errors)


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cli.add_argument("vkgraph", type=Path)
    cli.add_argument("programs", type=Path)
    cli.add_argument("architectures", nargs="*", help="by default, all of vkgraph's decoders")
    cli.add_argument("--device", default="cpu")
    cli.add_argument("--faults", action="store_true")
    cli.add_argument("--seed", type=int, default=1)
    args = cli.parse_args()
    failed = []
    table = Path(__file__).resolve().parent.parent / "src/llm/arch/mod.rs"
    for name in args.architectures or architectures(table):
        with tempfile.TemporaryDirectory() as folder:
            is_file = name.endswith(".gguf")
            models = [Path(name)] if is_file else written(args.programs, name, args.seed, folder)
            if not models:
                print(f"{name:22} llama.cpp writes no file")
            for model in models:
                try:
                    agrees = compare(args, model)
                except RuntimeError as error:
                    agrees = False
                    print(f"{model.stem:22} {error}")
                failed += [] if agrees else [model.stem]
    sys.exit(f"these differ from llama.cpp: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
