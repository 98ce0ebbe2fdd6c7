"""Mixed traffic on a pipeline with drafts, prefix caching and a starved cache. For a real soak:

WINNOW_SOAK_SECONDS=1200 build/venv/bin/pytest -s tests/server/test_soak.py
"""

import collections
import contextlib
import itertools
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import EXPECTED, MODEL, THREE_DRAFTS, events

PATH = "/v1/completions"
SECONDS = float(os.environ.get("WINNOW_SOAK_SECONDS", "0"))
CLIENTS = 6
STARVED = "-pp 2 --device-ids 0,0 --num-gpu-blocks-override 7 --max-model-len 384 --max-num-batched-tokens 64"
EXTRAS = [{}, {"temperature": 0}, {"frequency_penalty": 1}, {"n": 2}, {"logprobs": 2}, {"guided_regex": "[a-z ]{60}"}]
BAD = [b"{", {"prompt": []}, {"prompt": [1] * 999}, {"prompt": "a", "top_p": 7}, {"prompt": "a", "guided_regex": "("}]


def make_requests(count):
    """Their prompts start alike, in two families."""
    draw = random.Random(0)
    for index, extra in zip(range(count), itertools.cycle(EXTRAS)):
        start = EXPECTED["scored"][draw.choice([-1, -2])]["ids"][: draw.choice([3, 70, 120, 190])]
        fields = {"max_tokens": draw.randint(1, 80), "seed": index, "ignore_eos": True, "return_token_ids": True}
        yield {"prompt": [*start, index]} | fields | extra


def act(server, cases, draw):
    request, expected = draw.choice(cases)
    kind = draw.choice(["plain", "plain", "stream", "stream", "hang-up", "bad"])
    if kind == "plain":
        assert server.json(PATH, request)["choices"] == expected
    elif kind == "stream":
        parts = [part for chunk in server.stream(PATH, request) for part in chunk["choices"]]
        for choice in expected:
            assert "".join(part["text"] for part in parts if part["index"] == choice["index"]) == choice["text"]
    elif kind == "hang-up":
        with contextlib.closing(server.send(PATH, request | {"stream": True})) as connection:
            list(itertools.islice(events(connection.getresponse()), draw.randint(0, 3)))
    else:
        assert server.fetch(PATH, draw.choice(BAD))[0] == 400
    return kind


def resident_megabytes(server):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


def test_every_answer_is_right_and_everything_comes_back(serve, plain_server):
    requests = make_requests(120 if SECONDS else 12)
    cases = [(request, plain_server.json(PATH, request)["choices"]) for request in requests]
    server = serve(MODEL, *THREE_DRAFTS, *STARVED.split())
    done = collections.Counter()
    memory = []
    end = time.monotonic() + SECONDS
    with ThreadPoolExecutor(CLIENTS) as pool:
        while not memory or time.monotonic() < end:
            seeds = range(done.total(), done.total() + 48)
            done.update(pool.map(lambda seed: act(server, cases, random.Random(seed)), seeds))
            server.wait_until_idle()  # With every page back.
            memory.append(resident_megabytes(server))
            time.sleep(min(SECONDS, len(memory) % 3))

    metrics = server.metrics()
    counts = [
        int(metrics[f"{name}_total"]) for name in ("num_preemptions", "prefix_cache_hits", "spec_decode_num_drafts")
    ]
    print(f"\n{dict(done)}; preemptions, cached tokens and rounds: {counts}")
    print(f"Resident MiB: {[round(value) for value in memory[:: len(memory) // 10 + 1]]}, and at last {memory[-1]:.0f}")
    assert min(counts if SECONDS else counts[1:]) > 0
    assert memory[-1] <= 1.05 * max(memory[: len(memory) // 2 + 1])
