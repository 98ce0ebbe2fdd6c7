"""A reply under a JSON schema is valid for it, by jsonschema. At a high temperature that is owed to the grammar."""

import datetime
import decimal
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from harness import MODEL, Server
from random_schemas import object_schema, value_schema, with_definitions

CHAT = "/v1/chat/completions"
WEATHER = "What is the weather in Oslo for 3 days?"
ZODS_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.fixture(scope="module", params=["glm47", "deepseek_v32", "hermes"])
def calling(request, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), MODEL, "--tool-call-parser", request.param) as running:
        yield running


def bias(server, weights):
    return {server.json("/tokenize", {"prompt": text})["tokens"][0]: weight for text, weight in weights.items()}


def noise(server, **fields):
    """Tokens that end a value are favoured, so that replies are short, and so are those that need escapes."""
    weights = dict.fromkeys(['"', "]", "}", "</arg_value>", "</tool_call>", "<|user|>"], 100) | {"\\": 60, "<": 60}
    settings = dict(temperature=20, top_p=1, seed=1, max_tokens=160, reasoning_effort="none")
    return {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": bias(server, weights)} | settings | fields


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def as_tool(schema):
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}
    return {"tools": [tool], "tool_choice": tool}


def finished_texts(server, request):
    status, body = server.fetch(CHAT, request)
    if status == 400 and any(cause in body for cause in (b"cannot be enforced", b"allows no value")):
        return []
    assert status == 200, (body, request)
    messages = [choice["message"] for choice in json.loads(body)["choices"] if choice["finish_reason"] == "stop"]
    return [
        each["tool_calls"][0]["function"]["arguments"] if "tools" in request else each["content"] for each in messages
    ]


def count_valid(server, schemas, ask):
    common = noise(server)

    def check(numbered):
        seed, schema = numbered
        texts = finished_texts(server, common | ask(schema) | {"seed": seed})
        for text in texts:
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (text, json.dumps(schema))
        return len(texts)

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(check, enumerate(schemas)))


def test_every_finished_answer_is_valid(serve):
    rng = Random(1)
    schemas = [with_definitions(value_schema(rng, 2)) for _ in range(400)]
    assert count_valid(serve(MODEL), schemas, as_format) > 250


def test_every_finished_call_is_valid(calling):
    rng = Random(2)
    schemas = [with_definitions(object_schema(rng, 1)) for _ in range(60)]
    assert count_valid(calling, schemas, as_tool) > 10


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    "schema",
    [
        *(
            pydantic.TypeAdapter(kind).json_schema()
            for kind in (
                pydantic.HttpUrl,
                datetime.datetime,
                uuid.UUID,
                decimal.Decimal,
                tuple[int, bool],
                dict[str, bool],
                Annotated[str, pydantic.Field(pattern=r"^[a-z][a-z0-9_]*$", min_length=3, max_length=8)],
                Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
            )
        ),
        {"type": "string", "format": "email", "pattern": ZODS_EMAIL, "maxLength": 40},
        {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        {"anyOf": [{"not": {}}, {"type": "boolean"}]},
        {"type": "string", "pattern": r"^C:\\Users$"},
        {"type": "string", "pattern": "^[ab]{130}$"},
        {"type": "object", "required": ["city"]},
        {
            "properties": {"id": {"enum": [1, 2]}, "name": {"enum": ["elk"]}},
            "anyOf": [{"required": ["id"]}, {"required": ["name"]}],
        },
    ],
    ids=lambda schema: json.dumps(schema)[:50],
)
def test_what_pydantic_and_zod_write_is_taken(plain_server, schema):
    assert count_valid(plain_server, [schema] * 3, as_format) > 0


def test_a_string_with_a_length_may_hold_escapes(plain_server):
    request = noise(plain_server, temperature=0) | as_format({"type": "string", "minLength": 6, "maxLength": 6})
    (text,) = finished_texts(plain_server, request | {"logit_bias": bias(plain_server, {"\\": 100})})
    assert (len(json.loads(text)), json.loads(text)[-3:]) == (6, "\\" * 3)


def test_json_within_a_call_may_hold_its_closing_tag(plain_server):
    value = ['"</arg_value>']
    (text,) = finished_texts(
        plain_server, noise(plain_server) | as_tool({"properties": {"a": {"const": value}}, "required": ["a"]})
    )
    assert json.loads(text) == {"a": value}


def test_a_bounded_string_within_a_call_may_hold_markup(plain_server):
    schema = {"properties": {"a": {"type": "string", "minLength": 1, "maxLength": 16}}, "required": ["a"]}
    request = noise(plain_server, temperature=0) | as_tool(schema) | {"logit_bias": bias(plain_server, {"<": 100})}
    assert json.loads(finished_texts(plain_server, request)[0])["a"].startswith("<")


def test_a_regex_may_repeat_often(plain_server):
    (text,) = finished_texts(
        plain_server, noise(plain_server, structured_outputs={"regex": "[ab]{130,200}"}, max_tokens=300)
    )
    assert 130 <= len(text) <= 200


@pytest.mark.parametrize(
    ("rule", "named"),
    [
        ({"pattern": "^(?!-)a"}, "a pattern with a lookahead or lookbehind"),
        ({"pattern": r"(a)\1"}, r"a pattern with the escape \1"),
        ({"pattern": "^a{5}$", "maxLength": 2}, "a pattern that does not go with its length"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf with choices that overlap"),
        ({"type": "integer", "minimum": 0, "multipleOf": 5}, "multipleOf over a wide range"),
        ({"not": {"const": 1}}, "not"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_refused_with_its_place(plain_server, rule, named):
    schema = {"properties": {"to": {"items": {"properties": {"name": rule}}}}}
    for ask in (as_format, as_tool):
        status, body = plain_server.fetch(CHAT, noise(plain_server) | ask(schema))
        assert (status, f"{named} at `to[].name`" in json.loads(body)["error"]["message"]) == (400, True), body


def weather_tool(**properties):
    return {"name": "get_weather", "parameters": {"type": "object", "properties": properties, "required": ["city"]}}


@pytest.mark.parametrize(
    "tools",
    [
        [weather_tool(days={"type": "integer"}, city={"type": "string"})],
        [weather_tool(city={"type": "string", "pattern": r"\S"}, days={"type": "integer"})],
        [weather_tool(city={"type": "string", "minLength": 1, "maxLength": 99}, days={"type": "integer"})],
        [
            weather_tool(city={"type": "string"}, days={"type": "integer"}),
            {"name": "send_mail", "parameters": {"properties": {"to": {"pattern": "^(?!-)[a-z-]+$"}}}},
        ],
    ],
    ids=["in another order", "a pattern matches anywhere", "a length", "another tool's rule is passed over"],
)
def test_a_forced_call_is_the_one_that_the_model_would_make(server, tools):
    functions = [{"type": "function", "function": tool} for tool in tools]
    (choice,) = server.chat(WEATHER, tools=functions, tool_choice="required", temperature=0)["choices"]
    (call,) = (each["function"] for each in choice["message"]["tool_calls"])
    assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Oslo", "days": 3})
