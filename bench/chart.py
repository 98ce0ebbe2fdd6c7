#!/usr/bin/env python3
"""Draws each decode workload's time against its floor, from the results of workloads.py.

Usage: bench/chart.py RESULTS.json docs/performance.svg
"""

import argparse
import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from workloads import floor_ms

WIDTH, LEFT, RIGHT, TOP, ROW = 820, 230, 660, 64, 22
INK, FAINT, GRID, TIME = "#1f2328", "#59636e", "#e1e4e8", "#0969da"


def text(x: float, y: float, words: str, anchor: str = "end", color: str = INK) -> str:
    return f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}" fill="{color}">{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, color: str) -> str:
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{color}"/>'


def dot(x: float, y: float, fill: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="4" fill="{fill}" stroke="{TIME}"/>'


def ticks(least: float, most: float) -> list[float]:
    """Round numbers that enclose the range."""
    steps = [digit * 10.0**power for power in range(-3, 7) for digit in (1, 2, 5)]
    first, last = max(step for step in steps if step < least), min(step for step in steps if step >= most)
    return [step for step in steps if first <= step <= last]


def draw(results: dict[str, Any]) -> Iterator[str]:
    """The axis is logarithmic, so equal shares of the bandwidth are equal gaps."""
    ends = [ms for result in results.values() for ms in (floor_ms(result), result["ms_per_step"])]
    marks = ticks(min(ends), max(ends))
    bottom = TOP + ROW * len(results)

    def x(ms: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(ms / marks[0], marks[-1] / marks[0])

    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 24}" font-family="sans-serif"'
    yield ' font-size="12"><rect width="100%" height="100%" fill="white"/>'
    yield text(16, 18, f"A step on {', '.join(sorted({result['device'] for result in results.values()}))}", "start")
    yield dot(LEFT, 40, "white") + text(LEFT + 10, 40, "Floor: its bytes at the measured bandwidth", "start", FAINT)
    yield dot(RIGHT - 70, 40, TIME) + text(RIGHT - 60, 40, "Measured", "start", FAINT)
    yield text(RIGHT + 66, 40, "ms", color=FAINT) + text(WIDTH - 16, 40, "Bandwidth", color=FAINT)
    for ms in marks:
        yield line(x(ms), TOP - ROW / 2, x(ms), bottom - ROW / 2, GRID) + text(
            x(ms), bottom, f"{ms:g} ms", "middle", FAINT
        )
    for row, (name, result) in enumerate(results.items()):
        y, floor, ms = TOP + ROW * row, floor_ms(result), result["ms_per_step"]
        yield line(x(floor), y, x(ms), y, TIME) + dot(x(floor), y, "white") + dot(x(ms), y, TIME)
        yield text(LEFT - 14, y, name) + text(RIGHT + 66, y, f"{ms:.2f}") + text(WIDTH - 16, y, f"{floor / ms:.0%}")
    yield "</svg>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=argparse.FileType())
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    results = {
        name: result
        for name, result in json.load(options.results).items()
        if "ms_per_step" in result and "--prefill" not in result["command"]  # Arithmetic bounds a prefill.
    }
    if not results:
        parser.error(f"{options.results.name} has no decode step's time")
    options.chart.write_text("\n".join(draw(results)) + "\n")


if __name__ == "__main__":
    main()
