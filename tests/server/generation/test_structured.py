"""Structured output. At a high temperature the model writes noise, so all that is valid is owed to the grammar."""

import json
import re

import jsonschema
import pytest

from harness import EXPECTED, MODEL, THREE_DRAFTS, reasoning_and_content

CHAT = "/v1/chat/completions"
HELLO, WEATHER = EXPECTED["chats"][0], EXPECTED["chats"][-3]
NOISE = {"temperature": 8, "top_p": 1, "seed": 1, "n": 4, "max_tokens": 900, "reasoning_effort": "none"}
SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["7", "北", "a b"]},
        "word": {"type": "string", "pattern": "^[a-z]{1,4}$"},
        "days": {"type": "integer", "minimum": 3, "maximum": 12},
        "where": {"$ref": "#/$defs/place"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["unit", "word", "days", "where"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "object", "properties": {"x": {"type": ["boolean", "null"]}}, "required": ["x"]}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": "plan", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "plan_nothing", "parameters": {"type": "object", "properties": {}}}},
]


def contents(reply):
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
    return [choice["message"]["content"] for choice in reply["choices"]]


def valid_calls(choice):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    for function in functions:
        jsonschema.validate(json.loads(function["arguments"]), schemas[function["name"]])
    return [function["name"] for function in functions]


@pytest.mark.parametrize(
    "fields",
    [{"response_format": FORMAT}, {"structured_outputs": {"json": SCHEMA}}, {"guided_json": json.dumps(SCHEMA)}],
)
def test_json_follows_its_schema(server, fields):
    texts = contents(server.chat("Hello", **NOISE, **fields))
    assert len(set(texts)) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r"\d{3}-[北京]{2}( é)?"}, r"\d{3}-[北京]{2}( é)?"),
        ({"choice": ['a "b"', "x</think><tool_call>y "]}, 'a "b"|x</think><tool_call>y '),
        ({"grammar": 'root ::= "(" digit "+" digit ")"\ndigit ::= [0-9]'}, r"\(\d\+\d\)"),
        ({"structural_tag": json.dumps({"format": {"type": "regex", "pattern": "[xy]{5}"}})}, "[xy]{5}"),
    ],
)
def test_other_kinds_in_chat_and_completions(server, outputs, pattern):
    texts = contents(server.chat("Hello", **NOISE, structured_outputs=outputs))
    texts += [choice["text"] for choice in server.complete("Hi", **NOISE, structured_outputs=outputs)["choices"]]
    assert len(set(texts)) > 1
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_white_space_cannot_go_on_for_ever(server):
    def finish(spaces):
        """With nothing to write but a brace and space, the reply gets as far as the grammar lets it."""
        allowed = [server.json("/tokenize", {"prompt": text})["tokens"][0] for text in "{\n"]
        request = {"prompt": "Hi", "response_format": {"type": "json_object"}, "allowed_token_ids": allowed}
        return server.fetch("/v1/completions", request | {"max_tokens": 1 + spaces})[0]

    assert (finish(33), finish(34)) == (200, 500)


def test_the_grammar_starts_after_the_reasoning_whatever_the_drafts(server, plain_server, serve):
    pipeline = serve(MODEL, "-pp", "2", "--device-ids", "0,0", *THREE_DRAFTS)
    for chat in (EXPECTED["chats"][i] for i in (0, 2, 3)):  # </think> falls at different places in a draft.
        request = chat["request"] | {"temperature": 0, "guided_regex": r"\{\w{3}\}", "return_token_ids": True}
        (choice,) = plain_server.json(CHAT, request)["choices"]
        assert choice["message"]["reasoning"] == reasoning_and_content(chat)[0]
        assert re.fullmatch(r"\{\w{3}\}", choice["message"]["content"])
        assert server.json(CHAT, request)["choices"] == pipeline.json(CHAT, request)["choices"] == [choice]


def test_drafts_that_the_grammar_allows_are_accepted(server):
    server.wait_until_idle()
    before = server.metrics()["spec_decode_num_accepted_tokens_total"]
    sum_ = EXPECTED["chats"][5]
    reply = server.json(CHAT, sum_["request"] | {"temperature": 0, "structured_outputs": {"regex": r"[\w .=-]+"}})
    assert contents(reply) == [sum_["text"]]
    assert server.metrics()["spec_decode_num_accepted_tokens_total"] - before > len(sum_["output_ids"]) / 2


