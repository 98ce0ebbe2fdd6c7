#!/usr/bin/env python3
"""Times a pipeline stage with 1 to 1,024 sequences, and plots throughput against each sequence's speed.

Usage: bench/throughput.py RESULTS.json docs/throughput.svg [--steps N] [--winnow PROGRAM]
"""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chart import FAINT, GRID, TIME, dot, line, text, ticks
from workloads import ROOT, STAGE, floor_ms, measure, summarize

BATCHES = [2**power for power in range(11)]
FLAGS = f"{STAGE} --context 4K --kv-cache-dtype fp8"  # The largest batch then fits in 80 GB.
STAGES = 78 / 10  # Of that many layers, in the whole model.
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 820, 460, 70, 780, 70, 410


def speed(ms: float) -> float:
    return 1000 / (ms * STAGES)


def share(value: float, marks: list[float]) -> float:
    return math.log(value / marks[0], marks[-1] / marks[0])


def draw(results: dict[int, Any]) -> Iterator[str]:
    """Both axes are logarithmic."""
    measured = {batch: speed(result["ms_per_step"]) for batch, result in results.items()}
    floor = {batch: speed(floor_ms(result)) for batch, result in results.items()}
    points = [(each, batch * each) for curve in (measured, floor) for batch, each in curve.items()]
    across, up = (ticks(min(values), max(values)) for values in zip(*points, strict=True))

    def place(each: float, total: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * share(each, across), round(BOTTOM - (BOTTOM - TOP) * share(total, up), 1)

    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif"'
    yield ' font-size="12"><rect width="100%" height="100%" fill="white"/>'
    device = next(iter(results.values()))["device"]
    yield text(16, 18, f"GLM-5.2 without drafts, projected from ten layers on {device}", "start")
    yield text(16, 46, "Tokens/s of each GPU", "start", FAINT)
    yield dot(260, 46, TIME) + text(270, 46, "By the sequences in a step", "start", FAINT)
    yield dot(470, 46, "white") + text(480, 46, "Floor: its bytes at the measured bandwidth", "start", FAINT)
    yield text((LEFT + RIGHT) / 2, HEIGHT - 14, "Tokens/s of each sequence", "middle", FAINT)
    for mark in across:
        x, _ = place(mark, up[0])
        yield line(x, TOP, x, BOTTOM, GRID) + text(x, BOTTOM + 14, f"{mark:,g}", "middle", FAINT)
    for mark in up:
        _, y = place(across[0], mark)
        yield line(LEFT, y, RIGHT, y, GRID) + text(LEFT - 8, y, f"{mark:,g}", color=FAINT)
    for curve, fill, color in ((floor, "white", FAINT), (measured, TIME, TIME)):
        places = [place(each, batch * each) for batch, each in curve.items()]
        yield from (line(*start, *end, color) for start, end in itertools.pairwise(places))
        yield from (dot(x, y, fill) for x, y in places)
    for batch, each in measured.items():
        x, y = place(each, batch * each)
        yield text(x - 7, y + 10, f"{batch:,}")
    yield "</svg>"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="rewritten after each batch")
    parser.add_argument("chart", type=Path, help="and so is this")
    parser.add_argument("--steps", type=int, default=50, help="in each of three repeats")
    parser.add_argument("--winnow", type=Path, default=ROOT / "build/winnow")
    options = parser.parse_args()
    if not options.winnow.is_file():
        parser.error(f"there is no {options.winnow}; ./run --version builds it")

    results = {}
    for batch in BATCHES:
        result = measure(options.winnow.resolve(), f"{FLAGS} --batch {batch} --steps {options.steps}")
        print(f"{batch:5} sequences {summarize(result)}", flush=True)
        if "error" in result:
            return 1
        results[batch] = result
        options.results.write_text(json.dumps(results, indent=1) + "\n")
        options.chart.write_text("\n".join(draw(results)) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
