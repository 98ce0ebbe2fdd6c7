"""DeepSeek-V3.2 as it is published: with no Jinja template."""

import json

import pytest

from harness import DEVICE, EXPECTED, MODEL, ROOT, THREE_DRAFTS, Server, winnow

SHARED = ROOT.parent / "shared/data/deepseek-v3.2-encoding"
BOS, EOS, USER, ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """The bundled weights under DeepSeek's settings. The last layer, which has no indexer, still shares one."""
    tmp_path = tmp_path_factory.mktemp("deepseek")
    for file in (ROOT / MODEL).iterdir():
        if file.name not in ("config.json", "chat_template.jinja"):
            (tmp_path / file.name).symlink_to(file)
    config = json.loads((ROOT / MODEL / "config.json").read_text())
    patch = json.loads((ROOT / "tests/data/relatives.json").read_text())["deepseek-v3.2"]["config"]
    kept = {key: config[key] for key in ("indexer_types", "indexer_rope_interleave", "quantization_config")}
    (tmp_path / "config.json").write_text(json.dumps(config | patch | kept))
    return tmp_path


@pytest.fixture(scope="module")
def drafting(deepseek, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), deepseek, *THREE_DRAFTS) as running:
        yield running


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def prompt_of(server, messages, thinking=None, **fields):
    request = {"messages": messages, "chat_template_kwargs": {"thinking": thinking}, **fields}
    return server.json("/detokenize", server.json("/tokenize", request))["prompt"]


def test_completions_work_with_and_without_drafts(serve, deepseek, drafting):
    prompt = EXPECTED["scored"][1]["ids"]
    fields = dict(max_tokens=40, temperature=0, logprobs=1, ignore_eos=True)
    reply = drafting.complete(prompt, **fields)
    assert reply["usage"]["completion_tokens"] == 40
    assert reply["choices"] == serve(deepseek).complete(prompt, **fields)["choices"]
    assert drafting.metrics()["spec_decode_num_accepted_tokens_total"] > 0


@pytest.mark.skipif(not SHARED.exists(), reason="DeepSeek's examples are not in the repository")
@pytest.mark.parametrize("name", ["", "_developer_tools"])
def test_published_examples(drafting, name):
    request = json.loads((SHARED / f"test_input{name}.json").read_text(encoding="utf-8"))
    expected = (SHARED / f"test_output{name}.txt").read_text(encoding="utf-8")
    assert prompt_of(drafting, thinking=True, **request) == expected.removesuffix("\n")


def test_a_turn_with_calls(drafting):
    functions = [{"name": "f", "arguments": '{"a": "北", "b": [1, true]}'}, {"name": "g", "arguments": "{}"}]
    asked = say("assistant", None, reasoning="Hm.", tool_calls=[{"function": each} for each in functions])
    history = [say("user", "Hi"), say("assistant", "Yes?", reasoning="Old."), say("user", "Go"), asked]
    messages = [say("system", "Be brief."), *history, say("tool", "1"), say("tool", "2")]
    tools = [{"function": {"name": "f"}}, {"function": {"name": "g"}}]
    system, turns = prompt_of(drafting, messages, True, tools=tools).split(USER, 1)
    assert system.startswith(f"{BOS}Be brief.\n\n## Tools\n\n")
    assert system.endswith('<functions>\n{"name": "f"}\n{"name": "g"}\n</functions>\n')
    assert turns.replace("｜DSML｜", "D") == (
        f"Hi{ASSISTANT}</think>Yes?{EOS}{USER}Go{ASSISTANT}<think>Hm.</think>\n\n<Dfunction_calls>\n"
        '<Dinvoke name="f">\n<Dparameter name="a" string="true">北</Dparameter>\n'
        '<Dparameter name="b" string="false">[1, true]</Dparameter>\n</Dinvoke>\n'
        f'<Dinvoke name="g">\n\n</Dinvoke>\n</Dfunction_calls>{EOS}\n\n'
        "<function_results>\n<result>1</result>\n<result>2</result>\n</function_results>\n\n<think>"
    )

    status, body = drafting.fetch("/v1/chat/completions", {"messages": [*messages, say("tool", "3")]})
    assert (status, b"answers no call" in body) == (400, True)


def test_instructions_stay_out_of_the_answer(drafting):
    messages = [say("developer", "A"), say("system", "B"), say("user", "Hi"), say("system", "C")]
    assert prompt_of(drafting, messages) == f"{BOS}A\n\nB{USER}Hi\n\nC{ASSISTANT}</think>"
    assert prompt_of(drafting, messages, reasoning_effort="high").endswith(f"C{ASSISTANT}<think>")


def test_chat_needs_no_flag(drafting, deepseek):
    reply = drafting.chat("Hello", max_tokens=4, tools=[{"function": {"name": "f"}}], ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 4
    command = ("generate", deepseek, *DEVICE, "--max-model-len", "256", "--max-tokens", "4", "--prompt", "Hello")
    assert winnow(*command).returncode == 0


def test_without_the_encoder_chat_asks_for_a_template(serve, deepseek):
    server = serve(deepseek, "--tokenizer-mode", "hf")
    status, body = server.fetch("/v1/chat/completions", {"messages": [say("user", "Hello")]})
    assert status == 400
    assert "The model has none: see --chat-template" in json.loads(body)["error"]["message"]
