"""`plan --compare`, cards by name, and advice on layouts."""

import shlex

import pytest

from harness import winnow
from plans import plan

FP8, INT4 = "bench/glm-5.2-fp8", "bench/glm-5.2-int4-int8mix"


def layouts(*arguments):
    return {layout["flags"]: layout for layout in plan(*arguments, "--compare")["layouts"]}


def test_each_layout_is_what_its_flags_plan():
    flags = (FP8, "--gpus", "8xH200", "--kv-cache-dtype", "fp8", "--max-model-len", "128K")
    found = layouts(*flags)
    assert {"-tp 8", "-tp 8 -dcp 4", "-tp 8 -dcp 8", "-tp 4 -pp 2", "-tp 2 -pp 4", "-pp 8"} < found.keys()
    for name, layout in found.items():
        assert plan(*flags, *shlex.split(name))["cache_tokens"] == layout["cache_tokens"]
    assert found["-pp 8"]["cache_tokens"] > 6 * found["-tp 8"]["cache_tokens"]
    # The projections of docs/performance.md, from a rank's measured step.
    assert next(iter(found)) == "-tp 8"
    assert 4.7 < 1000 / found["-tp 8"]["estimate"]["one_request_tokens_per_s"] < 5.0
    table = winnow("plan", *flags, "--compare").stdout
    assert "estimates" in table
    assert all(name in table for name in found)


def test_slow_links_favour_a_pipeline_under_load():
    found = layouts(INT4, "--gpus", "8xCMP170HX", "--max-model-len", "8K", "--kv-cache-dtype", "fp8")
    assert max(found, key=lambda name: found[name]["estimate"]["many_requests_tokens_per_s"]) == "-pp 8"


def test_a_card_given_by_its_size_gets_no_other_cards_speed():
    found = layouts(INT4, "--gpus", "8x64GiB", "--cuda-capability", "8.0")
    assert {layout["estimate"] for layout in found.values()} == {None}


def test_only_layouts_that_the_model_and_the_cards_allow_are_listed():
    assert layouts(FP8, "--gpus", "6xB200").keys() == {"-pp 6", "-tp 2 -pp 3", "-tp 2 -pp 3 -dcp 2"}
    assert layouts("bench/glm-5.3-flash-nvfp4", "--gpus", "2xH100,2xA100").keys() == {"-pp 4", "-tp 2 -pp 2"}
    report = plan(FP8, "--gpus", "4xRTX3090", "--compare")
    assert (report["fits"], report["layouts"]) == (False, [])
    assert any("--cpu-offload-gb auto" in remedy["change"] for remedy in report["remedies"])


@pytest.mark.parametrize(
    ("gpus", "device", "capability"),
    [("RTX3090", "RTX3090", "8.6"), ("2X rtx-pro-6000", "RTXPRO6000", "12.0"), ("1xa100-40gb", "A100-40GB", "8.0")],
)
def test_a_card_is_known_by_its_name(gpus, device, capability):
    (rank,) = plan("bench/mimo-7b", "--gpus", gpus)["ranks"]
    assert (rank["device"], rank["kernel_tier"].split(":")[0]) == (device, f"capability {capability}")


def test_an_unknown_card_gets_the_known_ones():
    result = winnow("plan", FP8, "--gpus", "8xV100")
    assert result.returncode == 2
    assert all(word in result.stderr for word in ("'V100'", "H200", "8x64GiB"))


def test_an_owner_of_eight_cards_is_advised_to_use_them():
    changes = [remedy["change"] for remedy in plan(FP8, "--gpus", "8xH200")["remedies"]]
    assert "-pp 8 on 8 GPUs" in changes


@pytest.mark.parametrize(
    ("flags", "advice"), [("-tp 6", "-tp 2 -pp 3"), ("-tp 3 -pp 2", "-pp 6"), ("-tp 16", "-tp 8 -pp 2")]
)
def test_a_group_that_cannot_be_formed_gets_another_layout(flags, advice):
    result = winnow("plan", FP8, "--gpus", "16xH200", *flags.split())
    assert result.stderr.endswith(f"The same GPUs can run as {advice}\n")
