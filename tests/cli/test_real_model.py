"""SmolLM2-135M-Instruct, with its real weights, against what tools/tiny_model/make_smollm.py had from transformers."""

import json
import re

import pytest

from harness import DEVICE, ROOT, SMALL, winnow
from logprobs import LogprobError, compare_logprobs
from public_hub import hub_variables, public_file

EXPECTED = json.loads((ROOT / "tests/data/smollm.json").read_text(encoding="utf-8"))
MODEL = EXPECTED["model"]


@pytest.fixture(scope="module", autouse=True)
def available():
    public_file(MODEL, "model.safetensors")


def test_holds_a_chat():
    turns = EXPECTED["turns"]
    questions = "\n".join(turn["question"] for turn in turns)
    result = winnow("chat", MODEL, "--temperature", "0", *DEVICE, *SMALL, stdin=questions, **hub_variables())
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [turn["answer"] for turn in turns]
    assert re.findall(r"(\d+) prompt tokens", result.stderr) == [str(turn["prompt_tokens"]) for turn in turns]


# transformers in BF16 differs from itself in float32 by 0.038.
@pytest.mark.parametrize(("cache", "limit"), [("bfloat16", LogprobError(0.05, 0.15)), ("fp8", LogprobError(0.15, 0.5))])
def test_scores_a_text_as_transformers_does(serve, cache, limit):
    server = serve(MODEL, "--kv-cache-dtype", cache, **hub_variables())
    error = compare_logprobs(server.prompt_logprobs(EXPECTED["text"]), EXPECTED["logprobs"])
    print(f"logprobs differ by {error}")
    assert error.is_within(limit)
