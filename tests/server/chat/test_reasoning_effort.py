"""Requests for more or less reasoning, on templates that know only some of the levels."""

import pytest

from harness import MODEL, ROOT, Server

GLM_5_2 = ROOT.parent / "shared/data/chat-templates/glm-5.2.jinja"

# As GLM-5.3's behaves: it has no switch for thinking, and takes a level that it does not know for the maximum.
THREE_LEVELS = (
    "{% set level = reasoning_effort if reasoning_effort in ('low', 'high') else 'max' %}"
    "<|system|>Reasoning Effort: {{ level | capitalize }}<|user|>{{ messages[0].content }}<|assistant|><think>"
)


@pytest.fixture(scope="module")
def three_levels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "template.jinja").write_text(THREE_LEVELS)
    with Server(folder, MODEL, "--chat-template", folder / "template.jinja") as running:
        yield running


def prompt_of(server, **fields):
    return server.chat("Hi", max_tokens=1, return_prompt_text=True, **fields)["prompt_text"]


@pytest.mark.parametrize(
    ("fields", "level"),
    [
        ({}, "Max"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "Max"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "Low"),
        ({"chat_template_kwargs": {"thinking": False, "reasoning_effort": "high"}}, "Low"),
        ({"chat_template_kwargs": {"reasoning_effort": "minimal"}}, "Low"),
        *(({"reasoning_effort": effort}, "Low") for effort in ("none", "minimal", "low")),
        *(({"reasoning_effort": effort}, "High") for effort in ("medium", "high")),
        *(({"reasoning_effort": effort}, "Max") for effort in ("xhigh", "max")),
    ],
    ids=str,
)
def test_a_request_gets_the_least_level_that_is_not_below_its_own(three_levels, fields, level):
    assert prompt_of(three_levels, **fields) == f"<|system|>Reasoning Effort: {level}<|user|>Hi<|assistant|><think>"


@pytest.mark.skipif(not GLM_5_2.exists(), reason="GLM-5.2's template is not here")
def test_glm_5_2_can_stop_thinking_but_has_nothing_below_high(serve):
    server = serve(MODEL, "--chat-template", GLM_5_2)
    assert "Effort: Max" in prompt_of(server)
    assert "Effort: High" in prompt_of(server, reasoning_effort="low")
    assert prompt_of(server, reasoning_effort="none") == "[gMASK]<sop><|user|>Hi<|assistant|><think></think>"
