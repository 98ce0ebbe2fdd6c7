"""What models write under load is read as they meant it. tests/text/test_reply.py tries many more forms."""

import pytest

from harness import MODEL, Server, scripted
from protocols import Reply, in_each_protocol


def tool(name, **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties, "required": list(properties)}}


TOOLS = [
    tool("get_weather", city={"type": "string"}, days={"type": "integer"}),
    tool("get_time"),
    tool("open_locker", code={"type": "string"}),
    tool("set_cell", value={"description": "Any JSON value"}),
]
OSLO = [("get_weather", {"city": "Oslo", "days": 3})]
CITY, DAYS = "<arg_key>city</arg_key><arg_value>Oslo</arg_value>", "<arg_key>days</arg_key><arg_value>3</arg_value>"
SUM = "Gus has 48 shells. Gus finds 29 more. How many shells does Gus have now?"

GLM_REPLIES = {
    "no end to the reasoning": ("<think>The answer is 77.", Reply("The answer is 77.", "The answer is 77.")),
    "a stray tag": ("<tool_call>get_time</arg_value></tool_call>", Reply(calls=[("get_time", {})])),
    "a value that is not closed": (
        "<tool_call>open_locker<arg_key>code</arg_key><arg_value>4821</tool_call>",
        Reply(calls=[("open_locker", {"code": "4821"})]),
    ),
    "a value that is not opened": (
        f"<tool_call>get_weather<arg_key>city</arg_key>Oslo</arg_value>{DAYS}</tool_call>",
        Reply(calls=OSLO),
    ),
    "a tag that the reasoning mentions": (
        f"<think>I will write a <tool_call> for it.</think><tool_call>get_weather{CITY}{DAYS}</tool_call>",
        Reply("I will write a <tool_call> for it.", calls=OSLO),
    ),
    "a tool that is not declared": (
        "<tool_call>read_clock<arg_key>zone</arg_key><arg_value>UTC</arg_value></tool_call>",
        Reply(calls=[("read_clock", {"zone": "UTC"})]),
    ),
    "a parameter without a type": (
        '<tool_call>set_cell<arg_key>value</arg_key><arg_value>{"rows": [1, 2]}</arg_value></tool_call>',
        Reply(calls=[("set_cell", {"value": {"rows": [1, 2]}})]),
    ),
}
OTHER_REPLIES = {
    "hermes": ('<tool_call>\n{"name": "get_weather", "parameters": {"city": "Oslo", "days": 3}}\n</tool_call>', OSLO),
    "deepseek_v32": (
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="get_time"/>\n</｜DSML｜function_calls>',
        [("get_time", {})],
    ),
}


@in_each_protocol
@pytest.mark.parametrize(("text", "meant"), GLM_REPLIES.values(), ids=GLM_REPLIES)
def test_glms_replies(server, ask, text, meant):
    assert ask(server, "Hello", TOOLS, **scripted(text)) == meant


@pytest.fixture(scope="module", params=OTHER_REPLIES)
def other_format(request, tmp_path_factory):
    flags = ("--served-model-name", "tiny", "--tool-call-parser", request.param)
    with Server(tmp_path_factory.mktemp("server"), MODEL, *flags) as running:
        yield running, *OTHER_REPLIES[request.param]


@in_each_protocol
def test_other_formats_have_other_forms(other_format, ask):
    server, text, calls = other_format
    assert ask(server, "Hello", TOOLS, **scripted(text)) == Reply(calls=calls)


@in_each_protocol
def test_a_stop_string_counts_only_after_the_reasoning(server, ask):
    reply = ask(server, SUM, stop=["=", "7."])
    assert "= 77." in reply.reasoning
    assert reply.content == "The answer is 7"
