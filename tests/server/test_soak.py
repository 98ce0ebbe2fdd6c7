"""Mixed traffic on a pipeline with drafts, priorities and a starved two-tier cache; then abuse. For a real soak:

WINNOW_SOAK_SECONDS=1200 build/venv/bin/pytest -s tests/server/test_soak.py

No step has over 256 rows, so a GPU too must give the very tokens and logprobs of a plain server.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import resource
import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import greedy_requests as greedy
from harness import ENDLESS, EXPECTED, MODEL, SANITIZED, THREE_DRAFTS, ServerOnPipe, events, pause
from plans import on_gpu

PATH, CHAT = "/v1/completions", "/v1/chat/completions"
SECONDS = float(os.environ.get("WINNOW_SOAK_SECONDS", "0"))
CLIENTS, ROUND, CROWD, ROUNDS_BETWEEN_CROWDS = 6, 48, 1024, 20
CONTEXT = 384
STARVED = f"-pp 2 --device-ids 0,0 --num-gpu-blocks-override 7 --max-model-len {CONTEXT} --max-num-batched-tokens 64"
STARVED += " --scheduling-policy priority"
HOST_TIERS = {"tiny": "--kv-offloading-size 0.004", "flash": "--kv-offloading-size 0.008 --num-state-snapshots 4"}
EXTRAS = [{}, {"temperature": 0}, {"frequency_penalty": 1}, {"n": 2}, {"logprobs": 2}, {"guided_regex": "[a-z ]{60}"}]
BAD = [b"{", {"prompt": []}, {"prompt": [1] * 999}, {"prompt": "a", "top_p": 7}, {"prompt": "a", "guided_regex": "("}]
CHATS = [chat for chat in EXPECTED["chats"] if len(chat["prompt_ids"] + chat["output_ids"]) < CONTEXT]
CROWDS_REQUEST = {"prompt": ENDLESS["prompt"], "max_tokens": 3, "temperature": 0}
COUNTERS = ("prefix_cache_hits_total", "external_prefix_cache_hits_total", "spec_decode_num_accepted_tokens_total")
COUNTERS += ("num_preemptions_total",)


def make_requests(count):
    """Their prompts start alike, in two families."""
    draw = random.Random(0)
    for index, extra in zip(range(count), itertools.cycle(EXTRAS)):
        start = EXPECTED["scored"][draw.choice([-1, -2])]["ids"][: draw.choice([3, 70, 120, 190])]
        fields = {"max_tokens": draw.randint(1, 80), "seed": index, "ignore_eos": True, "return_token_ids": True}
        yield {"prompt": [*start, index]} | fields | extra


def greedy_answer(server, chat):
    request = chat["request"] | {"temperature": 0, "return_token_ids": True, "max_tokens": len(chat["output_ids"])}
    return server.json(CHAT, request)["choices"][0]["token_ids"]


def act(server, cases, chats, draw):
    request, expected = draw.choice(cases)
    request = request | {"priority": draw.randint(-1, 1)}
    kind = draw.choice(["plain", "plain", "stream", "stream", "chat", "hang-up", "early hang-up", "bad"])
    if kind == "plain":
        assert server.json(PATH, request)["choices"] == expected
    elif kind == "stream":
        parts = [part for chunk in server.stream(PATH, request) for part in chunk["choices"]]
        for choice in expected:
            assert "".join(part["text"] for part in parts if part["index"] == choice["index"]) == choice["text"]
    elif kind == "chat":
        chat, answer = draw.choice(chats)
        assert greedy_answer(server, chat) == answer
    elif kind == "hang-up":
        with contextlib.closing(server.send(PATH, request | {"stream": True})) as connection:
            list(itertools.islice(events(connection.getresponse()), draw.randint(0, 3)))
    elif kind == "early hang-up":
        with contextlib.closing(server.send(PATH, request)):
            time.sleep(draw.uniform(0, 0.02))
    else:
        assert server.fetch(PATH, draw.choice(BAD))[0] == 400
    return kind


def serve_a_crowd(server, answer):
    """They queue behind a very long request, so that all are open before the first ends."""
    request = CROWDS_REQUEST | {"stream": True}
    with contextlib.ExitStack() as stack:
        blocker = server.send(PATH, ENDLESS | {"max_tokens": 370, "n": 1024, "stream": True})
        with contextlib.closing(blocker), blocker.getresponse():
            connections = [stack.enter_context(contextlib.closing(server.send(PATH, request))) for _ in range(CROWD)]
            streams = [connection.getresponse() for connection in connections]
            assert server.metrics()["num_requests_waiting"] > CROWD
        for stream in streams:
            assert "".join(chunk["choices"][0]["text"] for chunk in events(stream)) == answer


def measure_memory(server):
    """In MiB. The GPUs' includes that of other programs."""
    _, resident, of_files, *_ = map(int, Path(f"/proc/{server.process.pid}/statm").read_text().split())
    memory = {"Host": (resident - of_files) * resource.getpagesize() / 2**20}
    if SECONDS and on_gpu():
        used = subprocess.check_output(["nvidia-smi", "--query-gpu=memory.used", "--format=csv"], text=True)
        memory["GPU"] = sum(map(int, re.findall(r"(\d+) MiB", used)))
    return memory


