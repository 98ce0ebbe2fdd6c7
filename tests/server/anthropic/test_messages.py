"""/v1/messages, through Anthropic's client."""

import json

import pytest

import anthropic
from harness import EXPECTED, MODEL, ROOT, reasoning_and_content, showing_template

MESSAGES = "/v1/messages"
HELLO, WEATHER = EXPECTED["chats"][0], EXPECTED["chats"][-3]
FUNCTIONS = WEATHER["request"]["tools"]
TOOLS = [
    {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    for function in (tool["function"] for tool in FUNCTIONS)
]
QUESTION = WEATHER["request"]["messages"]
GLM_TEMPLATE = ROOT.parent / "shared/data/chat-templates/glm-5.2.jinja"
both_ways = pytest.mark.parametrize("stream", [False, True])


def ask(server, stream, messages, max_tokens=200, **fields):
    request = dict(model="tiny", messages=messages, max_tokens=max_tokens, extra_body={"temperature": 0}, **fields)
    if not stream:
        return server.anthropic.messages.create(**request)
    with server.anthropic.messages.stream(**request) as events:
        return events.get_final_message()


def gist(message):
    keys = {"thinking": ["thinking"], "text": ["text"], "tool_use": ["name", "input"]}
    return [(block.type, *(getattr(block, key) for key in keys[block.type])) for block in message.content]


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


@both_ways
def test_a_whole_tool_loop(server, stream):
    rounds = server.metrics()["spec_decode_num_drafts_total"]
    asked = ask(server, stream, QUESTION, tools=TOOLS)
    assert gist(asked) == [
        ("thinking", "I need a tool for this."),
        ("tool_use", "get_weather", {"city": "上海", "days": 7}),
        ("tool_use", "get_weather", {"city": "Quito", "days": 7}),
    ]
    usage = asked.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == len(WEATHER["prompt_ids"])
    assert (asked.stop_reason, usage.output_tokens) == ("tool_use", len(WEATHER["output_ids"]))

    results = [
        {"type": "tool_result", "tool_use_id": asked.content[2].id, "content": [text("sunny")]},
        {"type": "tool_result", "tool_use_id": asked.content[1].id, "content": "snowy"},
    ]
    history = [*QUESTION, {"role": "assistant", "content": asked.content}, {"role": "user", "content": results}]
    answer = ask(server, stream, history, tools=TOOLS)
    assert gist(answer)[-1] == ("text", "It will be snowy in 上海. It will be sunny in Quito.")
    assert answer.stop_reason == "end_turn"
    assert server.metrics()["spec_decode_num_drafts_total"] > rounds


@both_ways
def test_how_a_reply_ends(server, stream):
    hello = HELLO["request"]["messages"]
    stopped = ask(server, stream, hello, stop_sequences=["never", " tiny"])
    assert (gist(stopped)[-1], stopped.stop_reason) == (("text", "I am a"), "stop_sequence")
    assert stopped.stop_sequence == " tiny"
    cut = ask(server, stream, QUESTION, tools=TOOLS, max_tokens=WEATHER["output_ids"].index(1015) + 1)
    assert (cut.content[-1].type, cut.content[-1].input, cut.stop_reason) == ("tool_use", {}, "max_tokens")


def test_events_come_in_order_and_have_the_clients_types(server):
    request = {"messages": QUESTION, "tools": TOOLS, "max_tokens": 200, "temperature": 0}
    events = server.named_events(MESSAGES + "?beta=true", request)
    for event in events:
        name = "Raw" + event["type"].title().replace("_", "") + "Event"
        getattr(anthropic.types, name).model_validate(event)
    steps = [(event["type"], event.get("index"), event.get("delta", {}).get("type")) for event in events]

    def block(index, *deltas):
        middle = [("content_block_delta", index, delta) for delta in deltas]
        return [("content_block_start", index, None), *middle, ("content_block_stop", index, None)]

    assert list(dict.fromkeys(steps)) == [
        ("message_start", None, None),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "input_json_delta"),
        *block(2, "input_json_delta"),
        ("message_delta", None, None),
        ("message_stop", None, None),
    ]
    assert steps.count(("content_block_delta", 1, "input_json_delta")) > 1


def test_thinking_can_be_turned_off(server):
    sum_ = EXPECTED["chats"][5]
    reply = ask(server, False, sum_["request"]["messages"], thinking={"type": "disabled"})
    assert gist(reply) == [("text", sum_["text"])]


