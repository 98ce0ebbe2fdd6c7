"""Writes the values that an engine must reproduce with `--kv-cache-dtype fp8`, which also rounds the rotated key.

That alone moves this model's logprobs about as far as the limits allow, so here transformers rounds in the same way.

Usage: python tools/tiny_model/make_fp8_cache.py CHECKPOINT_FOLDER EXPECTED_FILE OUTPUT_FILE
"""

import json
import sys
from pathlib import Path

import torch
from torch import Tensor

from make_expected import scored_case
from oracle import Oracle


def through_fp8(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def main() -> None:
    oracle = Oracle(Path(sys.argv[1]))
    attention = type(oracle.draft_layer.self_attn)
    expand = attention.expand_kv
    attention.expand_kv = lambda layer, latent, key: expand(layer, through_fp8(latent), through_fp8(key))
    cases = json.loads(Path(sys.argv[2]).read_text())["scored"][:3]
    Path(sys.argv[3]).write_text(json.dumps([scored_case(oracle, case["ids"]) for case in cases]) + "\n")


if __name__ == "__main__":
    main()
