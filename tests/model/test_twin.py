"""The tiny model, widened so that it computes the same function, against what transformers gives for the tiny one.

The twin is narrow by default. WINNOW_TWIN=full gives it GLM-5.2's sizes, and tries every case in every setting. That
needs a Hopper GPU of 80 GB, and 45 GB in the temporary folder.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest

from editing import linked_copy, put_tensors, read_json
from harness import CAPABILITY, EXPECTED, MODEL, ROOT, THREE_DRAFTS
from logprobs import DRAFT_LIMITS, FP8_ACTIVATIONS_LIMITS, TARGET_LIMITS, compare_logprobs
from model_driver import score_runs
from plans import GIB, on_gpu, plan
from tensors import Tensor, read_tensors, rounded

REFERENCE = read_json(ROOT / "tests/data/twin.json")
IS_FULL = os.environ.get("WINNOW_TWIN") == "full"
NARROW_SIZES = dict(hidden_size=512, num_attention_heads=8, q_lora_rank=640, intermediate_size=512, vocab_size=1536)
NARROW_SIZES |= dict(n_routed_experts=20, num_experts_per_tok=4, moe_intermediate_size=512)
CHATS = range(len(EXPECTED["chats"])) if IS_FULL else (0, 2)
SCORED = range(len(EXPECTED["scored"])) if IS_FULL else (1,)
EXACT_ROWS = 256  # Up to here, the number of rows in a pass changes no bit.


@dataclass(frozen=True)
class Setting:
    cache: str = "bfloat16"
    ranks: int = 1
    portable: bool = False
    activations: str = "bfloat16"
    dcp: int = 1

    def __str__(self):
        kind = "portable" if self.portable else f"tp{self.ranks}"
        return f"{self.cache}-{kind}" + f"-dcp{self.dcp}" * (self.dcp > 1) + "-w8a8" * (self.activations == "auto")

    def limits(self):
        """For the target's logprobs, and for the drafts'."""
        if self.activations == "auto":
            return FP8_ACTIVATIONS_LIMITS
        return TARGET_LIMITS[self.cache], DRAFT_LIMITS[self.cache]

    def flags(self):
        flags = ["--kv-cache-dtype", self.cache, "-tp", str(self.ranks), "--device-ids", ",".join("0" * self.ranks)]
        flags += ["--activation-dtype", self.activations, "-dcp", str(self.dcp)]
        return flags + ["--cuda-capability", "8.0"] * self.portable


ALL_SETTINGS = [Setting(cache, ranks) for ranks in (1, 2, 8) for cache in TARGET_LIMITS]
ALL_SETTINGS += [Setting(cache, portable=True) for cache in TARGET_LIMITS]
if IS_FULL:
    SETTINGS = dict.fromkeys(("fp8", "int4-int8mix", "nvfp4"), ALL_SETTINGS)
    SETTINGS["fp8"] = [*ALL_SETTINGS, Setting("bfloat16", 1, activations="auto"), Setting("fp8", 8, activations="auto")]
    SETTINGS["fp8"] += [Setting("bfloat16", 2, dcp=2), Setting("fp8", 8, dcp=4), Setting("fp8", 8, dcp=8)]
    SETTINGS["fp8"] += [Setting("fp8", 4, portable=True, dcp=4)]
else:
    SETTINGS = {"fp8": [Setting("fp8")], "int4-int8mix": [Setting(ranks=2)], "nvfp4": [Setting("fp8", ranks=8)]}
    SETTINGS["int4-int8mix"] += [Setting("fp8", ranks=4, dcp=2)]
SETTINGS["modelopt-mixed"] = [Setting("fp8")]  # As NVIDIA's GLM-5.3.

in_each_setting = pytest.mark.parametrize(
    ("twin", "setting"),
    [(name, setting) for name, settings in SETTINGS.items() for setting in settings],
    indirect=["twin"],
    ids=str,
    scope="module",
)


@dataclass
class Twin:
    folder: Path
    chats: list
    scored: list


def widen(*arguments):
    command = [sys.executable, ROOT / "tools/checkpoints/generate.py", "widen", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def twin(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("twin")
    sizes = [] if IS_FULL else [f"--set={key}={size}" for key, size in NARROW_SIZES.items()]
    made = widen(MODEL, folder, "--like", "bench/glm-5.2", "--format", request.param, *sizes)
    assert made.returncode == 0, made.stderr
    own = REFERENCE["formats"].get(request.param, EXPECTED)
    chats, scored = ([a | b for a, b in zip(EXPECTED[kind], own[kind], strict=True)] for kind in ("chats", "scored"))
    for case, ties in zip(scored, REFERENCE["near_ties"][request.param], strict=True):
        case["near_ties"] = ties
    yield Twin(folder, chats, scored)
    shutil.rmtree(folder)


def run_driver(folder, setting, runs, **overrides):
    settings = dict(cache=setting.cache, ranks=setting.ranks, activations=setting.activations, dcp=setting.dcp)
    return score_runs(folder, runs, capability=80 if setting.portable else CAPABILITY, overrides=overrides, **settings)


def draft_errors(ours, case):
    """Where two experts nearly tie in transformers' MTP layer, the reference is its result with the nearer of them."""
    expected = [list(step) for step in case["draft_logprobs"]]
    for step, position, other in case.get("near_ties", ()) if ours else ():
        if abs(ours[step][position] - other) < abs(ours[step][position] - expected[step][position]):
            expected[step][position] = other
    return [compare_logprobs(*pair) for pair in zip(ours, expected)]