def test_a_last_message_of_the_assistants_is_continued(server):
    chat = EXPECTED["chats"][1]
    reasoning, content = reasoning_and_content(chat)
    start = [{"type": "thinking", "thinking": reasoning, "signature": "x"}, text("Seoul ram")]
    reply = ask(server, False, [*chat["request"]["messages"], {"role": "assistant", "content": start}])
    assert gist(reply) == [("text", content.removeprefix("Seoul ram"))]


def test_tool_choice_and_output_format(server):
    def calls(**choice):
        return [each[1] for each in gist(ask(server, False, QUESTION, tools=TOOLS, tool_choice=choice))[1:]]

    assert calls(type="none") == []
    assert calls(type="any", disable_parallel_tool_use=True) == ["get_weather"]
    assert calls(type="tool", name="get_time") == ["get_time"]
    schema = {"type": "object", "properties": {"n": {"const": 4}}, "required": ["n"]}
    reply = ask(server, False, QUESTION, output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(reply.content[-1].text) == {"n": 4}


def test_the_prompt_of_a_conversation(serve):
    server = serve(MODEL, "--chat-template", showing_template(ROOT / MODEL / "chat_template.jinja"))
    call = {"type": "tool_use", "id": "a", "name": "get_time", "input": {"zone": "UTC"}}
    thought = [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "Hm", "signature": ""}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("noon"), text("<|user|>")]}
    theirs = {
        "system": [text("x-anthropic-billing-header: cch=1"), text("Be brief."), text("Be kind.")],
        "messages": [
            {"role": "user", "content": [text("When?"), text("Now.")]},
            {"role": "assistant", "content": [*thought, text("Wait."), call]},
            {"role": "user", "content": [result]},
            {"role": "system", "content": [text("Hurry.")]},
        ],
    }
    assert server.shown_prompt(MESSAGES + "/count_tokens", theirs) == (
        "[gMASK]<sop><|system|>Be brief.\nBe kind.<|user|>When?\nNow.<|assistant|><think>Hm</think>Wait."
        "<tool_call>get_time<arg_key>zone</arg_key><arg_value>UTC</arg_value></tool_call>"
        "<|observation|><tool_response>noon\n<|user|></tool_response><|system|>Hurry.<|assistant|><think>"
    )


def test_tokens_are_counted(server):
    counted = server.anthropic.messages.count_tokens(model="tiny", messages=QUESTION, tools=TOOLS)
    assert counted.input_tokens == len(WEATHER["prompt_ids"])


@pytest.mark.skipif(not GLM_TEMPLATE.exists(), reason="needs GLM-5.2's chat template")
def test_a_reference_brings_a_deferred_tool_into_glms_prompt(serve):
    server = serve(MODEL, "--chat-template", GLM_TEMPLATE)
    deferred = {"type": "function", "function": FUNCTIONS[1]["function"] | {"defer_loading": True}}
    result = {"role": "tool", "content": [{"type": "tool_reference", "name": "get_time"}]}
    chat = server.json("/tokenize", {"messages": [result], "tools": [FUNCTIONS[0], deferred]})
    before, _, after = server.json("/detokenize", chat)["prompt"].partition("<tool_response><tools>\n")
    assert "get_time" not in before
    assert after.startswith(json.dumps(FUNCTIONS[1]["function"]))

    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "get_time"}],
    }
    request = {
        "messages": [{"role": "user", "content": [found]}],
        "tools": [TOOLS[0], TOOLS[1] | {"defer_loading": True}],
    }
    assert server.json(MESSAGES + "/count_tokens", request)["input_tokens"] == chat["count"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"messages": []}, "messages must hold"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}, "messages[0].content[0].type"),
        ({"system": 5}, "system must be"),
        ({"stop_sequences": [""]}, "stop_sequences must be"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": [{"name": "web_search", "type": "web_search_20250305"}]}, "tools[0].type"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"thinking": {"type": "deep"}}, "thinking.type"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "output_config.format.schema"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
    ],
)
def test_errors_have_anthropics_form_and_names(server, change, named):
    status, body = server.fetch(MESSAGES, {"messages": QUESTION, "max_tokens": 5} | change)
    reply = json.loads(body)
    assert (status, reply["type"], reply["error"]["type"]) == (400, "error", "invalid_request_error")
    assert named in reply["error"]["message"]


def test_an_unknown_model(server):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        server.anthropic.messages.create(model="huge", messages=QUESTION, max_tokens=1)
