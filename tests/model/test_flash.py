"""GLM-5.3-Flash with random weights, against what transformers gives for them (tools/tiny_model/make_flash.py)."""

import json
import math
import os
from random import Random

import pytest

from architectures import CONFIGS, flash_at_true_sizes, flattened, list_tensors
from editing import edit_json, read_json
from formats import FLASH_FORMATS, FORMATS
from generate import random_model, write_checkpoint
from harness import ROOT, SANITIZED, Server, winnow
from logprobs import DRAFT_LIMITS, TARGET_LIMITS, LogprobError, compare_logprobs
from model_driver import score_runs
from plans import GIB, check_remedies, plan

CONFIG = CONFIGS["glm-5.3-flash"]
REFERENCE = read_json(ROOT / "tests/data/flash.json")
IDS = REFERENCE["ids"]
# Up to here attention is dense, so no near tie between keys can hide a mistake.
DENSE = CONFIG["index_topk"] + CONFIG["index_kpool"] - 1
DENSE_LIMIT = LogprobError(0.03, 0.15)
EXACT_ROWS = 256
TWO_LAYERS = {"num_hidden_layers": 2, **{key: CONFIG[key][:2] for key in ("layer_types", "mlp_layer_types")}}


def score(flash, *chunks, **settings):
    return score_runs(flash, [(IDS, chunk) for chunk in chunks], **settings)[0]


def errors_beyond_limits(scores, reference=REFERENCE, dense=DENSE):
    ours, theirs = scores["logprobs"], reference["logprobs"]
    errors = {"dense": (compare_logprobs(ours[:dense], theirs[:dense]), DENSE_LIMIT)}
    errors["sparse"] = compare_logprobs(ours[dense:], theirs[dense:]), TARGET_LIMITS["bfloat16"]
    for step, pair in enumerate(zip(scores["draft_logprobs"], reference["draft_logprobs"], strict=True)):
        errors[f"draft {step}"] = compare_logprobs(*pair), DRAFT_LIMITS["bfloat16"]
    print({name: error for name, (error, _) in errors.items()})
    return [name for name, (error, limit) in errors.items() if not error.is_within(limit)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_prefill_and_decode_match_transformers(flash, ranks):
    whole, *parts = score(flash, len(IDS), EXACT_ROWS, 7, 1, ranks=ranks)
    assert not errors_beyond_limits(whole)
    assert not errors_beyond_limits(parts[0])
    assert parts[0] == parts[1] == parts[2]


@pytest.mark.parametrize("name", FLASH_FORMATS)
def test_quantised_weights_match_transformers(tmp_path, name):
    write_checkpoint(random_model(CONFIG), FLASH_FORMATS[name], tmp_path)
    for scores in score(tmp_path, len(IDS), EXACT_ROWS):
        assert compare_logprobs(scores["logprobs"][:DENSE], REFERENCE["formats"][name]).is_within(DENSE_LIMIT)


def test_the_fp8_release_names_its_exclusions_without_the_language_model(tmp_path):
    write_checkpoint(random_model(CONFIG), FLASH_FORMATS["fp8"], tmp_path)
    settings = read_json(tmp_path / "config.json")["quantization_config"]

    def with_exclusions(names):
        edit_json(tmp_path / "config.json", quantization_config=settings | {"modules_to_not_convert": names})
        return score(tmp_path, EXACT_ROWS), plan(tmp_path, "--load-format", "dummy")["ranks"][0]["matrix_kernels"]

    names = settings["modules_to_not_convert"]
    short = [name.replace("language_model.", "") for name in names]
    assert "model.layers.0.self_attn.q_proj" in short
    assert with_exclusions(short) == with_exclusions(names) != with_exclusions([])


def test_indexer_types_has_entries_for_recurrent_layers_too(flash):
    listed = score(flash, EXACT_ROWS, overrides={"indexer_types": ["full"] * CONFIG["num_hidden_layers"]})
    assert listed == score(flash, EXACT_ROWS)


@pytest.mark.skipif(os.environ.get("WINNOW_TWIN") != "full", reason="needs a GPU, and WINNOW_TWIN=full")
def test_layers_at_the_true_sizes_match_transformers(tmp_path):
    config, reference = flash_at_true_sizes(), read_json(ROOT / "tests/data/flash_true_sizes.json")
    write_checkpoint(random_model(config), FORMATS["bf16"], tmp_path)
    runs = [(reference["ids"], chunk) for chunk in (len(reference["ids"]), 700, 200, 4)]
    for settings in ({}, {"capability": 80}, {"ranks": 4}, {"cache": "fp8"}):
        *results, decoded = score_runs(tmp_path, runs, **settings)[0]
        assert not any(errors_beyond_limits(each, reference, config["index_topk"] + 3) for each in results)
        assert decoded == results[-1]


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
def test_a_mistake_breaks_a_limit(flash, mistake):
    assert errors_beyond_limits(score(flash, EXACT_ROWS, overrides={"text_config": mistake})[0])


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
def plain_answers(flash, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), flash, *FLAGS) as server:
        return answers(server)


@pytest.mark.parametrize("setting", SETTINGS)
def test_rejected_drafts_leave_no_trace(flash, plain_answers, serve, setting):
    server = serve(flash, *FLAGS, *SETTINGS[setting])
    assert answers(server) == plain_answers
    assert 0.05 < server.draft_acceptance() < 0.95
    if setting == "preemption":
        assert server.metrics()["num_preemptions_total"] > 0


@pytest.mark.parametrize("partition", ["1,3", "3,1"])
def test_a_stage_may_have_no_cache_or_no_state(flash, plain_answers, serve, partition):
    flags = (*FLAGS, *drafts(3), *stages(2), "--kv-offloading-size", "0.01")
    assert answers(serve(flash, *flags, VLLM_PP_LAYER_PARTITION=partition)) == plain_answers


