#!/usr/bin/env python3
"""Times an OpenAI-compatible server under many chats at once.

The model must come from `synth_gguf.py --word-tokens`, so that a word is a token. All chats open
with one system prompt of --shared words. In each of --turns, a user adds --words more and streams
exactly --answer tokens. Each count in --users gives a line of JSON.

    load.py http://127.0.0.1:8080 [--users 1,8,32] [--shared 2048] [--turns 3] [--words 256]
"""

import argparse
import json
import random
import statistics
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields
from itertools import pairwise

TIMEOUT_S = 300


@dataclass(frozen=True)
class Sizes:
    """All but `turns` are in tokens."""

    shared: int = 2048
    turns: int = 3
    words: int = 256
    answer: int = 128


@dataclass
class Turn:
    times_s: list[float]  # when each piece of the text came, from the request's start
    prompt_tokens: int
    tokens: int
    text: str


@dataclass
class Result:
    users: int
    tokens: int
    tokens_per_s: float
    median_first_token_ms: float
    p99_gap_ms: float


def words(seed: str, count: int) -> str:
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(200)}" for _ in range(count))


def ask(url: str, prompt: str | list[dict[str, str]], answer: int) -> Turn:
    """Streams the completion of a text, or the answer to messages."""
    is_text = isinstance(prompt, str)
    path, key = ("completions", "prompt") if is_text else ("chat/completions", "messages")
    body = {
        "model": "default",
        key: prompt,
        "max_tokens": answer,
        "ignore_eos": True,
        "temperature": 0.8,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = urllib.request.Request(
        f"{url}/v1/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    start, turn = time.perf_counter(), Turn([], 0, 0, "")
    try:
        reply = urllib.request.urlopen(request, timeout=TIMEOUT_S)
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{error}: {error.read().decode(errors='replace')}") from None
    with reply:
        for line in reply:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line[6:].decode(errors="replace"))
            if "error" in event:
                raise RuntimeError(f"a stream failed: {event['error']}")
            if usage := event.get("usage"):
                turn.prompt_tokens, turn.tokens = usage["prompt_tokens"], usage["completion_tokens"]
            for choice in event.get("choices", []):
                if piece := choice["text"] if is_text else choice["delta"].get("content"):
                    turn.times_s.append(time.perf_counter() - start)
                    turn.text += piece
    if not turn.tokens:
        raise RuntimeError("a stream was cut short")
    return turn


def converse(url: str, sizes: Sizes, run: str, user: int) -> list[Turn]:
    messages, turns = [{"role": "system", "content": words(run, sizes.shared)}], []
    for turn in range(sizes.turns):
        messages.append({"role": "user", "content": words(f"{run} {user} {turn}", sizes.words)})
        turns.append(ask(url, messages, sizes.answer))
        messages.append({"role": "assistant", "content": turns[-1].text})
    return turns


def crowd(url: str, sizes: Sizes, users: int) -> list[Turn]:
    """The turns of users who start together, with a system prompt that no cache has."""
    run = str(time.time_ns())
    with ThreadPoolExecutor(users) as pool:
        conversations = pool.map(lambda user: converse(url, sizes, run, user), range(users))
        return [turn for turns in conversations for turn in turns]


def measure(url: str, sizes: Sizes, users: int) -> Result:
    start = time.perf_counter()
    turns = crowd(url, sizes, users)
    seconds, tokens = time.perf_counter() - start, sum(turn.tokens for turn in turns)
    gaps = sorted(b - a for turn in turns for a, b in pairwise(turn.times_s))
    first = statistics.median(turn.times_s[0] for turn in turns if turn.times_s)
    figures = [tokens / seconds, first * 1e3, gaps[len(gaps) * 99 // 100] * 1e3]
    return Result(users, tokens, *(round(figure, 1) for figure in figures))


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def add_flags(cli: argparse.ArgumentParser) -> None:
    cli.add_argument("--users", type=numbers, default="1,8,32")
    for size in fields(Sizes):
        cli.add_argument(f"--{size.name}", type=int, default=size.default)


if __name__ == "__main__":
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cli.add_argument("url")
    add_flags(cli)
    args = cli.parse_args()
    sizes = Sizes(args.shared, args.turns, args.words, args.answer)
    for count in args.users:
        print(json.dumps(asdict(measure(args.url, sizes, count))), flush=True)
