"""A bad request gets an error that names its field, and disturbs no other."""

import json
import re
import shutil
import struct

import pytest

import openai
from harness import EXPECTED, MODEL, ROOT, THREE_DRAFTS, events, reasoning_and_content

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = EXPECTED["chats"][0]
VALID = {CHAT: HELLO["request"] | {"temperature": 0}, COMPLETIONS: {"prompt": HELLO["prompt_ids"], "temperature": 0}}
TOOL = {"type": "function", "function": {"name": "f"}}

BAD_ANYWHERE = [
    ("model", 5),
    ("temperature", -1),
    ("temperature", "hot"),
    ("temperature", 1e300),
    ("top_p", 0),
    ("top_k", -2),
    ("top_k", 1.5),
    ("min_p", 2),
    ("repetition_penalty", 0),
    ("presence_penalty", 3),
    ("frequency_penalty", -3),
    ("n", 0),
    ("n", 10**6),
    ("seed", 2**63),
    ("max_tokens", 0),
    ("max_tokens", 2**40),
    ("stop", ""),
    ("stop", [1]),
    ("stop", ["a"] * 129),
    ("stop", ["a" * 4000, "b" * 97]),
    ("stop_token_ids", [5] * 1025),
    ("stop_token_ids", [1024]),
    ("stop_token_ids", 5),
    ("allowed_token_ids", []),
    ("allowed_token_ids", [-1]),
    ("stream", "yes"),
    ("stream_options", True),
    ("ignore_eos", 1),
    ("min_tokens", -1),
    ("min_tokens", 10**6),
    ("bad_words", [""]),
    ("prompt_logprobs", 21),
    ("truncate_prompt_tokens", 0),
    ("truncation_side", "middle"),
    ("thinking_token_budget", -2),
    ("logit_bias", [5]),
    ("logit_bias", {"5x": 1}),
    ("logit_bias", {"5": "1"}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"1000000": 1}),
    ("cache_salt", 5),
    ("cache_salt", "s" * 1025),
    # Not implemented.
    ("best_of", 2),
    ("use_beam_search", True),
]


