"""Replies that are written here from their parts must parse back into them, wherever the text is cut."""

import contextlib
import itertools
import json
import re
from random import Random

import pytest

from text_driver import TINY_MODEL

CONTROL = re.compile(r"</?(think|tool_call|arg_key|arg_value)>")
SPELLED = "\ue000"  # After the "<" of a tag that the model writes as ordinary text.
TEXTS = ["a", " ", "\n", "北京🌾", '"', "\\", "\t\x01", "<", "</", "<｜DSML", "}", "{", "007", "null", "<b>", ","]
TYPES = dict(s="string", i="integer", n="number", b="boolean", o="object", a="array")
SCHEMAS = {"f": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "g": None}


def parse(driver, text, calls="glm", tools=SCHEMAS, prompt="", cuts=None, **options):
    """Returns each part as a tuple, and whether the calls are whole. By default, each character comes alone."""
    marks = [len(text[: tag.start()].replace(SPELLED, "").encode()) for tag in CONTROL.finditer(text)]
    text = text.replace(SPELLED, "")
    cuts = [0, *(range(len(text)) if cuts is None else cuts), len(text)]
    pieces = [text[a:b] for a, b in itertools.pairwise(cuts)]
    fields = dict(calls=calls, tools=tools, prompt=prompt, marks=marks, pieces=pieces, cut=False, max_calls=99)
    reply = driver.call("parse", TINY_MODEL, **fields | options)
    return [tuple(part) for part in reply["parts"]], reply["whole"]