def test_a_prompt_that_leaves_it_to_the_model_to_reason(serve):
    server = serve(MODEL, "--chat-template", "[gMASK]<sop><|user|>{{ messages[0].content }}<|assistant|>")
    fields = {"structured_outputs": {"choice": ["no"]}, "temperature": 0}
    thinking = server.chat("Hello", **fields)
    assert thinking["choices"][0]["message"]["reasoning"] == reasoning_and_content(HELLO)[0]
    direct = server.chat("Hello", **fields, bad_words=["<think>", "<"])
    assert (direct["choices"][0]["message"]["reasoning"], contents(direct), contents(thinking)) == (
        None,
        ["no"],
        ["no"],
    )


@pytest.mark.parametrize("parser", ["glm47", "deepseek_v32", "hermes"])
def test_calls_that_are_required_or_named_are_valid(serve, parser):
    server = serve(MODEL, "--tool-call-parser", parser)
    for choice in server.chat("Hi", **NOISE, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)["choices"]:
        assert len(valid_calls(choice)) == 1
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    for tool in TOOLS:
        for choice in server.chat("Hi", **NOISE | {"n": 2}, tools=TOOLS, tool_choice=tool)["choices"]:
            assert (valid_calls(choice), choice["finish_reason"]) == ([tool["function"]["name"]], "stop")


def test_a_grammar_leaves_the_calls_that_the_model_would_make(server):
    def calls(**fields):
        (choice,) = server.json(CHAT, WEATHER["request"] | {"temperature": 0} | fields)["choices"]
        return [call["function"] for call in choice["message"]["tool_calls"]], choice["message"]["reasoning"]

    assert calls(tool_choice="required") == calls(response_format=FORMAT) == calls()


def test_a_strict_tool_is_free_to_call_but_bound_by_its_schema(server):
    tools = json.loads(json.dumps(WEATHER["request"]["tools"]))
    tools[0]["function"]["strict"] = True
    tools[0]["function"]["parameters"]["properties"]["days"]["maximum"] = 5
    (choice,) = server.chat(WEATHER["request"]["messages"], tools=tools, temperature=0)["choices"]
    days = [json.loads(call["function"]["arguments"])["days"] for call in choice["message"]["tool_calls"]]
    assert days
    assert max(days) <= 5
    answered = [*WEATHER["request"]["messages"], choice["message"], *[{"role": "tool", "content": "snowy"}] * len(days)]
    assert "snowy" in contents(server.chat(answered, tools=tools, temperature=0))[0]


def test_a_request_that_ignores_eos_runs_on_past_the_grammar(server):
    reply = server.complete("Hi", structured_outputs={"choice": ["a"]}, ignore_eos=True, max_tokens=9)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 9)


def test_min_tokens_gives_way_when_the_grammar_is_done(server):
    assert server.complete("Hi", structured_outputs={"choice": ["a"]}, min_tokens=9)["choices"][0]["text"] == "a"


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"response_format": {"type": "xml"}}, "response_format.type", "json_object"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        (schema_format({"type": "text"}), "response_format.json_schema.schema", "text"),
        (schema_format({"$ref": "#/nowhere"}), "response_format.json_schema.schema", "nowhere"),
        (schema_format({"$ref": "other.json"}), "response_format.json_schema.schema", "$ref"),
        (
            schema_format({"properties": {"a": {"uniqueItems": True}}}),
            "response_format.json_schema.schema",
            "uniqueItems at `a`",
        ),
        (schema_format({"const": "a" * 2**20}), "response_format.json_schema.schema", "bytes"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex", "parenthesis"),
        ({"structured_outputs": {"regex": "(" * 10**5 + "a" + ")" * 10**5}}, "structured_outputs.regex", "grammar"),
        ({"structured_outputs": {"grammar": "root ::= other"}}, "structured_outputs.grammar", "other"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "one or more"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.regex", "both"),
        ({"guided_regex": "a", "response_format": FORMAT}, "guided_regex", "both"),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": {"required": ["a"]}}}}]},
            "tools[0].function.parameters",
            "cannot be enforced",
        ),
    ],
)
def test_a_bad_format_is_refused_with_its_cause(server, fields, field, cause):
    status, body = server.fetch(CHAT, HELLO["request"] | fields)
    error = json.loads(body)["error"]
    assert (status, error["param"]) == (400, field)
    assert cause in error["message"]
