"""`winnow plan`, and the plan that `serve` makes."""

import re
import shutil

import pytest

from harness import MODEL, ROOT, THREE_DRAFTS, winnow
from plans import GIB, changed, check_remedies, column, plan

GLM_5_3 = ROOT.parent / "shared/configs/glm-5.3-nvfp4"
AMPERE_RIG = "-pp 8 --gpus 8x64GiB --cuda-capability 8.0 --gpu-memory-utilization 0.90 --max-model-len 32768".split()


def test_int4_fits_eight_ampere_cards_with_drafts_and_graphs():
    report = plan("bench/glm-5.2-int4-int8mix", *AMPERE_RIG, *THREE_DRAFTS)
    assert report["fits"]
    counts = column(report, "layer_count")
    assert column(report, "first_layer") == [sum(counts[:i]) for i in range(8)]
    assert sum(counts) == 78
    assert counts[-1] == min(counts) < 9, "the last stage has the head and the draft layer"
    assert max(column(report, "total_bytes")) <= 0.9 * 64 * GIB
    assert min(column(report, "graph_bytes")) > 0
    assert [size > 0 for size in column(report, "draft_weight_bytes")] == [False] * 7 + [True]
    embedding = 154880 * 6144 * 2  # The last stage has a copy, for drafts.
    assert sum(column(report, "weight_bytes")) - embedding == pytest.approx(377.4 * GIB, rel=0.002)
    for rank in report["ranks"]:
        parts = ("weight", "cache", "workspace", "graph", "driver")
        assert rank["total_bytes"] == sum(rank[f"{part}_bytes"] for part in parts)
        assert "8.0" in rank["kernel_tier"]
        assert "int4" in max(rank["matrix_kernels"], key=rank["matrix_kernels"].get).lower()


def test_fp8_does_not_and_the_plan_says_what_would():
    arguments = ("bench/glm-5.2-fp8", *AMPERE_RIG, *THREE_DRAFTS)
    more_gpus, more_memory, offloading = check_remedies(*arguments)
    assert offloading.endswith("--cpu-offload-gb auto")
    gpus, gibibytes = int(more_gpus.split()[1]), int(more_memory.split()[0])
    assert not plan(*changed(arguments, f"-pp {gpus - 1} on {gpus - 1} GPUs"))["fits"]
    assert not plan(*changed(arguments, f"{gibibytes - 1} GiB of free GPU memory"))["fits"]

    result = winnow("plan", *arguments)
    assert result.returncode == 1
    assert "does not fit" in result.stdout
    assert more_gpus in result.stdout


def test_every_kind_of_remedy_holds():
    flags = ("--gpu-memory-utilization", "0.5", "--max-model-len", "32K", *THREE_DRAFTS)
    (rank,) = plan(MODEL, "--gpus", "1x8GiB", "--num-gpu-blocks-override", "512", *flags)["ranks"]
    just_too_small = 2 * (rank["total_bytes"] - (1 << 20))
    changes = check_remedies(MODEL, "--gpus", f"1x{just_too_small / (1 << 20)}MiB", *flags)
    assert [re.sub(r"\d+", "N", change) for change in changes] == [
        "--max-model-len N",
        "no --speculative-config",
        "--enforce-eager",
        "--max-num-seqs N",
        "--max-num-batched-tokens N",
        "--kv-cache-dtype fpN",
        "--gpu-memory-utilization N.N",
        "-pp N on N GPUs",
        "N GiB of free GPU memory",
    ]
    assert "--gpu-memory-utilization 0.51" in changes


def test_flags_are_combined_where_none_is_enough():
    changes = check_remedies(MODEL, "--gpus", "1x700MiB", "--max-model-len", "32K", *THREE_DRAFTS)
    assert " and " in changes[0]


@pytest.mark.parametrize(
    ("model", "dtype", "target", "draft"),
    [
        ("glm-5.2", "auto", 92_628, 1_284),
        ("glm-5.2", "fp8_ds_mla", 53_940, 788),
        ("glm-5.2", "fp8", 53_940, 788),
        ("deepseek-v3.2", "bfloat16", 78_324, 1_284),
        ("deepseek-v3.2", "fp8_e4m3", 48_068, 788),
        ("mimo-7b", "auto", 147_456, 4_096),
        ("mimo-7b", "fp8", 73_728 + 1_152, 2_048 + 32),  # vLLM has no scales for each token.
    ],
)
def test_a_token_takes_as_much_cache_as_in_vllm(model, dtype, target, draft):
    arguments = (f"bench/{model}", "--gpus", "2000GiB", "--kv-cache-dtype", dtype)
    assert plan(*arguments)["cache_bytes_per_token"] == target
    report = plan(*arguments, *THREE_DRAFTS)
    assert report["cache_bytes_per_token"] == target + draft
    assert column(report, "cache_bytes") == [report["cache_tokens"] * (target + draft)]
    assert report["kv_cache_dtype"] == ("fp8_e4m3" if dtype.startswith("fp8") else "bfloat16")


