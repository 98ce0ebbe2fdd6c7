"""One request's cost is its own: it holds up no other, ends with its client, and has a bound."""

import contextlib
import functools
import json
import os
import select
import signal
from pathlib import Path

import pytest

import greedy_requests as greedy
from greedy_requests import CHAT, PATH, SHORT
from harness import MODEL, SANITIZED, wait_until

ONE_LAYER = ("--hf-overrides", '{"num_hidden_layers": 1}', "--max-num-seqs", "64")
DIGITS = {"prompt": [5], "max_tokens": 40, "guided_regex": "[0-9]{30}", "seed": 1}
LONG_SCHEMA = SHORT | {"guided_json": {"enum": [f"{i:0100}" for i in range(400)]}}
measures_memory = pytest.mark.skipif(SANITIZED, reason="it measures memory")


def unanswered(connections):
    return len(connections) - len(select.select([each.sock for each in connections], [], [], 0)[0])


@functools.cache
def text_of(server, token):
    return server.json("/detokenize", {"tokens": [token]})["prompt"]


def has_background_helper(server):
    with contextlib.suppress(ProcessLookupError):
        return min(os.nice(0) + 10, 19) in (os.getpriority(os.PRIO_PROCESS, pid) for pid in server.helpers())


def is_at_rest(server):
    return "R" not in server.helpers().values()


def test_slow_grammars_hold_up_no_other_request_and_end_with_their_clients(serve):
    server = serve(MODEL)
    with contextlib.ExitStack() as stack:
        slow = [greedy.optional_properties(5000, str(i)) for i in range(20)] + [
            greedy.endless_compile(i) for i in range(20)
        ]
        connections = [stack.enter_context(contextlib.closing(server.send(PATH, each))) for each in slow]
        wait_until(lambda: not is_at_rest(server))
        assert server.complete(**DIGITS)["choices"][0]["text"].isdigit()
        assert unanswered(connections) > len(slow) / 2
        working = {pid for pid, state in server.helpers().items() if state == "R"}
    wait_until(lambda: is_at_rest(server))
    assert working - server.helpers().keys()
    assert server.complete(**LONG_SCHEMA)["choices"]


def kill_helpers(server):
    for pid in server.helpers():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_a_helper_that_is_lost_is_no_fault_of_the_grammar(serve):
    server = serve(MODEL)
    with contextlib.closing(server.send(PATH, LONG_SCHEMA)) as connection:
        wait_until(lambda: kill_helpers(server) or not unanswered([connection]))
        assert connection.getresponse().status == 503
    assert server.fetch(PATH, LONG_SCHEMA)[0] == 200
    kill_helpers(server)
    assert server.fetch(PATH, DIGITS)[0] == 200


def test_a_reply_outlives_the_helpers_that_follow_its_grammar(serve):
    server = serve(MODEL)
    request = DIGITS | {"guided_regex": "([0-9]{3}[a-c]{4}){60}", "max_tokens": 500}
    expected = server.complete(**request)["choices"]
    before = server.metrics()["generation_tokens_total"]
    with contextlib.closing(server.send(PATH, request)) as connection:
        wait_until(lambda: server.metrics()["generation_tokens_total"] > before + 5)
        kill_helpers(server)
        assert json.load(connection.getresponse())["choices"] == expected


def test_slow_masks_hold_up_no_quick_ones(serve):
    server = serve(MODEL, *ONE_LAYER)
    with contextlib.closing(server.send(PATH, greedy.slow_masks() | {"n": 32})) as connection:
        wait_until(lambda: has_background_helper(server))
        assert server.complete(**DIGITS)["choices"][0]["text"].isdigit()
        assert unanswered([connection]) == 1


def test_helpers_get_no_key_and_no_socket_of_the_servers(serve):
    server = serve(MODEL, HF_TOKEN="secret")
    server.complete(**DIGITS)
    helpers = server.helpers()
    assert helpers
    for pid in helpers:
        assert (len(os.listdir(f"/proc/{pid}/fd")), b"secret" in Path(f"/proc/{pid}/environ").read_bytes()) == (
            3,
            False,
        )


def test_a_string_of_200000_characters(serve):
    """The model would take too long to write them, so one token stands for many."""
    server = serve(MODEL, *ONE_LAYER, "--max-model-len", "32K")
    longest = max(range(1000), key=lambda token: len(text_of(server, token)) * text_of(server, token).strip().isalpha())
    tokens = 120_000 // len(text_of(server, longest))
    schema = {"type": "string", "maxLength": 200_000}
    (choice,) = server.complete([5], guided_json=schema, logit_bias={longest: 100}, max_tokens=tokens)["choices"]
    assert (choice["finish_reason"], len(choice["text"]) > 119_000) == ("length", True)


