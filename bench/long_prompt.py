#!/usr/bin/env python3
"""Times a running server's /tokenize on about a million tokens, and the longest gap that this causes in a stream.

Usage: bench/long_prompt.py [URL]
"""

import itertools
import json
import sys
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TOKENS = 1_000_000


def post(url: str, body: dict[str, Any]) -> HTTPResponse:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    response: HTTPResponse = urllib.request.urlopen(request)
    return response


def tokenize(url: str, text: str) -> tuple[int, float]:
    start = time.perf_counter()
    with post(f"{url}/tokenize", {"prompt": text}) as response:
        reply = response.read()
    seconds = time.perf_counter() - start
    return json.loads(reply)["count"], seconds


def longest_gap(times: list[float]) -> float:
    return max(later - earlier for earlier, later in itertools.pairwise(times)) * 1e3


def main() -> None:
    url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
    paths = sorted([*ROOT.glob("src/**/*.cc"), *ROOT.glob("docs/*.md")])  # What a coding agent sends.
    sample = "".join(path.read_text(encoding="utf-8") for path in paths)
    length = len(sample) * TOKENS // tokenize(url, sample)[0]
    text = (sample * (length // len(sample) + 1))[:length]

    endless = {"prompt": "Hello", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with post(f"{url}/v1/completions", endless) as stream, ProcessPoolExecutor(1) as pool:
        arrivals = (time.perf_counter() for line in stream if line.strip())
        before = list(itertools.islice(arrivals, 100))
        work = pool.submit(tokenize, url, text)
        during = [before[-1], *itertools.takewhile(lambda _: not work.done(), arrivals), time.perf_counter()]
        count, seconds = work.result()
    print(f"{count} tokens of {len(text) / 1e6:.1f} MB in {seconds:.2f} s")
    print(
        f"The stream's longest gap was {longest_gap(before):.1f} ms before, and {longest_gap(during):.1f} ms meanwhile"
    )


if __name__ == "__main__":
    main()