@pytest.mark.parametrize(
    ("model", "capability", "quantizes"),
    [
        ("fp8", "9.0", True),
        ("fp8", "8.0", False),
        ("int4-int8mix", "9.0", False),
        ("nvfp4", "12.0", True),
        ("fp8", "12.0", True),
        ("int4-int8mix", "12.0", False),
    ],
)
def test_one_flag_keeps_activations_in_bf16(model, capability, quantizes):
    """Quantised ones show in the workspace, except on 10.x, where BF16 GEMMs take the same."""
    arguments = (f"bench/glm-5.2-{model}", "--gpus", "2000GiB", "--cuda-capability", capability)
    auto, bf16 = (
        column(plan(*arguments, *flags), "workspace_bytes")[0] for flags in ((), ("--activation-dtype", "bfloat16"))
    )
    assert auto > bf16 if quantizes else auto == bf16


@pytest.mark.skipif(not GLM_5_3.exists(), reason="NVIDIA's config is not here")
def test_nvidias_glm_5_3_has_fp8_dense_layers_and_nvfp4_experts():
    flags = ("--gpus", "2000GiB", *THREE_DRAFTS)
    mixed, older = plan(GLM_5_3, *flags), plan("bench/glm-5.2-nvfp4", *flags)
    assert (mixed["fits"], mixed["kv_cache_dtype"]) == (True, "fp8_e4m3")
    kernels, older_kernels = (report["ranks"][0]["matrix_kernels"] for report in (mixed, older))
    dense_weights = 3 * 3 * 6144 * 12288
    assert kernels["fp8"] == pytest.approx(dense_weights, rel=0.01)
    assert (kernels["fp4"], kernels["bf16"]) == (older_kernels["fp4"], older_kernels["bf16"] - 2 * dense_weights)


def test_auto_is_the_longest_context_that_fits():
    arguments = ("bench/glm-5.2-fp8", "--gpus", "8x108GiB", "-pp", "8", "--max-model-len")
    longest = plan(*arguments, "auto")["max_model_len"]
    assert 8192 < longest < 1 << 20
    assert plan(*arguments, str(longest))["fits"]
    assert not plan(*arguments, str(longest + 1))["fits"]


def test_the_partition_follows_the_gpus_unless_the_environment_sets_it():
    arguments = ("bench/glm-5.2-fp8", "--gpus", "600GiB,300GiB", "-pp", "2", "--max-model-len", "8K")
    first, second = column(plan(*arguments), "layer_count")
    assert first > 1.7 * second
    report = plan(*arguments, VLLM_PP_LAYER_PARTITION="39,39")
    assert column(report, "layer_count") == [39, 39]
    assert "rank 1" in report["shortfall"]
    assert report["remedies"][0]["change"] == "no VLLM_PP_LAYER_PARTITION"


def test_ranks_on_one_device_divide_it():
    report = plan(MODEL, "--gpus", "2x10GiB", "-pp", "3", "--device-ids", "0,0,1", "--gpu-memory-utilization", "0.5")
    assert column(report, "budget_bytes") == [2.5 * GIB, 2.5 * GIB, 5 * GIB]
    assert column(plan(MODEL, "--device", "cpu", "-pp", "4"), "layer_count") == [1, 1, 1, 1]