@pytest.mark.parametrize("rows", ["64", "512"])
def test_offloaded_experts_are_clamped_too(flash, serve, rows):
    """On a GPU, the CPU takes part in a small pass, and a large one streams the experts."""
    ours = serve(flash, "--cpu-offload-gb", "1", "--max-num-batched-tokens", rows).prompt_logprobs(IDS)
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


def test_snapshots_take_a_third_of_what_the_context_leaves():
    flags = ("bench/glm-5.3-flash-nvfp4", "-tp", "4", "--gpus", "4x64GiB", "--max-model-len", "131072")
    usual, without = plan(*flags), plan(*flags, "--no-enable-prefix-caching")
    snapshots = usual["ranks"][0]["state_bytes"] - without["ranks"][0]["state_bytes"]
    assert 0.3 < snapshots / (without["cache_tokens"] * without["cache_bytes_per_token"] / 4) < 0.4
    assert 136 < 4 * snapshots / usual["state_snapshots"] / 2**20 < 150
    assert plan(*flags, "--num-state-snapshots", "5")["state_snapshots"] == 5
    tiered = plan(*flags, "--kv-offloading-size", "3")
    assert 2.99 * GIB < sum(rank["host_bytes"] for rank in tiered["ranks"]) <= 3 * GIB
    assert tiered["host_state_snapshots"] == 8


def turn(server, prompt, length):
    """Returns the conversation after it, the answer's logprobs, and the tokens that came from the cache."""
    fields = dict(max_tokens=length, seed=0, ignore_eos=True, logprobs=0, logit_bias={"70": 12, "71": 12, "72": 12})
    reply = server.complete(prompt, return_token_ids=True, **fields)
    (choice,) = reply["choices"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"], cached


CACHED = ("--max-model-len", "512", "--max-num-batched-tokens", "128", "--enable-prompt-tokens-details")
# One conversation fills both the pages and the snapshots, so the next sends them to host memory.
TIERED = ("--num-gpu-blocks-override", "8", "--num-state-snapshots", "3", "--kv-offloading-size", "0.05")
LAYOUTS = {
    "drafts": (*drafts(3), *TIERED),
    "waves": (*drafts(3), *stages(4), *TIERED),
    "tp": ("-tp", "2", "--device-ids", "0,0", *TIERED),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_hit_in_either_tier_changes_no_bit(flash, serve, layout):
    cold, warm = (serve(flash, *CACHED, *LAYOUTS[layout], *off) for off in (["--no-enable-prefix-caching"], []))
    history, *_ = turn(warm, IDS[:150], 120)
    turns = {256: history + IDS[:9], 128: history[:148] + IDS[:9]}  # With the answer, and without it.
    expected = {cached: (*turn(cold, prompt, 8)[:2], cached) for cached, prompt in turns.items()}
    assert {cached: turn(warm, prompt, 8) for cached, prompt in turns.items()} == expected
    assert warm.metrics()["external_prefix_cache_hits_total"] == 0
    for seed in (1, 2):
        turn(warm, Random(seed).choices(IDS, k=445), 8)
    assert {cached: turn(warm, prompt, 8) for cached, prompt in turns.items()} == expected
    assert warm.metrics()["external_prefix_cache_hits_total"] == 256


@pytest.mark.skipif(SANITIZED, reason="takes too long")
def test_an_agents_next_turn_reuses_its_conversation(flash, serve):
    """The answer is over a tenth of it, so the snapshot at the prompt's end would not be enough."""
    server = serve(flash, "--hf-overrides", json.dumps(TWO_LAYERS), "--enable-prompt-tokens-details")
    history, *_ = turn(server, Random(0).choices(IDS, k=17_500), 2_500)
    assert turn(server, history + IDS[:50], 1)[2] == 19_968


def test_it_reasons_and_calls_tools_whatever_enable_thinking_says(flash, serve, tmp_path):
    """As GLM-5.3-Flash's does, this template always opens the reasoning."""
    template = (flash / "chat_template.jinja").read_text().replace("enable_thinking is defined", "false")
    (tmp_path / "template.jinja").write_text(template)
    server = serve(flash, "--chat-template", tmp_path / "template.jinja")
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "weather", "parameters": city | {"additionalProperties": False}}}
    fields = dict(chat_template_kwargs={"enable_thinking": False}, thinking_token_budget=3, logit_bias={"70": 100})
    letter = server.json("/detokenize", {"tokens": [70]})["prompt"]
    message = server.chat("Hi", max_tokens=6, **fields)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (letter * 3, letter * 2)
    reply = server.chat("Hi", tools=[tool], tool_choice=tool, parallel_tool_calls=False, max_tokens=80, **fields)
    message = reply["choices"][0]["message"]
    (call,) = (each["function"] for each in message["tool_calls"])
    assert (message["reasoning"], call["name"], json.loads(call["arguments"])) == (
        letter * 3,
        "weather",
        {"city": "Oslo"},
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-tp", "2", "-dcp", "2", "--gpus", "2x64GiB"), "must be 1 for a model with recurrent layers"),
        (("--hf-overrides", '{"index_kpool": 16}'), "index_kpool is 16; it must be 4"),
        (("--num-state-snapshots", "1"), "--num-state-snapshots must be from 2"),
        (("--kv-offloading-size", "0.001"), "at least two pages and two snapshots"),
        (("--hf-overrides", '{"hc_mult": 2}'), "hc_mult is 2; it must be 4"),
        (("--hf-overrides", '{"index_kpool_always_select_tail": false}'), "only true is supported"),
    ],
)
def test_what_cannot_run_is_refused(flash, flags, message):
    assert message in winnow("plan", flash, "--load-format", "dummy", *flags).stderr
