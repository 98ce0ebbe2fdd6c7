"""Whole chat templates against jinja2, and how a model's template is found."""

import json
from random import Random

import pytest

from text_driver import ROOT, TINY_MODEL, Refused, outcome, reference_template

SHARED = ROOT.parent / "shared/data/chat-templates"
TEXTS = ["Hi", "", "\u3000 北京 🌾\xa0\n", 'it\'s "<b>" & \\ \x01\x7f\u2028', "<think> hm </think>\n so", "{{ x }}\r\n"]
SCALARS = [None, True, False, 0, -7, 2**64 - 1, 1.0, -0.0, 0.1, 1e-5, 1e16, 123456789.125, 5e-324, *TEXTS]


def random_json(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind < 2:
        return rng.choice(SCALARS)
    return (
        [random_json(rng, depth - 1) for _ in range(rng.randrange(3))] if kind == 2 else random_object(rng, depth - 1)
    )


def random_object(rng, depth=2):
    return {key: random_json(rng, depth) for key in rng.sample(["z", "a", "城市", 'q"', "type"], rng.randrange(4))}


def random_content(rng):
    text = {"type": "text", "text": rng.choice(TEXTS)}
    others = [{"type": "image_url"}, {"type": "tool_reference", "name": "f"}, {"output": "out"}, "bare"]
    return rng.choices([rng.choice(TEXTS), None, [], [text, text], [rng.choice(others), text]], [12, 1, 1, 1, 2])[0]


def sometimes(rng, **fields):
    return {key: value for key, value in fields.items() if rng.random() < 0.5}


def random_tool(rng, **fields):
    function = {"name": rng.choice("fg"), **fields}
    return {"type": "function", "function": function} if rng.random() < 0.95 else function


def random_message(rng):
    role = rng.choice(["system", "developer", "user", "user", "assistant", "assistant", "tool", "tool"])
    message = {"role": role, "content": random_content(rng)}
    if role == "assistant":
        calls = [random_tool(rng, arguments=random_object(rng)) for _ in range(rng.randrange(3))]
        message |= sometimes(rng, tool_calls=calls, reasoning_content=rng.choice([None, *TEXTS]))
    return message


def random_request(rng):
    def flag():
        return rng.random() < 0.5

    tools = [
        random_tool(rng, parameters=random_object(rng), **sometimes(rng, strict=flag(), defer_loading=flag()))
        for _ in range(rng.randrange(3))
    ]
    return {
        "messages": [random_message(rng) for _ in range(rng.randint(1, 6))],
        "tools": tools if flag() else None,
        "add_generation_prompt": flag(),
        **sometimes(rng, enable_thinking=flag(), clear_thinking=flag(), reasoning_effort=rng.choice(["high", "low"])),
    }


@pytest.mark.parametrize(
    "path",
    [TINY_MODEL / "chat_template.jinja", SHARED / "glm-5.2.jinja", SHARED / "qwen2.5-7b-instruct.jinja"],
    ids=lambda path: path.stem,
)
def test_renders_or_fails_as_jinja2(driver, path):
    if not path.exists():
        pytest.skip(f"{path} is absent")
    source = path.read_text()
    reference, rng, rendered = reference_template(source), Random(1), 0
    for _ in range(600):
        request = random_request(rng)
        expected = outcome(reference.render, **request)
        assert outcome(driver.render, source, failure=Refused, **request) == expected, request
        rendered += expected is not None
    assert rendered > 300


def test_prompt_ids_are_those_of_transformers(driver):
    for chat in json.loads((ROOT / "tests/data/expected.json").read_text())["chats"]:
        request = chat["request"]
        kwargs = request.get("chat_template_kwargs", {})
        prompt = driver.render(None, request["messages"], request.get("tools"), **kwargs)
        assert driver.encode(TINY_MODEL, prompt) == chat["prompt_ids"]


def write_config(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_the_file_wins_over_the_config(driver, tmp_path):
    assert driver.render(None, folder=tmp_path) is None
    write_config(tmp_path, chat_template="config")
    assert driver.render(None, folder=tmp_path) == "config"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffile\r\n.\r\n")
    assert driver.render(None, folder=tmp_path) == "file\n."


def test_tools_choose_among_named_templates(driver, tmp_path):
    write_config(tmp_path, chat_template=[{"name": name, "template": name} for name in ("tool_use", "default")])
    assert driver.render(None, folder=tmp_path) == "default"
    assert driver.render(None, tools=[{}], folder=tmp_path) == "tool_use"


def test_special_tokens_come_from_the_config(driver, tmp_path):
    write_config(tmp_path, bos_token={"content": "<s>"}, eos_token="</s>", pad_token=None)
    source = "{{ bos_token }} {{ eos_token }} {{ pad_token is defined }} {{ tools }} {{ documents }}"
    assert driver.render(source, folder=tmp_path) == "<s> </s> False None None"
    assert driver.render(source, folder=tmp_path, bos_token="^").startswith("^ </s>")


def test_refuses_a_malformed_config(driver, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.raises(Refused, match=r"tokenizer_config\.json is not valid JSON"):
        driver.render(None, folder=tmp_path)


def test_kwargs_cannot_replace_the_conversation(driver):
    fields = {"messages": [], "tools": None, "add_generation_prompt": True}
    with pytest.raises(Refused, match="'messages' is a field of the request"):
        driver.call("render", TINY_MODEL, source="", kwargs={"messages": []}, **fields)


def test_refuses_deeply_nested_json(driver):
    with pytest.raises(Refused, match="nested more than 200 deep"):
        driver.render("", json.loads("[" * 300 + "]" * 300))


def test_refuses_a_deeply_nested_config(driver, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"a":' + "[" * 200_000 + "]" * 200_000 + ',"b":1,"c":2}')
    with pytest.raises(Refused, match=r"tokenizer_config\.json is nested more than 200 deep"):
        driver.render(None, folder=tmp_path)


def test_a_conversation_of_a_million_tokens_renders(driver):
    messages = [{"role": role, "content": "word " * 1000} for role in ["user", "assistant"] * 500]
    assert driver.render(None, messages).count("word") == 1_000_000


def test_too_much_work_fails_that_request_alone(serve):
    source = (
        "{% set text = messages[0].content %}"
        "{% for a in range(reads|d(0)) %}{{ text == text }}{% endfor %}"
        "{% for a in range(prints|d(1)) %}{{ text }}{% endfor %}"
    )
    server = serve(TINY_MODEL, "--chat-template", source)

    def tokenize(text, **kwargs):
        body = {"messages": [{"role": "system", "content": text}] * 2, "chat_template_kwargs": kwargs}
        status, reply = server.fetch("/tokenize", body)
        return status, json.loads(reply).get("error", {}).get("message", "").rpartition("the template ")[2]

    assert tokenize("a" * 100_000, reads=100_000) == (400, f"takes more than {2**25 + 2 * 1024} steps")
    assert tokenize("a" * 100_000, prints=100_000) == (400, f"makes a text of more than {128 << 20} bytes")
    assert tokenize("a") == (200, "")
