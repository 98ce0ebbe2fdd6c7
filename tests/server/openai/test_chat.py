"""/v1/chat/completions, against transformers' answers."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import EXPECTED, MODEL, reasoning_and_content

CHATS = EXPECTED["chats"]
HELLO = CHATS[0]


def ask(server, chat, **options):
    fields = chat["request"] | {"return_token_ids": True}
    messages = fields.pop("messages")
    return server.client.chat.completions.create(
        model="tiny", messages=messages, temperature=0, extra_body=fields, **options
    )


def finish_reason(chat):
    return "tool_calls" if "tools" in chat["request"] else "stop"


def prompt_of(server, messages, **fields):
    ids = server.chat(messages, max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"]
    return server.complete(ids, echo=True, max_tokens=0)["choices"][0]["text"]


@pytest.mark.parametrize("chat", CHATS, ids=range(len(CHATS)))
def test_expected_answer(server, chat):
    reply = ask(server, chat)
    (choice,) = reply.choices
    assert (reply.object, reply.model) == ("chat.completion", "tiny")
    assert reply.prompt_token_ids == chat["prompt_ids"]
    assert choice.token_ids == chat["output_ids"]
    reasoning, content = (text or None for text in reasoning_and_content(chat))
    assert (choice.message.role, choice.message.reasoning, choice.message.content) == ("assistant", reasoning, content)
    assert (choice.finish_reason, choice.stop_reason, choice.logprobs) == (finish_reason(chat), None, None)
    prompt, output = len(chat["prompt_ids"]), len(chat["output_ids"])
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, output, prompt + output)


def test_expected_answers_streamed_side_by_side(serve):
    # Beside other requests, an adaptive depth follows the clock and may fall to nothing.
    pinned = ("--spec.num_speculative_tokens", "3", "--spec.adaptive", "false")
    server = serve(MODEL, "--served-model-name", "tiny", *pinned)

    def stream(chat):
        return list(ask(server, chat, stream=True, stream_options={"include_usage": True}))

    with ThreadPoolExecutor(len(CHATS)) as pool:
        streams = list(pool.map(stream, CHATS))
    assert len({chunks[0].id for chunks in streams}) == len(CHATS)
    for chat, chunks in zip(CHATS, streams, strict=True):
        opening, *middle, last = chunks
        assert {(chunk.id, chunk.object) for chunk in chunks} == {(opening.id, "chat.completion.chunk")}
        assert (opening.choices[0].delta.role, opening.choices[0].delta.content) == ("assistant", "")
        assert opening.prompt_token_ids == chat["prompt_ids"]
        choices = [chunk.choices[0] for chunk in middle]
        for key, text in zip(("reasoning", "content"), reasoning_and_content(chat), strict=True):
            assert "".join(getattr(choice.delta, key, None) or "" for choice in choices) == text
        assert [token for choice in choices for token in choice.token_ids] == chat["output_ids"]
        assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + [finish_reason(chat)]
        assert len(choices) < len(chat["output_ids"]), "accepted drafts share a chunk"
        assert (last.choices, last.usage.completion_tokens) == ([], len(chat["output_ids"]))


def test_usage_in_a_stream_is_as_asked(server):
    request = HELLO["request"] | {"temperature": 0, "return_token_ids": True}
    assert not any("usage" in chunk for chunk in server.stream("/v1/chat/completions", request))

    request["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    _, *chunks, last = server.stream("/v1/chat/completions", request)
    count = 0
    for chunk in chunks:
        count += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"] == {"prompt_tokens": 6, "completion_tokens": count, "total_tokens": 6 + count}
    assert last["usage"] == chunks[-1]["usage"]


def test_logprobs(server):
    content = ask(server, HELLO, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert bytes(byte for entry in content for byte in entry.bytes).decode() == HELLO["text"] + "<|user|>"
    for entry in content:
        top = [alternative.logprob for alternative in entry.top_logprobs]
        assert (len(top), top) == (3, sorted(top, reverse=True))
        assert (entry.top_logprobs[0].token, top[0]) == (entry.token, entry.logprob)
        assert 0.5 < sum(map(math.exp, top)) < 1.001

    chunks = list(ask(server, HELLO, logprobs=True, top_logprobs=3, stream=True))
    assert [entry for chunk in chunks[1:] for entry in chunk.choices[0].logprobs.content] == content
    assert ask(server, HELLO, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_max_completion_tokens_beats_max_tokens(server):
    for limits, length in ({"max_tokens": 7}, 7), ({"max_tokens": 7, "max_completion_tokens": 3}, 3):
        (choice,) = ask(server, HELLO, **limits).choices
        assert (choice.token_ids, choice.finish_reason) == (HELLO["output_ids"][:length], "length")


def test_choices_are_independent_and_stream_as_they_come_whole(server):
    request = {"messages": [{"role": "user", "content": "Tell me a story about a fox."}], "n": 3, "seed": 5}
    reply = server.json("/v1/chat/completions", request | {"max_tokens": 40})
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert len(set(texts)) == 3

    streamed, roles = ["", "", ""], []
    for chunk in server.stream("/v1/chat/completions", request | {"max_tokens": 40}):
        (choice,) = chunk["choices"]
        streamed[choice["index"]] += choice["delta"].get("content", "")
        roles += [choice["index"]] if "role" in choice["delta"] else []
    assert (streamed, sorted(roles)) == (texts, [0, 1, 2])


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "<|assistant|><think>"),
        ({"add_generation_prompt": False}, ""),
        ({"reasoning_effort": "high"}, "<|assistant|><think>"),
        ({"reasoning_effort": "none"}, "<|assistant|><think></think>"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "<|assistant|><think>"),
    ],
)
def test_end_of_the_prompt(server, fields, ending):
    assert prompt_of(server, "Hi", **fields) == "[gMASK]<sop><|user|>Hi" + ending


def test_a_final_message_is_continued(server):
    messages = [{"role": "user", "content": "Repeat: elk duck hen"}, {"role": "assistant", "content": "elk"}]
    fields = dict(continue_final_message=True, add_generation_prompt=False)
    assert prompt_of(server, messages, **fields).endswith("hen<|assistant|><think></think>elk")
    assert server.chat(messages, temperature=0, **fields)["choices"][0]["message"]["content"] == " duck hen"


def test_history_reaches_the_template_in_its_own_terms(server):
    calls = [
        {
            "id": "1",
            "type": "function",
            "function": {"name": "get_weather", "arguments": '{"days": 3, "city": "北京"}'},
        },
        {"id": "2", "type": "function", "function": {"name": "get_time", "arguments": ""}},
    ]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Weather"}, {"type": "text", "text": "?"}]},
        {"role": "assistant", "content": None, "reasoning": "New.", "reasoning_content": "Old.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    assert prompt_of(server, messages) == (
        "[gMASK]<sop><|system|>Be brief.<|user|>Weather?<|assistant|><think>New.</think>"
        "<tool_call>get_weather<arg_key>days</arg_key><arg_value>3</arg_value>"
        "<arg_key>city</arg_key><arg_value>北京</arg_value></tool_call><tool_call>get_time</tool_call>"
        "<|observation|><tool_response>Rain</tool_response><|assistant|><think>"
    )


def test_a_template_of_ones_own(serve, tmp_path):
    template = tmp_path / "own template.jinja"
    template.write_text(
        "{% if refuse %}{{ raise_exception('Not today') }}{% endif %}"
        "{{ a }},{{ b }},{{ reasoning_effort }},{{ messages[0].content + '!' }}"
    )
    server = serve(MODEL, "--chat-template", template, "--default-chat-template-kwargs", '{"a": 1, "b": 2}')
    parts = [{"role": "user", "content": [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]}]
    assert prompt_of(server, parts, reasoning_effort="low", chat_template_kwargs={"b": 3}) == "1,3,low,x\ny!"
    assert prompt_of(server, [{"role": "user", "content": None}]) == "1,2,,!"

    status, body = server.fetch("/v1/chat/completions", {"messages": parts, "chat_template_kwargs": {"refuse": True}})
    assert status == 400
    assert "Not today" in json.loads(body)["error"]["message"]
