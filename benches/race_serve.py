#!/usr/bin/env python3
"""Races `vkgraph serve` against llama.cpp's llama-server, under the load of load.py.

    synth_gguf.py llama3-8b-q4_k_m MODEL.gguf --word-tokens
    race_serve.py MODEL.gguf --vkgraph PATH --peer PATH/llama-server [--soak]

The parts run in the order of --parts, and print each figure once it is known. A part that fails or
runs out of time is reported, and the next one starts. The table comes last.

    vkgraph   the load on `vkgraph serve`
    decoding  one user's rate over HTTP and that of `vkgraph run`, beside `vkgraph bench`
    peer      the load on llama-server
    soak      more users than the cache holds, and then the memory over many short requests
"""

import argparse
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path
from statistics import median

import load

PARTS = ["vkgraph", "decoding", "peer", "soak"]
MEMORY_SAMPLES = 10
START = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - START:5.1f} s] {text}", flush=True)


def prompt(depth: int) -> str:
    """With its BOS it has `depth` tokens, or 2 if that is more."""
    return load.words("decoding", max(depth - 1, 1))


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path, timeout=5) as reply:
            return str(reply.read().decode())

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with suppress(OSError):
                self.get("/health")
                return
            time.sleep(0.05)
        raise RuntimeError(f"it ended with {self.process.returncode} before it was ready")

    def metric(self, name: str) -> str:
        found = re.search(rf"^vkgraph_{name} (\d+)", self.get("/metrics"), re.MULTILINE)
        return found[1] if found else "?"

    def memory(self) -> str:
        figures = []
        with suppress(OSError):
            status = Path(f"/proc/{self.process.pid}/status").read_text()
            for key, name in [("VmRSS", "resident"), ("RssAnon", "of it not in files")]:
                for kib in re.findall(rf"{key}:\s*(\d+)", status):
                    figures.append(f"{int(kib) / 1024:.1f} MiB {name}")
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"]
            with suppress(subprocess.SubprocessError):
                used = subprocess.check_output(query, text=True, timeout=3)
                figures += [f"{line} on the GPU" for line in used.splitlines()]
        return ", ".join(figures) or "this system does not tell its memory"


