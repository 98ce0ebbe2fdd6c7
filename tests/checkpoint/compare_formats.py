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

import numpy as np

from formats import FORMATS
from generate import TINY_MODEL, stored_model, write_checkpoint
from harness import EXPECTED, ROOT, THREE_DRAFTS, Server

REFERENCE = json.loads((ROOT / "tests/data/formats.json").read_text())
ALLOWED_DIFFERENCE = 0.10
LEAST_ACCEPTANCE = 0.5  # A misread MTP layer has almost none of its drafts accepted.
MOST_SERVERS = 8


class Result(NamedTuple):
    difference: float  # The mean, between logprobs.
    acceptance: float

    @property
    def passes(self) -> bool:
        return self.difference <= ALLOWED_DIFFERENCE and self.acceptance >= LEAST_ACCEPTANCE


def prompt_logprobs(server: Server, ids: list[int]) -> list[float]:
    return server.complete(ids, max_tokens=1, echo=True, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"][1:-1]


def compare(name: str, *flags: str) -> Result:
    with tempfile.TemporaryDirectory(prefix="winnow-format-") as scratch:
        folder = Path(scratch) / name
        write_checkpoint(stored_model(TINY_MODEL), FORMATS[name], folder)
        sizes = ("--max-model-len", "512", "--max-num-batched-tokens", "256")
        with Server(Path(scratch), folder, *THREE_DRAFTS, *sizes, *flags) as server:
            logprobs = prompt_logprobs(server, REFERENCE["ids"])
            server.complete(EXPECTED["chats"][0]["prompt_ids"], max_tokens=16, temperature=0)
            metrics = server.metrics()
    return Result(
        float(np.abs(np.subtract(logprobs, REFERENCE["logprobs"][name])).mean()),
        metrics["spec_decode_num_accepted_tokens_total"] / metrics["spec_decode_num_draft_tokens_total"],
    )


def report(name: str) -> bool:
    try:
        result = compare(name, *sys.argv[1:])
    except (AssertionError, OSError) as error:
        print(f"{name:18} FAILED {error}", flush=True)
        return False
    verdict = "ok" if result.passes else "FAILED"
    print(f"{name:18} difference {result.difference:.3f}  acceptance {result.acceptance:.2f}  {verdict}", flush=True)
    return result.passes


if __name__ == "__main__":
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_SERVERS)) as pool:
        sys.exit(0 if all(list(pool.map(report, FORMATS))) else 1)
