#!/usr/bin/env python3
"""Measures one layer's time in the steps that bench/agent_projection.cc replays, for each layout of eight GPUs.

Usage: bench/agent_step_times.py bench/agent_step_times.json [--winnow PROGRAM]
"""

import argparse
import json
from pathlib import Path
from typing import Any

from http_overhead import run
from workloads import ROOT

MODEL = [str(ROOT / "bench/glm-5.2-fp8"), "--load-format", "dummy", "--kv-cache-dtype", "fp8", "--json"]
LAYOUTS = {"tp": ("-tp 8", 12), "dcp": ("-tp 8 -dcp 8", 12), "pp": ("", 4)}  # With how many layers are timed.
CONTEXTS = (16 << 10, 96 << 10)
SEQUENCES = (1, 8, 32)
CHUNKS = (256, 1024, 8192)


def measure(winnow: Path, layout: str, layers: int) -> dict[str, Any]:
    def step(flags: str) -> Any:
        return json.loads(run(winnow, "bench", "step", *MODEL, *f"{layout} --layers 30:{30 + layers} {flags}".split()))

    def decode(rows: int, context: int) -> float:
        return float(step(f"--batch {rows} --context {context} --steps 10")["ms_per_step"])

    def chunk(rows: int, context: int) -> float:
        """The mean over a prefill, which is that of a chunk in its middle."""
        flags = f"--prefill --max-num-batched-tokens {rows} --context {context} --steps 1"
        return float(step(flags)["ms_per_step"]) * rows / context

    return {
        name: {
            "rows": sizes,
            "positions": [context // share for context in CONTEXTS],
            "ms": [[round(time(rows, context) / layers, 4) for rows in sizes] for context in CONTEXTS],
        }
        for name, time, sizes, share in (("decode", decode, SEQUENCES, 1), ("prefill", chunk, CHUNKS, 2))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--winnow", type=Path, default=ROOT / "build/winnow")
    options = parser.parse_args()
    if not options.winnow.is_file():
        parser.error(f"there is no {options.winnow}; ./run --version builds it")
    lines = (f' "{name}": {json.dumps(measure(options.winnow, *layout))}' for name, layout in LAYOUTS.items())
    options.results.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
