"""An agent gets past a full context, and is not left in silence while it waits."""

import re

import pytest

import anthropic
import openai
from harness import ENDLESS, MODEL, Server

SUM = [{"role": "user", "content": "Gus has 48 shells. Gus finds 29 more. How many shells does Gus have now?"}]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Server(
        tmp_path_factory.mktemp("server"), MODEL, "--max-model-len", "128", "--served-model-name", "*"
    ) as server:
        yield server


def test_any_name_is_taken(small):
    assert [model.id for model in small.client.models.list()] == [MODEL]
    assert small.chat("Hello", model="claude-haiku", max_tokens=1)["model"] == MODEL


def test_the_limit_on_output_is_cut_to_what_fits(small):
    message = small.json("/v1/messages", {"messages": SUM, "max_tokens": 32_000, "temperature": 0})
    assert message["content"][-1]["text"] == "The answer is 77."
    response = small.json("/v1/responses", {"input": SUM, "max_output_tokens": 32_000, "ignore_eos": True})
    assert (response["status"], response["usage"]["total_tokens"]) == ("incomplete", 128)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_gets_each_protocols_words(small, stream):
    request = dict(model="any", messages=[{"role": "user", "content": "1" * 123}], max_tokens=9, stream=stream)
    todays = "maximum context length is 128 tokens.*requested 9 output tokens.*at least 128 input tokens"
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: 128 tokens > 127 maximum.*{todays}"):
        small.anthropic.messages.create(**request)
    with pytest.raises(openai.BadRequestError, match=f"{todays}.*context_length_exceeded"):
        small.client.chat.completions.create(**request)
    with pytest.raises(openai.BadRequestError, match=todays) as refusal:
        small.client.responses.create(model="any", input="1" * 123, max_output_tokens=9, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_streams_open_at_once_and_are_kept_alive_in_the_queue(serve):
    server = serve(MODEL, "--max-num-seqs", "1", "--sse-keep-alive-interval", "1")
    ahead = server.send("/v1/completions", ENDLESS | {"n": 1000, "stream": True})
    ahead.getresponse().readline()
    request = {"messages": SUM, "input": SUM, "max_tokens": 50, "temperature": 0, "stream": True}
    starts = {
        "/v1/messages": ["event: message_start", "event: ping"],
        "/v1/responses": ["event: response.created", *["event: response.in_progress"] * 2],
        "/v1/chat/completions": [": keep-alive"],
    }
    waiting = {path: server.send(path, request) for path in starts}
    replies = {path: connection.getresponse() for path, connection in waiting.items()}
    for path, start in starts.items():
        lines = (line.decode().strip() for line in replies[path] if line.strip() and not line.startswith(b"data:"))
        assert [next(lines) for _ in start] == start
    ahead.close()
    for path, reply in replies.items():
        assert re.search(r"message_stop|response\.completed|\[DONE\]", reply.read().decode())
        waiting[path].close()
