"""Serves the tiny model in each weight format, and compares it with transformers on the dequantised weights.

pytest runs this through test_formats.py. Alone it needs only NumPy, prints the figures and uses several cores:

    PYTHONPATH=tests:tools/checkpoints python tests/checkpoint/compare_formats.py [FLAG_OF_SERVE...]
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from formats import FORMATS
from generate import TINY_MODEL, stored_model, write_checkpoint
from harness import EXPECTED, ROOT, THREE_DRAFTS, Server
from logprobs import TARGET_LIMITS, LogprobError, compare_logprobs

REFERENCE = json.loads((ROOT / "tests/data/formats.json").read_text())
LEAST_ACCEPTANCE = 0.5  # A misread MTP layer has almost none of its drafts accepted.
MOST_SERVERS = 8


class Result(NamedTuple):
    error: LogprobError
    acceptance: float

    @property
    def passes(self) -> bool:
        return self.error.is_within(TARGET_LIMITS["bfloat16"]) and self.acceptance >= LEAST_ACCEPTANCE


def compare(name: str, *flags: str) -> Result:
    with tempfile.TemporaryDirectory(prefix="winnow-format-") as scratch:
        folder = Path(scratch) / name
        write_checkpoint(stored_model(TINY_MODEL), FORMATS[name], folder)
        sizes = ("--max-model-len", "512", "--max-num-batched-tokens", "256")
        with Server(Path(scratch), folder, *THREE_DRAFTS, *sizes, *flags) as server:
            error = compare_logprobs(server.prompt_logprobs(REFERENCE["ids"]), REFERENCE["logprobs"][name])
            server.complete(EXPECTED["chats"][0]["prompt_ids"], max_tokens=16, temperature=0)
            return Result(error, server.draft_acceptance())


def report(name: str) -> bool:
    try:
        result = compare(name, *sys.argv[1:])
    except (AssertionError, OSError) as error:
        print(f"{name:18} FAILED {error}", flush=True)
        return False
    verdict = "ok" if result.passes else "FAILED"
    print(f"{name:18} difference {result.error}  acceptance {result.acceptance:.2f}  {verdict}", flush=True)
    return result.passes


if __name__ == "__main__":
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_SERVERS)) as pool:
        sys.exit(0 if all(list(pool.map(report, FORMATS))) else 1)
