#!/usr/bin/env python3
"""Times the workloads of docs/performance.md with `winnow bench step`, and keeps the raw results.

Usage: bench/workloads.py RESULTS.json [--only REGEX] [--winnow PROGRAM]
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def drafts(count: int) -> str:
    return f"--speculative-config.method mtp --speculative-config.num_speculative_tokens {count}"


FOUR_LAYERS = "bench/glm-5.2-fp8 --layers 30:34"
STAGE = "bench/glm-5.2-int4-int8mix --layers 30:40"
RANK = "bench/glm-5.2-fp8 -tp 8 --kv-cache-dtype fp8"

WORKLOADS = {
    "Four FP8 layers": FOUR_LAYERS,
    "Stage": STAGE,
    "Stage, 4 rows": f"{STAGE} --rows 4",
    "Rank": RANK,
    "Rank, 40 layers": f"{RANK} --layers 30:70",
    "Rank, a round of 5 drafts": f"{RANK} {drafts(5)}",
    "NVFP4 rank, a round of 3 drafts": f"bench/glm-5.2-nvfp4 -tp 4 --kv-cache-dtype fp8 --layers 48:78 {drafts(3)}",
    "Stage, 128K context": f"{STAGE} --context 128K",
    "Stage, 1M context": f"{STAGE} --context 1000000",
    "Stage, Ampere tier": f"{STAGE} --cuda-capability 8.0",
    "Stage, 64 sequences": f"{STAGE} --batch 64",
    "Stage in NVFP4": "bench/glm-5.2-nvfp4 --layers 30:40",
    "Stage in asymmetric int4": "bench/glm-5.2-int4-asymmetric --layers 30:40",
    "Stage, FP8 cache": f"{STAGE} --kv-cache-dtype fp8",
    "MiMo-7B": "bench/mimo-7b",
    "Four DeepSeek-V3.2 layers": "bench/deepseek-v3.2 --layers 30:34",
    **{f"Stage, {rows} rows": f"{STAGE} --rows {rows}" for rows in (2, 3, 6, 16)},
    "Stage, prefill": f"{STAGE} --prefill",
    "FP8 stage, prefill": "bench/glm-5.2-fp8 --layers 30:40 --prefill",
    "Rank, prefill": f"{RANK} --prefill",
    "Rank, 32 sequences": f"{RANK} --batch 32",
}


def measure(winnow: Path, flags: str) -> dict[str, Any]:
    """The command's JSON, or its last words if it fails, as one that does not fit the GPU does."""
    arguments = ["bench", "step", *flags.split(), "--load-format", "dummy", "--json"]
    done = subprocess.run([winnow, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)
    result = json.loads(done.stdout) if done.returncode == 0 else {"error": done.stderr.strip().rpartition("\n")[2]}
    return {"command": shlex.join(["winnow", *arguments]), **result}


def floor_ms(result: dict[str, Any]) -> float:
    return float(result["floor_bytes"] / result["read_gb_per_s"] / 1e6)


def summarize(result: dict[str, Any]) -> str:
    if "error" in result:
        return str(result["error"])
    ms, floor = result["ms_per_step"], floor_ms(result)
    return f"{ms:8.3f} ms, floor {floor:7.3f}, {floor / ms:4.0%}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="rewritten after each workload")
    parser.add_argument("--only", default="", help="the workloads whose names have this regular expression")
    parser.add_argument("--winnow", type=Path, default=ROOT / "build/winnow")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if re.search(options.only, name)]
    if not names:
        parser.error(f"--only matches none of: {'; '.join(WORKLOADS)}")
    if not options.winnow.is_file():
        parser.error(f"there is no {options.winnow}; ./run --version builds it")

    results = {}
    for name in names:
        results[name] = measure(options.winnow.resolve(), WORKLOADS[name])
        options.results.write_text(json.dumps(results, indent=1) + "\n")
        print(f"{name:32} {summarize(results[name])}", flush=True)
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
