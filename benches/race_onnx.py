#!/usr/bin/env python3
"""Races ONNX exports on vkgraph against their models in PyTorch eager on CUDA, at batch 1.

    race_onnx.py VKGRAPH FOLDER [--only export|race]

The weights are seeded. Each side's figure is the median wall time of a run whose inputs are on the
device and whose outputs come to the host. At f32, TF32 is off. At f16, both have the model's `half()`.
The last column is the largest difference between their outputs, as a share of the largest value.
"""

import argparse
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from race_torch import torch_milliseconds
from safetensors.torch import load_file, save_file

sys.path.append(str(Path(__file__).parent.parent / "graph-tests/onnx"))
from exports import EXAMPLES, Example, Positional, export

RACES = [
    (name, precision)
    for name in ("grounding_dino", "detr", "minilm", "resnet50")
    for precision in ("f32", "f16")
]


def on_gpu(name: str, precision: str) -> Example:
    torch.manual_seed(0)
    example, dtype = EXAMPLES[name](True), torch.float16 if precision == "f16" else torch.float32
    example.model.eval().to("cuda", dtype)
    inputs = example.runs[0].items()
    example.runs = [{k: x.to("cuda", dtype if x.is_floating_point() else None) for k, x in inputs}]
    return example


def write(name: str, precision: str, folder: Path) -> None:
    example, path = on_gpu(name, precision), folder / f"{name}-{precision}.onnx"
    export(example, path)
    save_file(example.runs[0], path.with_suffix(".safetensors"))


def difference(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """GroundingDINO's logits are -inf where there is no word."""
    distances = torch.where(ours == theirs, 0, ours.float() - theirs.float()).abs()
    return distances.max() / theirs[theirs.isfinite()].abs().max()


def race(name: str, precision: str, vkgraph: Path, folder: Path) -> str:
    example, path = on_gpu(name, precision), folder / f"{name}-{precision}.onnx"
    model, inputs = Positional(example), example.runs[0].values()
    theirs = torch_milliseconds(lambda: [output.cpu() for output in model(*inputs)])
    files, out = (path, "-i", path.with_suffix(".safetensors")), path.with_suffix(".out")
    report = subprocess.check_output([vkgraph, "profile", *files], text=True)
    path.with_suffix(".txt").write_text(report)
    ours = float(re.findall(r"a run takes (\S+) ms", report)[0])
    subprocess.check_call([vkgraph, "exec", *files, "-o", out], stdout=subprocess.DEVNULL)
    results, expected = load_file(out), zip(example.outputs, model(*inputs), strict=True)
    worst = torch.stack([difference(results[key], value.cpu()) for key, value in expected]).max()
    figures = f"{theirs:.2f} | {ours:.2f} | {theirs / ours:.2f}x | {worst:.0e}"
    return f"| {name} | {precision} | {figures} |"


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cli.add_argument("vkgraph", type=Path)
    cli.add_argument("folder", type=Path, help="for the exports, and for vkgraph's profiles")
    cli.add_argument("--only", choices=["export", "race"])
    args = cli.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True

    if args.only != "race":
        with ProcessPoolExecutor(len(RACES), get_context("spawn")) as pool:
            jobs = [pool.submit(write, *it, args.folder) for it in RACES]
        for it, job in zip(RACES, jobs, strict=True):
            if error := job.exception():
                print(f"PyTorch cannot export {it}: {error}", file=sys.stderr)
    if args.only != "export":
        print("| Model | Precision | PyTorch, ms | vkgraph, ms | Speed-up | Difference |")
        print("|---|---|--:|--:|--:|--:|")
        for name, precision in RACES:
            if (args.folder / f"{name}-{precision}.safetensors").exists():
                print(race(name, precision, args.vkgraph, args.folder), flush=True)


if __name__ == "__main__":
    main()
