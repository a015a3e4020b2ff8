#!/usr/bin/env python3
"""Check that no kernel of a model's steps spills on other makers' GPUs, and that the prompt's
products and attention keep their occupancy.

    spills.py PATH/TO/vkgraph
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent

# Each GPU's driver, its name for the occupancy, and the least for a tiled product and for tiled
# attention: half of llama.cpp's. Intel's driver reports none.
GPUS = {
    "Renoir": ("amd:renoir", "Subgroups per SIMD", 3, 2),
    "RX 6800": ("amd:navi21", "Subgroups per SIMD", 4, 4),
    "RX 7900": ("amd:navi31", "Subgroups per SIMD", 4, 8),
    "RX 9070": ("amd:gfx1201", "Subgroups per SIMD", 4, 8),
    "Iris Xe": ("intel:9a49", "", 0, 0),
    "Arc A770": ("intel:56a0", "", 0, 0),
    "Arc B580": ("intel:e20b", "", 0, 0),
    "Apple M1": ("apple", "Threads", 512, 320),
}
# Presets of benches/synth_gguf.py, with the tokens of their steps. Heads have 64, 128 and 256.
MODELS = {
    "smollm2-135m-f16": [1, 512],
    "llama3-8b-q4_k_m": [1, 4, 512],
    "qwen3-30b-a3b-q4_k_m": [1, 512],
    "gemma4-e4b-q4_k_m": [1, 512],
    "qwen3.5-35b-a3b-q4_k_m": [512],
}


def faults(vkgraph: str, gpu: str, model: Path, tokens: int) -> list[str]:
    driver, occupancy, *least = GPUS[gpu]
    floors = dict(zip(["matmul/tile", "attention/tile"], least, strict=True))
    command = [str(HERE / "on"), driver, vkgraph, "plan", str(model), "--device", "vulkan:0"]
    command += ["--tokens", str(tokens), "--statistics", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return [f"{gpu}, {model.stem}: exit status {done.returncode}: {done.stderr}"]
    found = []
    for kernel in json.loads(done.stdout):
        figures, where = dict(kernel["figures"]), f"{gpu}, {model.stem}: {kernel['label']}"
        spills = {k: v for k, v in figures.items() if k.startswith(("Spill", "Scratch"))}
        if not spills or any(spills.values()):
            found.append(f"{where}: {spills or 'the driver says nothing of spills'}")
        for prefix, floor in floors.items():
            if occupancy and kernel["kernel"].startswith(prefix) and figures[occupancy] < floor:
                found.append(f"{where}: {occupancy} is {figures[occupancy]}, below {floor}")
    return found


def main(vkgraph: str) -> int:
    found: list[str] = []
    for preset, steps in MODELS.items():
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            model = Path(folder) / f"{preset}.gguf"
            # The last layer's feed-forward block sees only the last token, hence two.
            writer = HERE / "../../benches/synth_gguf.py"
            subprocess.run([sys.executable, writer, preset, model, "--layers", "2"], check=True)
            jobs = [pool.submit(faults, vkgraph, gpu, model, n) for gpu in GPUS for n in steps]
            found += [fault for job in jobs for fault in job.result()]
    print(*found, f"{len(found)} faults on {len(GPUS)} GPUs", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
