#!/usr/bin/env python3
"""Times what other requests feel of a long prompt, and how fast an evicted one comes back from host memory.

Usage: bench/long_context.py [--winnow PROGRAM] [--tokens N] [MODEL FLAGS...]

By default it serves all the layers of GLM-5.2-FP8 with the heads and widths of one of eight ranks, which need an H200.
"""

import argparse
import itertools
import json
import random
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from http_overhead import run, serve
from long_prompt import longest_gap, post
from workloads import ROOT

RANK_SIZES = dict(num_attention_heads=8, intermediate_size=1536, moe_intermediate_size=256, vocab_size=19360)
RANK = [str(ROOT / "bench/glm-5.2-fp8"), "--load-format", "dummy", "--hf-overrides", json.dumps(RANK_SIZES)]
STREAM_TOKENS = 1024
PAUSE = 0.25  # After a short prompt. The next then arrives just when a chunk of the full size has started.


def request(seed: int, length: int, max_tokens: int) -> dict[str, Any]:
    prompt = random.Random(seed).choices(range(1000), k=length)
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, "return_token_ids": True}


def arrivals(url: str, body: dict[str, Any]) -> Iterator[float]:
    with post(f"{url}/v1/completions", body | {"stream": True}) as stream:
        yield from (time.perf_counter() for line in stream if line.startswith(b"data: {"))


def first_token(url: str, seed: int, length: int) -> float:
    body = request(seed, length, 1)
    start = time.perf_counter()
    return min(arrivals(url, body)) - start


def loaded_tokens(url: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        return next(float(line.split()[-1]) for line in response if b'direction="load"' in line)


def time_host_hit(url: str, tokens: int, token_bytes: int) -> float:
    """Returns how long a prompt of `tokens` takes alone, which is what evicts the other."""
    returning = tokens * 100_000 // (128 << 10)
    first_token(url, 1, returning)
    on_gpu = first_token(url, 1, returning)
    alone = first_token(url, 2, tokens)
    on_host = first_token(url, 1, returning)
    loaded = loaded_tokens(url)
    print(
        f"A hit of {returning} tokens: {on_gpu * 1e3:.0f} ms, or {on_host * 1e3:.0f} ms with {loaded:.0f} from the host"
    )
    print(f"They came back at {loaded * token_bytes / (on_host - on_gpu) / 1e9:.1f} GB/s")
    return alone


def time_turns(url: str, tokens: int, alone: float) -> None:
    print(f"A prompt of {tokens} tokens alone: {alone:.2f} s")
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(first_token, url, 3, tokens)
        waits: list[float] = []
        while not waits or not long.done():
            time.sleep(PAUSE)
            waits.append(first_token(url, 10 + len(waits), 16))
        print(f"With {len(waits)} prompts of 16 tokens: {long.result():.2f} s. The slowest took {max(waits):.3f} s")

        stream = arrivals(url, request(4, 16, STREAM_TOKENS))
        times = [next(stream)]
        long = pool.submit(first_token, url, 5, tokens)
        times += [*itertools.takewhile(lambda _: not long.done(), stream), time.perf_counter()]
        print(f"Beside a stream: {long.result():.2f} s. The stream's longest gap was {longest_gap(times):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--winnow", type=Path, default=ROOT / "build/winnow")
    parser.add_argument("--tokens", type=int, default=128 << 10, help="of the long prompt")
    options, model = parser.parse_known_args()
    if not options.winnow.is_file():
        parser.error(f"there is no {options.winnow}; ./run --version builds it")

    blocks = (options.tokens + STREAM_TOKENS) // 64 + 2
    cache = f"--kv-cache-dtype fp8 --num-gpu-blocks-override {blocks} --kv-offloading-size {options.tokens / 4096}"
    model = [*(model or RANK), "--skip-tokenizer-init", *cache.split()]
    token_bytes = json.loads(run(options.winnow, "plan", *model, "--json"))["cache_bytes_per_token"]
    with serve(options.winnow, model) as url:
        time_turns(url, options.tokens, time_host_hit(url, options.tokens, token_bytes))


if __name__ == "__main__":
    main()
