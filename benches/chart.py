#!/usr/bin/env python3
"""Draws the speed-ups that `race.py --json` kept as a bar chart, grouped by model.

Of several figures for one model and test, the last counts.
"""

import argparse
import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

WIDTH, HEADER, ROW, MARGIN = 720, 56, 22, 12
BARS_LEFT, BARS_WIDTH = 170, 490

# A page's theme can differ from the one that the image is told of, so the chart has a ground of
# its own.
STYLE = """
text { font-family: system-ui, sans-serif; font-size: 13px; fill: #1f2328 }
.title { font-size: 16px; font-weight: 600 }
.model { font-weight: 600 }
.note { fill: #59636e }
.ratio { paint-order: stroke; stroke: #fff; stroke-width: 5px }
.ground { fill: #fff }
.fast { fill: #0969da }
.slow { fill: #bc4c00 }
.parity { stroke: #1f2328; stroke-dasharray: 3 3 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .note { fill: #9198a1 }
  .ratio { stroke: #0d1117 }
  .ground { fill: #0d1117 }
  .fast { fill: #4493f8 }
  .slow { fill: #f0883e }
  .parity { stroke: #f0f6fc }
}
"""

Ratios = dict[str, dict[str, float]]


def text(x: float, y: float, kind: str, words: str, anchor: str = "start") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} class="{kind}">{escape(words)}</text>'


def draw(ratios: Ratios, device: str) -> Iterator[str]:
    largest = max(ratio for tests in ratios.values() for ratio in tests.values())
    # One outlier, such as a cold start, must not flatten the rest: its bar stops at the edge.
    span = min(max(math.ceil(2 * largest) / 2, 1.5), 4.0)
    scale = BARS_WIDTH / span
    bottom = HEADER + ROW * sum(1 + len(tests) for tests in ratios.values())
    height = bottom + ROW + MARGIN
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    title = "Speed of vkgraph, relative to llama.cpp"

    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">'
    yield f"<title>{title}</title><style>{STYLE}</style>"
    yield f'<rect class="ground" width="{WIDTH}" height="{height}" rx="6"/>'
    yield text(MARGIN, 26, "title", title)
    yield text(MARGIN, 45, "note", f"{device}. Longer is faster.")
    y, labels = HEADER, []
    for model, tests in ratios.items():
        labels.append(text(MARGIN, y + 16, "model", model))
        y += ROW
        for test, ratio in tests.items():
            length, kind = min(ratio, span) * scale, "fast" if ratio >= 1 else "slow"
            bar = f'x="{BARS_LEFT}" y="{y + 3}" width="{length:.1f}" height="{ROW - 6}"'
            yield f'<rect class="{kind}" {bar} rx="2"/>'
            figure = f"{'» ' if ratio > span else ''}{ratio:.2f}x"
            labels.append(text(BARS_LEFT - 8, y + 16, "note", test, "end"))
            labels.append(text(BARS_LEFT + length + 6, y + 16, "ratio", figure))
            y += ROW
    parity = BARS_LEFT + scale
    yield f'<path class="parity" d="M{parity:.1f} {HEADER + ROW}V{bottom + 4}"/>'
    yield text(parity, bottom + 19, "note", "llama.cpp", "middle")
    yield from labels
    yield "</svg>"


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("reports", nargs="+", type=Path, metavar="RACE.json")
    default = Path(__file__).resolve().parent.parent / "docs" / "performance.svg"
    cli.add_argument("-o", "--out", type=Path, default=default, help="default: %(default)s")
    args = cli.parse_args()

    ratios: Ratios = {}
    devices = set()
    for path in args.reports:
        try:
            report = json.loads(path.read_text())
            devices.add(report["peer_device"])
            for result in report["results"]:
                ratios.setdefault(result["model"], {})[result["test"]] = float(result["ratio"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            cli.error(f"cannot read a report of race.py from {path}: {error!r}")
    if not ratios:
        cli.error("the reports have no results")
    chart = "\n".join(draw(ratios, ", ".join(sorted(devices))))
    args.out.write_text(chart + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