BAD = [
    *((path, field, {field: value}) for path in VALID for field, value in BAD_ANYWHERE),
    *((COMPLETIONS, "prompt", {"prompt": value}) for value in (None, "", [], [[]], 5, [1024], [1, "a"], ["a", [-1]])),
    (COMPLETIONS, "prompt", {"prompt": [[5]] * 16385}),
    (COMPLETIONS, "n", {"prompt": [[5]] * 17, "n": 1024}),
    (COMPLETIONS, "n", {"prompt": [[5] * 30_000] * 5, "n": 1024}),
    (COMPLETIONS, "logprobs", {"logprobs": 21}),
    (COMPLETIONS, "suffix", {"suffix": "end"}),
    *((CHAT, "messages", {"messages": value}) for value in (None, [], "Hi")),
    (CHAT, "messages[0]", {"messages": ["Hi"]}),
    (CHAT, "messages[0].role", {"messages": [{"content": "Hi"}]}),
    (CHAT, "messages[0].role", {"messages": [{"role": "king", "content": "Hi"}]}),
    (CHAT, "messages[0].content", {"messages": [{"role": "user", "content": 5}]}),
    (CHAT, "messages[0].content[0].type", {"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}),
    (CHAT, "max_completion_tokens", {"max_completion_tokens": 0}),
    (CHAT, "top_logprobs", {"top_logprobs": 2}),
    (CHAT, "top_logprobs", {"logprobs": True, "top_logprobs": 21}),
    (CHAT, "reasoning_effort", {"reasoning_effort": "heroic"}),
    *((CHAT, "chat_template_kwargs", {"chat_template_kwargs": value}) for value in ([], {"messages": []})),
    (CHAT, "continue_final_message", {"continue_final_message": True}),
    (CHAT, "tools[0].function", {"tools": [{"type": "function"}]}),
    (CHAT, "tools[0].function.strict", {"tools": [{"type": "function", "function": {"name": "f", "strict": 1}}]}),
    (CHAT, "tool_choice", {"tool_choice": "required"}),
    (CHAT, "tool_choice", {"tools": [TOOL], "tool_choice": "always"}),
    (CHAT, "tool_choice", {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}),
    (CHAT, "prompt_logprobs", {"prompt_logprobs": 1, "stream": True}),
]

BAD_BODIES = [
    b"",
    b"{",
    b"[]",
    b'{"prompt": "\xff"}',
    b'{"prompt": "\\ud80"}',
    b'{"prompt": "a", "temperature": 1e999}',
    b'{"prompt": "a", "deep": ' + b"[" * 10**6 + b"]" * 10**6 + b', "b": 1, "c": 2, "d": 3}',
    b'{"a":' * 10**5 + b"1" + b"}" * 10**5,
]


def refusal(server, path, body, status=400, kind="BadRequestError"):
    seen, data = server.fetch(path, body)
    assert seen == status, (str(body)[:200], data[:200])
    error = json.loads(data)["error"]
    assert (error["code"], error["type"]) == (status, kind)
    return error


def test_bad_requests_beside_a_running_stream(server):
    request = {"prompt": HELLO["prompt_ids"], "seed": 3, "max_tokens": 600, "ignore_eos": True}
    running = server.send(COMPLETIONS, request | {"stream": True})
    chunks = events(running.getresponse())
    text = next(chunks)["choices"][0]["text"]

    for path, field, change in BAD:
        error = refusal(server, path, VALID[path] | change)
        assert error["param"] == field, error
        assert field in error["message"]
    for body in BAD_BODIES:
        assert refusal(server, COMPLETIONS, body)["param"] == "body"

    text += "".join(chunk["choices"][0]["text"] for chunk in chunks)
    running.close()
    assert text == server.json(COMPLETIONS, request)["choices"][0]["text"]


def test_brackets_in_text_are_not_nesting(server):
    assert server.complete('\\"' + "[{" * 200, max_tokens=1)["usage"]["completion_tokens"] == 1


def test_an_object_may_have_a_million_keys(server):
    """Comparing each key with all before it would take most of an hour."""
    body = VALID[COMPLETIONS] | {"logit_bias": dict.fromkeys(map(str, range(10**6)), 1)}
    assert refusal(server, COMPLETIONS, body)["param"] == "logit_bias"


def test_the_last_of_a_repeated_key_counts(server):
    body = b'{"max_tokens": 1, "prompt": [5], "ignore_eos": true, "max_tokens": 2}'
    assert server.json(COMPLETIONS, body)["usage"]["completion_tokens"] == 2


def test_one_bad_prompt_starts_none(server):
    server.wait_until_idle()
    before = server.metrics()
    refusal(server, COMPLETIONS, {"prompt": [[1, 2], []], "stream": True})
    assert server.metrics() == before


@pytest.mark.parametrize(
    ("path", "change", "field", "output", "prompt"),
    [
        (CHAT, {"max_completion_tokens": 32763}, "max_completion_tokens", 32763, 6),
        (CHAT, {"messages": [{"role": "user", "content": "1" * 40_000}], "max_tokens": 9}, "messages", 9, 40_005),
        (COMPLETIONS, {"prompt": [5] * 32768, "max_tokens": 1, "stream": True}, "prompt", 1, 32768),
    ],
)
def test_overflow_in_the_words_that_agents_look_for(server, path, change, field, output, prompt):
    error = refusal(server, path, VALID[path] | change)
    assert error["param"] == field
    words = rf"maximum context length is 32768 tokens.*requested {output} output tokens.*at least {prompt} input tokens"
    assert re.search(words, error["message"])


@pytest.mark.parametrize("path", VALID)
def test_null_neutral_and_unknown_fields_change_nothing(server, path):
    nulls = {field: None for _, _, change in BAD for field in change} | {"echo": None, "return_token_ids": None}
    neutral = {
        "logit_bias": {},
        "min_tokens": 0,
        "best_of": 1,
        "response_format": {"type": "text"},
        "stop": [],
        "tools": [],
        "tool_choice": "none",
        "top_k": 0.0,
        "user": "me",
        "not_a_field": [1],
    }
    expected = server.json(path, VALID[path])["choices"]
    assert server.json(path, nulls | VALID[path])["choices"] == expected
    assert server.json(path, neutral | VALID[path])["choices"] == expected


def test_unknown_model_route_and_method(server):
    with pytest.raises(openai.NotFoundError, match="`huge` does not exist"):
        server.client.chat.completions.create(model="huge", **HELLO["request"])
    refusal(server, "/v1/embeddings", {}, 404, "NotFoundError")
    refusal(server, COMPLETIONS, None, 405)


def test_a_request_that_fails_in_the_engine_fails_alone(serve, tmp_path):
    """Token 5's embedding is NaN, and so are the logits of any sequence with it."""
    model = shutil.copytree(ROOT / MODEL, tmp_path / "model", copy_function=shutil.copyfile)
    name = "model.embed_tokens.weight"
    shard = model / json.loads((model / "model.safetensors.index.json").read_text())["weight_map"][name]
    with shard.open("r+b") as file:
        (header_bytes,) = struct.unpack("<Q", file.read(8))
        tensor = json.loads(file.read(header_bytes))[name]
        file.seek(8 + header_bytes + tensor["data_offsets"][0] + 5 * tensor["shape"][1] * 2)
        file.write(b"\xc0\x7f")
    server = serve(model, *THREE_DRAFTS)

    request = {"prompt": HELLO["prompt_ids"], "seed": 3, "max_tokens": 200, "ignore_eos": True, "logit_bias": {5: -100}}
    running = server.send(COMPLETIONS, request | {"stream": True})
    chunks = events(running.getresponse())
    text = next(chunks)["choices"][0]["text"]
    refusal(server, COMPLETIONS, {"prompt": [[6], [5]]}, 500, "InternalServerError")
    (event,) = server.stream(COMPLETIONS, {"prompt": [5]})
    assert event["error"]["code"] == 500
    asked = [{"role": "user", "content": server.json("/detokenize", {"tokens": [5]})["prompt"]}]
    _, event = server.named_events("/v1/messages", {"messages": asked, "max_tokens": 9})
    assert (event["type"], event["error"]["type"]) == ("error", "api_error")
    last = server.named_events("/v1/responses", {"input": asked})[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
    text += "".join(chunk["choices"][0]["text"] for chunk in chunks)
    running.close()
    assert text == server.json(COMPLETIONS, request)["choices"][0]["text"]
    assert server.json(CHAT, VALID[CHAT])["choices"][0]["message"]["content"] == reasoning_and_content(HELLO)[1]
    assert server.metrics()['request_success_total{finished_reason="error"}'] == 4
    assert server.fetch("/health")[0] == 200