@pytest.mark.parametrize("name", HOST_TIERS)
def test_every_answer_is_right_and_everything_comes_back(serve, flash, name):
    model = flash if name == "flash" else MODEL
    # On a GPU, larger steps round differently.
    plain_server = serve(model, "--max-num-seqs", "1", "--no-enable-prefix-caching", "--max-num-batched-tokens", "256")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    requests = make_requests(120 if SECONDS else 12)
    cases = [(request, plain_server.json(PATH, request)["choices"]) for request in requests]
    chats = [(chat, greedy_answer(plain_server, chat)) for chat in CHATS]
    crowds_answer = plain_server.json(PATH, CROWDS_REQUEST)["choices"][0]["text"]
    server = serve(model, *THREE_DRAFTS, *STARVED.split(), *HOST_TIERS[name].split())
    done = collections.Counter()
    samples = []
    end = time.monotonic() + SECONDS
    with ThreadPoolExecutor(CLIENTS) as pool:
        while not samples or time.monotonic() < end:
            seeds = range(len(samples) * ROUND, (len(samples) + 1) * ROUND)
            done.update(pool.map(lambda seed: act(server, cases, chats, random.Random(seed)), seeds))
            if len(samples) % ROUNDS_BETWEEN_CROWDS == 0:
                serve_a_crowd(server, crowds_answer)
                done[f"crowd of {CROWD}"] += 1
            server.wait_until_idle()  # With every page back.
            time.sleep(min(SECONDS, 0.5 + len(samples) % 2))
            samples.append(measure_memory(server))

    for token in (7, 8, 7):  # The second evicts the first to host memory, which a short soak may not have used.
        request = CROWDS_REQUEST | {"prompt": [token] * 300}
        assert server.json(PATH, request)["choices"] == plain_server.json(PATH, request)["choices"]
    metrics = server.metrics()
    counts = {counter: int(metrics[counter]) for counter in COUNTERS}
    print(f"\n{len(samples)} rounds: {dict(done)}\n{counts}")
    histories = {place: [sample[place] for sample in samples] for place in samples[0]}
    for place, history in histories.items():
        print(f"{place} MiB: {[round(each) for each in history[:: len(history) // 10 + 1]]}, at last {history[-1]:.0f}")
    assert metrics['request_success_total{finished_reason="error"}'] == 0
    assert all(counts[counter] > 0 for counter in (COUNTERS if SECONDS else COUNTERS[:-1]))
    assert all(history[-1] <= 1.05 * max(history[: len(history) // 2 + 1]) for history in histories.values())


MAX_MIB, MAX_HELPER_MIB, MAX_SECONDS = 1536, 1100, {"health": 1, "plain": 10, "grammar": 15}
SCALE = 1 if SECONDS else 16  # Outside a real soak, the large requests are so many times smaller.


def hang_up(server, path, bodies, seconds):
    with contextlib.ExitStack() as stack:
        for body in bodies:
            stack.enter_context(contextlib.closing(server.send(path, body)))
        time.sleep(seconds)


def read_late(server):
    with contextlib.closing(server.send(CHAT, greedy.many_logprobs(256 // SCALE, 60) | {"stream": True})) as connection:
        response = connection.getresponse()
        time.sleep(16 / SCALE)
        assert response.read().endswith(b"data: [DONE]\n\n")


def visit(server):
    with server.socket() as connection:
        connection.sendall(b"GET /v1/models HTTP/1.0\r\nOrigin: https://a.example\r\n\r\n")
        assert b" 403 " in connection.recv(20)


def expect(status, server, path, body):
    assert server.fetch(path, body)[0] == status


ABUSES = {
    "large schemas": lambda server, i: hang_up(
        server, PATH, [greedy.optional_properties(5000, f"{i}.{j}") for j in range(4)], 2
    ),
    "endless grammars": lambda server, i: hang_up(
        server, PATH, [greedy.endless_compile(f"{i}{j}") for j in range(4)], 3
    ),
    "slow masks": lambda server, i: hang_up(server, PATH, [greedy.slow_masks(i) | {"n": 4}], 32 / SCALE),
    "long prompts": lambda server, _: hang_up(server, CHAT, [greedy.too_long(48 // SCALE)] * 4, 1),
    "a long prompt": lambda server, _: expect(400, server, CHAT, greedy.too_long(16 // SCALE)),
    "logprobs": lambda server, _: expect(200, server, CHAT, greedy.many_logprobs(1024 // SCALE, 20)),
    "rules": lambda server, _: expect(200, server, PATH, greedy.many_rules(4000 // SCALE) | {"max_tokens": 1}),
    "a late reader": lambda server, _: read_late(server),
    "a website": lambda server, _: visit(server),
    "the log": lambda server, i: server.write_to_log(i),
}


def test_no_abuse_takes_the_server_down():
    """Only a real soak holds it to the bounds on time."""
    probes = {"health": ("/health",), "plain": (PATH, greedy.SHORT | {"seed": 1})}
    probes["grammar"] = PATH, greedy.SHORT | {"max_tokens": 4, "guided_regex": "[0-9]+", "seed": 1}
    flags = '-tp 2 --device-ids 0,0 --max-num-seqs 2048 --max-model-len 1K --hf-overrides {"num_hidden_layers":1}'
    done, times, helper_mib = collections.Counter(), collections.defaultdict(list), 0
    over = threading.Event()

    def keep_up(name):
        while not done[name] or not over.wait(1):
            ABUSES[name](server, done[name])
            done[name] += 1

    def answer(name):
        status, body = server.fetch(*probes[name])
        return status, body and json.loads(body)["choices"]

    with ServerOnPipe(MODEL, *flags.split()) as server, ThreadPoolExecutor(len(ABUSES)) as pool:
        expected = {name: answer(name) for name in probes}
        abusers = [pool.submit(keep_up, name) for name in ABUSES]
        end = time.monotonic() + SECONDS
        try:
            for turn in itertools.count():
                for name in probes:
                    start = time.monotonic()
                    assert answer(name) == expected[name]
                    times[name].append(time.monotonic() - start)
                for pid in server.helpers():
                    with contextlib.suppress(OSError):
                        helper_mib = max(helper_mib, int(Path(f"/proc/{pid}/statm").read_text().split()[1]) / 256)
                if turn % 50 == 1:
                    pause(1, server)
                if any(each.done() for each in abusers) or (time.monotonic() > end and len(+done) == len(ABUSES)):
                    break
                time.sleep(0.1)
        finally:
            over.set()
        for each in abusers:
            each.result()
        server.wait_until_idle()
        print(f"\n{dict(done)}\nPeak MiB: {server.memory():.0f}, and {helper_mib:.0f} in a helper")
        for name, seconds in times.items():
            print(
                f"{name}: {len(seconds)} times, median {statistics.median(seconds):.3f} s, longest {max(seconds):.3f} s"
            )
        assert SANITIZED or (server.memory() < MAX_MIB and helper_mib < MAX_HELPER_MIB)
        assert not SECONDS or all(max(times[name]) < bound for name, bound in MAX_SECONDS.items())