def errors_beyond_limits(setting, labels, scores, cases):
    """Also prints every error, as the mean and then the 95th percentile."""
    beyond = []
    target_limit, draft_limit = setting.limits()
    for label, ours, case in zip(labels, scores, cases):
        target = compare_logprobs(ours["logprobs"], case["logprobs"])
        drafts = draft_errors(ours.get("draft_logprobs", ()), case)
        print(line := f"{label}, {len(case['ids'])} ids: logprobs differ by {target}, drafts' by {drafts}")
        if not target.is_within(target_limit) or not all(e.is_within(draft_limit) for e in drafts):
            beyond.append(line)
    return beyond


def launched_kernels(log):
    return set(re.findall(r"First launch of .*?(\w+)Kernel\b", log))


def check_kernels(setting, log):
    """Only real widths reach the kernels that GLM-5.2 takes, which is what the full twin is for."""
    if not IS_FULL:
        return
    launched = launched_kernels(log)
    hoppers = {"SmallMGemm", "LargeMGemm", "MlaPrefill", "MlaDecode", "ScoreTiles"}
    expected = {"SkinnyGemm", "ScoreKeys", "SelectKeys", "Router"}
    if setting.dcp > 1:
        assert launched >= expected | {"MergeCandidates", "CombineAttention", "CopyPages"}
        return
    if setting.portable:
        expected |= {"Sm80Gemm", "Sm80LargeMGemm", "MlaRow"} | ({"Sm80MlaPrefill"} if setting.ranks <= 2 else set())
    elif setting.ranks == 8:
        expected |= hoppers - {"MlaDecode"} | {"MlaSplit", "DownCombine"}
    else:
        expected |= hoppers
    assert launched >= expected | ({"OneShotAllReduce"} if setting.ranks > 1 else set())
    assert setting.ranks == 1 or launched & {"AllGather", "AllGatherPackets"}
    # Ranks that divide a pass by rows have all the heads.
    assert not launched & hoppers - expected - ({"MlaDecode"} if "Transpose" in launched else set())
    assert ("Fp8Gemm" in launched) == (setting.activations == "auto")


