"""One question and one view of its reply for all three protocols, streamed or not, through their makers' clients."""

import json
from dataclasses import dataclass, field

import pytest


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # Of names and arguments.


def _chat(server, stream, question, tools, extra):
    request = dict(model="tiny", messages=[{"role": "user", "content": question}], max_tokens=600, extra_body=extra)
    if tools:
        request["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if stream:
        with server.client.chat.completions.stream(**request) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = server.client.chat.completions.create(**request).choices
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    return Reply(getattr(choice.message, "reasoning", None) or "", choice.message.content or "", calls)


def _messages(server, stream, question, tools, extra):
    request = dict(model="tiny", messages=[{"role": "user", "content": question}], max_tokens=600, extra_body=extra)
    request["tools"] = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools]
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**request)
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    assert (message.stop_reason == "tool_use") == bool(calls)
    return Reply(
        *("".join(getattr(block, key, "") for block in message.content) for key in ("thinking", "text")), calls
    )


def _responses(server, stream, question, tools, extra):
    request = dict(model="tiny", input=question, max_output_tokens=600, extra_body=extra)
    request["tools"] = [{"type": "function", **tool} for tool in tools]
    if stream:
        with server.client.responses.stream(**request) as events:
            response = events.get_final_response()
    else:
        response = server.client.responses.create(**request)
    assert all(item.status == "completed" for item in response.output)
    calls = [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]
    reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
    return Reply(reasoning, response.output_text, calls)


def _asker(protocol, stream):
    def ask(server, question, tools=(), **fields):
        return protocol(server, stream, question, tools, {"temperature": 0} | fields)

    return pytest.param(ask, id=protocol.__name__[1:] + "-streamed" * stream)


in_each_protocol = pytest.mark.parametrize(
    "ask", [_asker(protocol, stream) for protocol in (_chat, _messages, _responses) for stream in (False, True)]
)