def bare(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def write_glm(calls):
    def call(name, arguments):
        pairs = "".join(f"<arg_key>{k}</arg_key><arg_value>{bare(v)}</arg_value>" for k, v in arguments.items())
        return f"<tool_call>{name}{pairs}</tool_call>"

    return "".join(call(*each) for each in calls)


def write_dsml(calls):
    def parameter(key, value):
        kind = json.dumps(isinstance(value, str))
        return f'<｜DSML｜parameter name="{key}" string="{kind}">{bare(value)}</｜DSML｜parameter>'

    def call(name, arguments):
        parameters = "\n".join(parameter(*each) for each in arguments.items())
        return f'<｜DSML｜invoke name="{name}">\n{parameters}\n</｜DSML｜invoke>\n'

    return f"\n\n<｜DSML｜function_calls>\n{''.join(call(*each) for each in calls)}</｜DSML｜function_calls>"


def write_json(calls):
    objects = (bare({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "".join(f"\n<tool_call>\n{each}\n</tool_call>" for each in objects)


WRITERS = {"glm": write_glm, "dsml": write_dsml, "json": write_json}


def random_text(rng):
    tags = [f"<{SPELLED}{tag}>" for tag in ("/think", "tool_call", "/tool_call", "/arg_value")]
    return "".join(rng.choices(TEXTS + tags, k=rng.randrange(6)))


def random_call(rng):
    values = {
        "s": random_text(rng),
        "i": rng.choice([0, -7, 10**30]),
        "n": rng.choice([1.5, -2e-9, 3]),
        "b": rng.random() < 0.5,
        "o": {"name": random_text(rng), "arguments": {}},
        "a": [None, [random_text(rng)]],
    }
    return rng.choice([("f", dict(rng.sample(list(values.items()), rng.randrange(7))))] * 3 + [("g", {})])


@pytest.mark.parametrize("calls", WRITERS)
def test_a_reply_parses_into_its_parts_wherever_it_is_cut(driver, calls):
    rng = Random(1)
    for _ in range(200):
        reasoning, content = random_text(rng), random_text(rng)
        made = [random_call(rng) for _ in range(rng.randrange(4))]
        prompt, opening = rng.choice([("<think>", ""), ("<think>\n", ""), ("Hi", "<think>"), ("Hi", "\n<think>")])
        text = f"{opening}{reasoning}</think>{content}{WRITERS[calls](made) if made else ''}"

        parts = [("reasoning", reasoning), ("content", content.rstrip() if made else content)]
        parts = [part for part in parts if part[1]] + [(name, bare(arguments)) for name, arguments in made]
        expected = [(name, value.replace(SPELLED, "")) for name, value in parts], bool(made)
        some = sorted(rng.choices(range(len(text)), k=5))
        for cuts in None, [], some:
            assert parse(driver, text, calls, prompt=prompt, cuts=cuts) == expected, text

        hidden, whole = parse(driver, text, calls, prompt=prompt, cuts=some, max_calls=0, tools={})
        assert (hidden, whole) == (expected[0][: len(parts) - len(made)], False)


@pytest.mark.parametrize("calls", WRITERS)
def test_a_string_streams_as_it_forms_and_a_cut_call_stays_open(driver, calls):
    text = WRITERS[calls]([("f", {"i": 1, "s": 'a "long" file'})])
    assert parse(driver, text[: text.index(" file")], calls, cut=True) == ([("f", r'{"i": 1, "s": "a \"long\"')], False)
    assert parse(driver, text[: text.index(" file")], calls)[1] is False, "nor does an EOS make half a value whole"


TAGS = {
    "glm": r"</?(?:tool_call|arg_key|arg_value)>",
    "dsml": r"</?｜DSML｜(?:invoke|parameter)[^>]*>",
    "json": r"</?tool_call>",
}
STRAYS = {
    "glm": [f"<{slash}{name}>" for slash in ("", "/") for name in ("tool_call", "arg_key", "arg_value")],
    "dsml": ["</｜DSML｜invoke>", "</｜DSML｜parameter>"],
    "json": ["<tool_call>", "</tool_call>"],
}


def damaged(calls, text):
    """Each way to drop one tag or to add one beside another, with the tag that is missing."""
    tags = list(re.finditer(TAGS[calls], text))
    for tag in tags:
        yield text[: tag.start()] + text[tag.end() :], tag[0]
    for at in {edge for tag in tags for edge in tag.span()}:
        for stray in STRAYS[calls]:
            yield text[:at] + stray + text[at:], None


@pytest.mark.parametrize("calls", WRITERS)
def test_a_call_with_one_tag_missing_or_stray_is_recovered_or_left_as_text(driver, calls):
    rng, recovered, tried = Random(2), 0, 0
    for _ in range(12):
        made = [random_call(rng) for _ in range(rng.randrange(1, 4))]
        made = [(name, {k: "Oslo\n" if v == "" else v for k, v in arguments.items()}) for name, arguments in made]
        right = [(name, bare(arguments).replace(SPELLED, "")) for name, arguments in made]
        for text, missing in damaged(calls, WRITERS[calls](made)):
            parts, whole = parse(driver, text, calls, cuts=[])
            assert parse(driver, text, calls) == (parts, whole), text
            found = [part for part in parts if part[0] != "content"]
            runnable = iter(right)
            for name, arguments in found:
                with contextlib.suppress(json.JSONDecodeError):
                    assert json.loads(arguments) is not None
                    assert (name, arguments) in runnable, text
            if found != right and "invoke name" not in str(missing):  # Without that tag, nothing may be left to show.
                assert len(found) < len(parts), f"a call has vanished from {text}"
                assert calls != "glm" or missing == "<tool_call>" or "<tool_call></tool_call>" in text, text
            recovered, tried = recovered + (found == right), tried + 1
    assert recovered > tried / 2


@pytest.mark.parametrize(
    "value",
    [
        "",
        "<arg_key>",
        "<tool_call>g</tool_call>",
        "a </tool_call> b",
        "a</arg_value>b",
        "use <arg_key>key</arg_key><arg_value> and </think>",
        "<tool_call>g</tool_call>\n<tool_call>g</tool_call>\n",
    ],
)
def test_a_value_may_quote_the_tags_themselves(driver, value):
    made = [("f", {"s": value, "i": 1}), ("g", {})]
    for cuts in None, []:
        assert parse(driver, write_glm(made), cuts=cuts) == ([(name, bare(each)) for name, each in made], True)


@pytest.mark.parametrize("calls", WRITERS)
def test_no_markup_shows_wherever_a_limit_cuts_the_reply(driver, calls):
    text = "Hi" + WRITERS[calls]([("f", {"s": "abc", "i": 1}), ("g", {})])
    tokens = {tag.end() - i for tag in CONTROL.finditer(text) for i in range(1, len(tag[0]))}
    for end in set(range(2, len(text))) - tokens:
        parts, _ = parse(driver, text[:end], calls, cut=True)
        assert not re.search("<.|DSML", "".join(value for _, value in parts)), text[:end]


def dsml(text):
    return text.replace("<D", "<｜DSML｜").replace("</D", "</｜DSML｜")


@pytest.mark.parametrize(
    ("calls", "prompt", "text", "parts"),
    [
        ("glm", "<think>", "a<think>b</think>c</think>d", [("reasoning", "ab"), ("content", "cd")]),
        ("glm", "<think>", "a<tool_call>g</tool_call>", [("reasoning", "a"), ("g", "{}")]),
        ("glm", "<think>", "a\n", [("reasoning", "a\n"), ("content", "a")]),
        ("glm", "<think>", "a <tool_call> b", [("reasoning", "a <tool_call> b"), ("content", "a <tool_call> b")]),
        (
            "glm",
            "<think>",
            "a<tool_call>g</tool_call></think>b",
            [("reasoning", "a<tool_call>g</tool_call>"), ("content", "b")],
        ),
        (
            "glm",
            "<think>",
            "<tool_call> is</think><tool_call>g</tool_call>",
            [("reasoning", "<tool_call> is"), ("g", "{}")],
        ),
        ("glm", "<think></think>", " a \n", [("content", " a \n")]),
        ("glm", "", "<tool_call>g</tool_call>\n<tool_call>g", [("g", "{}"), ("g", "{}")]),
        ("glm", "", "a<tool_call>g</tool_call> b", [("content", "a"), ("g", "{}"), ("content", " b")]),
        ("glm", "", "<tool_call> f\n<arg_key> s </arg_key>\n<arg_value> v </arg_value>\n", [("f", '{"s": " v "}')]),
        ("glm", "", "<tool_call>h<arg_key>s</arg_key><arg_value>v</arg_value></tool_call>", [("h", '{"s": "v"}')]),
        ("glm", "", "a <tool_call> and </tool_call> b", None),
        ("glm", "", "write <tool_call>here", None),
        ("glm", "", '<tool_call>f{"i": 1}</tool_call>', None),
        ("glm", "", "<tool_call> is a tag<tool_call>g</tool_call>", [("content", "<tool_call> is a tag"), ("g", "{}")]),
        ("dsml", "", dsml('<Dinvoke name="g"/>\n<Dinvoke name="g" />'), [("g", "{}"), ("g", "{}")]),
        ("dsml", "", dsml('<Dinvoke name="f">\n{"i": 1}\n</Dinvoke>'), [("f", '{"i": 1}')]),
        ("json", "", '<tool_call>{"name": "f", "parameters": {"i": 1}}</tool_call>', [("f", '{"i": 1}')]),
        ("json", "", '<tool_call>{"name": "f", "i": 1}</tool_call>', [("f", '{"i":1}')]),
        ("json", "", '<tool_call>{"name": "f", "args": {"i": 1}}</tool_call>', [("f", "{")]),
        ("json", "", '<tool_call>{"name": "h", "arguments": null}</tool_call>', [("h", "{}")]),
        ("glm", "", "a <tool_call> is a tag", None),
        ("dsml", "", dsml('a\n<Dinvoke name="g"></Dinvoke>'), [("content", "a"), ("g", "{}")]),
        ("dsml", "<think>", dsml('a<Dfunction_calls>\n<Dinvoke name="g">\n'), [("reasoning", "a"), ("g", "{}")]),
        (
            "dsml",
            "",
            dsml('<Dinvoke name="f"><Dparameter name="i" string="true">1</Dparameter>')
            + dsml('<Dparameter name="s" string="false">1</Dparameter><Dparameter name="n">1</Dparameter>'),
            [("f", '{"i": "1", "s": 1, "n": 1}')],
        ),
        ("json", "", '<tool_call>{"arguments": {"name": "g"}, "name": "f"}', [("f", '{"name": "g"}')]),
        ("json", "", r'<tool_call>{"name": "\u0066", "arguments": "{\"i\": 1}"}</tool_call>', [("f", '{"i": 1}')]),
        ("json", "", '<tool_call>{"name": "f", "arguments": {"s": "</tool_call>"}}', [("f", '{"s": "</tool_call>"}')]),
        ("json", "", '<tool_call>{"name": "g"}</tool_call>', [("g", "{}")]),
        ("json", "", "<tool_call>g()</tool_call>", None),
        ("json", "", '<tool_call>like {"name": "g"}</tool_call>', None),
    ],
)
def test_what_models_write_besides(driver, calls, prompt, text, parts):
    """Without `parts`, all is content."""
    for cuts in None, []:
        assert parse(driver, text, calls, prompt=prompt, cuts=cuts)[0] == (parts or [("content", text)])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "1013", "1013"),
        ({}, "1013", 1013),
        ({}, '{"rows": [1]}', {"rows": [1]}),
        ({}, "{rows}", "{rows}"),
        ({}, "null and void", "null and void"),
        ({"type": "integer"}, " 007\n", 7),
        ({"type": "integer"}, "soon", "soon"),
        ({"type": "integer"}, "[1]", [1]),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "7.5", "7.5"),
        ({"type": ["string", "object"]}, '"a"', '"a"'),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1\x002", "1\x002"),
        ({"type": "boolean"}, "1", True),
        ({"type": "boolean"}, "False", False),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null ", "null "),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"allOf": [{"$ref": "#/$defs/point"}]}, '{"x": 1}', {"x": 1}),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"$ref": "#nowhere", "type": 5, "anyOf": 5}, "1", 1),
    ],
)
def test_a_value_is_typed_by_the_schema(driver, schema, text, value):
    tools = {"f": {"properties": {"x": schema}, "$defs": {"point": {"type": "object"}}}}
    for cuts in None, []:
        parts, _ = parse(driver, write_glm([("f", {"x": text})]), tools=tools, cuts=cuts)
        assert parts == [("f", json.dumps({"x": value}))]
