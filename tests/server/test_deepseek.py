"""DeepSeek-V3.2 as it is published: with no Jinja template."""

import json

import pytest

from harness import DEVICE, EXPECTED, MODEL, ROOT, THREE_DRAFTS, winnow


@pytest.fixture
def deepseek(tmp_path):
    """The bundled weights under DeepSeek's settings. The last layer, which has no indexer, still shares one."""
    for file in (ROOT / MODEL).iterdir():
        if file.name not in ("config.json", "chat_template.jinja"):
            (tmp_path / file.name).symlink_to(file)
    config = json.loads((ROOT / MODEL / "config.json").read_text())
    patch = json.loads((ROOT / "tests/data/relatives.json").read_text())["deepseek-v3.2"]["config"]
    kept = {key: config[key] for key in ("indexer_types", "indexer_rope_interleave", "quantization_config")}
    (tmp_path / "config.json").write_text(json.dumps(config | patch | kept))
    return tmp_path


def test_completions_work_with_and_without_drafts(serve, deepseek):
    prompt = EXPECTED["scored"][1]["ids"]
    fields = dict(max_tokens=40, temperature=0, logprobs=1, ignore_eos=True)
    drafting = serve(deepseek, *THREE_DRAFTS)
    reply = drafting.complete(prompt, **fields)
    assert reply["usage"]["completion_tokens"] == 40
    assert reply["choices"] == serve(deepseek).complete(prompt, **fields)["choices"]
    assert drafting.metrics()["spec_decode_num_accepted_tokens_total"] > 0


def test_chat_asks_for_a_template(serve, deepseek):
    status, body = serve(deepseek).fetch("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]})
    assert status == 400
    assert "The model has none: see --chat-template" in json.loads(body)["error"]["message"]

    command = ("generate", deepseek, *DEVICE, "--max-model-len", "256", "--max-tokens", "4", "--prompt", "Hello")
    refused = winnow(*command)
    assert refused.returncode == 1
    assert "--chat-template" in refused.stderr
    assert winnow(*command, "--raw").returncode == 0
