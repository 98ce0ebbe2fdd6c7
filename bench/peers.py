#!/usr/bin/env python3
"""Times cuBLAS, PyTorch and transformers beside winnow, on one GPU and at GLM-5.2's shapes, and keeps the raw results.

Usage: bench/peers.py RESULTS.json [--only REGEX] [--build FOLDER]

The peers are timed as operations.cc times winnow: in CUDA graphs, on copies of their weights that L2 cannot hold.
"""

import argparse
import functools
import itertools
import json
import math
import re
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import workloads
from torch import Tensor

COLD_BYTES = 200e6
LAUNCHES = 7
CONTEXT = 8192
TOP_K = 2048
INT4_GROUP = 128

Call = Callable[[], object]
Peer = Callable[[], dict[str, float]]  # Microseconds, by what was timed.


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def microseconds(copies: list[Call], least_calls: int) -> float:
    calls = copies * math.ceil(least_calls / len(copies))
    copies[0]()  # Libraries choose and load their kernels outside a graph.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(1 + LAUNCHES)]
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(ends)) * 1e3 / len(calls))


def bf16_gemm(x: Tensor, outputs: int) -> Call:
    return functools.partial(torch.nn.functional.linear, x, normal(outputs, x.shape[1]))


def fp8_gemm(x: Tensor, outputs: int) -> Call:
    """Its fastest form, which does less than winnow's: one scale a matrix, and activations that are FP8 already."""
    weights, one = normal(outputs, x.shape[1]).to(x.dtype), torch.ones(())
    return functools.partial(torch._scaled_mm, x, weights.T, one, one, out_dtype=torch.bfloat16)


