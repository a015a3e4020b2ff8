"""Writes logits/*.npy: llama.cpp's answers for the tiny models of integration/llm/tiny.rs.

Usage: logits.py FOLDER/OF/LLAMA/PROGRAMS

Run `cargo test --test integration llm::` first: pass or fail, it leaves the models
in target/tmp/tiny-models. llama-logits is llama_logits.c, built against llama.cpp.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).resolve().parent
TOKENS = [(7 * i * i + 3 * i + 1) % 40 for i in range(21)]
TEXT = "t h e 3 q u i c k"


def write_logits(programs: Path, model: Path, out: Path) -> None:
    options = [str(model), str(out), "0", str(len(TOKENS)), ",".join(map(str, TOKENS))]
    subprocess.check_call([str(programs / "llama-logits"), *options])


def main() -> None:
    programs = Path(sys.argv[1])
    for model in sorted((GOLDEN.parent.parent / "target/tmp/tiny-models").glob("*.gguf")):
        out = GOLDEN / "logits" / f"{model.stem}.npy"
        if model.stem.endswith("-mtp"):
            continue
        if model.stem in ("bert", "nomic-bert-moe", "llama-bidirectional"):
            options = ["-m", str(model), "-p", TEXT, "-ngl", "0", "--embd-output-format", "array"]
            printed = subprocess.check_output([str(programs / "llama-embedding"), *options])
            np.save(out, np.array(json.loads(printed), dtype="<f4"))
        elif model.stem.endswith("mxfp4"):
            # Its MXFP4 product rounds the activations to 8 bits, which would hide small errors. So
            # llama.cpp first expands the weights, exactly, and then runs those.
            with tempfile.TemporaryDirectory() as folder:
                expanded = Path(folder) / "expanded.gguf"
                options = ["--allow-requantize", str(model), str(expanded), "F32"]
                subprocess.check_call([str(programs / "llama-quantize"), *options])
                write_logits(programs, expanded, out)
        else:
            write_logits(programs, model, out)


if __name__ == "__main__":
    main()
