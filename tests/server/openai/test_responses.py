"""/v1/responses, through OpenAI's client."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import openai
from harness import EXPECTED, MODEL, ROOT, reasoning_and_content, showing_template

RESPONSES = "/v1/responses"
HELLO, WEATHER, LOCKER = EXPECTED["chats"][0], EXPECTED["chats"][-3], EXPECTED["chats"][-1]
TOOLS = [{"type": "function", **tool["function"]} for tool in WEATHER["request"]["tools"]]
QUESTION = WEATHER["request"]["messages"]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def ask(server, stream, given, **fields):
    if not stream:
        return server.client.responses.create(model="tiny", input=given, temperature=0, **fields)
    with server.client.responses.stream(model="tiny", input=given, temperature=0, **fields) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_tool_loop(server, stream):
    rounds = server.metrics()["spec_decode_num_drafts_total"]
    asked = ask(server, stream, QUESTION, tools=TOOLS)
    thought, *calls = asked.output
    assert (asked.status, thought.content[0].text) == ("completed", "I need a tool for this.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("get_weather", {"city": "上海", "days": 7}),
        ("get_weather", {"city": "Quito", "days": 7}),
    ]
    usage = asked.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(WEATHER["prompt_ids"]), len(WEATHER["output_ids"]))
    assert usage.output_tokens_details.reasoning_tokens == WEATHER["output_ids"].index(1008) + 1

    skies = zip(calls, ["snowy", "sunny"], strict=True)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": sky} for call, sky in skies]
    answer = ask(server, stream, [*QUESTION, *asked.output, *reversed(results)], tools=TOOLS)
    assert answer.output_text == "It will be snowy in 上海. It will be sunny in Quito."
    assert server.metrics()["spec_decode_num_drafts_total"] > rounds


def without_ids(response):
    return [{key: value for key, value in item.items() if not key.endswith("id")} for item in response["output"]]


@pytest.mark.parametrize(
    ("asked", "kinds"),
    [
        ({"input": "Hello"}, ["reasoning_text", "output_text"]),
        ({"input": QUESTION, "tools": TOOLS}, ["reasoning_text", *["function_call_arguments"] * 2]),
    ],
)
def test_events_come_in_order_and_add_up_to_the_plain_reply(server, asked, kinds):
    plain = server.json(RESPONSES, asked | {"temperature": 0})
    Response.model_validate(plain)
    events = server.named_events(RESPONSES, asked | {"temperature": 0})
    for number, event in enumerate(events):
        assert EVENT.validate_python(event).sequence_number == number
    assert without_ids(events[-1]["response"]) == without_ids(plain)
    assert [event["type"] for event in events if "output_index" not in event] == [
        f"response.{name}" for name in ("created", "in_progress", "completed")
    ]
    for index, (kind, item) in enumerate(zip(kinds, plain["output"], strict=True)):
        own = [event for event in events if event.get("output_index") == index]
        steps = [f"{kind}.delta", f"{kind}.done"]
        steps = ["content_part.added", *steps, "content_part.done"] if "content" in item else steps
        assert list(dict.fromkeys(event["type"] for event in own)) == [
            f"response.{name}" for name in ("output_item.added", *steps, "output_item.done")
        ]
        whole = item["content"][0]["text"] if "content" in item else item["arguments"]
        assert "".join(event.get("delta", "") for event in own) == whole


def test_a_reply_that_is_cut_off_is_incomplete(server):
    limit = WEATHER["output_ids"].index(1015) + 1
    last = server.named_events(RESPONSES, {"input": QUESTION, "tools": TOOLS, "max_output_tokens": limit, "top_k": 1})[
        -1
    ]
    response = EVENT.validate_python(last).response
    assert (last["type"], response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_effort_and_format(server):
    class Answer(pydantic.BaseModel):
        sunny: bool

    parsed = server.client.responses.parse(
        model="tiny", input="Hello", text_format=Answer, reasoning={"effort": "none"}, temperature=0
    )
    assert [item.type for item in parsed.output] == ["message"]
    assert isinstance(parsed.output_parsed, Answer)
    assert ask(server, False, "Hello").output_text == reasoning_and_content(HELLO)[1]


def test_truncation_keeps_room_for_the_output(serve):
    server = serve(MODEL, "--max-model-len", "64")
    request = {"input": "1" * 100, "max_output_tokens": 4}
    status, body = server.fetch(RESPONSES, request)
    assert (status, json.loads(body)["error"]["param"]) == (400, "input")
    assert server.json(RESPONSES, request | {"truncation": "auto"})["usage"]["input_tokens"] == 60
    greedy = request | {"truncation": "auto", "max_output_tokens": 1000}
    assert server.json(RESPONSES, greedy)["usage"]["input_tokens"] == 32


def test_custom_and_namespaced_tools_are_called_in_their_own_form(server):
    def forced(tools, **choice):
        request = {"input": LOCKER["request"]["messages"], "tools": tools, "tool_choice": choice, "temperature": 0}
        events = server.named_events(RESPONSES, request | {"max_output_tokens": 200})
        return [EVENT.validate_python(event) for event in events]

    *_, done, _, last = forced([{"type": "custom", "name": "open_locker"}], type="custom", name="open_locker")
    call = last.response.output[-1]
    assert (call.type, call.name, call.status) == ("custom_tool_call", "open_locker", "completed")
    assert done.input == call.input != ""

    space = {"type": "namespace", "name": "clock", "description": "", "tools": TOOLS}
    call = forced([space], type="function", name="get_time", namespace="clock")[-1].response.output[-1]
    assert (call.type, call.namespace, call.name, call.arguments) == ("function_call", "clock", "get_time", "{}")


def test_the_prompt_of_what_codex_replays(serve):
    server = serve(MODEL, "--chat-template", showing_template(ROOT / MODEL / "chat_template.jinja"))
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        {"role": "user", "content": [{"type": "input_text", "text": text} for text in ("Fix", "it.")]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "content": None},
        {"type": "message", "role": "assistant", "content": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+1"},
        {"type": "function_call", "call_id": "b", "namespace": "clock", "name": "now", "arguments": ""},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "noon"}]},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "done"},
    ]
    tools = [{"type": "web_search"}, {"type": "custom", "name": "patch", "format": {"type": "text"}}]
    request = {"instructions": "Be brief.", "input": items, "tools": tools, "include": ["reasoning.encrypted_content"]}
    assert server.shown_prompt(RESPONSES, request) == (
        '[gMASK]<sop><|system|>Tools:\n{"name": "patch", "parameters": {"type": "object", "properties": '
        '{"input": {"type": "string"}}, "required": ["input"]}}'
        "<|system|>Be brief.<|system|>Be kind.<|user|>Fix\nit.<|assistant|><think>Hm</think>Wait."
        "<tool_call>patch<arg_key>input</arg_key><arg_value>+1</arg_value></tool_call><tool_call>clock__now</tool_call>"
        "<|observation|><tool_response>done</tool_response><tool_response>noon</tool_response><|assistant|><think>"
    )


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "hologram"}]}]}, "input[0].content[0].type"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "any"}}}}, "text.format.schema"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "a"}}, "prompt"),
    ],
)
def test_errors_name_this_protocols_fields(server, change, field):
    status, body = server.fetch(RESPONSES, {"input": "Hello"} | change)
    assert (status, json.loads(body)["error"]["param"]) == (400, field)


def test_nothing_is_stored(server):
    first = ask(server, False, "Hello", store=True, max_output_tokens=1)
    with pytest.raises(openai.NotFoundError, match="previous_response_id"):
        ask(server, False, "Again", previous_response_id=first.id)
