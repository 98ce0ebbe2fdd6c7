"""`winnow plan` with routed experts in host memory."""

import pytest

from harness import MODEL, THREE_DRAFTS, winnow
from plans import GIB, check_remedies, column, plan

INT4 = "bench/glm-5.2-int4-int8mix"
LAYER = 256 * 3 * 6144 * 2048 * (4 + 16 / 128) / 8  # A layer's routed experts, with their scales.
WORKSTATION = (INT4, "--gpus", "1x96GiB", "--cuda-capability", "12.0", "--host-memory", "500GiB")
AUTO = ("--cpu-offload-gb", "auto")


def test_one_gpu_runs_the_whole_model():
    report = plan(*WORKSTATION, *AUTO, *THREE_DRAFTS)
    (rank,) = report["ranks"]
    assert report["fits"]
    assert (rank["offloaded_layers"], report["max_model_len"], report["max_num_batched_tokens"]) == (76, 131072, 16384)
    assert rank["offloaded_bytes"] == pytest.approx(77 * LAYER, rel=0.002), "the MTP layer's are int8"
    assert rank["expert_cache_bytes"] > 40 * GIB
    assert rank["draft_weight_bytes"] < GIB
    parts = ("weight", "cache", "expert_cache", "workspace", "graph", "driver")
    assert rank["total_bytes"] == sum(rank[f"{part}_bytes"] for part in parts)
    assert "--max-model-len" in report["warnings"][0]


@pytest.mark.parametrize("layout", ["-pp 4", "-tp 4", "-pp 2 -tp 2"])
def test_four_small_gpus_hold_every_expert_once(layout):
    rig = ("--gpus", "4x24GiB", "--cuda-capability", "8.6", "--host-memory", "500GiB", *layout.split())
    report = plan(INT4, *rig, *AUTO)
    assert report["fits"]
    assert sum(column(report, "offloaded_bytes")) == pytest.approx(75 * LAYER, rel=0.005), "with padding"


@pytest.mark.parametrize("model", [INT4, "bench/glm-5.2-nvfp4"])
def test_the_stage_with_the_mtp_layer_takes_its_share_of_layers(model):
    rig = ("--gpus", "4x24GiB", "--cuda-capability", "8.6", "--host-memory", "500GiB", "-pp", "4")
    assert min(column(plan(model, *rig, *AUTO, *THREE_DRAFTS), "layer_count")) >= 10


def test_stages_that_nearly_fit_offload_few_layers():
    rig = ("--gpus", "5x96GiB", "-pp", "5", "--host-memory", "500GiB", "--max-model-len", "500000")
    report = plan(INT4, *rig, *AUTO)
    assert report["fits"]
    assert 0 < sum(column(report, "offloaded_layers")) <= 8


@pytest.mark.parametrize("rig", ["--gpus 4x24GiB -tp 4 --cuda-capability 8.6", "--gpus 1x40GiB"])
def test_the_default_context_leaves_an_expert_cache(rig):
    report = plan(INT4, *rig.split(), "--host-memory", "500GiB", *AUTO)
    assert 32768 < report["max_model_len"] < 131072
    assert min(column(report, "expert_cache_bytes")) > 2 * GIB


def test_the_default_expert_cache_keeps_to_the_utilization_when_the_kv_cache_is_set():
    report = plan(*WORKSTATION, *AUTO, "--kv-cache-memory-bytes", "4G", "--gpu-memory-utilization", "0.5")
    assert 44 * GIB < report["ranks"][0]["total_bytes"] <= 48 * GIB


def test_a_number_is_a_ceiling_in_whole_layers():
    rig = (INT4, "--gpus", "1x500GiB", "--host-memory", "1TiB", "--max-model-len", "8K")
    (whole,) = plan(*rig)["ranks"]
    (rank,) = plan(*rig, "--cpu-offload-gb", "80", "--expert-cache-gb", "1.5")["ranks"]
    assert (rank["offloaded_layers"], rank["expert_cache_bytes"]) == (80 * GIB // LAYER, 1.5 * GIB)
    assert whole["weight_bytes"] - rank["weight_bytes"] == rank["offloaded_layers"] * LAYER


def test_auto_takes_as_few_layers_as_fit():
    rig = (INT4, "--gpus", "1x300GiB", "--host-memory", "500GiB", "--max-model-len", "32K", "--expert-cache-gb", "10")
    (rank,) = plan(*rig, *AUTO)["ranks"]
    assert plan(*rig, "--cpu-offload-gb", str(rank["offloaded_bytes"] / GIB + 1))["fits"]
    assert not plan(*rig, "--cpu-offload-gb", str(rank["offloaded_bytes"] / GIB - 1))["fits"]


def test_auto_changes_nothing_where_the_model_fits():
    rig = (INT4, "--gpus", "8x64GiB", "-pp", "8")
    assert plan(*rig, *AUTO) == plan(*rig)


def test_auto_gives_up_expert_cache_before_it_would_swap():
    rig = (INT4, "--gpus", "1x300GiB", "--max-model-len", "32K", *AUTO, "--host-memory")
    (roomy,) = plan(*rig, "500GiB")["ranks"]
    assert roomy["expert_cache_bytes"] >= roomy["offloaded_bytes"] / 4
    tight = plan(*rig, f"{roomy['offloaded_bytes'] // GIB}GiB")
    assert tight["fits"]
    assert tight["ranks"][0]["offloaded_layers"] < roomy["offloaded_layers"]


def test_what_would_swap_is_refused():
    arguments = (*WORKSTATION, "--cpu-offload-gb", "400", "--host-memory", "256GiB", "--max-model-len", "32K")
    assert "host memory" in plan(*arguments)["shortfall"]
    assert any("GiB of free host memory" in change for change in check_remedies(*arguments))


def test_each_host_has_its_own_memory():
    rig = (INT4, "--gpus", "2x48GiB", "-pp", "2", *AUTO, "--host-memory", "200GiB")
    assert (plan(*rig)["fits"], plan(*rig, "--nnodes", "2")["fits"]) == (False, True)


def test_offloading_is_offered_as_a_remedy():
    assert "--cpu-offload-gb auto" in check_remedies(*WORKSTATION, "--max-model-len", "32K")
    assert "no --expert-cache-gb" in check_remedies(
        *WORKSTATION, *AUTO, "--expert-cache-gb", "90", "--max-model-len", "32K"
    )


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((MODEL, "--device", "cpu", *AUTO[:1], "10"), "the CPU holds all weights"),
        (("bench/mimo-7b", "--gpus", "1x80GiB", *AUTO), "this model has none"),
        ((INT4, "--gpus", "1x500GiB", "--cpu-offload-gb", "4"), "one layer's routed experts take more"),
        ((INT4, "--gpus", "1x500GiB", "--expert-cache-gb", "4"), "no effect without --cpu-offload-gb"),
    ],
)
def test_a_flag_without_effect_says_so(arguments, reason):
    report = plan(*arguments)
    assert column(report, "offloaded_layers") == [0]
    assert any(reason in warning for warning in report["warnings"])


@pytest.mark.parametrize("flag", ["--cpu-offload-gb", "--expert-cache-gb"])
@pytest.mark.parametrize("value", ["-1", "80GB", "nan", "1e30"])
def test_a_bad_size_is_refused_by_name(flag, value):
    result = winnow("plan", MODEL, f"{flag}={value}")
    assert result.returncode != 0
    assert flag in result.stderr
    assert value in result.stderr