@in_each_setting
def test_the_server_answers_and_scores_as_the_tiny_model_does(twin, setting, serve):
    limits = ("--max-model-len", "2K", "--max-num-batched-tokens", "2K", "--no-enable-prefix-caching")
    server = serve(twin.folder, *THREE_DRAFTS, *setting.flags(), *limits, VLLM_LOGGING_LEVEL="DEBUG")

    def check_answer(number):
        chat = twin.chats[number]
        reply = server.chat(**chat["request"], temperature=0, max_tokens=200, return_token_ids=True)
        # Past its settled tokens, transformers itself changes the answer under rounding noise.
        settled = chat["settled"][setting.cache] if "settled" in chat else None
        assert reply["choices"][0]["token_ids"][:settled] == chat["output_ids"][:settled], f"chat {number}"

    check_answer(CHATS[0])
    with ThreadPoolExecutor(len(CHATS)) as pool:
        list(pool.map(check_answer, CHATS[1:]))
    assert server.draft_acceptance() > 0.5
    cases = [twin.scored[number] for number in SCORED]
    scores = [{"logprobs": server.prompt_logprobs(case["ids"])} for case in cases]
    assert not errors_beyond_limits(setting, repeat("Served"), scores, cases)
    check_kernels(setting, server.log())


@in_each_setting
def test_prefill_and_decode_score_and_draft_as_the_tiny_model_does(twin, setting):
    cases = [twin.scored[number] for number in SCORED]
    decoded = twin.scored[1]["ids"][: None if IS_FULL else 24]
    runs = [(decoded, rows) for rows in (1, 4, EXACT_ROWS)]
    runs += [(case["ids"], rows) for rows in ((1024, 32) if IS_FULL else (1024,)) for case in cases]
    (one, four, many, *scores), log = run_driver(twin.folder, setting, runs)
    assert one == four == many
    labels = (f"Passes of {rows}" for _, rows in runs[3:])
    assert not errors_beyond_limits(setting, labels, scores, cases * 2)
    check_kernels(setting, log)


@pytest.mark.skipif(not on_gpu(), reason="Only a GPU offloads experts")
@pytest.mark.parametrize("twin", ["int4-int8mix", "nvfp4", "fp8"], indirect=True)
@pytest.mark.parametrize("share", [1, 0.5])
def test_offloaded_experts_answer_and_score_alike_whatever_is_cached(twin, share, serve):
    setting = Setting()
    flags = [*THREE_DRAFTS, *setting.flags(), "--max-model-len", "2K", "--max-num-batched-tokens", "2K"]
    planned = plan(twin.folder, *flags, "--cpu-offload-gb", "1000")["ranks"][0]["offloaded_bytes"] / GIB
    threads = max(len(os.sched_getaffinity(0)) - 2, 1)
    flags += ["--threads", str(threads), "--no-enable-prefix-caching", "--cpu-offload-gb", str(planned * share * 1.01)]
    cases = twin.scored if IS_FULL else [twin.scored[2]]  # Long enough to be streamed.

    def results(server):
        """Short prompts go to the cache, the CPU and the bus, and long ones are streamed."""
        answers = []
        for chat in (twin.chats[number] for number in CHATS[:3]):
            reply = server.chat(**chat["request"], temperature=0, max_tokens=200, return_token_ids=True, logprobs=True)
            settled = chat["settled"][setting.cache] if "settled" in chat else None
            assert reply["choices"][0]["token_ids"][:settled] == chat["output_ids"][:settled]
            answers.append(reply["choices"][0]["logprobs"])
        scores = [{"logprobs": server.prompt_logprobs(case["ids"])} for case in cases]
        assert not errors_beyond_limits(setting, repeat("Offloaded"), scores, cases)
        return answers, scores

    def hit_rate(server):
        metrics = server.metrics()
        cache, cpu, fetched, streamed = (
            metrics[f'offloaded_expert_bytes_total{{path="{path}"}}']
            for path in ("cache", "cpu", "fetched", "streamed")
        )
        assert streamed > 0
        assert metrics["expert_cache_hit_rate"] == pytest.approx(cache / (cache + cpu + fetched))
        return metrics["expert_cache_hit_rate"]

    with serve(twin.folder, *flags, "--expert-cache-gb", "0", "--threads", str(max(threads - 3, 1))) as empty:
        expected = results(empty)
        assert hit_rate(empty) == 0
    with serve(twin.folder, *flags, "--expert-cache-gb", str(planned * share / 50)) as thrashing:
        assert results(thrashing) == expected
        few_hits = hit_rate(thrashing)
    with serve(twin.folder, *flags) as warm:
        assert results(warm) == results(warm) == expected
        assert hit_rate(warm) > few_hits
        print(f"Hit rates: {few_hits:.2f} and {hit_rate(warm):.2f}")