@dataclass
class Race:
    args: argparse.Namespace
    deadline: float = 0.0
    results: dict[tuple[str, int], load.Result] = field(default_factory=dict)
    rates: dict[tuple[str, int], float] = field(default_factory=dict)

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("no time is left")
        return left

    @contextmanager
    def server(self, command: list[str]) -> Iterator[Server]:
        """It is killed at the deadline, which ends every request that waits for it."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        seconds = self.seconds_left()
        say(shlex.join(command))
        with tempfile.NamedTemporaryFile() as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            timer = threading.Timer(seconds, process.kill)
            timer.start()

            def logged() -> list[str]:
                return Path(log.name).read_text(errors="replace").splitlines()

            try:
                server = Server(f"http://127.0.0.1:{port}", process)
                server.wait_until_ready()
                shown = re.compile(r"^(device|context|notice|warning):|no usable GPU")
                say("; ".join(["ready", *filter(shown.search, logged())]))
                yield server
            except Exception:
                print("\n".join(line[:200] for line in logged()[-6:]), flush=True)
                raise
            finally:
                timer.cancel()
                process.kill()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)

    def command(self, name: str, flags: str) -> list[str]:
        args = self.args
        return [args.vkgraph, name, args.model, *flags.split(), *shlex.split(args.vkgraph_flags)]

    def execute(self, command: list[str], text: str = "") -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            command,
            input=text,
            capture_output=True,
            errors="replace",
            timeout=self.seconds_left(),
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"{shlex.join(command)}: {done.stderr[-1000:]}")
        return done

    def put_load(self, name: str, server: Server) -> None:
        # A server may build pipelines at its first step of each size, and an idle GPU is slow.
        warm_up = load.Sizes(shared=self.args.shared, turns=2, words=self.args.words, answer=8)
        sizes = [f"--{size.name}={getattr(self.args, size.name)}" for size in fields(load.Sizes)]
        for users in self.args.users:
            load.crowd(server.url, warm_up, users)
            command = [sys.executable, self.args.load, server.url, f"--users={users}", *sizes]
            result = load.Result(**json.loads(self.execute(command).stdout))
            self.results[name, users] = result
            say(f"{name}: {result}")

    def vkgraph(self) -> None:
        with self.server(self.command("serve", f"--parallel {self.args.parallel}")) as server:
            self.put_load("vkgraph", server)
            if "decoding" in self.args.parts:
                self.decode_over_http(server)

    def peer(self) -> None:
        args = self.args
        # An answer can come back as more tokens than it was, and the template adds some.
        context = args.shared + args.turns * (args.words + 3 * args.answer + 32)
        context = -(-context // 256) * 256 * args.parallel
        flags = f"-fa on -np {args.parallel} -c {context} -ngl 999 {args.peer_flags}"
        with self.server([args.peer, "-m", args.model, *shlex.split(flags)]) as server:
            say(f"peer: {server.memory()}")
            self.put_load("peer", server)

    def note_rates(self, name: str, depth: int, rates: list[float]) -> None:
        self.rates[name, depth] = median(rates)
        say(f"decoding at depth {depth}, {name}: {[round(rate, 1) for rate in rates]} tokens/s")

    def decode_over_http(self, server: Server) -> None:
        for depth in self.args.depths:
            turns = [load.ask(server.url, prompt(depth), self.args.decode) for _ in range(3)]
            rates = [(turn.tokens - 1) / (turn.times_s[-1] - turn.times_s[0]) for turn in turns]
            self.note_rates("HTTP", depth, rates)

    def decoding(self) -> None:
        depths, count = self.args.depths, self.args.decode
        if ("HTTP", depths[-1]) not in self.rates:
            with self.server(self.command("serve", f"--parallel {self.args.parallel}")) as server:
                self.decode_over_http(server)
        flags = f"-p 0 -n {count} -d {','.join(map(str, depths))} -r 3 -o json"
        for test in json.loads(self.execute(self.command("bench", flags)).stdout):
            self.note_rates("bench", test["n_depth"], test["samples_ts"])
        for depth in depths:
            # The first run fills the pipeline cache, so only the second counts.
            for _ in range(2):
                run = self.execute(self.command("run", f"--raw -n {count} --seed 0"), prompt(depth))
                say(f"run: {run.stderr.splitlines()[-1]}")
            self.note_rates("run", depth, [float(re.findall(r"([\d.]+) tokens/s", run.stderr)[-1])])

    def soak(self) -> None:
        args = self.args
        flags = f"--parallel {args.parallel} --cache-memory {args.cache_memory}"
        with self.server(self.command("serve", flags)) as server:
            say(f"soak: at the start: {server.memory()}")
            sizes = load.Sizes(shared=0, turns=1, words=args.words, answer=args.soak_answer)
            turns = load.crowd(server.url, sizes, args.soak_users)
            whole = sum(turn.tokens == sizes.answer for turn in turns)
            tokens = sum(turn.prompt_tokens + turn.tokens for turn in turns)
            say(
                f"soak: {whole} of {len(turns)} users answered in full; {tokens} tokens in a cache"
                f" of {server.metric('cache_tokens')}; {server.metric('preemptions_total')}"
                f" preemptions; {server.memory()}"
            )

            def ask(index: int) -> bool:
                # Most are tiny, to save time. The chats fill a page, which evicts another.
                chat = [{"role": "user", "content": load.words(str(index), 64)}]
                text = load.words(str(index), 4)
                return load.ask(server.url, text if index % 8 else chat, 2).tokens == 2

            step = max(args.soak_requests // MEMORY_SAMPLES, 1)
            short = 0
            with ThreadPoolExecutor(2 * args.parallel) as pool:
                for first in range(0, args.soak_requests, step):
                    end = min(first + step, args.soak_requests)
                    short += sum(pool.map(ask, range(first, end)))
                    say(f"soak: {short} of {end} short requests in full; {server.memory()}")
            if whole < len(turns) or short < args.soak_requests:
                raise RuntimeError("some requests were not answered in full")

    def table(self) -> str:
        rows = ["| Test | vkgraph | Beside | Ratio |", "|---|--:|--:|--:|"]

        def row(test: str, ours: float | None, other: float | None) -> None:
            if ours is not None or other is not None:
                cells = ["-" if cell is None else f"{cell:,.1f}" for cell in (ours, other)]
                ratio = f"{ours / other:.2f}" if ours and other else "-"
                rows.append(f"| {' | '.join([test, *cells, ratio])} |")

        for key, name in [
            ("tokens_per_s", "tokens/s"),
            ("median_first_token_ms", "median ms to the first token"),
            ("p99_gap_ms", "99th-percentile ms between tokens"),
        ]:
            for users in self.args.users:
                ours, peers = (self.results.get((side, users)) for side in ("vkgraph", "peer"))
                test = f"{name}, {users} user(s), beside llama-server"
                row(test, getattr(ours, key, None), getattr(peers, key, None))
        for depth, name in product(self.args.depths, ["HTTP", "run"]):
            test = f"tokens/s at depth {depth}, {name} beside bench"
            row(test, self.rates.get((name, depth)), self.rates.get(("bench", depth)))
        return "\n".join(rows)


def parse_arguments() -> argparse.Namespace:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cli.add_argument("model")
    cli.add_argument("--vkgraph", default="vkgraph", metavar="PATH")
    cli.add_argument("--peer", default="llama-server", metavar="PATH")
    for side in ("vkgraph", "peer"):
        cli.add_argument(f"--{side}-flags", default="", help=f"as --{side}-flags='-b 256'")
    cli.add_argument("--parts", type=lambda text: text.split(","), default=",".join(PARTS[:-1]))
    cli.add_argument("--soak", action="store_true", help="adds that part")
    cli.add_argument("--cache-memory", default="1G", help="for the soak (1G)")
    cli.add_argument("--depths", type=load.numbers, default="0,8192", help="for decoding (0,8192)")
    cli.add_argument("--load", default=load.__file__, metavar="PATH", help="another load.py")
    load.add_flags(cli)
    for flag, default, meaning in [
        ("seconds", 600, "the limit for all parts together"),
        ("part-seconds", 600, "the limit for each part"),
        ("parallel", 32, "the requests that a server runs at once"),
        ("decode", 128, "the tokens that are timed at each depth"),
        ("soak-users", 256, "each of whom sends --words tokens"),
        ("soak-answer", 64, "the tokens that each gets back"),
        ("soak-requests", 10_000, "the short requests"),
    ]:
        cli.add_argument(f"--{flag}", type=int, default=default, help=f"{meaning} ({default})")
    args = cli.parse_args()
    if args.soak and "soak" not in args.parts:
        args.parts.append("soak")
    if not set(args.parts) <= set(PARTS):
        cli.error(f"the parts are {','.join(PARTS)}")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ["no_proxy"] = "127.0.0.1"
    race, failed = Race(args), []
    for part in args.parts:
        race.deadline = min(START + args.seconds, time.monotonic() + args.part_seconds)
        try:
            getattr(race, part)()
        except Exception as error:  # noqa: BLE001 - the other parts' figures are still wanted
            is_late = time.monotonic() >= race.deadline
            say(f"{part} FAILED: {'out of time' if is_late else repr(error)}")
            failed.append(part)
    print(race.table(), flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
