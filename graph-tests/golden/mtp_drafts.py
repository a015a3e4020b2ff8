"""Writes mtp_drafts.txt: what llama.cpp drafts with the MTP layers of tiny models.

Usage: mtp_drafts.py PATH/llama-server

Run `cargo test --test integration mtp_layer` first: pass or fail, it leaves the models in
target/tmp/tiny-models. A line has a model's name, a prompt, the first token of its answer, and
three drafts.
"""

import http.client
import json
import random
import re
import socket
import subprocess
import sys
from pathlib import Path

GOLDEN = Path(__file__).resolve().parent
MODELS = GOLDEN.parent.parent / "target/tmp/tiny-models"
FLAGS = "--spec-type draft-mtp --spec-draft-n-max 3 --no-spec-draft-backend-sampling -v -t 1"
NAMES = ["qwen35", "nemotron", "qwen4exp", "deepseek4"]
LINES = 6
# llama.cpp's layer also attends to an entry for the first token, so close calls are left out.
LEAST_LEAD = 1.3


def drafts(name: str) -> list[str]:
    model = MODELS / f"{name}-mtp.gguf"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.argv[1], "-m", str(model), "--port", str(port), "-np", "1", *FLAGS.split()]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace")
    log = server.stderr
    assert log
    next(line for line in log if "listening on" in line)
    rng = random.Random(0)
    lines: list[str] = []
    while len(lines) < LINES:
        prompt = [1, *(rng.randrange(3, 40) for _ in range(rng.randrange(20, 55)))]
        body = {"prompt": prompt, "n_predict": 5, "temperature": 0, "ignore_eos": True}
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/completion", json.dumps(body | {"cache_prompt": False}))
        text = ""
        while "stop processing" not in (line := next(log)):
            text += line
        first = re.findall(r"generate_draft: id=(\d+)", text)[0]
        ranked = re.findall(r"draft candidate +\d, pos +\d: +(\d+) \( *([\d.]+)\)", text)[:9]
        pairs = zip(ranked[::3], ranked[1::3], strict=True)
        if all(float(best[1]) > LEAST_LEAD * float(second[1]) for best, second in pairs):
            lines.append(" ".join([name, *map(str, prompt), first, *(it[0] for it in ranked[::3])]))
    server.kill()
    return lines


def main() -> None:
    lines = [line for name in NAMES for line in drafts(name)]
    (GOLDEN / "mtp_drafts.txt").write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    main()