def int4_gemm(x: Tensor, outputs: int) -> Call:
    pairs = torch.randint(256, (outputs, x.shape[1] // 2), dtype=torch.uint8)
    weights = torch._convert_weight_to_int4pack(pairs, 8)
    scales_and_zeros = normal(x.shape[1] // INT4_GROUP, outputs, 2)
    return functools.partial(torch._weight_int4pack_mm, x, weights, INT4_GROUP, scales_and_zeros)


# The peer, its GEMM, its activations, and the bytes of a weight.
GEMMS = {
    "bf16": ("cuBLAS", bf16_gemm, torch.bfloat16, 2.0),
    "fp8": ("torch._scaled_mm", fp8_gemm, torch.float8_e4m3fn, 1.0),
    "int4": ("torch._weight_int4pack_mm", int4_gemm, torch.bfloat16, 0.5),
}


def time_gemm(encoding: str, outputs: int, inputs: int, rows: int) -> dict[str, float]:
    name, gemm, activations, weight_bytes = GEMMS[encoding]
    x = normal(rows, inputs).to(activations)
    copies = [gemm(x, outputs) for _ in range(int(COLD_BYTES / (outputs * inputs * weight_bytes)) + 1)]
    return {name: microseconds(copies, 32 if rows < 4096 else 1)}


def time_top_k(context: int, rows: int) -> dict[str, float]:
    scores = torch.randn(rows, context)
    return {"torch.topk": microseconds([lambda: scores.topk(TOP_K, sorted=False)], 32)}


class FullCache:
    """Stands in for transformers' cache. New rows replace the last ones, so that every call is alike."""

    def __init__(self, config: Any) -> None:
        heads = config.num_attention_heads
        self.keys = normal(1, heads, CONTEXT, config.qk_nope_head_dim + config.qk_rope_head_dim)
        self.values = normal(1, heads, CONTEXT, config.v_head_dim)
        self.index_keys = normal(1, CONTEXT, config.index_head_dim)

    @staticmethod
    def write(cached: Tensor, new: Tensor) -> Tensor:
        cached[..., -new.shape[-2] :, :] = new
        return cached

    def update(self, keys: Tensor, values: Tensor, _: int) -> tuple[Tensor, Tensor]:
        return self.write(self.keys, keys), self.write(self.values, values)

    def update_indexer(self, keys: Tensor, _: int) -> Tensor:
        return self.write(self.index_keys, keys)


def time_layer(rows: int) -> dict[str, float]:
    """A sparse layer with an indexer, in BF16, with each of the ways to run experts that a graph can hold."""
    from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm  # It takes seconds.

    settings = json.loads((workloads.ROOT / "bench/glm-5.2/config.json").read_text())
    config = glm.GlmMoeDsaConfig(**settings, attn_implementation="sdpa")
    x = normal(1, rows, config.hidden_size)
    with torch.device("meta"):
        layer = glm.GlmMoeDsaDecoderLayer(config, 30).bfloat16()
    layer.to_empty(device=x.device).eval()
    for name, tensor in layer.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        else:
            tensor.fill_(0 if name.endswith("bias") else 1)

    positions = torch.arange(CONTEXT - rows, CONTEXT)
    visible = (torch.arange(CONTEXT) <= positions[:, None])[None, None]
    turns = glm.GlmMoeDsaRotaryEmbedding(config)(x, positions[None])
    call = functools.partial(layer, x, visible, past_key_values=FullCache(config), position_embeddings=turns)
    times = {}
    for experts in ["grouped_mm", "batched_mm"] if rows == 1 else ["grouped_mm"]:  # The second copies experts by row.
        config._experts_implementation = experts
        times[f"transformers, {experts}"] = microseconds([call], 8 if rows == 1 else 1)
    return times


def operations() -> Iterator[tuple[str, Peer]]:
    """By the names that operations_bench gives them."""
    shapes = [(2624, 6144), (16384, 2048), (6144, 16384)]
    for encoding, rows, (outputs, inputs) in [
        *itertools.product(["bf16", "fp8"], [1, 6, 64, 4096], shapes),
        *itertools.product(["int4"], [1, 6, 64], shapes),  # PyTorch's kernel is not meant for prefill.
        ("bf16", 1, (154880, 6144)),
    ]:
        peer = functools.partial(time_gemm, encoding, outputs, inputs, rows)
        yield f"gemm {encoding} {outputs}x{inputs} rows={rows}", peer
    for context, batch, rows in [(CONTEXT, 1, 1), (CONTEXT, 1, 6), (CONTEXT, 64, 1), (1 << 17, 1, 1), (1 << 20, 1, 1)]:
        yield f"top-k context={context} batch={batch} rows={rows}", functools.partial(time_top_k, context, batch * rows)


LAYERS = {
    "layer, decode": ("bench/glm-5.2 --layers 30:31", functools.partial(time_layer, 1)),
    "layer, prefill": ("bench/glm-5.2 --layers 30:31 --prefill", functools.partial(time_layer, CONTEXT)),
}


def time_winnow(build: Path, names: list[str]) -> dict[str, dict[str, Any]]:
    results = {}
    if alone := [name for name in names if name not in LAYERS]:
        command = [str(build / "bench/operations_bench"), "--only", f"^({'|'.join(alone)})$"]
        for result in map(json.loads, subprocess.check_output(command).splitlines()):
            results[result.pop("name")] = result
    for name in LAYERS.keys() & names:
        result = workloads.measure(build / "winnow", LAYERS[name][0])
        if "error" in result:
            raise SystemExit(result["error"])
        results[name] = {"us": result["ms_per_step"] * 1e3, **result}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="rewritten after each comparison")
    parser.add_argument("--only", default="", help="the comparisons whose names have this regular expression")
    parser.add_argument("--build", type=Path, default=workloads.ROOT / "build")
    options = parser.parse_args()
    peers = dict(operations()) | {name: peer for name, (_, peer) in LAYERS.items()}
    names = [name for name in peers if re.search(options.only, name)]
    if not names:
        parser.error(f"--only matches none of: {'; '.join(peers)}")
    for program in ("winnow", "bench/operations_bench"):
        if not (options.build / program).is_file():
            parser.error(f"there is no {options.build / program}; ./test builds it")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    ours = time_winnow(options.build.resolve(), names)
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    results = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "cuda": torch.version.cuda}
    for name in names:
        theirs = peers[name]()
        results[name] = {"winnow": ours[name], "peers_us": theirs}
        options.results.write_text(json.dumps(results, indent=1) + "\n")
        best, us = min(theirs, key=theirs.__getitem__), ours[name]["us"]
        print(f"{name:38} {us:9.1f} us, {theirs[best] / us:5.2f}x as fast as {theirs[best]:9.1f} of {best}", flush=True)


if __name__ == "__main__":
    main()