@pytest.mark.parametrize("twin", ["fp8"], indirect=True)
@pytest.mark.parametrize("setting", SETTINGS["fp8"], ids=str)
def test_a_long_prompt_with_the_real_index_topk(twin, setting):
    """On a CPU the whole prompt takes a minute, so the narrow test has the tiny model and stops soon after 2,048."""
    cut = None if IS_FULL else -3700
    long = REFERENCE["long"]
    case = {key: long[key][:cut] for key in ("ids", "logprobs")}
    case["draft_logprobs"] = [step[:cut] for step in long["draft_logprobs"]]
    runs = [(case["ids"], rows) for rows in ((4096 // setting.ranks, 16) if IS_FULL else (2048,))]
    scores, log = run_driver(twin.folder if IS_FULL else ROOT / MODEL, setting, runs, index_topk=long["index_topk"])
    assert not errors_beyond_limits(setting, (f"Passes of {rows}" for _, rows in runs), scores, repeat(case))
    if IS_FULL:
        assert (
            "MlaSplit" if setting.portable or setting.ranks // setting.dcp == 8 else "MlaDecode"
        ) in launched_kernels(log)


@pytest.mark.parametrize("twin", ["fp8"], indirect=True)
def test_huge_latents_change_no_bit_of_an_fp8_caches_results(twin, tmp_path):
    """A GPU widens them by another path."""
    factors = {"kv_a_layernorm.weight": 2.0**30, "kv_b_proj.weight_scale_inv": 2.0**-30}
    scaled = {
        name: rounded(tensor.floats() * factor, tensor.dtype)
        for name, tensor in read_tensors(twin.folder).items()
        for suffix, factor in factors.items()
        if name.endswith(suffix)
    }
    put_tensors(linked_copy(twin.folder, tmp_path), scaled)
    runs = [(twin.scored[1]["ids"][: None if IS_FULL else 24], rows) for rows in (4, 2048)]
    assert run_driver(tmp_path, Setting("fp8"), runs)[0] == run_driver(twin.folder, Setting("fp8"), runs)[0]


def swapped_heads(tensors):
    """The queries of a layer's first two heads. Each has two blocks of FP8."""
    for suffix, rows in (("weight", 256), ("weight_scale_inv", 2)):
        dtype, data = tensors[name := f"model.layers.1.self_attn.q_b_proj.{suffix}"]
        yield name, Tensor(dtype, np.concatenate([data[rows : 2 * rows], data[:rows], data[2 * rows :]]))


def wrong_expert(tensors):
    """In one layer, one expert has another's weights. Neither is a decoy."""
    bias = tensors["model.layers.1.mlp.gate.e_score_correction_bias"].floats()
    victim, other = (f"model.layers.1.mlp.experts.{i}." for i in np.flatnonzero(bias > bias.max() - 1)[:2])
    return ((victim + name.removeprefix(other), tensor) for name, tensor in tensors.items() if name.startswith(other))


@pytest.mark.parametrize("twin", ["fp8"], indirect=True)
@pytest.mark.parametrize("mistake", [swapped_heads, wrong_expert])
def test_one_mistake_breaks_even_the_widest_limits(twin, mistake, tmp_path):
    put_tensors(linked_copy(twin.folder, tmp_path), dict(mistake(read_tensors(twin.folder))))
    case = twin.scored[1]
    (scores,), _ = run_driver(tmp_path, Setting("fp8"), [(case["ids"], 2048)])
    assert errors_beyond_limits(
        Setting(activations="auto"), [mistake.__name__], [{"logprobs": scores["logprobs"]}], [case]
    )


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--set", "hidden_size=1000"], "hidden_size must be a multiple of the model's 256"),
        (["--set", "n_routed_experts=16"], "n_routed_experts must be at least 32"),
        (["--like", "bench/mimo-7b"], "has no q_lora_rank"),
        (["--format", "f16"], "beyond the range of F16"),
    ],
)
def test_what_cannot_be_widened_is_refused(arguments, named, tmp_path):
    result = widen(MODEL, tmp_path, "--like", "bench/glm-5.2", *arguments)
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert named in result.stderr
