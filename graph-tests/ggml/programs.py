#!/usr/bin/env python3
"""Runs llama-server, two RPC servers and whisper-cli on the back end, beside ggml's CPU.

    programs.py ON VKGRAPH

ON is .ci/ggml/on, and VKGRAPH the program, which converts the model. It needs espeak-ng.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import whisper_model
from huggingface_hub import snapshot_download

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SENTENCE = "Hello, how are you today?"
# For each token of an answer, the likeliest ones with their log-probabilities.
Answer = list[list[tuple[str, float]]]


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@contextmanager
def listening(log: Path, ready: str, *command: object) -> Iterator[int]:
    """Starts a server on loopback, and gives its port once its log says that it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as out, subprocess.Popen(arguments, stdout=out, stderr=out) as server:
        try:
            deadline = time.monotonic() + 300
            while ready not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def ask(on: str, model: Path, *options: str) -> tuple[Answer, str]:
    log = model.with_suffix(".log")
    command = [on, "llama-server", "-m", model, "-c", 512, "-np", 1, "--no-warmup", "-v", *options]
    request = {"messages": QUESTION, "temperature": 0, "max_tokens": 7}
    body = json.dumps(request | {"logprobs": True, "top_logprobs": 20}).encode()
    with listening(log, "listening on", *command) as port:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/v1/chat/completions", body, 300) as reply:
            tokens = json.load(reply)["choices"][0]["logprobs"]["content"]
    answer = [[(it["token"], it["logprob"]) for it in token["top_logprobs"]] for token in tokens]
    return answer, log.read_text()


def text(answer: Answer) -> str:
    return "".join(likeliest[0][0] for likeliest in answer)


def check_llama(on: str, vkgraph: str, folder: Path) -> None:
    floats, model = folder / "floats.gguf", folder / "model.gguf"
    run(vkgraph, "convert", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", floats, "--type", "BF16")
    run(on, "llama-quantize", floats, model, "Q4_K_M")
    theirs, _ = ask(on, model, "--device", "none")
    ours, log = ask(on, model, "--device", "VKGraph0")
    assert "vkgraph: compiled" in log
    assert text(ours) == text(theirs) and "Paris" in text(ours), (text(ours), text(theirs))
    print(f"llama-server: {text(ours)!r}")

    with ExitStack() as stack:
        logs = [folder / f"rpc{number}.log" for number in range(2)]
        command = [on, "ggml-rpc-server", "--device", "VKGraph0"]
        ports = [stack.enter_context(listening(it, "transport", *command)) for it in logs]
        servers = ",".join(f"127.0.0.1:{port}" for port in ports)
        spread, _ = ask(on, model, "--rpc", servers, "--device", "RPC0,RPC1", "-ts", "1,1")
        assert all("vkgraph: compiled" in log.read_text() for log in logs)
    assert spread == ours, (spread, ours)
    print("two RPC servers: the same log-probabilities")


def check_whisper(on: str, folder: Path) -> None:
    model, speech = folder / "whisper.bin", folder / "speech.wav"
    checkpoint = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.safetensors"])
    whisper_model.convert(Path(checkpoint), model)
    run("espeak-ng", "-s", 140, "-w", speech, SENTENCE)
    command = [on, "whisper-cli", "-m", model, "-f", speech, "--audio-ctx", 192, "-bs", 1, "-nt"]
    theirs, ours = run(*command, "--no-gpu"), run(*command)
    assert ours == theirs and SENTENCE in ours, (ours, theirs)
    print(f"whisper-cli: {ours.strip()!r}")


def main() -> None:
    on, vkgraph = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        check_llama(on, vkgraph, Path(folder))
        check_whisper(on, Path(folder))


if __name__ == "__main__":
    main()
