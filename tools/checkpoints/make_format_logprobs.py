"""Writes what transformers gives for the tiny model's weights, dequantised from each format.

Usage: PYTHONPATH=tools/tiny_model python tools/checkpoints/make_format_logprobs.py tests/data/formats.json
"""

import json
import sys
from pathlib import Path
from random import Random

import torch

from formats import FORMATS
from generate import TINY_MODEL, dequantized, stored_model
from make_expected import noisy_ids, scores
from oracle import Oracle

LENGTH = 300  # Most of it is past index_topk.


def main() -> None:
    model = stored_model(TINY_MODEL)
    ids = noisy_ids(Oracle(TINY_MODEL), Random(1), LENGTH)
    logprobs = {}
    for name, target in FORMATS.items():
        weights = {key: torch.from_numpy(values) for key, values in dequantized(model, target).items()}
        logprobs[name] = [round(value, 3) for value in scores(Oracle(TINY_MODEL, weights).logprobs(ids), ids[1:])]
    Path(sys.argv[1]).write_text(json.dumps({"ids": ids, "logprobs": logprobs}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
