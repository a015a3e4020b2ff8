#!/usr/bin/env python3
"""Races vkgraph against a build of llama.cpp's llama-bench, and prints a Markdown table.

    race.py --peer PATH/llama-bench --vkgraph PATH MODEL.gguf...

The peer's early samples can be far too slow, so it runs twice and its better median counts.
vkgraph runs once, and its median counts.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

TEST_SETS = {
    "main": "pp512,tg128,tg128@8192",
    "batches": "pp2,pp4,pp8,pp16,pp64",
    "all": "main,pp8192,batches",
}
CACHE_VARIABLES = [
    "VKGRAPH_CACHE_DIR",
    "__GL_SHADER_DISK_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR",
    "XDG_CACHE_HOME",
]
PEER_RUNS = 2
WARM_STARTS = 5


@dataclass(frozen=True)
class Test:
    prompt: int
    generated: int
    depth: int

    def __str__(self) -> str:
        work = f"pp{self.prompt}" if self.prompt else f"tg{self.generated}"
        return f"{work} @ d{self.depth}" if self.depth else work


@dataclass(frozen=True)
class Result:
    model: str
    test: str
    unit: str
    peer: float
    vkgraph: float
    ratio: float  # how many times as fast vkgraph is, whatever the unit
    peer_samples: list[list[float]]
    vkgraph_samples: list[float]


@dataclass
class Runner:
    """One of the two programs. Both take llama-bench's flags and print its JSON."""

    command: list[str]
    model_flag: list[str]
    pair_flag: str
    device: str = ""

    def run(self, model: Path, flags: list[str], env: dict[str, str]) -> dict[Test, list[float]]:
        done = execute([*self.command, *self.model_flag, str(model), *flags, "-o", "json"], env)
        try:
            rows = json.loads(done.stdout)
            samples = {Test(r["n_prompt"], r["n_gen"], r["n_depth"]): r["samples_ts"] for r in rows}
            named = re.search(r"^device: (.*)", done.stderr, re.MULTILINE)
            self.device = named[1] if named else rows[0]["gpu_info"] or "cpu"
        except (ValueError, LookupError, TypeError) as error:
            sys.exit(f"{self.command[0]} did not print llama-bench's JSON: {error!r}")
        return samples

    def measure(self, model: Path, tests: list[Test], repetitions: int) -> dict[Test, list[float]]:
        samples: dict[Test, list[float]] = {}
        for group in groups(tests):
            prompts, generations, depths = (",".join(map(str, axis or [0])) for axis in axes(group))
            flags = ["-p", prompts, "-n", generations, "-d", depths, "-r", str(repetitions)]
            samples |= self.run(model, flags, {})
        return samples

    def start_up_seconds(self, model: Path) -> list[float]:
        """Times a process that takes in 32 tokens and generates one: first cold, then warm."""
        flags = ["-p", "0", "-n", "0", self.pair_flag, "32,1", "-r", "1"]
        if "--no-warmup" in execute([*self.command, "--help"], {}).stdout:
            flags.append("--no-warmup")
        seconds = []
        with tempfile.TemporaryDirectory() as caches:
            env = {variable: tempfile.mkdtemp(dir=caches) for variable in CACHE_VARIABLES}
            for _ in range(1 + WARM_STARTS):
                start = time.perf_counter()
                self.run(model, flags, env)
                seconds.append(time.perf_counter() - start)
        return seconds


def execute(command: list[str], env: dict[str, str]) -> subprocess.CompletedProcess[str]:
    print(shlex.join(command), file=sys.stderr)
    try:
        done = subprocess.run(
            command, env=os.environ | env, capture_output=True, errors="replace", check=False
        )
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{command[0]} failed with status {done.returncode}")
    return done


def axes(tests: list[Test]) -> tuple[list[int], list[int], list[int]]:
    """The prompt lengths, numbers to generate and depths. A process runs every combination."""
    prompts = {test.prompt for test in tests} - {0}
    generations = {test.generated for test in tests} - {0}
    return sorted(prompts), sorted(generations), sorted({test.depth for test in tests})


def groups(tests: list[Test]) -> list[list[Test]]:
    """The tests of each process. One short test too many costs less than loading a model again."""
    prompts, generations, depths = axes(tests)
    combinations = {Test(prompt, 0, depth) for prompt in prompts for depth in depths}
    combinations |= {Test(0, generated, depth) for generated in generations for depth in depths}
    unwanted = combinations - set(tests)
    if len(unwanted) == 1 and 0 < unwanted.pop().prompt <= 512:
        return [tests]
    return [[test for test in tests if test.depth == depth] for depth in depths]