def test_a_config_alone_plans_as_the_weights_do(tmp_path):
    for name in ("config.json", "model.safetensors.index.json"):
        shutil.copy(ROOT / MODEL / name, tmp_path)
    assert plan(tmp_path, "--gpus", "8GiB", *THREE_DRAFTS) == plan(MODEL, "--gpus", "8GiB", *THREE_DRAFTS)
    assert "config.json alone" in winnow("plan", tmp_path, "--gpus", "8GiB").stderr
    assert "config.json alone" not in winnow("plan", MODEL, "--gpus", "8GiB").stderr


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        *((["--gpus", gpus], 2, "--gpus") for gpus in ("8", "8x64", "0x64GiB", "x64GiB", "8x-1GiB", "8GiB,", "nanG")),
        (["--gpus", "3x8GiB", "-tp", "3"], 1, "--tensor-parallel-size"),
        (["--block-size", "0"], 2, "--block-size"),
        (["--gpus", "8GiB", "--cuda-capability", "7.5"], 1, "at least 8.0"),
        (["--gpus", "8GiB", "--device", "cpu"], 1, "--device cpu"),
        (["--gpus", "2x8GiB", "-pp", "3"], 1, "--gpus describes 2"),
        (["--gpus", "8x8GiB", "-pp", "5"], 1, "only 4 layers"),
        (["--gpus", "2x8GiB", "-pp", "2", "--device-ids", "1"], 1, "--device-ids"),
    ],
)
def test_a_bad_machine_is_refused(arguments, status, named):
    result = winnow("plan", MODEL, *arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert named in result.stderr


@pytest.mark.parametrize(("block_size", "blocks"), [(1, 640), (16, 40), (48, 13), (128, 5)])
def test_blocks_of_any_size_hold_their_tokens(block_size, blocks):
    flags = ("--block-size", str(block_size), "--num-gpu-blocks-override", str(blocks))
    report = plan(MODEL, "--device", "cpu", *flags, "--max-model-len", str(block_size * blocks))
    assert report["cache_tokens"] == 640


def test_serve_logs_the_same_plan_before_it_loads(serve):
    flags = ("--device", "cpu", "--threads", "1", "--kv-cache-memory-bytes", "20M", "--max-num-seqs", "4")
    *table, _, verdict = winnow("plan", MODEL, *flags, "--port", "1", *THREE_DRAFTS).stdout.splitlines()
    assert verdict == "The model fits."
    server = serve(MODEL, *flags, *THREE_DRAFTS)
    logged = server.log().partition("Loading")[0]
    assert len(table) == 7
    for line in table:
        cells = re.split(r"  +", line.strip())
        assert " ".join(cells[:9]) in re.sub(r"  +", " ", logged), "the CPU's budget comes next, and varies"
    assert f"context of {server.client.models.list().data[0].max_model_len}" in logged


def test_serve_refuses_what_does_not_fit():
    result = winnow("serve", MODEL, "--port", "0", "--num-gpu-blocks-override", "2", "--max-model-len", "1K")
    assert result.returncode == 1
    assert "--max-model-len 128 " in result.stderr
    assert "Loading" not in result.stderr


def test_each_gpu_may_have_its_own_capability():
    rig = (MODEL, "--gpus", "24GiB,80GiB", "--cuda-capability")
    report = plan(*rig, "8.0,9.0", "-pp", "2", "--device-ids", "1,0")
    assert [name.split("-")[0] for name in column(report, "device")] == ["H100", "A100"]
    assert "different generations" in winnow("plan", *rig, "8.0,9.0", "-tp", "2").stderr
    assert "describes 2 GPUs, but --cuda-capability lists 3" in winnow("plan", *rig, "8.0,9.0,9.0").stderr
    assert "compute capability such as 8.0" in winnow("plan", *rig, "8.0,").stderr


TEAM = ("bench/glm-5.2-fp8", "--gpus", "8x139GiB", "-tp", "8", "--kv-cache-dtype", "fp8")


def test_ranks_that_divide_the_cache_hold_millions_of_tokens():
    report = plan(*TEAM, "-dcp", "8", "--speculative-config.num_speculative_tokens", "5")
    assert report["cache_tokens"] >= 4_000_000
    assert report["cache_bytes_per_token"] == 53_940 + 788
    assert "-dcp 8" in check_remedies(*TEAM, "--max-model-len", "1M")


def test_a_host_tier_that_would_swap_is_refused_without_shortening_the_context():
    report = plan(*TEAM, "--kv-offloading-size", "100", "--host-memory", "64GiB")
    assert "of KV cache needs" in report["shortfall"]
    assert report["max_model_len"] > 500_000
    assert any(
        change.startswith("--kv-offloading-size 6") for change in check_remedies(*TEAM, "--kv-offloading-size", "100")
    )
    fitting = plan(*TEAM, "--kv-offloading-size", "10", "--host-memory", "64GiB")
    assert 10 * GIB / 53_940 - 64 < fitting["host_cache_tokens"] <= 10 * GIB / 53_940
