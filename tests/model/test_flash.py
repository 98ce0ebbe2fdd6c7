"""GLM-5.3-Flash with random weights, against what transformers gives for them (tools/tiny_model/make_flash.py)."""

import json
import math

import numpy as np
import pytest

from architectures import CONFIGS, flattened, list_tensors
from editing import put_tensors, read_json
from formats import FORMATS
from generate import random_model, write_checkpoint
from harness import ROOT, Server, winnow
from logprobs import DRAFT_LIMITS, TARGET_LIMITS, LogprobError, compare_logprobs
from model_driver import score_runs
from plans import check_remedies
from tensors import rounded

CONFIG = CONFIGS["glm-5.3-flash"]
REFERENCE = read_json(ROOT / "tests/data/flash.json")
IDS = REFERENCE["ids"]
# Up to here attention is dense, so no near tie between keys can hide a mistake.
DENSE = CONFIG["index_topk"] + CONFIG["index_kpool"] - 1
DENSE_LIMIT = LogprobError(0.03, 0.15)
EXACT_ROWS = 256


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flash")
    write_checkpoint(random_model(CONFIG), FORMATS["bf16"], folder)
    put_tensors(folder, {"model.visual.post_layernorm.weight": rounded(np.ones(8), "BF16")})
    return folder


def score(model, *chunks, **settings):
    return score_runs(model, [(IDS, chunk) for chunk in chunks], **settings)[0]


def errors_beyond_limits(scores):
    ours, theirs = scores["logprobs"], REFERENCE["logprobs"]
    errors = {"dense": (compare_logprobs(ours[:DENSE], theirs[:DENSE]), DENSE_LIMIT)}
    errors["sparse"] = compare_logprobs(ours[DENSE:], theirs[DENSE:]), TARGET_LIMITS["bfloat16"]
    for step, pair in enumerate(zip(scores["draft_logprobs"], REFERENCE["draft_logprobs"], strict=True)):
        errors[f"draft {step}"] = compare_logprobs(*pair), DRAFT_LIMITS["bfloat16"]
    print({name: error for name, (error, _) in errors.items()})
    return [name for name, (error, limit) in errors.items() if not error.is_within(limit)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_prefill_and_decode_match_transformers(model, ranks):
    whole, *parts = score(model, len(IDS), EXACT_ROWS, 7, 1, ranks=ranks)
    assert not errors_beyond_limits(whole)
    assert not errors_beyond_limits(parts[0])
    assert parts[0] == parts[1] == parts[2]


@pytest.mark.parametrize(
    "mistake",
    [
        {"swiglu_limit": 1000},
        {"hc_sinkhorn_iters": 1},
        {"index_topk": 48},
        {"linear_attn_config": CONFIG["linear_attn_config"] | {"gate_lower_bound": -4}},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_a_mistake_breaks_a_limit(model, mistake):
    assert errors_beyond_limits(score(model, EXACT_ROWS, overrides={"text_config": mistake})[0])


def answers(server):
    """Random logits are flat, so a bias narrows the choice to where a draft is often right."""
    fields = dict(max_tokens=40, seed=0, ignore_eos=True, logprobs=0, logit_bias={"70": 12, "71": 12, "72": 12})
    prompts = [IDS[length : 2 * length] for length in (30, 50, 61, 1, 2, 83)]
    choices = server.complete(prompts, **fields)["choices"]
    return [(choice["text"], choice["logprobs"]["token_logprobs"]) for choice in choices]


def drafts(count, **settings):
    config = dict(method="mtp", num_speculative_tokens=count, adaptive=False) | settings
    return "--speculative-config", json.dumps(config)


def stages(count):
    return "-pp", str(count), "--device-ids", ",".join("0" * count)


FLAGS = ("--max-model-len", "128", "--max-num-batched-tokens", "64")
SETTINGS = {
    "1 draft": drafts(1),
    "3 drafts": drafts(3),
    "7 drafts": drafts(7),
    "waves": (*drafts(3), *stages(4), "--max-num-seqs", "1"),
    "no waves": (*drafts(3, waves=False), *stages(2)),
    "preemption": (*drafts(3), "--num-gpu-blocks-override", "2", "--block-size", "64"),
}


@pytest.fixture(scope="module")
def plain_answers(model, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), model, *FLAGS) as server:
        return answers(server)


@pytest.mark.parametrize("setting", SETTINGS)
def test_rejected_drafts_leave_no_trace(model, plain_answers, serve, setting):
    server = serve(model, *FLAGS, *SETTINGS[setting])
    assert answers(server) == plain_answers
    assert 0.05 < server.draft_acceptance() < 0.95
    if setting == "preemption":
        assert server.metrics()["num_preemptions_total"] > 0


@pytest.mark.parametrize("rows", ["64", "512"])
def test_offloaded_experts_are_clamped_too(model, serve, rows):
    """On a GPU, the CPU takes part in a small pass, and a large one streams the experts."""
    ours = serve(model, "--cpu-offload-gb", "1", "--max-num-batched-tokens", rows).prompt_logprobs(IDS)
    assert compare_logprobs(ours[:DENSE], REFERENCE["logprobs"][:DENSE]).is_within(DENSE_LIMIT)


def test_the_real_model_has_the_published_size_and_fits_four_ampere_cards():
    folder = ROOT / "bench/glm-5.3-flash-nvfp4"
    shapes = list_tensors(flattened(read_json(folder / "config.json")))
    assert round(sum(map(math.prod, shapes.values())) / 1e9, 2) == 320.76  # And 0.56 in the vision tower.
    cards = ("--gpus", "4x64GiB", "--cuda-capability", "8.0", "--max-model-len", "131072")
    result = winnow("plan", folder, "-tp", "4", *cards, *drafts(3))
    assert result.returncode == 0, result.stderr


def test_cards_that_are_too_small_get_remedies_that_work():
    cards = ("--gpus", "4x48GiB", "--cuda-capability", "8.0", "--max-model-len", "8192")
    changes = check_remedies("bench/glm-5.3-flash-nvfp4", "-tp", "4", *cards)
    assert changes
    assert not any("-dcp" in change for change in changes)


def test_a_repeated_prompt_is_computed_again(model, serve):
    server = serve(model)
    assert "Prefix caching is off" in server.log()
    first, second = (server.complete(IDS[:200], max_tokens=4, seed=0, logprobs=0)["choices"] for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-tp", "2", "-dcp", "2", "--gpus", "2x64GiB"), "must be 1 for a model with recurrent layers"),
        (("--hf-overrides", '{"index_kpool": 16}'), "index_kpool is 16; it must be 4"),
        (("--hf-overrides", '{"hc_mult": 2}'), "hc_mult is 2; it must be 4"),
        (("--hf-overrides", '{"index_kpool_always_select_tail": false}'), "only true is supported"),
    ],
)
def test_what_cannot_run_is_refused(model, flags, message):
    assert message in winnow("plan", model, "--load-format", "dummy", *flags).stderr