def race_rates(
    peer: Runner, vkgraph: Runner, model: Path, tests: list[Test], repetitions: int
) -> Iterator[Result]:
    peer_runs = [peer.measure(model, tests, repetitions) for _ in range(PEER_RUNS)]
    our_run = vkgraph.measure(model, tests, repetitions)
    for test in tests:
        theirs, ours = [run[test] for run in peer_runs], our_run[test]
        best, rate = max(median(samples) for samples in theirs), median(ours)
        yield Result(model.stem, str(test), "tokens/s", best, rate, rate / best, theirs, ours)


def race_start_up(peer: Runner, vkgraph: Runner, model: Path) -> Iterator[Result]:
    # Whichever went first would otherwise pay for reading the disk.
    with model.open("rb") as file:
        while file.read(1 << 24):
            pass
    peer_starts, our_starts = peer.start_up_seconds(model), vkgraph.start_up_seconds(model)
    for test, part in [("start-up, cold", slice(1)), ("start-up, warm", slice(1, None))]:
        theirs, ours = peer_starts[part], our_starts[part]
        ratio = median(theirs) / median(ours)
        yield Result(model.stem, test, "s", median(theirs), median(ours), ratio, [theirs], ours)


def table_row(result: Result) -> str:
    digits = 2 if result.unit == "s" else 1
    figures = [f"{figure:,.{digits}f}" for figure in (result.peer, result.vkgraph)]
    cells = [result.model, result.test, result.unit, *figures, f"{result.ratio:.2f}x"]
    return f"| {' | '.join(cells)} |"


def parse_tests(text: str) -> list[Test]:
    tests: list[Test] = []
    for name in text.split(","):
        if name in TEST_SETS:
            tests += parse_tests(TEST_SETS[name])
        elif match := re.fullmatch(r"(pp|tg)([1-9]\d*)(?:@d?(\d+))?", name):
            count, depth = int(match[2]), int(match[3] or 0)
            tests.append(Test(count, 0, depth) if match[1] == "pp" else Test(0, count, depth))
        elif name != "none":
            raise argparse.ArgumentTypeError(f"{name!r} is not a test such as pp512 or tg128@8192")
    return list(dict.fromkeys(tests))


def parse_arguments() -> argparse.Namespace:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    sets = "; ".join(f"{name} = {tests}" for name, tests in TEST_SETS.items())
    cli.add_argument("models", nargs="+", type=Path, metavar="MODEL.gguf")
    cli.add_argument("--peer", required=True, metavar="PATH", help="llama-bench")
    cli.add_argument("--vkgraph", required=True, metavar="PATH", help="a release build")
    cli.add_argument(
        "--tests",
        type=parse_tests,
        default="main",
        metavar="LIST",
        help=f"ppN, tgN, either with @DEPTH, none, or a set: {sets} (default: main)",
    )
    cli.add_argument(
        "--start-up",
        action="store_true",
        help="also time a whole process that yields one token, with cold and warm shader caches",
    )
    cli.add_argument("-r", "--repetitions", type=int, default=5, metavar="N", help="default: 5")
    cli.add_argument("--device", metavar="cpu|vulkan:N", help="passed to vkgraph")
    cli.add_argument("--json", type=Path, metavar="OUT", help="keep the figures, for chart.py")
    args = cli.parse_args()
    if not (args.tests or args.start_up) or args.repetitions < 1:
        cli.error("there is nothing to run")
    for model in args.models:
        if not model.is_file():
            cli.error(f"{model} is not a file")
    if args.json and not args.json.parent.is_dir():
        cli.error(f"{args.json.parent} is not a folder")
    return args


def main() -> None:
    args = parse_arguments()
    device = ["--device", args.device] if args.device else []
    peer = Runner([args.peer, "-ngl", "99", "-fa", "1"], ["-m"], "-pg")
    vkgraph = Runner([args.vkgraph, "bench", *device], [], "--pg")
    print("| Model | Test | Unit | llama.cpp | vkgraph | Speed-up |\n|---|---|---|--:|--:|--:|")
    kept = []
    for model in args.models:
        results = list(race_rates(peer, vkgraph, model, args.tests, args.repetitions))
        if args.start_up:
            results += race_start_up(peer, vkgraph, model)
        # Model by model, so that a race that is cut short keeps what it has.
        print(*map(table_row, results), sep="\n", flush=True)
        kept += [asdict(result) for result in results]
        if args.json:
            report = {"peer_device": peer.device, "vkgraph_device": vkgraph.device, "results": kept}
            args.json.write_text(json.dumps(report, indent=1) + "\n")
    print(f"\nllama.cpp ran on {peer.device}, and vkgraph on {vkgraph.device}.")


if __name__ == "__main__":
    main()