def test_long_prompts_hold_up_no_short_one(server):
    body = greedy.too_long(60)
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(server.send(CHAT, body))) for _ in range(4)]
        assert server.complete("What time is it? " * 10_000, max_tokens=1, truncate_prompt_tokens=8)["choices"]
        assert b"maximum context length" in connections[-1].getresponse().read()


@measures_memory
def test_a_prompt_that_cannot_fit_is_not_tokenized_whole(serve):
    server = serve(MODEL, "--max-model-len", "4K")
    before = server.memory()
    status, reply = server.fetch(PATH, {"prompt": "a" * 60_000_000})
    assert (status, b"maximum context length" in reply) == (400, True)
    assert server.memory() - before < 400


def test_a_hang_up_ends_the_work_on_a_large_body(serve):
    server = serve(MODEL)
    with contextlib.closing(server.send("/tokenize", {"prompt": "a" * 30_000_000})):
        pass
    assert server.fetch(PATH, json.dumps(SHORT).ljust(10_000_000).encode())[0] == 200  # It waits for the same thread.
    assert SANITIZED or server.memory() < 700  # To go through with it takes 1,200.


@measures_memory
@pytest.mark.parametrize(("choices", "tokens", "stream"), [(1024, 12, False), (1, 4000, False), (256, 40, True)])
def test_logprobs_are_held_compactly(serve, choices, tokens, stream):
    server = serve(MODEL, *ONE_LAYER, "--max-model-len", "4096", "--num-gpu-blocks-override", "64")
    request = greedy.many_logprobs(choices, tokens) | {"stream": stream}
    server.json(CHAT, request | {"stream": False, "logprobs": False, "top_logprobs": 0})  # Touches the KV cache.
    before = server.memory()
    with contextlib.closing(server.send(CHAT, request)) as connection:
        response = connection.getresponse()
        server.wait_until_idle()  # A stream piles up meanwhile.
        body = response.read()
    assert body.count(b'"top_logprobs"') == choices * tokens
    assert stream or len(json.loads(body)["choices"]) == choices
    assert (server.memory() - before) * 1024 < 2 * choices * tokens


@measures_memory
def test_choices_share_their_rules(serve):
    server = serve(MODEL, "--max-num-seqs", "1")
    before = server.memory()
    with contextlib.closing(server.send(PATH, greedy.many_rules(16_000) | {"min_tokens": 1})):
        wait_until(lambda: server.metrics()["num_requests_waiting"] > 15_000)
        assert server.memory() - before < 80


@measures_memory
def test_a_reply_past_the_limit_is_refused(serve):
    server = serve(MODEL, *ONE_LAYER, "--max-logprobs", "1000")
    status, reply = server.fetch(CHAT, greedy.many_logprobs(1024, 100) | {"top_logprobs": 1000})
    assert (status, b"Over 256 MiB" in reply) == (400, True), reply[:200]
    server.wait_until_idle()


def test_references_in_tools_that_multiply_are_refused(server):
    wide = {"$defs": {"a": {"enum": list(range(20_000))}}}
    parameters = wide | {"properties": {f"p{i}": {"$ref": "#/$defs/a"} for i in range(5000)}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    request = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "truncate_prompt_tokens": 8}
    status, reply = server.fetch(CHAT, request)
    assert (status, b"following their references" in reply) == (400, True), reply[:200]


def test_a_reply_that_is_not_read_leaves_the_queue(serve):
    server = serve(MODEL, *ONE_LAYER)
    with contextlib.closing(server.send(PATH, SHORT | {"prompt": [[5]] * 16, "n": 1024, "logprobs": 20})) as connection:
        assert connection.getresponse().status == 200
        assert server.fetch(PATH, SHORT)[0] == 200


@measures_memory
def test_a_waiting_request_keeps_little_of_its_body(serve):
    server = serve(MODEL, "--max-num-seqs", "1")
    before = server.memory("VmRSS")
    repeated = {"input": "Hi", "ignore_eos": True, "metadata": {"a": [{}] * 250_000}}
    truncated = {"prompt": "1~" * 500_000, "truncate_prompt_tokens": 8}
    with contextlib.ExitStack() as stack:
        for count, request in enumerate([("/v1/responses", repeated), (PATH, truncated)] * 20):
            stack.enter_context(contextlib.closing(server.send(*request)))
            wait_until(lambda waiting=count: server.metrics()["num_requests_waiting"] == waiting)
        assert server.memory("VmRSS") - before < 150


@measures_memory
def test_tokenizing_takes_at_most_50_times_the_body(serve):
    server = serve(MODEL)
    before = server.memory()
    assert server.json("/tokenize", {"prompt": "1~" * 2**20, "return_token_strs": True})["token_strs"][-1] == "~"
    assert server.memory() - before < 50 * 2
